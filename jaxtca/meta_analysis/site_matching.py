"""Match the cohorts' sites across array versions, and merge their annotations."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from jaxtca.cell_type_calls.findings import ANNOTATION_COLUMNS
from jaxtca.data.site_mask import MASKED_LABEL
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.io.detect.coordinates import parse_locus_ids
from jaxtca.io.manifest_reader import strip_replicate_suffixes
from jaxtca.messages import Parameter, format_name_list
from jaxtca.study.summary import StudySummary

# Fewer of the CpGs of EPIC v2 have replicate probes.
_MAX_REPLICATED_PROPORTION = 0.01

type _IdNormalization = Callable[[pd.Index], pd.Index]


class SiteRowMapping(NamedTuple):
    """Row indices in a cohort's summary, and the indices of the same sites in the pooled table."""

    cohort_rows: np.ndarray
    pooled_rows: np.ndarray


class MatchedSites(NamedTuple):
    """The union of the cohorts' sites.

    Attributes:
        table: Each site's annotations, and its `status` in the first cohort that has it.
        row_mappings: By cohort name.
        genome: The build of the positions, if it is known.
    """

    table: pd.DataFrame
    row_mappings: dict[str, SiteRowMapping]
    genome: str | None

    def mask_sites(self, is_masked: np.ndarray) -> "MatchedSites":
        """Return the sites with those where `is_masked` is true removed from every cohort."""
        if not is_masked.any():
            return self
        row_mappings = {
            name: SiteRowMapping(*(rows[~is_masked[mapping.pooled_rows]] for rows in mapping))
            for name, mapping in self.row_mappings.items()
        }
        status = self.table["status"].astype(object).mask(is_masked, MASKED_LABEL)
        return MatchedSites(self.table.assign(status=status), row_mappings, self.genome)


def match_sites(
    summaries: Mapping[str, StudySummary], genome: str | None, diagnostics: Diagnostics
) -> MatchedSites:
    """Collect the sites of all cohorts, in order of first appearance.

    Their positions are in the build `genome`, or else in that of the first cohort with positions.

    Raises:
        InputError: If a cohort has a duplicate site ID, shares no site with the preceding ones, or
            names its sites by their positions in another build.
    """
    normalize_ids = _select_id_normalization(summaries, diagnostics)
    table = pd.DataFrame(index=pd.Index([], name="site"))
    row_mappings: dict[str, SiteRowMapping] = {}
    for cohort, summary in summaries.items():
        cohort_rows, site_ids = _select_unique_sites(cohort, summary, normalize_ids)
        pooled_rows = table.index.get_indexer(site_ids)
        is_new = pooled_rows < 0
        if row_mappings and is_new.all():
            raise InputError(
                f"The cohort {cohort!r} shares no site with the preceding cohorts. It has "
                f"{format_name_list(site_ids, 3)}; they have {format_name_list(table.index, 3)}."
            )
        pooled_rows[is_new] = len(table) + np.arange(is_new.sum())
        row_mappings[cohort] = SiteRowMapping(
            cohort_rows.astype(np.int32), pooled_rows.astype(np.int32)
        )

        columns = [name for name in (*ANNOTATION_COLUMNS, "status") if name in summary.columns]
        annotations = summary.read(columns).iloc[cohort_rows].set_axis(site_ids)
        needs_merge = is_new
        if "position" in annotations:
            annotations = annotations.astype({"position": "Int64"})
            cohort_genome = summary.header.genome
            is_same_build = None in (genome, cohort_genome) or genome == cohort_genome
            if not is_same_build and parse_locus_ids(site_ids) is not None:
                raise InputError(
                    f"The site IDs of {cohort!r} are positions in {cohort_genome}, so they cannot "
                    f"be matched with positions in {genome}. Convert them to one genome build."
                )
            if is_same_build and "position" in table:
                existing_rows = np.where(is_new, -1, pooled_rows)
                known_positions = table["position"].array.take(existing_rows, allow_fill=True)
                is_same_build = _is_same_genome_build(
                    known_positions, annotations["position"].array
                )
                adds_position = pd.isna(known_positions) & annotations["position"].notna()
                needs_merge = is_new | adds_position.to_numpy()
            if is_same_build:
                genome = genome or cohort_genome
            else:
                annotations = annotations.drop(columns=["chromosome", "position"])
                diagnostics.record_warning(
                    "cohort_genome_build_differs",
                    f"The positions of {cohort!r} appear to be from another genome build, and were "
                    "not used. To annotate the sites that only this cohort has, pass ",
                    Parameter("site_table"),
                    ".",
                )
        if not annotations.columns.isin(table.columns).all():
            table = _merge_annotations(table, annotations)
        elif needs_merge.any():
            table = _merge_annotations(table, annotations[needs_merge])
    return MatchedSites(table, row_mappings, genome)


def _select_id_normalization(
    summaries: Mapping[str, StudySummary], diagnostics: Diagnostics
) -> _IdNormalization | None:
    """Return the function that removes the suffixes that differ between cohorts, if any do.

    A suffix describes the probe's design, so the arrays 450K, EPIC v2 and MSA give one CpG
    different IDs. Cohorts of one array keep theirs, except where they retained other replicates.
    """
    known_ids = known_cpgs = unmatched_cpgs = pd.Index([], dtype=str)
    has_suffixes = set()
    for summary in summaries.values():
        site_ids = pd.Index(summary.read(["site"])["site"])
        if site_ids.equals(known_ids):
            continue
        cpgs = strip_replicate_suffixes(site_ids)
        has_suffixes.add(not cpgs.equals(site_ids))
        is_known = known_ids.get_indexer(site_ids) >= 0
        new_cpgs = cpgs[~is_known].difference(cpgs[is_known], sort=False)
        is_shared = known_cpgs.get_indexer(new_cpgs) >= 0
        unmatched_cpgs = unmatched_cpgs.union(new_cpgs[is_shared], sort=False)
        known_ids = known_ids.append(site_ids[~is_known].unique())
        known_cpgs = known_cpgs.append(new_cpgs[~is_shared])
    if unmatched_cpgs.empty:
        return None
    are_arrays_different = len(has_suffixes) > 1 or (
        len(unmatched_cpgs) > _MAX_REPLICATED_PROPORTION * len(known_cpgs)
    )
    diagnostics.record_warning(
        "sites_matched_without_suffixes",
        f"The cohorts give {len(unmatched_cpgs):,} sites different probe suffixes, so "
        f"{'all' if are_arrays_different else 'these'} sites were matched without them. Of "
        "replicate probes, each cohort contributes the one with the smallest standard error.",
        item_count=len(unmatched_cpgs),
    )

    def strip_unmatched_suffixes(site_ids: pd.Index) -> pd.Index:
        cpgs = strip_replicate_suffixes(site_ids)
        return cpgs.where(unmatched_cpgs.get_indexer(cpgs) >= 0, site_ids)

    return strip_replicate_suffixes if are_arrays_different else strip_unmatched_suffixes


def _select_unique_sites(
    cohort: str, summary: StudySummary, normalize_ids: _IdNormalization | None
) -> tuple[np.ndarray, pd.Index]:
    """Return the row indices to pool, and their site IDs.

    Replicate probes measure the same samples, so only the most precise one of each site is used.
    """
    se_column = summary.header.coding.get_column_names("se")[0]
    se = summary.read(["site", se_column]).set_index("site")[se_column]
    if not se.index.is_unique:
        duplicates = format_name_list(se.index[se.index.duplicated()])
        raise InputError(f"The cohort {cohort!r} has duplicate site IDs: {duplicates}.")
    if normalize_ids is None:
        return np.arange(len(se)), se.index
    site_ids = normalize_ids(se.index)
    by_ascending_se = np.argsort(se.to_numpy(), kind="stable")
    rows = np.sort(by_ascending_se[~site_ids[by_ascending_se].duplicated()])
    return rows, site_ids[rows]


def _is_same_genome_build(first: ExtensionArray, second: ExtensionArray) -> bool:
    """Return whether the positions agree at most of the sites that have both.

    A summary of format version 1 can have positions that count from 0.
    """
    differences = pd.Series(first - second).dropna()
    return 2 * (differences.abs() <= 1).sum() > len(differences)


def _merge_annotations(table: pd.DataFrame, additions: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with the new sites and columns of `additions`, which also fill its NaNs."""
    site_ids = table.index.append(additions.index.difference(table.index, sort=False))
    table = table.reindex(site_ids)
    for name, column in additions.reindex(site_ids).items():
        if name not in table:
            table[name] = column
        elif name == "position":
            table[name] = table[name].fillna(column)
        else:
            existing = table[name].astype(object)
            table[name] = pd.Categorical(existing.where(existing.notna(), column.astype(object)))
    return table
