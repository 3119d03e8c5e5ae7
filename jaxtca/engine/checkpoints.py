"""Checkpoint finished blocks on disk, so that a killed run can resume.

An analysis is a sequence of passes. Each has a checkpoint file, named by its index in the sequence
and by a digest of all its inputs. The file is a series of checksummed records, so a truncated last
record is only recomputed.
"""

import hashlib
import io
import logging
import os
import shutil
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np

import jaxtca
from jaxtca.disk import hold_exclusive_lock, translate_disk_full_errors
from jaxtca.errors import InputError
from jaxtca.messages import Parameter

_RECORD_HEADER = struct.Struct(
    "<QQQI"
)  # first site, end, length and CRC-32 of the arrays that follow
_CHECKPOINT_PATTERN = "pass-*.blocks"
_DIRECTORY_PATTERN = "pass-*.files"
# Thousands of permutations would fill a disk. Passes beyond this are computed again instead.
_MAX_CHECKPOINT_BYTES = 4 << 30

logger = logging.getLogger("jaxtca")


class Checkpoint:
    """One pass's finished blocks, in order."""

    def __init__(self, run: "_ResumableRun", path: Path) -> None:
        self._run = run
        self.path = path

    def get_private_directory(self) -> Path:
        """Return a directory for a result too large for memory. The records track its progress."""
        directory = self.path.with_suffix(".files")
        directory.mkdir(mode=0o700, exist_ok=True)
        return directory

    def replay(self) -> Iterator[tuple[slice, list[np.ndarray]]]:
        """Yield the sites and arrays of each valid record, then truncate the file after them."""
        if not self.path.exists():
            return
        with self.path.open("r+b") as stream:
            size = self.path.stat().st_size
            completed_sites = 0
            valid_bytes = 0
            while len(header := stream.read(_RECORD_HEADER.size)) == _RECORD_HEADER.size:
                start, stop, length, checksum = _RECORD_HEADER.unpack(header)
                body = stream.read(min(length, size))
                if start != completed_sites or stop <= start or zlib.crc32(body) != checksum:
                    break
                arrays = io.BytesIO(body)
                leaves = []
                while arrays.tell() < length:
                    leaves.append(np.load(arrays, allow_pickle=False))
                yield slice(start, stop), leaves
                completed_sites = stop
                valid_bytes = stream.tell()
            stream.truncate(valid_bytes)
        self._run.written_bytes += valid_bytes

    def append(self, sites: slice, leaves: list[np.ndarray]) -> None:
        """Write the record of a finished block."""
        if self._run.written_bytes > _MAX_CHECKPOINT_BYTES:
            return
        arrays = io.BytesIO()
        for leaf in leaves:
            np.save(arrays, leaf, allow_pickle=False)
        body = arrays.getvalue()
        with (
            translate_disk_full_errors(self.path.parent),
            open(self.path, "ab", opener=_open_for_owner) as stream,
        ):
            stream.write(
                _RECORD_HEADER.pack(sites.start, sites.stop, len(body), zlib.crc32(body)) + body
            )
        self._run.written_bytes += len(body)

    def discard(self) -> None:
        """Delete the records, so that the pass restarts."""
        self.path.unlink(missing_ok=True)


def _open_for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class _ResumableRun:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.pass_count = 0
        self.written_bytes = 0

    def clear(self) -> None:
        for path in (
            *self.directory.glob(_CHECKPOINT_PATTERN),
            *self.directory.glob(_DIRECTORY_PATTERN),
        ):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


_current_run: ContextVar[_ResumableRun | None] = ContextVar("jaxtca_run", default=None)


@contextmanager
def resumable(folder: str | os.PathLike[str], *, restart: bool = False) -> Iterator[None]:
    """Checkpoint the analyses within a `with` block, so that a killed run can resume.

    After a kill, the same code skips the finished blocks of sites. The checkpoints are removed
    when the `with` block succeeds.

    Args:
        folder: The directory of the checkpoints.
        restart: Discard the checkpoints of an earlier run.

    Yields:
        Nothing; it is a context manager.

    Raises:
        InputError: If the checkpoints are of other input or options, or another run uses them.

    Example:
        >>> with jaxtca.resumable("study.unfinished"):
        ...     table = jaxtca.associate(model, cohort.betas, "disease")
    """
    run = _ResumableRun(Path(folder).expanduser())
    with (
        hold_exclusive_lock(run.directory / ".jaxtca-run.lock", run.directory),
        _activate_run(run, restart),
    ):
        yield
    with suppress(OSError):  # it was removed, or holds other files
        run.directory.rmdir()


@contextmanager
def _activate_run(run: _ResumableRun, restart: bool) -> Iterator[None]:
    if restart:
        run.clear()
    if is_resumed := any(run.directory.glob(_CHECKPOINT_PATTERN)):
        logger.info("Resuming from the finished blocks in %s.", run.directory)
    token = _current_run.set(run)
    try:
        yield
    except InputError:
        if not is_resumed:  # the input will change before the next run
            run.clear()
        raise
    finally:
        _current_run.reset(token)
    run.clear()


def open_checkpoint(get_dependencies: Callable[[], list[object]]) -> Checkpoint | None:
    """Return the next pass's checkpoint, or None outside `resumable`.

    Args:
        get_dependencies: Returns all values on which the pass's result depends.
    """
    if (run := _current_run.get()) is None:
        return None
    digest = hashlib.sha256(jaxtca.__version__.encode())
    for value in get_dependencies():
        digest.update(f"{_describe_value(value)}\0".encode())
        if isinstance(value, np.ndarray):
            digest.update(value.tobytes())
    run.pass_count += 1
    path = run.directory / f"pass-{run.pass_count}-{digest.hexdigest()[:32]}.blocks"
    if any(other != path for other in run.directory.glob(f"pass-{run.pass_count}-*.blocks")):
        raise InputError(
            f"{run.directory} holds an unfinished run with other input, options or version of "
            "jaxtca. Repeat that run to finish it, or discard it with ",
            Parameter("restart", True),
            ".",
        )
    return Checkpoint(run, path)


def _describe_value(value: object) -> str:
    """Return text that is the same in every process, unlike a function's repr."""
    if isinstance(value, np.ndarray):
        return repr((value.shape, value.dtype))
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    return repr(value)
