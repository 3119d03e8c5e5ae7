"""The report of a screen."""

from dataclasses import replace

import pandas as pd

from jaxtca import plot
from jaxtca.data.aliases import BetasLike, PathLike
from jaxtca.data.site_annotations import read_site_annotations
from jaxtca.diagnostics import Diagnostics
from jaxtca.io.genome_builds import Genome
from jaxtca.io.input_files import track_input_files
from jaxtca.io.write.atomic import validate_output_path
from jaxtca.plot.screening import draw_densities, read_screened_values
from jaxtca.report import result_sections
from jaxtca.report.formatting import format_annotation_columns, format_count, format_probability
from jaxtca.report.hidden_factors import build_factor_section
from jaxtca.report.methods import MethodsParagraph, Publication
from jaxtca.report.page import ReportSection, render_figure, write_page
from jaxtca.screening.result import ScreenResult
from jaxtca.stats.fdr import DEFAULT_FDR


@track_input_files
def screen_report(
    result: ScreenResult,
    betas: BetasLike,
    path: PathLike,
    *,
    site_table: PathLike | pd.DataFrame | None = None,
    genome: Genome | None = None,
    overwrite: bool = False,
) -> None:
    """Write the report of a screen as a self-contained HTML file.

    Args:
        result: The result of `screen`.
        betas: The matrix that was screened.
        path: The HTML file to write.
        site_table: An Illumina manifest, or any table of positions or genes by site.
        genome: As for `ewas`.
        overwrite: Replace an existing file.

    Raises:
        InputError: If `betas` lacks a screened sample or a top site, or `path` exists and
            `overwrite` is false.

    Example:
        >>> kernels = jaxtca.Kernels(mean=np.linspace(0.05, 0.95, 7), sd=0.07, alpha=0.3)
        >>> result = jaxtca.screen(cohort.betas, cohort.samples["disease"], kernels=kernels)
        >>> jaxtca.report.screen_report(result, cohort.betas, "screen.html", site_table=site_table)
    """
    validate_output_path(path, overwrite)
    diagnostics = Diagnostics()
    if site_table is not None:
        annotations = read_site_annotations(site_table, result.table.index, diagnostics, genome)
        result = replace(result, table=result.table.assign(**annotations))
    table = result.table
    notes = list(dict.fromkeys([*result.notes, *result.kernels.notes, *diagnostics]))
    hit_count = len(result.hits())
    phenotype_name = str(result.groups.name or "the groups")
    sections = [
        _build_design_section(result),
        build_factor_section(result.factor_decisions, phenotype_name),
        result_sections.build_exclusions_section(table, "prob_equal", notes),
        _build_kernels_section(result),
        _build_evidence_section(result),
        _build_manhattan_section(result),
        _build_top_sites_section(result, betas, hit_count),
        None if result.runs is None else _build_runs_section(result.runs),
        _build_methods_section(result),
    ]
    summary = (
        f"{format_count(hit_count)} of {format_count(table['prob_equal'].count())} sites "
        f"{'differs' if hit_count == 1 else 'differ'} between the groups at a Bayesian false "
        f"discovery rate of {DEFAULT_FDR}."
    )
    summary = " ".join(
        filter(None, [summary, result.dependence_summary, result.adjustment_summary])
    )
    write_page(
        path,
        overwrite=overwrite,
        title=f"Screen of {phenotype_name}",
        summary=summary,
        sections=sections,
        provenance=result.provenance,
    )


def _build_design_section(result: ScreenResult) -> ReportSection:
    table = result.table
    screened_count = format_count(table["prob_equal"].count())
    group_sizes = result.groups.value_counts(sort=False)
    facts = {
        "Sites": f"{screened_count} screened, of {format_count(len(table))}",
        "Samples": format_count(len(result.groups)),
        "Groups": ", ".join(f"{name} ({format_count(size)})" for name, size in group_sizes.items()),
        "Related samples": result.cluster_summary,
        "Kernels": str(len(result.kernels)),
        "Prior of no difference": f"P0 = {result.prior_equal:.3f}",
        "Monte Carlo error": f"at most {table['mcse'].max():.2g} in a site's probability",
    }
    return ReportSection("What was analysed", facts=facts)


def _build_kernels_section(result: ScreenResult) -> ReportSection:
    kernels = result.kernels
    text = "At every site, each group's distribution is a mixture of these kernels."
    figures = [render_figure(plot.kernels, kernels, alt_text="Kernel densities", column_span=2)]
    if kernels.held_out is not None:
        text += " Their number was chosen by the log-density of held-out values."
        figures.append(render_figure(plot.kernel_choice, kernels, alt_text="Held-out log-density"))
    return ReportSection("Kernels", text, figures=figures)


def _build_evidence_section(result: ScreenResult) -> ReportSection:
    text = (
        "Left: each site's posterior probability that the groups have the same distribution. "
        "Right: a volcano plot, with hits in red; a hit near zero differs in shape more than in "
        "mean."
    )
    if (permuted := result.permuted) is not None:
        text += (
            f" With the labels permuted, {format_count(len(permuted.hits()))} sites are hits and "
            f"P0 is {permuted.prior_equal:.3f}. That checks the test's calibration, and cannot "
            "reveal confounding."
        )
    if prior_driven_count := result.table["prior_driven"].sum():
        text += (
            f" At {format_count(prior_driven_count)} of the hits the site's own Bayes factor "
            "favours no difference: they are hits because other sites differ, and the table marks "
            "them as prior_driven."
        )
    figures = [
        render_figure(
            plot.probabilities, result, alt_text="Histogram of probabilities", left_margin=0.9
        ),
        render_figure(plot.volcano, result, alt_text="Volcano plot", column_span=2),
    ]
    return ReportSection("Evidence", text, figures=figures)


def _build_manhattan_section(result: ScreenResult) -> ReportSection:
    return ReportSection(
        "Manhattan plot",
        "The log₁₀ Bayes factor (BF) for a difference, with hits in red. It is the table's "
        "log_bayes_factor, a natural log in favour of no difference, divided by −2.303. "
        + result_sections.describe_manhattan_axis(result.table),
        figures=[render_figure(plot.manhattan, result, alt_text="Manhattan plot", column_span=3)],
    )


def _build_top_sites_section(
    result: ScreenResult, betas: BetasLike, hit_count: int
) -> ReportSection:
    top_sites = result.hits(1).head(result_sections.get_top_site_count(hit_count))
    title, text = result_sections.describe_top_sites(len(top_sites), hit_count)
    if top_sites.empty:
        return ReportSection(title, "No site could be screened.")
    columns = format_annotation_columns(top_sites) | {
        "Probability of no difference": top_sites["prob_equal"].map(format_probability),
        "ln BF for no difference": top_sites["log_bayes_factor"].map("{:.1f}".format),
        "q": top_sites["q_value"].map(format_probability),
        "Samples": top_sites["n"].map(format_count),
    }
    for group in result.groups.cat.categories:
        moments = zip(top_sites[f"mean_{group}"], top_sites[f"sd_{group}"], strict=True)
        columns[f"Mean (sd): {group}"] = [f"{mean:.3f} ({sd:.3f})" for mean, sd in moments]
    columns["Distance"] = top_sites["distance"].map("{:.2f}".format)
    if top_sites["prior_driven"].any():
        columns["Prior-driven"] = top_sites["prior_driven"].map({True: "yes", False: ""})
    value_kind = "values" if result.adjuster is None else "adjusted values"
    values = read_screened_values(result, betas, list(top_sites.index))
    return ReportSection(
        title,
        f"{text} The Bayes factor is the table's log_bayes_factor: negative means different. The "
        "distance is the total variation between the groups' fitted densities: the proportion of "
        f"one that the other does not overlap. Each figure shows the groups' histograms of "
        f"{value_kind} and their fitted densities.",
        table=pd.DataFrame(columns, top_sites.index).rename_axis("Site"),
        figures=[
            render_figure(draw_densities, result, row, alt_text=f"Histograms at {site}")
            for site, row in values.iterrows()
        ],
    )


def _build_runs_section(runs: pd.DataFrame) -> ReportSection:
    title = "Runs of differing sites"
    if runs.empty:
        return ReportSection(title, "No two neighbouring sites are hits.")
    longest_runs = runs.sort_values(["n_sites", "distance"], ascending=False)
    longest_runs = longest_runs.head(result_sections.MAX_TOP_SITES)
    intervals = [
        f"{run.chromosome}:{format_count(run.start)}–{format_count(run.end)}"
        for run in longest_runs.itertuples()
    ]
    columns = {
        "Sites": longest_runs["n_sites"].map(format_count),
        "Mean probability of no difference": longest_runs["prob_equal"].map(format_probability),
        "Mean distance": longest_runs["distance"].map("{:.2f}".format),
    }
    table = pd.DataFrame(columns).set_axis(intervals).rename_axis("Run")
    text = f"The longest {len(longest_runs)} of {format_count(len(runs))}."
    return ReportSection(title, text, table=table)


def _build_methods_section(result: ScreenResult) -> ReportSection:
    kernels = result.kernels
    options = result.provenance["options"]
    kernel_family = "normal kernels truncated to [0, 1]" if kernels.bounded else "normal kernels"
    selection = "" if kernels.held_out is None else ", their number chosen by held-out log-density"
    prior = "estimated for each gene" if options["genes"] else "estimated from all sites"
    if options["prior_equal"] is not None:
        prior = f"fixed at {options['prior_equal']:g}"

    paragraph = MethodsParagraph()
    if options["scale"] == "m":
        paragraph.add_text("M-values were converted to betas.")
    if covariates := ", ".join(options["adjusted_for"]):
        paragraph.add_text(f"Each site's location and scale were adjusted for {covariates}.")
    if factor_count := result.factors.shape[1]:
        paragraph.add_text(f"They were adjusted likewise for {factor_count} hidden factors.")
    paragraph.add_text(
        f"At each of {format_count(result.table['prob_equal'].count())} sites, the groups' "
        "distributions were compared by shared-kernel Bayesian screening "
        f"{paragraph.cite_publication(Publication.SHARED_KERNEL_SCREENING)} in jaxtca "
        f"{result.provenance['versions']['jaxtca']}. Each distribution was a mixture of "
        f"{len(kernels)} {kernel_family} common to all sites{selection}. The Bayes factor for one "
        "set of weights against one for each group was estimated from the importance weights of a "
        f"particle Gibbs sampler (seed {options['seed']}), and the prior probability of no "
        f"difference was {prior}."
    )
    if groupings := ", ".join(grouping.name for grouping in result.clusters.groupings):
        paragraph.add_text(
            f"Samples were down-weighted by each site's design effect for {groupings}."
        )
    if (markov := result.markov) is not None:
        paragraph.add_text(
            "Neighbouring sites were linked by a Markov prior, with an estimated persistence of "
            f"{markov.persistence:.2f} and decay length of {format_count(markov.reach)} bases."
        )
    paragraph.add_text(
        f"Sites were selected at a Bayesian false discovery rate of {DEFAULT_FDR}: the mean "
        "posterior probability of no difference among them."
    )
    if not covariates:
        paragraph.add_text("No covariates were adjusted for.")
    return paragraph.build_section()
