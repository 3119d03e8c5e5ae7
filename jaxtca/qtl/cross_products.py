"""Adjusted cross products of selected site–variant pairs, over each site's observed samples."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import make_gram_operator, solve_conjugate_gradient
from jaxtca.linalg.packed import get_pair_indices
from jaxtca.qtl.tile_scan import QTLNullModel, center_dosages
from jaxtca.stats.status import check_sites

# The relative tolerance of the projection, in machine epsilons. It can be loose, because an error
# in a projection changes the cross products only to second order.
_TOLERANCE_EPSILONS = 100


class PairCrossProducts(NamedTuple):
    """The sufficient statistics of each pair's regression.

    Here y is the site's values and Z = diag(g) × `QTLNullModel.fraction_basis`, both adjusted for
    the covariates.

    Attributes:
        products: The upper triangle of [y Z]ᵀ[y Z], row by row.
        unadjusted_trace: The trace of ZᵀZ before the adjustment, which sets its rounding error.
        sample_counts: The number of samples with an observed value.
    """

    products: Float[Leaf, "pairs packed"]
    unadjusted_trace: Float[Leaf, " pairs"]
    sample_counts: Float[Leaf, " pairs"]

    @classmethod
    def create_empty(cls, type_count: int, precision: str) -> Self:
        """Return the statistics of zero pairs."""
        packed_size = (type_count + 1) * (type_count + 2) // 2
        return cls(np.empty((0, packed_size), precision), *np.empty((2, 0), precision))


def compute_cross_products(
    pairs: Float[Array, "pairs values"], null_model: QTLNullModel, _: None
) -> PairCrossProducts:
    """Compute a block's cross products. Each row holds a site's values, then a variant's."""
    n, k = null_model.fraction_basis.shape
    basis = jnp.asarray(null_model.basis)
    sites = check_sites(pairs[:, :n], null_model.min_sample_count, null_model.bounded)
    g = center_dosages(pairs[:, n:]) * sites.observed
    tested_columns = g[:, None, :] * null_model.fraction_basis.T[None]
    columns = jnp.concatenate([sites.centered[:, None], tested_columns], axis=1).reshape(-1, n)

    # Without missing values the basis is orthonormal, and the solver converges in one step.
    observed = jnp.repeat(sites.observed, k + 1, axis=0)
    tolerance = _TOLERANCE_EPSILONS * float(jnp.finfo(pairs.dtype).eps)
    coefficients = solve_conjugate_gradient(
        make_gram_operator(observed, basis),
        columns @ basis,
        tolerance,
        max_steps=2 * basis.shape[1],
    )
    residuals = (observed * (columns - coefficients @ basis.T)).reshape(len(pairs), k + 1, n)
    products = jnp.einsum("pan,pbn->pab", residuals, residuals)
    return PairCrossProducts(
        products=products[:, *get_pair_indices(k + 1)],
        unadjusted_trace=(tested_columns**2).sum((1, 2)),
        sample_counts=sites.observed.sum(1),
    )
