"""Minimisation of a quadratic over the unit ball. Sites are on the last axis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtca.linalg.batched import batched_identity

# Both iterations converge quadratically, so a few steps reach float32's precision. Any remaining
# error changes the optimiser's path, but not its solution.
_SECULAR_STEPS = 6
_JACOBI_SWEEPS = 4
_EPSILON = 1e-15  # avoids 0 / 0
_MIN_LINEAR_TERM = 1e-12


class BatchedEigenpairs(NamedTuple):
    """A = Vᵀ diag(eigenvalues) V, where the rows of V are the `eigenvectors`."""

    eigenvalues: Float[Array, "d sites"]
    eigenvectors: Float[Array, "d d sites"]


class _JacobiState(NamedTuple):
    matrix: Float[Array, "d d sites"]
    eigenvectors: Float[Array, "d d sites"]


def compute_jacobi_eigenpairs(matrix: Float[Array, "d d sites"]) -> BatchedEigenpairs:
    """Diagonalise symmetric matrices by parallel Jacobi rotations (Golub and Van Loan, 8.5).

    A batched `eigh` is no substitute: it deadlocks when several threads run it on a CPU.
    """
    d, _, site_count = matrix.shape
    index = jnp.arange(d)

    def rotate_pairs(step: Array, state: _JacobiState) -> _JacobiState:
        a, vectors = state
        partner = (step + d - index) % d  # round robin: every pair occurs once in d steps
        lower = jnp.minimum(index, partner)
        upper = jnp.maximum(index, partner)

        # The smaller root t of t² + 2 t difference / off_diagonal = 1 zeroes the pair's entry.
        off_diagonal = 2 * a[lower, upper]
        difference = a[lower, lower] - a[upper, upper]
        denominator = jnp.abs(difference) + jnp.sqrt(difference**2 + off_diagonal**2) + _EPSILON
        tangent = jnp.where(difference < 0, -off_diagonal, off_diagonal) / denominator
        tangent *= jnp.sign(partner - index).astype(a.dtype)[:, None]
        cosine = jax.lax.rsqrt(1 + tangent**2)

        a = cosine[:, None] * (a + tangent[:, None] * a[partner])
        a = cosine[None] * (a + tangent[None] * a[:, partner])
        vectors = cosine[:, None] * (vectors + tangent[:, None] * vectors[partner])
        return _JacobiState(a, vectors)

    state = _JacobiState(matrix, batched_identity(d, site_count))
    if d > 1:
        state = jax.lax.fori_loop(0, _JACOBI_SWEEPS * d, rotate_pairs, state)
    return BatchedEigenpairs(state.matrix[index, index], state.eigenvectors)


def solve_trust_region_subproblem(
    eigenvalues: Float[Array, "d sites"], linear_term: Float[Array, "d sites"]
) -> Float[Array, "d sites"]:
    """Minimise Σ (λ u² / 2 − b u) over |u| ≤ 1, where b is `linear_term` and λ has any sign.

    The solution is b / (λ + ν) for the smallest multiplier ν ≥ 0 that keeps it in the ball.
    Newton's method on 1 / |u| converges to that ν monotonically from below (Moré and Sorensen
    1983).
    """

    def increase_multiplier(_: Array, shifted: Array) -> Array:
        squares = (linear_term / shifted) ** 2
        squared_norm = squares.sum(0)
        increment = (jnp.sqrt(squared_norm) - 1) * squared_norm / (squares / shifted).sum(0)
        return shifted + jnp.where(squared_norm > 1, increment, 0)[None]

    # No single coordinate may exceed 1, which bounds ν from below.
    min_shifted = jnp.abs(linear_term) + _MIN_LINEAR_TERM
    multiplier = jnp.maximum(min_shifted - eigenvalues, 0).max(0, keepdims=True)
    shifted = jnp.maximum(eigenvalues + multiplier, min_shifted)
    if len(eigenvalues) > 1:
        shifted = jax.lax.fori_loop(0, _SECULAR_STEPS, increase_multiplier, shifted)
    u = linear_term / shifted
    return u / jnp.maximum(jnp.linalg.norm(u, axis=0, keepdims=True), 1)
