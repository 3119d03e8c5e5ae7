"""Typed records of what an analysis corrected or excluded. Users see them as a result's `notes`."""

import json
import logging
import re
from ast import literal_eval
from collections.abc import Collection, Iterable
from contextvars import ContextVar
from typing import Any, Self

from jaxtca.messages import MAX_LISTED_NAMES, Message, MessagePart, Parameter, SampleIds

logger = logging.getLogger("jaxtca")

_enclosing_diagnostics: ContextVar["Diagnostics | None"] = ContextVar("diagnostics", default=None)


class Diagnostic(Message):
    """One note of a result. It is a `str`, with attributes that programs can rely on.

    Attributes:
        code: The kind of event, such as `"samples_missing_variable"`, independent of the wording.
        item_count: The number of samples, sites or columns affected, if it counts any.
        sample_ids: The IDs of the samples that it is about.
        parameter_names: The keyword arguments that it refers to.

    Example:
        >>> betas = cohort.betas.iloc[:, 1:]
        >>> note = jaxtca.fit(betas, cohort.fractions).notes[0]
        >>> note.code, note.item_count
        ('table_samples_unused', 1)
    """

    code: str
    item_count: int | None

    def __new__(cls, code: str, *parts: MessagePart, item_count: int | None = None) -> Self:
        diagnostic = super().__new__(cls, *parts)
        diagnostic.code = code
        diagnostic.item_count = None if item_count is None else int(item_count)
        return diagnostic

    def __getnewargs__(self) -> tuple[MessagePart, ...]:  # type: ignore[override]
        return self.code, *self.parts


class Diagnostics(list[Diagnostic]):
    """Collects the diagnostics of one analysis, and logs each once, as it arrives.

    An analysis that calls others does so inside `with Diagnostics() as diagnostics:`. It then
    collects theirs too, and one that several of them record is logged once.

    Args:
        quiet: Neither log the diagnostics nor pass them to an enclosing analysis.
    """

    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self._outer = None if quiet else _enclosing_diagnostics.get()
        self._logged: set[str] = set() if self._outer is None else self._outer._logged

    def add_diagnostic(self, diagnostic: Diagnostic, level: int = logging.WARNING) -> None:
        """Log and keep an existing diagnostic."""
        self._log_once(diagnostic, level)
        if diagnostic not in self:
            self.append(diagnostic)
        if self._outer is not None:
            self._outer.add_diagnostic(diagnostic)

    def record_warning(self, code: str, *parts: MessagePart, item_count: int | None = None) -> None:
        """Keep a new diagnostic, and log it as a warning."""
        self.add_diagnostic(Diagnostic(code, *parts, item_count=item_count))

    def record_info(self, code: str, *parts: MessagePart, item_count: int | None = None) -> None:
        """Keep a new diagnostic, and log it as information."""
        self.add_diagnostic(Diagnostic(code, *parts, item_count=item_count), logging.INFO)

    def record_excluded_samples(self, code: str, ids: Collection[str], reason: MessagePart) -> None:
        """Warn that these samples are excluded, if there are any. `reason` follows "samples"."""
        if len(ids):
            start = f"Excluded {len(ids):,} samples "
            self.record_warning(code, start, reason, SampleIds(ids), ".", item_count=len(ids))

    def log_info(self, *parts: MessagePart) -> None:
        """Log a message without keeping it."""
        self._log_once(Message(*parts), logging.INFO)

    def _log_once(self, message: Message, level: int) -> None:
        if not self.quiet and message not in self._logged:
            self._logged.add(message)
            logger.log(level, message)

    def __enter__(self) -> Self:
        self._token = _enclosing_diagnostics.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _enclosing_diagnostics.reset(self._token)
        del self._token  # a token cannot be copied or pickled


def redact_sample_ids(diagnostics: Iterable[Diagnostic]) -> list[str]:
    """Return plain text that keeps the counts but no sample's ID, for a shareable output."""
    return [diagnostic.redact_sample_ids() for diagnostic in diagnostics]


def encode_diagnostic(diagnostic: Diagnostic) -> dict[str, Any]:
    """Return the JSON form in which a diagnostic is saved."""
    parts = list(map(_encode_part, diagnostic.parts))
    return {"code": diagnostic.code, "count": diagnostic.item_count, "parts": parts}


def decode_diagnostic(saved: dict[str, Any] | str) -> Diagnostic:
    """Read what `encode_diagnostic` returned, or the plain text of an earlier format version."""
    if isinstance(saved, str):
        return Diagnostic("saved_text", *_split_saved_text(saved))
    return Diagnostic(saved["code"], *map(_decode_part, saved["parts"]), item_count=saved["count"])


def _encode_part(part: MessagePart) -> str | dict[str, Any]:
    if isinstance(part, SampleIds):
        listed_ids = list(part.ids[:MAX_LISTED_NAMES])
        return {"sample_ids": listed_ids, "count": part.total_count, "text": part.text}
    if not isinstance(part, Parameter):
        return part
    if part.value is ...:
        return {"parameter": part.name}
    return {"parameter": part.name, "value": json.loads(json.dumps(part.value, default=str))}


def _decode_part(saved: str | dict[str, Any]) -> MessagePart:
    if isinstance(saved, str):
        return saved
    if "sample_ids" in saved:
        return SampleIds(saved["sample_ids"], saved["count"], saved["text"])
    return Parameter(saved["parameter"], saved.get("value", ...))


# Models of format versions 1 and 2 hold their notes as plain text, whose wording can no longer
# change. A note that names samples contains "sample", and lists them after a colon; version 1 also
# has "as 'a.1' does 'a-1'".
_QUOTED_ID = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_SAVED_ID_LIST = re.compile(
    rf"(?::|, as) ({_QUOTED_ID}(?:(?:,| does) {_QUOTED_ID})*)(?: and ([\d,]+) more)?"
)


def _split_saved_text(text: str) -> list[MessagePart]:
    if "sample" not in text.casefold():
        return [text]
    parts: list[MessagePart] = []
    start = 0
    for match in _SAVED_ID_LIST.finditer(text):
        ids = [literal_eval(quoted) for quoted in re.findall(_QUOTED_ID, match[1])]
        remaining_count = int((match[2] or "0").replace(",", ""))
        sample_ids = SampleIds(ids, len(ids) + remaining_count, text=match[0])
        parts += [text[start : match.start()], sample_ids]
        start = match.end()
    return [*parts, text[start:]]
