"""Attribute the errors of a reader to the file that it reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxtca.errors import InputError


class FileReadError(InputError):
    """An `InputError` that has been attributed to a file. Its message includes the path."""


@contextmanager
def translate_path_errors(path: Path) -> Iterator[None]:
    """Raise an `InputError`, or a library's parsing error, as a `FileReadError` for `path`.

    Errors of the operating system, `MemoryError` and `ImportError` are not translated.
    """
    try:
        yield
    except (FileReadError, MemoryError, ImportError):
        raise
    except InputError as error:
        raise FileReadError(f"In {path}: ", error.message) from None
    except Exception as error:  # libraries raise arbitrary types, including `AssertionError`
        if isinstance(error, OSError) and error.errno:
            raise
        raise FileReadError(
            f"Cannot read {path}: it is truncated or corrupt "
            f"({str(error) or type(error).__name__})."
        ) from error
