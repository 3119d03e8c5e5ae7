"""The `jaxtca` command.

Each subcommand is a typed function in `commands/`, from whose signature and docstring Cyclopts
derives the flags and the help page. It imports the analyses in its body, so that no help page waits
for NumPy or JAX.
"""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

import jaxtca
from jaxtca.cli.commands import COMMAND_SUMMARIES

# Imports allocate a million objects and almost no garbage. Python 3.12 collects every 700.
_GC_ALLOCATION_THRESHOLD = 50_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        argv: The arguments after `jaxtca`. By default they come from `sys.argv`, and the process
            is also configured for the command: see `_configure_process`.

    Returns:
        The exit status: 0 for success, 2 for invalid input, 1 for an operating-system or memory
        error, and 130 after an interrupt.

    Raises:
        SystemExit: With status 2, if the arguments cannot be parsed.
    """
    tokens = sys.argv[1:] if argv is None else list(argv)
    if not tokens:
        print(_format_overview(), file=sys.stderr)
        raise SystemExit(2)
    # Cyclopts and Rich would take ten times as long as Python's own start to print these two.
    if tokens[0] in ("-h", "--help"):
        print(_format_overview())
        return 0
    if tokens[0] == "--version":
        print(f"jaxtca {jaxtca.__version__}")
        return 0

    if argv is None:
        _configure_process()
    from jaxtca.cli.dispatch import run_command

    return run_command(tokens)


def _format_overview() -> str:
    commands = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMAND_SUMMARIES.items())
    return (
        f"Usage: jaxtca COMMAND [ARGUMENTS]\n\n{jaxtca.__doc__}\n\nCommands:\n{commands}\n\n"
        "`jaxtca COMMAND --help` describes a command. `jaxtca --version` prints the version."
    )


def _configure_process() -> None:
    """Apply process-wide settings, which would be intrusive inside a caller's program."""
    from jaxtca.cli.compilation_cache import enable_compilation_cache

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a batch job's log may be ASCII
    # OpenBLAS's idle threads would spin for 2²⁸ cycles, on the cores that XLA is about to use.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)  # the final collection of JAX's objects would take 0.3 s
    enable_compilation_cache()
