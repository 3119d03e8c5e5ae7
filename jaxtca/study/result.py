"""`Study` and `Studies`: the results of `ewas`."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd

from jaxtca.association.associate import AssociationResult
from jaxtca.cell_type_calls.findings import Findings
from jaxtca.confounders.groupings import SampleClusters
from jaxtca.data.aliases import PathLike
from jaxtca.data.dataset import MethylationDataset
from jaxtca.engine import EngineOptions
from jaxtca.errors import InputError
from jaxtca.fractions.estimate import EstimatedFractions
from jaxtca.io.input_files import attach_input_files, track_input_files
from jaxtca.io.matrix import Matrix
from jaxtca.messages import format_name_list
from jaxtca.preprocessing.quality_control import PROMINENT_NOTE_CODES
from jaxtca.tca.model import Model

# A variable that explains a smaller proportion of a hidden factor's variance is not reported.
MIN_REPORTED_FACTOR_R_SQUARED = 0.05
_RELOAD_ADVICE = "Load it with jaxtca.load_study(directory, betas)."


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Study(Findings):
    """The study of one phenotype, as `ewas` and `load_study` return it.

    It also has the attributes and methods of `Findings`, such as `table`, `patterns` and `hits()`.

    Attributes:
        model: The fitted model.
        phenotype: The name of a column of `model.samples`, or a Series by sample.
        groups: By sample: the phenotype's level or, for a number, its tertile.
        composition: By cell type: its mean fraction in each group, and the phenotype's effect.
        factors: Samples × the hidden factors that were adjusted for.
        factor_decisions: One row for each hidden factor that correlates with the phenotype: the
            `decision` on it, whether it was `adjusted` for, and the evidence.
        factor_links: Variables × hidden factors: the proportion of variance that each explains.
        cell_type_correlation: The correlation over sites of the cell types' mean methylation, which
            defines the groups of related cell types.
        sheet_columns: The columns of the sheet that hold the phenotype and the clusters, and those
            that decided a hidden factor.
        estimated: The fractions and their goodness of fit, if they were estimated from a reference.
        qc: The quality control of each array, if the study started from arrays.
        temporary_directory: If it started from IDAT files: where their betas are until `save`.

    Example:
        >>> study.composition.shape[0], len(study.groups)
        (3, 120)
    """

    model: Model
    phenotype: str | pd.Series
    groups: pd.Series
    composition: pd.DataFrame
    factors: pd.DataFrame
    factor_decisions: pd.DataFrame
    factor_links: pd.DataFrame
    cell_type_correlation: np.ndarray
    sheet_columns: list[str]
    estimated: EstimatedFractions | None
    # A study that `load_study` read without its betas has no dataset. If its directory has no
    # design file, it has no association either.
    _association: AssociationResult | None
    _dataset: MethylationDataset | None
    qc: pd.DataFrame | None = None
    temporary_directory: Path | None = None

    @property
    def association(self) -> AssociationResult:
        """The test, with its design, and each site's effects and their covariance."""
        if self._association is None:
            raise InputError(
                "This study was saved without its design, which must be estimated from its betas. "
                + _RELOAD_ADVICE
            )
        return self._association

    @cached_property
    def dataset(self) -> MethylationDataset:
        """The open matrix and its tables, for the samples that were tested."""
        return self._require_dataset().select_samples(self.association.hypothesis.phenotype.index)

    @property
    def betas(self) -> Matrix:
        """The open matrix of all fitted samples, on its original scale, as `tensor` takes it."""
        return self._require_dataset().raw_matrix

    def _require_dataset(self) -> MethylationDataset:
        if self._dataset is None:
            raise InputError(f"This study was loaded without its betas. {_RELOAD_ADVICE}")
        return self._dataset

    def __post_init__(self) -> None:
        for table in (self.groups, self.factors):
            attach_input_files(table)

    @property
    def clusters(self) -> SampleClusters:
        """The groupings of dependent samples that the tests account for."""
        return self.association.clusters

    @track_input_files
    def save(
        self,
        output_directory: PathLike,
        *,
        overwrite: bool = False,
        format: str | None = None,
        **options: Unpack[EngineOptions],
    ) -> None:
        """Write the directory that `jaxtca ewas` writes, atomically, for `jaxtca.load_study`.

        It holds the tables, the summary for `meta`, the model, the design of the test, the report
        and, if the sites have positions, the regions. A study of IDAT files also has their betas.

        Args:
            output_directory: The directory to create.
            overwrite: Whether an earlier study's directory may be replaced.
            format: Also write the associations as text: "csv", "csv.gz", "tsv" or "tsv.gz".
            **options: The keywords of `jaxtca.engine.Engine`, for the search for regions.

        Raises:
            InputError: If `output_directory` exists and may not be replaced, `format` is unknown,
                or the study was loaded without its betas, which the report needs.

        Example:
            >>> study.save("results")
            >>> jaxtca.load_study("results").name
            'disease'
        """
        _save_result(self, output_directory, overwrite, format, options)

    def format_summary_lines(self) -> list[str]:
        """Format the summary that `repr` shows, with flags, clusters and latent factors.

        Returns:
            The lines, without line terminators.
        """
        lines = super().format_summary_lines()
        # These come before the findings, which they may invalidate.
        lines[1:1] = [note for note in self.notes if note.code in PROMINENT_NOTE_CODES]
        shifted_cell_types = self.composition.index[self.composition["q"] <= self.fdr]
        if len(shifted_cell_types):
            lines.append(f"fractions that change with it: {', '.join(shifted_cell_types)}")
        if flagged_count := (self.table["hit"] & self.table["flag"].notna()).sum():
            lines.append(f"hits with a flag: {flagged_count:,}")
        if self._association is not None:
            lines.append(f"clusters allowed for: {self.clusters}")
            if pairs := [" = ".join(pair) for pair in self.clusters.near_identical]:
                lines.append(f"near-identical samples: {format_name_list(pairs)}")
        factor_line = f"hidden factors adjusted for: {self.factors.shape[1] or 'none'}"
        if (max_r_squared := self.factor_links.iloc[0].max()) >= MIN_REPORTED_FACTOR_R_SQUARED:
            factor_line += f" ({self.name} explains up to {max_r_squared:.0%} of one)"
        lines.append(factor_line)
        if len(self.factor_decisions):
            counts = self.factor_decisions["decision"].value_counts()
            listed = ", ".join(f"{count} {decision}" for decision, count in counts.items())
            lines.append(f"hidden factors that correlate with it: {listed}")
        return lines


class Studies(dict[str, Study]):
    """The studies of a list of phenotypes, by name. They share one fit.

    Example:
        >>> studies = jaxtca.Studies(disease=study)
        >>> studies["disease"] is study
        True
    """

    def overview(self) -> pd.DataFrame:
        """Compare the studies in one table.

        Returns:
            By phenotype: the number of `samples`, the number of `sites` tested, the `inflation`,
            the number of `hits`, and how many of those are `called` in a cell type.

        Example:
            >>> list(jaxtca.Studies(disease=study).overview())
            ['samples', 'sites', 'inflation', 'hits', 'called']
        """
        rows = {}
        for name, study in self.items():
            table = study.table
            is_called = table[[f"called_{cell_type}" for cell_type in study.cell_types]]
            rows[name] = {
                "samples": len(study.groups),
                "sites": table["p_any"].count(),
                "inflation": table.attrs["inflation"]["any"],
                "hits": table["hit"].sum(),
                "called": is_called.any(axis=1).sum(),
            }
        return pd.DataFrame.from_dict(rows, "index").rename_axis("phenotype")

    @track_input_files
    def save(
        self,
        output_directory: PathLike,
        *,
        overwrite: bool = False,
        format: str | None = None,
        **options: Unpack[EngineOptions],
    ) -> None:
        """Write one subdirectory per study, as `Study.save` does, and `phenotypes.csv`.

        That table is the `overview`, with each study's subdirectory in the column `folder`.

        Args:
            output_directory: The directory to create.
            overwrite: As for `Study.save`.
            format: As for `Study.save`.
            **options: As for `Study.save`.

        Raises:
            InputError: As for `Study.save`.

        Example:
            >>> jaxtca.Studies(disease=study).save("all_results")
            >>> list(jaxtca.load_study("all_results"))
            ['disease']
        """
        _save_result(self, output_directory, overwrite, format, options)

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.values()))


def _save_result(
    result: Study | Studies,
    output_directory: PathLike,
    overwrite: bool,
    text_format: str | None,
    engine_options: EngineOptions,
) -> None:
    # The directory includes the regions and the report, whose packages import this one. This
    # deferred import is the only exception to the layering.
    from jaxtca.study_writer import write_study_directory

    write_study_directory(result, output_directory, overwrite, text_format, engine_options)
