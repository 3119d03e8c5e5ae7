"""Small versions of the supplement's simulations. Figure 2's is in test_refit.py."""

import numpy as np
import pytest

from bench.regression import supplement_experiments as experiments

SMALL_SETTINGS = {"k": 3, "seed": 0, "n": 200}


def test_tensor_is_more_accurate_than_both_baselines():
    table = experiments.run_tensor_experiment(site_count=256, **SMALL_SETTINGS)
    medians = table.groupby(["cell type", "method"]).median().unstack()
    assert (medians["correlation", "TCA"] > medians.correlation.Permutation + 0.1).all()
    assert (medians["correlation", "TCA"] > medians.correlation.Observed).all()
    assert (medians["MSE", "TCA"] < medians.MSE[["Permutation", "Observed"]].min(axis=1)).all()


def test_general_sources_reach_the_theoretical_error():
    """By equation 16 the mean squared error is 1 − 1/k, and a permutation's is 1 + 1/k or more."""
    means = experiments.run_general_experiment(seed=0, size=100).groupby("method").mean()
    assert means.MSE["TCA"] == pytest.approx(2 / 3, abs=0.02)
    assert means.MSE.Permutation > 4 / 3
    assert means.correlation.TCA > 0.5
    noisy = experiments.run_general_experiment(seed=0, size=100, psi=1).groupby("method").mean()
    assert 0.1 < noisy.correlation.TCA < means.correlation.TCA - 0.1


def test_covariate_effects_are_recovered_without_bias():
    for _, part in experiments.run_effect_experiment(**SMALL_SETTINGS).groupby("effect"):
        assert part.true.corr(part.estimated) > 0.85
        assert np.polyfit(part.true, part.estimated, 1)[0] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("scenario", ["I", "II", "III"])
def test_power_matches_baselines_and_false_positives_are_controlled(scenario):
    table = experiments.run_power_experiment(
        scenario=scenario, strengths=[0, 0.7], sites_per_setting=256, **SMALL_SETTINGS
    )
    power = table[table.strength > 0].groupby("method").significant.mean()
    assert power["TCA"] > 0.3
    # Each baseline is compared with the test that has the same degrees of freedom.
    assert power["TCA"] >= power["CellDMC"]
    assert power["TCA, one effect"] >= power["Regression"] - 2 / 256  # a tie, to within two sites
    null = table[(table.strength == 0) & (table.method == "TCA")]
    assert 0.02 < null.nominal.mean() < 0.09  # 2 to 3 standard errors
    assert not null.significant.any()
