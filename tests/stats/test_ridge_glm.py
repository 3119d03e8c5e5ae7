import numpy as np
import pytest
from scipy.special import expit

from jaxtca.stats.ridge_glm import fit_ridge_glm


@pytest.mark.parametrize("family", ["binomial", "quasi_poisson"])
def test_predictive_group_is_recovered_and_null_group_is_shrunk(family):
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(3000, 22))
    predictor = -2 + columns[:, :2] @ [0.8, -0.5]
    if family == "binomial":
        response = 1.0 * (rng.random(3000) < expit(predictor))
    else:
        response = np.exp(predictor) * rng.chisquare(1, 3000)
    fit = fit_ridge_glm(response, columns, np.repeat([0, 1], [2, 20]), family)
    assert np.sqrt(np.mean((fit.predictor - predictor) ** 2)) < 0.2
    assert 2.9 < fit.effective_df < 16


def test_separated_levels_give_a_finite_fit():
    x = np.linspace(-1.7, 1.7, 100)
    fit = fit_ridge_glm(1.0 * (x > 1.5), x[:, None], np.zeros(1, int), "binomial")
    assert np.abs(fit.predictor).max() < 30
    assert expit(fit.predictor).sum() == pytest.approx((x > 1.5).sum())
