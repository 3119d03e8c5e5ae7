"""The experiments of the TCA paper's supplement, each on one simulated data set."""

import numpy as np
import pandas as pd
import scipy.stats

import jaxtca
from bench.regression.supplement_data import (
    COVARIATES,
    compute_fraction_errors,
    simulate_noisy_fractions,
    simulate_phenotype_cohort,
)
from jaxtca.engine import Engine
from jaxtca.tca.posterior import SampleDesignArrays, SiteParameters, compute_posteriors

TESTS = {"I": "joint", "II": "single_effect", "III": "marginal"}


def run_fraction_experiment(
    k: int, correlations, seed: int, site_count: int = 500, n: int = 250
) -> pd.DataFrame:
    """Refit noisy fractions (figure 2)."""
    cohort, rows = jaxtca.simulate(site_count, n, k, affected=0, seed=seed), []
    for correlation in correlations:
        noisy = simulate_noisy_fractions(cohort.fractions, correlation, seed)
        model = jaxtca.fit(cohort.betas, noisy, cohort.samples, refit_fractions=True, **COVARIATES)
        for method, w in (("Given", noisy), ("TCA", model.fractions)):
            rows.append((correlation, method, *compute_fraction_errors(w, cohort.fractions)))
    return pd.DataFrame(rows, columns=["level", "method", "correlation", "absolute error"])


def run_tensor_experiment(k: int, seed: int, site_count: int = 250, n: int = 250) -> pd.DataFrame:
    """Estimate the tensor of simulated methylation (figures 3 and 4)."""
    cohort = jaxtca.simulate(site_count, n, k, affected=0, seed=seed)

    def estimate_tensor(x: np.ndarray) -> np.ndarray:
        betas = pd.DataFrame(x, *cohort.betas.axes)
        model = jaxtca.fit(betas, cohort.fractions, cohort.samples, **COVARIATES)
        return jaxtca.tensor(model, betas).transpose("site", "sample", "cell_type").to_numpy()

    truth, cell_types = cohort.tensor.to_numpy(), cohort.fractions.columns
    return _compare_with_baselines(
        estimate_tensor, cohort.betas.to_numpy(), truth, cell_types, seed
    )


def run_general_experiment(
    seed: int, k: int = 3, tau: float = 0.01, psi: float = 0, size: int = 250
):
    """Estimate standard normal Z with known parameters and noise ψ on W (figures 15 and 16)."""
    rng = np.random.default_rng(seed)
    z, w = rng.normal(size=(size, size, k)), rng.normal(size=(size, k))
    x = (z * w).sum(2) + tau * rng.normal(size=(size, size))
    empty = np.zeros((size, 0))
    samples = SampleDesignArrays(w + psi * rng.normal(size=w.shape), empty, empty, np.asarray(tau))
    parameters = SiteParameters(
        np.zeros((size, k)), np.ones((size, k)), np.zeros((size, 0, k)), empty, np.zeros((size, k))
    )

    def estimate_tensor(x: np.ndarray) -> np.ndarray:
        return Engine().call(compute_posteriors, x, samples, parameters).mean.swapaxes(1, 2)

    return _compare_with_baselines(estimate_tensor, x, z, range(k), seed)


def _compare_with_baselines(estimate_tensor, x, truth, cell_types, seed: int) -> pd.DataFrame:
    permuted = np.random.default_rng(seed).permuted(x, axis=1)
    estimates = {
        "TCA": estimate_tensor(x),
        "Permutation": estimate_tensor(permuted),
        "Observed": x[:, :, None],
    }
    tables = []
    for method, z in estimates.items():
        centered_estimate, centered_truth = (
            array - array.mean(1, keepdims=True) for array in (z, truth)
        )
        norms = np.sqrt((centered_estimate**2).sum(1) * (centered_truth**2).sum(1))
        table = {
            "cell type": np.tile(cell_types, len(x)),
            "correlation": (
                (centered_estimate * centered_truth).sum(1) / np.maximum(norms, 1e-30)
            ).ravel(),
            "MSE": ((z - truth) ** 2).mean(1).ravel(),
        }
        tables.append(pd.DataFrame(table).assign(method=method))
    return pd.concat(tables)


def run_effect_experiment(k: int, n: int, seed: int, sites_per_setting: int = 64) -> pd.DataFrame:
    """Estimate a global effect, or one in a single cell type, at each site (figures 5 and 6)."""
    cohort = jaxtca.simulate(sites_per_setting * (k + 1), n, k, affected=0, seed=seed)
    rng, w = np.random.default_rng([seed, 4]), cohort.fractions
    sheet = cohort.samples.assign(c1=rng.normal(size=n), c2=rng.normal(size=n))
    columns = np.column_stack([sheet.c2, w.mul(sheet.c1, axis=0)])
    effect_index = np.arange(len(cohort.betas)) % (k + 1)
    true_effects = rng.uniform(-0.1, 0.1, len(effect_index))
    model = jaxtca.fit(
        cohort.betas + true_effects[:, None] * columns.T[effect_index],
        w,
        sheet,
        cell_covariates=[COVARIATES["cell_covariates"], "c1"],
        global_covariates=[COVARIATES["global_covariates"], "c2"],
        method="ml",
        tau=cohort.tau,
        scale="unbounded",
    )
    estimated = np.column_stack([model.delta["c2"], model.gamma["c1"]])[
        np.arange(len(effect_index)), effect_index
    ]
    names = np.array(["Global", *w.columns])
    return pd.DataFrame(
        {"effect": names[effect_index], "true": true_effects, "estimated": estimated}
    )


def run_power_experiment(
    k: int, scenario: str, strengths, seed: int, sites_per_setting: int = 60, n: int = 500
) -> pd.DataFrame:
    """Test each site with each method (figures 7–10). Strength 0 is the null.

    `significant` uses the Bonferroni threshold for 0.05, and `nominal` is p < 0.05.
    """
    strengths = np.repeat(strengths, sites_per_setting)
    cohort, betas, y, _ = simulate_phenotype_cohort(k, scenario, strengths, seed, n)
    w, sheet = cohort.fractions, cohort.samples
    model = jaxtca.fit(betas, w, sheet, **COVARIATES)
    covariates = np.hstack([w, w.mul(sheet.age, axis=0), model.design.global_])
    interactions = w.mul(y, axis=0).to_numpy()
    x, site, causal = betas.to_numpy(), np.arange(len(betas)), np.arange(len(betas)) % k
    p_values = {"Regression": _compute_f_test(x, covariates, y.to_numpy()[:, None])}
    if scenario == "III":
        null_designs = (np.hstack([covariates, np.delete(interactions, h, 1)]) for h in range(k))
        by_type = [
            _compute_f_test(x, null_design, interactions[:, [h]])
            for h, null_design in enumerate(null_designs)
        ]
        p_values["CellDMC"] = np.array(by_type)[causal, site]
    else:
        p_values["CellDMC"] = _compute_f_test(x, covariates, interactions)
    noisy = simulate_noisy_fractions(w, 0.7, seed)
    refitted = jaxtca.fit(betas, noisy, sheet, refit_fractions=True, **COVARIATES)
    p_values["TCA, one effect"] = jaxtca.regress(
        model, betas, y, test="single_effect", hidden_factors=0
    ).p_joint.values
    for method, fitted in (("TCA", model), ("TCA, refitted", refitted)):
        table = jaxtca.regress(fitted, betas, y, test=TESTS[scenario], hidden_factors=0)
        p = table.filter(regex="^p_").to_numpy()
        p_values[method] = p[site, causal if scenario == "III" else 0]
    tables = []
    for method, p in p_values.items():
        by_type = scenario == "III" and method not in ("Regression", "TCA, one effect")
        test_count = len(x) * (k if by_type else 1)
        table = {"strength": strengths, "significant": p < 0.05 / test_count, "nominal": p < 0.05}
        tables.append(pd.DataFrame(table | {"method": method, "cell type": w.columns[causal]}))
    return pd.concat(tables)


def _compute_f_test(x: np.ndarray, covariates: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """Return each site's least-squares p-value for the `tested` columns."""
    q = np.linalg.qr(np.hstack([covariates, tested]))[0]
    coordinates, d, df = x @ q, tested.shape[1], len(q) - q.shape[1]
    residual_variance = ((x - coordinates @ q.T) ** 2).sum(1) / df
    return scipy.stats.f.sf((coordinates[:, -d:] ** 2).mean(1) / residual_variance, d, df)
