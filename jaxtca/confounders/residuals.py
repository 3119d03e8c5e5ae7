"""Standardised residuals at a subsample of sites, from which samples' correlations are computed."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxtca.linalg.dense import compute_orthonormal_basis, normalize_rows, project_out

# Residuals are clipped at this many robust standard deviations, so that one outlier in each of two
# samples cannot make them correlated. This conventional bound affects 1% of normal values.
_CLIP_THRESHOLD = 2.5
_NORMAL_MEAN_DEVIATION = np.sqrt(2 / np.pi)
_ROUNDING_TOLERANCE = 1e-5  # the relative error that a float32 fit accumulates


@dataclass(frozen=True)
class StandardizedResiduals:
    """The residuals of each sample at a subsample of sites.

    Attributes:
        scores: Residuals with a similar variance at every site, and 0 where a value is missing.
        basis: The orthonormal columns that `scores` are orthogonal to.
    """

    scores: Float[np.ndarray, "n sites"]
    basis: Float[np.ndarray, "n p"]

    def compute_profiles(self) -> Float[np.ndarray, "n sites+p"]:
        """Compute one row per sample, such that inner products are correlations minus their bias.

        Fitting Q gives independent samples the correlation −qᵢ·qⱼ / √((1 − |qᵢ|²)(1 − |qⱼ|²)).
        Appending qᵢ / √(1 − |qᵢ|²) to each row cancels it.
        """
        one_minus_leverage = 1 - np.square(self.basis).sum(axis=1)
        # A sample that has its own column in the design has no residual.
        has_residual = one_minus_leverage > _ROUNDING_TOLERANCE
        leverage_factor = np.sqrt(np.maximum(one_minus_leverage, _ROUNDING_TOLERANCE))
        parts = [normalize_rows(self.scores), self.basis / leverage_factor[:, None]]
        return np.hstack(parts, dtype=np.float32) * has_residual[:, None]

    def adjust_for_columns(self, columns: Float[np.ndarray, "n c"]) -> "StandardizedResiduals":
        """Return the residuals after also adjusting for `columns`."""
        basis = compute_orthonormal_basis(np.column_stack([self.basis, columns]))
        return StandardizedResiduals(project_out(self.scores, basis), basis)


def compute_standardized_residuals(
    values: Float[np.ndarray, "sites n"], covariates: Float[np.ndarray, "n p"]
) -> StandardizedResiduals:
    """Regress `values` on an intercept and `covariates`, then scale and clip the residuals.

    Non-finite values are missing. Sites without residual variation are dropped.
    """
    basis = compute_orthonormal_basis(np.column_stack([np.ones(values.shape[1]), covariates]))
    observed = np.isfinite(values).T
    observed_count = np.maximum(observed.sum(axis=0), 1)
    zero_filled = np.where(observed, values.T, 0).astype(np.float32)
    mean = zero_filled.sum(axis=0, dtype=float) / observed_count
    centered = (zero_filled - mean.astype(np.float32)) * observed
    residuals = project_out(centered, basis) * observed
    std = np.abs(residuals).sum(axis=0, dtype=float) / observed_count / _NORMAL_MEAN_DEVIATION
    is_variable = std > _ROUNDING_TOLERANCE * np.abs(zero_filled).max(axis=0)
    standardized = residuals[:, is_variable] / std[is_variable].astype(np.float32)
    clipped = np.clip(standardized, -_CLIP_THRESHOLD, _CLIP_THRESHOLD)
    return StandardizedResiduals(project_out(clipped, basis), basis)
