"""Write a file or directory atomically, and decide whether an existing one may be replaced."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxtca.disk import translate_disk_full_errors
from jaxtca.errors import InputError
from jaxtca.io.input_files import get_input_files
from jaxtca.io.permissions import restrict_permissions
from jaxtca.io.write.lock import (
    BACKUP_NAME,
    create_staging_directory,
    get_staging_parent,
    is_work_file,
    lock_output,
    validate_writable,
)
from jaxtca.io.write.result_kinds import ResultKind, detect_result_kind
from jaxtca.messages import Parameter

# Each output directory lists its files in this one. Only listed files are ever overwritten.
_LISTING_NAME = ".jaxtca"
_IGNORED_FILE_NAMES = {_LISTING_NAME, ".DS_Store", "Thumbs.db", "desktop.ini"}


def validate_output_path(
    path: str | os.PathLike[str],
    overwrite: bool,
    kind: ResultKind | None = None,
    *,
    may_replace_input: bool = False,
    replacement: Path | None = None,
) -> Path:
    """Check that an output can be written to `path`. Call this before the computation, too.

    Args:
        path: A file or directory. An empty directory counts as absent.
        overwrite: Whether an existing output may be replaced.
        kind: If given, only a result of this kind may be replaced.
        may_replace_input: Whether `path` may be one of the current call's input files.
        replacement: The finished output. It may replace only a directory of its own kind.

    Returns:
        `path`, with `~` expanded.

    Raises:
        InputError: If `path` is not writable, or its content may not be replaced. A directory with
            a file that jaxtca did not write is never replaced.
    """
    path = Path(path).expanduser()
    validate_writable(path)
    resolved_path = path.resolve()
    if not may_replace_input:
        validate_inputs_outside(path, (file.path for file in get_input_files()))
    if resolved_path.is_dir():
        listed_files = _read_listing(resolved_path)
        # Stop at the first unlisted file, because the tree may be a whole home directory.
        unlisted_files = (name for name in _walk_files(resolved_path) if name not in listed_files)
        if (unlisted_file := next(unlisted_files, None)) is not None:
            raise InputError(
                f"{path} contains files that jaxtca did not write, such as {unlisted_file!r}, so "
                "it is never replaced. Choose a new directory."
            )
        if not any(_walk_files(resolved_path)):
            return path
    if not resolved_path.exists():
        return path
    must_match_kind = kind is not None and (
        resolved_path.is_dir() or resolved_path.stat().st_size > 0
    )
    if replacement is not None and resolved_path.is_dir():
        kind, must_match_kind = detect_result_kind(replacement), True
    if must_match_kind:
        _validate_result_kind(path, kind)
    if not overwrite:
        raise InputError(f"{path} exists. To replace it, set ", Parameter("overwrite", True), ".")
    return path


def validate_inputs_outside(output: Path, input_paths: Iterable[Path]) -> None:
    """Raise `InputError` if `output` is, or contains, one of the `input_paths`.

    Files are compared by device and inode, so links, mounts and letter case make no difference.
    """
    if not output.exists():
        return
    for input_path in input_paths:
        if not input_path.exists():
            continue
        resolved_path = input_path.resolve()
        if any(map(output.samefile, (resolved_path, *resolved_path.parents))):
            relation = "is" if output.samefile(resolved_path) else "contains"
            raise InputError(
                f"The output {output} {relation} the input {input_path}, so it is never replaced. "
                "Choose another output path."
            )


def _validate_result_kind(path: Path, kind: ResultKind | None) -> None:
    existing_kind = detect_result_kind(path.resolve())
    if existing_kind != kind:
        content = "was not written by this analysis"
        if existing_kind is not None:
            content = f"holds another kind of result ({existing_kind})"
        raise InputError(f"{path} {content}, so it is never replaced. Choose another output path.")


@contextmanager
def write_atomically(
    path: str | os.PathLike[str], overwrite: bool, *, may_replace_input: bool = False
) -> Iterator[Path]:
    """Yield a temporary path for one file or directory, and rename it to `path` on success.

    `path` is locked meanwhile, and the output is no more readable than the current call's input
    files. The arguments and errors are those of `validate_output_path`.
    """
    path = Path(path).expanduser()
    resolved_path = path.resolve()
    with (
        lock_output(path),
        translate_disk_full_errors(path),
        create_staging_directory(resolved_path) as staging_directory,
    ):
        validate_output_path(path, overwrite, may_replace_input=may_replace_input)
        name = path.name if path.suffix else resolved_path.name
        temporary_path = staging_directory / "new" / name
        temporary_path.parent.mkdir()
        yield temporary_path
        if temporary_path.is_dir():
            listing = json.dumps(sorted(_walk_files(temporary_path)))
            (temporary_path / _LISTING_NAME).write_text(listing, "utf-8")
        # A full disk may be reported only by fsync, so sync before touching the previous output.
        for written_path in (*temporary_path.rglob("*"), temporary_path):
            sync_to_disk(written_path)
        validate_output_path(
            path, overwrite, may_replace_input=may_replace_input, replacement=temporary_path
        )
        _commit_output(temporary_path, resolved_path, staging_directory / BACKUP_NAME)


def sync_to_disk(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the disk."""
    is_directory = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_directory else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not is_directory:  # Windows and some network file systems cannot sync a directory
            raise


def _commit_output(temporary_path: Path, resolved_path: Path, backup_path: Path) -> None:
    """Set the permissions of a finished output, and move it to its final path."""
    if resolved_path.exists() and resolved_path.is_dir() == temporary_path.is_dir():
        shutil.copymode(resolved_path, temporary_path)  # a private output stays private
    destination = get_staging_parent(resolved_path)
    restrict_permissions(temporary_path, destination, (file.access for file in get_input_files()))
    if destination == resolved_path:
        _replace_entries(temporary_path, resolved_path, backup_path)
    else:
        # A rename can replace an existing path in one step only if both are files.
        if resolved_path.exists() and (resolved_path.is_dir() or temporary_path.is_dir()):
            resolved_path.rename(backup_path)
        os.replace(temporary_path, resolved_path)
    sync_to_disk(destination)


def _replace_entries(temporary_path: Path, directory: Path, backup_path: Path) -> None:
    """Replace the entries of a `directory` that cannot be renamed by those of `temporary_path`."""
    if not temporary_path.is_dir():
        raise InputError(f"{directory} is a directory. Specify a file.")
    backup_path.mkdir()
    for entry in list(directory.iterdir()):
        if not is_work_file(entry.name):
            entry.rename(backup_path / entry.name)
    # The listing moves first, so that an interrupted replacement can be overwritten.
    for entry in sorted(temporary_path.iterdir(), key=lambda entry: entry.name != _LISTING_NAME):
        entry.rename(directory / entry.name)


def _walk_files(directory: Path) -> Iterator[str]:
    """Yield the relative paths of the files and links below `directory`, except for work files."""
    # `Path.walk` lists a link to a directory among the files.
    for parent, subdirectory_names, file_names in directory.walk():
        subdirectory_names[:] = [name for name in subdirectory_names if not is_work_file(name)]
        for name in file_names:
            if name not in _IGNORED_FILE_NAMES and not is_work_file(name):
                yield (parent / name).relative_to(directory).as_posix()


def _read_listing(directory: Path) -> set[str]:
    try:
        return set(json.loads((directory / _LISTING_NAME).read_text("utf-8")))
    except (OSError, TypeError, ValueError):
        return set()
