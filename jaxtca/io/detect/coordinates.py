"""Detect the coordinates in a table's columns or in its IDs, and convert them to count from 1."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxtca.diagnostics import Diagnostic
from jaxtca.errors import InputError
from jaxtca.io.detect.cell_values import (
    CellValues,
    match_pattern,
    normalize_strings,
    parse_numbers,
    to_strings,
)
from jaxtca.io.detect.header import canonicalize_column_name
from jaxtca.io.genome_builds import BuildEvidence, parse_build_name
from jaxtca.messages import format_name_list

# Canonical column names in Illumina, Bioconductor, SeSAMe, BED and user tables, by preference.
_CHROMOSOME_ALIASES = ("chromosome", "chr", "chrom", "chrm", "cpgchrm", "seqnames")
_POSITION_ALIASES = (
    *("position", "pos", "mapinfo", "bp", "genomiccoordinate"),
    *("cpgbeg", "chromstart", "start"),
)
_END_ALIASES = ("cpgend", "chromend", "end", "stop")
_BUILD_ALIASES = ("genomebuild", "build", "genome", "assembly")
# The prefixes and suffixes of the columns of one build, as in Start_hg38 and MAPINFO_GRCh37.
_BUILD_AFFIXES = {"hg19": ("hg19", "grch37", "b37", "37"), "hg38": ("hg38", "grch38", "b38", "38")}
_ZERO_BASED_ALIASES = ("cpgbeg", "chromstart")
# Columns of tables whose intervals include both ends: Bioconductor's GRanges, and the GDC's betas.
_CLOSED_INTERVAL_MARKERS = ("seqnames", "width", "compositeelementref")
_BED_FILE_PATTERN = r"(?i)\.(bed|bedgraph|bedmethyl)(\.\w+)?$"

_GROUPED_DIGITS_PATTERN = r"^\d{1,3}(([,'’\pZ]\d{3})+|(\.\d{3}){2,})$"
_SCIENTIFIC_PATTERN = re.compile(r"\d(?:[.,](\d+))?([eE])\+(\d+)")
# A spreadsheet's scientific format keeps at most six digits, so it rounds a position of nine to a
# multiple of 1,000. The probability that this many are such multiples by chance is 1e-15.
_MIN_ROUNDED_COUNT = 5
_LONG_POSITION = 10**8

# chr22:17062614, 22:17062614, chr22.17062614, chr22_100_102 or chr22:17062614:A:G.
_LOCUS_ID_PATTERN = (
    r"(?i)^(?P<chromosome>chr[0-9a-z]+|\d\d?|[xym]|mt)(?P<separator>[:_.-])(?P<start>\d{1,12})"
    r"(?:[:_.-](?P<end>\d{1,12}))?(?:[:_.][-+*a-z]+)*$"
)
# Without "chr", IDs such as 1.5, 1-2 or 3_12 are more likely numbers or wells than loci.
_UNPREFIXED_LOCUS_PATTERN = r"(?i)^(chr|\w+:|\w+_\d{4})"
_PREVIEW_ROWS = 1000


@dataclass(frozen=True)
class CoordinateColumns:
    """The columns of a table that hold the coordinates of one build.

    Attributes:
        chromosome: The index of the chromosome column.
        position: The index of the position or start column.
        end: The index of the end column, if there is one.
        offset: What to add to the position, so that it counts from 1.
        build: The build that the table states for these columns.
        notes: The assumption that `offset` rests on, if the table is ambiguous.
    """

    chromosome: int
    position: int
    end: int | None
    offset: int
    build: BuildEvidence | None
    notes: tuple[Diagnostic, ...]


def find_coordinate_columns(
    names: Sequence[str], get_preview: Callable[[int], CellValues], file_name: str = ""
) -> list[CoordinateColumns]:
    """Return each build's coordinate columns, starting with those whose names state no build.

    Args:
        names: The column names.
        get_preview: Maps a column index to its first cells.
        file_name: The name of the table's file, whose extension may mark it as BED.
    """
    indices: dict[str, int] = {}
    for index, name in enumerate(names):
        indices.setdefault(canonicalize_column_name(name), index)

    def find_column(aliases: Sequence[str], build: str | None) -> tuple[str, int | None]:
        for alias in aliases:
            for affix in _BUILD_AFFIXES[build] if build else ("",):
                if (index := indices.get(alias + affix, indices.get(affix + alias))) is not None:
                    return alias, index
        return "", None

    coordinates = []
    for build in (None, *_BUILD_AFFIXES):
        alias, position = find_column(_POSITION_ALIASES, build)
        _, chromosome = find_column(_CHROMOSOME_ALIASES, build)
        if chromosome is None:
            _, chromosome = find_column(_CHROMOSOME_ALIASES, None)
        if position is None or chromosome is None:
            continue
        _, end = find_column(_END_ALIASES, build)
        is_zero_based: bool | None = alias in _ZERO_BASED_ALIASES
        if alias == "start" and indices.keys().isdisjoint(_CLOSED_INTERVAL_MARKERS):
            is_bed = bool(re.search(_BED_FILE_PATTERN, file_name)) or bool(
                re.match(r"#|chrom$", names[chromosome])
            )
            is_zero_based = is_bed
            if end is not None:
                starts, ends = (_parse_integers(get_preview(index)) for index in (position, end))
                is_zero_based = _is_half_open(ends - starts, is_bed)
        evidence = None
        if build is not None:
            evidence = BuildEvidence(build, f"the column {names[position]!r}")
        elif (build_index := find_column(_BUILD_ALIASES, None)[1]) is not None:
            evidence = _read_build_column(names[build_index], get_preview(build_index))
        notes = (_describe_assumed_bed(names[position]),) if is_zero_based is None else ()
        offset = int(is_zero_based is not False)
        coordinates.append(CoordinateColumns(chromosome, position, end, offset, evidence, notes))
    return coordinates


def has_coordinate_name(names: Sequence[str]) -> bool:
    """Return whether any of `names` is that of a chromosome or a position column."""
    aliases = {*_CHROMOSOME_ALIASES, *_POSITION_ALIASES}
    return not aliases.isdisjoint(map(canonicalize_column_name, names))


def _is_half_open(lengths: np.ndarray, is_bed: bool) -> bool | None:
    """Return whether intervals with these differences of end and start count from 0.

    A half-open interval is never empty, and a CpG's closed interval never spans three bases. A
    difference of 1 is the C alone in BED, but the whole CpG in a closed interval, and gives None.
    """
    lengths = lengths[~np.isnan(lengths)]
    if 2 * np.count_nonzero(lengths == 0) >= len(lengths):
        return False
    return True if is_bed or np.median(lengths) > 1 else None


def _describe_assumed_bed(name: str) -> Diagnostic:
    return Diagnostic(
        "start_read_as_zero_based",
        f"The column {name!r} was read as counting from 0, as in BED. If it counts from 1, rename "
        "it to 'position'.",
    )


def _read_build_column(name: str, preview: CellValues) -> BuildEvidence | None:
    """Return the most frequent build. Illumina marks a few probes with that of their design."""
    counts = Counter(filter(None, normalize_strings(preview).to_pylist()))
    build = parse_build_name(counts.most_common(1)[0][0]) if counts else None
    return None if build is None else BuildEvidence(build, f"the column {name!r}")


def _parse_integers(cells: CellValues) -> np.ndarray:
    return parse_numbers(_remove_digit_grouping(to_strings(cells)), ",").values


def _remove_digit_grouping(text: pa.Array) -> pa.Array:
    is_grouped = match_pattern(text, _GROUPED_DIGITS_PATTERN)
    if not is_grouped.any():
        return text
    # Beside 1.234.567, the point of 1.234 is a thousands separator too.
    is_grouped = is_grouped | match_pattern(text, r"^\d{1,3}\.\d{3}$")
    return pc.if_else(is_grouped, pc.replace_substring_regex(text, r"\D", ""), text)


def parse_positions(cells: CellValues) -> np.ndarray:
    """Parse positions as floats, with NaN for missing ones.

    Raises:
        InputError: If a position is not an integer, or was rounded.
    """
    text = to_strings(cells)
    if pc.all(pc.or_(pc.ascii_is_decimal(text), pc.equal(text, "")), min_count=0).as_py():
        return parse_numbers(text).values
    positions, is_non_numeric = parse_numbers(_remove_digit_grouping(text), ",")
    is_invalid = is_non_numeric | np.isinf(positions) | (positions % 1 > 0)
    if is_invalid.any():
        examples = format_name_list(text.filter(is_invalid)[:3].to_pylist())
        raise InputError(f"Positions must be integers, not {examples}.")
    scientific_cells = text.filter(match_pattern(text, r"[eE]\+")).unique().to_pylist()
    if rounded_cells := list(filter(_is_rounded_notation, scientific_cells)):
        raise _build_rounding_error(rounded_cells)
    return positions


def _is_rounded_notation(cell: str) -> bool:
    """Return whether a number in scientific notation may have lost digits.

    R writes an exact integer as 1e+06, with a lowercase e, if that is shorter than its digits.
    """
    match = _SCIENTIFIC_PATTERN.fullmatch(cell)
    if match is None:
        return False
    decimals, letter, exponent = match[1] or "", match[2], int(match[3])
    return len(decimals) < exponent and not (letter == "e" and len(cell) <= exponent)


def validate_unrounded_positions(positions: np.ndarray) -> None:
    """Reject positions that were rounded, and then saved as plain numbers.

    Those have only multiples of 1,000 among their nine-digit positions. Positions on a grid do too,
    but their shorter ones are round as well.
    """
    long_positions = np.unique(positions[positions >= _LONG_POSITION])
    if len(long_positions) < _MIN_ROUNDED_COUNT or (long_positions % 1000).any():
        return
    if (positions[positions < _LONG_POSITION] % 100 > 0).any():
        raise _build_rounding_error([f"{position:.0f}" for position in long_positions[:3]])


def _build_rounding_error(examples: list[str]) -> InputError:
    return InputError(
        f"Positions such as {format_name_list(examples[:3])} were rounded, as by a spreadsheet's "
        "scientific format. Export the table again from its source, with every digit."
    )


def parse_locus_ids(ids: pd.Index) -> pd.DataFrame | None:
    """Return the `chromosome` and `position` in IDs such as chr22:17062614, if most are such IDs.

    A single number, and a range in the notation chr22:100-101, count from 1. Another range, such as
    chr22_99_100, is taken from BED unless its ends are equal.
    """
    preview = to_strings(ids[:: max(len(ids) // _PREVIEW_ROWS, 1)])
    is_locus = match_pattern(preview, _LOCUS_ID_PATTERN)
    is_locus = is_locus & match_pattern(preview, _UNPREFIXED_LOCUS_PATTERN)
    if 2 * is_locus.sum() <= len(preview):
        return None
    fields = pc.extract_regex(to_strings(ids), _LOCUS_ID_PATTERN)
    chromosomes, separators, start_cells, end_cells = fields.flatten()
    starts = parse_numbers(start_cells).values
    is_closed_notation = match_pattern(separators, ":").any()
    offset = _is_half_open(parse_numbers(end_cells).values - starts, not is_closed_notation)
    columns = {
        "chromosome": pd.Categorical(chromosomes.to_pandas()),
        "position": pd.array(starts + bool(offset), "Int64"),
    }
    return pd.DataFrame(columns, ids)


def format_locus_ids(chromosomes: CellValues, positions: np.ndarray) -> pa.Array:
    """Return IDs of the form CHROMOSOME:POSITION, or "" where either is missing."""
    numbers = to_strings(pa.array(positions, from_pandas=True).cast(pa.int64()))
    separator = pa.scalar(":", pa.large_string())
    ids = pc.binary_join_element_wise(normalize_strings(chromosomes), numbers, separator)
    return pc.if_else(match_pattern(ids, "^:|:$"), "", ids)
