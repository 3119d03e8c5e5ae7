"""Resolve the name of an input to a `SourceFile`, and attribute read errors to it."""

import hashlib
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from jaxtca.errors import InputError
from jaxtca.io.file_format import (
    SINGLE_TABLE_FORMATS,
    FileFormat,
    detect_file_format,
    open_decompressed,
)
from jaxtca.io.input_files import register_input_file
from jaxtca.io.read_errors import translate_path_errors
from jaxtca.messages import format_name_list


@dataclass(frozen=True)
class SourceFile:
    """An input file or Zarr directory.

    Attributes:
        path: The absolute path.
        format: The format, detected from the content.
        part: The name of one R object, worksheet, AnnData layer or Zarr variable in the file.
    """

    path: Path
    format: FileFormat
    part: str | None = None

    def open(self) -> BinaryIO:
        """Open the file as a stream of decompressed bytes."""
        return open_decompressed(self.path)

    def fingerprint(self) -> str:
        """Hash the name, size and modification time of the file, or of a directory's files."""
        digest = hashlib.sha256(repr(self).encode())
        for path in sorted(self.path.rglob("*")) if self.path.is_dir() else [self.path]:
            status = path.stat()
            digest.update(repr((path.name, status.st_size, status.st_mtime_ns)).encode())
        return digest.hexdigest()


def resolve_source_file(name: str | os.PathLike[str]) -> SourceFile:
    """Resolve `PATH` or `PATH::PART`, detect the file's format, and register it as an input.

    Raises:
        InputError: If the file does not exist or has an unsupported format.
    """
    path_text = os.fspath(name)
    part = None
    if "://" in path_text:
        raise InputError(f"{path_text} is a URL. Download it first.")
    if "::" in path_text and not os.path.exists(path_text):
        path_text, part = path_text.rsplit("::", 1)
    path = Path(path_text).expanduser().absolute()
    if not path.exists():
        raise InputError(f"{path_text} does not exist.")
    file = SourceFile(path, detect_file_format(path), part)
    if part is not None and file.format in SINGLE_TABLE_FORMATS:
        raise InputError(f"{path_text} contains only one table. Remove '::{part}' from the path.")
    register_input_file(path)
    return file


def select_part(names: list[str], part: str | None) -> str:
    """Return the name that `part` requests, else the only one that has "beta", or the only one.

    Args:
        names: The slash-separated paths of the matrices or tables in a file.
        part: One of those paths, or its last component.

    Raises:
        InputError: If there is not exactly one such name.
    """
    if not names:
        raise InputError("The file contains no matrix or table.")
    if part is not None:
        candidates = [name for name in names if part in (name, get_leaf_name(name))]
    else:
        candidates = [name for name in names if "beta" in get_leaf_name(name).lower()] or names
    if len(candidates) != 1:
        raise InputError(
            f"Specify which of {format_name_list(names, 20)} to read, by appending its name to the "
            f"path, as in 'FILE::{(candidates or names)[0]}'."
        )
    return candidates[0]


def get_leaf_name(part: str) -> str:
    """Return the last component of a part's slash-separated path."""
    return part.rpartition("/")[2]


def translate_read_errors(file: SourceFile) -> AbstractContextManager[None]:
    """Raise the errors of reading `file` as `FileReadError`s that name it. Blocks can be nested."""
    return translate_path_errors(file.path)
