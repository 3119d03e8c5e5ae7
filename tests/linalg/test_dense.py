"""The host linear algebra and packed storage, against NumPy."""

import subprocess
import sys

import numpy as np
import pytest

from jaxtca.linalg import dense, packed


def test_orthonormal_basis_ignores_units_and_redundant_columns():
    independent = np.random.default_rng(0).normal(size=(30, 3))
    columns = np.column_stack([independent * [1e-9, 1, 1e9], independent.sum(1), np.zeros(30)])
    basis = dense.compute_orthonormal_basis(columns)
    np.testing.assert_allclose(basis.T @ basis, np.eye(3), atol=1e-12)
    np.testing.assert_allclose(dense.project_out(independent, basis), 0, atol=1e-12)


def test_orthonormalized_design_maps_coordinates_to_coefficients():
    rng = np.random.default_rng(1)
    design, response = rng.normal(size=(30, 4)), rng.normal(size=30)
    q, to_coefficients = dense.orthonormalize_design(design)
    expected = np.linalg.lstsq(design, response)[0]
    np.testing.assert_allclose(to_coefficients @ (q.T @ response), expected)


@pytest.mark.parametrize(("dtype", "result_dtype"), [("float32", "float32"), ("int64", "float64")])
def test_projection_returns_least_squares_residuals(dtype, result_dtype):
    rng = np.random.default_rng(2)
    design, values = rng.normal(size=(30, 4)), rng.integers(0, 3, (30, 5)).astype(dtype)
    basis = dense.orthonormalize_columns(design)
    expected = values - design @ np.linalg.lstsq(design, values)[0]
    actual = dense.project_out(values, basis)
    assert actual.dtype == result_dtype
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_allclose(dense.project_out_of_rows(values.T, basis), expected.T, atol=1e-5)


def test_normalization_keeps_zero_rows():
    rows = np.array([[3.0, 4.0], [0.0, 0.0]])
    np.testing.assert_allclose(dense.normalize_rows(rows), [[0.6, 0.8], [0, 0]])
    np.testing.assert_allclose(dense.normalize_rows(rows[0]), [0.6, 0.8])


@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_smaller_gram_has_the_squared_singular_values(shape):
    rows = np.random.default_rng(3).normal(size=shape)
    gram = dense.compute_smaller_gram(rows)
    eigenvalues, _ = dense.compute_eigenpairs(gram, subset_by_index=(2, 3))
    np.testing.assert_allclose(eigenvalues[::-1], np.linalg.svdvals(rows)[:2] ** 2)


def test_packed_storage_is_the_upper_triangle_by_rows():
    matrix = np.array([[0, 1, 2], [1, 3, 4], [2, 4, 5]])[:, :, None]
    triangle = packed.pack_symmetric(matrix)
    assert triangle.tolist() == [[0, 1, 2, 3, 4, 5]]
    assert packed.get_packed_diagonal_indices(3).tolist() == [0, 3, 5]
    np.testing.assert_array_equal(packed.unpack_symmetric(triangle, 3), matrix)


def test_host_modules_do_not_import_jax():
    modules = ["linalg.dense", "linalg.packed", "stats.status", "stats.irls", "stats.fdr"]
    imports = ", ".join(f"jaxtca.{module}" for module in modules)
    script = f"import sys, {imports}; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
