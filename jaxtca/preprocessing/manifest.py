"""`ArrayManifest`: which bead types of an IDAT file form each probe."""

import os
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from jaxtca.data.aliases import PathLike
from jaxtca.datasets.annotation import CONTROL_PREFIX, load_chromosomes
from jaxtca.datasets.download import fetch_file
from jaxtca.datasets.platforms import PLATFORM_NAMES, Platform, find_platform
from jaxtca.errors import InputError
from jaxtca.io.chromosomes import normalize_chromosome
from jaxtca.io.detect.ids import build_id_index
from jaxtca.io.file_format import FileFormat
from jaxtca.io.formats.bead_manifest import read_bead_manifest
from jaxtca.io.source_file import SourceFile, resolve_source_file, translate_read_errors
from jaxtca.messages import Parameter

# The revisions of one platform differ in well under 1% of their bead types.
MIN_ADDRESS_COVERAGE = 0.9


@dataclass(frozen=True, eq=False)
class ArrayManifest:
    """The probes of one platform.

    Attributes:
        name: The platform's name, or that of the user's manifest file.
        platform: None for the user's file.
        sites: The IDs of the probes, without the controls.
        addresses: Each probe's unmethylated or only bead type, and then each type I probe's
            methylated one.
        type_one_rows: The indices of the type I probes in `sites`.
        is_red: For each of those, whether it is designed for the red channel.
        control_addresses: The bead types of the control probes.
        chromosomes: By probe, if the user's file has them.
    """

    name: str
    platform: Platform | None
    sites: pd.Index
    addresses: np.ndarray
    type_one_rows: np.ndarray
    is_red: np.ndarray
    control_addresses: np.ndarray
    chromosomes: pd.Series | None

    def locate_beads(self, file_addresses: np.ndarray) -> np.ndarray:
        """Return the index in a file of `addresses` and then `control_addresses`; -1 if absent."""
        file_index = pd.Index(file_addresses)
        if not file_index.is_unique:
            raise InputError("The file is corrupt: it lists a bead address twice.")
        return file_index.get_indexer(self._all_addresses)

    def compute_coverage(self, bead_indices: np.ndarray) -> float:
        """Return the proportion of the probes' bead types that `locate_beads` found."""
        return float(np.mean(bead_indices[: len(self.addresses)] >= 0))

    def load_chromosomes(self) -> np.ndarray:
        """Return each probe's chromosome without "chr", or "" where it is unknown.

        Raises:
            FileUnavailableError: If the platform's coordinates cannot be obtained.
        """
        chromosomes = load_chromosomes(self.platform) if self.platform else self.chromosomes
        codes, labels = pd.factorize(pd.Series(chromosomes, dtype=str).reindex(self.sites))
        return np.array([*map(normalize_chromosome, labels), ""], object)[codes]

    @cached_property
    def _all_addresses(self) -> np.ndarray:
        return np.concatenate([self.addresses, self.control_addresses])


def load_platform_manifest(platform: Platform) -> ArrayManifest:
    """Load the manifest of a known platform, downloading it on first use."""
    file = SourceFile(fetch_file(*platform.addresses), FileFormat.TEXT)
    return _build_manifest(file, platform.name, platform)


def resolve_named_manifest(platform: PathLike) -> ArrayManifest:
    """Load the manifest of the platform with this name, or read the user's manifest file."""
    if named_platform := find_platform(platform):
        return load_platform_manifest(named_platform)
    if not (
        isinstance(platform, str | os.PathLike) and os.path.isfile(os.path.expanduser(platform))
    ):
        raise InputError(
            Parameter("platform"),
            f" must be a manifest file or one of {PLATFORM_NAMES}, not {platform!r}.",
        )
    file = resolve_source_file(platform)
    return _build_manifest(file, file.path.name, None)


def _build_manifest(file: SourceFile, name: str, platform: Platform | None) -> ArrayManifest:
    table = read_bead_manifest(file)
    is_control = table["site"].str.startswith(CONTROL_PREFIX)
    probes = table[~is_control]
    channels = probes["channel"]
    type_one_rows = np.flatnonzero(channels.isin(["G", "R"]))
    with translate_read_errors(file):
        sites = build_id_index(pd.Index(probes["site"]), "site")
        if not (channels.eq("G").any() and channels.eq("R").any()):
            raise InputError("The manifest needs type I probes of both colour channels.")
    return ArrayManifest(
        name=name,
        platform=platform,
        sites=sites,
        addresses=np.concatenate(
            [probes["unmethylated"], probes["methylated"].iloc[type_one_rows]]
        ),
        type_one_rows=type_one_rows,
        is_red=channels.eq("R").to_numpy()[type_one_rows],
        control_addresses=np.unique(table.loc[is_control, "unmethylated"]),
        chromosomes=probes["chromosome"].set_axis(sites) if "chromosome" in probes else None,
    )
