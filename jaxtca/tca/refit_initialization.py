"""The starting point of a refit of the fractions, and the precision of the input fractions.

The sites' leading principal components contain cell composition, but also genotype and batch. An
unpenalised alternation fits the fractions to whichever is strongest. Canonical correlation with the
input fractions identifies the combinations that are composition, and the others become covariates.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import helmert
from scipy.special import chdtrc

from jaxtca.linalg.dense import project_out, project_out_of_rows
from jaxtca.stats.marchenko_pastur import compute_marchenko_pastur_edge

# A component is retained if its eigenvalue exceeds the Marchenko–Pastur edge by this factor.
_EDGE_MARGIN = 1.3
_MAX_FACTORS = 50
# Each component needs this many residual degrees of freedom, and this many sites.
_MIN_DF_PER_COMPONENT = 4
_BARTLETT_ALPHA = 0.01
# If the first canonical correlation is lower, the input fractions are considered inaccurate.
_MIN_ACCURATE_CORRELATION = 0.85
# The χ² that each coefficient must add for its component to be retained. Mallows' Cp has 2.
_CP_PENALTY = 2.5
# A lower bound on the error variance of the input fractions, as a proportion of their variance. It
# applies along directions in which they are to stay unchanged.
_MIN_ERROR_PROPORTION = 1e-4
# The number of standard errors by which a cell type's mean may lie outside [0, 1].
_BOUND_TOLERANCE_IN_SES = 3
_EXPANSION_ITERATIONS = 20
# Relative singular values below this are rounding error: the root of float64's machine epsilon.
_RANK_TOLERANCE = 1e-8
# Lower bounds that keep the weight of a noiseless site finite: in betas, and relative to the site's
# standard deviation.
_MIN_NOISE_STD = 1e-3
_MIN_RELATIVE_NOISE_STD = 0.01


class RefitInitialization(NamedTuple):
    """The starting point of a refit.

    Attributes:
        fractions: Samples × cell types. They sum to 1, but may be negative.
        prior_precision: Cell types × cell types: the precision matrix of the input fractions.
        factors: Samples × latent factors that are not cell composition.
        is_fully_identified: Whether the sites identify every contrast between the cell types.
    """

    fractions: np.ndarray
    prior_precision: np.ndarray
    factors: np.ndarray
    is_fully_identified: bool


def initialize_refit(
    z: np.ndarray, input_fractions: np.ndarray, covariate_basis: np.ndarray, max_factor_count: int
) -> RefitInitialization:
    """Denoise `input_fractions` by projecting them onto the sites' principal components.

    `z` is sites × samples, with rows of unit norm that are orthogonal to the orthonormal
    `covariate_basis`. At most `max_factor_count` components beyond the contrasts are used.
    """
    residual_df = len(input_fractions) - covariate_basis.shape[1]
    contrasts = helmert(input_fractions.shape[1])
    d = len(contrasts)
    estimable_count = min(residual_df, len(z)) // _MIN_DF_PER_COMPONENT
    max_count = max(d, min(d + max_factor_count, d + _MAX_FACTORS, estimable_count))
    q, r_factor = np.linalg.qr(_residualize_contrasts(input_fractions, covariate_basis))
    components = _find_significant_components(z, residual_df, d, max_count)
    components = _select_predictive_components(components, q, residual_df)
    component_count = components.shape[1]

    # The canonical correlations of the components with the fractions.
    u, correlations, vt = np.linalg.svd(components.T @ q)
    is_identified = _find_identified_directions(correlations, component_count, residual_df)
    errors = project_out(q, components) @ vt.T * is_identified
    error_sum_of_squares = np.maximum((errors**2).sum(0), _MIN_ERROR_PROPORTION)
    error_variances = error_sum_of_squares / (residual_df - component_count)
    to_canonical = contrasts.T @ np.linalg.pinv(r_factor, _RANK_TOLERANCE) @ vt.T
    return RefitInitialization(
        fractions=input_fractions - errors @ vt @ r_factor @ contrasts,
        prior_precision=to_canonical / error_variances @ to_canonical.T,
        factors=components @ u[:, is_identified.sum() :],
        is_fully_identified=bool(is_identified.all()),
    )


def estimate_expansion_matrix(
    values: np.ndarray, z: np.ndarray, fractions: np.ndarray, covariate_basis: np.ndarray
) -> np.ndarray:
    """Find the A for which `fractions @ A` fit `values` equally well, but with means in [0, 1].

    Noise shrinks fractions towards their average, and the cell types' means that they imply then
    violate the bounds of equation 19. Each iteration clips those means, and expresses the previous
    cell types as mixtures of the clipped ones. `z` holds the normalised residuals of `values`.
    """
    k = fractions.shape[1]
    site_means = np.nanmean(values, axis=1, keepdims=True)
    contrasts = helmert(k)
    residuals = z * np.nansum(z * (values - site_means), axis=1, keepdims=True)
    predictors = _residualize_contrasts(fractions, covariate_basis)
    pseudoinverse = np.linalg.pinv(predictors, _RANK_TOLERANCE)
    slopes = residuals @ pseudoinverse.T
    noise_std = (residuals - slopes @ predictors.T).std(1, keepdims=True)
    noise_std = np.maximum(noise_std, _MIN_NOISE_STD)
    pure_type_predictors = contrasts @ (np.eye(k) - fractions.mean(0)).T
    means = site_means + slopes @ pure_type_predictors
    sample_influence = pseudoinverse.T @ pure_type_predictors
    expansion = np.eye(k)
    for _ in range(_EXPANSION_ITERATIONS):
        tolerance = _BOUND_TOLERANCE_IN_SES * noise_std * np.linalg.norm(sample_influence, axis=0)
        clipped = means.clip(-tolerance, 1 + tolerance)
        excess = (means - clipped) / noise_std
        coefficients = np.linalg.lstsq(clipped @ contrasts.T / noise_std, excess)[0]
        step = np.eye(k) + coefficients.T @ contrasts
        inverse_step = np.linalg.pinv(step).T
        means = means @ inverse_step
        sample_influence = sample_influence @ inverse_step
        expansion = expansion @ step
    return expansion


def _residualize_contrasts(fractions: np.ndarray, covariate_basis: np.ndarray) -> np.ndarray:
    """Return the Helmert contrasts of `fractions`, with the covariates projected out."""
    return project_out(fractions, covariate_basis) @ helmert(fractions.shape[1]).T


def _find_identified_directions(
    correlations: np.ndarray, component_count: int, residual_df: int
) -> np.ndarray:
    """Flag the canonical directions that the sites identify. The others keep their input values.

    With c components and d correlations ρ, Bartlett's test that all from the j-th on are zero is

        −(residual_df − (c + d + 1) / 2) Σ_{l ≥ j} log(1 − ρ_l²) ~ χ² on (c − j)(d − j) df.
    """
    d = len(correlations)
    log_unexplained = np.log(np.maximum(1 - correlations**2, _MIN_ERROR_PROPORTION))
    multiplier = residual_df - (component_count + d + 1) / 2
    statistics = -multiplier * np.cumsum(log_unexplained[::-1])[::-1]
    df = (component_count - np.arange(d)) * (d - np.arange(d))
    is_significant = np.logical_and.accumulate(chdtrc(df, statistics) < _BARTLETT_ALPHA)
    # If even the first correlation is low, weak ones reflect errors in the input fractions rather
    # than uninformative sites, so all directions are refitted.
    return is_significant | (is_significant[0] & (correlations[0] < _MIN_ACCURATE_CORRELATION))


def _find_significant_components(
    z: np.ndarray, residual_df: int, min_count: int, max_count: int
) -> np.ndarray:
    """Return the principal axes above the noise level, after equalising the sites' noise."""
    site_count = len(z)
    leading_axes = np.linalg.svd(z, full_matrices=False).Vh[:max_count].T
    noise_std = np.linalg.norm(project_out_of_rows(z, leading_axes), axis=1, keepdims=True)
    scaled = z / np.maximum(noise_std, _MIN_RELATIVE_NOISE_STD)
    _, singular_values, vt = np.linalg.svd(scaled, full_matrices=False)
    eigenvalues = singular_values**2
    noise_df = (site_count - max_count) * (residual_df - max_count)
    mean_noise_eigenvalue = site_count * eigenvalues[max_count:].sum() / noise_df
    edge = mean_noise_eigenvalue * compute_marchenko_pastur_edge(residual_df, site_count)
    return vt[: np.clip((eigenvalues > _EDGE_MARGIN * edge).sum(), min_count, max_count)].T


def _select_predictive_components(
    components: np.ndarray, q: np.ndarray, residual_df: int
) -> np.ndarray:
    """Keep the leading components that best predict the orthonormal fractions `q` (Mallows' Cp).

    Later components are too weak to capture the fractions, and each would retain some of the error.
    """
    slopes = components.T @ q
    d = q.shape[1]
    error_scatter = np.eye(d) * (1 + _MIN_ERROR_PROPORTION) - slopes.T @ slopes
    error_covariance = error_scatter / (residual_df - len(slopes))
    chi_squared = (slopes * np.linalg.solve(error_covariance, slopes.T).T).sum(1)
    criterion = np.cumsum(chi_squared - _CP_PENALTY * d)
    return components[:, : d + criterion[d - 1 :].argmax()]
