import json
import zipfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import jaxtca
from bench.screening.data import simulate_from_kernels
from jaxtca import InputError, Kernels
from jaxtca.screening.kernel_sampler import (
    MAX_MEAN_OFFSET_IN_SDS,
    PRIOR_SCALE,
    PRIOR_SHAPE,
    PRIOR_WEIGHT,
    KernelShapes,
    KernelSufficientStatistics,
    draw_kernels,
    update_alpha,
)
from jaxtca.screening.prng import fold_in

# A third of the first kernel and a fifth of the last lie outside [0, 1].
TRUE_KERNELS = Kernels([0.04, 0.5, 0.92], [0.1, 0.06, 0.1], [2.0, 0.5, 1.0])


@pytest.fixture(scope="module")
def betas():
    values = simulate_from_kernels(
        TRUE_KERNELS, [96], np.ones(200, bool), np.random.default_rng(0)
    ).values
    values[::7, ::5] = np.nan
    return pd.DataFrame(values).rename(index="cg{}".format, columns="s{}".format)


@pytest.fixture(scope="module")
def fitted(betas):
    return jaxtca.fit_kernels(betas)


def test_truncated_kernels_and_their_number_are_recovered(fitted):
    assert len(fitted) == 3
    np.testing.assert_allclose(fitted.mean, TRUE_KERNELS.mean, atol=0.01)
    np.testing.assert_allclose(fitted.sd, TRUE_KERNELS.sd, rtol=0.08)
    np.testing.assert_allclose(fitted.alpha, TRUE_KERNELS.alpha, rtol=0.2)
    curve = fitted.held_out["log_density"]
    assert curve[2] < curve[3] - 0.05 and curve.max() < curve[3] + 0.005


def test_fit_is_invariant_to_site_and_sample_order(betas, fitted):
    reordered = jaxtca.fit_kernels(betas.iloc[::-1, ::-1], 3)
    pd.testing.assert_frame_equal(reordered.table, fitted.table)


def test_point_masses_at_zero_and_one_are_fitted(betas):
    kernels = jaxtca.fit_kernels(betas.mask(betas < 0.3, 0).mask(betas > 0.7, 1), 3)
    np.testing.assert_allclose(kernels.mean, [0, 0.5, 1], atol=0.01)
    np.testing.assert_allclose(kernels.alpha, TRUE_KERNELS.alpha, rtol=0.3)


def test_unbounded_kernels_are_recovered_on_any_scale():
    true_kernels = Kernels([-4000, 1000, 9000], [1500, 300, 2000], 1, bounded=False)
    values = simulate_from_kernels(
        true_kernels, [96], np.ones(200, bool), np.random.default_rng(0)
    ).values
    kernels = jaxtca.fit_kernels(values, 3, scale="unbounded")
    assert not kernels.bounded
    np.testing.assert_allclose((kernels.mean - true_kernels.mean) / true_kernels.sd, 0, atol=0.06)
    np.testing.assert_allclose(kernels.sd, true_kernels.sd, rtol=0.04)


def test_slice_sampler_follows_the_truncated_posterior():
    x = np.abs(np.random.default_rng(0).normal(0.05, 0.1, 40))
    mean, log_sd = np.meshgrid(np.linspace(-0.8, 0.3, 400), np.linspace(-3.5, -0.5, 300))
    sd = np.exp(log_sd)
    log_mass = np.log(stats.norm.sf(0, mean, sd) - stats.norm.sf(1, mean, sd) + 1e-300)
    log_posterior = stats.norm.logpdf(x[:, None, None], mean, sd).sum(0) - len(x) * log_mass
    log_posterior += stats.norm.logpdf(mean, 0.5, sd / np.sqrt(PRIOR_WEIGHT))
    log_posterior += stats.invgamma.logpdf(sd**2, PRIOR_SHAPE, scale=PRIOR_SCALE) + 2 * log_sd
    log_posterior = np.where(mean > -MAX_MEAN_OFFSET_IN_SDS * sd, log_posterior, -np.inf)
    weights = np.exp(log_posterior - log_posterior.max())
    chain_count = 4000

    @jax.jit
    def run_chains(keys):
        def run_sweep(sweep_index, shapes):
            deviations = x[:, None] - shapes.mean[None]
            statistics = KernelSufficientStatistics(
                np.full(chain_count, 40.0), deviations.sum(0), (deviations**2).sum(0)
            )
            return draw_kernels(fold_in(keys, sweep_index), shapes, statistics, True)

        initial = KernelShapes(np.full(chain_count, 0.1), np.full(chain_count, -2.0))
        return jax.lax.fori_loop(0, 60, run_sweep, initial)

    keys = np.random.default_rng(1).integers(2**32, size=(2, chain_count), dtype=np.uint32)
    for draws, grid in zip(np.array(run_chains(keys)), (mean, log_sd), strict=True):
        expected_mean = np.average(grid, weights=weights)
        expected_std = np.sqrt(np.average((grid - expected_mean) ** 2, weights=weights))
        assert draws.mean() == pytest.approx(expected_mean, abs=0.06 * expected_std)
        assert draws.std() == pytest.approx(expected_std, rel=0.08)


def test_alpha_updates_converge_to_the_maximum_likelihood():
    rng = np.random.default_rng(0)
    counts = rng.multinomial(30, rng.dirichlet([0.3, 1, 4], 80))
    optimum = optimize.minimize(
        lambda log_alpha: -stats.dirichlet_multinomial.logpmf(counts, np.exp(log_alpha), 30).sum(),
        np.zeros(3),
    )
    compiled_update, alpha = jax.jit(update_alpha), np.float32([1, 1, 1, 0])
    for _ in range(300):
        alpha = compiled_update(alpha, np.float32(np.pad(counts.T, ((0, 1), (0, 0)))))
    np.testing.assert_allclose(alpha, [*np.exp(optimum.x), 0], rtol=1e-3)


def test_densities_are_truncated_normals():
    mean, sd, x = np.array([-0.5, 0.3, 1.2]), np.array([0.05, 2, 0.1]), np.linspace(-0.1, 1.1, 13)
    expected = stats.truncnorm.pdf(x[:, None], -mean / sd, (1 - mean) / sd, mean, sd)
    np.testing.assert_allclose(Kernels(mean, sd, 1).density(x), expected, rtol=1e-9)
    expected = stats.truncnorm.cdf(x[:, None], -mean / sd, (1 - mean) / sd, mean, sd)
    np.testing.assert_allclose(Kernels(mean, sd, 1).compute_cdf(x), expected, atol=1e-9)
    unbounded = Kernels(mean, sd, 1, bounded=False)
    np.testing.assert_allclose(unbounded.density(x), stats.norm.pdf(x[:, None], mean, sd))


def test_save_and_load_round_trip(fitted, tmp_path):
    fitted.save(tmp_path / "kernels")
    loaded = Kernels.load(tmp_path / "kernels")
    pd.testing.assert_frame_equal(loaded.table, fitted.table)
    pd.testing.assert_frame_equal(loaded.held_out, fitted.held_out)
    assert loaded.provenance == fitted.provenance and "3 normals" in repr(loaded)
    with pytest.raises(InputError, match="exists"):
        fitted.save(tmp_path / "kernels")
    Kernels([-5, 5], 1, 1, bounded=False).save(tmp_path / "kernels", overwrite=True)
    assert not Kernels.load(tmp_path / "kernels").bounded


def test_saved_file_has_the_keys_of_format_version_1(fitted, tmp_path):
    fitted.save(tmp_path / "kernels")
    with zipfile.ZipFile(tmp_path / "kernels") as archive:
        assert set(archive.namelist()) == {"manifest.json", "kernels.parquet", "held_out.parquet"}
        manifest = json.loads(archive.read("manifest.json"))
    assert set(manifest) == {"format", "version", "bounded", "notes", "provenance"}
    assert (manifest["format"], manifest["version"]) == ("jaxtca-kernels", 1)
    assert list(fitted.table) == ["mean", "sd", "alpha"]


def test_format_version_1_loads_completely():
    directory = Path(__file__).parent / "fixtures"
    kernels = Kernels.load(directory / "version-1.kernels")
    pd.testing.assert_frame_equal(
        kernels.table, pd.read_csv(directory / "version-1.csv", index_col=0)
    )
    assert kernels.bounded and kernels.provenance["versions"]["jaxtca"] == "0.1.0"
    assert (
        list(kernels.held_out) == ["log_density", "se"] and len(kernels) in kernels.held_out.index
    )


@pytest.mark.parametrize("index", [False, True])
def test_kernels_load_from_a_table(tmp_path, index):
    TRUE_KERNELS.table.to_csv(tmp_path / "kernels.csv", index=index)
    pd.testing.assert_frame_equal(Kernels.load(tmp_path / "kernels.csv").table, TRUE_KERNELS.table)
    TRUE_KERNELS.table.drop(columns="sd").to_csv(tmp_path / "kernels.csv", index=index)
    with pytest.raises(InputError, match="lacks the columns 'sd'"):
        Kernels.load(tmp_path / "kernels.csv")


@pytest.mark.parametrize(
    ("mean", "sd", "alpha", "message"),
    [
        ([0.5], 1, 1, "2 to 64"),
        ([0.2, 0.8], [1, 2, 3], 1, "2 kernel means, but 3"),
        ([0.2, 0.8], [0.1, 0], 1, "sd must be positive"),
        ([0.2, 0.8], 0.1, -1, "alpha must be positive"),
        ([0.2, np.nan], 0.1, 1, "missing"),
        ([0.2, "high"], 0.1, 1, "must be numeric"),
        ([0.2, 80], 0.1, 1, "bounded=False"),
    ],
)
def test_invalid_kernels_raise(mean, sd, alpha, message):
    with pytest.raises(InputError, match=message):
        Kernels(mean, sd, alpha)


def test_invalid_fit_inputs_raise(betas):
    for values, kernel_count, message in (
        (betas, 1, "n_kernels"),
        (betas, 2.5, "n_kernels"),
        (betas * 100, 3, "percentages"),
        (betas * 0, 3, "every value is 0"),
        (betas.iloc[1:3, :3], 3, "at least 10 values"),
    ):
        with pytest.raises(InputError, match=message):
            jaxtca.fit_kernels(values, kernel_count)
