"""Permutations that are restricted by sample clusters."""

import numpy as np
import pandas as pd
import pytest

from bench.confounders.studies import CLUSTERED_PHENOTYPES, draw_clustered_phenotype
from jaxtca.confounders.groupings import SampleClusters, SampleGrouping
from jaxtca.confounders.permutations import generate_permutations

FAMILIES = np.repeat(np.arange(60), 1 + np.arange(60) % 5)
SAMPLE_IDS = pd.Index([f"s{index}" for index in range(len(FAMILIES))])
CHIPS = np.random.default_rng(0).permutation(len(FAMILIES)) // 12
CLUSTERS = SampleClusters(
    (SampleGrouping("family", FAMILIES, "given", 0.5), SampleGrouping("chip", CHIPS, "given", 0.05))
)


@pytest.mark.parametrize("kind", CLUSTERED_PHENOTYPES)
def test_only_restricted_permutations_are_calibrated(kind):
    rng = np.random.default_rng(1)
    y = draw_clustered_phenotype(kind, pd.Series(FAMILIES), rng).to_numpy()
    values = rng.normal(size=(4000, len(y))) + 2 * rng.normal(size=(4000, 60))[:, FAMILIES]
    values -= values.mean(axis=1, keepdims=True)

    def compute_rate_ratio(clusters):
        permuted = np.column_stack(list(generate_permutations(y, clusters, SAMPLE_IDS, 199, 0)))
        exceedance_counts = (np.abs(values @ permuted) >= np.abs(values @ y)[:, None]).sum(axis=1)
        return np.mean((1 + exceedance_counts) / 200 <= 0.05) / 0.05

    assert 0.7 < compute_rate_ratio(CLUSTERS) < 1.3
    assert not 0.5 < compute_rate_ratio(SampleClusters()) < 2


def test_labels_constant_within_chips_remain_so():
    labels = np.array(["case", "control"])[CHIPS % 2]
    for permuted in generate_permutations(labels, CLUSTERS, SAMPLE_IDS, 5, 0):
        assert (pd.Series(permuted).groupby(CHIPS).nunique() == 1).all()
        assert (permuted != labels).any()


def test_permutations_do_not_depend_on_sample_order():
    rng = np.random.default_rng(2)
    values = rng.normal(size=(len(SAMPLE_IDS), 2))
    order = rng.permutation(len(SAMPLE_IDS))
    clusters = SampleClusters(CLUSTERS.groupings[:1])
    reordered = SampleClusters((SampleGrouping("family", FAMILIES[order], "given", 0.5),))
    (expected,) = generate_permutations(values, clusters, SAMPLE_IDS, 1, 3)
    (actual,) = generate_permutations(values[order], reordered, SAMPLE_IDS[order], 1, 3)
    np.testing.assert_array_equal(actual, expected[order])
    np.testing.assert_array_equal(np.sort(expected, axis=0), np.sort(values, axis=0))
