"""`associate`: test a phenotype as a cause of methylation in cell types (X given Y)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import call
from typing import Any, Literal, Unpack

import numpy as np
import pandas as pd

from jaxtca.association.effects import AlternativeTest, CellTypeEffects
from jaxtca.association.hypothesis import AssociationHypothesis
from jaxtca.association.options import AssociationOptions
from jaxtca.association.phenotype_result import PhenotypeResult, build_scan_tasks
from jaxtca.association.prepared_test import PreparedTest, assign_reference_levels, prepare_test
from jaxtca.association.scan import ScanSites, scan_sites
from jaxtca.association.whitened_design import WhitenedDesign
from jaxtca.concurrency import map_on_cores
from jaxtca.confounders.clusters import SUBSAMPLE_SITE_COUNT, ClusterSpec
from jaxtca.confounders.groupings import SampleClusters
from jaxtca.confounders.hidden_factors import FactorSelection, HiddenFactors
from jaxtca.confounders.latent_factors import LatentFactorCount
from jaxtca.data.aliases import BetasLike, MissingCodes, PhenotypeLike, SitesLike, TableLike
from jaxtca.data.dataset import MethylationDataset
from jaxtca.data.phenotype import Phenotype
from jaxtca.data.result_metadata import build_result_metadata, redact_metadata
from jaxtca.diagnostics import Diagnostic, Diagnostics
from jaxtca.engine import Engine, EngineOptions, select_random_sites
from jaxtca.errors import InputError
from jaxtca.io.input_files import track_input_files
from jaxtca.messages import format_name_list
from jaxtca.tca.model import Model, validate_model


@dataclass(frozen=True, repr=False, eq=False)
class AssociationResult:
    """The test of one phenotype, with its design.

    Attributes:
        table: One row per site, as `associate` returns it.
        effects: The effects by cell type, with their covariance.
        outcome: The parsed phenotype.
        hypothesis: The phenotype's columns and the design, for the samples that were tested.
        clusters: The groupings of dependent samples that the test accounts for.
        hidden_factors: All hidden factors, and the decisions on them.
        alternatives: The tests of the "direct" and the "total" effect. One that is absent equals
            the main test.
        whitened_design: The whitened design of those samples, which the block functions take.
        notes: The diagnostics. Unlike those in the table's `attrs`, they include sample IDs.
    """

    table: pd.DataFrame
    effects: CellTypeEffects
    outcome: Phenotype
    hypothesis: AssociationHypothesis
    clusters: SampleClusters
    hidden_factors: HiddenFactors
    alternatives: dict[FactorSelection, AlternativeTest]
    whitened_design: WhitenedDesign
    notes: list[Diagnostic]

    @property
    def factors(self) -> pd.DataFrame:
        """Samples × the hidden factors that were adjusted for."""
        return self.hidden_factors.select_factors()


@track_input_files
def associate(
    model: Model,
    betas: BetasLike,
    phenotype: PhenotypeLike | Sequence[str | pd.Series],
    *,
    scope: Literal["cell", "global"] = "cell",
    cell_types: str | Sequence[str] | None = None,
    reference: str | None = None,
    samples: TableLike | None = None,
    sites: SitesLike | None = None,
    clusters: ClusterSpec = "auto",
    hidden_factors: LatentFactorCount = "auto",
    missing_codes: MissingCodes = None,
    permutations: int = 0,
    seed: int = 0,
    **options: Unpack[EngineOptions],
) -> pd.DataFrame | dict[str, pd.DataFrame]:
    """Test a phenotype for an effect on each site's methylation, in bulk and by cell type.

    The test uses the model's fractions and other covariates, but not its fitted parameters. The
    result is the same whether or not the phenotype was among the covariates.

    Args:
        model: The result of `fit` or `load`.
        betas: Sites × samples.
        phenotype: A column of the sample sheet, or a Series by sample, of numbers or levels. "a:b"
            is an interaction. A list of phenotypes is tested in one pass over the betas.
        scope: "cell" for an effect in each cell type, or "global" for one on the bulk value.
        cell_types: The cell types in which effects are allowed. By default, all.
        reference: The level that the others are compared with, in each phenotype that has it.
        samples: A sample sheet with columns that the model's sheet lacks.
        sites: The IDs of the sites to report. By default, all.
        clusters: Columns of the sheet that group dependent samples, such as the person and the
            chip. "auto" detects them, and None treats all samples as independent.
        hidden_factors: The number of unrecorded factors to adjust for. "auto" estimates it, and
            omits those that the evidence shows to be effects of the phenotype.
        missing_codes: Values of the phenotype that encode "missing".
        permutations: The number of permuted phenotypes to test as well. They yield the columns
            `perm_p_<test>` and `attrs["calibration"]`.
        seed: The seed of the permutations.
        **options: The keywords of `jaxtca.engine.Engine`, such as `precision` and `device`.

    Returns:
        A table with one row per site, in which `q_any` determines the hits. For a list of
        phenotypes, a dict of such tables by name.

    Raises:
        InputError: If an option is invalid, or the phenotype is unknown, constant or collinear
            with the covariates.

    Example:
        >>> table = jaxtca.associate(model, cohort.betas, "disease")
        >>> len(table), "q_any" in table
        (200, True)
    """
    is_list = is_phenotype_list(phenotype)
    results = compute_associations(
        model,
        betas,
        list(phenotype) if is_list else [phenotype],
        scope=scope,
        cell_types=cell_types,
        reference=reference,
        samples=samples,
        sites=sites,
        clusters=clusters,
        hidden_factors=hidden_factors,
        missing_codes=missing_codes,
        permutations=permutations,
        seed=seed,
        covariances=False,
        **options,
    )
    if is_list:
        return {result.outcome.name: result.table for result in results}
    return results[0].table


def is_phenotype_list(phenotype: object) -> bool:
    """Return whether this lists phenotypes. One phenotype's levels by sample would repeat."""
    if not isinstance(phenotype, list | tuple) or not phenotype:
        return False
    names = [item for item in phenotype if not isinstance(item, pd.Series)]
    return all(isinstance(name, str) for name in names) and len(set(names)) == len(names)


def compute_associations(
    model: Model,
    betas: BetasLike,
    phenotypes: Sequence[PhenotypeLike],
    *,
    samples: TableLike | None = None,
    **keywords: Any,
) -> list[AssociationResult]:
    """Open the betas and test the phenotypes as `associate` does, but return the full results.

    `keywords` are the fields of `AssociationOptions` and the keywords of `Engine`.
    """
    engine_keys = keywords.keys() & EngineOptions.__annotations__.keys()
    engine = Engine(**{key: keywords.pop(key) for key in engine_keys})
    cohort = validate_model(model).cohort
    options = AssociationOptions(**keywords)
    options.resolve_tested_cell_types(cohort.cell_types)  # raises before the betas are read
    diagnostics = Diagnostics()
    dataset, _ = cohort.open_dataset(betas, diagnostics)
    return associate_dataset(model, dataset, phenotypes, options, engine, diagnostics, samples)


def associate_dataset(
    model: Model,
    dataset: MethylationDataset,
    phenotypes: Sequence[PhenotypeLike],
    options: AssociationOptions,
    engine: Engine,
    diagnostics: Diagnostics,
    samples: TableLike | None = None,
) -> list[AssociationResult]:
    """Test the phenotypes in one pass over a validated dataset that has the model's design.

    Each result's notes are those of `diagnostics`, followed by its phenotype's own. `samples` adds
    columns to the model's sample sheet.
    """
    cohort = model.cohort
    cell_types = options.resolve_tested_cell_types(cohort.cell_types)
    is_fitted = model.status.eq("ok").to_numpy()
    # Nuisance parameters are estimated from all fitted sites, so `sites` changes no p-value.
    indexer = cohort.locate_sites(dataset, diagnostics)
    fitted_rows = indexer.matrix_rows[is_fitted[indexer.cohort_rows]]
    subsample_rows = select_random_sites(dataset.sites, SUBSAMPLE_SITE_COUNT, among=fitted_rows)
    if options.sites is not None:
        indexer = cohort.locate_sites(dataset, diagnostics, options.sites)
    site_subsample = dataset.matrix.read_scattered(subsample_rows)
    sheet = cohort.extend_sheet(samples, diagnostics)
    tests = _prepare_tests(phenotypes, dataset, sheet, site_subsample, cell_types, options)

    # Many matrices have no missing value, and the program that assumes none is faster.
    has_missing = bool(np.isnan(site_subsample).any() or model.status.eq("too_few_samples").any())
    sites = ScanSites(dataset.matrix, indexer.matrix_rows, ~is_fitted[indexer.cohort_rows])
    tasks_by_test = [build_scan_tasks(test, has_missing, options.covariances) for test in tests]
    scan_results = scan_sites(engine, sites, [task for tasks in tasks_by_test for task in tasks])
    fit_status = model.status.iloc[indexer.cohort_rows]
    results = []
    for test, tasks in zip(tests, tasks_by_test, strict=True):
        test_results = [scan_results.pop(0) for _ in tasks]
        phenotype_result = PhenotypeResult(test, test_results, sites, fit_status)
        permuted = phenotype_result.run_permutations(engine, options.permutations, options.seed)
        table, effects = phenotype_result.build_table(permuted)
        clusters = options.clusters
        metadata = build_result_metadata(
            "associate",
            [*diagnostics, *test.diagnostics],
            engine,
            phenotype=test.outcome.name,
            reference=test.outcome.reference,
            scope=options.scope,
            cell_types=cell_types,
            clusters=clusters if clusters is None or isinstance(clusters, str) else list(clusters),
            hidden_factors=options.hidden_factors,
            permutations=options.permutations,
            seed=options.seed,
            model=model.provenance,
        )
        table.attrs |= redact_metadata(metadata)
        results.append(
            AssociationResult(
                table=table,
                effects=effects,
                outcome=test.outcome,
                hypothesis=test.hypothesis,
                clusters=test.clusters,
                hidden_factors=test.hidden_factors,
                alternatives=phenotype_result.build_alternatives(),
                whitened_design=test.nuisance_estimates[0].whitened_design,
                notes=metadata["notes"],
            )
        )
    return results


def _prepare_tests(
    phenotypes: Sequence[PhenotypeLike],
    dataset: MethylationDataset,
    sheet: pd.DataFrame,
    site_subsample: np.ndarray,
    cell_types: list[str],
    options: AssociationOptions,
) -> list[PreparedTest]:
    """Prepare the phenotypes' tests in parallel, and check that their names are distinct."""
    prepare_phenotype = partial(
        prepare_test,
        dataset=dataset,
        sheet=sheet,
        site_subsample=site_subsample,
        cell_types=cell_types,
        clusters=options.clusters,
        hidden_factors=options.hidden_factors,
        saved_factors=options.saved_factors,
        missing_codes=options.missing_codes,
    )
    levels = assign_reference_levels(phenotypes, options.reference, sheet, options.missing_codes)
    # Each `Diagnostics` is created on this thread, where it finds an enclosing analysis's.
    jobs = [
        partial(prepare_phenotype, phenotype, level, Diagnostics())
        for phenotype, level in zip(phenotypes, levels, strict=True)
    ]
    tests = map_on_cores(call, jobs)
    names = pd.Index([test.outcome.name for test in tests])
    if names.has_duplicates:
        raise InputError(
            f"Phenotypes need names of their own: {format_name_list(names[names.duplicated()])}."
        )
    return tests
