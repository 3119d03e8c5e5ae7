"""Rotation of principal components to factors that each move as few sites as possible.

Principal components are arbitrary mixtures of the sources of variation. Sources that move different
sites are separated by the rotation that maximises the loadings' fourth powers (quartimax), which
is independent component analysis with the kurtosis as its contrast.
"""

import numpy as np
from jaxtyping import Float

# Factors that the loadings can separate converge in about ten steps. Later steps only move among
# mixtures of the others, which are equally good.
_MAX_ITERATIONS = 50
_RELATIVE_TOLERANCE = 1e-5
# Noise exceeds this at fewer than 1 in 10,000 sites.
_SIGNIFICANT_LOADING_Z = 4.0


def compute_sparse_rotation(
    loadings: Float[np.ndarray, "sites factors"],
) -> Float[np.ndarray, "factors factors"]:
    """Compute the orthogonal R that maximises Σ (L R)⁴ for orthonormal `loadings` L.

    Each step replaces R by the orthogonal matrix that is nearest to the gradient. The criterion is
    convex, so no step reduces it.
    """
    rotation = np.eye(loadings.shape[1])
    previous_criterion = 0.0
    for _ in range(_MAX_ITERATIONS):
        rotated = loadings @ rotation
        gradient = loadings.T @ (rotated * rotated * rotated)
        u, singular_values, vt = np.linalg.svd(gradient)
        rotation = u @ vt
        criterion = singular_values.sum()
        if abs(criterion - previous_criterion) <= _RELATIVE_TOLERANCE * criterion:
            break
        previous_criterion = criterion
    return rotation


def estimate_site_proportions(
    loadings: Float[np.ndarray, "sites factors"], variances: Float[np.ndarray, "sites factors"]
) -> Float[np.ndarray, " factors"]:
    """Estimate the proportion of sites that each factor moves, as the larger of two lower bounds.

    One is (Σ λ²)² / Σ λ⁴ / sites, which is exact for loadings λ of one size, however small. Its
    moments are unbiased for `loadings` whose normal errors have the given `variances`. The other is
    the proportion of significant loadings, which is nearly exact for large ones of any shape.
    """
    squares = np.square(loadings)
    second_moment = (squares - variances).mean(axis=0)
    fourth_moment = (squares * (squares - 6 * variances) + 3 * variances**2).mean(axis=0)
    effective_proportions = second_moment**2 / np.maximum(fourth_moment, second_moment**2)
    is_significant = squares > _SIGNIFICANT_LOADING_Z**2 * variances
    return np.maximum(effective_proportions, is_significant.mean(axis=0))
