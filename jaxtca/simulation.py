"""Simulate cohorts from the TCA model, with their true parameters."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxtca.errors import InputError
from jaxtca.messages import Parameter
from jaxtca.resources import get_free_memory_bytes

if TYPE_CHECKING:
    import xarray as xr

# Typical mean fractions in adult blood, and the Dirichlet concentration around them.
_BLOOD = {"Neu": 0.65, "CD4T": 0.13, "CD8T": 0.07, "Mono": 0.06, "NK": 0.05, "Bcell": 0.04}
_CONCENTRATION = 30
_CHUNK_SITE_COUNT = 4096


@dataclass(frozen=True, repr=False, eq=False)
class SimulatedCohort:
    """A simulated cohort and the parameters that generated it.

    Attributes:
        betas: Sites × samples.
        fractions: Samples × cell types.
        samples: The sample sheet.
        mu: Sites × cell types: the means, as in a `Model`.
        sigma: Sites × cell types: the standard deviations, as in a `Model`.
        tau: The standard deviation of the measurement noise.
        effects: Sites × cell types: the effect of `disease`.
        age_effects: Sites × cell types: the effect of one year of `age`.
        delta: Sites × global covariates: their effects on the bulk value.
        seed: The seed that generated the cohort.

    Example:
        >>> cohort.betas.shape, cohort.tensor.shape
        ((200, 120), (200, 120, 3))
    """

    betas: pd.DataFrame
    fractions: pd.DataFrame
    samples: pd.DataFrame
    mu: pd.DataFrame
    sigma: pd.DataFrame
    tau: float
    effects: pd.DataFrame
    age_effects: pd.DataFrame
    delta: pd.DataFrame
    seed: int

    @cached_property
    def tensor(self) -> "xr.DataArray":
        """The true methylation by site, sample and cell type.

        It is drawn given the betas (Matheron's rule), so that a large cohort need not hold it.
        """
        import xarray as xr

        rng = np.random.default_rng([self.seed, 1])
        fraction_values = self.fractions.to_numpy()
        sigma = self.sigma.to_numpy()[:, None]
        z = self.mu.to_numpy()[:, None] + sigma * rng.normal(
            size=(*self.betas.shape, fraction_values.shape[1])
        )
        for name, effects in (("disease", self.effects), ("age", self.age_effects)):
            z += effects.to_numpy()[:, None] * self.samples[name].to_numpy()[:, None]
        bulk = (z * fraction_values).sum(2) + self.delta.to_numpy() @ _encode_global_covariates(
            self.samples
        ).to_numpy().T
        bulk += self.tau * rng.normal(size=bulk.shape)
        kalman_gain = (
            fraction_values
            * sigma**2
            / ((fraction_values**2 * sigma**2).sum(2, keepdims=True) + self.tau**2)
        )
        z += kalman_gain * np.nan_to_num(self.betas.to_numpy() - bulk)[:, :, None]
        return xr.DataArray(z, [self.betas.index, self.betas.columns, self.fractions.columns])

    def __repr__(self) -> str:
        site_count, sample_count = self.betas.shape
        affected_sites = self.effects.any(axis=1).sum()
        return (
            f"<Simulated cohort: {site_count:,} sites × {sample_count:,} samples, "
            f"{self.fractions.shape[1]} cell types; disease changes {affected_sites:,} sites>"
        )


def simulate(
    n_sites: int = 2000,
    n_samples: int = 500,
    n_cell_types: int = 6,
    *,
    affected: float = 0.05,
    effect_size: float = 0.15,
    tau: float = 0.01,
    missing: float = 0.0,
    seed: int = 0,
) -> SimulatedCohort:
    """Simulate a blood-like cohort from equations 1–4 of Rahmani et al. (2019).

    The sheet has `disease` and `age`, which act in cell types, and `sex`, `plate` and `smoking`,
    which act on the bulk. Betas are clipped to [0, 1], which they seldom leave.

    Args:
        n_sites: Rows of the betas.
        n_samples: Columns of the betas.
        n_cell_types: Beyond the six of blood, further rare types are added.
        affected: The proportion of sites where disease changes one cell type.
        effect_size: That change, towards 0.5.
        tau: The standard deviation of the measurement noise.
        missing: The proportion of betas that are missing.
        seed: The same seed gives the same cohort.

    Returns:
        The betas, fractions and sample sheet, with the true parameters.

    Raises:
        InputError: If an argument is out of range, or the cohort would exceed the free memory.

    Example:
        >>> cohort = jaxtca.simulate(n_sites=100, n_samples=50)
        >>> cohort.betas.shape, cohort.fractions.shape
        ((100, 50), (50, 6))
    """
    counts = {"n_sites": (n_sites, 1), "n_samples": (n_samples, 2), "seed": (seed, 0)}
    for name, (count, minimum) in (counts | {"n_cell_types": (n_cell_types, 2)}).items():
        if not isinstance(count, Integral) or count < minimum:
            raise InputError(
                Parameter(name), f" must be an integer of at least {minimum}, not {count!r}."
            )
    proportions = {"affected": affected, "effect_size": effect_size, "tau": tau, "missing": missing}
    for name, proportion in proportions.items():
        if not 0 <= proportion <= 1:
            raise InputError(Parameter(name), f" must be between 0 and 1, not {proportion!r}.")
    if (byte_count := 4 * n_sites * (n_samples + 20 * n_cell_types)) > get_free_memory_bytes():
        raise InputError(
            f"This cohort takes {byte_count / 1e9:,.0f} GB, more than the free memory."
        )

    rng = np.random.default_rng(seed)
    fractions, samples = _draw_samples(rng, n_samples, n_cell_types)
    sites = pd.Index([f"cg{j:08d}" for j in range(n_sites)], name="site")
    shape = n_sites, n_cell_types
    # On the logit scale: at half of the sites the types hardly differ, and at a fifth by much.
    type_std = rng.choice([0.1, 0.4, 1.5], (n_sites, 1), p=[0.5, 0.3, 0.2])
    logit_means = rng.normal(0, 2, (n_sites, 1)) + type_std * rng.normal(size=shape)
    type_means = 0.07 + 0.86 / (1 + np.exp(-logit_means))
    sigma = 0.07 * np.sqrt(type_means * (1 - type_means)) * rng.lognormal(0, 0.25, shape)
    sigma *= rng.lognormal(0, 0.25, (n_sites, 1))
    effects = np.zeros(shape)
    affected_sites = rng.permutation(n_sites)[: round(affected * n_sites)]
    effects[affected_sites, rng.integers(n_cell_types, size=len(affected_sites))] = effect_size
    effects = np.where(type_means > 0.5, 0 - effects, effects)
    age_effects = rng.normal(0, 8e-4, shape) * (rng.random((n_sites, 1)) < 0.2)
    mu = type_means - 50 * age_effects
    global_ = _encode_global_covariates(samples)
    delta = rng.normal(0, 0.005, (n_sites, global_.shape[1]))

    fraction_values = fractions.to_numpy()
    interactions = (fraction_values * samples[[name]].to_numpy() for name in ("disease", "age"))
    design = np.hstack([fraction_values, *interactions, global_.to_numpy()])
    betas = np.empty((n_sites, n_samples), np.float32)
    for rows in (slice(i, i + _CHUNK_SITE_COUNT) for i in range(0, n_sites, _CHUNK_SITE_COUNT)):
        x = np.hstack([mu[rows], effects[rows], age_effects[rows], delta[rows]]) @ design.T
        x += np.sqrt(sigma[rows] ** 2 @ (fraction_values**2).T + tau**2) * rng.standard_normal(
            x.shape
        )
        betas[rows] = np.clip(x, 0, 1)
    if missing:
        for row in betas:
            row[rng.random(n_samples) < missing] = np.nan

    def label_by_type(values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, sites, fractions.columns)

    return SimulatedCohort(
        betas=pd.DataFrame(betas, sites, samples.index, copy=False),
        fractions=fractions,
        samples=samples,
        mu=label_by_type(mu),
        sigma=label_by_type(sigma),
        tau=tau,
        effects=label_by_type(effects),
        age_effects=label_by_type(age_effects),
        delta=pd.DataFrame(delta, sites, global_.columns),
        seed=seed,
    )


def _draw_samples(
    rng: np.random.Generator, sample_count: int, type_count: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    ids = pd.Index([f"S{i:04d}" for i in range(sample_count)], name="sample")
    types = dict(list(_BLOOD.items())[:type_count]) | {
        f"Rare{h + 1}": 0.03 for h in range(type_count - len(_BLOOD))
    }
    means = np.array(list(types.values()))
    means[1:] *= (1 - means[0]) / means[1:].sum()
    columns = pd.Index(list(types), name="cell_type")
    samples = {
        "disease": rng.permutation(sample_count) % 2,
        "age": np.round(rng.uniform(20, 80, sample_count), 1),
        "sex": np.array(["F", "M"])[rng.permutation(sample_count) % 2],
        "plate": np.array(["P1", "P2", "P3"])[rng.permutation(sample_count) % 3],
        "smoking": np.array(["current", "former", "never"])[rng.permutation(sample_count) % 3],
    }
    fractions = pd.DataFrame(rng.dirichlet(_CONCENTRATION * means, sample_count), ids, columns)
    return fractions, pd.DataFrame(samples, ids)


def _encode_global_covariates(samples: pd.DataFrame) -> pd.DataFrame:
    """Return dummy columns, named as a formula names them: `sex[T.M]`."""
    factors = samples[["sex", "plate", "smoking"]]
    return pd.get_dummies(factors, prefix_sep="[T.", drop_first=True, dtype=float).add_suffix("]")
