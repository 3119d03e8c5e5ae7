"""The Mantel test of whether members of a group are more correlated than random samples.

The statistic is T = Σ cᵢⱼ over the pairs within groups, where c is the correlation of two samples'
residuals. Its mean and variance over all permutations of the labels are exact (Mantel 1967), so
they hold however strongly the sites are correlated.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import chdtrc

from jaxtca.confounders.groupings import build_membership_matrix, compute_effective_count
from jaxtca.linalg.dense import compute_smaller_gram


class MantelTestResult(NamedTuple):
    """The test of one grouping.

    Attributes:
        excess_correlation: The mean correlation within groups, minus that of all pairs.
        z_score: The standardised T.
        p_value: The probability of a T at least as large under random labels.
    """

    excess_correlation: float
    z_score: float
    p_value: float


NULL_MANTEL_RESULT = MantelTestResult(0.0, 0.0, 1.0)


class _PairSumsOfSquares(NamedTuple):
    """The orthogonal decomposition aᵢⱼ = mean + uᵢ + uⱼ + vᵢⱼ of a symmetric matrix, for i ≠ j.

    Attributes:
        mean: The mean of the off-diagonal elements.
        additive: Σ (uᵢ + uⱼ)² over pairs, which has n − 1 dimensions.
        residual: Σ vᵢⱼ² over pairs, which has n (n − 3) / 2 dimensions.
    """

    mean: float
    additive: float
    residual: float


@dataclass(frozen=True)
class MantelTest:
    """Tests groupings of one set of samples, without forming the matrix of all pairs.

    Attributes:
        profiles: One row for each sample. The inner product of two rows is cᵢⱼ.
        squared_norms: The diagonal cᵢᵢ.
        sums_of_squares: The decomposition of c.
    """

    profiles: np.ndarray
    squared_norms: np.ndarray
    sums_of_squares: _PairSumsOfSquares

    @classmethod
    def from_profiles(cls, profiles: np.ndarray) -> Self:
        """Precompute the terms that do not depend on the grouping. It needs at least 4 samples."""
        squared_norms = np.einsum("ij,ij->i", profiles, profiles).astype(float)
        row_sums = profiles @ profiles.sum(axis=0) - squared_norms
        all_squares = np.square(compute_smaller_gram(profiles)).sum(dtype=float)
        pair_squares = (all_squares - squared_norms @ squared_norms) / 2
        return cls(profiles, squared_norms, _decompose_pairs(row_sums, pair_squares))

    def test_grouping(self, codes: np.ndarray, explained_sum: float = 0.0) -> MantelTestResult:
        """Test the grouping `codes`, after subtracting `explained_sum` from T.

        The p-value uses a χ² distribution with one degree of freedom per group. That is exact if
        the residuals consist of one factor; with more factors, T is less skewed.
        """
        n = len(codes)
        sizes = np.bincount(codes)
        pair_counts = sizes * (sizes - 1) / 2
        pair_count = pair_counts.sum()
        design = _decompose_pairs(sizes[codes] - 1.0, pair_count)
        variance = design.additive * self.sums_of_squares.additive / (n - 1)
        variance += design.residual * self.sums_of_squares.residual / (n * (n - 3) / 2)
        if not variance > 0:
            return NULL_MANTEL_RESULT
        group_sums = build_membership_matrix(codes) @ self.profiles
        statistic = (np.square(group_sums).sum(dtype=float) - self.squared_norms.sum()) / 2
        excess = statistic - explained_sum - pair_count * self.sums_of_squares.mean
        z_score = excess / np.sqrt(variance)
        df = max(compute_effective_count(pair_counts) - 1, 1)
        p_value = chdtrc(df, max(df + z_score * np.sqrt(2 * df), 0))
        return MantelTestResult(float(excess / pair_count), float(z_score), float(p_value))


def _decompose_pairs(row_sums: np.ndarray, pair_squares: float) -> _PairSumsOfSquares:
    """Decompose a matrix, given its off-diagonal `row_sums` and Σ aᵢⱼ² over pairs."""
    n = len(row_sums)
    pair_count = n * (n - 1) / 2
    mean = row_sums.sum() / 2 / pair_count
    additive = np.square(row_sums - row_sums.mean()).sum() / (n - 2)
    residual = max(pair_squares - pair_count * mean**2 - additive, 0)
    return _PairSumsOfSquares(mean, additive, residual)
