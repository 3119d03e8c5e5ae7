"""Bulk samples whose true tensor is known."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

import jaxtca
from bench import data

# The standard deviation of the measurement noise in the sorted-blood mixtures.
NOISE_STD = 0.005


class BulkMixtures(NamedTuple):
    """The inputs of `jaxtca.fit`, and the `true_tensor` as sites × samples × cell types."""

    betas: pd.DataFrame
    fractions: pd.DataFrame
    true_tensor: np.ndarray
    cell_covariates: pd.DataFrame | None = None


def mix_tensor(tensor, fractions, rng) -> BulkMixtures:
    """Average `tensor` over cell types with the weights `fractions`, and add noise."""
    bulk = (tensor * fractions).sum(2) + rng.normal(0, NOISE_STD, tensor.shape[:2])
    samples = [f"s{i}" for i in range(len(fractions))]
    betas = pd.DataFrame(bulk, [f"cg{j}" for j in range(len(bulk))], samples)
    return BulkMixtures(betas, pd.DataFrame(fractions, samples).add_prefix("type"), tensor)


@cache
def read_blood_mixtures(name) -> BulkMixtures:
    return BulkMixtures(*data.read_sorted_blood(name))


def mix_two_sorted_types(seed) -> BulkMixtures:
    """Create 30 mixtures of two types of sorted blood cells, from unrelated donors."""
    rng = np.random.default_rng(seed)
    tensor = read_blood_mixtures("mix-100").true_tensor
    return mix_tensor(tensor[:, rng.permutation(100)[:30], :2], rng.dirichlet([7, 3], 30), rng)


def add_null_covariates(seed) -> BulkMixtures:
    """Return `mix-100` with two cell covariates that have no effect."""
    rng = np.random.default_rng(seed)
    mixtures = read_blood_mixtures("mix-100")
    columns = {"a": rng.normal(size=100), "b": rng.permutation(100) % 2}
    return mixtures._replace(cell_covariates=pd.DataFrame(columns, mixtures.fractions.index))


@cache
def _read_colon_cohort():
    betas, _, sheet = data.read_cohort("colon-tumours")
    return betas.dropna(), sheet


def mix_colon_tissues(sample_count, seed=0) -> BulkMixtures:
    """Mix real tumours, permuted at each site, with other patients' normal tissue."""
    rng = np.random.default_rng(seed)
    betas, sheet = _read_colon_cohort()
    tumors, normals = (betas.loc[:, sheet["group"] == group].to_numpy() for group in (1, 0))
    tumors = rng.permutation(tumors, axis=1)[:, :sample_count]
    tensor = np.stack([tumors, rng.choice(normals, sample_count, axis=1)], axis=2)
    return mix_tensor(tensor, rng.dirichlet([4, 3], sample_count), rng)


def mix_colon_pairs(seed) -> BulkMixtures:
    """Mix the tumour of each of 38 patients with the same patient's normal tissue."""
    rng = np.random.default_rng(seed)
    betas, sheet = _read_colon_cohort()
    normals = sheet[sheet["group"] == 0]
    tumors = sheet[sheet["group"] == 1].drop_duplicates("patient").reset_index(names="id")
    paired_tumor_ids = tumors.set_index("patient").loc[normals["patient"], "id"]
    tensor = np.stack([betas[paired_tumor_ids], betas[normals.index]], axis=2)
    return mix_tensor(tensor, rng.dirichlet([4, 3], len(normals)), rng)


def simulate_independent_types(seed) -> BulkMixtures:
    """Draw from the paper's model, with independent cell types and two cell covariates."""
    cohort = jaxtca.simulate(1000, 100, seed=seed)
    covariates = cohort.samples[["disease", "age"]]
    return BulkMixtures(cohort.betas, cohort.fractions, cohort.tensor.to_numpy(), covariates)


def simulate_correlated_types(
    seed,
    cell_type_count=2,
    sample_count=30,
    correlation=0.4,
    factor_proportion=0.3,
    type_specific_loadings=False,
    site_count=2000,
) -> BulkMixtures:
    """Draw cell types that correlate within a person, at sites that share a latent factor.

    On average the factor explains `factor_proportion` of each cell type's variance. Its loading is
    the same in all cell types or, with `type_specific_loadings`, has the given `correlation`
    between them. The means and variances are those of `jaxtca.simulate`.
    """
    rng = np.random.default_rng([seed, 1])
    cohort = jaxtca.simulate(site_count, sample_count, cell_type_count, seed=seed)
    mu = (cohort.mu + 50 * cohort.age_effects).to_numpy()[:, None]
    cholesky = np.linalg.cholesky((1 - correlation) * np.eye(cell_type_count) + correlation)
    loadings = rng.normal(size=(site_count, 1, cell_type_count)) @ cholesky.T
    if not type_specific_loadings:
        loadings = loadings[:, :, :1]
    site_specific = rng.normal(size=(site_count, sample_count, cell_type_count)) @ cholesky.T
    factor = rng.normal(size=(sample_count, 1))
    deviations = np.sqrt(factor_proportion) * loadings * factor
    deviations = deviations + np.sqrt(1 - factor_proportion) * site_specific
    tensor = mu + cohort.sigma.to_numpy()[:, None] * deviations
    return mix_tensor(tensor, cohort.fractions.to_numpy(), rng)
