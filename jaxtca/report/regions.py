"""The report of a region search, which is also a section of a study's report."""

import pandas as pd

from jaxtca import plot
from jaxtca.association.effect_columns import BULK_TERM, get_effect_columns
from jaxtca.data.aliases import PathLike
from jaxtca.plot.result_columns import format_largest_effect, infer_levels
from jaxtca.report.formatting import (
    CALLED_EFFECTS_HEADER,
    format_called_effects,
    format_count,
    format_probability,
)
from jaxtca.report.page import ReportSection, render_figure, write_page
from jaxtca.report.result_sections import MAX_TOP_SITES


def write_regions_report(table: pd.DataFrame, regions: pd.DataFrame, path: PathLike) -> None:
    """Write a report whose only section is that of `build_regions_section`."""
    provenance = regions.attrs["provenance"]
    write_page(
        path,
        overwrite=False,
        title=f"Regions of {provenance['options']['phenotype']}",
        summary="",
        sections=[build_regions_section(table, regions)],
        provenance=provenance,
    )


def summarize_regions(regions: pd.DataFrame) -> str:
    """Return one sentence with the number of regions and the error rate."""
    options = regions.attrs["provenance"]["options"]
    subject = f"{format_count(len(regions))} regions are"
    if len(regions) <= 1:
        subject = "One region is" if len(regions) else "No region is"
    return (
        f"{subject} associated with {options['phenotype']} at a family-wise error rate of "
        f"{options['fwer']:g}."
    )


def build_regions_section(table: pd.DataFrame, regions: pd.DataFrame) -> ReportSection:
    """Return the strongest `regions`, each with a figure of its sites in the study's `table`."""
    options = regions.attrs["provenance"]["options"]
    text = (
        f"{summarize_regions(regions)} {format_count(options['windows'])} windows of neighbouring "
        f"sites, at most {format_count(options['max_gap'])} base pairs apart, were tested by the "
        "sum of their statistics, accounting for the correlation of their residuals. The "
        "adjusted p-value bounds the probability of so strong a window anywhere in that search."
    )
    if regions.empty:
        return ReportSection("Regions", text)
    top_regions = regions.head(MAX_TOP_SITES)
    levels = infer_levels(regions, BULK_TERM)
    columns = {"Sites": top_regions["n_sites"].map(format_count)}
    if "gene" in top_regions:
        columns["Gene"] = top_regions["gene"].fillna("").str.replace(";", ", ")
    columns["Adjusted p"] = top_regions["p_adjusted"].map(format_probability)
    columns["Bulk effect ± SE"] = [
        format_largest_effect(row, BULK_TERM, levels) for _, row in top_regions.iterrows()
    ]
    cell_types = [name.removeprefix("called_") for name in regions if name.startswith("called_")]
    if len(cell_types) > 1:
        columns["Pattern"] = top_regions["pattern"]
        if set(get_effect_columns("posterior_effect", cell_types, levels)) <= set(regions):
            columns[CALLED_EFFECTS_HEADER] = [
                format_called_effects(row, cell_types, levels) for _, row in top_regions.iterrows()
            ]
    if "test" in regions and top_regions["test"].eq("differ").any():
        columns["Test"] = top_regions["test"]
        text += (
            " A region of the test “differ” shows only in the differences between cell types, so "
            "its bulk effect may be near zero."
        )
    text += (
        f" The figures show the first {len(top_regions)}: each site's bulk effect with its 95% "
        "interval, in red within the region. The band is the region's own interval."
    )
    figures = [
        render_figure(plot.region, table, row, alt_text=f"Region {name}", left_margin=0.85)
        for name, row in top_regions.iterrows()
    ]
    region_table = pd.DataFrame(columns).rename_axis("Region")
    return ReportSection("Regions", text, table=region_table, figures=figures)
