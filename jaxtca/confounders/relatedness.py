"""Inference of the samples of one person or family, from the residuals alone.

Latent factors also make some pairs of samples correlated. Two properties distinguish them from
relatedness. A factor has a large eigenvalue, so the spectrum is capped before pairs are compared.
And a factor gives a continuum of correlations, whereas relatives are well separated from the
nearest unrelated sample.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform
from scipy.special import ndtri

from jaxtca.confounders.groupings import encode_groups
from jaxtca.confounders.residuals import StandardizedResiduals
from jaxtca.linalg.dense import compute_eigenpairs, compute_smaller_gram, normalize_rows
from jaxtca.stats.marchenko_pastur import compute_marchenko_pastur_edge

# The expected proportion of samples that are linked to an unrelated one, given that the cohort
# contains relatives.
_FALSE_LINK_RATE = 0.01
_NULL_PAIR_COUNT = 50_000  # estimates the null sd to within 1%
_BLOCK_VALUE_COUNT = 1 << 22


@dataclass(frozen=True)
class SampleCorrelations:
    """The pairs of samples that are more correlated than unrelated samples are.

    Attributes:
        profiles: One row for each sample. Inner products are correlations with factors capped.
        links: The symmetric matrix of those correlations, where they exceed `per_sample_threshold`.
        per_sample_threshold: A sample's largest correlation with an unrelated one exceeds this
            with probability `_FALSE_LINK_RATE`.
        familywise_threshold: The largest correlation of any unrelated pair exceeds this with the
            probability `alpha` of `compute_sample_correlations`.
    """

    profiles: np.ndarray
    links: sparse.csr_array
    per_sample_threshold: float
    familywise_threshold: float

    def find_significant_pairs(self, min_correlation: float) -> Int[np.ndarray, "pairs 2"]:
        """Return the pairs that exceed both `familywise_threshold` and `min_correlation`."""
        is_significant = self.links > max(min_correlation, self.familywise_threshold)
        return np.column_stack(sparse.triu(is_significant).nonzero())


def compute_sample_correlations(
    residuals: StandardizedResiduals, alpha: float
) -> SampleCorrelations:
    """Correlate all pairs of samples in blocks of rows, assuming a normal null distribution."""
    profiles = StandardizedResiduals(_cap_spectrum(residuals), residuals.basis).compute_profiles()
    n = len(profiles)
    null_mean, null_std = _estimate_null_moments(profiles)
    per_sample_threshold = null_mean - null_std * ndtri(_FALSE_LINK_RATE / n)
    familywise_threshold = null_mean - null_std * ndtri(alpha / (n * (n - 1) / 2))
    row_count = max(_BLOCK_VALUE_COUNT // n, 1)
    blocks = []
    for start in range(0, n, row_count):
        # The matrix is symmetric, so earlier columns are skipped.
        block = profiles[start : start + row_count] @ profiles[start:].T
        rows, columns = np.nonzero(block > per_sample_threshold)
        elements = block[rows, columns], (rows, columns + start)
        blocks.append(sparse.csr_array(elements, shape=(len(block), n)))
    upper_triangle = sparse.triu(sparse.vstack(blocks), 1)
    links = sparse.csr_array(upper_triangle + upper_triangle.T)
    return SampleCorrelations(profiles, links, per_sample_threshold, familywise_threshold)


def find_relatives(correlations: SampleCorrelations) -> np.ndarray | None:
    """Return each sample's group code, or None if there are no well-separated groups.

    Two sets of samples are merged if their mean correlation is nearer to that of typical relatives
    than to zero (average linkage). By the same rule, the typical sample's largest correlation with
    a non-member must be less than half of that with a member; otherwise the groups are arbitrary
    divisions of a continuum.
    """
    links = correlations.links
    significant = links.data[links.data > correlations.familywise_threshold]
    if not significant.size:
        return None
    threshold = max(float(np.median(significant)) / 2, correlations.per_sample_threshold)
    _, codes = connected_components(links > threshold, directed=False)
    for component in np.flatnonzero(np.bincount(codes) > 2):
        members = np.flatnonzero(codes == component)
        labels = _cluster_by_average_linkage(correlations.profiles[members], threshold)
        codes[members] = codes.max() + labels
    codes = encode_groups(codes)
    return codes if _are_groups_separated(correlations.profiles, codes) else None


def _cap_spectrum(residuals: StandardizedResiduals) -> np.ndarray:
    """Return the scores with their eigenvalues capped at the largest that noise would give.

    Removing the larger components entirely would also remove families, because a family of size s
    has the eigenvalue 1 + (s − 1) ρ.
    """
    rows = normalize_rows(residuals.scores)
    sample_count, site_count = rows.shape
    df = sample_count - residuals.basis.shape[1]
    cap = sample_count / df * compute_marchenko_pastur_edge(df, site_count)
    gram = compute_smaller_gram(rows)
    eigenvalues, vectors = compute_eigenpairs(gram, subset_by_value=(cap, np.inf))
    excess = (1 - np.sqrt(cap / eigenvalues)).astype(np.float32)
    if sample_count <= site_count:
        return rows - (vectors * excess) @ (vectors.T @ rows)
    return rows - (rows @ vectors * excess) @ vectors.T


def _estimate_null_moments(profiles: np.ndarray) -> tuple[float, float]:
    """Estimate the mean and sd of unrelated pairs' correlations, from the quartiles of many."""
    n = len(profiles)
    rows = np.linspace(0, n - 1, min(n, _NULL_PAIR_COUNT // n + 1)).astype(int)
    correlations = (profiles[rows] @ profiles.T)[rows[:, None] != np.arange(n)]
    lower, median, upper = np.quantile(correlations, [0.25, 0.5, 0.75])
    return float(median), float((upper - lower) / (2 * ndtri(0.75)))


def _cluster_by_average_linkage(profiles: np.ndarray, min_correlation: float) -> np.ndarray:
    """Return cluster labels that start at 1."""
    correlations = squareform(profiles @ profiles.T, checks=False).astype(float)
    max_correlation = correlations.max()
    dendrogram = hierarchy.linkage(max_correlation - correlations, "average")
    return hierarchy.fcluster(dendrogram, max_correlation - min_correlation, "distance")


def _are_groups_separated(profiles: np.ndarray, codes: np.ndarray) -> bool:
    n = len(codes)
    grouped_samples = np.flatnonzero(np.bincount(codes)[codes] > 1)
    if not grouped_samples.size:
        return False
    rows = grouped_samples[:: 1 + len(grouped_samples) * n // _BLOCK_VALUE_COUNT]
    correlations = profiles[rows] @ profiles.T
    is_same_group = codes[rows, None] == codes
    is_relative = is_same_group & (rows[:, None] != np.arange(n))
    max_related = np.where(is_relative, correlations, 0).max(axis=1)
    max_unrelated = np.where(is_same_group, 0, correlations).max(axis=1)
    return bool(np.median(max_unrelated / max_related) < 1 / 2)
