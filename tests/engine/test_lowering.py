import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtca.engine import Engine
from tests.engine.functions import wrap_matrix
from tests.engine.lowering import checked_structures

VALUES = np.ones((8, 5))


def compute_with_callback(values, shared=None, by_site=None):
    return jax.pure_callback(np.sqrt, jax.ShapeDtypeStruct(values.shape, values.dtype), values)


def compute_with_float64(values, shared=None, by_site=None):
    with jax.enable_x64():
        return jnp.sqrt(values.astype(jnp.float64)).astype(values.dtype)


def compute_valid(values, shared=None, by_site=None):
    return jnp.sqrt(values)


def run_function(function, method, monkeypatch):
    monkeypatch.setattr(function, "__module__", "jaxtca.new_analysis")
    checked_structures.pop(function, None)
    if method == "call":
        return Engine().call(function, VALUES)
    return Engine().map(function, wrap_matrix(VALUES), None, bytes_per_site=100, label="Testing")


@pytest.mark.parametrize("method", ["map", "call"])
def test_the_check_covers_a_new_analysis(method, monkeypatch):
    np.testing.assert_array_equal(run_function(compute_valid, method, monkeypatch), 1)
    assert checked_structures[compute_valid]
    with pytest.raises(AssertionError, match="host callback"):
        run_function(compute_with_callback, method, monkeypatch)
    with pytest.raises(AssertionError, match="float64 in the bulk"):
        run_function(compute_with_float64, method, monkeypatch)
