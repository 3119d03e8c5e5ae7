"""`open_matrix`: open a file or an object as a `Matrix`."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, cast

import pandas as pd

from jaxtca.io.detect.column_roles import MatrixHints
from jaxtca.io.detect.ids import as_id_index
from jaxtca.io.file_format import FileFormat
from jaxtca.io.formats.anndata import open_anndata_matrix, wrap_anndata
from jaxtca.io.formats.delimited import open_delimited_matrix
from jaxtca.io.formats.excel import open_excel_matrix
from jaxtca.io.formats.feather import open_feather_matrix
from jaxtca.io.formats.in_memory import wrap_array, wrap_frame
from jaxtca.io.formats.parquet import open_parquet_matrix
from jaxtca.io.formats.r import open_r_matrix
from jaxtca.io.formats.zarr import open_zarr_matrix
from jaxtca.io.input_files import attach_input_files, get_input_files, track_input_files
from jaxtca.io.matrix import Matrix, SupportsShape
from jaxtca.io.replicates import average_replicate_probes
from jaxtca.io.source_file import SourceFile, resolve_source_file, translate_read_errors

if TYPE_CHECKING:
    from anndata import AnnData

MATRIX_OPENERS: dict[FileFormat, Callable[[SourceFile, MatrixHints], Matrix]] = {
    FileFormat.TEXT: open_delimited_matrix,
    FileFormat.PARQUET: open_parquet_matrix,
    FileFormat.FEATHER: open_feather_matrix,
    FileFormat.ZARR: open_zarr_matrix,
    FileFormat.H5AD: open_anndata_matrix,
    FileFormat.R: open_r_matrix,
    FileFormat.EXCEL: open_excel_matrix,
}


@track_input_files
def open_matrix(
    source: str | os.PathLike[str] | pd.DataFrame | Matrix | SupportsShape,
    *,
    samples: Iterable[str] | None = None,
    whole_numbers: bool = False,
) -> Matrix:
    """Open a matrix of betas once, for use in several analyses.

    The format, the orientation and the columns that are not samples are detected. Replicate probes
    that share a name are averaged. Except for R and Excel files, memory use does not grow with the
    size of the file.

    Args:
        source: A path (delimited text, a GEO series matrix, Parquet, Feather, Zarr, .h5ad, an R
            file or Excel), a DataFrame, an AnnData object, a DataArray, or a sites × samples array.
            `"FILE::NAME"` selects one object, layer or worksheet of a file.
        samples: Sample IDs from another table. They determine which axis has the samples, and do
            not subset it. By default, probe names such as cg00000029 determine the orientation.
        whole_numbers: Whether the values are genotypes, so that a column of 0, 1 and 2 is a sample
            and not an annotation.

    Returns:
        A sites × samples matrix with the attributes `shape`, `sites`, `samples`, `sample_sheet`
        (None unless the source has one) and `notes`. `read(rows)` returns the sites at the given
        indices as a NumPy array, which must not be modified.

    Raises:
        InputError: If the file is missing, corrupt or of an unsupported format, if it has no betas,
            or if IDs are missing or duplicated.

    Example:
        >>> cohort.betas.to_parquet("betas.parquet")
        >>> betas = jaxtca.open_matrix("betas.parquet")
        >>> betas.shape
        (200, 120)
        >>> betas.read(np.arange(8)).shape
        (8, 120)
    """
    if isinstance(source, Matrix):
        return source
    matrix = _open_source(source, MatrixHints(as_id_index(samples), whole_numbers))
    matrix.input_files = get_input_files()
    if matrix.sample_sheet is not None:
        attach_input_files(matrix.sample_sheet)
    return matrix


def _open_source(
    source: str | os.PathLike[str] | pd.DataFrame | SupportsShape, hints: MatrixHints
) -> Matrix:
    if isinstance(source, str | os.PathLike):
        file = resolve_source_file(source)
        with translate_read_errors(file):
            return average_replicate_probes(MATRIX_OPENERS[file.format](file, hints))
    if hasattr(source, "obs") and hasattr(source, "var_names"):
        return average_replicate_probes(wrap_anndata(cast("AnnData", source), hints))
    if hasattr(source, "to_pandas") and getattr(source, "ndim", 2) == 2:
        source = source.to_pandas()
    if isinstance(source, pd.DataFrame):
        return average_replicate_probes(wrap_frame(source, hints))
    return wrap_array(source)
