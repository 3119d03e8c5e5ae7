"""The Cyclopts application, which parses a command line into a call of a command function."""

import re
from functools import cache, partial
from itertools import groupby

from cyclopts import App, Parameter

from jaxtca.cli.commands import COMMAND_SUMMARIES
from jaxtca.cli.converters import VALUE_SEPARATOR

_SITE_LIST_FLAGS = ("--sites", "--exclude-sites", "--refit-sites")

app = App(
    name="jaxtca",
    version_flags=(),
    default_parameter=Parameter(
        negative=(),
        allow_repeating=True,  # each flag's converter decides what a repetition means
        json_dict=False,
        json_list=False,
    ),
)
for _name in COMMAND_SUMMARIES:
    app.command(f"jaxtca.cli.commands.{_name}:run_{_name}", name=_name)


def parse_command_line(tokens: list[str]) -> partial[None]:
    """Return the function of the command that `tokens` name, bound to its arguments.

    Raises:
        CycloptsError: If the tokens are not a valid command line.
    """
    function, arguments, _ = app.parse_args(
        _attach_negative_values(_join_site_ids(tokens)), print_error=False, exit_on_error=False
    )
    return partial(function, *arguments.args, **arguments.kwargs)


def _join_site_ids(tokens: list[str]) -> list[str]:
    """Join each list of site IDs in one token, since Cyclopts is quadratic in the token count."""
    rewritten: list[str] = []
    for is_flag, group in groupby(tokens, lambda token: token.startswith("-")):
        is_site_list = not is_flag and bool(rewritten) and rewritten[-1] in _SITE_LIST_FLAGS
        values = list(group)
        rewritten += [VALUE_SEPARATOR.join(values)] if is_site_list else values
    return rewritten


def _attach_negative_values(tokens: list[str]) -> list[str]:
    """Rewrite `--flag -9,-8` as `--flag=-9,-8`, since Cyclopts takes only numbers for values."""
    rewritten: list[str] = []
    last_flag = None
    for token in tokens:
        if token.startswith("--"):
            last_flag = None if token == "--" else token.partition("=")[0]
        elif last_flag and re.match(r"-\.?\d", token):
            if rewritten[-1] == last_flag:
                rewritten.pop()
            token = f"{last_flag}={token}"
        rewritten.append(token)
    return rewritten


@cache
def get_command_flags(command: str) -> frozenset[str]:
    """Return the flags of `command`, including aliases."""
    arguments = app[command].assemble_argument_collection()
    return frozenset(
        name for argument in arguments for name in argument.names if name.startswith("--")
    )
