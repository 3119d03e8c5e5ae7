"""The matrix is uploaded once. A CPU that reports a memory limit emulates an accelerator."""

import jax
import numpy as np
import pytest

from jaxtca.engine import Engine, devices, runner
from jaxtca.engine.runner import BlockRunner
from jaxtca.io.matrix import ArrayMatrix, MatrixView
from tests.engine.functions import compute_affine, compute_cross_products, wrap_matrix

RNG = np.random.default_rng(0)
VALUES = RNG.random((101, 6))
PASS_OPTIONS = {"bytes_per_site": 100, "label": "Testing"}


class CountingMatrix(ArrayMatrix):
    def __init__(self, values):
        super().__init__(values, wrap_matrix(values).sites, wrap_matrix(values).samples)
        self.rows_read = []

    def read(self, rows):
        self.rows_read.append(len(rows))
        return super().read(rows)


@pytest.fixture(autouse=True)
def mock_accelerator(monkeypatch):
    """Mock a device with a memory limit, and pages of 16 sites in float32."""
    for module in (devices, runner):
        monkeypatch.setattr(module, "get_memory_limit", lambda device: 1 << 20)
    monkeypatch.setattr(devices, "MAX_INPUT_BYTES", 16 * 6 * 4)


def compute_totals(engine, source, rows=None):
    count = source.shape[0] if rows is None else len(rows)
    ones = np.ones(source.shape[1])
    return engine.map(compute_affine, source, ones, np.zeros(count), rows=rows, **PASS_OPTIONS)[
        "total"
    ]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("block_size", [7, 40])
def test_later_passes_over_any_sites_and_samples_read_nothing(order, block_size):
    source = CountingMatrix(np.asarray(VALUES, order=order))
    engine = Engine(block_size=block_size)
    np.testing.assert_allclose(compute_totals(engine, source), VALUES.sum(1), rtol=1e-6)
    assert source.rows_read == [16] * 7

    rows = RNG.permutation(101)[:30]
    view = MatrixView(MatrixView(source, np.array([5, 0, 3, 2])), np.array([2, 0]))
    selected = VALUES[:, [3, 5]]
    np.testing.assert_allclose(compute_totals(engine, view, rows), selected[rows].sum(1), rtol=1e-6)
    np.testing.assert_allclose(
        engine.sum(compute_cross_products, view, None, **PASS_OPTIONS),
        selected.T @ selected,
        rtol=1e-5,
    )
    assert source.rows_read == [16] * 7


def test_a_transformed_view_is_not_confused_with_its_base():
    source = CountingMatrix(VALUES)
    engine = Engine(block_size=7)
    compute_totals(engine, source)
    squares = compute_totals(engine, MatrixView(source, transform=np.square))
    np.testing.assert_allclose(squares, np.square(VALUES).sum(1), rtol=1e-6)


def test_a_few_sites_upload_no_page_and_share_the_program():
    source = CountingMatrix(VALUES)
    engine = Engine(block_size=7)
    compute_totals(engine, source, np.array([3, 90]))
    assert source.rows_read == [2]
    compilations = []
    listener = lambda event, *_, **details: compilations.append((event, details))  # noqa: E731
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        compute_totals(engine, source)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert "affine" not in str([details for event, details in compilations if "backend" in event])


def test_a_changed_array_is_read_again_by_the_next_analysis():
    source = CountingMatrix(VALUES.copy())
    compute_totals(Engine(block_size=7), source)
    source.values[:] = 1
    np.testing.assert_array_equal(compute_totals(Engine(block_size=7), source), 6)
    source.rows_read.clear()
    engine = Engine(block_size=7)
    for _ in range(2):
        compute_totals(engine, source)
    assert source.rows_read == [16] * 7


def test_a_matrix_that_does_not_fit_is_streamed(monkeypatch):
    monkeypatch.setattr(devices, "get_memory_limit", lambda device: 2 * VALUES.size * 4)
    source = CountingMatrix(VALUES)
    engine = Engine(block_size=7)
    for _ in range(2):
        compute_totals(engine, source)
    assert sum(source.rows_read) == 2 * 101


def test_the_matrix_is_evicted_when_memory_runs_out(monkeypatch):
    run_block = BlockRunner._run_block

    def run_with_limited_memory(self, values, by_site, count):
        if isinstance(values, jax.Array):
            raise ValueError("RESOURCE_EXHAUSTED")
        return run_block(self, values, by_site, count)

    monkeypatch.setattr(BlockRunner, "_run_block", run_with_limited_memory)
    actual = compute_totals(Engine(block_size=7), CountingMatrix(VALUES))
    np.testing.assert_allclose(actual, VALUES.sum(1), rtol=1e-6)
