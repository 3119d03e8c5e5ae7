"""Permutation p-values, from running the complete test on batches of permuted phenotypes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import numpy as np

from jaxtca.association.hypothesis import AssociationHypothesis
from jaxtca.confounders.groupings import SampleClusters
from jaxtca.confounders.permutations import generate_permutations
from jaxtca.engine import Engine

_CALIBRATION_ALPHAS = (0.05, 0.01, 0.001, 0.0001)
# A batch shares the null fit. A larger batch than this saves little more.
_MAX_BATCH_SIZE = 16
# The sites × permutations whose p-values are in memory at once: 160 MB with six cell types.
_MAX_TESTS_PER_BATCH = 1 << 21


class PermutationResult(NamedTuple):
    """The results of the permutations, by the name of the test.

    Attributes:
        p_values: Each site's permutation p-value.
        calibration: The false positive rate divided by α, for several significance levels α.
    """

    p_values: dict[str, np.ndarray]
    calibration: dict[str, dict[str, float]]


def generate_null_phenotypes(
    hypothesis: AssociationHypothesis, clusters: SampleClusters, permutation_count: int, seed: int
) -> Iterator[np.ndarray]:
    """Generate phenotypes that keep the observed one's relation to the covariates and `clusters`.

    Only the residuals given the fractions and covariates are permuted (the double semi-partialling
    of Dekker et al.).
    """
    y = hypothesis.phenotype.to_numpy()
    fitted = y - hypothesis.covariate_design.build_basis().compute_residuals(y)
    # If the phenotype is constant within groups, so must the permuted part be. It can then be
    # assigned to a group of any size.
    for grouping in clusters.groupings:
        first_members = np.unique(grouping.codes, return_index=True)[1]
        if np.array_equal(y[first_members][grouping.codes], y):
            group_sums = np.zeros((len(first_members), y.shape[1]))
            np.add.at(group_sums, grouping.codes, fitted)
            fitted = (group_sums / grouping.sizes[:, None])[grouping.codes]
    sample_ids = hypothesis.phenotype.index
    permutations = generate_permutations(y - fitted, clusters, sample_ids, permutation_count, seed)
    return (fitted + residuals for residuals in permutations)


def run_permutation_test(
    engine: Engine,
    test_batch: Callable[[Engine, tuple[np.ndarray, ...]], dict[str, np.ndarray]],
    phenotypes: Iterator[np.ndarray],
    permutation_count: int,
    observed_p_values: dict[str, np.ndarray],
) -> PermutationResult:
    """Compare the observed p-values with those of permuted phenotypes.

    Args:
        engine: Shows the progress, and is passed to `test_batch` without a progress bar.
        test_batch: Returns each test's p-values, sites × phenotypes, for a batch of phenotypes.
        phenotypes: The permuted phenotypes.
        permutation_count: The number of `phenotypes`.
        observed_p_values: By test, in the order that `test_batch` uses.
    """
    observed = np.array(list(observed_p_values.values()))
    exceedance_counts = np.zeros(observed.shape)
    rejection_counts = np.zeros((len(_CALIBRATION_ALPHAS), len(observed)))
    test_count = 0
    quiet_engine = replace(engine, progress=False)
    batch_size = _choose_batch_size(permutation_count, observed.shape[1])
    with engine.create_progress_bar("Permuting", permutation_count, "phenotypes") as progress_bar:
        for batch in batched(phenotypes, batch_size):
            # The last batch is padded, so that all batches use one compiled program.
            results = test_batch(quiet_engine, batch + batch[-1:] * (batch_size - len(batch)))
            permuted = np.array(list(results.values()))[:, :, : len(batch)]
            exceedance_counts += (~(permuted > observed[:, :, None])).sum(2)
            rejection_counts += [(permuted < alpha).sum((1, 2)) for alpha in _CALIBRATION_ALPHAS]
            test_count += int((~np.isnan(permuted[0])).sum())
            progress_bar.update(len(batch))
    ratios = rejection_counts.T / np.multiply(_CALIBRATION_ALPHAS, test_count or np.nan)
    calibration = {
        name: dict(zip(map(str, _CALIBRATION_ALPHAS), row, strict=True))
        for name, row in zip(observed_p_values, ratios.tolist(), strict=True)
    }
    p_values = (1 + exceedance_counts) / (1 + permutation_count)
    p_values[np.isnan(observed)] = np.nan
    return PermutationResult(dict(zip(observed_p_values, p_values, strict=True)), calibration)


def _choose_batch_size(permutation_count: int, site_count: int) -> int:
    """Choose the size that needs the fewest batches, and then the least padding."""
    max_size = np.clip(_MAX_TESTS_PER_BATCH // site_count, 1, _MAX_BATCH_SIZE)
    return math.ceil(permutation_count / math.ceil(permutation_count / max_size))
