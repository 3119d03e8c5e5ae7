"""The hidden factors of one analysis, and which of them it adjusts for.

An analysis adjusts for every factor except those that are decided to be effects of the phenotype.
Where any factor correlates with the phenotype, it also runs with all of those factors (the direct
effect) and with none of them (the total effect), so that no decision can hide a signal.
"""

import json
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxtca.confounders.factor_evidence import decide_factors
from jaxtca.confounders.latent_factors import (
    LatentFactorCount,
    LatentFactors,
    estimate_protected_factors,
)
from jaxtca.confounders.sample_records import find_sample_records
from jaxtca.confounders.sample_weights import estimate_sample_weights
from jaxtca.confounders.site_subsample import prepare_subsample, remove_significant_effects
from jaxtca.linalg.dense import compute_orthonormal_basis, project_out

type FactorSelection = Literal["decided", "direct", "total"]

_DECISION_TYPES = {
    "decision": str,
    "reason": str,
    "adjusted": bool,
    "correlation": float,
    "p": float,
    "site_proportion": float,
    "record": str,
    "record_is_technical": bool,
    "record_r_squared": float,
    "batch": str,
    "batch_r_squared": float,
    "slope_ratio": float,
    "slope_ratio_se": float,
}


@dataclass(frozen=True, eq=False)
class HiddenFactors:
    """All hidden factors, with the decisions on those that correlate with the phenotype.

    Attributes:
        values: Samples × factors, each with sd 1.
        decisions: One row for each factor that correlates with the phenotype. The columns are those
            of `Study.factor_decisions`.
    """

    values: pd.DataFrame
    decisions: pd.DataFrame

    def select_factors(self, selection: FactorSelection = "decided") -> pd.DataFrame:
        """Return the factors that one version of the analysis adjusts for."""
        omitted = {
            "decided": self.decisions.index[~self.decisions["adjusted"]],
            "direct": self.decisions.index[:0],
            "total": self.decisions.index,
        }
        return self.values.drop(columns=omitted[selection])

    @classmethod
    def from_adjusted(cls, values: pd.DataFrame) -> Self:
        """Wrap factors that are all adjusted for, and on which no decision is known."""
        return cls(values, build_decision_table({}))

    def build_summary(self) -> dict[str, dict[str, object]]:
        """Return the decisions by factor, for JSON. They have no sample IDs, so can be shared."""
        return json.loads(self.decisions.to_json(orient="index", double_precision=15))

    def list_alternatives(self) -> list[FactorSelection]:
        """List the selections whose factors differ from the decided ones."""
        is_adjusted = self.decisions["adjusted"]
        differs: dict[FactorSelection, bool] = {
            "direct": not is_adjusted.all(),
            "total": is_adjusted.any(),
        }
        return [selection for selection, is_different in differs.items() if is_different]


def build_decision_table(rows: dict[str, dict[str, object]]) -> pd.DataFrame:
    """Build the table of `HiddenFactors.decisions` from its rows by factor, which may be none."""
    table = pd.DataFrame(list(rows.values()), pd.Index(rows, dtype=str), list(_DECISION_TYPES))
    return table.astype(_DECISION_TYPES).rename_axis("factor")


def find_hidden_factors(
    values: Float[np.ndarray, "sites n"],
    nuisance_columns: Float[np.ndarray, "n p"],
    phenotype: Float[np.ndarray, "n d"],
    sheet: pd.DataFrame,
    factor_count: LatentFactorCount,
    fractions: Float[np.ndarray, "n k"] | None = None,
) -> HiddenFactors:
    """Estimate and decide the hidden factors, for an analysis that does not whiten its samples.

    Args:
        values: Random sites × samples, NaN where missing. Pass `SUBSAMPLE_SITE_COUNT` sites if
            there are that many.
        nuisance_columns: The columns that the analysis adjusts for, of any rank and scale. They
            must span the intercept.
        phenotype: The phenotype's columns, without a reference level.
        sheet: One row for each sample, indexed by ID, without the phenotype's own columns.
        factor_count: The value of `hidden_factors`. All of a requested number are adjusted for.
        fractions: If given, the factors also do not absorb effects that differ between cell types.

    Raises:
        InputError: If `factor_count` is too large.
    """
    latent_factors = LatentFactors(np.empty((len(sheet), 0)))
    basis = compute_orthonormal_basis(nuisance_columns)
    tested_basis = compute_orthonormal_basis(project_out(phenotype, basis))
    bulk_count = tested_basis.shape[1]
    if fractions is not None:
        products = (fractions[:, 1:, None] * phenotype[:, None]).reshape(len(sheet), -1)
        contrasts = project_out(products, np.hstack([basis, tested_basis]))
        tested_basis = np.hstack([tested_basis, compute_orthonormal_basis(contrasts)])

    if factor_count and len((subsample := prepare_subsample(values, basis)).values):
        adjusted = remove_significant_effects(subsample, basis, tested_basis)
        # Without the weights, each noisy sample would be detected as a factor.
        weights = estimate_sample_weights(adjusted.subsample, basis, tested_basis)
        adjusted = adjusted.apply_weights(weights)
        nuisance_basis = compute_orthonormal_basis(weights[:, None] * basis)
        # The removed effects are coordinates in `tested_basis`, so its columns keep their signs.
        q, r = np.linalg.qr(project_out(weights[:, None] * tested_basis, nuisance_basis))
        tested_basis = q * np.copysign(1, np.diag(r))[None]
        latent_factors = estimate_protected_factors(
            adjusted, nuisance_basis, tested_basis, bulk_count, factor_count
        ).transform_samples(lambda columns: columns / weights[:, None])
    return decide_hidden_factors(
        latent_factors, phenotype, nuisance_columns, sheet, adjust_all=factor_count != "auto"
    )


def decide_hidden_factors(
    factors: LatentFactors,
    phenotype: Float[np.ndarray, "n d"],
    nuisance_columns: Float[np.ndarray, "n p"],
    sheet: pd.DataFrame,
    *,
    adjust_all: bool,
) -> HiddenFactors:
    """Decide on each of `factors` that correlates with the phenotype, from the records of `sheet`.

    With `adjust_all`, the decisions are only reported.
    """
    names = [f"factor_{index + 1}" for index in range(factors.values.shape[1])]
    values = pd.DataFrame(factors.values, sheet.index, names)
    if not factors.correlated:
        return HiddenFactors.from_adjusted(values)
    nuisance_basis = compute_orthonormal_basis(nuisance_columns)
    decisions = decide_factors(factors, phenotype, nuisance_basis, find_sample_records(sheet))
    rows = {}
    for factor, evidence in zip(factors.correlated, decisions, strict=True):
        corrected = factors.values[:, factor.column] + evidence.compute_slope_correction()
        values[names[factor.column]] = corrected / corrected.std()
        row: dict[str, object] = {
            "decision": evidence.decision,
            "reason": evidence.reason,
            "adjusted": adjust_all or evidence.decision != "effect",
            "correlation": evidence.correlation,
            "p": factor.p_value,
            "site_proportion": factor.site_proportion,
            "record": "",
            "record_is_technical": False,
            "batch": "",
        }
        if fit := evidence.explaining_fit:
            row |= {
                "record": fit.record.name,
                "record_is_technical": fit.record.is_technical,
                "record_r_squared": fit.partial_r_squared,
            }
        if fit := evidence.batch_fit:
            row |= {
                "batch": fit.record.name,
                "batch_r_squared": fit.partial_r_squared,
                "slope_ratio": fit.slope_ratio,
                "slope_ratio_se": fit.standard_error,
            }
        rows[names[factor.column]] = row
    return HiddenFactors(values, build_decision_table(rows))
