"""`read_manifest`: read site annotations from an Illumina manifest or any other table of sites."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxtca.diagnostics import Diagnostic
from jaxtca.errors import InputError
from jaxtca.io.chromosomes import normalize_chromosome
from jaxtca.io.detect.cell_values import match_pattern, normalize_strings, parse_numbers, to_strings
from jaxtca.io.detect.coordinates import (
    CoordinateColumns,
    find_coordinate_columns,
    format_locus_ids,
    has_coordinate_name,
    parse_locus_ids,
    parse_positions,
    validate_unrounded_positions,
)
from jaxtca.io.detect.header import canonicalize_column_name
from jaxtca.io.detect.ids import find_id_column, is_probe_like
from jaxtca.io.detect.table_index import move_index_to_columns
from jaxtca.io.file_format import FileFormat
from jaxtca.io.formats.delimited import locate_delimited_table
from jaxtca.io.genome_builds import (
    GENOME_ATTRIBUTE,
    BuildEvidence,
    Genome,
    infer_build_from_positions,
    resolve_build,
)
from jaxtca.io.source_file import resolve_source_file, translate_read_errors
from jaxtca.io.table_reader import read_raw_table
from jaxtca.messages import Parameter, format_name_list

# Canonical column names in Illumina, Bioconductor, SeSAMe and user tables, in order of preference.
# A site can have several values in these columns, which Illumina writes as "TP53;WRAP53".
_LIST_COLUMN_ALIASES = {
    "gene": ("gene", "genes", "ucscrefgenename", "genesuniq", "genesymbol", "symbol", "genename"),
    "island": ("island", "relationtoucsccpgisland", "relationtoisland", "cgiposition", "cgi"),
    "region": ("region", "ucscrefgenegroup", "generegion", "feature"),
    "masked": ("masked",),
}
# The tokens for no chromosome or gene. EPIC v2 assigns unmapped probes to "chr0".
_MISSING_TOKENS = ("", "NA", "NaN", "nan", ".", "*", "0", "chr0")
_PREVIEW_ROWS = 1000
# Above this, float32 cannot represent every integer.
_MAX_FLOAT32_INTEGER = 2**24


class NoSharedSitesError(InputError):
    """A site table has none of the requested sites."""


class SiteAnnotations(NamedTuple):
    """The result of looking up sites in a site table.

    Attributes:
        table: By site, those of these columns that the source provides: `chromosome`, `position`
            (counted from 1), `gene`, `island` (the relation to a CpG island), `region` (the
            parts of the genes) and `masked` (as text). `attrs["genome"]` is the build of the
            positions, or None.
        absent_ids: The sites that the source lacks.
        notes: The choices that were made for an ambiguous table.
    """

    table: pd.DataFrame
    absent_ids: pd.Index
    notes: tuple[Diagnostic, ...]


class _TableColumns(NamedTuple):
    """A table whose columns are read on demand, because a whole manifest would take gigabytes."""

    names: list[str]
    previews: Sequence[Sequence[object]]
    read: Callable[[list[int]], Sequence[pa.Array | pa.ChunkedArray]]
    file_name: str
    build: str | None = None


def strip_replicate_suffixes(sites: pd.Index) -> pd.Index:
    """Remove the suffixes that distinguish replicate probes, as in `cg00000029_TC21`."""
    return pd.Index(_strip_suffixes(to_strings(sites)).to_pandas(), name=sites.name)


def read_manifest(
    source: pd.DataFrame | str | os.PathLike[str],
    sites: pd.Index,
    genome: Genome | None = None,
    preferred_genome: str | None = None,
    *,
    input_name: str = "the site table",
    text_columns: Mapping[str, Sequence[str]] = _LIST_COLUMN_ALIASES,
) -> SiteAnnotations:
    """Look up `sites` in a site table: by ID, or else by the ID without a replicate suffix.

    Args:
        source: The table. A DataFrame may state its build in `attrs["genome"]`.
        sites: The IDs. If they are loci, such as chr22:17062614, the table needs no IDs.
        genome: The build of the positions. It selects among the table's builds.
        preferred_genome: The build to select without `genome`, if the table has it.
        input_name: The table's name in messages about its build.
        text_columns: The canonical names of each column to return beside the coordinates.

    Raises:
        InputError: If `source` has no usable columns, none of the sites or invalid positions, or
            is in another build than `genome`.
    """
    columns = _open_columns(source)
    builds = find_coordinate_columns(columns.names, columns.previews.__getitem__, columns.file_name)
    coordinates = _select_build(builds, genome or preferred_genome)
    requested_ids = to_strings(sites)
    indices = _find_annotation_columns(columns, coordinates, text_columns, requested_ids)
    cells = map(normalize_strings, columns.read(list(indices.values())))
    table = pa.table(list(cells), names=list(indices))
    if "site" not in indices:
        table, requested_ids = _identify_sites_by_locus(table, coordinates, sites, columns.names)
    if "island" in table.column_names:
        table = _fill_open_sea(table)
    table = _merge_duplicate_sites(table.filter(match_pattern(table["site"], "[^.]")))
    rows = _find_site_rows(table["site"], requested_ids)
    matched = table.drop_columns("site").take(rows)
    text_names = [name for name in matched.column_names if name != "position"]
    annotations = pd.DataFrame(
        {name: _deduplicate_list_items(matched[name]) for name in text_names}, sites
    )
    absent_ids = sites[np.asarray(rows.is_null())]
    if coordinates is None:
        return SiteAnnotations(annotations, absent_ids, ())

    positions = np.where(
        annotations["chromosome"].isna(), np.nan, parse_positions(matched["position"])
    )
    validate_unrounded_positions(positions)
    annotations["chromosome"] = _unify_chromosome_spelling(annotations["chromosome"])
    annotations.insert(1, "position", pd.array(positions + coordinates.offset, "Int64"))
    # The file name of a table with several builds cannot be that of the selected columns.
    file_name = columns.file_name if len(builds) == 1 else ""
    build = resolve_build(_find_build(table, columns, coordinates), file_name, genome, input_name)
    annotations.attrs[GENOME_ATTRIBUTE] = None if build is None else build.name
    notes = coordinates.notes
    if genome is None and len(builds) > 1:
        notes += (_describe_selected_build(columns.names, builds, coordinates, build, input_name),)
    return SiteAnnotations(annotations, absent_ids, notes)


def _select_build(builds: list[CoordinateColumns], genome: str | None) -> CoordinateColumns | None:
    """Return the columns of `genome` if the table has them, or else its first coordinates."""
    matches = (columns for columns in builds if columns.build and columns.build.name == genome)
    return next(matches, builds[0] if builds else None)


def _find_build(
    table: pa.Table, columns: _TableColumns, coordinates: CoordinateColumns
) -> BuildEvidence | None:
    """Return the build that the table states, or that the positions of all its rows imply."""
    if coordinates.build is not None:
        return coordinates.build
    if columns.build is not None:
        return BuildEvidence(columns.build, f"its attrs[{GENOME_ATTRIBUTE!r}]")
    chromosomes = table["chromosome"].dictionary_encode().to_pandas()
    return infer_build_from_positions(chromosomes, parse_numbers(table["position"]).values)


def _describe_selected_build(
    names: list[str],
    builds: list[CoordinateColumns],
    selected: CoordinateColumns,
    build: BuildEvidence | None,
    input_name: str,
) -> Diagnostic:
    def describe_columns(columns: CoordinateColumns, evidence: BuildEvidence | None) -> str:
        return f"{names[columns.position]!r} ({evidence.name if evidence else 'unknown build'})"

    others = [describe_columns(other, other.build) for other in builds if other is not selected]
    return Diagnostic(
        "genome_build_selected",
        f"Used the positions in {describe_columns(selected, build)} of {input_name}, not those in "
        f"{' or '.join(others)}. To select the build, set ",
        Parameter("genome"),
        ".",
    )


def _find_site_rows(table_ids: pa.ChunkedArray, requested_ids: pa.Array) -> pa.Array:
    """Return the row of each requested ID in the table, or null."""
    rows = pc.index_in(requested_ids, table_ids)
    if rows.null_count:
        fallback_rows = pc.index_in(_strip_suffixes(requested_ids), _strip_suffixes(table_ids))
        rows = pc.coalesce(rows, fallback_rows)
    if rows.null_count == len(requested_ids):
        raise NoSharedSitesError(
            "The site table has none of the sites. It has "
            f"{format_name_list(table_ids[:3].to_pylist())}; the betas have "
            f"{format_name_list(requested_ids[:3].to_pylist())}."
        )
    return rows


def _identify_sites_by_locus(
    table: pa.Table, coordinates: CoordinateColumns | None, sites: pd.Index, names: list[str]
) -> tuple[pa.Table, pa.Array]:
    """Add a `site` column of loci to a table without IDs, and spell `sites` in the same way."""
    loci = parse_locus_ids(sites)
    if coordinates is None or loci is None:
        raise _build_missing_columns_error(names)

    def format_keys(chromosomes: pd.Series, positions: np.ndarray) -> pa.Array:
        canonical_names = chromosomes.astype("category").map(normalize_chromosome, "ignore")
        return format_locus_ids(canonical_names.astype(object), positions)

    positions = parse_positions(table["position"]) + coordinates.offset
    return (
        table.append_column("site", format_keys(table["chromosome"].to_pandas(), positions)),
        format_keys(loci["chromosome"], loci["position"].to_numpy(float, na_value=np.nan)),
    )


def _unify_chromosome_spelling(chromosomes: pd.Series) -> pd.Series:
    """Give each chromosome one spelling, in a table that was merged from "1" and "chr1"."""
    first_labels: dict[str, str] = {}
    labels = {
        label: first_labels.setdefault(normalize_chromosome(label), label)
        for label in chromosomes.cat.categories
    }
    is_uniform = len(first_labels) == len(labels)
    return chromosomes if is_uniform else chromosomes.map(labels).astype("category")


def _fill_open_sea(table: pa.Table) -> pa.Table:
    """Set `island` to "OpenSea" for the mapped sites where it is empty, as Illumina leaves it."""
    missing_tokens = pa.array(_MISSING_TOKENS, pa.large_string())
    is_open_sea = pc.is_in(table["island"], missing_tokens)
    if "chromosome" in table.column_names:
        is_open_sea = pc.and_not(is_open_sea, pc.is_in(table["chromosome"], missing_tokens))
    island = pc.if_else(is_open_sea, "OpenSea", table["island"])
    return table.set_column(table.column_names.index("island"), "island", island)


def _strip_suffixes(site_ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(site_ids, r"_[TB][CO][12]\d+$", "")


def _merge_duplicate_sites(table: pa.Table) -> pa.Table:
    """Merge the rows of a site that has one for each gene, joining its list columns with ";"."""
    if len(table["site"].unique()) == len(table):
        return table
    names = table.column_names
    list_names = [name for name in names if name in _LIST_COLUMN_ALIASES]
    key_names = [name for name in names if name not in _LIST_COLUMN_ALIASES]
    aggregations = [(name, "list") for name in list_names]
    table = table.group_by(key_names, use_threads=False).aggregate(aggregations)
    site_ids = pd.Index(table["site"].to_pandas())
    if not site_ids.is_unique:
        duplicates = format_name_list(site_ids[site_ids.duplicated()])
        raise InputError(f"The site table has two positions for {duplicates}.")
    for name in list_names:
        joined = pc.binary_join(table[f"{name}_list"], pa.scalar(";", pa.large_string()))
        table = table.append_column(name, joined)
    return table.select(names)


def _deduplicate_list_items(column: pa.ChunkedArray) -> pd.Categorical:
    """Drop repeated and missing items in each cell. Manifests list a gene for each transcript."""
    encoded = to_strings(column).dictionary_encode()
    item_lists = (dict.fromkeys(cell.split(";")) for cell in encoded.dictionary.to_pylist())
    cells = [
        ";".join(item for item in items if item not in _MISSING_TOKENS) or None
        for items in item_lists
    ]
    return pd.Categorical(cells).take(np.asarray(encoded.indices))


def _open_columns(source: pd.DataFrame | str | os.PathLike[str]) -> _TableColumns:
    if isinstance(source, pd.DataFrame):
        return _wrap_frame(source, "")
    file = resolve_source_file(source)
    with translate_read_errors(file):
        if file.format is not FileFormat.TEXT:
            return _wrap_frame(read_raw_table(file, None), file.path.name)
        table = locate_delimited_table(file)

    def read_columns(indices: list[int]) -> list[pa.ChunkedArray]:
        with translate_read_errors(file):
            return table.read_columns(indices)

    previews = [list(column) for column in zip(*table.preview_rows, strict=True)]
    return _TableColumns(table.names, previews, read_columns, file.path.name)


def _wrap_frame(source: pd.DataFrame, file_name: str) -> _TableColumns:
    table = move_index_to_columns(source)

    def read_column(index: int) -> pa.Array:
        column = table.iloc[:, index]
        if str(column.dtype).lower() == "float32" and column.max() > _MAX_FLOAT32_INTEGER:
            raise InputError(
                f"The column {column.name!r} is float32, which has rounded its positions. Export "
                "the table again from its source, with integers."
            )
        return to_strings(column)

    return _TableColumns(
        names=[str(name) for name in table.columns],
        previews=[column.tolist() for _, column in table.head(_PREVIEW_ROWS).items()],
        read=lambda indices: list(map(read_column, indices)),
        file_name=file_name,
        build=source.attrs.get(GENOME_ATTRIBUTE),
    )


def _find_annotation_columns(
    columns: _TableColumns,
    coordinates: CoordinateColumns | None,
    text_columns: Mapping[str, Sequence[str]],
    site_ids: pa.Array,
) -> dict[str, int]:
    """Map `site`, `chromosome`, `position` and `text_columns` to indices, where they exist."""
    canonical_names = [canonicalize_column_name(name) for name in columns.names]
    indices = {}
    for field, aliases in text_columns.items():
        matches = (canonical_names.index(alias) for alias in aliases if alias in canonical_names)
        index = next(matches, None)
        # If the rows are islands or regions, a first column of that name contains their IDs.
        if index is not None and not (index == 0 and field in ("island", "region")):
            indices[field] = index
            canonical_names[index] = ""  # "alt" is an alias of both alleles
    candidates = list(range(len(columns.names)))
    if coordinates is not None:
        coordinate_indices = coordinates.chromosome, coordinates.position, coordinates.end
        candidates = [index for index in candidates if index not in coordinate_indices]
    elif not indices or has_coordinate_name(columns.names):
        raise _build_missing_columns_error(columns.names)
    site_index = _find_site_column(columns, candidates, set(indices.values()), site_ids)
    indices = {field: index for field, index in indices.items() if index != site_index}
    if coordinates is not None:
        indices = {"chromosome": coordinates.chromosome, "position": coordinates.position} | indices
    elif not indices:
        raise _build_missing_columns_error(columns.names)
    return indices if site_index is None else {"site": site_index} | indices


def _find_site_column(
    columns: _TableColumns, candidates: list[int], text_indices: set[int], site_ids: pa.Array
) -> int | None:
    """Return the likeliest ID column, unless only another has the sites, as QTLtools' `gene`."""
    previews = {index: normalize_strings(columns.previews[index]) for index in candidates}
    plausible = [
        index for index in candidates if index not in text_indices or is_probe_like(previews[index])
    ]
    names = [columns.names[index] for index in plausible]
    best = find_id_column(names, [previews[index] for index in plausible], None)
    likeliest = None if best is None else plausible[best]
    if likeliest is not None and pc.any(pc.is_in(site_ids, previews[likeliest])).as_py():
        return likeliest
    distinct = [
        index for index in candidates if index == likeliest or _is_distinct(previews[index])
    ]
    distinct.sort(key=lambda index: index != likeliest)
    base_ids = _strip_suffixes(site_ids)

    def has_sites(cells: pa.Array | pa.ChunkedArray) -> bool:
        return bool(pc.any(pc.is_in(base_ids, _strip_suffixes(normalize_strings(cells)))).as_py())

    for index in distinct:
        if has_sites(previews[index]):
            return index
    # A table of variants may have rsIDs and loci, with the requested ones below its first rows.
    named = [index for index in distinct if match_pattern(previews[index], r"\D\d").any()]
    is_cpg = match_pattern(site_ids[:_PREVIEW_ROWS], "^cg").any()
    if len(named) > 1 and not is_cpg:
        for index, cells in zip(named, columns.read(named), strict=True):
            if has_sites(cells):
                return index
    has_locus_ids = parse_locus_ids(pd.Index(site_ids[:_PREVIEW_ROWS].to_pylist())) is not None
    if has_locus_ids and likeliest is not None:
        return likeliest if match_pattern(previews[likeliest], r"\w[:_.-]\d").all() else None
    return likeliest


def _is_distinct(cells: pa.Array) -> bool:
    present = cells.filter(match_pattern(cells, "[^.]"))
    return len(present.unique()) == len(present)


def _build_missing_columns_error(names: list[str]) -> InputError:
    return InputError(
        "A site table needs a column of site IDs, with chromosome (CHR) and position (MAPINFO), "
        f"or gene (UCSC_RefGene_Name), or all three. It has {format_name_list(names, 12)}."
    )
