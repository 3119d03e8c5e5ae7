"""Write labelled Zarr stores in xarray's layout."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd

from jaxtca.io.detect.cell_values import to_strings
from jaxtca.io.write.tables import format_json

if TYPE_CHECKING:
    from zarr import Group

# Arrays by name, each with the same consecutive sites on its first axis.
type ArrayBlock = Mapping[str, np.ndarray]

# The target size of a chunk of one array.
CHUNK_VALUES = 1 << 21


def create_store(
    path: Path, axes: Mapping[str, pd.Index], sample_sheet: pd.DataFrame | None = None
) -> None:
    """Create a store with the labels of `axes` and the columns of `sample_sheet`."""
    root = _open_root_group(path, "w")
    for axis_name, labels in axes.items():
        _write_vector(root, axis_name, axis_name, labels)
    for column_name, column in () if sample_sheet is None else sample_sheet.items():
        _write_vector(root, column_name, "sample", column)


def write_chunks(
    path: Path, axes: Mapping[str, pd.Index], chunks: Iterable[ArrayBlock], first_site: int = 0
) -> None:
    """Write consecutive `chunks` of sites from the index `first_site`, creating arrays as needed.

    An array's first chunk sets its chunk shape. Values are not compressed, because noisy floats
    barely shrink and reading would be slower.
    """
    root = _open_root_group(path, "r+")
    arrays = dict(root.arrays())
    start = first_site
    for chunk in chunks:
        for name, values in chunk.items():
            if name not in arrays:
                dimensions = list(axes)[: values.ndim]
                arrays[name] = root.create_array(
                    name,
                    shape=tuple(len(axes[axis_name]) for axis_name in dimensions),
                    chunks=values.shape,
                    dtype=values.dtype,
                    fill_value=np.nan,
                    compressors=None,
                    attributes={"_ARRAY_DIMENSIONS": dimensions, "all_chunks_stored": 1},
                )
            array = arrays[name].with_config({"write_empty_chunks": True})
            array[start : start + len(values)] = values
        start += len(values)


def finalize_store(path: Path, metadata: Mapping[str, object]) -> None:
    """Store `metadata` as the root's attributes, and consolidate the store's metadata."""
    import zarr

    _open_root_group(path, "r+").attrs.update(json.loads(format_json(metadata)))
    zarr.consolidate_metadata(str(path), zarr_format=2)


def _open_root_group(path: Path, mode: Literal["w", "r+"]) -> "Group":
    import zarr

    # R's Zarr packages read format version 2.
    return zarr.open_group(str(path), mode=mode, zarr_format=2, use_consolidated=False)


def _write_vector(root: "Group", name: str, axis_name: str, vector: pd.Index | pd.Series) -> None:
    """Write a numeric column as numbers, and an index or any other column as strings."""
    is_numeric = isinstance(vector, pd.Series) and vector.to_numpy().dtype.kind in "fiu"
    values = vector.to_numpy() if is_numeric else to_strings(vector).to_numpy(zero_copy_only=False)
    array = root.create_array(
        name,
        shape=values.shape,
        chunks=values.shape,
        dtype=values.dtype if is_numeric else str,
        fill_value=None,
        attributes={"_ARRAY_DIMENSIONS": [axis_name]},
        config={"write_empty_chunks": True},
    )
    array[:] = values
