"""Bins of samples with similar fractions, within which the variance fit sums squared residuals.

Binning discards the information in differences within a bin, and makes the cost of the fit
independent of the number of samples.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxtca.linalg import Leaf

# 2⁵: enough to split once along each of the five directions in which six fractions vary.
_MAX_BINS = 32
# The variance of χ² on one degree of freedom, which is the square of a standard normal.
CHI_SQUARED_VARIANCE = 2


class BinnedResiduals(NamedTuple):
    """Each site's sum of squares S_b and degrees of freedom f_b, times its likelihood weight."""

    sum_of_squares: Float[Leaf, "bins sites"]
    df: Float[Leaf, "bins sites"]


class VarianceBins(NamedTuple):
    """Bins of samples with similar fractions, and therefore similar variances.

    Attributes:
        membership: 1 where the sample is in the bin.
        one_minus_leverage: Each sample's residual degrees of freedom after fitting the mean, as in
            REML.
        variance_design: The bin's mean of `WhitenedBasis.variance_design`.
        whitened_fractions: The row a_b for which (a_bᵀλ)² is the bin's mean of (a_iᵀλ)², where a_i
            are the `WhitenedBasis.whitened_fractions`. That is exact if all λ_h are equal, and to
            first order in their differences.
    """

    membership: Float[Leaf, "n bins"]
    one_minus_leverage: Float[Leaf, " n"]
    variance_design: Float[Leaf, "bins k+1"]
    whitened_fractions: Float[Leaf, "bins k"]

    def compute_df_proportions(self) -> Float[Leaf, " bins"]:
        """Compute each bin's proportion of a complete site's degrees of freedom."""
        return self.one_minus_leverage @ self.membership / self.one_minus_leverage.sum()

    def compute_likelihood_weights(
        self, squares: Float[Leaf, "sites n"], observed: Float[Leaf, "#sites n"]
    ) -> Float[Leaf, " sites"]:
        """Downweight sites by the overdispersion of their squared residuals (quasi-likelihood).

        Heavy tails would otherwise exaggerate the differences between variances.
        """
        xp = squares.__array_namespace__()
        deviations = squares - observed * self.one_minus_leverage[None]
        dispersion = (deviations**2).sum(1) / (observed @ self.one_minus_leverage**2)
        return CHI_SQUARED_VARIANCE / xp.maximum(dispersion, CHI_SQUARED_VARIANCE)

    def sum_residuals(
        self,
        squares: Float[Leaf, "sites n"],
        observed: Float[Leaf, "#sites n"],
        residual_df: Float[Leaf, " #sites"],
    ) -> BinnedResiduals:
        """Sum the `squares` of `InitialFit.residuals` by bin, in NumPy or JAX."""
        weights = self.compute_likelihood_weights(squares, observed)[:, None]
        df = (observed * self.one_minus_leverage[None]) @ self.membership
        df = df * (residual_df / df.sum(1))[:, None]
        return BinnedResiduals((weights * (squares @ self.membership)).T, (weights * df).T)


def build_variance_bins(
    q: np.ndarray, variance_design: np.ndarray, whitened_fractions: np.ndarray
) -> VarianceBins:
    """Bin the samples by their rows of `variance_design`. All are fields of `WhitenedBasis`."""
    bin_count = min(len(q), _MAX_BINS)
    labels = _partition_points(variance_design, bin_count)
    membership = (labels[:, None] == np.arange(bin_count)).astype(float)
    one_minus_leverage = np.maximum(1 - (q**2).sum(1), 0)
    bin_df = (one_minus_leverage @ membership)[:, None]

    def average_by_bin(values: np.ndarray) -> np.ndarray:
        sums = membership.T @ (one_minus_leverage[:, None] * values)
        # An empty bin has no weight in the fit, but its variance must not be zero.
        return np.divide(sums, bin_df, out=np.ones_like(sums), where=bin_df > 0)

    products = average_by_bin(whitened_fractions * whitened_fractions.sum(1, keepdims=True))
    return VarianceBins(
        membership=membership,
        one_minus_leverage=one_minus_leverage,
        variance_design=average_by_bin(variance_design),
        whitened_fractions=products / np.sqrt(products.sum(1, keepdims=True)),
    )


def _partition_points(points: np.ndarray, bin_count: int) -> np.ndarray:
    """Repeatedly split the bin with the largest scatter at its mean, across its principal axis."""
    labels = np.zeros(len(points), int)
    scatter = np.zeros(bin_count)
    for new_label in range(1, bin_count):
        split_label = scatter.argmax()
        rows = np.flatnonzero(labels == split_label)
        centered = points[rows] - points[rows].mean(0)
        principal_axis = np.linalg.eigh(centered.T @ centered).eigenvectors[:, -1]
        is_above = centered @ principal_axis > 0
        if is_above.all() or not is_above.any():  # every bin holds identical points
            break
        labels[rows[is_above]] = new_label
        scatter[split_label] = _compute_scatter(centered[~is_above])
        scatter[new_label] = _compute_scatter(centered[is_above])
    return labels


def _compute_scatter(points: np.ndarray) -> float:
    return len(points) * points.var(0).sum()
