"""Configuration of JAX's persistent compilation cache for the command."""

import builtins
import glob
import os
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

# Enough for some thousands of programs. JAX evicts the least recently used.
_MAX_CACHE_BYTES = 256 * 2**20
_DIRECTORY_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_LOCK_TIMEOUT = "Timeout"  # the name of filelock's exception
_CACHE_WARNING = re.compile(
    r"Error (?P<operation>reading|writing) persistent compilation cache entry for "
    r"'(?P<program>[^']*)': (?P<error_type>\w+)"
)


def enable_compilation_cache() -> None:
    """Set JAX's cache variables, unless the user has. Call it before JAX is imported."""
    if _DIRECTORY_VARIABLE not in os.environ:
        os.environ[_DIRECTORY_VARIABLE] = str(user_cache_path("jaxtca") / "compiled")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MAX_CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *arguments: Any, **keywords: Any) -> None:
        if match := _CACHE_WARNING.match(str(message)):
            _handle_cache_error(Path(os.environ[_DIRECTORY_VARIABLE]), **match.groupdict())
        else:
            show_warning(message, *arguments, **keywords)

    warnings.showwarning = handle_warning


def _handle_cache_error(directory: Path, operation: str, program: str, error_type: str) -> None:
    """Recover from an error that JAX has reported, and after which it compiles `program`."""
    if error_type == "FileNotFoundError":
        # A killed run left an entry without its access time, which fails JAX 0.11's eviction.
        entries = directory.glob("*-cache")
        _delete_entries(entry for entry in entries if not _get_atime_path(entry).exists())
    elif operation == "reading" and not _is_access_error(error_type):
        # JAX never replaces an entry that it cannot decode. Its message lacks the entry's hash.
        _delete_entries(directory.glob(f"{glob.escape(program)}-*-cache"))
    elif operation == "reading" or error_type == _LOCK_TIMEOUT:
        # The entries are intact, but each further program would wait for the lock again.
        from jaxtca.engine.compilation_cache import disable_compilation_cache

        disable_compilation_cache()


def _is_access_error(error_type: str) -> bool:
    """Return whether this names a lock timeout or an error of the operating system."""
    return error_type == _LOCK_TIMEOUT or issubclass(getattr(builtins, error_type, object), OSError)


def _delete_entries(entries: Iterable[Path]) -> None:
    for entry in list(entries):
        with suppress(OSError):  # a read-only cache only costs compilation time
            entry.unlink()
            _get_atime_path(entry).unlink()


def _get_atime_path(entry: Path) -> Path:
    return entry.with_name(f"{entry.name.removesuffix('-cache')}-atime")
