"""Print the package's messages, with each `Parameter` reference spelled as a flag."""

import logging
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from jaxtca.cli.app import get_command_flags
from jaxtca.cli.commands import COMMAND_SUMMARIES
from jaxtca.messages import Message, Parameter

# The keywords whose flag has another name. Any other `some_keyword` is `--some-keyword`.
_RENAMED_KEYWORDS = {"client": "--scheduler", "output_directory": "--out"}
_RENAMED_KEYWORDS_BY_COMMAND = {
    "associate": {"reference": "--reference-level"},
    "regress": {"reference": "--reference-level"},
    "simulate": {"n_sites": "--sites", "n_samples": "--samples", "n_cell_types": "--cell-types"},
}
# The keywords that are positional arguments wherever a command takes them.
_POSITIONAL_KEYWORDS = {"betas": "BETAS", "model": "MODEL", "study": "STUDY", "studies": "STUDY"}


def format_message(message: object, command: str) -> str:
    """Return the text of `message` for a user of `command`. Plain text is left unchanged."""
    if not isinstance(message, Message):
        return str(message)
    return message.render_text(lambda parameter: format_parameter(parameter, command))


def format_parameter(parameter: Parameter, command: str) -> str:
    """Return a keyword and its value as they are typed: `scale='m'` becomes `--scale m`.

    A flag that only another command has is shown with that command. A keyword without a flag keeps
    its Python spelling.
    """
    if parameter.name in _POSITIONAL_KEYWORDS:
        return _POSITIONAL_KEYWORDS[parameter.name]
    renamed = _RENAMED_KEYWORDS | _RENAMED_KEYWORDS_BY_COMMAND.get(command, {})
    prefix = "--no-" if parameter.value is False else "--"
    flag = renamed.get(parameter.name, prefix + parameter.name.replace("_", "-"))
    text = shlex.join([flag, *_format_value(parameter.value)])
    if flag in get_command_flags(command):
        return text
    # `fit` comes first, because the commands that take a model inherit its settings.
    for other_command in ("fit", *COMMAND_SUMMARIES):
        if flag in get_command_flags(other_command):
            return f"`jaxtca {other_command} {text}`"
    return parameter.format_keyword()


def _format_value(value: object) -> list[str]:
    """Return the tokens that follow a flag."""
    match value:
        case None:
            return ["none"]
        case bool():
            return []
        case Mapping():
            return [f"{key}={_format_assigned_value(item)}" for key, item in value.items()]
        case list() | tuple():
            return list(map(str, value))
        case _:
            return [] if value is ... else [str(value)]


def _format_assigned_value(value: object) -> str:
    return ",".join(_format_value(value))


class _CommandLogHandler(logging.StreamHandler):
    """Prints each distinct message once, to standard error."""

    def __init__(self, command: str) -> None:
        super().__init__()
        self._command = command
        self._printed_messages: set[str] = set()

    def format(self, record: logging.LogRecord) -> str:
        return record.getMessage() if record.args else format_message(record.msg, self._command)

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self._printed_messages:
            self._printed_messages.add(record.getMessage())
            super().emit(record)


@contextmanager
def log_to_stderr(command: str) -> Iterator[None]:
    """Print the package's log records, from level INFO, within the block."""
    logger = logging.getLogger("jaxtca")
    handler = _CommandLogHandler(command)
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
