"""AnnData objects, .h5ad files and AnnData's Zarr stores."""

import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pandas as pd

from jaxtca.errors import InputError
from jaxtca.io.detect.column_roles import MatrixHints
from jaxtca.io.detect.ids import build_id_index, build_site_index, is_transposed
from jaxtca.io.detect.table_index import build_sample_sheet
from jaxtca.io.file_format import FileFormat
from jaxtca.io.formats.in_memory import convert_to_float_array
from jaxtca.io.matrix import ArrayMatrix, Matrix
from jaxtca.io.optional_imports import import_optional
from jaxtca.io.source_file import (
    SourceFile,
    resolve_source_file,
    select_part,
    translate_read_errors,
)
from jaxtca.io.storage.chunked_array import ArrayStore, StoreNode, is_array_node, open_store_root

if TYPE_CHECKING:
    from anndata import AnnData


@dataclass(frozen=True)
class _AnnDataAxes:
    """The labels of an AnnData matrix. `is_transposed` is the usual case: `obs` are the samples."""

    is_transposed: bool
    sites: pd.Index
    samples: pd.Index
    sample_sheet: pd.DataFrame | None


def is_anndata_store(root: StoreNode) -> bool:
    """Return whether a Zarr or HDF5 group has AnnData's layout."""
    return "obs" in root and "var" in root and not is_array_node(root["obs"])


def open_anndata_matrix(file: SourceFile, hints: MatrixHints) -> Matrix:
    """Open `X`, or the layer `file.part`, of an .h5ad file or a Zarr store."""
    anndata = import_optional("anndata")
    with open_store_root(file) as root:
        if not is_anndata_store(root):
            raise InputError("This is not an AnnData file: it has no obs and var.")
        paths = ["X"] * ("X" in root) + [f"layers/{name}" for name in root.get("layers", ())]
        array_path = "X" if "X" in paths and file.part is None else select_part(paths, file.part)
        with warnings.catch_warnings(action="ignore", category=anndata.OldFormatWarning):
            obs = anndata.io.read_elem(root["obs"])
            var = anndata.io.read_elem(root["var"])
    return _open_stored_array(file, array_path, _detect_axes(obs, var, hints))


def wrap_anndata(data: "AnnData", hints: MatrixHints) -> Matrix:
    """Wrap `data.X`. A backed object's values stay in its file."""
    # The labels of a backed object may have been edited since its file was read.
    axes = _detect_axes(data.obs, data.var, hints)
    if data.isbacked and not data.is_view:
        file = resolve_source_file(str(data.filename))
        with translate_read_errors(file):
            return _open_stored_array(replace(file, format=FileFormat.H5AD), "X", axes)
    array = (data.to_memory() if data.isbacked else data).X
    if array is None:
        raise InputError("The AnnData object has no X. Pass a layer, as `data.to_df(layer)`.")
    values = convert_to_float_array(array)
    matrix = ArrayMatrix(values.T if axes.is_transposed else values, axes.sites, axes.samples)
    matrix.sample_sheet = axes.sample_sheet
    return matrix


def _open_stored_array(file: SourceFile, array_path: str, axes: _AnnDataAxes) -> Matrix:
    matrix = ArrayStore(file, array_path, axes.is_transposed).build_matrix(axes.sites, axes.samples)
    matrix.sample_sheet = axes.sample_sheet
    return matrix


def _detect_axes(obs: pd.DataFrame, var: pd.DataFrame, hints: MatrixHints) -> _AnnDataAxes:
    obs_are_samples = not is_transposed(var.index, obs.index, hints.samples)
    sample_table, site_table = (obs, var) if obs_are_samples else (var, obs)
    samples = build_id_index(sample_table.index, "sample")
    return _AnnDataAxes(
        is_transposed=obs_are_samples,
        sites=build_site_index(site_table.index),
        samples=samples,
        sample_sheet=build_sample_sheet(sample_table, samples),
    )
