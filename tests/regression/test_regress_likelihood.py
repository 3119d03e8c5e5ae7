"""`regress` against dense float64 formulas, and against R."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats

import jaxtca

SITES = [0, 1, 2, 200, 225, 255]
IDENTITY = np.eye(3)


class DenseLikelihood:
    """Equations 34–37 for one site, as printed, on its observed samples."""

    def __init__(self, model, betas, y, site):
        observed = betas.iloc[site].notna().to_numpy()
        design = model.design
        w, c1, c2 = (
            table.to_numpy()[observed] for table in (design.fractions, design.cell, design.global_)
        )
        means = model.mu.to_numpy()[site] + c1 @ model.gamma.to_numpy()[site].reshape(-1, 3)
        x = (
            betas.to_numpy()[site, observed]
            - c2 @ model.delta.to_numpy()[site]
            - (w * means).sum(1)
        )
        self.sigma, self.w, self.y = model.sigma.to_numpy()[site], w, y.to_numpy()[observed]
        common = model.common_sigma.iloc[site].to_numpy()
        self.covariance = np.where(IDENTITY, np.diag(self.sigma**2), np.outer(common, common))
        self.v = model.tau**2 + (w @ self.covariance * w).sum(1)
        self.z = means + w @ self.covariance * (x / self.v)[:, None]
        self.c3 = np.hstack([w, c1, c2])

    def compute_profile(self, beta, phi):
        """Return the log-likelihood at the best α, which a weighted regression gives."""
        total_variance = phi**2 + beta @ self.covariance @ beta
        sd = np.sqrt(total_variance - (self.w @ self.covariance @ beta) ** 2 / self.v)
        residuals = self.y - self.z @ beta
        alpha = np.linalg.lstsq(self.c3 / sd[:, None], residuals / sd)[0]
        return scipy.stats.norm.logpdf(residuals, self.c3 @ alpha, sd).sum()

    def maximize_likelihood(self, columns):
        """Return the log-likelihood and the effects, where β = columns @ effects."""
        unit = np.sqrt(self.sigma**2 @ columns)
        initial = np.r_[np.zeros(len(unit)), 1]
        optimum = scipy.optimize.minimize(
            lambda parameters: (
                -self.compute_profile(columns @ (parameters[:-1] / unit), parameters[-1])
            ),
            initial,
        )
        return -optimum.fun, optimum.x[:-1] / unit

    def fit_least_squares(self, columns):
        design = np.hstack([self.z @ columns, self.c3])
        effects, (sum_squares,), *_ = np.linalg.lstsq(design, self.y)
        df = len(design) - design.shape[1]
        se = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * sum_squares / df)
        return effects[: columns.shape[1]], se[: columns.shape[1]], sum_squares, df


@pytest.fixture(scope="module")
def betas_with_missing(study):
    """Return betas with some missing values, and one site at which a whole plate is missing."""
    betas = study.betas.copy()
    betas.iloc[[1, 225], ::7] = np.nan
    betas.loc[betas.index[2], study.cohort.samples.plate == "P2"] = np.nan
    return betas


@pytest.fixture(scope="module")
def model(study):
    """Return a model whose cell types are independent at even sites and correlated at odd ones."""
    sigma = study.model.sigma
    return replace(study.model, common_sigma=sigma.mul(0.8 * (np.arange(len(sigma)) % 2), axis=0))


# Each comparison is a column's suffix, the alternative's columns and the null's.
CASES = [
    ({"test": "joint"}, [("joint", IDENTITY, IDENTITY[:, :0])]),
    ({"test": "single_effect"}, [("joint", np.ones((3, 1)), IDENTITY[:, :0])]),
    (
        {"test": "marginal"},
        [("Neu", IDENTITY[:, :1], IDENTITY[:, :0]), ("CD8T", IDENTITY[:, 2:], IDENTITY[:, :0])],
    ),
    (
        {"test": "marginal_conditional"},
        [("Neu", IDENTITY, IDENTITY[:, 1:]), ("CD8T", IDENTITY, IDENTITY[:, :2])],
    ),
    (
        {"test": "custom", "null": "CD4T", "alternative": ["CD4T", "Neu"]},
        [("joint", IDENTITY[:, :2], IDENTITY[:, 1:2])],
    ),
]


@pytest.mark.parametrize(("options", "comparisons"), CASES, ids=[c[0]["test"] for c in CASES])
def test_likelihoods_match_scipy(study, model, betas_with_missing, options, comparisons):
    table = jaxtca.regress(model, betas_with_missing, study.y, **options)
    assert (table.status == "ok").all()
    assert (table.n == betas_with_missing.notna().sum(axis=1)).all()
    for site in SITES:
        dense, row = DenseLikelihood(model, betas_with_missing, study.y, site), table.iloc[site]
        assert not row.two_step
        assert row.null_log_likelihood == pytest.approx(
            dense.maximize_likelihood(IDENTITY[:, :0])[0], abs=1e-3
        )
        for suffix, alternative, null in comparisons:
            optimum, effects = dense.maximize_likelihood(alternative)
            ratio = 2 * (optimum - dense.maximize_likelihood(null)[0])
            assert row[f"statistic_{suffix}"] == pytest.approx(ratio, abs=2e-3)
        if options["test"] != "marginal":
            assert row.log_likelihood == pytest.approx(optimum, abs=1e-3)
        actual, se = (row.filter(regex=f"^{x}(_|$)")[-len(effects) :] for x in ("effect", "se"))
        assert np.abs((actual.to_numpy(float) - effects) / se.to_numpy(float)).max() < 0.02


def test_two_step_is_least_squares_on_the_tensor(study, model, betas_with_missing):
    table = jaxtca.regress(
        model, betas_with_missing, study.y, test="marginal_conditional", two_step=True
    )
    assert table.two_step.all()
    for site in (0, 1, 200, 225, 255):
        effects, se, _, df = DenseLikelihood(
            model, betas_with_missing, study.y, site
        ).fit_least_squares(IDENTITY)
        expected = {
            "effect": effects,
            "se": se,
            "p": 2 * scipy.stats.t.sf(np.abs(effects / se), df),
        }
        for name, values in expected.items():
            np.testing.assert_allclose(
                table.filter(regex=f"^{name}_").iloc[site], values, rtol=5e-3
            )


def test_clusters_give_the_dense_sandwich(study, model, betas_with_missing):
    """A phenotype that is constant within people, one of whom has only one sample at site 1."""
    person = pd.Series(np.arange(200) // 2, study.y.index, name="person")
    y = study.y.groupby(person).transform("first")
    options = {"test": "marginal_conditional", "two_step": True, "samples": person.to_frame()}
    table = jaxtca.regress(
        model, betas_with_missing, y, clusters="person", hidden_factors=0, **options
    )
    covariates = DenseLikelihood(model, betas_with_missing, y, 0).c3
    residuals = y.to_numpy() - covariates @ np.linalg.lstsq(covariates, y)[0]
    rho = (residuals[::2] * residuals[1::2]).mean() / residuals.var()
    for site in (0, 1, 225):
        dense = DenseLikelihood(model, betas_with_missing, y, site)
        codes = person[betas_with_missing.iloc[site].notna()].to_numpy()
        omega = np.where(np.eye(len(codes)), 1, rho * (codes[:, None] == codes))
        contrasts = np.linalg.pinv(np.hstack([dense.z, dense.c3]))[:3]
        _, _, sum_squares, df = dense.fit_least_squares(IDENTITY)
        se = np.sqrt(np.diag(contrasts @ omega @ contrasts.T) * sum_squares / df)
        np.testing.assert_allclose(table.filter(regex="^se_").iloc[site], se, rtol=5e-3)


def test_results_match_r_given_its_parameters(r):
    model = jaxtca.fit(r.X, r.W)
    mu, sigma = (r.r_model.iloc[:, i : i + 3].set_axis(r.W.columns, axis=1) for i in (0, 3))
    model = replace(
        model, mu=mu, sigma=sigma, common_sigma=0 * model.common_sigma, tau=r.r_model.iloc[0, 6]
    )
    two_step = jaxtca.regress(model, r.X, r.y, two_step=True, hidden_factors=0)
    np.testing.assert_allclose(two_step.p_joint, r.r_tests.two_step, rtol=2e-3)
    # R penalises β, so its ratio is a little lower.
    table = jaxtca.regress(model, r.X, r.y, hidden_factors=0)
    difference = (table.statistic_joint - r.r_tests.ratio)[~table.two_step]
    assert difference.min() > -0.05
    assert table.statistic_joint.corr(r.r_tests.ratio) > 0.95


@pytest.mark.parametrize("unit", [1e-9, -3.0, 1e12])
def test_results_are_invariant_to_the_phenotype_unit(study, unit):
    reference = jaxtca.regress(study.model, study.betas, study.y)
    scaled = jaxtca.regress(study.model, study.betas, unit * (study.y + 100))
    np.testing.assert_allclose(scaled.p_joint, reference.p_joint, rtol=1e-3)
    np.testing.assert_allclose(scaled.se_Neu, abs(unit) * reference.se_Neu, rtol=1e-3)
    assert ((scaled.effect_Neu / unit - reference.effect_Neu).abs() < 1e-3 * reference.se_Neu).all()


def test_results_are_invariant_to_block_and_order(study):
    full_table = jaxtca.regress(study.model, study.betas, study.y)
    sites = study.betas.index[[255, 3, 100]]
    subset_table = jaxtca.regress(
        study.model, study.betas.iloc[::-1, ::-1], study.y[::-1], sites=sites
    )
    pd.testing.assert_series_equal(
        subset_table.p_joint, full_table.p_joint[sites], rtol=1e-3, atol=0
    )


def test_standard_errors_cover_the_truth(study):
    model = replace(study.model, sigma=study.cohort.sigma, tau=study.cohort.tau)
    model = replace(model, common_sigma=0 * model.common_sigma)
    table = jaxtca.regress(model, study.betas, study.y)
    errors = (table.effect_Neu - study.effects.Neu) / table.se_Neu
    assert 0.8 < errors[:200].std() < 1.15
    assert 0.6 < np.sqrt((errors[200:] ** 2).mean()) < 1.3
