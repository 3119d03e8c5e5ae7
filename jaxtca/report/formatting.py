"""The text of numbers and site annotations in reports."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from jaxtca.plot.result_columns import format_largest_effect, has_positions

MISSING_CELL = "–"
CALLED_EFFECTS_HEADER = "Called in: posterior effect ± SD"


def format_count(number: Any) -> str:
    return f"{int(number):,}"


def format_probability(p: float) -> str:
    """Format a probability with two significant digits. It may have underflowed, or be NaN."""
    if pd.isna(p):
        return MISSING_CELL
    return "< 1e-300" if p < 1e-300 else f"{p:.2g}" if p >= 1e-3 else f"{p:.1e}"


def format_called_effects(row: pd.Series, cell_types: Sequence[str], levels: Sequence[str]) -> str:
    """List the called types with their posterior effects, and types with equal text together."""
    types_by_effect: dict[str, list[str]] = {}
    for name in cell_types:
        if row[f"called_{name}"]:
            effect = format_largest_effect(row, name, levels, is_posterior=True)
            types_by_effect.setdefault(effect, []).append(name)
    entries = (f"{', '.join(names)}: {effect}" for effect, names in types_by_effect.items())
    return "; ".join(entries) or MISSING_CELL


def format_annotation_columns(rows: pd.DataFrame) -> dict[str, list[str]]:
    """Return the report columns "Position" and "Gene", for those annotations that `rows` has."""
    columns = {}
    if has_positions(rows):
        columns["Position"] = [
            "" if pd.isna(position) else f"{chromosome}:{format_count(position)}"
            for chromosome, position in zip(rows["chromosome"], rows["position"], strict=True)
        ]
    if "gene" in rows:
        columns["Gene"] = [
            "" if pd.isna(gene) else str(gene).replace(";", ", ") for gene in rows["gene"]
        ]
    return columns
