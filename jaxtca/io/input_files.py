"""Track the files that a result was computed from.

An output must not replace one of these files, nor be more readable than any of them. Each call of a
public function collects the files that it opens and those that its arguments were computed from.
Its result carries them in its `Provenance`, so nothing outlives the call but the result.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from jaxtca.io.permissions import ReadAccess, get_read_access

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class InputFile:
    """The resolved path of a file or directory that was read, and who could read it then."""

    path: Path
    access: ReadAccess


_collected_files: ContextVar[set[InputFile] | None] = ContextVar("input_files", default=None)


class InputFileCarrier(dict[str, Any]):
    """A dict for a table's `attrs` that carries input files through pandas' copies.

    Attributes:
        input_files: The files collected when it was created. They are never serialised.
    """

    def __init__(self, fields: Mapping[str, Any] | None = None) -> None:
        super().__init__(fields or {})
        self.input_files = get_input_files()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = type(self)(deepcopy(dict(self), memo))
        copied.input_files = self.input_files
        return copied

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)


class Provenance(InputFileCarrier):
    """The versions and options that produced a result, as JSON values."""


@contextmanager
def collect_input_files() -> Iterator[set[InputFile]]:
    """Collect the files opened within the block. A nested block shares the outer one's set."""
    outer_files = _collected_files.get()
    files: set[InputFile] = set() if outer_files is None else outer_files
    token = _collected_files.set(files)
    try:
        yield files
    finally:
        _collected_files.reset(token)


def track_input_files[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function, so that it collects its input files and its arguments'."""

    @wraps(function)
    def call_function(*arguments: P.args, **keywords: P.kwargs) -> R:
        with collect_input_files() as files:
            for argument in (*arguments, *keywords.values()):
                files.update(_find_input_files(argument))
            return function(*arguments, **keywords)

    return call_function


def register_input_file(path: Path) -> None:
    """Add a file or directory that is being read to those being collected."""
    if (files := _collected_files.get()) is not None:
        resolved_path = path.resolve()
        files.add(InputFile(resolved_path, get_read_access(resolved_path)))


def attach_input_files(table: "pd.DataFrame | pd.Series") -> None:
    """Let a table of per-sample data, which users may pass on, carry the files collected so far."""
    if get_input_files():
        table.attrs["inputs"] = InputFileCarrier()


def get_input_files() -> frozenset[InputFile]:
    """Return the files that the current call has collected so far."""
    return frozenset(_collected_files.get() or ())


def _find_input_files(value: object) -> Iterator[InputFile]:
    """Yield the input files of a matrix, a result, a result's table, or a collection of those."""
    if isinstance(files := getattr(value, "input_files", None), frozenset):
        yield from files
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str | int | float):
                yield from _find_input_files(item)
    elif isinstance(attributes := getattr(value, "attrs", None), dict):
        for item in attributes.values():
            if isinstance(item, InputFileCarrier):
                yield from item.input_files
    else:
        for name in ("provenance", "table"):
            if (member := getattr(value, name, None)) is not None:
                yield from _find_input_files(member)
