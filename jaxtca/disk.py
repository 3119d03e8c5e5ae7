"""Free-space checks, disk-full errors and file locks, for both `engine` and `io`."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxtca.errors import InputError

# The suffix of the hidden directory in which an output is written before it is renamed.
STAGING_SUFFIX = ".partial"
# The disk is full, the user's quota is exceeded, or the file reached its size limit.
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# How NFS without a lock daemon, Lustre with `noflock` and some FUSE file systems reject `flock`.
_NO_FLOCK_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)
# Some versions of filelock delete a stale lock file in one attempt, and acquire it in the next.
_SOFT_LOCK_TIMEOUT_SECONDS = 0.2


class DiskFullError(OSError):
    """There is no space to write the path in `filename`."""


def check_free_space(path: Path, required_bytes: int, description: str, advice: str) -> None:
    """Check that `required_bytes` fit on the disk of `path`, which need not exist yet.

    Raises:
        InputError: If they do not. The message starts with `description` and ends with `advice`.
    """
    path = path.absolute()
    directory = next(ancestor for ancestor in (path, *path.parents) if ancestor.is_dir())
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise InputError(
            f"{description} needs about {required_bytes / 1e9:,.3g} GB, but the disk of "
            f"{directory} has {free_bytes / 1e9:,.3g} GB free. {advice}"
        )


@contextmanager
def translate_disk_full_errors(
    path: Path, advice: str = "Free some disk space, or choose another disk."
) -> Iterator[None]:
    """Raise `DiskFullError` for `path` if the disk fills up within the block.

    The operating system's error has no file name, or only that of a temporary file.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS or _has_final_path(error):
            raise
        reason = f"{os.strerror(error.errno)}. {advice} Could not write"
        raise DiskFullError(error.errno, reason, str(path)) from error


def _has_final_path(error: OSError) -> bool:
    """Return whether a nested writer has set a path that is outside any staging directory."""
    if not isinstance(error, DiskFullError):
        return False
    return not any(part.endswith(STAGING_SUFFIX) for part in Path(error.filename).parts)


@contextmanager
def hold_exclusive_lock(lock_path: Path, guarded_path: Path) -> Iterator[None]:
    """Lock `lock_path` for the duration of the block, without waiting.

    The operating system releases the lock of a killed process. On a file system without `flock`,
    the lock is a file with the holder's host and process ID, which a later run on that host
    reclaims. On exit, the lock file is removed, and so are the directories that were created for
    it, if they are empty.

    Raises:
        InputError: If another process holds the lock. The message names `guarded_path`.
    """
    from filelock import FileLock, SoftFileLock, Timeout

    created_directories = [parent for parent in lock_path.parents if not parent.exists()]
    has_flock = _probe_flock_support(lock_path.parents[len(created_directories)])
    # The file holds no data, and other users of a shared directory must be able to open it.
    lock = (FileLock if has_flock else SoftFileLock)(lock_path, mode=0o666)
    try:
        with translate_disk_full_errors(guarded_path):
            lock.acquire(timeout=0 if has_flock else _SOFT_LOCK_TIMEOUT_SECONDS)
    except Timeout:
        message = f"Another run is writing {guarded_path}. Wait for it, or choose another path."
        if not has_flock:
            message += (
                " This file system does not support flock, so a run that was killed on another "
                f"machine leaves its lock. If no run is active, delete {lock_path}."
            )
        raise InputError(message) from None
    try:
        yield
    finally:
        # Unlink before releasing, so a process that has opened the file detects that it is stale.
        # Releasing a soft lock unlinks its file.
        if has_flock:
            with suppress(OSError):
                lock_path.unlink()
        lock.release()
        with suppress(OSError):  # the directory contains an output
            for directory in created_directories:
                directory.rmdir()


def _probe_flock_support(directory: Path) -> bool:
    """Return False if the file system rejects `flock` on a temporary file in `directory`."""
    if sys.platform != "win32":
        import fcntl

        try:
            with tempfile.TemporaryFile(dir=directory) as file:
                fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # acquiring the lock reports any other error, with its path
            return error.errno not in _NO_FLOCK_ERRNOS
    return True
