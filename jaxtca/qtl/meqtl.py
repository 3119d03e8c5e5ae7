"""`meqtl`: test every variant near every site, in all cell types at once."""

from collections.abc import Sequence
from typing import NamedTuple, Unpack

import numpy as np
import pandas as pd

from jaxtca.cell_type_calls.candidate_patterns import compute_cell_type_correlation
from jaxtca.cell_type_calls.findings import validate_fdr
from jaxtca.confounders.clusters import SUBSAMPLE_SITE_COUNT, ClusterSpec
from jaxtca.confounders.latent_factors import LatentFactorCount, validate_factor_count
from jaxtca.data.aliases import (
    BetasLike,
    CellTypes,
    CovariatesLike,
    MissingCodes,
    PathLike,
    Scale,
    TableLike,
)
from jaxtca.data.cohort import prepare_cohort
from jaxtca.data.dataset import FRACTIONS, MethylationDataset, is_whole_tissue, open_dataset
from jaxtca.data.design import Design
from jaxtca.data.result_metadata import build_result_metadata, redact_metadata
from jaxtca.data.site_annotations import get_genome
from jaxtca.data.site_mask import select_unmasked_sites
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine, EngineOptions, select_random_sites
from jaxtca.io.genome_builds import Genome, validate_genome
from jaxtca.io.genotype_reader import open_genotypes
from jaxtca.io.input_files import track_input_files
from jaxtca.qtl.inputs import (
    align_genotypes,
    build_null_model,
    validate_cell_type_names,
    validate_scan_options,
    validate_site_positions,
)
from jaxtca.qtl.latent_factors import estimate_non_genetic_factors
from jaxtca.qtl.pair_regression import DOSAGE_LEVELS
from jaxtca.qtl.pairs_file import validate_pairs_path, write_pairs
from jaxtca.qtl.relatedness import validate_unrelated_samples
from jaxtca.qtl.result import MeQTLResult
from jaxtca.qtl.result_table import build_lead_variant_table
from jaxtca.qtl.scanner import PairScanner, build_scan_parameters, choose_permutation_count
from jaxtca.qtl.variants import TestedVariants, select_variants
from jaxtca.qtl.windows import CisWindows


class _PairSubsample(NamedTuple):
    """Subsamples of the sites and variants, for the estimates that all pairs share.

    Attributes:
        values: Sites × samples.
        dosages: Variants × samples.
        is_cis: Sites × variants: whether the variant is in the site's window.
    """

    values: np.ndarray
    dosages: np.ndarray
    is_cis: np.ndarray


@track_input_files
def meqtl(
    betas: BetasLike,
    genotypes: BetasLike | Sequence[PathLike],
    fractions: TableLike | None,
    samples: TableLike | None = None,
    *,
    site_table: pd.DataFrame | PathLike | None = None,
    genome: Genome | None = None,
    keep_masked: bool = False,
    variant_table: pd.DataFrame | PathLike | None = None,
    window: int = 1_000_000,
    cell_covariates: CovariatesLike = None,
    global_covariates: CovariatesLike = None,
    min_maf: float = 0.05,
    fdr: float = 0.05,
    hidden_factors: LatentFactorCount = "auto",
    clusters: ClusterSpec = "auto",
    permutations: int | None = None,
    pairs: PathLike | None = None,
    pairs_threshold: float = 1e-5,
    overwrite: bool = False,
    limit_to: CellTypes | None = None,
    merge_cell_types: CellTypes | None = None,
    scale: Scale = "beta",
    missing_codes: MissingCodes = None,
    seed: int = 0,
    **options: Unpack[EngineOptions],
) -> MeQTLResult:
    """Map cis-meQTLs, and call the cell types in which each site's lead variant has an effect.

    Every variant within `window` of a site is tested in the bulk, in each cell type, and in all
    cell types jointly. The site's p-value is corrected for those tests by permutation.

    Args:
        betas: Sites × samples.
        genotypes: A PLINK `.bed`, `.traw` or `.raw`, a VCF or BCF file, or a matrix of dosages with
            variants as rows. A list of files, such as one per chromosome, is concatenated.
        fractions: Samples × cell types. None or "none" treats the tissue as one cell type.
        samples: The sample sheet. The default is the one stored with the betas.
        site_table: An Illumina manifest, or any table of the sites' chromosomes and positions.
            Site IDs such as `chr22:17062614` need none.
        genome: The genome build of all positions, "hg19" or "hg38". By default it is detected, and
            a manifest with both gives that of the genotypes.
        keep_masked: Also test the sites that `site_table` masks, which are otherwise left out.
        variant_table: The chromosomes and positions of a matrix of dosages or a `.raw` file, with
            `effect_allele` if it is known.
        window: The maximum distance between a variant and a site, in base pairs.
        cell_covariates: As for `fit`.
        global_covariates: As for `fit`. Include the genotypes' principal components, to adjust for
            ancestry.
        min_maf: The minimum minor allele frequency, in the samples that are analysed.
        fdr: The false discovery rate of the hits, and that of the calls.
        hidden_factors: The number of latent factors to adjust for, or "auto".
        clusters: The columns of the sheet that identify people or families, or "auto". Repeated
            people and relatives raise an error. None skips that check.
        permutations: The number of permutations, from 32 to 10,000. The default is 64 to 1,024,
            with fewer for larger studies.
        pairs: A `.parquet` file to write, with every pair whose `p_nominal` is at most
            `pairs_threshold`.
        pairs_threshold: See `pairs`.
        overwrite: Whether the `pairs` file may be replaced.
        limit_to: As for `fit`.
        merge_cell_types: As for `fit`.
        scale: The scale of `betas`: "beta", "m", "percent" or "unbounded".
        missing_codes: As for `fit`.
        seed: For the permutations and the subsample of sites.
        **options: Execution options; see `jaxtca.engine.Engine`.

    Returns:
        Each site's lead variant, corrected p-value, effects and cell-type calls.

    Raises:
        InputError: If an option is out of range, the inputs cannot be read or aligned or are in
            different builds, a dosage is outside [0, 2], no variant near a site passes `min_maf`,
            or samples are related.

    Example:
        >>> variants = site_table.set_axis([f"rs{j}" for j in range(len(site_table))])
        >>> counts = np.random.default_rng(0).binomial(2, 0.3, (len(variants), 120))
        >>> dosages = pd.DataFrame(counts, variants.index, cohort.betas.columns)
        >>> result = jaxtca.meqtl(
        ...     cohort.betas,
        ...     dosages,
        ...     cohort.fractions,
        ...     site_table=site_table,
        ...     variant_table=variants,
        ...     window=10_000,
        ...     permutations=32,
        ... )
        >>> result.table[["variant", "p_any", "effect_bulk"]].shape
        (200, 3)
    """
    engine = Engine(**options)
    validate_fdr(fdr)
    validate_genome(genome)
    validate_scan_options(window, min_maf, permutations, pairs_threshold)
    validate_factor_count(hidden_factors)
    pairs_path = None if pairs is None else validate_pairs_path(pairs, overwrite)
    window_bp = int(window)

    with Diagnostics() as diagnostics:
        tables = {FRACTIONS: None if is_whole_tissue(fractions) else fractions}
        dataset = open_dataset(betas, diagnostics, samples=samples, tables=tables, scale=scale)
        cohort, dataset = prepare_cohort(
            dataset,
            diagnostics,
            cell_covariates=cell_covariates,
            global_covariates=global_covariates,
            limit_to=limit_to,
            merge_cell_types=merge_cell_types,
            missing_codes=missing_codes,
        )
        cell_types = list(cohort.cell_types)
        validate_cell_type_names(cell_types)
        opened_genotypes = open_genotypes(genotypes, variant_table, dataset.samples, genome)
        build = opened_genotypes.build.name if opened_genotypes.build else None
        dataset = dataset.annotate_sites(site_table, diagnostics, genome, build)
        annotations = validate_site_positions(dataset.site_annotations, opened_genotypes)
        is_tested = select_unmasked_sites(annotations, keep_masked, diagnostics)
        dataset, annotations = dataset.select_sites(is_tested), annotations[is_tested]
        dataset, aligned_genotypes = align_genotypes(dataset, opened_genotypes, diagnostics)
        variants = select_variants(
            aligned_genotypes, annotations, window_bp, min_maf, engine, diagnostics
        )
        windows = variants.find_windows(window_bp)

        design = dataset.design
        values, dosages, is_cis = _read_subsample(dataset, variants, windows, window_bp, seed)
        validate_unrelated_samples(values, dosages, design.build_matrix(), dataset.sheet, clusters)
        factors = estimate_non_genetic_factors(values, dosages, is_cis, design, hidden_factors)
        cell_type_correlation = _estimate_cell_type_correlation(values, design)

        permutation_count = int(permutations or choose_permutation_count(windows))
        null_model = build_null_model(dataset, factors)
        parameters = build_scan_parameters(
            null_model, dataset.samples, permutation_count, pairs_threshold, seed
        )
        scanner = PairScanner(dataset.matrix, variants, cell_types, parameters, engine)
        results = build_lead_variant_table(
            scanner, windows, cell_type_correlation, fdr, diagnostics
        )

    metadata = build_result_metadata(
        "meqtl",
        diagnostics,
        engine,
        window=window_bp,
        min_maf=min_maf,
        fdr=fdr,
        cell_covariates=cohort.cell_terms,
        global_covariates=cohort.global_terms,
        hidden_factors=factors.shape[1],
        permutations=permutation_count,
        pairs_threshold=None if pairs_path is None else pairs_threshold,
        scale=scale,
        seed=seed,
    )
    if build := build or get_genome(annotations):
        metadata["provenance"]["options"]["genome"] = build
    table = pd.concat([annotations, results.table], axis=1)
    table.attrs = results.table.attrs | redact_metadata(metadata)
    if pairs_path is not None:
        write_pairs(
            scanner, results.reported_windows, pairs_threshold, table.attrs, pairs_path, overwrite
        )
    return MeQTLResult(
        table=table,
        patterns=results.calls.patterns,
        cell_types=cell_types,
        name="nearby variants",
        levels=list(DOSAGE_LEVELS),
        fdr=fdr,
        prior=results.calls.prior,
        notes=metadata["notes"],
        fractions=design.fractions,
        factors=factors,
        pairs=pairs_path,
        betas=dataset.matrix,
        dosages=variants.genotypes.dosages,
        lead_variant_rows=results.lead_variant_rows,
    )


def _read_subsample(
    dataset: MethylationDataset,
    variants: TestedVariants,
    windows: CisWindows,
    window_bp: int,
    seed: int,
) -> _PairSubsample:
    """Read random sites, and variants at even steps along the genome."""
    site_rows = np.sort(select_random_sites(dataset.sites, SUBSAMPLE_SITE_COUNT, seed))
    step = -(-len(windows.variant_rows) // SUBSAMPLE_SITE_COUNT)
    variant_rows = windows.variant_rows[::step]
    distances = np.abs(variants.site_loci[site_rows, None] - variants.variant_loci[variant_rows])
    return _PairSubsample(
        values=dataset.matrix.read(site_rows),
        dosages=variants.genotypes.dosages.read(variant_rows),
        is_cis=distances <= window_bp,
    )


def _estimate_cell_type_correlation(values: np.ndarray, design: Design) -> np.ndarray:
    """Correlate the cell types' least-squares means over the sites without missing values."""
    complete_values = values[np.isfinite(values).all(axis=1)]
    coefficients = np.linalg.lstsq(design.build_matrix(), complete_values.T)[0]
    return compute_cell_type_correlation(coefficients[: design.fractions.shape[1]].T)
