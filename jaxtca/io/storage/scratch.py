"""Anonymous temporary files on a disk."""

import os
import tempfile
import weakref
from io import FileIO
from pathlib import Path

from jaxtca.disk import check_free_space

DISK_FULL_ADVICE = "Set TMPDIR to a directory on a disk with more free space."
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "devtmpfs", "rootfs")


def find_scratch_directory(required_bytes: int = 0, description: str = "A temporary file") -> Path:
    """Return the temporary directory or, if that is in memory, another writable one on a disk.

    On cluster nodes it often is in memory, even if the scheduler sets TMPDIR. A file in it then
    counts against the job's memory limit.

    Raises:
        InputError: If `required_bytes` do not fit. The message starts with `description`.
    """
    default_directory = Path(tempfile.gettempdir())
    candidates = (default_directory, Path("/var/tmp"), Path.cwd(), Path.home())
    usable = (path for path in candidates if os.access(path, os.W_OK) and not _is_in_memory(path))
    directory = next(usable, default_directory)
    check_free_space(directory, required_bytes, description, DISK_FULL_ADVICE)
    return directory


def open_scratch_file(directory: Path, owner: object) -> FileIO:
    """Open an unbuffered temporary file, which is closed when `owner` is garbage-collected.

    The file has no name, so no other user can open it, and a killed process leaves nothing behind.
    """
    file = tempfile.TemporaryFile(buffering=0, dir=directory)  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


def _is_in_memory(directory: Path) -> bool:
    import psutil

    file_systems = {
        Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)
    }
    resolved = directory.resolve()
    mount_point = next(
        (path for path in (resolved, *resolved.parents) if path in file_systems), None
    )
    return mount_point is not None and file_systems[mount_point] in _MEMORY_FILE_SYSTEMS
