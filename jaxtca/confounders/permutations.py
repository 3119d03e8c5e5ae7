"""Restricted permutations of a phenotype, which preserve its relation to the sample clusters."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxtca.confounders.groupings import SampleClusters, SampleGrouping, encode_groups


def generate_permutations(
    values: np.ndarray,
    clusters: SampleClusters,
    sample_ids: pd.Index,
    permutation_count: int,
    seed: int,
) -> Iterator[np.ndarray]:
    """Generate permuted copies of `values`: a phenotype, its residuals or labels, samples first.

    If `values` are constant within groups, the groups' values are permuted. Otherwise groups of
    equal size are exchanged, and each is shuffled internally (Winkler et al. 2015), which preserves
    the variation between groups and within them. With several groupings, the one that most affects
    a test of `values` is used. The draws depend on `sample_ids`, but not on their order.
    """
    order = np.argsort(sample_ids.to_numpy(str))
    inverse_order = np.argsort(order)
    rng = np.random.default_rng(int(seed) % 2**64)
    values = np.asarray(values)
    sorted_values = values[order]
    draws = range(permutation_count)
    if not clusters:
        return (sorted_values[rng.permutation(len(order))][inverse_order] for _ in draws)
    grouping = max(clusters.groupings, key=lambda option: _compute_variance_change(values, option))
    codes = encode_groups(grouping.codes[order])
    group_values = sorted_values[np.unique(codes, return_index=True)[1]]
    if np.array_equal(group_values[codes], sorted_values):
        group_count = len(group_values)
        return (group_values[rng.permutation(group_count)][codes][inverse_order] for _ in draws)
    return (sorted_values[_draw_block_permutation(codes, rng)][inverse_order] for _ in draws)


def _draw_block_permutation(codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw the index of the sample whose value each sample receives."""
    sizes = np.bincount(codes)[codes]
    targets = np.lexsort((codes, sizes))
    within_keys = rng.permutation(len(codes))
    between_keys = rng.permutation(codes.max() + 1)[codes]
    sources = np.empty(len(codes), int)
    sources[targets] = np.lexsort((within_keys, between_keys, sizes))
    return sources


def _compute_variance_change(values: np.ndarray, grouping: SampleGrouping) -> float:
    """Compute |ρ Σ yᵢ yⱼ| over pairs within groups: the grouping's effect on Var Σ yᵢ xᵢ."""
    if values.dtype.kind not in "biuf":
        values = pd.get_dummies(values).to_numpy()
    centered = values.reshape(len(values), -1) - values.mean(axis=0)
    group_sums = np.zeros((len(grouping.sizes), centered.shape[1]))
    np.add.at(group_sums, grouping.codes, centered)
    return abs(grouping.correlation * (np.square(group_sums).sum() - np.square(centered).sum()))
