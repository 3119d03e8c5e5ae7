"""`simulate`, against the model that it draws from."""

import numpy as np
import pytest

import jaxtca


def test_simulated_values_follow_equations_1_to_4():
    cohort = jaxtca.simulate(300, 400, effect_size=0.1)
    z, sheet = cohort.tensor.to_numpy(), cohort.samples
    means = cohort.mu.values[:, None] + cohort.effects.values[:, None] * sheet[["disease"]].values
    means += cohort.age_effects.values[:, None] * sheet[["age"]].values
    standardized = (z - means) / cohort.sigma.values[:, None]
    np.testing.assert_allclose(standardized.std((0, 1)), 1, atol=0.01)
    # The columns of delta are named like "plate[T.P2]".
    indicators = [
        sheet[name.split("[")[0]] == name.split(".")[1][:-1] for name in cohort.delta.columns
    ]
    bulk_means = (z * cohort.fractions.values).sum(2) + cohort.delta.values @ np.array(indicators)
    assert (cohort.betas - bulk_means).to_numpy().std() == pytest.approx(cohort.tau, rel=0.01)
    assert cohort.fractions["Neu"].mean() == pytest.approx(0.65, abs=0.02)


def test_seed_determines_the_betas():
    first, repeated, other = (
        jaxtca.simulate(50, 40, 12, missing=0.2, seed=seed).betas for seed in (1, 1, 2)
    )
    assert first.equals(repeated) and not first.equals(other)
    assert first.isna().mean(axis=None) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("arguments", [{"n_sites": 0}, {"missing": 2}, {"n_sites": 10**12}])
def test_invalid_arguments_raise(arguments):
    with pytest.raises(jaxtca.InputError):
        jaxtca.simulate(**arguments)
