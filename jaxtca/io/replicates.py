"""Average replicate probes that share a name, as after removing the suffixes of EPIC v2."""

import logging

import numpy as np
import pandas as pd

from jaxtca.diagnostics import Diagnostic
from jaxtca.errors import InputError
from jaxtca.io.matrix import Matrix
from jaxtca.messages import format_name_list

# Relative to the range of the values, replicates differ by a few hundredths, and unrelated sites by
# about a third.
_MAX_RELATIVE_DIFFERENCE = 0.15
_MAX_COMPARED_PAIRS = 200

logger = logging.getLogger("jaxtca")


def average_replicate_probes(matrix: Matrix) -> Matrix:
    """Return a view of `matrix` in which the rows that share a site ID are averaged.

    Raises:
        InputError: If such rows are exact copies, or differ too much to be replicates.
    """
    if matrix.sites.is_unique:
        return matrix
    averaged = _ReplicateAveragedMatrix(matrix)
    duplicates = matrix.sites[matrix.sites.duplicated()].unique()
    if not averaged.are_duplicates_replicates():
        raise InputError(f"Duplicated site IDs: {format_name_list(duplicates)}.")
    diagnostic = Diagnostic(
        "replicate_probes_averaged",
        f"Averaged the replicate probes of {len(duplicates):,} sites: "
        f"{format_name_list(duplicates, 3)}.",
        item_count=len(duplicates),
    )
    logger.warning(diagnostic)
    averaged.notes = (*matrix.notes, diagnostic)
    return averaged


class _ReplicateAveragedMatrix(Matrix):
    """The mean of each site's rows in `base`, in order of first occurrence."""

    def __init__(self, base: Matrix) -> None:
        site_codes, sites = pd.factorize(base.sites)
        self.sites = sites.rename("site")
        self.samples = base.samples
        self.sample_sheet = base.sample_sheet
        self.portable = base.portable
        self._base = base
        # The rows of site i are _base_rows[_offsets[i] : _offsets[i] + _probe_counts[i]].
        self._base_rows = np.argsort(site_codes, kind="stable")
        self._probe_counts = np.bincount(site_codes)
        self._offsets = np.cumsum(self._probe_counts) - self._probe_counts

    def read(self, rows: np.ndarray) -> np.ndarray:
        values = np.array(self._base.read(self._base_rows[self._offsets[rows]]))
        for index in np.flatnonzero(self._probe_counts[rows] > 1):
            start = self._offsets[rows[index]]
            stop = start + self._probe_counts[rows[index]]
            probes = self._base.read(self._base_rows[start:stop])
            with np.errstate(invalid="ignore"):
                values[index] = np.nansum(probes, axis=0) / (~np.isnan(probes)).sum(axis=0)
        return values

    def are_duplicates_replicates(self) -> bool:
        """Return whether rows with the same ID have a small but nonzero median difference."""
        offsets = self._offsets[self._probe_counts > 1][:_MAX_COMPARED_PAIRS]
        first = self._base.read(self._base_rows[offsets])
        second = self._base.read(self._base_rows[offsets + 1])
        is_finite = np.isfinite(first) & np.isfinite(second)
        if not is_finite.any():
            return False
        # Annotated, because mypy takes minutes to resolve the nested overloads.
        differences: np.ndarray = first[is_finite] - second[is_finite]
        absolute_differences: np.ndarray = np.abs(differences)
        difference = np.median(absolute_differences)
        value_range = max(np.ptp(first[is_finite]), 1)  # above 1 for M-values
        return bool(0 < difference < _MAX_RELATIVE_DIFFERENCE * value_range)

    def _fingerprint_values(self) -> str:
        return self._base._fingerprint_values()
