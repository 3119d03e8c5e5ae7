"""The score statistics, computed from a site's standardised scores.

These functions run on the device for the observed phenotype, and on the host for the permutations
of `permutation_null`.
"""

from typing import NamedTuple

from jaxtyping import Float

from jaxtca.linalg import Leaf
from jaxtca.stats.null_distribution import convert_to_chi_square


class ScoreStatistics(NamedTuple):
    """Statistics that are approximately χ² without an effect. `permutation_null` calibrates them.

    Attributes:
        bulk: For an effect that is equal in all cell types.
        marginal: For an effect in a single, unspecified cell type: 2 log of the mean over types of
            the likelihood ratio exp(χ² / 2).
        joint: For effects of any pattern. `joint - bulk` tests whether the types differ.
    """

    bulk: Leaf
    marginal: Leaf
    joint: Leaf


def compute_score_statistics(
    whitened_scores: Float[Leaf, "k d ..."],
    marginal_scores: Float[Leaf, "k d ..."],
    bulk_df: Leaf,
    contrast_df: Leaf,
) -> ScoreStatistics:
    """Compute the bulk, marginal and joint statistics from scores of variance 1.

    Args:
        whitened_scores: Uncorrelated scores: that of the bulk effect, then those of contrasts
            between the cell types.
        marginal_scores: Each cell type's score, assuming that no other type has an effect.
        bulk_df: The degrees of freedom of the variance estimate that standardised the bulk score.
        contrast_df: The same for the contrasts.
    """
    xp = whitened_scores.__array_namespace__()
    k, d = whitened_scores.shape[:2]
    squares = xp.sum(whitened_scores * whitened_scores, axis=1)
    bulk = convert_to_chi_square(squares[0], d, bulk_df)
    contrasts = convert_to_chi_square(xp.sum(squares[1:], axis=0), (k - 1) * d, contrast_df)

    marginal_squares = xp.sum(marginal_scores * marginal_scores, axis=1)
    by_type = convert_to_chi_square(marginal_squares, d, bulk_df[None])
    maximum = xp.max(by_type, axis=0)
    mean_ratio = xp.mean(xp.exp((by_type - maximum[None]) / 2), axis=0)
    return ScoreStatistics(bulk, marginal=maximum + 2 * xp.log(mean_ratio), joint=bulk + contrasts)


def compute_conditional_statistics(
    whitened_scores: Float[Leaf, "k d ..."], directions: Float[Leaf, "k d m"], df: Leaf
) -> Float[Leaf, "k ..."]:
    """Test each cell type given the others, by projecting the scores on its `directions`."""
    xp = whitened_scores.__array_namespace__()
    _, d, *batch_shape = whitened_scores.shape
    projected = xp.tensordot(directions, xp.reshape(whitened_scores, (-1, *batch_shape)), axes=1)
    return convert_to_chi_square(xp.sum(projected * projected, axis=1), d, df[None])
