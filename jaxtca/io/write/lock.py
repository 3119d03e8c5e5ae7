"""Lock an output against other runs, and manage the hidden staging directory beside it."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from jaxtca.disk import STAGING_SUFFIX, hold_exclusive_lock
from jaxtca.errors import InputError

# The name, in a staging directory, of the previous output while it is being replaced.
BACKUP_NAME = "old"
_WORK_FILE_NAME = re.compile(rf"\.jaxtca-[\w-]+({re.escape(STAGING_SUFFIX)}|\.lock)")

_locked_outputs: ContextVar[frozenset[Path]] = ContextVar("locked_outputs", default=frozenset())


@contextmanager
def lock_output(path: str | os.PathLike[str]) -> Iterator[None]:
    """Lock `path`, and remove the staging directories of killed runs. The lock is reentrant.

    Raises:
        InputError: If another run holds the lock, or `path` is not writable.
    """
    resolved_path = Path(path).expanduser().resolve()
    if resolved_path in _locked_outputs.get():
        yield
        return
    validate_writable(Path(path).expanduser())
    prefix = _get_work_file_prefix(resolved_path)
    has_read_only_parent = resolved_path.is_dir() and not os.access(resolved_path.parent, os.W_OK)
    lock_directory = resolved_path if has_read_only_parent else resolved_path.parent
    with hold_exclusive_lock(lock_directory / f"{prefix}run.lock", Path(path)):
        for directory in (resolved_path.parent, resolved_path):
            for staging_directory in list(directory.glob(f"{prefix}*{STAGING_SUFFIX}")):
                _restore_backup(staging_directory, resolved_path)
                shutil.rmtree(staging_directory, ignore_errors=True)
        token = _locked_outputs.set(_locked_outputs.get() | {resolved_path})
        try:
            yield
        finally:
            _locked_outputs.reset(token)


@contextmanager
def create_staging_directory(resolved_path: Path) -> Iterator[Path]:
    """Yield a private temporary directory on the file system of a locked output."""
    with tempfile.TemporaryDirectory(
        suffix=STAGING_SUFFIX,
        prefix=_get_work_file_prefix(resolved_path),
        dir=get_staging_parent(resolved_path),
        ignore_cleanup_errors=True,
    ) as name:
        try:
            yield Path(name)
        finally:
            _restore_backup(Path(name), resolved_path)


def validate_writable(path: Path) -> None:
    """Raise `InputError` if `path` is a device or a pipe, or is not in a writable directory."""
    resolved_path = path.resolve()
    if resolved_path.exists() and not (resolved_path.is_file() or resolved_path.is_dir()):
        raise InputError(f"{path} is a device or a pipe. Specify a file.")
    ancestors = (get_staging_parent(resolved_path), *resolved_path.parents)
    directory = next(ancestor for ancestor in ancestors if ancestor.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(f"Cannot write {path}: {directory} is not a writable directory.")


def get_staging_parent(resolved_path: Path) -> Path:
    """Return the output's parent, or the output itself if it is a directory that cannot move."""
    is_immovable = resolved_path.is_dir() and (
        resolved_path == Path.cwd()
        or os.path.ismount(resolved_path)
        or not os.access(resolved_path.parent, os.W_OK)
    )
    return resolved_path if is_immovable else resolved_path.parent


def is_work_file(name: str) -> bool:
    """Return whether `name` is that of a lock file or a staging directory."""
    return _WORK_FILE_NAME.fullmatch(name) is not None


def _restore_backup(staging_directory: Path, path: Path) -> None:
    """Move the previous output back if its replacement was interrupted."""
    backup_path = staging_directory / BACKUP_NAME
    if os.path.lexists(backup_path) and not path.exists():
        backup_path.rename(path)


def _get_work_file_prefix(path: Path) -> str:
    """Return a prefix of fixed length, because the output's name may have the maximum length."""
    return f".jaxtca-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]}-"
