"""The report of a meta-analysis. Like the cohorts' summaries, it holds no individual data."""

from dataclasses import replace
from functools import partial

import pandas as pd

from jaxtca import plot
from jaxtca.association.effect_columns import BULK_TERM
from jaxtca.confounders.factor_dependence import format_dependence_counts
from jaxtca.data.aliases import PathLike
from jaxtca.errors import InputError
from jaxtca.io.input_files import track_input_files
from jaxtca.io.write.atomic import validate_output_path
from jaxtca.meta_analysis.result import MetaAnalysisResult
from jaxtca.plot.meta import draw_forest
from jaxtca.plot.result_columns import format_estimate, select_largest_effect
from jaxtca.report import result_sections
from jaxtca.report.formatting import MISSING_CELL, format_count, format_probability
from jaxtca.report.methods import MethodsParagraph, Publication
from jaxtca.report.page import (
    ReportFigure,
    ReportSection,
    compute_left_margin,
    render_figure,
    write_page,
)


@track_input_files
def meta_report(result: MetaAnalysisResult, path: PathLike, *, overwrite: bool = False) -> None:
    """Write the report of a meta-analysis as a self-contained HTML file.

    Args:
        result: The result of `meta`.
        path: The HTML file to write.
        overwrite: Replace an existing file.

    Raises:
        InputError: If `result` is not from `meta`, or `path` exists and `overwrite` is false.

    Example:
        >>> pooled = jaxtca.meta(["cohort_a", "cohort_b"])  # doctest: +SKIP
        >>> jaxtca.report.meta_report(pooled, "pooled.html")  # doctest: +SKIP
    """
    if not isinstance(result, MetaAnalysisResult):
        raise InputError(f"result must come from jaxtca.meta, not be a {type(result).__name__}.")
    validate_output_path(path, overwrite)
    sections = [
        _build_top_sites_section(result),
        result_sections.build_pattern_section(result),
        _build_composition_section(result),
        result_sections.build_manhattan_section(result),
        result_sections.build_volcano_section(result),
        result_sections.build_qq_section(result),
        _build_cohorts_section(result),
        result_sections.build_exclusions_section(result.table, "p_any", result.notes),
        _build_methods_section(result),
    ]
    write_page(
        path,
        overwrite=overwrite,
        title=f"Meta-analysis of {result.name}",
        summary=_summarize_result(result),
        sections=sections,
        provenance=result.table.attrs["provenance"],
    )


def _summarize_result(result: MetaAnalysisResult) -> str:
    text = result_sections.summarize_findings(result)
    if (is_dependent := result.table["factor_dependent"]).any():
        text += (
            f" Sites that are significant only without the hidden factors that correlate with "
            f"{result.name}: {format_dependence_counts(is_dependent, result.table['hit'])}."
        )
    return text


def _build_top_sites_section(result: MetaAnalysisResult) -> ReportSection:
    top_sites = result_sections.select_top_sites(result)
    section = result_sections.build_top_sites_section(result, top_sites)
    if section.table is None:
        return section
    cohort_rows = result.by_cohort(top_sites.index)
    figures = [
        figure
        for site in top_sites.index
        for figure in _render_site_figures(result, site, cohort_rows.loc[site])
    ]
    heterogeneity_columns = {
        "Cohorts": top_sites["cohorts"].map(format_count),
        "I²": top_sites["i2"].map("{:.0%}".format, na_action="ignore").fillna(MISSING_CELL),
        "Heterogeneity p": top_sites["p_heterogeneity"].map(format_probability),
    }
    text = (
        f"{section.text} The first forest plot of each site shows each cohort's bulk effect and "
        "the pooled one, with 95% intervals."
    )
    if len(result.cell_types) > 1:
        text += (
            " The second shows the effect in the most probable cell type, and the third figure "
            "each type's probability of an effect."
        )
    table = section.table.assign(**heterogeneity_columns)
    return replace(section, text=text, table=table, figures=figures)


def _render_site_figures(
    result: MetaAnalysisResult, site: str, cohort_rows: pd.DataFrame
) -> list[ReportFigure]:
    cell_types = result.cell_types
    row = result.table.loc[site]
    render_aligned_figure = partial(
        render_figure,
        height=max(1.2 + 0.2 * len(result.cohorts), 1.1 + 0.18 * len(cell_types), 2.4),
        left_margin=min(compute_left_margin([*result.cohorts.index, "Pooled", *cell_types]), 2),
    )

    def render_forest(term: str) -> ReportFigure:
        columns = select_largest_effect(row, term, result.levels)
        alt_text = f"Forest plot: {site}, {term}"
        return render_aligned_figure(draw_forest, cohort_rows, row, columns, alt_text=alt_text)

    if len(cell_types) == 1 or pd.isna(row["p_joint"]):  # only bulk effects at this site
        return [render_forest(BULK_TERM)]
    return [
        render_forest(BULK_TERM),
        render_forest(max(cell_types, key=lambda name: row[f"prob_{name}"])),
        render_aligned_figure(plot.calls, result, site, alt_text=f"Probabilities at {site}"),
    ]


def _build_composition_section(result: MetaAnalysisResult) -> ReportSection | None:
    composition = result.composition.dropna()
    if len(result.cell_types) == 1 or composition.empty:
        return None
    effects, errors = 100 * composition["effect"], 100 * composition["se"]
    columns = {
        "Effect in percentage points": list(map(format_estimate, effects, errors)),
        "p": composition["p"].map(format_probability),
        "q": composition["q"].map(format_probability),
        "Cohorts": composition["cohorts"].map(format_count),
    }
    text = (
        f"Each type's fraction against {result.name}. The tests of sites adjust for the fractions."
    )
    return ReportSection("Composition", text, table=pd.DataFrame(columns).rename_axis("Cell type"))


def _build_cohorts_section(result: MetaAnalysisResult) -> ReportSection:
    cohorts = result.cohorts
    columns = {
        "Samples": cohorts["samples"].map(format_count),
        "Sites": cohorts["sites"].map(format_count),
        "Inflation λ": cohorts["inflation"].map("{:.2f}".format),
        "Adjusted for": cohorts["adjusted_for"].replace("", MISSING_CELL),
    }
    reference_level = result.pooling.coding.reference
    contrast = "per unit" if reference_level is None else f"relative to {reference_level}"
    text = f"Effects are {contrast}."
    p = result.table["p_heterogeneity"].dropna()
    if len(p):
        text += (
            f" The cohorts' bulk effects differ, with p < 0.05, at {(p < 0.05).mean():.1%} of the "
            "sites that they have in common. Without heterogeneity, 5% are expected."
        )
    return ReportSection("Cohorts", text, table=pd.DataFrame(columns).rename_axis("Cohort"))


def _build_methods_section(result: MetaAnalysisResult) -> ReportSection:
    version = result.table.attrs["provenance"]["versions"]["jaxtca"]
    paragraph = MethodsParagraph()
    paragraph.add_text(
        f"The effects of {result.name} in the bulk and in each cell type "
        f"({', '.join(result.cell_types)}) were pooled over {len(result.cohorts)} cohorts by "
        "fixed-effect, inverse-variance meta-analysis, with their covariance between types, in "
        f"jaxtca {version}. The pooled tests used each cohort's scores, calibrated by its own "
        "p-values. Heterogeneity was measured by Cochran's Q and I²."
    )
    if bulk_only_count := len(result.cohorts) - len(result.pooling.get_by_type_cohorts()):
        paragraph.add_text(f"Of the cohorts, {bulk_only_count} contributed only bulk effects.")
    if any(note.code == "cohorts_overlap" for note in result.notes):
        paragraph.add_text(
            "The variances were corrected for shared samples, from the correlation of the cohorts' "
            "z-scores."
        )
    if "tau2" in result.table:
        paragraph.add_text(
            "The bulk effects were instead pooled with random effects, by the DerSimonian-Laird "
            f"method {paragraph.cite_publication(Publication.RANDOM_EFFECTS_POOLING)}, and their "
            "test alone defined the hits."
        )
    else:
        paragraph.add_text(
            "The tests of the bulk effect, of each type alone and of all types jointly were "
            "combined by the Cauchy method "
            f"{paragraph.cite_publication(Publication.CAUCHY_COMBINATION)}."
        )
    paragraph.describe_hits(result.fdr)
    paragraph.describe_calls(result.fdr)
    return paragraph.build_section()
