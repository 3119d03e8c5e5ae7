"""Collect what the search for regions needs from a study, in memory or saved."""

import os
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
import pandas as pd

from jaxtca.association.associate import AssociationResult
from jaxtca.association.effects import CellTypeEffects
from jaxtca.cell_type_calls.findings import ANNOTATION_COLUMNS
from jaxtca.cell_type_calls.pattern_prior import PatternPrior
from jaxtca.data.aliases import BetasLike, PathLike
from jaxtca.data.lookup import find_sites
from jaxtca.data.site_annotations import find_site_annotations
from jaxtca.data.site_mask import select_unmasked_sites
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine, EngineOptions
from jaxtca.errors import InputError
from jaxtca.io.genome_builds import Genome, validate_recorded_genome
from jaxtca.io.matrix import Matrix
from jaxtca.messages import Parameter
from jaxtca.study.loading import attach_dataset, read_study_directory, validate_study_directory
from jaxtca.study.result import Study
from jaxtca.study.summary import PhenotypeCoding, get_phenotype_coding


class RegionSearchInputs(NamedTuple):
    """A study's results and design, with its open matrix.

    Attributes:
        table: By site: the bulk test, chromosome and position.
        effects: By site: the effects in cell types, with their covariance.
        association: The phenotype's test, of which the search uses the design.
        matrix: Sites × the samples that were tested.
        rows: For each site of `table`, its row in `matrix`.
        prior: The study's prior over patterns of cell types.
        fdr: The false discovery rate of the calls.
    """

    table: pd.DataFrame
    effects: CellTypeEffects
    association: AssociationResult
    matrix: Matrix
    rows: np.ndarray
    prior: PatternPrior
    fdr: float

    @property
    def coding(self) -> PhenotypeCoding:
        """The encoding of the phenotype, which names the effect columns."""
        return get_phenotype_coding(self.association)


def prepare_region_inputs(
    study: Study | PathLike,
    betas: BetasLike | None,
    site_table: pd.DataFrame | PathLike | None,
    genome: Genome | None = None,
    keep_masked: bool = False,
    **options: Unpack[EngineOptions],
) -> RegionSearchInputs:
    """Open the study with its matrix and positions. The arguments are those of `regions`."""
    study = _open_study(study, betas, Engine(**options))
    table = study.table
    if site_table is None and "position" in table:
        validate_recorded_genome(table.attrs["provenance"]["options"].get("genome"), genome)
    elif (
        annotations := find_site_annotations(site_table, table.index, Diagnostics(), genome)
    ) is not None:
        # The search skips a site without a position.
        annotations = annotations[select_unmasked_sites(annotations, keep_masked, Diagnostics())]
        table = annotations.reindex(table.index).join(
            table.drop(columns=list(ANNOTATION_COLUMNS), errors="ignore")
        )
    if "position" not in table:
        raise InputError("Regions need each site's position. Pass a ", Parameter("site_table"), ".")
    matrix = study.dataset.matrix
    rows = find_sites(study.table.index, matrix.sites, "the betas")
    association = study.association
    return RegionSearchInputs(
        table, association.effects, association, matrix, rows, study.prior, study.fdr
    )


def _open_study(study: Study | PathLike, betas: BetasLike | None, engine: Engine) -> Study:
    """Return the study with a dataset: that of `betas`, if they are given."""
    if isinstance(study, Study):
        if betas is None:
            return study
        dataset, _ = study.model.open_dataset(betas, Diagnostics(quiet=True), study.table.index)
        return attach_dataset(study, dataset)
    if not isinstance(study, str | os.PathLike):
        raise InputError(
            "Regions need one study from ewas, or its directory, because they use its samples' "
            "residuals."
        )
    directory = Path(study).expanduser()
    validate_study_directory(directory)
    if betas is None:
        raise InputError(
            "The regions of a saved study need the study's betas too. If ewas had a site table, "
            "the directory already has regions.csv."
        )
    return read_study_directory(directory, betas, engine)
