"""The information on the tested columns Z that remains when values are missing."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtca.association.robust_fits import branch_on_missing, fit_least_squares
from jaxtca.association.whitened_design import WhitenedDesign
from jaxtca.linalg.batched import (
    batched_identity,
    batched_inverse_cholesky,
    batched_matmul,
    batched_matvec,
    compute_gram,
    move_sites_last,
)
from jaxtca.stats.robust_regression import RobustFit


class ObservedInformation(NamedTuple):
    """A factor of each site's inverse information.

    Attributes:
        columns: Some of the nuisance columns, followed by Z.
        whitener: Maps the projections of ψ on `columns` to m uncorrelated scores.
    """

    columns: Float[Array, "n c"]
    whitener: Float[Array, "m c #sites"]

    def standardize_scores(self, fit: RobustFit) -> Float[Array, "m sites"]:
        """Compute the m uncorrelated scores of `fit`, each with the variance of ψ."""
        return batched_matvec(self.whitener, move_sites_last(fit.project_scores(self.columns)))


def compute_observed_information(
    observed: Float[Array, "#sites n"], design: WhitenedDesign
) -> ObservedInformation:
    """Compute the information on the effects in the `observed` samples, given the fractions.

    The other covariates enter through the weight −h / (1 − h) of a missing sample, where h is its
    leverage in them. By Woodbury's identity that is exact for one missing value, and its cost does
    not depend on the number of covariates. If `design.exact_missing` is set, the exact regression
    is solved instead.
    """
    m = design.tested_basis.shape[1]
    columns = jnp.asarray(design.tested_basis)
    if design.allow_missing:
        nuisance_count = None if design.exact_missing else design.fraction_count
        columns = jnp.hstack([design.nuisance_basis[:, :nuisance_count], columns])

    def compute_with_missing() -> Array:
        if design.exact_missing:
            return _compute_exact_whitener(observed, design)
        weights = observed + (1 - observed) * design.missing_weights[None]
        return batched_inverse_cholesky(compute_gram(weights, columns))[-m:]

    def select_tested_columns() -> Array:
        return batched_identity(columns.shape[1], len(observed))[-m:]

    whitener = branch_on_missing(observed, design, compute_with_missing, select_tested_columns)
    return ObservedInformation(columns, whitener)


def _compute_exact_whitener(
    observed: Float[Array, "sites n"], design: WhitenedDesign
) -> Float[Array, "m columns sites"]:
    """Compute W [−Bᵀ, I].

    B regresses Z on the nuisance columns among the observed samples, and W whitens its residuals.
    """
    site_count, n = observed.shape
    m = design.tested_basis.shape[1]
    masks = jnp.repeat(observed, m, axis=0)
    masked_columns = masks * jnp.tile(design.tested_basis.T, (site_count, 1))
    fit = fit_least_squares(masked_columns, masks, design.nuisance_basis, design)
    residuals = fit.residuals.reshape(site_count, m, n)
    whitener = batched_inverse_cholesky(jnp.einsum("san,sbn->abs", residuals, residuals))
    slopes = fit.coordinates.reshape(site_count, m, -1).transpose(1, 2, 0)
    return jnp.hstack([-batched_matmul(whitener, slopes), whitener])
