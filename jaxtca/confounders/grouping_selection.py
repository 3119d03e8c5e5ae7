"""Forward selection of groupings: each candidate is tested given those already selected."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxtca.confounders.candidate_groupings import CandidateGrouping, has_many_groups
from jaxtca.confounders.groupings import SampleGrouping, count_shared_pairs, encode_groups
from jaxtca.confounders.mantel import NULL_MANTEL_RESULT, MantelTest, MantelTestResult
from jaxtca.confounders.residuals import StandardizedResiduals

# Less than 1, because a few of the pairs inferred from the residuals may be unrelated.
_MIN_MATCHING_PAIR_PROPORTION = 0.9


class _SelectedGrouping(NamedTuple):
    grouping: SampleGrouping
    excess_correlation: float


def select_groupings(
    residuals: StandardizedResiduals,
    candidates: Sequence[CandidateGrouping],
    relatives: SampleGrouping | None,
    alpha: float,
) -> list[SampleGrouping]:
    """Select groupings in descending order of significance, at the familywise level `alpha`.

    The tests are conditional, because otherwise anything that one person's samples have in common,
    such as the year of birth, would be selected as another grouping.

    Args:
        residuals: The residuals whose correlations are tested.
        candidates: The groupings that the sheet and the sample IDs record.
        relatives: The grouping inferred from the residuals, if any. It has already been tested, so
            it is always selected, under the name of a matching candidate if there is one.
        alpha: Divided equally among `candidates`.
    """
    if not candidates:
        return [relatives] if relatives else []
    profiles = residuals.compute_profiles()
    mantel = MantelTest.from_profiles(profiles)
    candidate_alpha = alpha / len(candidates)
    marginal = [mantel.test_grouping(candidate.grouping.codes) for candidate in candidates]
    order = sorted(range(len(candidates)), key=lambda index: -marginal[index].z_score)
    significant = [candidates[i] for i in order if marginal[i].p_value < candidate_alpha]

    selected: list[_SelectedGrouping] = []
    if relatives:
        matches = (grouping for grouping, _ in significant if _is_match(grouping, relatives))
        grouping = next(matches, relatives)
        result = mantel.test_grouping(grouping.codes)
        selected.append(_SelectedGrouping(grouping, result.excess_correlation))
    for grouping, trend_columns in significant:
        adjusted_profiles = profiles
        if trend_columns is not None:
            adjusted_profiles = residuals.adjust_for_columns(trend_columns).compute_profiles()
        result = _test_conditionally(adjusted_profiles, grouping, selected)
        if result.p_value < candidate_alpha:
            selected.append(_SelectedGrouping(grouping, result.excess_correlation))
    return [grouping for grouping, _ in selected]


def _test_conditionally(
    profiles: np.ndarray, grouping: SampleGrouping, selected: Sequence[_SelectedGrouping]
) -> MantelTestResult:
    """Test `grouping` given the `selected` ones.

    Each group of a finer grouping contributes one sample, which makes the samples independent.
    The excess correlation of a coarser grouping is subtracted from the pairs that both contain.
    """
    finer = [other for other in selected if other.grouping.pair_count <= grouping.pair_count]
    coarser = [other for other in selected if other.grouping.pair_count > grouping.pair_count]
    rows = np.arange(len(profiles))
    for other in finer:
        rows = rows[np.unique(other.grouping.codes[rows], return_index=True)[1]]
    codes = encode_groups(grouping.codes[rows])
    if not has_many_groups(SampleGrouping(grouping.name, codes, grouping.origin)):
        return NULL_MANTEL_RESULT
    explained_sum = sum(
        other.excess_correlation * count_shared_pairs(codes, other.grouping.codes[rows])
        for other in coarser
    )
    return MantelTest.from_profiles(profiles[rows]).test_grouping(codes, explained_sum)


def _is_match(grouping: SampleGrouping, relatives: SampleGrouping) -> bool:
    """Test whether `grouping` has nearly all pairs of `relatives`, in groups under twice as big."""
    shared_count = count_shared_pairs(grouping.codes, relatives.codes)
    has_pairs = shared_count >= _MIN_MATCHING_PAIR_PROPORTION * relatives.pair_count
    return has_pairs and _compute_mean_size(grouping) < 2 * _compute_mean_size(relatives)


def _compute_mean_size(grouping: SampleGrouping) -> float:
    """Compute the mean size of a sample's group, over the samples that are not singletons."""
    sizes = grouping.non_singleton_sizes
    return float(sizes @ sizes / sizes.sum())
