"""`open_genotypes`: open PLINK files, VCF files or a matrix of dosages."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from jaxtca.diagnostics import Diagnostic
from jaxtca.errors import InputError
from jaxtca.io.file_format import FileFormat
from jaxtca.io.formats import plink, plink_text, vcf
from jaxtca.io.formats.delimited import DelimitedTable, locate_delimited_table
from jaxtca.io.genome_builds import Genome, infer_build_from_positions, resolve_build
from jaxtca.io.genotypes import Genotypes, concatenate_genotypes
from jaxtca.io.matrix_reader import open_matrix
from jaxtca.io.source_file import resolve_source_file, translate_read_errors
from jaxtca.io.variant_table import VariantTableLike, label_dosage_matrix
from jaxtca.messages import Parameter, format_name_list

_UNSUPPORTED_EXTENSIONS = (".pgen", ".pvar", ".psam", ".bgen", ".gen", ".ped", ".map")


def open_genotypes(
    source: Any,
    variant_table: VariantTableLike | None,
    known_samples: pd.Index,
    genome: Genome | None = None,
) -> Genotypes:
    """Open genotypes, to be read in blocks of variants.

    Args:
        source: A PLINK file or the prefix of a file set, a VCF or BCF file, or a matrix of dosages
            in any form that `open_matrix` accepts. Or a list of files with the same samples.
        variant_table: The positions and alleles of the variants of a matrix or a .raw file.
        known_samples: Sample IDs from another input, which determine a matrix's orientation.
        genome: The build that the positions must be in.

    Raises:
        InputError: If a file is invalid, listed twice or in another build than `genome`, or a
            matrix has no positions.
    """
    if isinstance(source, list | tuple) and source and all(map(_is_path, source)):
        _validate_distinct_paths(source)
        parts = [open_genotypes(path, variant_table, known_samples, genome) for path in source]
        names = list(map(os.fspath, source))
        return parts[0] if len(parts) == 1 else concatenate_genotypes(parts, names)
    if not isinstance(variant_table, pd.DataFrame | str | os.PathLike | None):
        raise InputError(
            Parameter("variant_table"),
            f" must be a DataFrame or a path, not {type(variant_table)}.",
        )
    genotypes = _open_source(source, variant_table, known_samples, genome)
    variants = genotypes.variants
    evidence = genotypes.build or infer_build_from_positions(
        variants["chromosome"], variants["position"].to_numpy()
    )
    file_name = Path(source).name if _is_path(source) else ""
    return replace(genotypes, build=resolve_build(evidence, file_name, genome, "the genotypes"))


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _strip_plink_extension(path: str) -> str:
    return path[: -len(".bed")] if path.endswith(plink.EXTENSIONS) else path


def _validate_distinct_paths(paths: Sequence[Any]) -> None:
    """Reject a repeated file before it is parsed. `concatenate_genotypes` detects copies."""
    real_paths = (os.path.realpath(Path(path).expanduser()) for path in paths)
    is_repeated = pd.Index(list(map(_strip_plink_extension, real_paths))).duplicated()
    if is_repeated.any():
        duplicates = format_name_list(pd.Index(list(map(os.fspath, paths)))[is_repeated])
        raise InputError(f"These genotype files are named twice: {duplicates}.")


def _open_source(
    source: Any,
    variant_table: VariantTableLike | None,
    known_samples: pd.Index,
    genome: Genome | None,
) -> Genotypes:
    genotypes = table = None
    if _is_path(source):
        genotypes = _open_genotype_file(os.fspath(source))
        table = _locate_text_table(source) if genotypes is None else None
    if table is not None and plink_text.is_traw_table(table):
        with translate_read_errors(table.file):
            genotypes = plink_text.open_traw(table)
    if genotypes is not None:
        if variant_table is None:
            return genotypes
        diagnostic = Diagnostic(
            "variant_table_ignored",
            "The variant table is not used: the genotype file has its own positions and alleles.",
        )
        return replace(genotypes, notes=(*genotypes.notes, diagnostic))

    if table is not None and plink_text.is_raw_table(table):
        with translate_read_errors(table.file):
            matrix = plink_text.open_raw(table)
        with _prefix_errors("the variant table"):
            return label_dosage_matrix(matrix, source, variant_table, genome, is_raw=True)
    with _prefix_errors("the genotypes"):
        matrix = open_matrix(source, samples=known_samples, whole_numbers=True)
    with _prefix_errors("the variant table"):
        genotypes = label_dosage_matrix(matrix, source, variant_table, genome)
    chromosomes = tuple(genotypes.variants["chromosome"].unique())
    return replace(genotypes, chromosomes_without_ploidy=chromosomes)


def _open_genotype_file(path: str) -> Genotypes | None:
    """Open a VCF, BCF or binary PLINK file. Return None if `path` has another extension."""
    if path.lower().endswith(vcf.EXTENSIONS):
        return vcf.open_vcf(resolve_source_file(path))
    if path.lower().endswith(_UNSUPPORTED_EXTENSIONS):
        raise InputError(
            f"The format of {path} is not supported. Convert it with PLINK 2: to .bed with "
            "make-bed or, to keep dosages, to VCF with export vcf vcf-dosage=DS."
        )
    is_prefix = not Path(path).expanduser().exists() and Path(f"{path}.bed").expanduser().exists()
    if is_prefix or path.endswith(plink.EXTENSIONS):
        return plink.open_plink(_strip_plink_extension(path))
    return None


def _locate_text_table(path: str | os.PathLike[str]) -> DelimitedTable | None:
    file = resolve_source_file(path)
    if file.format is not FileFormat.TEXT:
        return None
    with translate_read_errors(file):
        return locate_delimited_table(file)


@contextmanager
def _prefix_errors(input_name: str) -> Iterator[None]:
    """Name the input in errors of the shared readers, whose messages refer to betas and sites."""
    try:
        yield
    except InputError as error:
        if error.message.parameter_names:
            raise
        raise InputError(
            f"Cannot use {input_name} (variants are read as sites). ", error.message
        ) from None
