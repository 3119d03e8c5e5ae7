"""Stream a sites × samples × cell types tensor to disk."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, combinations_with_replacement, islice
from math import ceil, prod
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from jaxtca.concurrency import map_on_io_threads
from jaxtca.disk import check_free_space
from jaxtca.errors import InputError
from jaxtca.io.write.atomic import write_atomically
from jaxtca.io.write.delimited import convert_to_cells, format_header, format_rows
from jaxtca.io.write.lock import get_staging_parent
from jaxtca.io.write.resumable_files import ResumableFiles, WriteCheckpoint
from jaxtca.io.write.tables import TABLE_EXTENSIONS, format_json
from jaxtca.io.write.zarr import (
    CHUNK_VALUES,
    ArrayBlock,
    create_store,
    finalize_store,
    write_chunks,
)
from jaxtca.messages import Parameter
from jaxtca.row_groups import regroup_rows

TENSOR_FORMATS = ("zarr", *TABLE_EXTENSIONS)
# A killed run loses at most one stage: about 500 MB.
_CHUNKS_PER_STAGE = 64
# Parquet keeps metadata for every column of every row group in memory, so row groups are large.
_ROW_GROUP_VALUES = 1 << 25
# Bytes on disk for each byte in memory.
_SIZE_RATIOS = {"zarr": 1, "parquet": 1.05, "csv": 2.9, "tsv": 2.9, "csv.gz": 1.4, "tsv.gz": 1.4}
_WINDOWS_RESERVED_NAME = re.compile(r"(?i)con|prn|aux|nul|(com|lpt)\d")


def write_tensor(
    path: str | os.PathLike[str],
    axes: Mapping[str, pd.Index],
    stream_blocks: Callable[[int], Iterator[ArrayBlock]],
    *,
    format: str,
    metadata: Mapping[str, object],
    overwrite: bool,
    checkpoint: WriteCheckpoint | None = None,
) -> int:
    """Write a Zarr store, or a directory with a sites × samples table for each cell type.

    The tables of the array "mean" are named TYPE.tsv, those of another array TYPE.NAME.tsv, and
    those of an array by pair of cell types TYPE.NAME.OTHER.tsv.

    Args:
        path: The output directory.
        axes: The labels of "site", "sample" and "cell_type", and of a fourth axis if there is an
            array by pair of cell types.
        stream_blocks: Given a site index, yields consecutive blocks from that site on. Each has
            "clipped", each site's number of clipped values, and arrays such as "mean" and "sd".
        format: One of `TENSOR_FORMATS`.
        metadata: The provenance and notes.
        overwrite: Whether to replace an existing output.
        checkpoint: In a resumable run, the checkpoint of this pass. A later call resumes from it.

    Returns:
        The total number of clipped values.

    Raises:
        InputError: If `format` is unknown, `path` may not be replaced, or the disk is too small.
    """
    if format not in TENSOR_FORMATS:
        raise InputError(
            Parameter("format"), f" must be one of {', '.join(TENSOR_FORMATS)}, not {format!r}."
        )
    site_count = len(axes["site"])
    values_per_site = prod(len(labels) for name, labels in axes.items() if name != "site")
    chunk_values = _ROW_GROUP_VALUES if format == "parquet" else CHUNK_VALUES
    chunk_rows = max(chunk_values // values_per_site, 1)
    # A Parquet file cannot be appended to, so it is written in one stage.
    stage_rows = site_count if format == "parquet" else chunk_rows * _CHUNKS_PER_STAGE
    with write_atomically(path, overwrite) as temporary_path:
        directory = checkpoint.get_private_directory() / "tensor" if checkpoint else temporary_path
        files = ResumableFiles(directory, checkpoint)
        chunks: Iterator[ArrayBlock] = iter(())
        if remaining_count := site_count - files.site_count:
            blocks = stream_blocks(files.site_count)
            first_block = next(blocks)
            _check_tensor_fits(path, first_block, remaining_count, format)
            chunks = _regroup_blocks(first_block, blocks, chunk_rows, remaining_count)
        if format == "zarr" and not files.site_count:
            create_store(directory, axes)
        for start in range(files.site_count, site_count, stage_rows):
            stage_chunks = islice(chunks, ceil(stage_rows / chunk_rows))
            clipped_count = _write_stage(stage_chunks, files, axes, format)
            files.commit_stage(min(start + stage_rows, site_count), clipped_count)
        _write_metadata({**metadata, "clipped": files.clipped_count}, directory, axes, format)
        if checkpoint:
            shutil.move(directory, temporary_path)
    return files.clipped_count


def make_file_stems(names: Iterable[object]) -> list[str]:
    """Convert `names` to stems that are valid and distinct on any file system."""
    stems: list[str] = []
    for name in names:
        stem = re.sub(r"[^\w+-]+", "_", str(name))[:60].lstrip("-") or "_"
        while stem.lower() in map(str.lower, stems) or _WINDOWS_RESERVED_NAME.fullmatch(stem):
            stem += "_"
        stems.append(stem)
    return stems


def _check_tensor_fits(
    path: str | os.PathLike[str], block: ArrayBlock, site_count: int, format: str
) -> None:
    """Check the free space for `site_count` sites with the arrays that `block` has."""
    site_bytes = sum(values[0].nbytes for values in block.values())
    check_free_space(
        get_staging_parent(Path(path).expanduser().resolve()),
        int(site_count * site_bytes * _SIZE_RATIOS[format]),
        "The tensor",
        "Choose fewer sites, or another disk.",
    )


def _regroup_blocks(
    first_block: ArrayBlock, other_blocks: Iterable[ArrayBlock], chunk_rows: int, site_count: int
) -> Iterator[ArrayBlock]:
    """Regroup the blocks into chunks, or raise `ValueError` unless they have `site_count` sites."""
    names = list(first_block)

    def stream_array_lists() -> Iterator[list[np.ndarray]]:
        streamed_count = 0
        for block in chain([first_block], other_blocks):
            streamed_count += len(block["mean"])
            if streamed_count > site_count:
                raise ValueError(f"The blocks contain more than {site_count} sites.")
            yield [block[name] for name in names]
        if streamed_count < site_count:
            raise ValueError(f"The blocks contain {streamed_count} of {site_count} sites.")

    for arrays in regroup_rows(stream_array_lists(), chunk_rows):
        yield dict(zip(names, arrays, strict=True))


def _write_stage(
    chunks: Iterable[ArrayBlock], files: ResumableFiles, axes: Mapping[str, pd.Index], format: str
) -> int:
    """Append `chunks` to the files, and return their number of clipped values."""
    clipped_counts = []

    def stream_value_arrays() -> Iterator[ArrayBlock]:
        for chunk in chunks:
            clipped_counts.append(int(chunk["clipped"].sum(dtype=float)))
            yield {name: values for name, values in chunk.items() if name != "clipped"}

    if format == "zarr":
        write_chunks(files.directory, axes, stream_value_arrays(), files.site_count)
    else:
        table_chunks = _split_into_tables(stream_value_arrays(), files, axes, format)
        if format == "parquet":
            _write_parquet_tables(table_chunks, axes["sample"])
        else:
            _append_delimited_tables(table_chunks, axes["sample"], format)
    return sum(clipped_counts)


def _write_metadata(
    metadata: Mapping[str, object], directory: Path, axes: Mapping[str, pd.Index], format: str
) -> None:
    if format == "zarr":
        finalize_store(directory, metadata)
        return
    cell_types = axes["cell_type"]
    stems = dict(zip(map(str, cell_types), make_file_stems(cell_types), strict=True))
    (directory / "tensor.json").write_bytes(format_json({**metadata, "cell_types": stems}).encode())


@dataclass(frozen=True)
class _TableChunk:
    """Consecutive rows of the sites × samples table at `path`."""

    path: Path
    sites: pd.Index
    values: np.ndarray

    def build_sample_columns(self) -> list[pa.Array]:
        columns = np.ascontiguousarray(self.values.T)
        return [pa.array(column, from_pandas=True) for column in columns]


def _split_into_tables(
    chunks: Iterable[ArrayBlock],
    files: ResumableFiles,
    axes: Mapping[str, pd.Index],
    extension: str,
) -> Iterator[_TableChunk]:
    """Yield each array of each chunk separately for each cell type, or pair of cell types."""
    stems = make_file_stems(axes["cell_type"])
    start = files.site_count
    for chunk in chunks:
        stop = start + len(chunk["mean"])
        for name, values in chunk.items():
            values_by_type = np.moveaxis(values, (0, 1), (-2, -1))
            # A covariance is symmetric, so each pair of cell types is written once.
            for type_indices in combinations_with_replacement(range(len(stems)), values.ndim - 2):
                first_stem, *other_stems = (stems[index] for index in type_indices)
                name_parts = [first_stem] if name == "mean" else [first_stem, name, *other_stems]
                path = files.directory / ".".join([*name_parts, extension])
                yield _TableChunk(path, axes["site"][start:stop], values_by_type[type_indices])
        start = stop


def _append_delimited_tables(
    chunks: Iterable[_TableChunk], samples: pd.Index, extension: str
) -> None:
    def format_chunk(chunk: _TableChunk) -> tuple[Path, bytes]:
        columns = [convert_to_cells(chunk.sites), *chunk.build_sample_columns()]
        return chunk.path, format_rows(columns, extension)

    for path, content in map_on_io_threads(format_chunk, chunks):
        with path.open("ab") as stream:
            if not stream.tell():
                stream.write(format_header(["site", *samples], extension))
            stream.write(content)


def _write_parquet_tables(chunks: Iterable[_TableChunk], samples: pd.Index) -> None:
    with ExitStack() as stack:
        writers: dict[Path, pq.ParquetWriter] = {}
        for chunk in chunks:
            columns = [pa.array(chunk.sites.tolist()), *chunk.build_sample_columns()]
            table = pa.table(columns, names=["site", *samples])
            if chunk.path not in writers:
                writer = pq.ParquetWriter(
                    chunk.path, table.schema, use_dictionary=False, write_statistics=False
                )
                writers[chunk.path] = stack.enter_context(writer)
            writers[chunk.path].write_table(table)
