"""The columns and the note that show which results depend on the decisions on hidden factors."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxtca.confounders.hidden_factors import FactorSelection, HiddenFactors
from jaxtca.diagnostics import Diagnostics
from jaxtca.stats.fdr import DEFAULT_FDR

DEPENDENCE_COLUMNS = ("q_direct", "q_total", "factor_dependent")


def build_dependence_columns(
    q_values: np.ndarray,
    alternatives: Mapping[FactorSelection, np.ndarray],
    fdr: float = DEFAULT_FDR,
) -> dict[str, np.ndarray]:
    """Build the `DEPENDENCE_COLUMNS`.

    Args:
        q_values: Those of the analysis with the decided factors.
        alternatives: Those of the analyses in `HiddenFactors.list_alternatives`.
        fdr: A site depends on the factors if it is significant at this rate only without them.
    """
    # Each column gets its own array, so that a change to one in a table does not change another.
    direct = np.array(alternatives.get("direct", q_values))
    total = np.array(alternatives.get("total", q_values))
    return {
        "q_direct": direct,
        "q_total": total,
        "factor_dependent": find_factor_dependent(direct, total, fdr),
    }


def find_factor_dependent(direct: ArrayLike, total: ArrayLike, fdr: float) -> np.ndarray:
    """Find the sites whose q-value is at most `fdr` for the total effect, but not the direct."""
    return (np.asarray(total) <= fdr) & ~(np.asarray(direct) <= fdr)


def format_dependence_counts(is_dependent: pd.Series, is_hit: pd.Series) -> str:
    """Count the factor-dependent sites among the hits and outside them, for a summary."""
    hit_count = (is_dependent & is_hit).sum()
    return f"{hit_count:,} among the hits, and {is_dependent.sum() - hit_count:,} outside them"


def report_factor_dependence(
    factors: HiddenFactors, table: pd.DataFrame, phenotype_name: str, diagnostics: Diagnostics
) -> None:
    """Record a warning if any site of `table` is factor-dependent."""
    if not table["factor_dependent"].any():
        return
    is_adjusted = factors.decisions["adjusted"]
    diagnostics.record_warning(
        "factors_follow_phenotype",
        f"Hidden factors correlate with {phenotype_name!r}: {is_adjusted.sum()} adjusted for as "
        f"possible confounders, and {(~is_adjusted).sum()} left unadjusted as its effects. The "
        "column factor_dependent marks the sites that are significant only without them.",
        item_count=len(is_adjusted),
    )
