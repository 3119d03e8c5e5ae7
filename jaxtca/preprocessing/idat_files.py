"""Find the pairs of IDAT files in a directory tree."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxtca.errors import InputError

_EXTENSION_PATTERN = r"\.idat(\.(gz|bz2|xz))?$"
_IDAT_NAME = re.compile(_EXTENSION_PATTERN, re.IGNORECASE)
_CHANNEL_NAME = re.compile(rf"(.+)_(grn|green|red){_EXTENSION_PATTERN}", re.IGNORECASE)
# A chip's barcode and the position on it: R01C01 or, on the 27K array, a letter.
_BARCODE_AND_POSITION = re.compile(r"(?i)(?<!\d)(\d{10,12})_(R\d\dC\d\d|[A-L])(?![a-z0-9])")


class IdatPair(NamedTuple):
    """The two files of one array. `sample` is their name without the channel and extension."""

    sample: str
    green: Path
    red: Path

    @property
    def paths(self) -> tuple[Path, Path]:
        """The green file and the red file."""
        return self.green, self.red


def has_idat_files(directory: Path) -> bool:
    """Return whether there is an IDAT file anywhere below `directory`."""
    return any(_walk_idat_files(directory))


def find_idat_files(directory: Path) -> dict[str, list[Path]]:
    """Return the IDAT files below `directory`, by sample ID in ascending order.

    Raises:
        InputError: If there is none, or a file's name has no channel.
    """
    if not directory.is_dir():
        reason = "is not a directory" if directory.exists() else "does not exist"
        raise InputError(f"{directory} {reason}. Specify the directory of the IDAT files.")
    paths_by_sample: dict[str, list[Path]] = {}
    for path in _walk_idat_files(directory):
        if (match := _CHANNEL_NAME.match(path.name)) is None:
            raise InputError(f"The name of {path} must end in _Grn.idat or _Red.idat.")
        paths_by_sample.setdefault(match[1], []).append(path)
    if not paths_by_sample:
        raise InputError(
            f"{directory} contains no IDAT file (NAME_Grn.idat and NAME_Red.idat, or .idat.gz). "
            "Extract any archive first."
        )
    return dict(sorted(paths_by_sample.items()))


def build_pair(sample: str, paths: list[Path]) -> IdatPair:
    """Assign one sample's files to the channels. A file beside its compressed copy is preferred.

    Raises:
        InputError: If a channel has no file, or files in two directories.
    """
    channel_paths = []
    for is_red, suffix in ((False, "Grn"), (True, "Red")):
        candidates = sorted(path for path in paths if _is_red_file(path) == is_red)
        if not candidates:
            raise InputError(
                f"{paths[0]} lacks its other channel: {sample}_{suffix}.idat is missing."
            )
        first, last = candidates[0], candidates[-1]
        if first.parent != last.parent and not all(map(first.samefile, candidates)):
            raise InputError(f"{first} and {last} have the same sample ID. Remove or rename one.")
        channel_paths.append(first)
    return IdatPair(sample, *channel_paths)


def parse_chip_and_position(name: str) -> tuple[str, str] | None:
    """Return the chip's barcode and the position on it, if `name` contains them."""
    match = _BARCODE_AND_POSITION.search(name)
    return None if match is None else (match[1], match[2].upper())


def _is_red_file(path: Path) -> bool:
    return _IDAT_NAME.sub("", path.name).lower().endswith("_red")


def _walk_idat_files(directory: Path) -> Iterator[Path]:
    """Follow links, each directory once. Hidden files, such as macOS's metadata, are skipped."""
    visited_directories = set()
    for parent, subdirectory_names, file_names in directory.walk(follow_symlinks=True):
        if (resolved_parent := parent.resolve()) in visited_directories:
            subdirectory_names.clear()
            continue
        visited_directories.add(resolved_parent)
        subdirectory_names[:] = sorted(name for name in subdirectory_names if name[0] != ".")
        for name in sorted(file_names):
            if name[0] != "." and _IDAT_NAME.search(name):
                yield parent / name
