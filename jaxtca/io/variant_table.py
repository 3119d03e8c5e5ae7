"""The positions and alleles of the rows of a matrix of dosages."""

import os

import numpy as np
import pandas as pd

from jaxtca.errors import InputError
from jaxtca.io.detect.cell_values import to_strings
from jaxtca.io.detect.coordinates import find_coordinate_columns, parse_locus_ids
from jaxtca.io.detect.header import canonicalize_column_name
from jaxtca.io.detect.table_index import set_id_index
from jaxtca.io.genome_builds import GENOME_ATTRIBUTE, BuildEvidence, Genome
from jaxtca.io.genotypes import Genotypes, build_variant_batch, build_variant_frame
from jaxtca.io.manifest_reader import NoSharedSitesError, SiteAnnotations, read_manifest
from jaxtca.io.matrix import Matrix
from jaxtca.io.table_reader import read_table
from jaxtca.messages import Parameter

type VariantTableLike = pd.DataFrame | str | os.PathLike[str]

# Canonical column names in PLINK, VCF and user tables, in order of preference.
_VARIANT_ID_ALIASES = ("variant", "variantid", "snp", "snpid", "rsid", "id")
_ALLELE_ALIASES = {
    "effect_allele": ("effectallele", "ea", "counted", "a1", "alt", "allele1"),
    "other_allele": ("otherallele", "oa", "nea", "a2", "a0", "ref", "allele2", "alt"),
}
# PLINK's .raw appends the counted allele to each ID, and optionally the other: rs123_G(/A).
_COUNTED_LABEL_PATTERN = (
    r"^(?P<variant>.+)_(?P<effect_allele>[^_(]+)(?:\(/(?P<other_allele>.*)\))?$"
)


def label_dosage_matrix(
    matrix: Matrix,
    source: object,
    variant_table: VariantTableLike | None,
    genome: Genome | None,
    *,
    is_raw: bool = False,
) -> Genotypes:
    """Return the genotypes of a matrix, with the positions and alleles of its variants.

    Positions come from `variant_table`, or else from the matrix's own columns or IDs. The alleles
    that the matrix names take precedence, because only it can state which one it counts.

    Args:
        matrix: Variants × samples.
        source: What `matrix` was opened from.
        variant_table: The user's table of positions and alleles.
        genome: As for `read_manifest`.
        is_raw: Whether the IDs end in the counted allele. Otherwise that is assumed only if the
            table lacks them, because the last allele of chr7_1000_A_G is part of the ID.

    Raises:
        InputError: If there are no positions, or the table has none of the variants.
    """
    own_columns = _read_own_columns(matrix, source, genome)
    ids = matrix.sites
    if variant_table is not None and not matrix.labelled:
        indexed_table = _index_by_row(variant_table, len(ids))
        variant_table, ids = indexed_table, indexed_table.index
    own_table = pd.DataFrame(index=ids) if own_columns is None else own_columns.table

    def look_up_variants(variant_ids: pd.Index) -> SiteAnnotations:
        if variant_table is not None:
            return _read_variant_table(variant_table, variant_ids, genome)
        if own_columns is not None and "position" in own_table:
            return own_columns
        if (loci := parse_locus_ids(variant_ids)) is None:
            raise InputError(
                "A matrix of dosages needs a ",
                Parameter("variant_table"),
                ": a DataFrame or a file with each variant's ID, chromosome and position.",
            )
        return SiteAnnotations(loci, variant_ids[:0], ())

    annotations = None
    if not is_raw:
        try:
            annotations = look_up_variants(ids)
        except NoSharedSitesError:
            if not ids.str.contains("_").any():
                raise
    if annotations is None:
        own_table = ids.to_series().str.extract(_COUNTED_LABEL_PATTERN)
        ids = pd.Index(np.where(own_table["variant"].isna(), ids, own_table["variant"]))
        annotations = look_up_variants(ids)
    table, _, notes = annotations
    if "position" not in table:
        raise InputError("The variant table needs the columns chromosome and position.")
    batch = build_variant_batch(
        to_strings(ids),
        to_strings(table["chromosome"].astype(object)),
        table["position"].fillna(0).to_numpy(np.int64),
        *_combine_alleles(own_table, table),
    )
    build = table.attrs.get(GENOME_ATTRIBUTE)
    return Genotypes(
        matrix,
        build_variant_frame([batch]),
        matrix.samples if matrix.labelled else None,
        (*matrix.notes, *notes),
        build=None if build is None else BuildEvidence(build, "the variant table"),
    )


def _read_variant_table(
    source: VariantTableLike, ids: pd.Index, genome: Genome | None
) -> SiteAnnotations:
    return read_manifest(
        source, ids, genome, input_name="the variant table", text_columns=_ALLELE_ALIASES
    )


def _read_own_columns(
    matrix: Matrix, source: object, genome: Genome | None
) -> SiteAnnotations | None:
    """Return the positions and alleles in the columns beside the dosages, if there are any."""
    names = list(matrix.annotation_names)
    has_alleles = not set(map(canonicalize_column_name, names)).isdisjoint(
        _ALLELE_ALIASES["effect_allele"]
    )
    has_positions = bool(find_coordinate_columns(names, lambda _: []))
    if not (has_alleles or has_positions):
        return None
    assert isinstance(source, pd.DataFrame | str | os.PathLike)
    return _read_variant_table(source, matrix.sites, genome)


def _index_by_row(source: VariantTableLike, variant_count: int) -> pd.DataFrame:
    """Return the table of an array without IDs, indexed by its own IDs or by row number."""
    if not isinstance(source, pd.DataFrame):
        table = read_table(source)
    elif any(canonicalize_column_name(name) in _VARIANT_ID_ALIASES for name in source.columns):
        table = set_id_index(source, None)
    else:
        table = source
    if len(table) != variant_count:
        raise InputError(
            f"An array without IDs is matched by position, but it has {variant_count:,} variants "
            f"and the variant table has {len(table):,}."
        )
    return table.set_axis(table.index.astype(str).rename("site"))


def _combine_alleles(own_table: pd.DataFrame, table: pd.DataFrame) -> list[np.ndarray]:
    """Return the effect and other alleles, with "" where they are unknown."""
    (counted, uncounted), (first, second) = (
        [
            source.reindex(columns=[name])[name].to_numpy(object, na_value="")
            for name in _ALLELE_ALIASES
        ]
        for source in (own_table, table)
    )
    effect = np.where(counted != "", counted, first)
    other = np.select(
        [uncounted != "", effect == first, effect == second], [uncounted, second, first], ""
    )
    return [effect, other]
