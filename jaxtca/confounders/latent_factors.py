"""Latent factors shared by many sites, estimated so that adjusting for them keeps true effects.

The loadings are the principal components of the residuals given the covariates and the phenotype,
so they contain no effect of the phenotype. `factor_slopes` estimates each one's association with
the phenotype, and so the sites' direct effects. Those are capped at the noise level, and the
factors are the principal components of the result. If no site has an effect, none of these steps
changes the data, so the factors cannot favour the phenotype over a permutation of it.

Factors that correlate with the phenotype are identified here, and `factor_evidence` decides whether
to adjust for them. The public interface calls all of them hidden factors.
"""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import fdtrc

from jaxtca.confounders.factor_rotation import compute_sparse_rotation, estimate_site_proportions
from jaxtca.confounders.factor_slopes import (
    cap_direct_effects,
    estimate_excess_slope_variance,
    fit_loading_slopes,
)
from jaxtca.confounders.site_subsample import (
    EffectAdjustedSubsample,
    fit_subsample,
    prepare_subsample,
)
from jaxtca.errors import InputError
from jaxtca.linalg.dense import (
    compute_eigenpairs,
    compute_orthonormal_basis,
    compute_smaller_gram,
    orthonormalize_columns,
    project_out,
    project_out_of_rows,
)
from jaxtca.messages import Parameter
from jaxtca.stats.fdr import compute_q_values
from jaxtca.stats.marchenko_pastur import compute_marchenko_pastur_edge
from jaxtca.stats.status import MIN_RELATIVE_STD

type LatentFactorCount = Literal["auto"] | int

MAX_LATENT_FACTORS = 100
# Adjusting for a factor with relative eigenvalue λ reduces the residual variance by (λ − 1) / n
# and costs one of n degrees of freedom, so it improves precision only for λ > 2.
_MIN_FACTOR_EIGENVALUE = 2.0
# Each site has a weight of about 1 / sites in each factor, which absorbs that much of its effect.
_MIN_SITES_PER_FACTOR = 25
# The probability that any factor of a null study correlates significantly with the phenotype. Such
# a factor may be left unadjusted, so this adds at most as much to the false discovery rate.
_CORRELATION_ALPHA = 0.01
# The level of the test that any factor correlates with the phenotype. It only adds a second
# analysis, and changes no hit.
_GLOBAL_ALPHA = 0.05
# Once some factor is known to correlate with the phenotype, so is every other factor that is more
# likely to correlate than not.
_MAX_CORRELATED_Q_VALUE = 0.5


class CorrelatedFactor(NamedTuple):
    """A factor that correlates with the phenotype.

    Attributes:
        column: Its index in `LatentFactors.values`.
        phenotype_fit: Its regression on the tested columns.
        p_value: The test of that regression.
        is_significant: Whether `p_value` is significant after correction for all factors.
        site_proportion: The effective proportion of sites that it moves.
    """

    column: int
    phenotype_fit: Float[np.ndarray, " n"]
    p_value: float
    is_significant: bool
    site_proportion: float


class LatentFactors(NamedTuple):
    """The factors of a subsample of sites.

    Attributes:
        values: Samples × factors, each with sd 1, in descending order of variance. They are
            principal components, rotated if any correlates with the phenotype.
        correlated: Those that correlate with the phenotype, in ascending order of p-value.
    """

    values: Float[np.ndarray, "n factors"]
    correlated: tuple[CorrelatedFactor, ...] = ()

    def transform_samples(self, transform: Callable[[np.ndarray], np.ndarray]) -> "LatentFactors":
        """Apply a linear `transform` of samples × columns, such as the inverse of a whitening."""
        correlated = tuple(
            factor._replace(phenotype_fit=transform(factor.phenotype_fit[:, None])[:, 0])
            for factor in self.correlated
        )
        return LatentFactors(_standardize_factors(transform(self.values)), correlated)


class _PrincipalComponents(NamedTuple):
    """Left singular vectors, and their squared singular values."""

    loadings: Float[np.ndarray, "sites factors"]
    eigenvalues: Float[np.ndarray, " factors"]

    def select_components(self, index: np.ndarray | slice) -> "_PrincipalComponents":
        return _PrincipalComponents(self.loadings[:, index], self.eigenvalues[index])


def validate_factor_count(factor_count: object) -> None:
    """Raise `InputError` unless `factor_count` is a valid value of `hidden_factors`."""
    is_integer = isinstance(factor_count, Integral) and not isinstance(factor_count, bool)
    is_in_range = is_integer and 0 <= factor_count <= MAX_LATENT_FACTORS  # type: ignore[operator]
    if factor_count != "auto" and not is_in_range:
        raise InputError(
            Parameter("hidden_factors"),
            f" must be 'auto' or an integer from 0 to {MAX_LATENT_FACTORS}, not {factor_count!r}.",
        )


def estimate_latent_factors(
    values: Float[np.ndarray, "sites n"],
    nuisance_columns: Float[np.ndarray, "n p"],
    factor_count: LatentFactorCount = "auto",
) -> Float[np.ndarray, "n factors"]:
    """Estimate latent factors where there is no phenotype whose effects must be protected.

    Args:
        values: A subsample of sites, NaN where missing.
        nuisance_columns: The columns that are already adjusted for, of any rank and scale.
        factor_count: The number of factors, or "auto" for all that improve precision.
    """
    validate_factor_count(factor_count)
    basis = compute_orthonormal_basis(nuisance_columns)
    subsample = prepare_subsample(values, basis)
    unadjusted = EffectAdjustedSubsample(subsample, subsample.values[:, :0], subsample)
    return estimate_protected_factors(unadjusted, basis, basis[:, :0], 0, factor_count).values


def estimate_protected_factors(
    adjusted: EffectAdjustedSubsample,
    nuisance_basis: Float[np.ndarray, "n p"],
    tested_basis: Float[np.ndarray, "n m"],
    bulk_count: int,
    factor_count: LatentFactorCount,
) -> LatentFactors:
    """Estimate latent factors that do not absorb the effects of `tested_basis`.

    The columns of `nuisance_basis` and `tested_basis` together must be orthonormal. The first
    `bulk_count` tested columns span the bulk effect.

    Raises:
        InputError: If `factor_count` exceeds half of the sites or of the degrees of freedom.
    """
    site_count, sample_count = adjusted.subsample.values.shape
    basis = np.hstack([nuisance_basis, tested_basis])
    df = sample_count - basis.shape[1]
    if _get_max_factor_count(factor_count, site_count, df) == 0:
        return LatentFactors(np.empty((sample_count, 0)))

    def decompose(scores: np.ndarray, removed_z_scores: np.ndarray | float) -> LatentFactors:
        effects = scores @ tested_basis.astype(np.float32) + removed_z_scores
        residuals = project_out_of_rows(scores, basis.astype(np.float32))
        return _estimate_from_effects(
            effects, residuals, tested_basis, bulk_count, factor_count, df
        )

    fit = fit_subsample(adjusted.subsample, nuisance_basis)
    scores = fit.compute_psi() / np.sqrt(fit.scores.mean_square)
    factors = decompose(scores, adjusted.removed_z_scores)
    if not any(factor.is_significant for factor in factors.correlated):
        return factors

    # Where a batch nearly coincides with the phenotype, the samples that tell them apart are
    # outliers, whose bounded scores exaggerate the correlation. Given the factors, they are not.
    extended_basis = orthonormalize_columns(np.hstack([basis, factors.values]))
    fit = fit_subsample(adjusted.original, extended_basis)
    values = (
        fit.coordinates @ fit.problem.basis.T + fit.scores.inverse_curvature * fit.compute_psi()
    )
    residuals = project_out_of_rows(values, basis.astype(np.float32))
    std = np.sqrt(np.square(residuals).sum(axis=1, keepdims=True) / df)
    # A site that the phenotype determines exactly says nothing about the factors.
    return decompose(values / np.where(std > MIN_RELATIVE_STD, std, np.inf), 0.0)


def _estimate_from_effects(
    effects: Float[np.ndarray, "sites m"],
    residuals: Float[np.ndarray, "sites n"],
    tested_basis: Float[np.ndarray, "n m"],
    bulk_count: int,
    factor_count: LatentFactorCount,
    df: int,
) -> LatentFactors:
    """Estimate the factors from values of variance 1: their tested coordinates, and residuals."""
    site_count, tested_count = effects.shape
    max_count = _get_max_factor_count(factor_count, site_count, df)
    sum_of_squares = np.square(residuals).sum(dtype=float)
    min_eigenvalue = max(compute_marchenko_pastur_edge(df, site_count), _MIN_FACTOR_EIGENVALUE)
    threshold = sum_of_squares / df * min_eigenvalue if factor_count == "auto" else 0

    loadings, eigenvalues = _compute_components(residuals, max_count, threshold)
    if not (tested_count and len(eigenvalues)):
        return LatentFactors(_standardize_factors(residuals.T @ loadings))

    noise_eigenvalue = (sum_of_squares - eigenvalues.sum()) / (df - len(eigenvalues))
    noise_std = np.sqrt(noise_eigenvalue / site_count)
    sparse_loadings = loadings @ compute_sparse_rotation(loadings)
    fit_slopes = partial(
        fit_loading_slopes, loadings, sparse_loadings, eigenvalues, noise_eigenvalue
    )
    slopes = np.array(list(map(fit_slopes, effects.T)))
    direct_effects = effects - loadings @ slopes.T
    slope_variance = estimate_excess_slope_variance(direct_effects, noise_std)
    # Adjusting propagates the error of a slope to all sites, and loses as much again of the
    # information on the phenotype. That can cost more than a factor gains, unless it confounds.
    slope_p_values = _test_slopes(slopes, eigenvalues / df + slope_variance, df)
    is_omitted = (eigenvalues - threshold) / df < 2 * slope_variance
    is_omitted &= (slope_p_values > _CORRELATION_ALPHA / len(eigenvalues)) & (threshold > 0)
    # Project out the omitted factors, so that the second decomposition cannot find them.
    residuals = project_out(residuals, loadings[:, is_omitted])

    slopes *= ~is_omitted
    capped_effects = loadings @ slopes.T + cap_direct_effects(
        project_out(direct_effects, loadings), slopes, eigenvalues, noise_eigenvalue
    )
    residuals += capped_effects.astype(np.float32) @ tested_basis.T.astype(np.float32)
    retained_count = np.count_nonzero(~is_omitted) if is_omitted.any() else max_count
    components = _compute_components(residuals, max_count, threshold)
    components = components.select_components(slice(retained_count))
    return _separate_correlated_factors(
        residuals, components, tested_basis, bulk_count, slope_variance, df
    )


def _separate_correlated_factors(
    residuals: Float[np.ndarray, "sites n"],
    components: _PrincipalComponents,
    tested_basis: Float[np.ndarray, "n m"],
    bulk_count: int,
    slope_variance: float,
    df: int,
) -> LatentFactors:
    """Rotate the components of `residuals`, and test each one's correlation with the phenotype.

    The bulk columns and all tested columns are each tested, at half of the level.
    """
    loadings, eigenvalues = components
    factor_count = len(eigenvalues)
    principal_factors = residuals.T @ loadings
    if not factor_count:
        return LatentFactors(principal_factors)
    rotation = compute_sparse_rotation(loadings)
    rotation = rotation[:, np.argsort(-eigenvalues @ np.square(rotation))]
    factors = principal_factors @ rotation
    slopes = tested_basis.T @ factors
    variances = np.square(factors - tested_basis @ slopes).sum(axis=0) / df + slope_variance
    column_counts = np.unique([bulk_count, len(slopes)])
    tests = np.array([_test_slopes(slopes[:count], variances, df) for count in column_counts])
    p_values = np.minimum(tests.min(axis=0) * len(tests), 1)
    is_significant = p_values < _CORRELATION_ALPHA / factor_count
    q_values = compute_q_values(p_values)
    # Simes's test detects one strong correlation, and the joint test many weak ones.
    bulk_slopes = tested_basis[:, :bulk_count].T @ principal_factors
    principal_variances = (eigenvalues - np.square(bulk_slopes).sum(axis=0)) / df + slope_variance
    standardized_slopes = (bulk_slopes / np.sqrt(principal_variances)).reshape(-1, 1)
    joint_p_value = _test_slopes(standardized_slopes, np.ones(1), df)[0]
    if min(q_values.min(), joint_p_value) > _GLOBAL_ALPHA / 2:
        return LatentFactors(_standardize_factors(principal_factors))

    unique_squares = np.square(residuals).sum(axis=1) - np.square(loadings) @ eigenvalues
    unique_variances = np.maximum(unique_squares, 0) / (df - factor_count)
    loading_variances = np.outer(unique_variances, (1 / eigenvalues) @ np.square(rotation))
    site_proportions = estimate_site_proportions(loadings @ rotation, loading_variances)
    correlated_count = int(np.count_nonzero(q_values <= _MAX_CORRELATED_Q_VALUE))
    if 2 * correlated_count > factor_count:
        # Where most factors correlate, a large p-value is no evidence that the others do not.
        correlated_count = factor_count
    correlated = []
    for column in np.argsort(p_values)[:correlated_count]:
        count = column_counts[tests[:, column].argmin()]
        correlated.append(
            CorrelatedFactor(
                column=int(column),
                phenotype_fit=tested_basis[:, :count] @ slopes[:count, column],
                p_value=float(p_values[column]),
                is_significant=bool(is_significant[column]),
                site_proportion=float(site_proportions[column]),
            )
        )
    return LatentFactors(_standardize_factors(factors), tuple(correlated))


def _test_slopes(
    slopes: Float[np.ndarray, "m factors"], variances: Float[np.ndarray, " factors"], df: int
) -> Float[np.ndarray, " factors"]:
    """Compute the p-value of each factor's F test on orthonormal columns."""
    return fdtrc(len(slopes), df, np.square(slopes).mean(axis=0) / variances)


def _standardize_factors(factors: Float[np.ndarray, "n factors"]) -> np.ndarray:
    return factors / factors.std(axis=0)


def _get_max_factor_count(factor_count: LatentFactorCount, site_count: int, df: int) -> int:
    limit = min(df // 2, site_count // 2)
    if factor_count == "auto":
        return min(limit, site_count // _MIN_SITES_PER_FACTOR, MAX_LATENT_FACTORS)
    if factor_count > limit:
        raise InputError(
            Parameter("hidden_factors", factor_count),
            f" is too many for {site_count:,} sites and {df:,} residual degrees of freedom: "
            f"at most {limit} factors can be estimated.",
        )
    return factor_count


def _compute_components(
    residuals: Float[np.ndarray, "sites n"], max_count: int, threshold: float
) -> _PrincipalComponents:
    """Compute up to `max_count` leading components whose eigenvalues exceed `threshold`."""
    gram = compute_smaller_gram(residuals)
    size = len(gram)
    eigenvalues, vectors = compute_eigenpairs(gram, subset_by_index=(size - max_count, size - 1))
    if size < len(residuals):
        vectors = residuals @ vectors
        vectors /= np.linalg.norm(vectors, axis=0)
    leading = _PrincipalComponents(vectors[:, ::-1].astype(float), eigenvalues[::-1].astype(float))
    return leading.select_components(leading.eigenvalues > threshold)
