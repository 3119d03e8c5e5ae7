"""`ewas`: a whole study, from betas to calls in cell types."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd

from jaxtca import datasets
from jaxtca.association.associate import associate_dataset, is_phenotype_list
from jaxtca.association.options import AssociationOptions
from jaxtca.cell_type_calls.findings import validate_fdr
from jaxtca.confounders.clusters import ClusterSpec
from jaxtca.confounders.latent_factors import LatentFactorCount
from jaxtca.data.aliases import (
    BetasLike,
    CellTypes,
    CovariatesLike,
    MissingCodes,
    PathLike,
    PhenotypeLike,
    Scale,
    SitesLike,
    TableLike,
)
from jaxtca.data.covariates import collect_covariate_terms
from jaxtca.data.dataset import (
    FRACTIONS,
    NO_FRACTIONS,
    MethylationDataset,
    align_dataset,
    is_whole_tissue,
)
from jaxtca.data.platform_hint import record_platform_hint
from jaxtca.data.sample_sheet.formulas import CovariateFormula
from jaxtca.data.site_annotations import get_genome
from jaxtca.data.site_mask import record_masked_sites
from jaxtca.data.subsets import (
    ChromosomesLike,
    SubsetLike,
    build_sample_mask,
    resolve_site_selection,
)
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine, EngineOptions
from jaxtca.errors import InputError
from jaxtca.fractions.estimate import (
    DeconvolutionMethod,
    deconvolve_dataset,
    validate_deconvolution_method,
)
from jaxtca.fractions.refactor import RefactorOptions, refactor_dataset
from jaxtca.fractions.reference import ReferenceLike, is_panel_name
from jaxtca.io.genome_builds import Genome
from jaxtca.io.input_files import track_input_files
from jaxtca.messages import Parameter, format_name_list
from jaxtca.preprocessing.result import PreprocessedArrays
from jaxtca.study.array_input import join_fractions, open_array_input
from jaxtca.study.assembly import StudyContext, assemble_study
from jaxtca.study.masking import (
    add_mask_flags,
    mask_model_sites,
    split_site_mask,
)
from jaxtca.study.phenotypes import parse_study_phenotypes, validate_cluster_columns
from jaxtca.study.result import Studies, Study
from jaxtca.tca.estimation import FitMethod
from jaxtca.tca.fit import FitOptions, fit_dataset


class StudyOptions(EngineOptions, total=False):
    """The keywords that `ewas` passes on to the fit and to the engine."""

    method: FitMethod
    tau: float | None
    constrain_mu: bool
    refit_fractions: bool
    refit_sites: SitesLike | None
    limit_to: CellTypes | None


@track_input_files
def ewas(
    betas: BetasLike | PreprocessedArrays,
    fractions: TableLike | None = None,
    samples: TableLike | None = None,
    *,
    phenotype: PhenotypeLike | Sequence[str | pd.Series],
    reference: ReferenceLike | None = None,
    fractions_method: DeconvolutionMethod = "auto",
    allow_poor_fit: bool = False,
    merge_cell_types: CellTypes | None = None,
    cell_covariates: CovariatesLike = None,
    global_covariates: CovariatesLike = None,
    refactor_components: int = 0,
    reference_level: str | None = None,
    clusters: ClusterSpec = "auto",
    hidden_factors: LatentFactorCount = "auto",
    fdr: float = 0.05,
    site_table: pd.DataFrame | PathLike | None = None,
    genome: Genome | None = None,
    keep_masked: bool = False,
    platform: PathLike = "auto",
    sites: SitesLike | PathLike | None = None,
    exclude_sites: SitesLike | PathLike | None = None,
    exclude_chromosomes: ChromosomesLike | None = None,
    subset: SubsetLike | None = None,
    scale: Scale = "beta",
    missing_codes: MissingCodes = None,
    seed: int = 0,
    **options: Unpack[StudyOptions],
) -> Study | Studies:
    """Fit the model, find the sites that a phenotype changes, and call the cell types at each.

    Args:
        betas: Sites × samples: a DataFrame, an array, a path, or the result of `open_matrix`. Or
            arrays: a directory of IDAT files, or the result or directory of `preprocess_idats`.
        fractions: Samples × cell types. Pass either these or a `reference`. "none" treats the
            tissue as one cell type, which does not adjust for composition.
        samples: The sample sheet. By default, the one stored with the betas.
        phenotype: A column of the sheet, an interaction such as "disease:sex", or a Series by
            sample. A list of these is tested in one pass over the betas.
        reference: The name of a panel, or a table, from which the fractions are estimated.
        fractions_method: The `method` of `estimate_fractions`.
        allow_poor_fit: As for `estimate_fractions`.
        merge_cell_types: As for `fit`.
        cell_covariates: As for `fit`.
        global_covariates: As for `fit`.
        refactor_components: The number of ReFACTor components to add to the global covariates.
        reference_level: The level of the phenotype that the others are compared with.
        clusters: As for `associate`.
        hidden_factors: As for `associate`.
        fdr: The false discovery rate of the hits, and that of the calls.
        site_table: A platform such as "EPICv2", whose annotation is downloaded on first use; an
            Illumina manifest; or any table of positions or genes by site. By default the platform
            of arrays, or the positions in site IDs such as chr22:17062614.
        genome: The genome build, "hg19" or "hg38". It selects the positions of a manifest that has
            both, and a table in another build is rejected. By default it is detected.
        keep_masked: Also test the sites that `site_table` masks, so that they can be hits.
        platform: For IDAT files, as for `preprocess_idats`.
        sites: The sites to test, as IDs or a file of IDs. The others still inform the adjustments.
        exclude_sites: Sites to exclude from every step but the estimation of fractions.
        exclude_chromosomes: Chromosomes to exclude likewise, such as `["X", "Y"]`. This needs a
            `site_table`.
        subset: The samples to analyse: a condition such as "sex == 'F' and age >= 50", a dict from
            columns to required values, a Boolean mask, or sample IDs or a file of them.
        scale: The scale of `betas`: "beta", "m", "percent" or "unbounded".
        missing_codes: As for `fit`.
        seed: Selects the sites from which the fit's priors are estimated in a large matrix.
        **options: The other keywords of `fit`, and those of `jaxtca.engine.Engine`.

    Returns:
        A `Study`. For a list of phenotypes, `Studies`: a dict of them by name.

    Raises:
        InputError: If an option is invalid, the inputs share no sample, the values are not on
            `scale`, or the samples cannot identify the design. Unknown columns and empty
            selections are reported before the fit.

    Example:
        >>> inputs = cohort.betas, cohort.fractions, cohort.samples
        >>> result = jaxtca.ewas(*inputs, phenotype="disease", cell_covariates="age")
        >>> len(result.table), "pattern" in result.hits()
        (200, True)
    """
    _validate_fraction_source(fractions, reference, fractions_method)
    validate_fdr(fdr)
    fit_keywords: dict[str, Any] = dict(options)
    engine_keys = fit_keywords.keys() & EngineOptions.__annotations__.keys()
    engine = Engine(**{key: fit_keywords.pop(key) for key in engine_keys})
    fit_options = FitOptions(
        cell_covariates=cell_covariates,
        global_covariates=global_covariates,
        merge_cell_types=merge_cell_types,
        scale=scale,
        missing_codes=missing_codes,
        seed=seed,
        **fit_keywords,
    )
    test_options = AssociationOptions(
        reference=reference_level,
        clusters=clusters,
        hidden_factors=hidden_factors,
        missing_codes=missing_codes,
        seed=seed,
    )
    is_list = is_phenotype_list(phenotype)
    given_phenotypes: Any = phenotype if is_list else [phenotype]
    fractions = None if is_whole_tissue(fractions) else fractions

    def validate_options(sheet: pd.DataFrame) -> None:
        if subset is None and all(isinstance(item, str) for item in given_phenotypes):
            mask = np.ones(len(sheet), bool)
            parse_study_phenotypes(given_phenotypes, sheet, mask, reference_level, missing_codes)
        validate_cluster_columns(clusters, sheet)
        for covariates in (cell_covariates, global_covariates):
            if isinstance(covariates, str):
                CovariateFormula([covariates], sheet)
        if isinstance(reference, str) and is_panel_name(reference):
            datasets.panel(reference)

    with Diagnostics() as diagnostics:
        array_input = open_array_input(
            betas,
            samples=samples,
            platform=platform,
            site_table=site_table,
            genome=genome,
            validate_options=validate_options,
            engine=engine,
            diagnostics=diagnostics,
        )
        if array_input is not None:
            arrays, site_table, _ = array_input
            betas, samples = arrays.betas, arrays.samples
            fractions = None if fractions is None else join_fractions(fractions, arrays)
        assert not isinstance(betas, PreprocessedArrays)
        tables = {FRACTIONS: fractions}
        aligned = align_dataset(betas, diagnostics, samples=samples, tables=tables, scale=scale)
        subset_mask = np.ones(len(aligned.samples), bool)
        if subset is not None:
            subset_mask = build_sample_mask(subset, aligned.sheet, diagnostics)
        phenotypes = parse_study_phenotypes(
            given_phenotypes, aligned.sheet, subset_mask, reference_level, missing_codes
        )
        validate_cluster_columns(clusters, aligned.sheet)
        all_sites = replace(
            aligned.select_samples(subset_mask), input_samples=aligned.samples[subset_mask]
        )
        all_sites = all_sites.annotate_sites(site_table, diagnostics, genome)
        all_sites, masked_ids = split_site_mask(all_sites)
        if site_table is None:
            record_platform_hint(all_sites.sites, diagnostics)
        selection = resolve_site_selection(
            all_sites.sites,
            all_sites.site_annotations,
            diagnostics,
            sites=sites,
            exclude_sites=exclude_sites,
            exclude_chromosomes=exclude_chromosomes,
        )
        # Excluded samples and sites take no part in the scale check or in sample QC.
        dataset = all_sites.select_sites(selection.is_included).validate_scale()
        skipped_ids = masked_ids[:0] if keep_masked else masked_ids
        if len(skipped_ids):
            reported_sites = selection.reported_sites
            tested_ids = dataset.sites if reported_sites is None else reported_sites
            record_masked_sites(tested_ids.isin(skipped_ids), diagnostics)

        estimated_fractions = None
        if reference is not None:
            fraction_diagnostics = Diagnostics()
            fraction_diagnostics.extend(dataset.matrix.notes)
            estimated_fractions = deconvolve_dataset(
                dataset if selection.is_included.all() else all_sites,
                reference,
                engine,
                fraction_diagnostics,
                method=fractions_method,
                allow_poor_fit=allow_poor_fit,
            )
            table = _drop_absent_cell_types(estimated_fractions, merge_cell_types, diagnostics)
            dataset = replace(dataset, tables={FRACTIONS: table})
        dataset = dataset.exclude_failed_samples(diagnostics)

        component_names: list[str] = []
        if refactor_components:
            dataset, fit_options, component_names = _add_refactor_components(
                dataset, refactor_components, fit_options, engine, diagnostics
            )
        model = fit_dataset(dataset, fit_options, engine, diagnostics)

        # Sample QC compares samples with each other. It is repeated among the fitted samples, so
        # that the tests equal those of `associate` with this model.
        test_diagnostics = Diagnostics()
        dataset = dataset.attach_design(model.design, model.samples)
        dataset = dataset.exclude_failed_samples(test_diagnostics)
        associations = associate_dataset(
            mask_model_sites(model, skipped_ids),
            dataset,
            [item.source for item in phenotypes],
            replace(test_options, sites=selection.reported_sites),
            engine,
            test_diagnostics,
        )

    subset_counts = {"kept": len(all_sites.samples), "of": len(aligned.samples)}
    provenance_options: dict[str, object] = {
        "fdr": fdr,
        "refactor_components": refactor_components,
        "fractions": None,
        "subset": None if subset is None else subset_counts,
        "sites": None if selection.reported_sites is None else len(selection.reported_sites),
        "excluded_sites": len(all_sites.sites) - len(dataset.sites),
        "missing_codes": missing_codes,
    }
    if build := get_genome(all_sites.site_annotations):
        provenance_options["genome"] = build
    if estimated_fractions is not None:
        provenance_options["fractions"] = estimated_fractions.attrs["provenance"]["options"]
    context = StudyContext(
        dataset, model, estimated_fractions, component_names, fdr, engine, provenance_options
    )
    studies = [
        assemble_study(item, association, context)
        for item, association in zip(phenotypes, associations, strict=True)
    ]
    for study in studies:
        add_mask_flags(study.table, masked_ids)
    if array_input is not None:
        directory = arrays.directory if array_input.is_temporary else None
        studies = [replace(study, qc=arrays.qc, temporary_directory=directory) for study in studies]
    return Studies({study.name: study for study in studies}) if is_list else studies[0]


def _validate_fraction_source(
    fractions: TableLike | None, reference: ReferenceLike | None, method: DeconvolutionMethod
) -> None:
    if (fractions is None) == (reference is None):
        raise InputError(
            "Pass either ",
            Parameter("fractions"),
            ", or a ",
            Parameter("reference"),
            " to estimate them. For sorted cells or a tissue without a panel, set ",
            Parameter("fractions", NO_FRACTIONS),
            ".",
        )
    if reference is not None:
        validate_deconvolution_method(method, "fractions_method")


def _drop_absent_cell_types(
    fractions: pd.DataFrame, merge_cell_types: CellTypes | None, diagnostics: Diagnostics
) -> pd.DataFrame:
    """Drop the unmerged cell types that are zero in every sample, which the fit would reject."""
    merged_names = [
        name
        for cell_types in (merge_cell_types or {}).values()
        for name in ([cell_types] if isinstance(cell_types, str) else cell_types)
    ]
    absent = fractions.columns[(fractions.max() == 0) & ~fractions.columns.isin(merged_names)]
    if len(absent):
        diagnostics.record_warning(
            "cell_types_absent",
            f"Excluded {format_name_list(absent)}, estimated at zero in every sample.",
            item_count=len(absent),
        )
    return pd.DataFrame(fractions.drop(columns=absent))


def _add_refactor_components(
    dataset: MethylationDataset,
    component_count: int,
    fit_options: FitOptions,
    engine: Engine,
    diagnostics: Diagnostics,
) -> tuple[MethylationDataset, FitOptions, list[str]]:
    """Compute ReFACTor components, and add them to the global covariates.

    Returns:
        The dataset with any covariate tables in its sheet, so that they are aligned only once; the
        options for the fit; and the names of the components.
    """
    sheet = dataset.sheet
    cell_terms, sheet = collect_covariate_terms(fit_options.cell_covariates, sheet, diagnostics)
    global_terms, sheet = collect_covariate_terms(fit_options.global_covariates, sheet, diagnostics)
    dataset = replace(dataset, sheet=sheet)
    options = RefactorOptions(
        n_components=component_count,
        rank=component_count,
        covariates=[*cell_terms, *global_terms],
        missing_codes=fit_options.missing_codes,
    )
    components = pd.DataFrame(refactor_dataset(dataset, options, engine, Diagnostics()))
    fit_options = replace(
        fit_options, cell_covariates=cell_terms, global_covariates=[*global_terms, components]
    )
    return dataset, fit_options, list(components)
