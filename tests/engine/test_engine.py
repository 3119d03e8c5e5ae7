import logging
import threading
from argparse import Namespace

import jax
import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info

from jaxtca import InputError, resources, resumable
from jaxtca.concurrency import map_on_cores
from jaxtca.engine import (
    Engine,
    devices,
    hash_site_ids,
    map_with_missing_rerun,
    select_random_sites,
)
from jaxtca.engine.runner import BlockRunner
from jaxtca.row_groups import regroup_rows
from tests.engine.functions import compute_affine, compute_cross_products, wrap_matrix

RNG = np.random.default_rng(0)
VALUES, WEIGHTS, OFFSETS = RNG.random((101, 5)), RNG.random(5), RNG.random(101)
PASS_OPTIONS = {"bytes_per_site": 100, "label": "Testing"}


@pytest.mark.parametrize("block_size", [1, 7, 101, 10**9, None])
def test_any_block_size_gives_the_dense_result(block_size):
    engine, rows = Engine("float64", block_size), RNG.permutation(101)[:60]
    result = engine.map(
        compute_affine, wrap_matrix(VALUES), WEIGHTS, OFFSETS[rows], rows=rows, **PASS_OPTIONS
    )
    np.testing.assert_allclose(result["total"], (VALUES @ WEIGHTS + OFFSETS)[rows], rtol=1e-14)
    np.testing.assert_allclose(
        engine.sum(compute_cross_products, wrap_matrix(VALUES), None, **PASS_OPTIONS),
        VALUES.T @ VALUES,
    )


@pytest.mark.parametrize("block_size", [3, 16, 64])
def test_postprocessing_gets_every_site_once_and_can_be_resumed(block_size, monkeypatch, tmp_path):
    monkeypatch.setattr("jaxtca.engine.engine._POSTPROCESS_SITE_COUNT", 20)
    sizes = []

    def postprocess_block(actual):
        sizes.append(len(actual["total"]))
        return np.asfortranarray(actual["first"] * actual["total"][:, None])

    def run_pass():
        engine = Engine("float64", block_size)
        return engine.map(
            compute_affine,
            wrap_matrix(VALUES),
            WEIGHTS,
            OFFSETS,
            postprocess_block=postprocess_block,
            **PASS_OPTIONS,
        )

    with pytest.raises(KeyboardInterrupt), resumable(tmp_path / "work"):
        first = run_pass()
        raise KeyboardInterrupt
    assert sum(sizes) == 101 and max(sizes) == 20 and first.flags.f_contiguous
    np.testing.assert_allclose(first, VALUES[:, :2] * (VALUES @ WEIGHTS + OFFSETS)[:, None])
    monkeypatch.setattr(BlockRunner, "run_rows", None)
    with resumable(tmp_path / "work"):
        np.testing.assert_array_equal(run_pass(), first)


def test_map_on_cores_limits_blas_and_restores_the_limit():
    def get_blas_limits(_=None):
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    def run_nested(item):
        return set(map_on_cores(lambda _: threading.get_ident(), range(4))), set(get_blas_limits())

    before = get_blas_limits()
    for threads, nested_limits in map_on_cores(run_nested, range(3)):
        assert len(threads) == 1 and nested_limits <= {1}
    with pytest.raises(ZeroDivisionError):
        map_on_cores(lambda item: 1 / item, range(3))
    assert get_blas_limits() == before


def test_a_program_compiles_once_for_all_blocks_and_passes():
    traces = []

    def record_trace(values, shared, by_site):
        traces.append(values.shape)
        return values * shared[None]

    for rows in (None, np.array([3, 1])):
        Engine(block_size=16).map(
            record_trace, wrap_matrix(VALUES), WEIGHTS, rows=rows, **PASS_OPTIONS
        )
    assert traces == [(16, 5)]


def test_no_jax_setting_changes():
    before = dict(jax.config.values)
    result = Engine("float64").map(
        compute_affine, wrap_matrix(VALUES), WEIGHTS, OFFSETS, **PASS_OPTIONS
    )
    assert type(result["total"]) is np.ndarray and result["total"].dtype == np.float64
    assert dict(jax.config.values) == before


def test_out_of_memory_continues_with_smaller_blocks(monkeypatch, caplog):
    run_block, max_site_count = BlockRunner._run_block, 10

    def run_with_limited_memory(self, values, by_site, count):
        if len(values) > max_site_count:
            _exhaust_memory()
        return run_block(self, values, by_site, count)

    monkeypatch.setattr(BlockRunner, "_run_block", run_with_limited_memory)
    result = Engine(block_size=64).map(
        compute_affine, wrap_matrix(VALUES), WEIGHTS, OFFSETS, **PASS_OPTIONS
    )
    np.testing.assert_allclose(result["total"], VALUES @ WEIGHTS + OFFSETS, rtol=1e-6)
    assert "blocks of 8 sites" in caplog.text
    max_site_count = 0
    with pytest.raises(MemoryError, match="even one site"):
        Engine(block_size=4).map(
            compute_affine, wrap_matrix(VALUES), WEIGHTS, OFFSETS, **PASS_OPTIONS
        )


def _exhaust_memory():
    """Raise JAX's own error, from an allocation of 560 TB."""
    jax.numpy.zeros((1 << 24, 1 << 23)).block_until_ready()


def test_blocks_fit_an_accelerators_memory():
    class MockAccelerator:
        def memory_stats(self):
            return {"bytes_limit": 12 << 30}

    size = devices.choose_device_site_count(MockAccelerator(), work_bytes=10**6, input_bytes=4000)
    assert size * 10**6 * 8 < 12 << 30 < size * 10**6 * 32
    assert (
        devices.choose_device_site_count(MockAccelerator(), 10**6, 4000, variable_iterations=True)
        == size
    )


def test_variable_iterations_get_small_blocks_on_a_cpu():
    cpu = devices.get_local_devices("cpu")[0]
    default_size, variable_size = (
        devices.choose_device_site_count(cpu, 4000, 400, flag) for flag in (False, True)
    )
    assert variable_size < default_size / 8


def test_the_device_and_an_unusable_gpu_are_logged(monkeypatch, tmp_path, caplog, capsys):
    if jax.default_backend() != "cpu":
        pytest.skip("JAX can use the GPU")
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "_DEVICE_FILE_DIRECTORY", tmp_path)
    devices.get_local_devices.cache_clear()
    with caplog.at_level(logging.INFO, "jaxtca"):
        Engine(progress=True).map(
            compute_affine, wrap_matrix(VALUES), WEIGHTS, OFFSETS, **PASS_OPTIONS
        )
    assert "JAX cannot use it" in caplog.text and "Computing on the CPU" in caplog.text
    assert "Testing on the CPU" in capsys.readouterr().err
    with pytest.raises(InputError, match="no gpu device"):
        Engine(device="gpu").call(jax.numpy.sum, VALUES)


def test_a_random_subsample_depends_on_ids_only():
    sites = pd.Index([f"cg{j}" for j in range(1000)])
    chosen, backwards, other = (
        s[select_random_sites(s, 50, seed)]
        for s, seed in ((sites, 0), (sites[::-1], 0), (sites, 1))
    )
    assert chosen.equals(backwards)
    assert len(chosen.intersection(other)) < 15


def test_ids_are_hashed_once_and_a_subset_gives_the_subsample_of_its_ids():
    sites = pd.Index([f"cg{j}" for j in range(1000)])
    assert hash_site_ids(sites) is hash_site_ids(sites) is not hash_site_ids(sites, 1)
    subset = np.arange(0, 1000, 3)
    expected = subset[select_random_sites(sites[subset], 50)]
    np.testing.assert_array_equal(select_random_sites(sites, 50, among=subset), expected)
    for j in range(20):  # a new index may have the address of one that was freed
        ids = np.array([f"x{j}"], object)
        assert hash_site_ids(pd.Index(ids)) == pd.util.hash_array(ids, hash_key="0" * 16)


def test_a_copy_of_some_sites_can_share_the_whole_matrixs_program():
    traces = []

    def record_trace(values, shared, by_site):
        traces.append(values.shape)
        return values

    for values in (VALUES[:9], VALUES):
        Engine().map(
            record_trace, wrap_matrix(values), None, max_site_count=len(VALUES), **PASS_OPTIONS
        )
    assert traces == [(128, 5)]


def test_cgroup_limits_apply(monkeypatch):
    monkeypatch.setattr(resources, "_get_cpu_quota", lambda: 0.5)
    monkeypatch.setattr(resources.proclimits, "get_memory_budget", lambda: Namespace(available=99))
    assert (resources.get_core_count(), resources.get_free_memory_bytes()) == (1, 99)


@pytest.mark.parametrize("seed", range(5))
def test_regrouping_keeps_every_row_in_order(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(1, 40))
    boundaries = np.sort(rng.integers(0, len(VALUES), 8))
    blocks = zip(np.split(VALUES, boundaries), np.split(OFFSETS, boundaries), strict=True)
    values, offsets = zip(*regroup_rows(blocks, row_count), strict=True)
    assert {len(group) for group in values[:-1]} <= {row_count}
    np.testing.assert_array_equal(np.concatenate(values), VALUES)
    np.testing.assert_array_equal(np.concatenate(offsets), OFFSETS)


@pytest.mark.parametrize("expects_missing", [False, True])
def test_only_sites_with_missing_values_are_rerun(expects_missing):
    values = np.where(VALUES < 0.02, np.nan, VALUES)
    site_counts = []

    def sum_sites(allow_missing, sites):
        site_counts.append(len(values[sites]))
        return (np.nansum if allow_missing else np.sum)(values[sites], axis=1)

    sums = map_with_missing_rerun(sum_sites, np.isnan, expects_missing)
    np.testing.assert_array_equal(sums, np.nansum(values, axis=1))
    assert site_counts[1:] == ([] if expects_missing else [np.isnan(values).any(axis=1).sum()])
