"""Messages with typed parts, so that no behaviour depends on their wording.

A message is a `str`, and also keeps the parts that it was built from. The command line renders
each `Parameter` as a flag, and shareable outputs omit each `SampleIds`.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from types import EllipsisType
from typing import NoReturn, Self

# Names shown in a message before the rest are only counted.
MAX_LISTED_NAMES = 5


def format_name_list(names: Collection[object], max_count: int = MAX_LISTED_NAMES) -> str:
    """Quote the first `max_count` names and count the rest: `'a', 'b' and 7 more`."""
    listed = ", ".join(repr(str(name)) for name in islice(names, max_count))
    return listed if len(names) <= max_count else f"{listed} and {len(names) - max_count:,} more"


class _TypedPart:
    """A part of a message that would lose its meaning inside an f-string."""

    def __format__(self, _: str) -> NoReturn:
        raise TypeError(f"Pass {self!r} as a separate part of the message, not in an f-string.")


@dataclass(frozen=True)
class Parameter(_TypedPart):
    """A reference to a keyword argument, and optionally to its value: `scale='m'`."""

    name: str
    value: object | EllipsisType = ...

    def format_keyword(self) -> str:
        """Return the reference as it is written in Python."""
        return self.name if self.value is ... else f"{self.name}={self.value!r}"


class SampleIds(_TypedPart):
    """The samples that a message is about. They render as `: 'a', 'b' and 7 more`.

    Attributes:
        ids: The IDs. A saved message keeps only those that it shows.
        total_count: The number of samples.
        text: How the IDs appear in the message.
    """

    def __init__(
        self, ids: Collection[object], total_count: int | None = None, text: str | None = None
    ) -> None:
        self.ids = tuple(map(str, ids))
        self.total_count = total_count or len(self.ids)
        self.text = text or f": {format_name_list(self.ids)}"


def list_private_names(names: Collection[object], max_count: int = MAX_LISTED_NAMES) -> SampleIds:
    """Return a redactable list of names that may contain IDs, such as a covariate's levels."""
    return SampleIds((), text=f": {format_name_list(names, max_count)}")


type MessagePart = str | Parameter | SampleIds


class Message(str):
    """The concatenation of text, parameter references, sample IDs and other messages.

    Example:
        >>> print(Message("The values are M-values. Set ", Parameter("scale", "m"), "."))
        The values are M-values. Set scale='m'.
    """

    parts: tuple[MessagePart, ...]

    def __new__(cls, *parts: MessagePart) -> Self:
        flat_parts = tuple(_flatten_parts(parts))
        message = super().__new__(cls, _render_parts(flat_parts, Parameter.format_keyword))
        message.parts = flat_parts
        return message

    def __getnewargs__(self) -> tuple[MessagePart, ...]:  # type: ignore[override]
        return self.parts

    @property
    def sample_ids(self) -> tuple[str, ...]:
        """The IDs of the samples that the message is about."""
        return tuple(
            name for part in self.parts if isinstance(part, SampleIds) for name in part.ids
        )

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The keyword arguments that the message refers to."""
        return tuple(part.name for part in self.parts if isinstance(part, Parameter))

    def render_text(self, format_parameter: Callable[[Parameter], str]) -> str:
        """Return the text with each parameter reference spelled by `format_parameter`."""
        return _render_parts(self.parts, format_parameter)

    def redact_sample_ids(self) -> str:
        """Return the text without sample IDs, for an output that may leave the lab."""
        return str(Message(*(part for part in self.parts if not isinstance(part, SampleIds))))


def _flatten_parts(parts: tuple[MessagePart, ...]) -> Iterator[MessagePart]:
    for part in parts:
        yield from part.parts if isinstance(part, Message) else [part]


def _render_parts(
    parts: tuple[MessagePart, ...], format_parameter: Callable[[Parameter], str]
) -> str:
    def render_part(part: MessagePart) -> str:
        if isinstance(part, Parameter):
            return format_parameter(part)
        return part.text if isinstance(part, SampleIds) else part

    return "".join(map(render_part, parts))
