"""Adapt Griffe, the docstring parser of the API reference. zensical.toml loads this module."""

import logging
import re
from typing import Any

import griffe


class ExampleSections(griffe.Extension):
    """Rename `Example:` to `Examples:`, the only heading under which Griffe parses doctests."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)


class RaisingHandler(logging.Handler):
    """Fail the build on a docstring warning, which `zensical build --strict` only prints."""

    def emit(self, record: logging.LogRecord) -> None:
        raise ValueError(record.getMessage())


logging.getLogger("mkdocs.plugins.griffe").addHandler(RaisingHandler(logging.WARNING))
