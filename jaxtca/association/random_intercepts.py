"""Random intercepts for clusters of samples, with site-specific variance components.

A site's errors have the covariance Σ = σ₀² I + Σ_c σ_c² A_c A_cᵀ, where A_c has the indicators of
grouping c. All sites are whitened by one matrix T, chosen for the average site, so that they share
a design. Each site's σ² then enter the variance of its scores, by the method of moments.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxtca.association.whitened_design import ErrorStrata, RandomIntercept
from jaxtca.confounders.groupings import SampleClusters, build_membership_matrix
from jaxtca.errors import InputError
from jaxtca.linalg.dense import project_out
from jaxtca.messages import Parameter

# Values of λ × group size. Near the optimum, adjacent values give variances within 1%.
_RATIO_GRID = (0, 1 / 4, 1 / 2, 1, 2, 4, 8, 16, 32, 64, 128, 256)
_ROUNDING_TOLERANCE = 1e-8


class _MomentEquations(NamedTuple):
    """The quadratic forms ‖N_q M x‖², where M is the residual projection, and their expectations.

    Attributes:
        aggregators: N_q, which computes normalised sums by group. The first is the identity.
        component_designs: T A_c. The first is T.
        coefficients: E ‖N_q M T x‖² = Σ_c coefficients[q, c] σ_c².
    """

    aggregators: list[sparse.csr_array]
    component_designs: list[sparse.csr_array]
    coefficients: Float[np.ndarray, "forms forms"]


def whiten_columns(columns: np.ndarray, intercepts: tuple[RandomIntercept, ...]) -> np.ndarray:
    """Compute T x, by applying (I + λ A Aᵀ)^(−1/2) for each grouping in turn. Rows are samples."""
    for intercept in intercepts:
        columns = _apply_covariance_power(columns, intercept, -0.5)
    return columns


def unwhiten_columns(columns: np.ndarray, intercepts: tuple[RandomIntercept, ...]) -> np.ndarray:
    """Compute T⁻¹ x, the inverse of `whiten_columns`."""
    for intercept in reversed(intercepts):
        columns = _apply_covariance_power(columns, intercept, 0.5)
    return columns


def select_random_intercepts(
    clusters: SampleClusters,
    scores: Float[np.ndarray, "sites n"],
    basis: Float[np.ndarray, "n columns"],
    tested_count: int,
    bulk_count: int,
) -> tuple[RandomIntercept, ...]:
    """Select the ratios λ that minimise the mean log variance of the phenotype's estimates.

    For a phenotype that varies within groups, a large λ loses little at any site. For one that does
    not, the best λ is that of the typical site.

    Args:
        clusters: The groupings, at least one.
        scores: The robust scores ψ of the fit on `basis`.
        basis: The orthonormal design.
        tested_count: The number of tested columns, which are the last of `basis`.
        bulk_count: The number of the first tested columns that span the bulk effect.
    """
    intercepts = [
        RandomIntercept(grouping.codes, grouping.sizes.astype(float), np.zeros(()))
        for grouping in clusters.groupings
    ]
    equations = _build_moment_equations(tuple(intercepts), np.ones(len(basis)), basis)
    residuals = project_out(scores.T.astype(float), basis)
    forms = np.array([np.square(sums @ residuals).sum(axis=0) for sums in equations.aggregators])
    components = np.linalg.lstsq(equations.coefficients, forms, rcond=_ROUNDING_TOLERANCE)[0]
    components = np.maximum(components / forms[0], _ROUNDING_TOLERANCE)

    def compute_loss(index: int, candidate: RandomIntercept) -> float:
        trial = (*intercepts[:index], candidate, *intercepts[index + 1 :])
        q, r_factor = np.linalg.qr(whiten_columns(basis, trial))
        # An estimate is wᵀ T x, where w is a row of the whitened design's pseudo-inverse.
        rows = q[:, -tested_count:] @ np.linalg.inv(r_factor[-tested_count:, -tested_count:]).T
        weights = whiten_columns(rows, trial[::-1])
        unit_variances = np.array(
            [np.square(design.T @ weights).sum(axis=0) for design in equations.component_designs]
        )
        variances = _average_bulk_and_contrasts(unit_variances, bulk_count) @ components
        return float(np.log(variances).mean())

    # Coordinate descent, with a second sweep if there are several groupings.
    for _ in range(min(len(intercepts), 2)):
        for index, intercept in enumerate(intercepts):
            mean_size = np.average(intercept.sizes, weights=intercept.sizes)
            candidates = [
                intercept._replace(variance_ratio=np.asarray(ratio / mean_size))
                for ratio in _RATIO_GRID
            ]
            losses = [compute_loss(index, candidate) for candidate in candidates]
            intercepts[index] = candidates[losses.index(min(losses))]
    return tuple(intercepts)


def compute_error_strata(
    intercepts: tuple[RandomIntercept, ...],
    sample_weights: Float[np.ndarray, " n"],
    basis: Float[np.ndarray, "n columns"],
    tested_count: int,
    bulk_count: int,
) -> ErrorStrata:
    """Compute the unbiased estimator of a score's variance that is linear in the quadratic forms.

    Its degrees of freedom are Satterthwaite's. The last `tested_count` columns of the whitened,
    orthonormal `basis` are tested, and the first `bulk_count` of those span the bulk effect.

    Raises:
        InputError: If the design leaves no degrees of freedom between the clusters.
    """
    df = len(basis) - basis.shape[1]
    if not intercepts:
        return ErrorStrata(
            np.ones((2, 1)), np.full(2, float(df)), np.eye(tested_count), np.ones((tested_count, 1))
        )
    equations = _build_moment_equations(intercepts, sample_weights, basis)
    # Each variance component gives the scores a covariance matrix. With one grouping, these have
    # the same eigenvectors.
    loadings = [design.T @ basis[:, -tested_count:] for design in equations.component_designs]
    covariances = np.array([loading.T @ loading for loading in loadings])
    traces = np.trace(covariances, axis1=1, axis2=2)
    between_covariance = np.tensordot(1 / (traces[1:] + traces[0]), covariances[1:], 1)
    eigenvectors = np.linalg.eigh(between_covariance).eigenvectors
    eigenvector_variances = np.einsum("ia,cij,ja->ac", eigenvectors, covariances, eigenvectors)

    targets = _average_bulk_and_contrasts(np.diagonal(covariances, axis1=1, axis2=2), bulk_count)
    inverse = np.linalg.pinv(equations.coefficients, rcond=_ROUNDING_TOLERANCE)
    weights = targets @ inverse
    if not np.allclose(weights @ equations.coefficients, targets, rtol=1e-3, atol=1e-6):
        raise InputError(
            "The phenotype and the covariates leave no degrees of freedom between the clusters, so "
            "the between-cluster variance cannot be estimated. Use more clusters or fewer "
            "covariates, or treat the samples as independent with ",
            Parameter("clusters", None),
            ".",
        )
    aggregators = equations.aggregators
    form_covariance = np.array(
        [[_compute_residual_norm(a, b.T, basis) for b in aggregators] for a in aggregators]
    )
    estimator_variance = np.einsum("aq,qr,ar->a", weights, form_covariance, weights)
    satterthwaite_df = (weights @ form_covariance[0]) ** 2 / estimator_variance
    return ErrorStrata(
        df * weights, satterthwaite_df, eigenvectors, df * eigenvector_variances @ inverse
    )


def _apply_covariance_power(
    columns: np.ndarray, intercept: RandomIntercept, power: float
) -> np.ndarray:
    """Apply (I + λ A Aᵀ)^power, which multiplies each group's mean by (1 + λ size)^power."""
    membership = build_membership_matrix(intercept.codes)
    change = ((1 + intercept.variance_ratio * intercept.sizes) ** power - 1) / intercept.sizes
    return columns + membership.T @ (sparse.diags_array(change) @ (membership @ columns))


def _build_moment_equations(
    intercepts: tuple[RandomIntercept, ...], sample_weights: np.ndarray, basis: np.ndarray
) -> _MomentEquations:
    identity = sparse.eye_array(len(basis), format="csr")
    whitening = sparse.diags_array(sample_weights) @ whiten_columns(identity, intercepts)
    aggregators = [identity]
    component_designs = [whitening]
    for intercept in intercepts:
        membership = build_membership_matrix(intercept.codes).astype(float)
        aggregators.append(sparse.diags_array(intercept.sizes**-0.5) @ membership)
        component_designs.append(whitening @ membership.T)
    coefficients = [
        [_compute_residual_norm(aggregator, design, basis) for design in component_designs]
        for aggregator in aggregators
    ]
    return _MomentEquations(aggregators, component_designs, np.array(coefficients))


def _compute_residual_norm(
    left: sparse.csr_array, right: sparse.csr_array, basis: np.ndarray
) -> float:
    """Compute ‖L (I − Q Qᵀ) R‖², without forming a dense matrix of samples × samples."""
    product = left @ right
    left_coordinates = left @ basis
    right_coordinates = right.T @ basis
    cross_term = np.sum(left_coordinates * (product @ right_coordinates))
    left_gram = left_coordinates.T @ left_coordinates
    fitted_term = np.sum(left_gram * (right_coordinates.T @ right_coordinates))
    return float(product.power(2).sum() - 2 * cross_term + fitted_term)


def _average_bulk_and_contrasts(
    values: Float[np.ndarray, "forms m"], bulk_count: int
) -> Float[np.ndarray, "2 forms"]:
    """Average the first `bulk_count` columns, and the others (or all, if there are no others)."""
    contrasts = values[:, bulk_count:] if values.shape[1] > bulk_count else values
    return np.array([values[:, :bulk_count].mean(axis=1), contrasts.mean(axis=1)])
