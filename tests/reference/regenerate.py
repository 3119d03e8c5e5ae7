"""Regenerate `expected.tar.xz` with the jaxtca that is first on `PYTHONPATH`.

    PYTHONPATH=CHECKOUT python tests/reference/regenerate.py

Run it only for an intended change of results. `released_files/` and `released_outputs.tar.xz` are
never regenerated: they hold files as commit 7e1a735 wrote them.
"""

import tarfile
import tempfile
from pathlib import Path

from cases import COMMANDS, EXPECTED_ARCHIVE, run_case, write_inputs

import jaxtca


def archive_outputs(output_directory: Path) -> None:
    """Store the files without owners or times, and each report as an empty file."""
    with tarfile.open(EXPECTED_ARCHIVE, "w:xz") as archive:
        for path in sorted(filter(Path.is_file, output_directory.rglob("*"))):
            member = tarfile.TarInfo(path.relative_to(output_directory).as_posix())
            member.size = 0 if path.suffix == ".html" else path.stat().st_size
            with path.open("rb") as stream:
                archive.addfile(member, stream)


def main() -> None:
    print(f"Running {jaxtca.__file__}")
    with tempfile.TemporaryDirectory() as temporary_path:
        working_directory = Path(temporary_path)
        write_inputs(working_directory)
        for name in COMMANDS:
            run_case(name, working_directory)
        archive_outputs(working_directory / "out")


if __name__ == "__main__":
    main()
