"""The batched linear algebra, against NumPy and SciPy."""

import numpy as np
import pytest
from scipy.optimize import lsq_linear

from jaxtca.engine import Engine
from jaxtca.linalg import batched

call = Engine(precision="float64").call


def move_sites_first(array):
    return np.moveaxis(array, -1, 0)


@pytest.mark.parametrize("p", [5, 70])
def test_direct_and_iterative_solvers_solve_the_normal_equations(p):
    rng = np.random.default_rng(p)
    columns = rng.normal(size=(150, p))
    weights = rng.random((7, 150))
    right_hand_side = rng.normal(size=(7, p))
    gram = np.stack([columns.T @ np.diag(w) @ columns for w in weights])
    expected = np.linalg.solve(gram, right_hand_side[:, :, None])[:, :, 0]

    def solve_both_ways(weights, columns, right_hand_side):
        gram = batched.compute_gram(weights, columns)
        direct = batched.batched_solve(gram, right_hand_side.T[:, None])[:, 0].T
        operator = batched.make_gram_operator(weights, columns)
        return direct, batched.solve_conjugate_gradient(operator, right_hand_side, 1e-12, 999)

    for actual in call(solve_both_ways, weights, columns, right_hand_side):
        np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize("p", [4, 17], ids=["unrolled", "reduced"])
def test_products_and_inverses_match_numpy(p):
    rng = np.random.default_rng(p)
    root = rng.normal(size=(5, p, 2 * p))
    matrix = root @ root.mT
    transform = rng.normal(size=(5, p, 3))
    vector = rng.normal(size=(5, p))

    def compute_all(matrix, transform, vector):
        return {
            "matvec": batched.batched_matvec(matrix, vector),
            "transposed_matvec": batched.batched_transposed_matvec(transform, vector),
            "outer": batched.batched_outer(vector),
            "diagonal": batched.batched_diagonal(matrix),
            "per_site_congruence": batched.congruence_transform(matrix, transform),
            "shared_congruence": batched.congruence_transform(matrix, transform[:, :, 0]),
            "shrunk": batched.shrink_to_identity(matrix, 0.25),
            "inverse": batched.batched_inverse(matrix),
            "inverse_cholesky": batched.batched_inverse_cholesky(matrix),
        }

    expected = {
        "matvec": np.einsum("sab,sb->sa", matrix, vector),
        "transposed_matvec": np.einsum("sab,sa->sb", transform, vector),
        "outer": np.einsum("sa,sb->sab", vector, vector),
        "diagonal": np.einsum("saa->sa", matrix),
        "per_site_congruence": transform.mT @ matrix @ transform,
        "shared_congruence": transform[0].T @ matrix @ transform[0],
        "shrunk": 0.25 * matrix + 0.75 * np.eye(p),
        "inverse": np.linalg.inv(matrix),
        "inverse_cholesky": np.linalg.inv(np.linalg.cholesky(matrix)),
    }
    actual = call(compute_all, *(np.moveaxis(a, 0, -1) for a in (matrix, transform, vector)))
    for name, array in expected.items():
        np.testing.assert_allclose(move_sites_first(actual[name]), array, atol=1e-10, err_msg=name)


def test_box_qp_solver_is_exact_on_correlated_problems():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(200, 9, 6)) + 3 * rng.normal(size=(200, 9, 1))
    response = 5 * rng.normal(size=(200, 9))
    lower = rng.normal(size=(200, 6)) - 0.5
    upper = np.where(rng.random((200, 6)) < 0.3, np.inf, lower + 1)
    matrix = np.einsum("snp,snq->pqs", design, design)
    gradient = -np.einsum("snp,sn->ps", design, response)
    actual = call(batched.solve_box_qp, matrix, gradient, lower.T, upper.T).T
    expected = [
        lsq_linear(design[s], response[s], (lower[s], upper[s]), "bvls", 1e-14).x
        for s in range(200)
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-8)
