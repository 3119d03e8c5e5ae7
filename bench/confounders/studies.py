"""Simulated studies with correlated samples, on the real residuals of `blood-658`."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from bench.association.planted import read_blood_cohort
from bench.data import read_cohort

CLUSTERED_PHENOTYPES = ("between", "within", "both")


class RelatedStudy(NamedTuple):
    """A study of groups of related samples, in which no phenotype has an effect.

    Attributes:
        betas: Sites × samples.
        fractions: Samples × cell types.
        samples: The columns "age", "sexF", "person", and each of `CLUSTERED_PHENOTYPES`.
        correlations: The intraclass correlation at each site.
    """

    betas: pd.DataFrame
    fractions: pd.DataFrame
    samples: pd.DataFrame
    correlations: np.ndarray


def simulate_related_study(
    group_sizes: np.ndarray,
    seed: int,
    *,
    copies: int = 40,
    max_correlation: float = 0.95,
    factors: bool = False,
) -> RelatedStudy:
    """Simulate groups whose noise is √r × a group term + √(1 − r) × a sample term.

    Both terms are the residuals of real samples, the donors.

    Args:
        group_sizes: They sum to at most 658.
        seed: For all random choices.
        copies: The number of copies of the cohort's 500 sites.
        max_correlation: Each site's r is uniform from 0 to this.
        factors: Use the same donors in all copies, so that the cohort's latent factors keep their
            full strength. By default each copy has new donors.
    """
    rng = np.random.default_rng(seed)
    betas, fractions, sheet = read_blood_cohort()
    basis = np.linalg.qr(np.hstack([fractions, sheet])).Q
    fitted = betas.to_numpy() @ basis @ basis.T
    residuals = betas.to_numpy() - fitted
    codes = rng.permutation(np.repeat(np.arange(len(group_sizes)), group_sizes))
    n = len(codes)
    selected = rng.permutation(betas.shape[1])[:n]
    correlations = rng.uniform(0, max_correlation, (copies, len(betas), 1))
    donors = rng.permutation(betas.shape[1])
    blocks = []
    for r in correlations:
        if not factors:
            donors = rng.permutation(donors)
        # Groups index the donors from the end, so none is used twice if there are enough.
        noise = np.sqrt(r) * residuals[:, donors[-1 - codes]]
        noise += np.sqrt(1 - r) * residuals[:, donors[:n]]
        blocks.append(fitted[:, selected] + noise)

    sample_ids = pd.Index([f"S{index:04d}" for index in range(n)], name="sample")
    site_ids = pd.Index([f"cg{index:08d}" for index in range(copies * len(betas))], name="site")
    samples = sheet.iloc[selected].set_axis(sample_ids)
    samples = samples.assign(person=[f"P{code:04d}" for code in codes])
    for kind in CLUSTERED_PHENOTYPES:
        samples[kind] = draw_clustered_phenotype(kind, samples["person"], rng)
    return RelatedStudy(
        pd.DataFrame(np.vstack(blocks), site_ids, sample_ids),
        fractions.iloc[selected].set_axis(sample_ids),
        samples,
        correlations.ravel(),
    )


def simulate_two_visits(seed: int, person_count: int = 150, **options) -> RelatedStudy:
    """Simulate two samples of each person."""
    return simulate_related_study(np.full(person_count, 2), seed, **options)


def simulate_sibships(seed: int, family_count: int = 100, **options) -> RelatedStudy:
    """Simulate equally many families of each size from 1 to 5."""
    return simulate_related_study(1 + np.arange(family_count) % 5, seed, **options)


def draw_clustered_phenotype(kind: str, groups: pd.Series, rng: np.random.Generator) -> pd.Series:
    """Draw a phenotype without effects, of one of the `CLUSTERED_PHENOTYPES`.

    "between" is 0 or 1 for a whole group, "within" alternates inside each group, and "both" is
    continuous, with half of its variance between the `groups`.
    """
    codes, levels = pd.factorize(groups)
    if kind == "between":
        values = (rng.permutation(len(levels)) % 2)[codes]
    elif kind == "within":
        ranks = pd.Series(rng.random(len(codes))).groupby(codes).rank().to_numpy()
        values = (ranks + rng.integers(2, size=len(levels))[codes]) % 2
    else:
        values = rng.normal(size=len(levels))[codes] + rng.normal(size=len(codes))
    return pd.Series(values, groups.index, float, name="y")


def read_blood_chips() -> pd.Series:
    """Read the chip of each sample of `blood-658`, as groups for `draw_clustered_phenotype`."""
    sample_ids = read_cohort("blood-658")[2].index
    return pd.Series(sample_ids.str.split("_").str[1], sample_ids, name="chip")
