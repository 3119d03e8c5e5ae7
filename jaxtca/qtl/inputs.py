"""Validate the options of `meqtl`, align the genotypes, and build the null model."""

from numbers import Integral, Real

import numpy as np
import pandas as pd

from jaxtca.association.result_table import TEST_NAMES
from jaxtca.data.alignment import align_table
from jaxtca.data.dataset import MethylationDataset
from jaxtca.data.site_annotations import get_genome
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.io.genotypes import Genotypes
from jaxtca.linalg.dense import orthonormalize_columns
from jaxtca.messages import Parameter, SampleIds, format_name_list
from jaxtca.qtl.tile_scan import QTLNullModel
from jaxtca.qtl.windows import MAX_POSITION

# Fewer permutations cannot estimate a variance. More would take gigabytes per tile, for no gain.
_MIN_PERMUTATIONS = 32
_MAX_PERMUTATIONS = 10_000
# With this many residual degrees of freedom, a t statistic has finite kurtosis.
_MIN_RESIDUAL_DF = 5


def validate_scan_options(
    window: object, min_maf: object, permutations: object, pairs_threshold: object
) -> None:
    """Raise `InputError` if one of these arguments of `meqtl` has the wrong type or range."""
    if not (isinstance(window, Real) and 0 <= float(window) <= MAX_POSITION):
        raise InputError(
            Parameter("window"), f" must be a number of bases, such as 1000000, not {window!r}."
        )
    if not (isinstance(min_maf, Real) and 0 <= float(min_maf) <= 0.5):
        raise InputError(Parameter("min_maf"), f" must be from 0 to 0.5, not {min_maf!r}.")
    if not (isinstance(pairs_threshold, Real) and 0 < float(pairs_threshold) <= 1):
        raise InputError(
            Parameter("pairs_threshold"),
            f" must be above 0 and at most 1, not {pairs_threshold!r}.",
        )
    if permutations is not None and not (
        isinstance(permutations, Integral)
        and _MIN_PERMUTATIONS <= int(permutations) <= _MAX_PERMUTATIONS
    ):
        raise InputError(
            Parameter("permutations"),
            f" must be from {_MIN_PERMUTATIONS} to {_MAX_PERMUTATIONS:,}, not {permutations!r}.",
        )


def validate_cell_type_names(cell_types: list[str]) -> None:
    """Raise `InputError` if a cell type's result columns would collide with those of a test."""
    if reserved_names := [name for name in cell_types if name in TEST_NAMES]:
        raise InputError(
            f"Rename the cell type {format_name_list(reserved_names)}: its result columns would "
            "collide with those of the test of that name."
        )


def validate_site_positions(annotations: pd.DataFrame | None, genotypes: Genotypes) -> pd.DataFrame:
    """Return `annotations`, or raise `InputError` unless they are in the genotypes' build."""
    if annotations is None or "position" not in annotations:
        raise InputError(
            "The sites need positions. Pass a ",
            Parameter("site_table"),
            " with the columns chromosome and position.",
        )
    site_build = get_genome(annotations)
    if genotypes.build is not None and site_build not in (None, genotypes.build.name):
        raise InputError(
            f"The sites' positions are in {site_build}, but the genotypes' are in "
            f"{genotypes.build.name}, according to {genotypes.build.source}. Pass a ",
            Parameter("site_table"),
            f" in {genotypes.build.name}. If only a file's name is wrong, set ",
            Parameter("genome"),
            ".",
        )
    return annotations


def align_genotypes(
    dataset: MethylationDataset, genotypes: Genotypes, diagnostics: Diagnostics
) -> tuple[MethylationDataset, Genotypes]:
    """Restrict a dataset with a design, and its genotypes, to the samples that are in both.

    Returns:
        The dataset, whose design has full rank in those samples, and the genotypes in its order.

    Raises:
        InputError: If too few samples have genotypes.
    """
    for diagnostic in genotypes.notes:
        diagnostics.add_diagnostic(diagnostic)
    column_indices = np.arange(genotypes.dosages.shape[1])
    if genotypes.samples is None:
        # An array without IDs is in the order of the samples before any was excluded.
        aligned = align_table(column_indices, dataset.input_samples, "genotypes", diagnostics)
    else:
        sample_ids = _match_family_ids(genotypes.samples, dataset.samples, diagnostics)
        labeled_indices = pd.Series(column_indices, sample_ids)
        aligned = align_table(labeled_indices, dataset.samples, "genotypes", diagnostics)
    dataset = dataset.select_samples(dataset.samples.isin(aligned.index))
    genotype_columns = aligned.iloc[:, 0].loc[dataset.samples].to_numpy()
    type_count = dataset.design.fractions.shape[1]
    design = dataset.design.reduce_to_full_rank(
        diagnostics, min_residual_df=type_count + _MIN_RESIDUAL_DF
    )
    return (
        dataset.attach_design(design, dataset.sheet),
        genotypes.select_samples(genotype_columns, dataset.samples),
    )


def _match_family_ids(
    genotype_ids: pd.Index, sample_ids: pd.Index, diagnostics: Diagnostics
) -> pd.Index:
    """Rename the genotypes' IDs if no ID matches until PLINK's prefix FAMILY_ is removed."""
    if genotype_ids.isin(sample_ids).any():
        return genotype_ids
    pairs = _find_prefixed_ids(genotype_ids, sample_ids)
    pairs = pairs or [pair[::-1] for pair in _find_prefixed_ids(sample_ids, genotype_ids)]
    renamed = dict(pairs)
    if not pairs or len(set(renamed.values())) < len(pairs):
        return genotype_ids
    prefixes = {max(pair, key=len).removesuffix(min(pair, key=len)) for pair in pairs}
    if len(prefixes) == 1 and prefixes != {"0_"}:
        # One prefix for all samples may as well name a tissue or another cohort.
        raise InputError(
            "No sample ID of the genotypes is among those being analysed, unless the prefix "
            f"{prefixes.pop()!r} is removed. If it is a family ID, remove it from the file."
        )
    diagnostics.record_warning(
        "sample_ids_respelled",
        f"{len(pairs):,} sample IDs of the genotypes match the betas' apart from a family ID",
        SampleIds(pairs[0]),
        ".",
        item_count=len(pairs),
    )
    return genotype_ids.map(lambda name: renamed.get(name, name))


def _find_prefixed_ids(long_ids: pd.Index, short_ids: pd.Index) -> list[tuple[str, str]]:
    """Pair each of `long_ids` with the longest of `short_ids` that follows an underscore in it."""
    pairs = []
    for name in long_ids:
        suffixes = (name[index + 1 :] for index, character in enumerate(name) if character == "_")
        if (suffix := next(filter(short_ids.__contains__, suffixes), None)) is not None:
            pairs.append((name, suffix))
    return pairs


def build_null_model(dataset: MethylationDataset, factors: pd.DataFrame) -> QTLNullModel:
    """Orthonormalise the dataset's design together with the latent `factors`.

    Raises:
        InputError: If the factors leave too few residual degrees of freedom.
    """
    design = dataset.design
    basis = orthonormalize_columns(np.hstack([design.build_matrix(), factors.to_numpy()]))
    fraction_basis, r_factor = np.linalg.qr(design.fractions.to_numpy())
    min_sample_count = basis.shape[1] + len(r_factor) + _MIN_RESIDUAL_DF
    if min_sample_count > len(basis):
        raise InputError(
            f"With {factors.shape[1]} hidden factors, the tests need {min_sample_count} samples, "
            f"but there are {len(basis)}. Reduce ",
            Parameter("hidden_factors"),
            ".",
        )
    return QTLNullModel(basis, fraction_basis, r_factor, min_sample_count, dataset.bounded)
