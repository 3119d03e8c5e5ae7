"""Convert a matrix to a Zarr store with fast random access, for `jaxtca convert`."""

import os
import re
from collections.abc import Mapping

import numpy as np

from jaxtca.disk import check_free_space
from jaxtca.io.matrix import Matrix
from jaxtca.io.write.atomic import validate_output_path, write_atomically
from jaxtca.io.write.provenance import create_provenance
from jaxtca.io.write.zarr import CHUNK_VALUES, create_store, finalize_store, write_chunks

_RESERVED_ARRAY_NAMES = ("betas", "site", "sample")


def write_matrix_store(
    matrix: Matrix,
    path: str | os.PathLike[str],
    *,
    overwrite: bool,
    metadata: Mapping[str, object] | None = None,
) -> None:
    """Write a store with `betas` (site, sample) in float32, and the sample sheet's columns.

    `metadata` has the provenance and notes. By default they are those of a conversion.
    """
    site_count, sample_count = matrix.shape
    path = validate_output_path(path, overwrite)
    check_free_space(path, 4 * site_count * sample_count, "The store", "Choose another disk.")
    chunk_rows = max(CHUNK_VALUES // sample_count, 1)
    row_chunks = np.split(np.arange(site_count), range(chunk_rows, site_count, chunk_rows))
    chunks = ({"betas": np.asarray(matrix.read(rows), np.float32)} for rows in row_chunks)
    sample_sheet = matrix.sample_sheet
    if sample_sheet is not None:
        sample_sheet = sample_sheet.reindex(matrix.samples).rename(columns=_make_array_name)
        sample_sheet = sample_sheet.loc[:, ~sample_sheet.columns.str.lower().duplicated()]
    axes = {"site": matrix.sites, "sample": matrix.samples}
    metadata = metadata or {"provenance": create_provenance("convert"), "notes": list(matrix.notes)}
    with write_atomically(path, overwrite) as temporary_path:
        create_store(temporary_path, axes, sample_sheet)
        write_chunks(temporary_path, axes, chunks)
        finalize_store(temporary_path, metadata)


def _make_array_name(column_name: str) -> str:
    """Return a name that is valid for the array's directory on any file system."""
    name = re.sub(r'[\\/:*?"<>|\x00-\x1f]|^\.', "_", column_name)[:100]
    return f"{name}_" if name.lower() in _RESERVED_ARRAY_NAMES else name
