"""PLINK's binary genotypes: NAME.bed, with NAME.bim and NAME.fam."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from jaxtca.errors import InputError
from jaxtca.io.detect.cell_values import match_pattern
from jaxtca.io.detect.coordinates import parse_positions
from jaxtca.io.detect.ids import build_id_index
from jaxtca.io.genotypes import Genotypes, build_variant_batch, build_variant_frame
from jaxtca.io.optional_imports import import_optional
from jaxtca.io.source_file import SourceFile, resolve_source_file, translate_read_errors

EXTENSIONS = (".bed", ".bim", ".fam")
_MAGIC_BYTES = bytes((0x6C, 0x1B, 0x01))  # the last byte means variant-major order
# A .bim may lack its centimorgans. A .fam may lack its phenotype, or have several.
_MIN_FIELD_COUNT = 5
_BIM_FIELD_COUNT = 6
_CALLS_PER_BYTE = 4
_MAX_INSPECTED_VARIANTS = 1000
# Among this many variants, a real sample is not the only one to be homozygous for A1 at all.
_MIN_INSPECTED_VARIANTS = 32


def open_plink(prefix: str) -> Genotypes:
    """Open a PLINK file set. The effect allele is A1 of the .bim, as in PLINK's own results."""
    bed, bim, fam = (resolve_source_file(prefix + extension) for extension in EXTENSIONS)
    with translate_read_errors(fam):
        samples = _read_sample_ids(fam)
    with translate_read_errors(bim):
        variants = build_variant_frame(list(map(_parse_variants, _read_field_batches(bim.path))))
    with translate_read_errors(bed):
        import_optional("bed_reader")
        _validate_bed_file(bed, len(variants), len(samples))
        _validate_padding(bed, len(variants), len(samples))
    return Genotypes(_BedDosages(bed, (len(variants), len(samples))), variants, samples)


def _read_field_batches(path: Path) -> Iterator[list[pa.Array]]:
    """Yield the columns of a whitespace-separated .bim or .fam file, in batches of lines."""
    # With a delimiter that never occurs, each line is one field.
    parse_options = csv.ParseOptions(delimiter="\x1f", quote_char=False)
    read_options = csv.ReadOptions(column_names=["line"])
    convert_options = csv.ConvertOptions(column_types={"line": pa.string()})
    field_count = None
    for batch in csv.open_csv(path, read_options, parse_options, convert_options):
        lines = pc.ascii_trim_whitespace(batch["line"])
        lines = lines.filter(pc.not_equal(lines, ""))
        if not len(lines):
            continue
        fields = pc.ascii_split_whitespace(lines)
        field_count = field_count or max(len(fields[0]), _MIN_FIELD_COUNT)
        invalid_lines = lines.filter(pc.not_equal(pc.list_value_length(fields), field_count))
        if len(invalid_lines):
            raise InputError(
                f"Each line must have {field_count} fields, unlike {str(invalid_lines[0])[:80]!r}."
            )
        yield [pc.list_element(fields, index) for index in range(field_count)]


def _parse_variants(fields: list[pa.Array]) -> pa.Table:
    chromosomes, ids, *_, positions, a1, a2 = fields[:_BIM_FIELD_COUNT]
    if match_pattern(a1, r"^\d{2,}$").any():
        raise InputError(
            f"A line must have {_BIM_FIELD_COUNT} fields, of which only the centimorgans may be "
            "omitted: chromosome, ID, centimorgans, position, and two alleles."
        )
    return build_variant_batch(ids, chromosomes, np.nan_to_num(parse_positions(positions)), a1, a2)


def _read_sample_ids(fam: SourceFile) -> pd.Index:
    batches = list(_read_field_batches(fam.path))
    family_ids, individual_ids = (
        [name for fields in batches for name in fields[index].to_pylist()] for index in (0, 1)
    )
    start = int(individual_ids[:1] == ["IID"])  # a header, as R writes one by default
    return build_sample_ids(family_ids[start:], individual_ids[start:])


def build_sample_ids(family_ids: Sequence[str], individual_ids: Sequence[str]) -> pd.Index:
    """Return the individual IDs, or FID_IID if they are unique only within a family."""
    if len(set(individual_ids)) < len(individual_ids):
        individual_ids = list(map("_".join, zip(family_ids, individual_ids, strict=True)))
    return build_id_index(individual_ids, "sample")


def _validate_bed_file(bed: SourceFile, variant_count: int, sample_count: int) -> None:
    with bed.open() as stream:
        if stream.read(len(_MAGIC_BYTES)) != _MAGIC_BYTES:
            raise InputError("This is not a .bed file as PLINK 1.9 or 2 writes with --make-bed.")
    actual_bytes = bed.path.stat().st_size
    expected_bytes = len(_MAGIC_BYTES) + variant_count * ceil(sample_count / _CALLS_PER_BYTE)
    if actual_bytes != expected_bytes:
        raise InputError(
            f"The file has {actual_bytes:,} bytes, but the {variant_count:,} variants of its .bim "
            f"and the {sample_count:,} samples of its .fam require {expected_bytes:,}. It is "
            "truncated, or belongs to another file set."
        )


def _validate_padding(bed: SourceFile, variant_count: int, sample_count: int) -> None:
    """Detect a .fam whose line count is wrong by too little to change the size of the .bed.

    The unused two-bit slots of a variant's last byte are zero. If the .fam lacks a line, they hold
    a sample's calls. If it has an extra line, its last sample is zero at every variant.
    """
    if not variant_count * sample_count:
        return
    shape = variant_count, ceil(sample_count / _CALLS_PER_BYTE)
    content = np.memmap(bed.path, np.uint8, "r", len(_MAGIC_BYTES), shape)
    packed = np.array(content[:: ceil(variant_count / _MAX_INSPECTED_VARIANTS)])
    shifts = 2 * np.arange(_CALLS_PER_BYTE, dtype=np.uint8)
    codes = (packed[:, :, None] >> shifts & 0b11).reshape(len(packed), -1)
    padding = codes[:, sample_count:]
    # Some writers pad with another constant.
    if padding.size and padding.min() < padding.max():
        relation = "more"
    else:
        is_zero = ~codes[:, :sample_count].any(axis=0)
        last_byte_start = (shape[1] - 1) * _CALLS_PER_BYTE
        is_padding = is_zero[-1] and not is_zero[: last_byte_start + 1].any()
        if not is_padding or len(packed) < _MIN_INSPECTED_VARIANTS:
            return
        relation = "fewer"
    raise InputError(
        f"The file has genotypes of {relation} samples than the {sample_count:,} of its .fam, as "
        "its padding bits show. Samples are matched by line, so restore the original .fam, and "
        "select samples with PLINK's keep or remove."
    )


class _BedDosages:
    """The `Dosages` in a .bed file, which each process opens on its first read."""

    portable = True

    def __init__(self, file: SourceFile, shape: tuple[int, int]) -> None:
        self._file = file
        self._file_fingerprint = file.fingerprint()
        self.shape = shape

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_bed_reader"}

    @cached_property
    def _bed_reader(self) -> Any:
        variant_count, sample_count = self.shape
        return import_optional("bed_reader").open_bed(
            self._file.path, sample_count, variant_count, num_threads=1
        )

    def read(self, rows: np.ndarray) -> np.ndarray:
        with translate_read_errors(self._file):
            # Decoding to int8 and then converting takes half the time of decoding to floats.
            calls = self._bed_reader.read(np.s_[:, rows], dtype="int8", order="F").T
        dosages = calls.astype(np.float32)
        dosages[calls < 0] = np.nan
        return dosages

    def fingerprint(self) -> str:
        return self._file_fingerprint
