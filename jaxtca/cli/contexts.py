"""The resources that a command holds while it runs: its output paths and its engine."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from jaxtca.cli.flags import EngineFlags, OutputFlags
from jaxtca.errors import InputError
from jaxtca.io.write.result_kinds import ResultKind

if TYPE_CHECKING:
    from jaxtca.engine import EngineOptions

# The value of an argument that can name input files. Some also take names or IDs.
type InputArgument = str | list[str] | None


@contextmanager
def reserve_output(
    output: OutputFlags,
    kind: ResultKind,
    inputs: Iterable[InputArgument],
    secondary_output: str | None = None,
) -> Iterator[Path]:
    """Validate the output paths before any computation, and lock `--out` within the block.

    The files opened within the block are collected, because they limit the output's permissions.

    Args:
        output: The command's `--out` and `--overwrite`.
        kind: The only kind of result that `--overwrite` may replace.
        inputs: Every argument of the command that can name an input file.
        secondary_output: The path of another file that the command writes.

    Yields:
        The path of `--out`.

    Raises:
        InputError: If an output would replace an input or a result of another kind, exists without
            `--overwrite`, or is locked by another run.
    """
    from jaxtca.io.input_files import collect_input_files
    from jaxtca.io.write.atomic import validate_inputs_outside, validate_output_path
    from jaxtca.io.write.lock import lock_output

    input_paths = list(_find_existing_paths(inputs))
    with collect_input_files():
        for path in filter(None, (output.out, secondary_output)):
            validate_inputs_outside(Path(path).expanduser(), input_paths)
            validate_output_path(path, output.overwrite, kind)
        with lock_output(output.out):
            yield Path(output.out).expanduser()


def _find_existing_paths(inputs: Iterable[InputArgument]) -> Iterator[Path]:
    for argument in inputs:
        for value in [argument] if isinstance(argument, str) else argument or []:
            # "FILE::NAME" selects one object of a file.
            for candidate in {value, value.rpartition("::")[0]}:
                if os.path.exists(path := os.path.expanduser(candidate)):
                    yield Path(path)


def validate_table_outputs(output: OutputFlags, other_flag: str, other_path: str | None) -> None:
    """Raise `InputError` unless `--out` and `other_flag` name distinct files of a table format."""
    from jaxtca.io.write.tables import validate_table_path

    path = validate_table_path(output.out, output.overwrite)
    if other_path and validate_table_path(other_path, output.overwrite).resolve() == path.resolve():
        raise InputError(f"--out and {other_flag} name the same file.")


@contextmanager
def open_engine(flags: EngineFlags, output_path: Path) -> Iterator["EngineOptions"]:
    """Connect to the Dask scheduler, if any, and checkpoint blocks in `OUTPUT_PATH.unfinished`.

    Yields:
        The engine keywords of the analysis functions.
    """
    from jaxtca.engine.checkpoints import resumable
    from jaxtca.engine.distributed import connect_client

    output_path = output_path.resolve()
    with ExitStack() as stack:
        client = stack.enter_context(connect_client(flags.scheduler)) if flags.scheduler else None
        if os.access(next(filter(Path.exists, output_path.parents)), os.W_OK):
            stack.enter_context(resumable(f"{output_path}.unfinished", restart=flags.restart))
        yield {
            "precision": flags.precision,
            "block_size": flags.block_size,
            "device": flags.device,
            "client": client,
        }
