"""Detect a file's compression and format from its first bytes."""

import bz2
import gzip
import lzma
import re
from collections.abc import Callable
from enum import StrEnum
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO, cast

from jaxtca.errors import InputError
from jaxtca.io.read_errors import translate_path_errors


class FileFormat(StrEnum):
    """The supported formats of matrices and tables."""

    TEXT = "text"
    PARQUET = "parquet"
    FEATHER = "feather"
    ZARR = "zarr"
    H5AD = "h5ad"
    R = "r"
    EXCEL = "excel"


SINGLE_TABLE_FORMATS = (FileFormat.TEXT, FileFormat.PARQUET, FileFormat.FEATHER)

type _Decompressor = Callable[[Path], BufferedIOBase]

_DECOMPRESSORS: dict[bytes, _Decompressor] = {
    b"\x1f\x8b": gzip.GzipFile,
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ\0": lzma.LZMAFile,
}
# Extensions are unreliable: R files, for example, are also named .Robj, .Rdat and .dat.
_SIGNATURES = {
    FileFormat.PARQUET: rb"PAR1[^ -~\t\r\n]",
    FileFormat.FEATHER: rb"ARROW1\0",
    FileFormat.H5AD: rb"\x89HDF\r\n",
    FileFormat.EXCEL: rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    FileFormat.R: rb"RD[ABX][23]\r?\n|[XB]\n[\0-\3]{4}|A\r?\n[23]\r?\n\d{6}\r?\n",
}
_ZARR_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")

# The values complete an error message that starts with the path.
_PICKLE_REASON = "is a pickle, and loading one can run any code. Save the data as Parquet or CSV"
_UNSUPPORTED_EXTENSIONS = {
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), _PICKLE_REASON),
    **dict.fromkeys((".zip", ".tar", ".tgz"), "is an archive. Extract it first"),
    **dict.fromkeys((".npy", ".npz"), "contains no IDs. Pass the array itself, or save a table"),
    **dict.fromkeys(
        (".nc", ".sav", ".dta", ".sas7bdat", ".zst"),
        "has an unsupported format. Save the data as Parquet or CSV",
    ),
    ".idat": "contains raw signals. Pass its directory to `jaxtca preprocess` or `jaxtca ewas`",
}
_UNSUPPORTED_SIGNATURES = {
    rb"\x80[\x02-\x05]": _PICKLE_REASON,
    rb"FEA1\0": "has Feather format version 1. Save it again with the arrow package",
}


def detect_file_format(path: Path) -> FileFormat:
    """Return the format of an existing path. A file without a known signature is text.

    Raises:
        InputError: If the file is empty, cannot be decompressed, or has an unsupported format.
    """
    if path.is_dir():
        if is_zarr_store(path):
            return FileFormat.ZARR
        raise InputError(f"{path} is a directory, but not a Zarr store. Specify a file.")
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save the data to a file first.")
    is_compressed = _detect_decompressor(path) is not None
    for extension in path.suffixes[-2:] if is_compressed else path.suffixes[-1:]:
        if reason := _UNSUPPORTED_EXTENSIONS.get(extension.lower()):
            raise InputError(f"{path} {reason}.")
    with translate_path_errors(path), open_decompressed(path) as stream:
        first_bytes = stream.read(32)
    if not first_bytes:
        raise InputError(f"{path} is empty.")
    for signature, reason in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, first_bytes):
            raise InputError(f"{path} {reason}.")
    file_format = next(
        (name for name, signature in _SIGNATURES.items() if re.match(signature, first_bytes)),
        FileFormat.TEXT,
    )
    if is_compressed and file_format not in (FileFormat.TEXT, FileFormat.R):
        raise InputError(f"{path} must be decompressed first.")
    return file_format


def is_zarr_store(directory: Path) -> bool:
    """Return whether `directory` has the metadata of a Zarr group or array."""
    return any((directory / name).exists() for name in _ZARR_METADATA_FILES)


def open_decompressed(path: Path) -> BinaryIO:
    """Open a plain, gzip, bzip2 or xz file as a stream of decompressed bytes."""
    decompressor = _detect_decompressor(path)
    return path.open("rb") if decompressor is None else cast(BinaryIO, decompressor(path))


def _detect_decompressor(path: Path) -> _Decompressor | None:
    with path.open("rb") as stream:
        first_bytes = stream.read(8)
    for signature, decompressor in _DECOMPRESSORS.items():
        if first_bytes.startswith(signature):
            return decompressor
    return None
