"""The corrections, against sesame's results and the simulated truth."""

import numpy as np
import pytest
from scipy import stats

from bench.preprocessing.accuracy import SAMPLES, compare_with_sesame, read_all_betas
from jaxtca.preprocessing import correction


@pytest.mark.parametrize(("platform", "sample"), SAMPLES.items())
def test_real_pair_agrees_with_sesame(offline, platform, sample, tmp_path):
    result = compare_with_sesame(sample, tmp_path)
    assert result["platform"] == platform
    assert result["raw_max_error"] < 1e-6
    assert result["mean_error"] < 0.0005
    assert result["max_error"] < 0.01
    assert result["mask_agreement"] > 0.999


def test_background_and_dye_bias_are_removed(arrays, truth):
    betas = read_all_betas(arrays)
    errors = (betas - truth.betas[betas.columns]).stack()
    assert abs(errors.mean()) < 0.01  # the red channel's gain alone would give -0.04
    assert errors.abs().mean() < 0.02


def test_bins_partition_the_intensities():
    intensities = np.arange(1 << 16, dtype=np.int32)
    bins = np.asarray(correction._find_bins(intensities))
    expected = np.searchsorted(correction._BIN_STARTS, intensities, "right") - 1
    np.testing.assert_array_equal(bins, expected)
    np.testing.assert_allclose(correction._BIN_CENTERS[bins], intensities, rtol=0.001)


def test_noob_equals_the_truncated_normal_mean_far_into_the_tail(monkeypatch):
    mu, sigma, alpha = 3000.0, 150.0, 20.0
    estimates = np.array([[mu, sigma], [mu + alpha, 1]], np.float32)
    monkeypatch.setattr(
        correction,
        "_estimate_huber_location",
        lambda _, index: tuple(correction.jnp.asarray(estimates)[index]),
    )
    values = np.linspace(0, 6000, 200)
    actual = correction._subtract_background(values.astype(np.float32), 1, 0)
    locations = values - mu - sigma**2 / alpha
    expected = stats.truncnorm.mean(-locations / sigma, np.inf, locations, sigma) + 15
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
