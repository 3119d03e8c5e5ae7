"""Zarr stores: an unlabelled array, xarray's layout, or AnnData's layout."""

import numpy as np
import pandas as pd

from jaxtca.errors import InputError
from jaxtca.io.detect.cell_values import to_strings
from jaxtca.io.detect.column_roles import NO_IDS_MESSAGE, MatrixHints
from jaxtca.io.detect.ids import (
    build_id_index,
    build_positional_ids,
    build_site_index,
    is_transposed,
)
from jaxtca.io.detect.table_index import build_sample_sheet
from jaxtca.io.formats.anndata import is_anndata_store, open_anndata_matrix
from jaxtca.io.matrix import Matrix
from jaxtca.io.source_file import SourceFile, select_part
from jaxtca.io.storage.chunked_array import ArrayStore, is_array_node, open_store_root

# The attributes with which xarray packs floats into integers.
_PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "missing_value")


def open_zarr_matrix(file: SourceFile, hints: MatrixHints) -> Matrix:
    """Open the matrix in a Zarr store of any supported layout."""
    with open_store_root(file) as root:
        if is_array_node(root):
            return _open_unlabelled_array(file, root.shape)
        if is_anndata_store(root):
            return open_anndata_matrix(file, hints)
    return _open_xarray_store(file, hints.samples)


def _open_unlabelled_array(file: SourceFile, shape: tuple[int, ...]) -> Matrix:
    sites, samples = build_positional_ids(shape)
    matrix = ArrayStore(file, None, is_transposed=False).build_matrix(sites, samples)
    matrix.labelled = False
    return matrix


def _open_xarray_store(file: SourceFile, known_samples: pd.Index | None) -> Matrix:
    import xarray

    is_consolidated = (file.path / ".zmetadata").exists()
    with xarray.open_zarr(file.path, chunks=None, consolidated=is_consolidated) as dataset:
        names = [str(name) for name, array in dataset.data_vars.items() if array.ndim == 2]
        array = dataset[select_part(names, file.part)]
        is_packed = any(key in array.encoding for key in _PACKING_ATTRIBUTES)
        if is_packed or array.encoding["dtype"].kind != "f":
            raise InputError(f"{array.name!r} is packed or contains integers. Store it as floats.")
        labels = {axis: to_strings(dataset[axis].to_numpy()) for axis in array.dims}
        row_labels, column_labels = labels.values()
        is_row_axis_named_sample = "sample" in str(array.dims[0]).lower()
        transposed = is_transposed(row_labels, column_labels, known_samples) or (
            is_row_axis_named_sample and not is_transposed(column_labels, row_labels, known_samples)
        )
        site_axis, sample_axis = array.dims[::-1] if transposed else array.dims
        if sample_axis in dataset.coords and site_axis not in dataset.coords:
            raise InputError(NO_IDS_MESSAGE)
        store = ArrayStore(file, str(array.name), transposed, array.encoding.get("_FillValue"))
        matrix = store.build_matrix(
            build_site_index(labels[site_axis]), build_id_index(labels[sample_axis], "sample")
        )
        matrix.labelled = sample_axis in dataset.coords
        sheet_columns = {
            name: _replace_empty_strings(variable.to_numpy())
            for name, variable in dataset.variables.items()
            if variable.dims == (sample_axis,) and name != sample_axis
        }
    matrix.sample_sheet = build_sample_sheet(pd.DataFrame(sheet_columns), matrix.samples)
    return matrix


def _replace_empty_strings(values: np.ndarray) -> np.ndarray:
    """Replace "" by NaN, because Zarr's strings have no other missing value."""
    if values.dtype.kind not in "OTU":
        return values
    return np.array([value or np.nan for value in values.tolist()], object)
