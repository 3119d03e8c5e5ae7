"""The report of an meQTL scan."""

from dataclasses import replace

import pandas as pd

from jaxtca import plot
from jaxtca.data.aliases import PathLike
from jaxtca.diagnostics import redact_sample_ids
from jaxtca.io.input_files import track_input_files
from jaxtca.io.write.atomic import validate_output_path
from jaxtca.qtl.result import MeQTLResult
from jaxtca.report import result_sections
from jaxtca.report.formatting import MISSING_CELL, format_count
from jaxtca.report.methods import MethodsParagraph
from jaxtca.report.page import ReportSection, render_figure, write_page


@track_input_files
def meqtl_report(result: MeQTLResult, path: PathLike, *, overwrite: bool = False) -> None:
    """Write the report of an meQTL scan as a self-contained HTML file.

    Its figures show each sample's value and genotype at the top hits, without the sample's ID.

    Args:
        result: The result of `meqtl`.
        path: The HTML file to write.
        overwrite: Replace an existing file.

    Raises:
        InputError: If `path` exists and `overwrite` is false.

    Example:
        >>> jaxtca.report.meqtl_report(result, "meqtls.html")  # doctest: +SKIP
    """
    validate_output_path(path, overwrite)
    table = result.table
    sections = [
        _build_top_sites_section(result),
        result_sections.build_pattern_section(result),
        _build_genome_section(table),
        _build_design_section(result),
        result_sections.build_exclusions_section(table, "p_any", redact_sample_ids(result.notes)),
        _build_methods_section(result),
    ]
    write_page(
        path,
        overwrite=overwrite,
        title="meQTLs by cell type",
        summary=result_sections.summarize_findings(result),
        sections=sections,
        provenance=table.attrs["provenance"],
    )


def _build_top_sites_section(result: MeQTLResult) -> ReportSection:
    top_sites = result_sections.select_top_sites(result)
    flags = (
        top_sites["probe_artefact"].map({True: "variant at the CpG", False: None}).astype("string")
    )
    section = result_sections.build_top_sites_section(result, top_sites.assign(flag=flags))
    if section.table is not None:
        variant_columns = {
            "Variant": list(top_sites["variant"]),
            "Effect allele": list(top_sites["effect_allele"].fillna(MISSING_CELL)),
            "Distance": [f"{distance_bp:+,}" for distance_bp in top_sites["distance"]],
        }
        for heading, cells in variant_columns.items():
            section.table.insert(section.table.columns.get_loc("p"), heading, cells)
    return replace(
        section,
        text=f"{section.text} p is corrected for the variants tested, and an effect is that of one "
        "copy of the allele. Each figure shows the raw values by genotype. Where only some cell "
        "types are called, the samples are split at the median of those types' fraction. A variant "
        "at the CpG changes what the probe measures, so such a hit is likely an artefact.",
        figures=[
            render_figure(plot.genotype, result, site, alt_text=f"{site} by genotype")
            for site in top_sites.index
        ],
    )


def _build_genome_section(table: pd.DataFrame) -> ReportSection:
    return ReportSection(
        "All sites",
        "Each site's corrected p-value, with hits in red. Many sites have an meQTL, so a λ above 1 "
        f"is expected. {result_sections.describe_manhattan_axis(table)}",
        figures=[
            render_figure(plot.manhattan, table, alt_text="Manhattan plot", column_span=2),
            render_figure(plot.qq, table, alt_text="QQ plot"),
        ],
    )


def _build_design_section(result: MeQTLResult) -> ReportSection:
    table = result.table
    window_bp = table.attrs["provenance"]["options"]["window"]
    facts = {
        "Sites": f"{format_count(table['p_any'].count())} tested, of {format_count(len(table))}",
        "Pairs": f"{format_count(table['variants'].sum())}, within {format_count(window_bp)} bases",
        "Samples": format_count(len(result.fractions)),
        "Cell types": ", ".join(result.cell_types),
        "Hidden factors": format_count(result.factors.shape[1]),
        "Hits with a variant at the CpG": format_count(
            (table["hit"] & table["probe_artefact"]).sum()
        ),
    }
    return ReportSection("What was analysed", facts=facts)


def _build_methods_section(result: MeQTLResult) -> ReportSection:
    provenance = result.table.attrs["provenance"]
    options = provenance["options"]
    covariates = [
        "the cell fractions",
        *(f"{term} in each cell type" for term in options["cell_covariates"]),
        *options["global_covariates"],
        f"{options['hidden_factors']} hidden factors",
    ]
    paragraph = MethodsParagraph()
    paragraph.add_text(
        f"Each variant within {format_count(options['window'])} bases of a site, with a minor "
        f"allele frequency of at least {options['min_maf']:g}, was tested in jaxtca "
        f"{provenance['versions']['jaxtca']} for an effect on the bulk, on each cell type alone, "
        f"and on all types jointly, adjusted for {', '.join(covariates)}. The tests used normal "
        "scores of each site's residuals, and the effects were estimated by least squares on the "
        "untransformed values. A site's smallest p-value was corrected by a Gumbel distribution "
        f"fitted to {format_count(options['permutations'])} permutations."
    )
    paragraph.describe_hits(result.fdr)
    paragraph.describe_calls(result.fdr)
    return paragraph.build_section()
