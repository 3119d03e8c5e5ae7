"""Resolve the options that select a study's samples and sites into masks."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeGuard

import numpy as np
import pandas as pd

from jaxtca.data.aliases import PathLike, SitesLike
from jaxtca.data.alignment import align_table
from jaxtca.data.lookup import find_column, read_ids
from jaxtca.data.site_annotations import get_genome
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.io.chromosomes import ChromosomeSet, match_chromosomes, normalize_chromosome
from jaxtca.io.genome_builds import HUMAN_BUILDS
from jaxtca.io.manifest_reader import strip_replicate_suffixes
from jaxtca.io.matrix import Matrix
from jaxtca.messages import Parameter, format_name_list

# A condition on the sheet, required values by column, a Boolean mask, sample IDs, or a file of IDs.
type SubsetLike = (
    PathLike | Mapping[str, object] | pd.Series | pd.Index | np.ndarray | Sequence[object]
)
type ChromosomesLike = str | int | Iterable[str | int]


class SiteSubsetMatrix(Matrix):
    """A view of some rows of another matrix."""

    def __init__(self, parent: Matrix, rows: np.ndarray) -> None:
        self.parent = parent
        self.rows = rows
        self.sites = parent.sites[rows]
        self.samples = parent.samples
        self.labelled = parent.labelled
        self.sample_sheet = parent.sample_sheet
        self.notes = parent.notes
        self.portable = parent.portable
        self.input_files = parent.input_files

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.parent.read(self.rows[rows])

    def read_samples(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.parent.read_samples(self.rows[rows], columns)

    def _fingerprint_values(self) -> str:
        return f"{self.parent.fingerprint()} {hashlib.sha256(self.rows.tobytes()).hexdigest()}"


class SiteSelection(NamedTuple):
    """The sites that a study analyses, and those that it reports.

    Attributes:
        is_included: By site, whether it is analysed.
        reported_sites: The IDs of the sites to test, or None for all that are analysed.
    """

    is_included: np.ndarray
    reported_sites: pd.Index | None


def build_sample_mask(
    subset: SubsetLike, sheet: pd.DataFrame, diagnostics: Diagnostics
) -> np.ndarray:
    """Return a mask of the sheet's samples that are in `subset`.

    A sample that lacks a value that a condition refers to is excluded.

    Raises:
        InputError: If `subset` is invalid or selects no sample.
    """
    if _is_file(subset):
        subset = read_ids(subset)
    if isinstance(subset, str):
        columns = [name for name in sheet if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", subset)]
        is_complete = sheet[columns].notna().all(axis=1).to_numpy()
        mask = _convert_to_mask(_evaluate_condition(subset, sheet), repr(subset)) & is_complete
    elif isinstance(subset, Mapping):
        mask = np.ones(len(sheet), bool)
        for name, required_values in subset.items():
            mask &= _match_values(find_column(sheet, name, "subset's column"), required_values)
    elif pd.api.types.infer_dtype(subset) == "boolean":
        table = align_table(subset, sheet.index, "subset", Diagnostics(quiet=True))
        mask = _convert_to_mask(table.iloc[:, 0].reindex(sheet.index), "mask")
    elif isinstance(subset, Iterable):
        mask = _match_listed_samples(subset, sheet.index, diagnostics)
    else:
        raise InputError(
            Parameter("subset"), f" must be a condition, a mask or sample IDs, not {subset!r}."
        )
    if not mask.any():
        raise InputError(f"None of the {len(sheet):,} samples is in the subset.")
    diagnostics.record_excluded_samples(
        "samples_not_in_subset", sheet.index[~mask], "that are not in the subset"
    )
    return mask


def resolve_site_selection(
    site_ids: pd.Index,
    annotations: pd.DataFrame | None,
    diagnostics: Diagnostics,
    *,
    sites: SitesLike | PathLike | None = None,
    exclude_sites: SitesLike | PathLike | None = None,
    exclude_chromosomes: ChromosomesLike | None = None,
) -> SiteSelection:
    """Apply the site options of `ewas` to `site_ids`, whose rows `annotations` describes.

    Raises:
        InputError: If no site remains to be tested.
    """
    is_excluded = np.zeros(len(site_ids), bool)
    if exclude_sites is not None:
        is_excluded = _build_listed_site_mask(exclude_sites, site_ids, "exclude_sites", diagnostics)
        diagnostics.record_warning(
            "sites_excluded_by_id",
            f"Excluded {is_excluded.sum():,} sites that were listed for exclusion.",
            item_count=int(is_excluded.sum()),
        )
    if exclude_chromosomes is not None:
        is_excluded |= _build_chromosome_mask(exclude_chromosomes, annotations, diagnostics)
    is_reported = ~is_excluded
    if sites is not None:
        is_reported &= _build_listed_site_mask(sites, site_ids, "sites", diagnostics)
    if not is_reported.any():
        start = f"No site is left to test: {is_excluded.sum():,} of {len(site_ids):,} are excluded"
        if sites is None:
            raise InputError(f"{start}.")
        others = format_name_list(site_ids, 3)
        raise InputError(
            f"{start}, and none of the others ({others}) is in ", Parameter("sites"), "."
        )
    return SiteSelection(~is_excluded, None if sites is None else site_ids[is_reported])


def _match_listed_samples(
    listed_ids: Iterable[object], sample_ids: pd.Index, diagnostics: Diagnostics
) -> np.ndarray:
    listed = pd.Series(True, pd.Index(list(listed_ids)).astype(str).unique())
    mask = sample_ids.isin(align_table(listed, sample_ids, "subset", Diagnostics(quiet=True)).index)
    if absent_count := len(listed) - mask.sum():
        diagnostics.record_warning(
            "subset_ids_unmatched",
            f"{absent_count:,} IDs of the subset are not among the samples being analysed.",
            item_count=absent_count,
        )
    return mask


def _build_listed_site_mask(
    listed: SitesLike | PathLike, site_ids: pd.Index, parameter_name: str, diagnostics: Diagnostics
) -> np.ndarray:
    """Return a mask of the `site_ids` that are listed, with or without EPIC v2's suffix."""
    parameter = Parameter(parameter_name)
    if _is_file(listed):
        listed = read_ids(listed)
    listed_ids = pd.Index(list(listed) if pd.api.types.is_list_like(listed) else [listed])  # type: ignore[arg-type]
    if listed_ids.inferred_type == "boolean":
        raise InputError(parameter, " must be site IDs, not true and false.")
    listed_ids = listed_ids.astype(str).str.strip().unique()
    mask = site_ids.isin(listed_ids)
    absent_ids = listed_ids[~listed_ids.isin(site_ids[mask])]
    if len(absent_ids):
        # An ID without a suffix matches all its replicates, and one with a suffix matches its base.
        base_ids = strip_replicate_suffixes(site_ids)
        absent_base_ids = strip_replicate_suffixes(absent_ids)
        mask |= base_ids.isin(absent_ids) | site_ids.isin(absent_base_ids)
        is_matched = absent_ids.isin(base_ids[mask]) | absent_base_ids.isin(site_ids[mask])
        absent_ids = absent_ids[~is_matched]
    if isinstance(listed, str) and len(absent_ids):
        raise InputError(
            parameter, f" is {listed!r}, which is neither a site of the betas nor a file."
        )
    if len(absent_ids):
        diagnostics.record_warning(
            "listed_sites_not_in_betas",
            f"{len(absent_ids):,} of the IDs in ",
            parameter,
            f" are not in the betas: {format_name_list(absent_ids, 3)}.",
            item_count=len(absent_ids),
        )
    return mask


def _build_chromosome_mask(
    chromosomes: ChromosomesLike, annotations: pd.DataFrame | None, diagnostics: Diagnostics
) -> np.ndarray:
    """Return a mask of the sites on the excluded chromosomes, named with or without "chr"."""
    if annotations is None or "chromosome" not in annotations:
        raise InputError(
            Parameter("exclude_chromosomes"),
            " needs a ",
            Parameter("site_table"),
            " with each site's chromosome.",
        )
    codes, labels = pd.factorize(annotations["chromosome"])
    items = [chromosomes] if isinstance(chromosomes, str | int) else chromosomes
    requested_labels = [name for item in items for name in str(item).replace(",", " ").split()]
    # A valid chromosome name is accepted even if the array has no site on that chromosome.
    known_names = set(map(normalize_chromosome, labels))
    absent = [
        name for name in map(normalize_chromosome, requested_labels) if name not in known_names
    ]
    if invalid := [name for name in absent if not re.fullmatch(r"\d\d?|[XYM]", name)]:
        raise InputError(
            f"Unknown chromosomes {format_name_list(invalid)}; the sites have "
            f"{format_name_list(labels, 30)}."
        )
    available, requested = match_chromosomes(
        ChromosomeSet(labels),
        ChromosomeSet(requested_labels),
        is_human=get_genome(annotations) in HUMAN_BUILDS,
    )
    mask = np.isin(codes, np.flatnonzero(np.isin(available, requested)))
    names = format_name_list(annotations["chromosome"][mask].unique(), 30)
    diagnostics.record_warning(
        "sites_excluded_by_chromosome",
        f"Excluded {mask.sum():,} sites on the excluded chromosomes {names}".strip() + ".",
        item_count=mask.sum(),
    )
    return mask


def _is_file(value: object) -> TypeGuard[PathLike]:
    if isinstance(value, os.PathLike):
        return True
    return isinstance(value, str) and os.path.isfile(Path(value).expanduser())


def _evaluate_condition(condition: str, sheet: pd.DataFrame) -> object:
    try:
        return sheet.eval(condition, engine="python", local_dict={}, global_dict={})
    except Exception as error:  # pandas propagates any exception of the expression
        raise InputError(
            f"The subset {condition!r} is neither a file nor a condition on the sheet ({error}). "
            "Write one such as \"sex == 'F' and age >= 50\", on the columns "
            f"{format_name_list(sheet.columns, 20)}."
        ) from None


def _convert_to_mask(values: object, description: str) -> np.ndarray:
    if not (isinstance(values, pd.Series) and values.dropna().isin([True, False]).all()):
        raise InputError(
            f"The subset {description} must be true or false for each sample. To compare, write ==."
        )
    return values.astype("boolean").to_numpy(bool, na_value=False)


def _match_values(column: pd.Series, required: object) -> np.ndarray:
    values = pd.Series(
        required if pd.api.types.is_list_like(required) else [required], dtype=object
    )
    if len(absent := values[~values.isin(column)]):
        raise InputError(
            f"No sample has {format_name_list(absent)} for {column.name!r}: "
            f"there are {format_name_list(column.dropna().unique(), 10)}."
        )
    return column.isin(values).to_numpy()
