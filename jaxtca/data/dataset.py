"""`MethylationDataset`: the inputs of an analysis, opened, aligned and validated once."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from jaxtca.data.aliases import BetasLike, PathLike, Scale, TableLike
from jaxtca.data.alignment import align_inputs, select_matrix_samples
from jaxtca.data.design import Design
from jaxtca.data.sample_qc import find_failed_samples
from jaxtca.data.scale import (
    read_random_sites,
    validate_scale_name,
    validate_value_range,
    view_as_betas,
)
from jaxtca.data.site_annotations import find_site_annotations
from jaxtca.data.subsets import SiteSubsetMatrix
from jaxtca.diagnostics import Diagnostics
from jaxtca.io.genome_builds import Genome
from jaxtca.io.matrix import Matrix

# The key of the cell fractions in `MethylationDataset.tables`.
FRACTIONS = "fractions"
# The value of `fractions` that treats the tissue as one cell type.
NO_FRACTIONS = "none"
_SAMPLE_SHEET = "sample sheet"


@dataclass(frozen=True, repr=False, eq=False)
class MethylationDataset:
    """A matrix and its tables, with the same samples and sites in the same order.

    A dataset is immutable. Its subsets are views, which neither read nor copy the matrix.

    Attributes:
        matrix: Sites × samples. M-values are converted to betas on reading.
        raw_matrix: The same sites and samples, on the scale on which they are stored.
        scale: The scale of `raw_matrix`.
        sheet: The sample sheet that was given, or else the one stored with the matrix, or else a
            table without columns.
        input_samples: The samples before any was excluded. They label an array without IDs.
        tables: The other per-sample tables by name, such as `FRACTIONS`, as they were given.
        site_annotations: Chromosome, position and gene by site, after `annotate_sites`.
    """

    matrix: Matrix
    raw_matrix: Matrix
    scale: Scale
    sheet: pd.DataFrame
    input_samples: pd.Index
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    site_annotations: pd.DataFrame | None = None
    _design: Design | None = None
    # The subsample of `raw_matrix` that `validate_scale` read, which sample QC reuses.
    _validation_values: np.ndarray | None = None

    @classmethod
    def from_matrix(
        cls, raw_matrix: Matrix, scale: Scale, sheet: pd.DataFrame | None = None
    ) -> Self:
        """Wrap an open matrix and a sheet with its sample IDs, without validating the values."""
        validate_scale_name(scale)
        sheet = pd.DataFrame(sheet).reindex(raw_matrix.samples)
        return cls(view_as_betas(raw_matrix, scale), raw_matrix, scale, sheet, raw_matrix.samples)

    @property
    def sites(self) -> pd.Index:
        """The site IDs."""
        return self.matrix.sites

    @property
    def samples(self) -> pd.Index:
        """The sample IDs."""
        return self.matrix.samples

    @property
    def bounded(self) -> bool:
        """Whether `matrix` holds betas."""
        return self.scale != "unbounded"

    @property
    def design(self) -> Design:
        """The fractions and encoded covariates. Only the dataset of a `Cohort` has them."""
        if self._design is None:
            raise AttributeError("The dataset has no design. Call prepare_cohort first.")
        return self._design

    def __repr__(self) -> str:
        return (
            f"<MethylationDataset: {len(self.sites):,} sites × {len(self.samples):,} samples, "
            f"scale={self.scale!r}>"
        )

    def select_samples(self, selection: np.ndarray | pd.Index) -> Self:
        """Return the samples in a boolean mask or an index of IDs, in the dataset's order."""
        mask = self.samples.isin(selection) if isinstance(selection, pd.Index) else selection
        if mask.all():
            return self
        values = self._validation_values
        return replace(
            self,
            matrix=select_matrix_samples(self.matrix, mask),
            raw_matrix=select_matrix_samples(self.raw_matrix, mask),
            sheet=self.sheet[mask],
            tables={name: table[mask] for name, table in self.tables.items()},
            _design=None if self._design is None else self._design.select_samples(mask),
            _validation_values=None if values is None else values[:, mask],
        )

    def select_sites(self, mask: np.ndarray) -> Self:
        """Return the sites where `mask` is true."""
        if mask.all():
            return self
        raw_matrix = SiteSubsetMatrix(self.raw_matrix, np.flatnonzero(mask))
        return replace(
            self,
            matrix=view_as_betas(raw_matrix, self.scale),
            raw_matrix=raw_matrix,
            site_annotations=None if self.site_annotations is None else self.site_annotations[mask],
            _validation_values=None,
        )

    def attach_design(self, design: Design, sheet: pd.DataFrame) -> Self:
        """Return the samples of `design`, with that design and the sheet that it was built from.

        The rows of `design` and `sheet` must be in the dataset's order.
        """
        return replace(self.select_samples(design.fractions.index), sheet=sheet, _design=design)

    def annotate_sites(
        self,
        site_table: pd.DataFrame | PathLike | None,
        diagnostics: Diagnostics,
        genome: Genome | None = None,
        preferred_genome: str | None = None,
    ) -> Self:
        """Return the dataset with the `site_annotations` of `find_site_annotations`."""
        annotations = find_site_annotations(
            site_table, self.sites, diagnostics, genome, preferred_genome
        )
        return replace(self, site_annotations=annotations)

    def validate_scale(self, *, is_model_scale: bool = False) -> Self:
        """Check a subsample of sites against `scale`, and return a dataset that caches it.

        Args:
            is_model_scale: The scale is that of a fitted model, so errors suggest no other.

        Raises:
            InputError: If the values are on another scale. Unbounded data are not checked.
        """
        if not self.bounded:
            return self
        values = read_random_sites(self.raw_matrix)
        validate_value_range(values, self.samples, self.scale, is_model_scale=is_model_scale)
        return replace(self, _validation_values=values)

    def find_failed_samples(self) -> pd.Index:
        """Return the IDs of the samples that are flat, noise or on another scale.

        Samples are compared with each other, so the result depends on the samples and sites that
        the dataset has. Unbounded data have no failed samples.
        """
        if not self.bounded:
            return self.samples[:0]
        values = self._validation_values
        if values is None:
            values = read_random_sites(self.raw_matrix)
        return self.samples[find_failed_samples(values, self.scale)]

    def exclude_failed_samples(self, diagnostics: Diagnostics) -> Self:
        """Return the dataset without the samples of `find_failed_samples`, and record them."""
        failed_ids = self.find_failed_samples()
        diagnostics.record_excluded_samples(
            "samples_failed", failed_ids, "that have failed, being flat, noise or on another scale"
        )
        return self.select_samples(~self.samples.isin(failed_ids))


def is_whole_tissue(fractions: object) -> bool:
    """Return whether the argument `fractions` is `NO_FRACTIONS`."""
    return isinstance(fractions, str) and fractions == NO_FRACTIONS


def open_dataset(
    betas: BetasLike,
    diagnostics: Diagnostics,
    *,
    samples: TableLike | None = None,
    tables: Mapping[str, TableLike | None] | None = None,
    scale: Scale = "beta",
) -> MethylationDataset:
    """Open and align the inputs, validate the scale, and exclude failed samples.

    Args:
        betas: Sites × samples.
        diagnostics: Receives the samples that are excluded.
        samples: The sample sheet.
        tables: Other per-sample tables, under their names in messages. None is skipped.
        scale: The scale of `betas`.

    Returns:
        The samples that are in the matrix and in every table, in the matrix's order.

    Raises:
        InputError: If the inputs share no sample, or the values are not on `scale`.
    """
    dataset = align_dataset(betas, diagnostics, samples=samples, tables=tables, scale=scale)
    return dataset.validate_scale().exclude_failed_samples(diagnostics)


def align_dataset(
    betas: BetasLike,
    diagnostics: Diagnostics,
    *,
    samples: TableLike | None = None,
    tables: Mapping[str, TableLike | None] | None = None,
    scale: Scale = "beta",
) -> MethylationDataset:
    """Open and align the inputs as `open_dataset` does, but leave validation to the caller.

    Use it to select samples or sites before `validate_scale` and `exclude_failed_samples`.
    """
    all_tables = {**(tables or {}), _SAMPLE_SHEET: samples}
    given_tables = {name: table for name, table in all_tables.items() if table is not None}
    matrix, frames = align_inputs(betas, given_tables, diagnostics)
    sheet = frames.pop(_SAMPLE_SHEET, matrix.sample_sheet)
    return replace(MethylationDataset.from_matrix(matrix, scale, sheet), tables=frames)
