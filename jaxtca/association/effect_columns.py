"""Names of the result columns that hold effects, and the rule that combines their parts.

Every table with effects (`associate`, `ewas`, `meta`, `regions`, `meqtl`, the composition table
and saved summaries) is written and read through these functions. No code parses a column name,
because cell types and levels can contain any character.
"""

from collections.abc import Sequence
from typing import Literal

type EffectQuantity = Literal["effect", "se", "posterior_effect", "posterior_sd"]

# The term that stands for one effect common to all cell types.
BULK_TERM = "bulk"


def append_level_suffixes(name: str, levels: Sequence[str]) -> list[str]:
    """Return `name[level]` for each of `levels`, or `name` alone if there is only one level."""
    return [name] if len(levels) == 1 else [f"{name}[{level}]" for level in levels]


def get_effect_columns(
    quantity: EffectQuantity, terms: str | Sequence[str] | None, levels: Sequence[str]
) -> list[str]:
    """Return the names of the columns that hold `quantity`, ordered by term and then by level.

    The order is that of `CellTypeEffects.estimate.reshape(site_count, -1)`.

    Args:
        quantity: "effect" for estimates, or "se" for their standard errors. Results with calls also
            have "posterior_effect" and "posterior_sd" for each cell type.
        terms: A cell type, `BULK_TERM`, or a sequence of these. None gives the columns of a table
            that has no terms: that of a global effect, or the composition table.
        levels: The phenotype's design columns: its non-reference levels, or the name of a numeric
            phenotype.

    Example:
        >>> get_effect_columns("effect", ["CD4", "B"], ["case"])
        ['effect_CD4', 'effect_B']
        >>> get_effect_columns("se", BULK_TERM, ["mild", "severe"])
        ['se_bulk[mild]', 'se_bulk[severe]']
        >>> get_effect_columns("effect", None, ["age"])
        ['effect']
    """
    if terms is None:
        return append_level_suffixes(quantity, levels)
    return [
        column
        for term in ([terms] if isinstance(terms, str) else terms)
        for column in append_level_suffixes(f"{quantity}_{term}", levels)
    ]
