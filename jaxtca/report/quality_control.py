"""The quality control of arrays: a report of its own, and sections of a study's report."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes

from jaxtca.data.aliases import PathLike
from jaxtca.diagnostics import Diagnostic
from jaxtca.plot.style import BLUE, DARK_GRAY, RED, add_legend, get_group_color, prepare_axes
from jaxtca.preprocessing.quality_control import MAX_CONTAMINATION, PROMINENT_NOTE_CODES
from jaxtca.report.formatting import MISSING_CELL, format_count
from jaxtca.report.page import ReportSection, render_figure, write_page

_MAX_LISTED_SAMPLES = 200
# The label and the format of each metric.
_METRICS = {
    "detection_rate": ("Detection rate", ".1%"),
    "intensity": ("Intensity", ",.0f"),
    "bisulfite_conversion": ("Bisulfite conversion", ".1%"),
    "contamination": ("Contamination", ".1%"),
}


def write_preprocessing_report(
    qc: pd.DataFrame, notes: Sequence[Diagnostic], path: PathLike
) -> None:
    """Write the report of `preprocess_idats`, from its table `qc.csv`."""
    provenance = qc.attrs["provenance"]
    passed = f"{format_count((~qc['failed']).sum())} of {format_count(len(qc))} arrays passed."
    write_page(
        path,
        overwrite=False,
        title=f"Quality control of {provenance['options']['platform']} arrays",
        summary=f"{passed} {summarize_quality_control(notes)}".strip(),
        sections=[
            *build_quality_control_sections(qc),
            ReportSection("Notes", items=notes) if notes else None,
        ],
        provenance=provenance,
    )


def summarize_quality_control(notes: Sequence[Diagnostic]) -> str:
    """Return the notes on failed arrays and doubtful identities, for the top of a report."""
    return " ".join(note for note in notes if note.code in PROMINENT_NOTE_CODES)


def build_quality_control_sections(qc: pd.DataFrame | None) -> list[ReportSection]:
    """Return the sections on the arrays' quality and the samples' identity; none without `qc`."""
    return [] if qc is None else [_build_quality_section(qc), _build_identity_section(qc)]


def _build_quality_section(qc: pd.DataFrame) -> ReportSection:
    options = qc.attrs["provenance"]["options"]
    text = (
        f"The {options['platform']} arrays were corrected one by one for the channel of type I "
        "probes, non-linear dye bias and background (noob; Triche et al. 2013). Probes with a "
        "detection p-value above 0.05 (pOOBAH; Zhou et al. 2018) are missing."
    )
    if options["raw"]:
        text = f"The betas of the {options['platform']} arrays are neither corrected nor masked."
    facts = {}
    for name, (label, spec) in _METRICS.items():
        values = qc[name].dropna()
        facts[label] = "not available"
        if len(values):
            low, median, high = (format(value, spec) for value in values.quantile([0, 0.5, 1]))
            facts[label] = f"median {median}, from {low} to {high}"
    failed = qc[qc["failed"]]
    columns = {"Failed by": failed["failure"].str.replace(";", ", ")}
    for name in ("detection_rate", "intensity", "bisulfite_conversion"):
        label, spec = _METRICS[name]
        columns[label] = failed[name].map(f"{{:{spec}}}".format, na_action="ignore")
    figures = [
        render_figure(_draw_metric, qc, name, alt_text=f"{label} by array", left_margin=0.85)
        for name, (label, _) in _METRICS.items()
        if name != "contamination" and qc[name].notna().any()
    ]
    text += " Failed arrays are red. qc.csv has every array."
    table = _build_sample_table(failed, columns)
    return ReportSection("Array quality", text, facts, table, figures=figures)


def _build_identity_section(qc: pd.DataFrame) -> ReportSection:
    findings = pd.concat(
        [
            qc.loc[qc["sex_mismatch"], "predicted_sex"].map("Sex mismatch: predicted {}".format),
            qc["duplicate_of"].dropna().map("Same genotype as {}".format),
            qc.loc[qc["contamination"] > MAX_CONTAMINATION, "contamination"].map(
                "Contamination of about {:.0%}".format
            ),
        ]
    )
    findings = findings.groupby(level=0).agg("; ".join)
    compared_count = (qc["predicted_sex"].notna() & qc["reported_sex"].notna()).sum()
    text = (
        f"Sex was predicted from the intensities of X and Y for "
        f"{format_count(qc['predicted_sex'].count())} samples, and compared with the sheet for "
        f"{format_count(compared_count)}. Duplicates and contamination are judged from the SNP "
        "probes, where the array has them; in a tumour, loss of heterozygosity resembles "
        "contamination. "
    )
    advice = "These samples were kept. Correct the sheet, or remove their rows from it."
    text += advice if len(findings) else "Nothing was found."
    figures = []
    if qc["predicted_sex"].notna().any():
        figures.append(render_figure(_draw_sex_chromosomes, qc, alt_text="X and Y intensities"))
    if qc["contamination"].notna().any():
        figures.append(
            render_figure(_draw_metric, qc, "contamination", alt_text="Contamination by array")
        )
    table = _build_sample_table(qc.loc[findings.index], {"Finding": findings})
    return ReportSection("Sample identity", text, table=table, figures=figures)


def _build_sample_table(rows: pd.DataFrame, columns: dict[str, pd.Series]) -> pd.DataFrame | None:
    if rows.empty:
        return None
    names = {"Name": rows["name"]} if "name" in rows else {}
    table = pd.DataFrame(names | columns).head(_MAX_LISTED_SAMPLES).astype(object)
    return table.where(table.notna(), MISSING_CELL).rename_axis("Sample")


def _draw_metric(qc: pd.DataFrame, name: str, ax: Axes) -> None:
    prepare_axes(ax, "Array, in order of chip and position", _METRICS[name][0])
    rows = qc.sort_values(["chip", "position"]).reset_index(drop=True)
    for is_failed, group in rows.groupby("failed"):
        ax.plot(group.index + 1, group[name], "o", color=RED if is_failed else BLUE, markersize=3)


def _draw_sex_chromosomes(qc: pd.DataFrame, ax: Axes) -> None:
    prepare_axes(ax, "X, relative to autosomes", "Y, relative to autosomes")
    rows = qc[qc["predicted_sex"].notna()]
    colors = {"F": get_group_color(1), "M": get_group_color(0), "not in the sheet": DARK_GRAY}
    lines = {
        label: ax.plot("x_intensity", "y_intensity", "o", data=group, color=colors[label], ms=3)[0]
        for label, group in rows.groupby(rows["reported_sex"].fillna("not in the sheet"))
    }
    mismatches = rows[rows["sex_mismatch"]]
    ax.plot("x_intensity", "y_intensity", "o", data=mismatches, color=RED, ms=9, fillstyle="none")
    add_legend(ax, list(lines.values()), list(lines), title="Reported sex")
