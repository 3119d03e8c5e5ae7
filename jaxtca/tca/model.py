"""`Model`, a fitted TCA model, and `load`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from math import comb
from typing import Self

import numpy as np
import pandas as pd

from jaxtca.data.aliases import BetasLike, MissingCodes, PathLike, Scale, SitesLike, TableLike
from jaxtca.data.cohort import SiteIndexer
from jaxtca.data.covariate_basis import compute_mean_and_std
from jaxtca.data.dataset import MethylationDataset
from jaxtca.data.design import Design
from jaxtca.data.lookup import find_column
from jaxtca.data.sample_sheet.formulas import CovariateFormula
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.io.input_files import attach_input_files, track_input_files
from jaxtca.tca.agreement import select_agreement_rows, validate_agreement
from jaxtca.tca.model_contents import ModelContents
from jaxtca.tca.model_file import read_model_file, write_model_file
from jaxtca.tca.posterior import SampleDesignArrays, SiteParameters


@dataclass(frozen=True, repr=False, eq=False)
class Model(ModelContents):
    """A fitted TCA model, as `fit` returns it.

    All parameters of a site whose status is not "ok" are NaN.

    Attributes:
        mu: Sites × cell types: the mean methylation where all covariates are zero.
        sigma: Sites × cell types: the standard deviation of methylation between samples.
        common_sigma: Sites × cell types: the part of `sigma` that is due to a term common to all
            cell types of one sample. The covariance of two types is the product of their values.
        gamma: Sites × (cell covariate, cell type): the effects of the cell covariates.
            `gamma["age"]` has the shape of `mu`.
        delta: Sites × global covariates: their effects on the bulk value.
        tau: The standard deviation of the measurement noise.
        log_likelihood: By site.
        status: By site: "ok", or the reason why the site has no fit.
        cohort: The samples, their design and their sample sheet.
        refit: The details of refitting the fractions, or None if they were not refitted.
        method: "shrunk" or "ml".
        notes: The diagnostics: what was corrected or excluded.
        provenance: The versions and options that produced the model.

    Example:
        >>> model.mu.shape, model.gamma["age"].shape
        ((200, 3), (200, 3))
    """

    def __post_init__(self) -> None:
        for table in (self.samples, self.fractions):
            attach_input_files(table)

    @cached_property
    def covariance(self) -> pd.Series:
        """By site: the covariance between two cell types of one sample, averaged over all pairs."""
        values = self.common_sigma.to_numpy()
        k = values.shape[1]
        sums = (values[:, 1:] * values.cumsum(axis=1)[:, :-1]).sum(axis=1) + 0 * values[:, 0]
        return pd.Series(sums / max(comb(k, 2), 1), self.mu.index, name="covariance")

    @property
    def fractions(self) -> pd.DataFrame:
        """Samples × cell types, as fitted: corrected, merged and refitted."""
        return self.design.fractions

    @property
    def samples(self) -> pd.DataFrame:
        """The sample sheet, for the samples that were fitted."""
        return self.cohort.sheet

    @property
    def design(self) -> Design:
        """The fractions and encoded covariates, including those dropped as redundant."""
        return self.cohort.design

    @property
    def scale(self) -> Scale:
        """The scale of the matrix that was fitted: "beta", "m", "percent" or "unbounded"."""
        return self.cohort.scale

    def __repr__(self) -> str:
        status_counts = self.status.value_counts().items()
        statuses = ", ".join(f"{count:,} {status}" for status, count in status_counts)
        return (
            f"<TCA model, method={self.method!r}: {len(self.mu):,} sites ({statuses}) × "
            f"{len(self.fractions):,} samples, tau={self.tau:.3g}\n"
            f"  cell types: {', '.join(self.mu.columns)}\n"
            f"  cell covariates: {' + '.join(self.cohort.cell_terms) or 'none'}\n"
            f"  global covariates: {' + '.join(self.cohort.global_terms) or 'none'}>"
        )

    @track_input_files
    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model to one file, atomically, for `jaxtca.load`.

        The file includes the fractions and the whole sample sheet; see `trim_sheet`.

        Args:
            path: The file to write.
            overwrite: Whether an existing file may be replaced.

        Raises:
            InputError: If `path` exists and may not be replaced.

        Example:
            >>> model.save("age.model")
            >>> jaxtca.load("age.model").tau == model.tau
            True
        """
        write_model_file(self, path, overwrite)

    def trim_sheet(self, keep: str | Iterable[str] = ()) -> Self:
        """Remove the columns of the sample sheet that the covariates do not use.

        Args:
            keep: Further columns to keep, such as phenotypes to test later.

        Returns:
            A copy of the model with the smaller sheet.

        Raises:
            InputError: If a name in `keep` is not a column of the sheet.

        Example:
            >>> list(model.trim_sheet("disease").samples)
            ['disease', 'age']
        """
        sheet = self.samples
        formula = CovariateFormula(self.cohort.cell_terms + self.cohort.global_terms, sheet)
        names = [keep] if isinstance(keep, str) else keep
        columns = formula.variables + [find_column(sheet, name, "name").name for name in names]
        cohort = replace(self.cohort, sheet=sheet.loc[:, sheet.columns.isin(columns)])
        return replace(self, cohort=cohort)

    def open_dataset(
        self, betas: BetasLike, diagnostics: Diagnostics, sites: SitesLike | None = None
    ) -> tuple[MethylationDataset, SiteIndexer]:
        """Open a matrix as `Cohort.open_dataset` does, and check that it agrees with the fit.

        Args:
            betas: The matrix that the model was fitted to.
            diagnostics: The collector of corrections and exclusions.
            sites: The sites to index. By default, all that the matrix and the model share.

        Returns:
            The dataset, and the indices of `sites` in it and in the model.

        Raises:
            InputError: If `betas` is invalid, or the model does not describe it.
        """
        dataset, indexer = self.cohort.open_dataset(betas, diagnostics, sites)
        self._validate_agreement(dataset, indexer, len(self.fractions))
        return dataset, indexer

    def open_new_samples(
        self,
        betas: BetasLike,
        fractions: TableLike,
        samples: TableLike | None,
        diagnostics: Diagnostics,
        sites: SitesLike | None,
        missing_codes: MissingCodes,
    ) -> tuple[MethylationDataset, SiteIndexer]:
        """Open samples that were not fitted, and check that they agree with the fit.

        Args:
            betas: The new samples' matrix.
            fractions: Their fractions of the model's cell types.
            samples: Their sample sheet, with the model's covariates.
            diagnostics: The collector of corrections and exclusions.
            sites: The sites to index, or None for all that the matrix and the model share.
            missing_codes: As for `fit`.

        Returns:
            The dataset, and the indices of `sites` in it and in the model.

        Raises:
            InputError: If an input is invalid, or the model does not describe `betas`.
        """
        dataset, indexer = self.cohort.open_new_samples(
            betas, fractions, samples, diagnostics, sites, missing_codes=missing_codes
        )
        self._validate_agreement(dataset, indexer, None)
        return dataset, indexer

    def build_arrays(
        self, design: Design, site_rows: np.ndarray
    ) -> tuple[SampleDesignArrays, SiteParameters]:
        """Return the arrays that block functions take, for these samples and rows of the model.

        Covariates are standardised as in the fit, which avoids cancellation in float32. `mu` is
        then the result of `compute_mean_methylation`.

        Args:
            design: The samples' fractions and encoded covariates.
            site_rows: Row indices into `mu`.

        Returns:
            The arrays by sample, and the parameters by site.
        """
        cell_names = self.gamma.columns.unique("covariate")
        global_names = self.delta.columns
        cell_means, cell_stds = compute_mean_and_std(self.design.cell[cell_names])
        global_means, global_stds = compute_mean_and_std(self.design.global_[global_names])
        cell_values = design.cell[cell_names].to_numpy(float)
        global_values = design.global_[global_names].to_numpy(float)
        samples = SampleDesignArrays(
            fractions=design.fractions.to_numpy(),
            cell_covariates=(cell_values - cell_means) / cell_stds,
            global_covariates=(global_values - global_means) / global_stds,
            tau=np.asarray(self.tau),
        )
        gamma_shape = len(site_rows), len(cell_names), self.mu.shape[1]
        gamma = self.gamma.to_numpy()[site_rows].reshape(gamma_shape)
        sigma = self.sigma.to_numpy()[site_rows]
        parameters = SiteParameters(
            mu=self.compute_mean_methylation(site_rows),
            sigma=sigma,
            gamma=gamma * cell_stds[:, None],
            delta=self.delta.to_numpy()[site_rows] * global_stds,
            common_sigma=np.minimum(self.common_sigma.to_numpy()[site_rows], sigma),
        )
        return samples, parameters

    def compute_mean_methylation(self, site_rows: np.ndarray) -> np.ndarray:
        """Compute the methylation at the means of all covariates.

        Args:
            site_rows: Row indices into `mu`.

        Returns:
            An array of sites × cell types.
        """
        cell_names = self.gamma.columns.unique("covariate")
        cell_means = compute_mean_and_std(self.design.cell[cell_names])[0]
        gamma_weights = np.kron(cell_means[:, None], np.eye(self.mu.shape[1]))
        means = self.mu.to_numpy()[site_rows] + self.gamma.to_numpy()[site_rows] @ gamma_weights
        return means + self.compute_global_offset(site_rows)[:, None]

    def compute_global_offset(self, site_rows: np.ndarray) -> np.ndarray:
        """Compute the effect of the global covariates at their means.

        Args:
            site_rows: Row indices into `mu`.

        Returns:
            One offset for each of `site_rows`.
        """
        global_means = self.design.global_[self.delta.columns].mean().to_numpy()
        return self.delta.to_numpy()[site_rows] @ global_means

    def _validate_agreement(
        self, dataset: MethylationDataset, indexer: SiteIndexer, fitted_sample_count: int | None
    ) -> None:
        rows = select_agreement_rows(len(dataset.sites), indexer.matrix_rows)
        model_rows = rows
        if not dataset.sites.equals(self.cohort.sites):
            model_rows = self.cohort.sites.get_indexer(dataset.sites[rows])
        is_in_model = model_rows >= 0
        samples, parameters = self.build_arrays(dataset.design, model_rows[is_in_model])
        values = dataset.matrix.read(rows[is_in_model])
        validate_agreement(values, samples, parameters, fitted_sample_count)


def validate_model(model: object) -> Model:
    """Return the argument if it is a `Model`, or raise `InputError`."""
    if not isinstance(model, Model):
        raise InputError(
            "The model must be what jaxtca.fit or jaxtca.load returns, or a study's .model, "
            f"not a {type(model).__name__}."
        )
    return model


@track_input_files
def load(path: PathLike) -> Model:
    """Read a model that `Model.save` wrote, in this or any earlier release.

    Args:
        path: The model file, such as `model` in an output directory of `jaxtca ewas`.

    Returns:
        The model, with its fractions and sample sheet.

    Raises:
        InputError: If the file is not a model, is damaged, or has a newer format version.

    Example:
        >>> model.save("saved.model")
        >>> jaxtca.load("saved.model").mu.shape
        (200, 3)
    """
    return read_model_file(path, Model)
