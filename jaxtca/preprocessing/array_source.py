"""`ArraySource`: the IDAT pairs of a cohort, as a matrix that the engine reads by rows."""

import hashlib
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxtca.errors import InputError
from jaxtca.io.formats.idat import IdatChannel, read_idat
from jaxtca.io.read_errors import translate_path_errors
from jaxtca.preprocessing.idat_files import IdatPair
from jaxtca.preprocessing.manifest import ArrayManifest
from jaxtca.preprocessing.platform_inference import validate_coverage

# A cohort has one list of addresses for each revision of its platform.
_MAX_CACHED_LAYOUTS = 4


class ArrayRecord(NamedTuple):
    """What an array's files hold besides the probes' intensities.

    Attributes:
        chip: The barcode.
        position: The position on the chip.
        controls: Channels × the manifest's control addresses: the intensities, 0 where absent.
    """

    chip: str
    position: str
    controls: np.ndarray


class ArraySource:
    """Arrays × the manifest's addresses in green and then in red, with 0 where one is absent.

    Attributes:
        records: By row, those of the arrays that have been read. The consumer removes them.
    """

    portable = False

    def __init__(self, pairs: Sequence[IdatPair], manifest: ArrayManifest) -> None:
        self.pairs = pairs
        self.manifest = manifest
        self.records: dict[int, ArrayRecord] = {}
        self._layouts: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_MAX_CACHED_LAYOUTS)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of arrays, and of values for each."""
        return len(self.pairs), 2 * len(self.manifest.addresses)

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Read and validate the arrays at `rows`. This method is thread-safe."""
        bead_count = len(self.manifest.addresses)
        values = np.empty((len(rows), 2, bead_count), np.uint16)
        for index, row in enumerate(rows.tolist()):
            pair = self.pairs[row]
            green, red = map(read_idat, pair.paths)
            _validate_channels(pair, green, red)
            # The index -1 of an absent address selects the appended zero.
            intensities = np.pad([green.intensities, red.intensities], [(0, 0), (0, 1)])
            selected = intensities.take(self._locate_beads(green.addresses, pair), axis=1)
            values[index] = selected[:, :bead_count]
            controls = selected[:, bead_count:].copy()
            self.records[row] = ArrayRecord(green.barcode, green.position, controls)
        return values.reshape(len(rows), -1)

    def fingerprint(self) -> str:
        """Hash the manifest, and the path, size and modification time of each file."""
        digest = hashlib.sha256(self.manifest.addresses.tobytes() + self.manifest.is_red.tobytes())
        for path in (path for pair in self.pairs for path in pair.paths):
            status = path.stat()
            digest.update(repr((str(path.resolve()), status.st_size, status.st_mtime_ns)).encode())
        return digest.hexdigest()

    def _locate_beads(self, addresses: np.ndarray, pair: IdatPair) -> np.ndarray:
        for known_addresses, bead_indices in self._layouts.copy():
            if np.array_equal(addresses, known_addresses):
                return bead_indices
        with translate_path_errors(pair.green):
            bead_indices = self.manifest.locate_beads(addresses)
        validate_coverage(self.manifest, self.manifest.compute_coverage(bead_indices), pair.green)
        self._layouts.append((addresses, bead_indices))
        return bead_indices


def _validate_channels(pair: IdatPair, green: IdatChannel, red: IdatChannel) -> None:
    start = f"{pair.green} and {pair.red} are not the channels of one array:"
    if (green.barcode, green.position) != (red.barcode, red.position):
        raise InputError(
            f"{start} they were scanned as {green.barcode}_{green.position} and "
            f"{red.barcode}_{red.position}."
        )
    if not np.array_equal(green.addresses, red.addresses):
        raise InputError(f"{start} their bead addresses differ.")
    if np.array_equal(green.intensities, red.intensities) and np.ptp(green.intensities):
        raise InputError(f"{start} one is a copy of the other.")
