"""The planted study: simulated effects at known sites, on the real residuals of `blood-658`."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from bench.data import read_cohort

PATTERNS = ("commonest type", "CD4", "all types", "lineage", "any one type", "any two types")
COVARIATES = ["age", "sexF"]
_MYELOID_TYPES = ("mono", "Nue")  # the cohort's spelling


class PlantedStudy(NamedTuple):
    """A simulated study and its true effects.

    Attributes:
        betas: Sites × samples.
        fractions: Samples × cell types.
        samples: The phenotype "y" and the `COVARIATES`.
        effects: Sites × cell types.
    """

    betas: pd.DataFrame
    fractions: pd.DataFrame
    samples: pd.DataFrame
    effects: pd.DataFrame


@cache
def read_blood_cohort() -> tuple[pd.DataFrame, ...]:
    """Read the betas, fractions without eosinophils, and covariates of `blood-658`."""
    betas, fractions, sheet = read_cohort("blood-658")
    fractions = fractions.drop(columns="Eos").clip(lower=0)
    return betas, fractions.div(fractions.sum(axis=1), axis=0), sheet[COVARIATES]


def simulate_planted_study(
    pattern: str,
    seed: int,
    *,
    samples: int = 200,
    copies: int = 40,
    planted: int = 200,
    continuous: bool = False,
) -> PlantedStudy:
    """Repeat the cohort's fitted values with permuted residuals, and add effects at some sites.

    An effect is 3 to 7 times the least-squares standard error that it has if its pattern is known.

    Args:
        pattern: One of `PATTERNS`, or "mixed" for a random one at each site.
        seed: For all random choices.
        samples: The number of samples.
        copies: The number of copies of the cohort's 500 sites.
        planted: The number of sites with an effect.
        continuous: Whether the phenotype is normal, instead of binary.
    """
    rng = np.random.default_rng(seed)
    betas, fractions, sheet = read_blood_cohort()
    sample_ids = betas.columns[np.sort(rng.permutation(betas.shape[1])[:samples])]
    fractions = fractions.loc[sample_ids]
    y = rng.normal(size=samples) if continuous else 1.0 * (rng.permutation(samples) < samples / 2)
    basis = np.linalg.qr(np.hstack([fractions, sheet.loc[sample_ids]])).Q
    fitted = betas[sample_ids].to_numpy() @ basis @ basis.T
    residuals = betas[sample_ids].to_numpy() - fitted
    values = np.vstack([fitted + residuals[:, rng.permutation(samples)] for _ in range(copies)])
    residual_std = np.tile(np.sqrt((residuals**2).sum(1) / (samples - basis.shape[1])), copies)

    tested_columns = fractions.to_numpy() * (y - y.mean())[:, None]
    residual_columns = tested_columns - basis @ (basis.T @ tested_columns)
    effects = np.zeros((len(values), fractions.shape[1]))
    for site in rng.permutation(len(values))[:planted]:
        site_pattern = rng.choice(PATTERNS) if pattern == "mixed" else pattern
        shape = draw_effect_shape(site_pattern, fractions, rng)
        se = residual_std[site] / np.linalg.norm(residual_columns @ shape)
        effects[site] = rng.choice([-1, 1]) * rng.uniform(3, 7) * se * shape
    site_ids = pd.Index([f"cg{index:08d}" for index in range(len(values))], name="site")
    return PlantedStudy(
        pd.DataFrame(values + effects @ tested_columns.T, site_ids, sample_ids),
        fractions,
        sheet.loc[sample_ids].assign(y=y),
        pd.DataFrame(effects, site_ids, fractions.columns),
    )


def draw_effect_shape(
    pattern: str, fractions: pd.DataFrame, rng: np.random.Generator
) -> np.ndarray:
    """Draw the relative effects in the cell types of `fractions`, for one of `PATTERNS`."""
    cell_types = fractions.columns
    singles = np.eye(len(cell_types))
    if pattern == "any two types":
        sizes = rng.uniform(0.5, 1, 2) * rng.choice([-1, 1], 2)
        return sizes @ singles[rng.permutation(len(cell_types))[:2]]
    shapes = {
        "commonest type": cell_types == fractions.mean().idxmax(),
        "CD4": cell_types.str.startswith("CD4"),
        "all types": np.ones(len(cell_types)),
        "lineage": cell_types.isin(_MYELOID_TYPES) == (rng.random() < 0.5),
        "any one type": singles[rng.integers(len(cell_types))],
    }
    return np.asarray(shapes[pattern], float)


def compute_bulk_p_values(study: PlantedStudy) -> np.ndarray:
    """Run a conventional EWAS: least squares on the phenotype, fractions and covariates."""
    design = np.hstack([study.fractions, study.samples[[*COVARIATES, "y"]]])
    basis = np.linalg.qr(design).Q
    values = study.betas.to_numpy()
    coordinates = values @ basis
    df = len(design) - design.shape[1]
    variances = ((values - coordinates @ basis.T) ** 2).sum(1) / df
    return stats.f.sf(coordinates[:, -1] ** 2 / variances, 1, df)
