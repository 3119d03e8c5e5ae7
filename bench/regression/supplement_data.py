"""Simulated data for the experiments of the TCA paper's supplement."""

import numpy as np
import pandas as pd

import jaxtca

SCENARIOS = {"I": "different effects", "II": "one shared effect", "III": "one cell type"}
COVARIATES = {"cell_covariates": "age", "global_covariates": "sex + plate + smoking"}


def simulate_noisy_fractions(
    fractions: pd.DataFrame, correlation: float, seed: int
) -> pd.DataFrame:
    """Draw Dirichlet fractions that have about this `correlation` with the true ones."""
    rng, w = np.random.default_rng([seed, 2]), fractions.to_numpy()
    noise_variance = w.var(0) * (1 / correlation**2 - 1)
    concentration = np.median((w * (1 - w)).mean(0) / noise_variance) - 1
    draws = rng.gamma(concentration * w) + 1e-12
    return pd.DataFrame(draws / draws.sum(1, keepdims=True), fractions.index, fractions.columns)


def simulate_mixed_cohort(k: int, mixing_proportion: float, seed: int, m: int = 300, n: int = 100):
    """Return betas with uniform means, fractions mixed with another draw, and the true ones."""
    rng = np.random.default_rng([seed, 5])
    means = {3: [0.6, 0.25, 0.15], 6: [0.55, 0.15, 0.1, 0.08, 0.07, 0.05]}[k]
    w, other_draw = rng.dirichlet(25 * np.array(means), (2, n))
    z = rng.normal(rng.uniform(0.1, 0.9, (m, 1, k)), rng.uniform(0.01, 0.08, (m, 1, k)), (m, n, k))
    x = ((z * w).sum(2) + rng.normal(0, 0.01, (m, n))).clip(0, 1)
    truth = pd.DataFrame(w).add_prefix("s", axis=0).add_prefix("type")
    betas = pd.DataFrame(x, columns=truth.index).add_prefix("cg", axis=0)
    return betas, (1 - mixing_proportion) * truth + mixing_proportion * other_draw, truth


def compute_fraction_errors(estimate: pd.DataFrame, truth: pd.DataFrame) -> tuple[float, float]:
    """Return the correlation and the absolute error, each averaged over cell types."""
    estimate = estimate.loc[truth.index, truth.columns]
    return estimate.corrwith(truth).mean(), (estimate - truth).abs().to_numpy().mean()


def simulate_phenotype_cohort(
    n_cell_types: int, scenario: str, strengths: np.ndarray, seed: int, n_samples: int = 500
):
    """Return a cohort, betas, one phenotype, and each site's effects β (equation 28).

    A site's strength is the proportion of the phenotype's standard deviation that its cell types
    explain. Their values are drawn given the phenotype, so that one phenotype serves all sites.
    """
    cohort = jaxtca.simulate(len(strengths), n_samples, n_cell_types, affected=0, seed=seed)
    rng, sigma = np.random.default_rng([seed, 3]), cohort.sigma.to_numpy()
    w, y = cohort.fractions.to_numpy(), rng.normal(size=n_samples)
    beta = {
        "I": rng.normal(size=sigma.shape),
        "II": np.ones(sigma.shape),
        "III": np.eye(n_cell_types)[np.arange(len(sigma)) % n_cell_types],
    }[scenario]
    direction = beta * sigma / np.linalg.norm(beta * sigma, axis=1, keepdims=True)
    ages = cohort.age_effects.to_numpy()[:, None] * cohort.samples[["age"]].to_numpy()
    deviations = (cohort.tensor.to_numpy() - cohort.mu.to_numpy()[:, None] - ages) / sigma[:, None]
    projection, strengths = np.einsum("snk,sk->sn", deviations, direction), strengths[:, None]
    change = strengths * y + (np.sqrt(1 - strengths**2) - 1) * projection
    betas = cohort.betas + change * ((direction * sigma) @ w.T)
    effects = pd.DataFrame(strengths * direction / sigma, betas.index, cohort.fractions.columns)
    return cohort, betas, pd.Series(y, betas.columns, name="y"), effects
