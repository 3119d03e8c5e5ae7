"""Every analysis on a GPU, over several blocks, against the CPU in float64.

Without a GPU, JAXTCA_STAND_IN=1 runs them on a CPU that keeps the matrix as an accelerator does.
"""

import inspect
import os
import tempfile
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxtca
from bench.preprocessing.manifests import write_manifest
from jaxtca.engine import devices, runner
from tests.engine.small_study import KERNELS

IS_EMULATED = bool(os.environ.get("JAXTCA_STAND_IN"))
SITES = 1100  # five blocks, of which the last is short, in three pages
BLOCK_SIZE = 256
PAGE_BYTES = 512 * 120 * 4


@cache
def get_cohort(seed=0):
    simulated = jaxtca.simulate(SITES, 120, 3, missing=0.01, seed=seed)
    simulated.samples["person"] = [f"p{i // 2}" for i in range(120)]
    return simulated


@cache
def get_reference_model():
    return run_fit(device="cpu", precision="float64")


def build_site_table():
    """Build a site table in which the sites with an effect are neighbours."""
    rank = get_cohort().effects.any(axis=1).rank(method="first").astype(int)
    return pd.DataFrame({"chromosome": "1", "position": 200 * rank})


def run_fit(**options):
    c = get_cohort()
    return jaxtca.fit(c.betas, c.fractions, c.samples, cell_covariates="age", **options)


def run_ewas(seed=0, **options):
    c = get_cohort(seed)
    settings = {"phenotype": "disease", "cell_covariates": "age", "site_table": build_site_table()}
    return jaxtca.ewas(c.betas, c.fractions, c.samples, **settings, **options)


@cache
def get_reference_study(seed):
    return run_ewas(seed, device="cpu", precision="float64")


def compute_log_p(table):
    return np.log10(table.filter(regex="^p(_|$)").astype(float) + 1e-30)


def run_associate(**options):
    return compute_log_p(
        jaxtca.associate(get_reference_model(), get_cohort().betas, "disease", **options)
    )


def run_regress(**options):
    return compute_log_p(
        jaxtca.regress(get_reference_model(), get_cohort().betas, "disease", **options)
    )


def run_screen(**options):
    groups = get_cohort().samples["disease"]
    return jaxtca.screen(get_cohort().betas, groups, kernels=KERNELS, **options).table["prob_equal"]


def run_meqtl(**options):
    from tests.qtl.small_study import run_meqtl, simulate_small_study

    return compute_log_p(run_meqtl(simulate_small_study(), **options | {"block_size": 1}).table)


def run_preprocess(**options):
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        manifest = write_manifest(directory / "manifest.tsv", 1500)
        jaxtca.simulate_idats(directory / "idats", manifest, 16)
        options.pop("block_size", None)
        arrays = jaxtca.preprocess_idats(
            directory / "idats", directory / "out", platform=manifest, **options
        )
        betas = jaxtca.open_matrix(arrays.betas)
        # A probe at the detection threshold may be masked in only one precision.
        return np.nanmedian(betas.read(np.arange(betas.shape[0])), axis=0)


# By public name, and variant: what to compare, and to what tolerance. Monte Carlo chains diverge
# in float32, and agree only within their Monte Carlo error.
ANALYSES = {
    "fit": (lambda **o: run_fit(**o).mu, 2e-4),
    "fit by likelihood": (lambda **o: run_fit(method="ml", **o).log_likelihood, 0.02),
    "fit and refit": (lambda **o: run_fit(refit_fractions=True, **o).fractions, 5e-3),
    "tensor": (lambda **o: jaxtca.tensor(get_reference_model(), get_cohort().betas, **o), 2e-4),
    "associate": (run_associate, 0.01),
    "associate in clusters": (lambda **o: run_associate(clusters="person", **o), 0.01),
    "associate with permutations": (lambda **o: run_associate(permutations=20, **o), 0.35),
    "regress": (run_regress, 0.01),
    "regress in clusters": (lambda **o: run_regress(clusters="person", **o), 0.01),
    "refactor": (lambda **o: jaxtca.refactor(get_cohort().betas, 2, **o).abs(), 1e-3),
    "estimate_fractions": (
        lambda **o: jaxtca.estimate_fractions(get_cohort().betas, get_cohort().mu, **o),
        1e-3,
    ),
    "fit_kernels": (lambda **o: jaxtca.fit_kernels(get_cohort().betas, 3, **o).mean, 0.02),
    "screen": (run_screen, 0.1),
    "ewas": (lambda **o: run_ewas(**o).table.filter(like="prob_"), 0.1),
    "meta": (
        lambda **o: compute_log_p(
            jaxtca.meta([get_reference_study(0), get_reference_study(1)], **o).table
        ),
        0.01,
    ),
    "regions": (
        lambda **o: compute_log_p(jaxtca.regions(get_reference_study(0), get_cohort().betas, **o)),
        0.05,
    ),
    "meqtl": (run_meqtl, 0.05),
    "preprocess_idats": (run_preprocess, 0.01),
}


@cache
def compute_reference(name):
    return np.asarray(ANALYSES[name][0](device="cpu", precision="float64"), float)


def test_every_analysis_is_listed():
    public = {name: getattr(jaxtca, name) for name in jaxtca.__all__}
    functions = {name: value for name, value in public.items() if inspect.isfunction(value)}
    analyses = {
        name for name, f in functions.items() if "options" in inspect.signature(f).parameters
    }
    # `load_study` computes only through `associate`.
    assert {"fit", "screen"} < analyses - {"load_study"} <= set(ANALYSES)


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu" and not IS_EMULATED, reason="there is no GPU")
@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("name", ANALYSES)
def test_a_gpu_agrees_with_the_cpu(name, precision, monkeypatch):
    expected = compute_reference(name)
    monkeypatch.setattr(devices, "MAX_INPUT_BYTES", PAGE_BYTES)
    if IS_EMULATED:
        for module in (devices, runner):
            monkeypatch.setattr(module, "get_memory_limit", lambda device: 1 << 30)
    analysis, tolerance = ANALYSES[name]
    actual = analysis(
        device="cpu" if IS_EMULATED else "gpu", precision=precision, block_size=BLOCK_SIZE
    )
    assert np.isfinite(expected).mean() > 0.5
    np.testing.assert_allclose(np.asarray(actual, float), expected, atol=tolerance, rtol=1e-3)
