"""Linear algebra on one small matrix per site, on the device.

Matrices have sites on the last axis, `(p, p, sites)`, so that each step of an elimination is one
vector operation. For small p that is faster than a batched LAPACK call, which can also deadlock
XLA's thread pool when several blocks run concurrently.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxtca.linalg import Leaf
from jaxtca.linalg.packed import get_packed_indices, get_pair_indices

# With more columns, their pairwise products cost more in memory than they save in time.
_MAX_PAIRED_COLUMNS = 64
# Up to this many terms, an unrolled sum is faster on a CPU than a reduction.
_MAX_UNROLLED_TERMS = 16
# Each active-set step adds or removes a bound, and more than two steps per unknown are rare.
# The limit only terminates a cycle caused by rounding.
_MAX_STEPS_PER_BOUND = 6


class _EliminationState(NamedTuple):
    """The pivot row and column are extracted one step ahead, so that XLA updates in place."""

    augmented: Float[Array, "p columns sites"]
    pivot_column: Float[Array, "p sites"]
    pivot_row: Float[Array, "columns sites"]


class _ActiveSetState(NamedTuple):
    point: Float[Array, "p sites"]
    active_set: Bool[Array, "p sites"]
    done: Bool[Array, " sites"]
    step_count: Int[Array, ""] | int


class _ConjugateGradientState(NamedTuple):
    solution: Float[Array, "sites p"]
    residual: Float[Array, "sites p"]
    direction: Float[Array, "sites p"]
    squared_residual_norm: Float[Array, "sites 1"]
    step_count: Int[Array, ""] | int


def compute_gram(
    weights: Float[Array, "sites n"], columns: Float[Array, "n p"]
) -> Float[Array, "p p sites"]:
    """Compute Dᵀ diag(weights) D for each site with one matrix product, where D is `columns`."""
    p = columns.shape[1]
    if p > _MAX_PAIRED_COLUMNS:
        return jnp.einsum("snp,nq->pqs", weights[:, :, None] * columns[None], columns)
    first, second = get_pair_indices(p)
    products = columns[:, first] * columns[:, second]
    return move_sites_last(weights @ products)[get_packed_indices(p)]


def make_gram_operator(
    weights: Float[Array, "sites n"], columns: Float[Leaf, "n p"]
) -> Callable[[Array], Array]:
    """Return b ↦ Dᵀ diag(weights) D b for each site, for `solve_conjugate_gradient`."""
    return lambda b: (weights * (b @ columns.T)) @ columns


def move_sites_last(product: Float[Array, "sites c"]) -> Float[Array, "c sites"]:
    """Transpose the result of a matrix product, without letting XLA fold it into a slower one."""
    return jax.lax.optimization_barrier(product).T


def batched_identity(size: int, site_count: int) -> Float[Array, "p p sites"]:
    """Return a `size` × `size` identity matrix for each site."""
    return jnp.broadcast_to(jnp.eye(size)[:, :, None], (size, size, site_count))


def batched_diagonal(matrix: Float[Array, "p p sites"]) -> Float[Array, "p sites"]:
    """Extract the diagonal of each site's matrix."""
    p = len(matrix)
    return matrix.reshape(p * p, -1)[:: p + 1]


def batched_outer(vector: Float[Array, "a sites"]) -> Float[Array, "a a sites"]:
    """Compute v vᵀ for each site."""
    return vector[:, None] * vector[None]


def batched_matmul(
    left: Float[Array, "a b sites"], right: Float[Array, "b c sites"]
) -> Float[Array, "a c sites"]:
    """Compute A B for each site."""
    if not 0 < len(right) <= _MAX_UNROLLED_TERMS:
        return (left[:, :, None] * right[None]).sum(1)
    return reduce(jnp.add, (left[:, j, None] * right[None, j] for j in range(len(right))))


def batched_transposed_matmul(
    left: Float[Array, "b a sites"], right: Float[Array, "b c sites"]
) -> Float[Array, "a c sites"]:
    """Compute Aᵀ B for each site."""
    return batched_matmul(left.swapaxes(0, 1), right)


def batched_matvec(
    matrix: Float[Array, "a b sites"], vector: Float[Array, "b sites"]
) -> Float[Array, "a sites"]:
    """Compute M v for each site."""
    return (matrix * vector[None]).sum(1)


def batched_transposed_matvec(
    matrix: Float[Array, "a b sites"], vector: Float[Array, "a sites"]
) -> Float[Array, "b sites"]:
    """Compute Mᵀ v for each site."""
    return (matrix * vector[:, None]).sum(0)


def congruence_transform(
    matrix: Float[Array, "a a sites"], transform: Float[Leaf, "a b"] | Float[Leaf, "a b sites"]
) -> Float[Array, "b b sites"]:
    """Compute Tᵀ M T for each site's symmetric `matrix` M.

    A `transform` T with two axes is shared by all sites. The covariance of A x is
    `congruence_transform(covariance, A.T)`.
    """
    if transform.ndim == 3:
        return batched_transposed_matmul(transform, batched_matmul(matrix, transform))
    left_product = jnp.tensordot(transform.T, matrix, 1)
    return jnp.tensordot(transform.T, left_product.swapaxes(0, 1), 1)


def shrink_to_identity(
    matrix: Float[Array, "p p sites"], matrix_weight: Array | float
) -> Float[Array, "p p sites"]:
    """Compute w M + (1 − w) I for each site, where w is `matrix_weight`."""
    identity = batched_identity(len(matrix), matrix.shape[2])
    return matrix_weight * matrix + (1 - matrix_weight) * identity


def eliminate_unknowns(
    augmented: Float[Array, "p columns sites"], count: int
) -> Float[Array, "p columns sites"]:
    """Eliminate the first `count` unknowns of [A | B] by Gauss–Jordan, for positive definite A.

    The remaining rows then hold the equations of the other unknowns (the Schur complement).
    """
    row_indices = jnp.arange(len(augmented))[:, None, None]

    def apply_pivot(j: Array, state: _EliminationState) -> _EliminationState:
        reduced = state.augmented - state.pivot_column[:, None] * state.pivot_row[None]
        reduced = jnp.where(row_indices == j - 1, state.pivot_row[None], reduced)
        return _EliminationState(reduced, reduced[:, j], reduced[j] / reduced[j, j][None])

    initial_state = _EliminationState(
        augmented, jnp.zeros_like(augmented[:, 0]), jnp.zeros_like(augmented[0])
    )
    return jax.lax.fori_loop(0, count + 1, apply_pivot, initial_state).augmented


def batched_solve(
    matrix: Float[Array, "p p sites"], right_hand_side: Float[Array, "p r sites"]
) -> Float[Array, "p r sites"]:
    """Compute A⁻¹B for each site's positive definite A. It is not finite if A is singular."""
    p = len(matrix)
    return eliminate_unknowns(jnp.concatenate([matrix, right_hand_side], axis=1), p)[:, p:]


def batched_inverse(matrix: Float[Array, "p p sites"]) -> Float[Array, "p p sites"]:
    """Invert each site's positive definite matrix. The result is not finite if it is singular."""
    return batched_solve(matrix, batched_identity(len(matrix), matrix.shape[2]))


def batched_inverse_cholesky(matrix: Float[Array, "p p sites"]) -> Float[Array, "p p sites"]:
    """Compute the lower triangular W with W A Wᵀ = I, by forward elimination of [A | I]."""
    p, _, site_count = matrix.shape
    row_indices = jnp.arange(p)[:, None]

    def eliminate_below_pivot(j: Array, augmented: Array) -> Array:
        multipliers = jnp.where(row_indices > j, augmented[:, j] / augmented[j, j][None], 0)
        return augmented - multipliers[:, None] * augmented[j][None]

    augmented = jnp.hstack([matrix, batched_identity(p, site_count)])
    augmented = jax.lax.fori_loop(0, p - 1, eliminate_below_pivot, augmented)
    return augmented[:, p:] * jax.lax.rsqrt(batched_diagonal(augmented[:, :p]))[:, None]


def solve_box_qp(
    matrix: Float[Array, "p p sites"],
    gradient: Float[Array, "p sites"],
    lower: Float[Array, "p sites"],
    upper: Float[Array, "p sites"],
) -> Float[Array, "p sites"]:
    """Minimise ½ dᵀA d + gᵀd subject to lower ≤ d ≤ upper exactly, for each site.

    This is the primal active-set method of Nocedal and Wright, Numerical Optimization, algorithm
    16.3. A is `matrix`, which must be positive definite, and g is `gradient`.
    """
    p, site_count = gradient.shape
    identity = batched_identity(p, site_count)
    sqrt_diagonal = jnp.sqrt((matrix * identity).sum(1))

    def compute_gradient(point: Array) -> Array:
        return gradient + batched_matvec(matrix, point)

    def apply_step(state: _ActiveSetState) -> _ActiveSetState:
        # Step towards the minimum over the inactive unknowns, up to the first blocking bound.
        active = state.active_set
        reduced_matrix = jnp.where(active[:, None] | active[None], identity, matrix)
        negative_gradient = jnp.where(active, 0, -compute_gradient(state.point))
        direction = batched_solve(reduced_matrix, negative_gradient[:, None])[:, 0]
        bound = jnp.where(direction > 0, upper, lower)
        size_to_bound = jnp.where(direction == 0, jnp.inf, (bound - state.point) / direction)
        step_size = jnp.minimum(size_to_bound.min(0), 1)
        is_blocking = size_to_bound <= step_size[None]
        point = jnp.where(is_blocking, bound, state.point + step_size[None] * direction)

        # After a full step, drop the bound whose Lagrange multiplier violates its sign the most.
        outward_sign = jnp.where(point <= lower, -1, 1)
        violation = jnp.where(
            active & (lower < upper), outward_sign * compute_gradient(point) / sqrt_diagonal, 0
        )
        drops_bound = (step_size == 1) & (violation.max(0) > 0)
        is_dropped = drops_bound[None] & (jnp.arange(p)[:, None] == violation.argmax(0)[None])
        return _ActiveSetState(
            point=jnp.where(state.done[None], state.point, point),
            active_set=(active | is_blocking) & ~is_dropped,
            done=state.done | ~((step_size < 1) | drops_bound),
            step_count=state.step_count + 1,
        )

    def should_continue(state: _ActiveSetState) -> Array:
        return ~state.done.all() & (state.step_count < _MAX_STEPS_PER_BOUND * p)

    point = jnp.clip(jnp.zeros_like(gradient), lower, upper)
    active_set = (point <= lower) | (point >= upper)
    initial_state = _ActiveSetState(point, active_set, jnp.zeros(site_count, bool), 0)
    return jax.lax.while_loop(should_continue, apply_step, initial_state).point


def solve_conjugate_gradient(
    operator: Callable[[Array], Array],
    right_hand_side: Float[Array, "sites p"],
    tolerance: float,
    max_steps: int,
) -> Float[Array, "sites p"]:
    """Solve `operator(b) = right_hand_side` for each site, without forming the matrices.

    Each site stops independently, once its relative residual is at most `tolerance`. For a singular
    matrix the result is the minimum-norm solution. Sites are on the first axis here.
    """

    def dot_rows(a: Array, b: Array) -> Float[Array, "sites 1"]:
        return (a * b).sum(1, keepdims=True)

    initial_state = _ConjugateGradientState(
        solution=jnp.zeros_like(right_hand_side),
        residual=right_hand_side,
        direction=right_hand_side,
        squared_residual_norm=dot_rows(right_hand_side, right_hand_side),
        step_count=0,
    )
    threshold = tolerance**2 * initial_state.squared_residual_norm

    def apply_step(state: _ConjugateGradientState) -> _ConjugateGradientState:
        image = operator(state.direction)
        curvature = dot_rows(state.direction, image)
        is_active = (state.squared_residual_norm > threshold) & (curvature > 0)
        step_size = jnp.where(is_active, state.squared_residual_norm / curvature, 0)
        residual = state.residual - step_size * image
        squared_norm = dot_rows(residual, residual)
        momentum = jnp.where(is_active, squared_norm / state.squared_residual_norm, 0)
        return _ConjugateGradientState(
            solution=state.solution + step_size * state.direction,
            residual=residual,
            direction=residual + momentum * state.direction,
            squared_residual_norm=squared_norm,
            step_count=state.step_count + 1,
        )

    def should_continue(state: _ConjugateGradientState) -> Array:
        return (state.squared_residual_norm > threshold).any() & (state.step_count < max_steps)

    return jax.lax.while_loop(should_continue, apply_step, initial_state).solution
