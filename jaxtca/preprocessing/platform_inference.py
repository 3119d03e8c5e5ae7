"""Determine the platform of a cohort's IDAT files from their bead addresses."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from jaxtca.concurrency import map_on_io_threads
from jaxtca.data.aliases import PathLike
from jaxtca.datasets.download import FileUnavailableError
from jaxtca.datasets.platforms import PLATFORM_NAMES, PLATFORMS, Platform
from jaxtca.errors import InputError
from jaxtca.io.formats.idat import read_bead_count, read_idat
from jaxtca.io.read_errors import translate_path_errors
from jaxtca.messages import Message, Parameter
from jaxtca.preprocessing.idat_files import IdatPair
from jaxtca.preprocessing.manifest import (
    MIN_ADDRESS_COVERAGE,
    ArrayManifest,
    load_platform_manifest,
    resolve_named_manifest,
)

# Only the manifests of platforms whose bead count is within this factor of a file's are downloaded.
_MAX_BEAD_COUNT_RATIO = 1.25
# With this coverage, no further manifest is compared.
_CONCLUSIVE_COVERAGE = 0.995
_PLATFORMS_BY_NAME = {platform.name: platform for platform in PLATFORMS}
_MIXED_PLATFORMS_REMEDY = Message(
    "Platforms differ in their probes and biases, so process each separately: from its own "
    "directory, or with a sheet in ",
    Parameter("samples"),
    " that lists only its arrays. Then pool their studies with `meta`.",
)


def resolve_manifest(platform: PathLike, pairs: Sequence[IdatPair]) -> ArrayManifest:
    """Return the manifest that `platform` names or, for "auto", the one that fits the files.

    Every file's header is read, so that most faults are reported before any array is processed.

    Raises:
        InputError: If a file is damaged, or the files are not all of that one platform.
    """
    manifest = None if platform == "auto" else resolve_named_manifest(platform)
    first_path, *other_paths = _find_representative_files(pairs)
    if manifest is not None:
        for path in (first_path, *other_paths):
            validate_coverage(manifest, _compute_coverage(manifest, path), path)
        return manifest
    load_manifest = cache(lambda name: load_platform_manifest(_PLATFORMS_BY_NAME[name]))
    manifest = _infer_manifest(first_path, load_manifest)
    for path in other_paths:
        try:
            other_name = _infer_manifest(path, load_manifest).name
        except FileUnavailableError:
            other_name = "another platform"
        if other_name != manifest.name:
            raise InputError(
                f"The platforms are mixed: {first_path} is of {manifest.name}, and {path} of "
                f"{other_name}. ",
                _MIXED_PLATFORMS_REMEDY,
            )
    return manifest


def validate_coverage(manifest: ArrayManifest, coverage: float, path: Path) -> None:
    """Raise `InputError` if the file at `path` has too few of the manifest's bead types."""
    if coverage < MIN_ADDRESS_COVERAGE:
        raise InputError(
            f"{path} is not of the platform {manifest.name}: it has {coverage:.0%} of its bead "
            "addresses. Correct ",
            Parameter("platform"),
            ", unless the platforms are mixed. ",
            _MIXED_PLATFORMS_REMEDY,
        )


def _find_representative_files(pairs: Sequence[IdatPair]) -> list[Path]:
    """Return one file for each distinct number of bead types."""

    def read_pair_bead_count(pair: IdatPair) -> int:
        green_count, red_count = read_bead_count(pair.green), read_bead_count(pair.red)
        if green_count != red_count:
            # A damaged count is reported as such.
            green_count, red_count = (len(read_idat(path).addresses) for path in pair.paths)
            raise InputError(
                f"{pair.green} has {green_count:,} bead types and {pair.red} has {red_count:,}, so "
                "they are not the channels of one array."
            )
        return green_count

    paths: dict[int, Path] = {}
    for pair, count in zip(pairs, map_on_io_threads(read_pair_bead_count, pairs), strict=True):
        paths.setdefault(count, pair.green)
    return list(paths.values())


def _compute_coverage(manifest: ArrayManifest, path: Path) -> float:
    with translate_path_errors(path):
        return manifest.compute_coverage(manifest.locate_beads(read_idat(path).addresses))


def _infer_manifest(path: Path, load_manifest: Callable[[str], ArrayManifest]) -> ArrayManifest:
    """Compare the file with the platforms of a similar size, from the most similar one.

    Platforms draw their addresses from one pool, so a small one can be covered by a large one.
    """
    bead_count = len(read_idat(path).addresses)

    def compute_size_distance(platform: Platform) -> float:
        return abs(math.log(bead_count / platform.bead_count))

    best_manifest, best_coverage = None, MIN_ADDRESS_COVERAGE
    for platform in sorted(PLATFORMS, key=compute_size_distance):
        is_dissimilar = compute_size_distance(platform) > math.log(_MAX_BEAD_COUNT_RATIO)
        if is_dissimilar or best_coverage >= _CONCLUSIVE_COVERAGE:
            break
        try:
            manifest = load_manifest(platform.name)
        except FileUnavailableError as error:
            if best_manifest is not None:
                break
            raise FileUnavailableError(
                f"{path} has {bead_count:,} bead types, which suggests {platform.name}. ",
                error.message,
            ) from error
        if (coverage := _compute_coverage(manifest, path)) >= best_coverage:
            best_manifest, best_coverage = manifest, coverage
    if best_manifest is None:
        raise InputError(
            f"{path} is of an unknown platform: its {bead_count:,} bead addresses match none of "
            f"{PLATFORM_NAMES}. For another methylation array, set ",
            Parameter("platform"),
            " to its manifest file.",
        )
    return best_manifest
