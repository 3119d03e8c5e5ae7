"""The association of principal components with the phenotype, from the sites' effects.

A site's estimated effect is its direct effect plus its loadings times the components' slopes on the
phenotype. A robust regression of the effects on the loadings separates the two (Wang, Zhao, Hastie
and Owen 2017). The noise in the loadings attenuates a slope by 1 − noise eigenvalue / eigenvalue
(McKennan and Nicolae 2019).
"""

from functools import partial

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from jaxtca.stats.irls import IrlsFit, fit_irls

# Direct effects are capped at a relative eigenvalue half-way between noise, at 1, and the weakest
# factor, at 2.
_MAX_DIRECT_EFFECT_EIGENVALUE = 1.5
_BISQUARE_CONSTANT = 4.685  # gives 95% efficiency (Holland and Welsch 1977)
_IRLS_ITERATIONS = 10
# The median |z| at which the typical site's direct effect is as large as its noise.
_DENSE_DEVIATION = float(np.sqrt(2) * ndtri(0.75))


def fit_loading_slopes(
    loadings: Float[np.ndarray, "sites factors"],
    sparse_loadings: Float[np.ndarray, "sites factors"],
    eigenvalues: Float[np.ndarray, " factors"],
    noise_eigenvalue: float,
    effects: Float[np.ndarray, " sites"],
) -> Float[np.ndarray, " factors"]:
    """Regress `effects` on orthonormal `loadings` by Tukey's bisquare.

    The scale is the sd at a site without a direct effect. If the median absolute residual is
    larger, most sites have one, and that median is the scale.

    A factor at few sites has only noise for its other loadings. They would pull its slope towards
    zero, until its own sites were rejected as outliers. So the start gives most weight to the
    largest of `sparse_loadings`, a rotation of `loadings`, and outliers are judged by the slopes
    without attenuation. The result is attenuated, as that of least squares is.
    """
    noise_std = np.sqrt(noise_eigenvalue / len(loadings))

    def compute_absolute_deviation_weights(residuals: np.ndarray) -> np.ndarray:
        return 1 / np.maximum(np.abs(residuals), noise_std)

    def compute_residual_std(slopes: np.ndarray) -> float:
        """The noise in the loadings adds to that of the effects."""
        return noise_std * np.sqrt(1 + np.sum(slopes**2 / eigenvalues))

    def fit_absolute_deviations(design: np.ndarray) -> IrlsFit:
        start = fit_irls(design, effects, np.ones_like, effects, 1).residuals
        return fit_irls(
            design, effects, compute_absolute_deviation_weights, start, _IRLS_ITERATIONS
        )

    start = fit_absolute_deviations(loadings)
    if np.median(np.abs(start.residuals)) > _DENSE_DEVIATION * compute_residual_std(
        start.coefficients
    ):
        # The typical site has a direct effect. If those share a sign, a component whose loadings
        # also do would absorb their mean.
        start = fit_absolute_deviations(np.column_stack([loadings, np.ones(len(loadings))]))
        effects = effects - start.coefficients[-1]
    residuals = start.residuals
    median_deviation = np.median(np.abs(residuals))
    for column in sparse_loadings.T:
        ratios = np.divide(residuals, column, out=np.zeros(len(column)), where=column != 0)
        slope = np.quantile(ratios, 0.5, weights=column**4, method="inverted_cdf")
        residuals = residuals - slope * column

    corrections = 1 + _compute_noise_ratios(eigenvalues, noise_eigenvalue)
    slopes = loadings.T @ (effects - residuals)
    for _ in range(_IRLS_ITERATIONS):
        cutoff = _BISQUARE_CONSTANT * max(compute_residual_std(slopes), median_deviation)
        compute_weights = partial(_compute_bisquare_weights, cutoff=cutoff)
        attenuated = fit_irls(loadings, effects, compute_weights, residuals, 1).coefficients
        slopes = attenuated * corrections
        residuals = effects - loadings @ slopes
    return attenuated


def cap_direct_effects(
    direct_effects: Float[np.ndarray, "sites m"],
    slopes: Float[np.ndarray, "m factors"],
    eigenvalues: Float[np.ndarray, " factors"],
    noise_eigenvalue: float,
) -> Float[np.ndarray, "sites m"]:
    """Limit the singular values of `direct_effects` to about those of a study without any.

    The attenuation of the slopes leaves part of each factor in the direct effects. That part must
    not be capped, or a strong batch would be only partly adjusted for.
    """
    remainder = (slopes * _compute_noise_ratios(eigenvalues, noise_eigenvalue)) @ slopes.T
    excesses, vectors = np.linalg.eigh(remainder / noise_eigenvalue)
    limits = noise_eigenvalue * np.maximum(1 + excesses, _MAX_DIRECT_EFFECT_EIGENVALUE)
    root = vectors * np.sqrt(limits)
    u, singular_values, vt = np.linalg.svd(
        direct_effects @ np.linalg.inv(root).T, full_matrices=False
    )
    return u * np.minimum(singular_values, 1) @ vt @ root.T


def estimate_excess_slope_variance(
    direct_effects: Float[np.ndarray, "sites m"], noise_std: float
) -> float:
    """Estimate the error that large direct effects at many sites add to every factor's slope.

    A slope's variance is about the mean square of the residuals that its regression does not
    reject. Up to twice the noise variance is attributed to sampling error.
    """
    scale = np.maximum(np.median(np.abs(direct_effects), axis=0), noise_std)
    bounded_squares = np.minimum(direct_effects**2, (_BISQUARE_CONSTANT * scale) ** 2)
    return max(bounded_squares.mean(axis=0).max() - 2 * noise_std**2, 0.0)


def _compute_bisquare_weights(residuals: np.ndarray, cutoff: float) -> np.ndarray:
    return np.maximum(1 - (residuals / cutoff) ** 2, 0) ** 2


def _compute_noise_ratios(eigenvalues: np.ndarray, noise_eigenvalue: float) -> np.ndarray:
    """Compute each component's ratio of noise to signal, but at most 1."""
    return noise_eigenvalue / np.maximum(eigenvalues - noise_eigenvalue, noise_eigenvalue)
