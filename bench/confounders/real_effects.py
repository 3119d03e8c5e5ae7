"""Simulated studies whose batches or effects form a latent factor that follows the phenotype.

Each has the permuted residuals of `blood-658`, and effects in units of each site's residual sd.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from bench.association.planted import PlantedStudy, simulate_planted_study
from bench.data import read_cohort

CHIP_SIZE = 12
BATCH_RECORDS = ("chips", "none", "sheet", "unrecorded")
_FIRST_BARCODE = 200_000_000_000


class StudySize(NamedTuple):
    sample_count: int = 300
    site_count: int = 3000


DEFAULT_SIZE = StudySize()


def simulate_background(seed: int, size: StudySize) -> tuple[PlantedStudy, np.ndarray]:
    """Simulate a study without effects, and return it with each site's residual sd."""
    study = simulate_planted_study(
        "all types", seed, samples=size.sample_count, copies=size.site_count // 500, planted=0
    )
    values = study.betas.to_numpy()
    basis = np.linalg.qr(np.hstack([study.fractions, study.samples])).Q
    return study, (values - values @ basis @ basis.T).std(axis=1)


def draw_effects(
    std: np.ndarray, proportion: float, limits: tuple[float, float], rng: np.random.Generator
) -> np.ndarray:
    """Draw effects of random sign, between `limits` times `std`, at a `proportion` of the sites."""
    has_effect = rng.permutation(len(std)) < proportion * len(std)
    return has_effect * rng.choice([-1, 1], len(std)) * rng.uniform(*limits, len(std)) * std


def finish_study(
    study: PlantedStudy, shifts: np.ndarray, effects: np.ndarray, chip_order: np.ndarray | None
) -> PlantedStudy:
    """Add `shifts`, and name the samples after chips that are filled in `chip_order`, if given."""
    sample_ids = [f"S{index:05d}" for index in range(len(study.samples))]
    if chip_order is not None:
        slots = zip(*np.divmod(np.argsort(chip_order), CHIP_SIZE), strict=True)
        sample_ids = [
            f"{_FIRST_BARCODE + chip}_R{slot % 6 + 1:02d}C{slot // 6 + 1:02d}"
            for chip, slot in slots
        ]
    return PlantedStudy(
        (study.betas + shifts).clip(0, 1).set_axis(sample_ids, axis=1),
        study.fractions.set_axis(sample_ids),
        study.samples.set_axis(sample_ids),
        study.effects.add(effects, axis=0),
    )


def simulate_strong_batch(
    seed: int, correlation: float, record: str, size: StudySize = DEFAULT_SIZE, binary: bool = True
) -> PlantedStudy:
    """Simulate a batch that moves 30% of the sites by N(0, 1), and effects of 1 at 2% of them.

    Args:
        seed: For all random choices.
        correlation: The correlation of the batch with the phenotype.
        record: "chips" for chips that lie within batches, "none" for IDs without chips, "sheet" for
            random chips and a column that records the batch, or "unrecorded" for random chips.
        size: The number of samples and sites.
        binary: Whether the batch has two levels. Otherwise it is normal, as a storage time is.
    """
    study, std = simulate_background(seed, size)
    rng = np.random.default_rng([seed, 1])
    y = study.samples["y"].to_numpy()
    ranks = pd.Series(rng.random(len(y))).groupby(y).rank(pct=True).to_numpy()
    batch = np.where(ranks <= (1 - correlation) / 2, 1 - y, y)
    if not binary:
        batch = correlation * y + np.sqrt(1 - correlation**2) * stats.norm.ppf(ranks * 0.99) / 2
    loadings = (rng.random(len(std)) < 0.3) * rng.normal(size=len(std)) * std
    effects = draw_effects(std, 0.02, (1, 1), rng)
    chip_order = None if record == "none" else rng.permutation(len(y))
    if record == "chips":
        chip_order = chip_order[np.argsort(batch[chip_order], kind="stable")]
    if record == "sheet":
        study = study._replace(samples=study.samples.assign(prepared=batch))
    shifts = np.outer(loadings, batch - batch.mean()) + np.outer(effects, y - y.mean())
    return finish_study(study, shifts, effects, chip_order)


def simulate_variable_response(
    seed: int, proportion: float, misreported: bool, chips: bool, size: StudySize = DEFAULT_SIZE
) -> PlantedStudy:
    """Simulate effects of 0.5 to 1.5, times a dose by person, at a `proportion` of the sites.

    A case's dose is exponential with mean 1. If `misreported`, everyone's dose is instead the
    phenotype plus normal noise, so that they correlate 0.6.
    """
    study, std = simulate_background(seed, size)
    rng = np.random.default_rng([seed, 2])
    y = study.samples["y"].to_numpy()
    dose = y * rng.exponential(size=len(y))
    if misreported:
        dose = y + rng.normal(0, y.std() * np.sqrt(1 / 0.6**2 - 1), len(y))
    effects = draw_effects(std, proportion, (0.5, 1.5), rng)
    chip_order = rng.permutation(len(y)) if chips else None
    return finish_study(study, np.outer(effects, dose - dose.mean()), effects, chip_order)


def simulate_unequal_variances(
    seed: int, proportion: float = 1.0, case_proportion: float = 0.5, site_count: int = 3000
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Resample saliva betas at a depth of 30, or of 10 in random cases at a `proportion` of sites.

    The groups have equal means. Returns the betas and a sheet with the phenotype "y".
    """
    rng = np.random.default_rng([seed, 3])
    betas = read_cohort("saliva-chr22")[0].dropna()
    betas = betas.iloc[np.sort(rng.permutation(len(betas))[:site_count])]
    is_case = rng.permutation(betas.shape[1]) < case_proportion * betas.shape[1]
    depth = np.where(np.outer(rng.random(len(betas)) < proportion, is_case), 10, 30)
    resampled = pd.DataFrame(rng.binomial(depth, betas) / depth, betas.index, betas.columns)
    return resampled, pd.DataFrame({"y": 1.0 * is_case}, betas.columns)
