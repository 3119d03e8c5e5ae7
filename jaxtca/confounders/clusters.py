"""Detection of the groupings of samples whose residuals are correlated."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from jaxtca.confounders.candidate_groupings import (
    build_requested_groupings,
    find_candidate_groupings,
    has_many_groups,
)
from jaxtca.confounders.duplicates import find_near_identical_pairs
from jaxtca.confounders.grouping_selection import select_groupings
from jaxtca.confounders.groupings import SampleClusters, SampleGrouping
from jaxtca.confounders.relatedness import (
    SampleCorrelations,
    compute_sample_correlations,
    find_relatives,
)
from jaxtca.confounders.residuals import compute_standardized_residuals
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.messages import Parameter, SampleIds, format_name_list
from jaxtca.stats.status import MAX_MAGNITUDE

type ClusterSpec = Literal["auto"] | str | Sequence[str] | None

# With this many sites, the correlation of two samples has a standard error of 0.02.
SUBSAMPLE_SITE_COUNT = 2000
# The probability of a false grouping among independent samples. It applies once to the groupings
# that the sheet and the IDs record, and once to those inferred from the residuals.
_ALPHA = 1e-3
# With fewer sites or residual degrees of freedom, one pair's correlation is too far from normal.
# A recorded grouping is tested over all its pairs, and needs only one site.
_MIN_PAIRWISE_SITE_COUNT = 30
_MIN_RESIDUAL_DF = 5


def find_clusters(
    values: np.ndarray,
    basis: np.ndarray,
    sheet: pd.DataFrame,
    cluster_spec: ClusterSpec,
    diagnostics: Diagnostics,
    *,
    exclude: Collection[str] = (),
) -> SampleClusters:
    """Find the groupings of samples that an analysis must adjust for.

    Args:
        values: Random sites × samples, NaN where missing. Pass `SUBSAMPLE_SITE_COUNT` sites if
            there are that many.
        basis: Samples × the columns that the analysis adjusts for or tests, of any rank and scale.
        sheet: One row for each sample, in the order of `values`, indexed by ID. It may have no
            columns.
        cluster_spec: "auto" searches the sheet, the IDs and the residuals. Names of columns are
            used without a test. None treats the samples as independent.
        diagnostics: Receives a warning about near-identical samples.
        exclude: Columns that are not candidates, such as the phenotype.

    Raises:
        InputError: If `cluster_spec` has the wrong type, or names an unusable column.
    """
    column_names = _parse_cluster_spec(cluster_spec)
    if column_names == []:
        return SampleClusters()
    groupings = [] if column_names is None else build_requested_groupings(sheet, column_names)
    # Sort by ID, so that the result does not depend on the order of the samples.
    order = np.argsort(sheet.index.to_numpy(str))
    inverse_order = np.argsort(order)
    values = np.where(np.abs(values) < MAX_MAGNITUDE, values, np.nan).take(order, axis=1)
    sheet = sheet.iloc[order]
    groupings = [replace(grouping, codes=grouping.codes[order]) for grouping in groupings]

    residuals = compute_standardized_residuals(values, np.asarray(basis)[order])
    sample_count, site_count = residuals.scores.shape
    residual_df = sample_count - residuals.basis.shape[1]
    pairs = np.empty((0, 2), int)
    if site_count and residual_df >= _MIN_RESIDUAL_DF:
        relatives = None
        if site_count >= _MIN_PAIRWISE_SITE_COUNT:
            correlations = compute_sample_correlations(residuals, _ALPHA)
            pairs = find_near_identical_pairs(values, correlations)
            relatives = _infer_relatives(correlations) if column_names is None else None
        if column_names is None:
            candidates = find_candidate_groupings(sheet, residuals.basis, exclude)
            groupings = select_groupings(residuals, candidates, relatives, _ALPHA)

    near_identical = tuple((str(sheet.index[i]), str(sheet.index[j])) for i, j in pairs)
    _report_near_identical(near_identical, diagnostics)
    profiles = residuals.compute_profiles()
    groupings = [
        replace(
            grouping,
            codes=grouping.codes[inverse_order],
            correlation=_compute_intraclass_correlation(profiles, grouping),
        )
        for grouping in sorted(groupings, key=lambda grouping: grouping.pair_count)
    ]
    return SampleClusters(tuple(groupings), near_identical)


def _parse_cluster_spec(cluster_spec: ClusterSpec) -> list[str] | None:
    """Return the requested column names, which may be none, or None for "auto"."""
    if cluster_spec is None:
        return []
    names = [cluster_spec] if isinstance(cluster_spec, str) else cluster_spec
    is_sequence = isinstance(names, list | tuple | pd.Index)
    if not is_sequence or not all(isinstance(name, str) for name in names):
        raise InputError(
            Parameter("clusters"),
            f" must be 'auto', None or columns of the sample sheet, not {type(cluster_spec)}.",
        )
    return None if list(names) == ["auto"] else list(names)


def _infer_relatives(correlations: SampleCorrelations) -> SampleGrouping | None:
    codes = find_relatives(correlations)
    if codes is None:
        return None
    grouping = SampleGrouping("person or family", codes, "residuals")
    return grouping if has_many_groups(grouping) else None


def _report_near_identical(id_pairs: Sequence[tuple[str, str]], diagnostics: Diagnostics) -> None:
    if not id_pairs:
        return
    listed_pairs = format_name_list([" = ".join(pair) for pair in id_pairs])
    sample_ids = dict.fromkeys(sample_id for pair in id_pairs for sample_id in pair)
    diagnostics.record_warning(
        "near_identical_samples",
        f"{len(id_pairs):,} pairs of samples are near-identical, which suggests that one sample "
        "was measured twice. Unless they are intended replicates, keep one sample of each pair",
        SampleIds(sample_ids, text=f": {listed_pairs}"),
        ".",
        item_count=len(id_pairs),
    )


def _compute_intraclass_correlation(profiles: np.ndarray, grouping: SampleGrouping) -> float:
    """Compute the median correlation of consecutive members of the same group."""
    order = np.argsort(grouping.codes, kind="stable")
    is_same_group = np.diff(grouping.codes[order]) == 0
    first = profiles[order[:-1][is_same_group]]
    second = profiles[order[1:][is_same_group]]
    return float(np.median(np.einsum("ij,ij->i", first, second)))
