"""The report sections that several analyses share. They need only the table of results."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxtca import plot
from jaxtca.association.effect_columns import BULK_TERM
from jaxtca.cell_type_calls.findings import Findings
from jaxtca.cell_type_calls.pattern_labels import UNRESOLVED
from jaxtca.plot.cell_type_calls import draw_patterns
from jaxtca.plot.result_columns import format_largest_effect, has_positions
from jaxtca.report.formatting import (
    CALLED_EFFECTS_HEADER,
    MISSING_CELL,
    format_annotation_columns,
    format_called_effects,
    format_count,
    format_probability,
)
from jaxtca.report.page import ReportSection, compute_left_margin, render_figure

MAX_TOP_SITES = 9
_TOP_SITE_COUNT_WITHOUT_HITS = 3
_TEST_LABELS = {"any": "Any effect", "bulk": "Bulk", "differ": "Types differ", "joint": "Joint"}
_STATUS_DESCRIPTIONS = {
    "out_of_range": "values outside the range of betas",
    "too_few_samples": "too few observed samples",
    "constant": "the same value in every sample",
    "collinear": "the design of the observed samples is collinear",
    "not_converged": "the computation did not converge",
    "masked": "the probe is cross-reactive, or lies over a common SNP",
    "no_position": "no position in the site table",
    "no_variants": "no variant to test within the window",
}


def summarize_findings(findings: Findings) -> str:
    """Return the report's opening: the hits, how many have a call, and any informative pattern."""
    table = findings.table
    hit_count = _count_hits(findings)
    text = (
        f"{format_count(hit_count)} of {format_count(table['p_any'].count())} sites "
        f"{'is' if hit_count == 1 else 'are'} associated with {findings.name} at a false "
        f"discovery rate of {findings.fdr:g}."
    )
    if not hit_count or len(findings.cell_types) == 1:
        return text
    called_count = np.any([table[f"called_{name}"] for name in findings.cell_types], axis=0).sum()
    called_text = format_count(called_count) if called_count else "none"
    text += f" A cell type is called at {called_text} of these."
    patterns = findings.get_informative_patterns()
    if len(patterns) and patterns.index[0] == findings.patterns.index[0]:
        pattern = patterns.iloc[0]
        text += (
            f" The most frequent pattern is “{pattern.name}”: {pattern['share']:.0%} of the hits "
            f"({pattern['low']:.0%} to {pattern['high']:.0%})."
        )
    return text


def build_pattern_section(findings: Findings) -> ReportSection | None:
    """Return the section on the patterns that say more than the prior, or None if none does."""
    hit_count = _count_hits(findings)
    patterns = findings.get_informative_patterns()
    if not hit_count or len(findings.cell_types) == 1 or patterns.empty:
        return None
    intervals = zip(patterns["low"], patterns["high"], strict=True)
    columns = {
        "Proportion of the hits": patterns["share"].map("{:.0%}".format),
        "95% interval": [f"{lower:.0%} to {upper:.0%}" for lower, upper in intervals],
        "Under the prior": patterns["prior"].map("{:.0%}".format),
        "Hits with this label": patterns["hits"].map(format_count),
    }
    unresolved_count = findings.table["pattern"].eq(UNRESOLVED).sum()
    text = (
        "The cell types in which the effects lie, over the whole study. A proportion weights every "
        "hit by its posterior probabilities, so it can be estimated even where single hits are "
        f"unresolved. {format_count(unresolved_count)} of the {format_count(hit_count)} hits are "
        "unresolved. Only patterns whose interval lies above their prior proportion are shown."
    )
    if (design_effect := findings.table.attrs.get("design_effect", 1)) >= 2:
        text += f" The hits' errors are correlated, so every {design_effect:.0f} count as one."
    figure = render_figure(
        draw_patterns,
        patterns,
        alt_text="Proportions of the patterns",
        column_span=2,
        height=1.1 + 0.25 * len(patterns),
        left_margin=compute_left_margin(patterns.index),
    )
    table = pd.DataFrame(columns).rename_axis("Pattern")
    return ReportSection("Patterns of cell types", text, table=table, figures=[figure])


def get_top_site_count(hit_count: int) -> int:
    """Return how many sites a report shows in detail."""
    return min(hit_count, MAX_TOP_SITES) or _TOP_SITE_COUNT_WITHOUT_HITS


def describe_top_sites(shown_count: int, hit_count: int) -> tuple[str, str]:
    """Return the title and the first sentence of the section on the top sites."""
    if hit_count:
        return "Top hits", f"The first {shown_count} of {format_count(hit_count)}."
    return "Strongest sites", "None of these is a hit."


def select_top_sites(findings: Findings) -> pd.DataFrame:
    """Return the strongest hits, or the strongest sites if there is no hit."""
    return findings.strongest(get_top_site_count(_count_hits(findings)))


def build_top_sites_section(findings: Findings, top_sites: pd.DataFrame) -> ReportSection:
    """Return the table of `top_sites`. Each report adds its own figures and their description."""
    title, text = describe_top_sites(len(top_sites), _count_hits(findings))
    if top_sites.empty:
        return ReportSection(title, "No site could be tested.")
    columns = format_annotation_columns(top_sites) | {
        "p": list(top_sites["p_any"].map(format_probability)),
        "q": list(top_sites["q_any"].map(format_probability)),
        "Bulk effect ± SE": [
            format_largest_effect(row, BULK_TERM, findings.levels)
            for _, row in top_sites.iterrows()
        ],
    }
    if len(findings.cell_types) > 1:
        columns["Pattern"] = list(top_sites["pattern"].fillna(MISSING_CELL))
        columns[CALLED_EFFECTS_HEADER] = [
            format_called_effects(row, findings.cell_types, findings.levels)
            for _, row in findings.table.loc[top_sites.index].iterrows()
        ]
    if "flag" in top_sites and top_sites["flag"].notna().any():
        columns["Flag"] = list(top_sites["flag"].fillna("").str.replace(";", ", "))
    table = pd.DataFrame(columns, top_sites.index).rename_axis("Site")
    return ReportSection(title, text, table=table)


def build_manhattan_section(findings: Findings) -> ReportSection:
    table = findings.table
    return ReportSection(
        "Manhattan plot",
        "The test of any effect, with hits in red. The solid line is the threshold for a hit, and "
        "the dotted one is p = 9e-8, the conventional threshold for a whole EPIC array. "
        + describe_manhattan_axis(table),
        figures=[render_figure(plot.manhattan, table, alt_text="Manhattan plot", column_span=3)],
    )


def describe_manhattan_axis(table: pd.DataFrame) -> str:
    """Return the caveat about missing positions for a Manhattan plot of `table`, if any."""
    if not has_positions(table):
        return (
            "No site table was given, so the sites are in the order of the matrix, and adjacent "
            "points need not be neighbours in the genome."
        )
    if missing_count := table["position"].isna().sum():
        return f"{format_count(missing_count)} sites without a position are not drawn."
    return ""


def build_qq_section(findings: Findings) -> ReportSection:
    table = findings.table
    tests = [
        test
        for test in (_TEST_LABELS if len(findings.cell_types) > 1 else ["any"])
        if f"p_{test}" in table and table[f"p_{test}"].notna().any()
    ]
    inflation = table.attrs["inflation"]
    return ReportSection(
        "QQ plots and inflation",
        "If the phenotype has no effect, the points follow the line and λ is near 1. A λ well "
        "above 1 indicates effects at most sites, or a confounder such as a batch or a missing "
        "cell type.",
        facts={
            _TEST_LABELS[test]: f"λ = {inflation[test]:.2f}" for test in tests if test in inflation
        },
        figures=[
            render_figure(plot.qq, table, test, alt_text=f"QQ plot: {test}") for test in tests[:3]
        ],
    )


def build_volcano_section(findings: Findings) -> ReportSection:
    table = findings.table
    cell_types = findings.cell_types if len(findings.cell_types) > 1 else []
    called_types = [name for name in cell_types if table[f"called_{name}"].any()]
    return ReportSection(
        "Volcano plots",
        "An effect is the change in methylation for a level or a unit of the phenotype. Red marks "
        "the hits in the bulk plot, and the calls in the plot of each cell type that has any. A "
        "type's plot shows its posterior effect, against the test of that type given all others.",
        figures=[
            render_figure(plot.volcano, table, term, alt_text=f"Volcano plot: {term}")
            for term in (BULK_TERM, *called_types)
        ],
    )


def build_exclusions_section(
    table: pd.DataFrame, result_column: str, notes: Sequence[str]
) -> ReportSection:
    """Return the counts, by status, of the sites whose `result_column` is NaN, and the `notes`."""
    counts = table["status"][table[result_column].isna().to_numpy()].value_counts()
    text, status_table = "No site was excluded.", None
    if len(counts):
        text = f"No result for {format_count(counts.sum())} of the sites."
        reasons = [_STATUS_DESCRIPTIONS.get(status, status) for status in counts.index]
        columns = {"Reason": reasons, "Sites": counts.map(format_count)}
        status_table = pd.DataFrame(columns).rename_axis("Status")
    if notes:
        text += " The notes of the analysis follow."
    return ReportSection("Exclusions and notes", text, table=status_table, items=notes)


def _count_hits(findings: Findings) -> int:
    return int(findings.table["hit"].sum())
