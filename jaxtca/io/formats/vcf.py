"""VCF and BCF files, which are parsed once into a compressed spool for random access."""

import os
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxtca.diagnostics import Diagnostic
from jaxtca.errors import InputError
from jaxtca.io.chromosomes import ChromosomeSet
from jaxtca.io.detect.ids import build_id_index
from jaxtca.io.formats.vcf_dosages import DOSAGE_FIELDS, DosageDecoder
from jaxtca.io.genome_builds import (
    BuildEvidence,
    infer_build_from_lengths,
    infer_build_from_positions,
    parse_build_name,
)
from jaxtca.io.genotypes import Genotypes, build_variant_batch, build_variant_frame
from jaxtca.io.optional_imports import import_optional
from jaxtca.io.source_file import SourceFile, translate_read_errors
from jaxtca.io.storage.compressed_spool import CompressedSpool

EXTENSIONS = (".vcf", ".vcf.gz", ".vcf.bgz", ".bcf")
_SPOOL_CHUNK_VARIANTS = 128
_LABEL_BATCH_VARIANTS = 1 << 15
_CONTIG_LINE = re.compile(r"^##contig=<ID=([^,>]+)", re.MULTILINE)
_CONTIG_LENGTH = re.compile(r"^##contig=<ID=([^,>]+).*?,length=(\d+)", re.MULTILINE)
_ASSEMBLY_NAME = re.compile(r"^##(?:reference|assembly|contig=.*,assembly)=(.*)", re.MULTILINE)
# The empty block that ends a bgzip file, and the part of it that all blocks share.
_BGZIP_EOF_BLOCK = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")
_BGZIP_SIGNATURE = slice(12, 16)


class _VariantLabel(NamedTuple):
    """A row of `VARIANT_SCHEMA`."""

    variant: str
    chromosome: str
    position: int
    effect_allele: str
    other_allele: str


def open_vcf(file: SourceFile) -> Genotypes:
    """Parse a VCF or BCF file. Each ALT allele is a variant, with the dosage of `DosageDecoder`."""
    with (
        translate_read_errors(file),
        closing(import_optional("cyvcf2").VCF(str(file.path))) as records,
    ):
        _validate_bgzip_eof(file)
        samples = build_id_index(list(records.samples), "sample")
        if samples.empty:
            raise InputError("The file lists variants, but has no sample genotypes.")
        header = records.raw_header
        # htslib would parse an undeclared field as text, which is slow.
        for name in DOSAGE_FIELDS:
            if f"##FORMAT=<ID={name}," not in header:
                declaration = {"ID": name, "Number": ".", "Type": "Float", "Description": name}
                records.add_format_to_header(declaration)
        spool = CompressedSpool(len(samples), file.fingerprint())
        decoder = DosageDecoder(len(samples))
        label_batches = batched(_spool_variants(records, decoder, spool), _LABEL_BATCH_VARIANTS)
        tables = [build_variant_batch(*zip(*labels, strict=True)) for labels in label_batches]
    variants = build_variant_frame(tables)
    notes = []
    if decoder.ignored_count:
        text = f"Ignored DS in {decoder.ignored_count:,} records, which lack it for an ALT allele."
        notes.append(Diagnostic("dosage_field_ignored", text, item_count=decoder.ignored_count))
    return Genotypes(
        spool,
        variants,
        samples,
        tuple(notes),
        # PLINK writes its own numbers for X, Y and M into a VCF.
        contigs=ChromosomeSet(_CONTIG_LINE.findall(header), "##source=PLINK" not in header),
        build=_find_build(header, variants),
        chromosomes_without_ploidy=tuple(sorted(decoder.chromosomes_without_ploidy)),
        is_vcf=True,
    )


def _find_build(header: str, variants: pd.DataFrame) -> BuildEvidence | None:
    """Return the build. A liftover may leave a stale name in the header, so that comes last."""
    lengths = {name: int(length) for name, length in _CONTIG_LENGTH.findall(header)}
    name = parse_build_name(" ".join(_ASSEMBLY_NAME.findall(header)))
    return (
        infer_build_from_lengths(lengths)
        or infer_build_from_positions(variants["chromosome"], variants["position"].to_numpy())
        or (None if name is None else BuildEvidence(name, "the reference in the header"))
    )


def _validate_bgzip_eof(file: SourceFile) -> None:
    """Detect truncation. A killed writer leaves complete blocks, which parse without an error."""
    with file.path.open("rb") as stream:
        first_bytes = stream.read(len(_BGZIP_EOF_BLOCK))
        if first_bytes[_BGZIP_SIGNATURE] != _BGZIP_EOF_BLOCK[_BGZIP_SIGNATURE]:
            return
        stream.seek(-len(_BGZIP_EOF_BLOCK), os.SEEK_END)
        if stream.read() != _BGZIP_EOF_BLOCK:
            raise InputError("The file is truncated: the bgzip end-of-file block is missing.")


def _spool_variants(
    records: Any, decoder: DosageDecoder, spool: CompressedSpool
) -> Iterator[_VariantLabel]:
    """Append the dosages of all variants to `spool`, and yield their labels."""
    for variants in batched(_parse_variants(records, decoder), _SPOOL_CHUNK_VARIANTS):
        labels, dosages = zip(*variants, strict=True)
        spool.append_chunk(np.array(dosages, np.float32))
        yield from labels


def _parse_variants(
    records: Any, decoder: DosageDecoder
) -> Iterator[tuple[_VariantLabel, np.ndarray]]:
    for record in records:
        if alleles := record.ALT:
            for allele, dosages in zip(alleles, decoder.decode_record(record), strict=True):
                label = _VariantLabel(
                    record.ID or ".", record.CHROM, record.POS, allele, record.REF
                )
                yield label, dosages
