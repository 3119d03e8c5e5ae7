"""`Cohort`: the samples, sites and design that a model was fitted to, without the matrix."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.data.aliases import (
    BetasLike,
    CellTypes,
    CovariatesLike,
    MissingCodes,
    Scale,
    SitesLike,
    TableLike,
)
from jaxtca.data.alignment import align_table
from jaxtca.data.covariates import build_design, read_covariates, select_complete_cases
from jaxtca.data.dataset import FRACTIONS, MethylationDataset, align_dataset
from jaxtca.data.design import Design
from jaxtca.data.fraction_table import WHOLE_TISSUE, clean_fractions
from jaxtca.data.lookup import find_column, find_sites
from jaxtca.data.sample_sheet.formulas import CovariateFormula
from jaxtca.data.sample_sheet.variables import read_variable_like
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.io.matrix import MatrixView
from jaxtca.io.matrix_reader import open_matrix
from jaxtca.messages import Parameter, format_name_list


class SiteIndexer(NamedTuple):
    """The indices of the same sites in a dataset and in a cohort."""

    matrix_rows: np.ndarray
    cohort_rows: np.ndarray


@dataclass(frozen=True, repr=False, eq=False)
class Cohort:
    """What a test needs besides the matrix and the phenotype. It is saved with a model.

    Attributes:
        design: The fractions and encoded covariates, including any that are redundant.
        sheet: The sample sheet, for the design's samples.
        sites: The site IDs.
        scale: The scale of the matrix.
        given_samples: The samples before any was excluded. They label an array without IDs.
        cell_terms: The formula terms of the cell covariates.
        global_terms: The formula terms of the global covariates.
        merged: The original cell types of each merged cell type.
    """

    design: Design
    sheet: pd.DataFrame
    sites: pd.Index
    scale: Scale
    given_samples: list[str]
    cell_terms: list[str]
    global_terms: list[str]
    merged: dict[str, list[str]]

    @property
    def samples(self) -> pd.Index:
        """The sample IDs."""
        return self.design.fractions.index

    @property
    def cell_types(self) -> pd.Index:
        """The names of the cell types."""
        return self.design.fractions.columns

    @property
    def bounded(self) -> bool:
        """Whether the values are analysed as betas."""
        return self.scale != "unbounded"

    def open_dataset(
        self,
        betas: BetasLike,
        diagnostics: Diagnostics,
        sites: SitesLike | None = None,
        *,
        keep_failed: bool = False,
    ) -> tuple[MethylationDataset, SiteIndexer]:
        """Open a matrix of the cohort's samples, and validate it.

        Returns:
            A dataset with all sites of `betas`, those of the cohort's samples that it has, in the
            cohort's order, and their design; and the indexer from `locate_sites`.
        """
        matrix = open_matrix(betas, samples=self.samples)
        diagnostics.extend(matrix.notes)
        columns: TableLike = np.arange(len(matrix.samples))
        if matrix.labelled:
            columns = pd.Series(columns, matrix.samples)
        elif len(matrix.samples) == len(self.given_samples):
            columns = pd.Series(columns, self.given_samples)
        aligned = align_table(columns, self.samples, "betas", Diagnostics(quiet=True)).iloc[:, 0]
        is_present = self.samples.isin(aligned.index)
        diagnostics.record_excluded_samples(
            "samples_not_in_betas", self.samples[~is_present], "that are not in the betas"
        )

        view = MatrixView(matrix, aligned.loc[self.samples[is_present]].to_numpy())
        view.samples = self.samples[is_present]
        dataset = self._label_sites(MethylationDataset.from_matrix(view, self.scale))
        indexer = self.locate_sites(dataset, diagnostics, sites)
        design = self.design.select_samples(is_present)
        dataset = dataset.attach_design(design, self.sheet[is_present])
        dataset = dataset.validate_scale(is_model_scale=True)
        return (dataset if keep_failed else dataset.exclude_failed_samples(diagnostics)), indexer

    def open_new_samples(
        self,
        betas: BetasLike,
        fractions: TableLike,
        samples: TableLike | None,
        diagnostics: Diagnostics,
        sites: SitesLike | None = None,
        *,
        missing_codes: MissingCodes = None,
    ) -> tuple[MethylationDataset, SiteIndexer]:
        """Open other samples as `open_dataset` does, encoding their covariates as the cohort's."""
        dataset = align_dataset(
            betas, diagnostics, samples=samples, tables={FRACTIONS: fractions}, scale=self.scale
        )
        dataset = dataset.validate_scale(is_model_scale=True).exclude_failed_samples(diagnostics)
        new_fractions = self._match_cell_types(
            dataset.tables[FRACTIONS], isinstance(fractions, np.ndarray), diagnostics
        )
        sheet = dataset.sheet
        # An array's column numbers may equal the cohort's sample IDs without being those samples.
        if samples is None and sheet.columns.empty and dataset.matrix.labelled:
            sheet = self.sheet
            missing_codes = []  # the cohort's sheet has already been parsed

        cell_formula = CovariateFormula(self.cell_terms, self.sheet)
        global_formula = CovariateFormula(self.global_terms, self.sheet)
        sheet = sheet.reindex(new_fractions.index)
        variables = {
            name: read_variable_like(
                find_column(sheet, name, "covariate"), self.sheet[name], missing_codes
            )
            for name in cell_formula.variables + global_formula.variables
        }
        sheet = select_complete_cases(
            pd.DataFrame(variables, new_fractions.index), diagnostics, cell_formula, global_formula
        )
        # The offsets that `build_design` subtracted from the cohort's global covariates.
        offsets = global_formula.encode(self.sheet)[0].mean() - self.design.global_.mean()
        design = replace(
            self.design,
            fractions=new_fractions.loc[sheet.index],
            cell=cell_formula.encode(self.sheet, sheet)[0],
            global_=global_formula.encode(self.sheet, sheet)[0] - offsets,
        )
        dataset = self._label_sites(dataset).attach_design(design, sheet)
        return dataset, self.locate_sites(dataset, diagnostics, sites)

    def extend_sheet(self, samples: TableLike | None, diagnostics: Diagnostics) -> pd.DataFrame:
        """Return the sample sheet with the columns of `samples` added or replaced."""
        if samples is None:
            return self.sheet
        columns = align_table(samples, self.samples, "sample sheet", diagnostics)
        return self.sheet.drop(columns=columns.columns, errors="ignore").join(columns)

    def locate_sites(
        self, dataset: MethylationDataset, diagnostics: Diagnostics, sites: SitesLike | None = None
    ) -> SiteIndexer:
        """Index `sites` in their order, or else all shared sites in the dataset's order.

        Raises:
            InputError: If the cohort or the dataset lacks one of `sites`, or they share none.
        """
        if sites is not None:
            cohort_rows = find_sites(sites, self.sites, "the model")
            matrix_rows = find_sites(self.sites[cohort_rows], dataset.sites, "the betas")
            return SiteIndexer(matrix_rows, cohort_rows)
        if dataset.sites.equals(self.sites):
            return SiteIndexer(np.arange(len(self.sites)), np.arange(len(self.sites)))

        cohort_rows = self.sites.get_indexer(dataset.sites)
        matrix_rows = np.flatnonzero(cohort_rows >= 0)
        if not len(matrix_rows):
            raise InputError(
                "The betas and the model share no site. The betas have "
                f"{format_name_list(dataset.sites, 3)}; the model has "
                f"{format_name_list(self.sites, 3)}."
            )
        if len(unknown_ids := dataset.sites[cohort_rows < 0]):
            diagnostics.record_warning(
                "sites_not_in_model",
                f"Excluded {len(unknown_ids):,} sites that are not in the model: "
                f"{format_name_list(unknown_ids)}.",
                item_count=len(unknown_ids),
            )
        return SiteIndexer(matrix_rows, cohort_rows[matrix_rows])

    def _label_sites(self, dataset: MethylationDataset) -> MethylationDataset:
        """Assign the cohort's site IDs to the rows of an array without IDs."""
        if dataset.matrix.labelled:
            return dataset
        if len(dataset.sites) != len(self.sites):
            raise InputError(
                f"An array without IDs is aligned by position, but it has {len(dataset.sites):,} "
                f"sites and the model {len(self.sites):,}."
            )
        matrix, raw_matrix = MatrixView(dataset.matrix), MatrixView(dataset.raw_matrix)
        matrix.sites = raw_matrix.sites = self.sites
        return replace(dataset, matrix=matrix, raw_matrix=raw_matrix)

    def _match_cell_types(
        self, table: pd.DataFrame, is_unlabeled: bool, diagnostics: Diagnostics
    ) -> pd.DataFrame:
        """Return new samples' fractions with the cohort's cell types, merged and in its order."""
        cell_types = self.cell_types
        if is_unlabeled and table.shape[1] == len(cell_types):
            table = table.set_axis(cell_types, axis=1)
        merged = None if set(cell_types) <= set(table.columns) else self.merged
        fractions = clean_fractions(table, merged, diagnostics)
        if set(fractions.columns) != set(cell_types):
            raise InputError(
                f"The model's cell types are {format_name_list(cell_types, 20)}, not "
                f"{format_name_list(fractions.columns, 20)}."
            )
        return fractions[cell_types]


def prepare_cohort(
    dataset: MethylationDataset,
    diagnostics: Diagnostics,
    *,
    cell_covariates: CovariatesLike = None,
    global_covariates: CovariatesLike = None,
    limit_to: CellTypes | None = None,
    merge_cell_types: CellTypes | None = None,
    missing_codes: MissingCodes = None,
) -> tuple[Cohort, MethylationDataset]:
    """Clean a dataset's fractions and encode its covariates. The keywords are those of `fit`.

    A dataset without fractions has one cell type, the whole tissue.

    Returns:
        The cohort, and the dataset of its samples (the complete cases) with their design.
    """
    validate_cell_type_mapping("limit_to", limit_to)
    validate_cell_type_mapping("merge_cell_types", merge_cell_types)
    table = dataset.tables.get(FRACTIONS, pd.DataFrame({WHOLE_TISSUE: 1.0}, dataset.samples))
    fractions = clean_fractions(table, merge_cell_types, diagnostics)
    dataset = dataset.select_samples(fractions.index)

    cases = read_covariates(
        [cell_covariates, global_covariates],
        dataset.matrix,
        dataset.sheet,
        diagnostics,
        missing_codes=missing_codes,
        fractions=fractions,
    )
    cell_formula, global_formula = cases.formulas
    design = build_design(
        fractions, cases.sheet, cell_formula, global_formula, limit_to, diagnostics
    )
    cohort = Cohort(
        design=design,
        sheet=cases.sheet,
        sites=dataset.sites,
        scale=dataset.scale,
        given_samples=list(dataset.input_samples),
        cell_terms=cell_formula.terms,
        global_terms=global_formula.terms,
        merged={
            name: [cell_types] if isinstance(cell_types, str) else list(cell_types)
            for name, cell_types in (merge_cell_types or {}).items()
        },
    )
    return cohort, dataset.attach_design(design, cases.sheet)


def validate_cell_type_mapping(parameter_name: str, value: CellTypes | None) -> None:
    """Raise `InputError` unless the argument is a mapping or None."""
    if value is not None and not isinstance(value, Mapping):
        raise InputError(
            Parameter(parameter_name), f" must be a dict from a name to cell types, not {value!r}."
        )
