"""Run a command, and turn its log records and errors into text and an exit status."""

import sys

from cyclopts import CycloptsError

from jaxtca.cli.app import parse_command_line
from jaxtca.cli.commands import COMMAND_SUMMARIES
from jaxtca.cli.messages import format_message, log_to_stderr
from jaxtca.errors import InputError


def run_command(tokens: list[str]) -> int:
    """Parse `tokens`, call the command that the first one names, and return the exit status."""
    command = tokens[0]
    try:
        call_command = parse_command_line(tokens)
    except CycloptsError as error:
        program = f"jaxtca {command}" if command in COMMAND_SUMMARIES else "jaxtca"
        print(f"{program}: {error}\nSee `{program} --help`.", file=sys.stderr)
        raise SystemExit(2) from None

    try:
        with log_to_stderr(command):
            call_command()
    except InputError as error:
        print(f"jaxtca {command}: {format_message(error.message, command)}", file=sys.stderr)
        return 2
    except (OSError, MemoryError) as error:
        text = format_message(error.args[0], command) if len(error.args) == 1 else error
        print(f"jaxtca {command}: {text}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
