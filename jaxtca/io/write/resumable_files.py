"""Files that are appended to in stages, and rolled back to the last complete stage on resuming."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from jaxtca.io.write.atomic import sync_to_disk


class WriteCheckpoint(Protocol):
    """The interface of `jaxtca.engine.checkpoints.Checkpoint`, which `io` may not import."""

    def get_private_directory(self) -> Path: ...

    def replay(self) -> Iterator[tuple[slice, list[np.ndarray]]]: ...

    def append(self, sites: slice, arrays: list[np.ndarray], /) -> None: ...

    def discard(self) -> None: ...


class ResumableFiles:
    """The files in `directory`, whose sizes are recorded in `checkpoint` after each stage.

    The constructor rolls the files back to the last recorded stage. If a file is shorter than
    recorded, it deletes them all and starts again.

    Attributes:
        site_count: The number of sites in the completed stages.
        clipped_count: The number of their values that were clipped.
    """

    def __init__(self, directory: Path, checkpoint: WriteCheckpoint | None) -> None:
        self.directory = directory
        self.site_count = 0
        self.clipped_count = 0
        self._checkpoint = checkpoint
        self._recorded_sizes: dict[str, int] = {}
        directory.mkdir(exist_ok=True)
        if checkpoint is not None:
            self._roll_back(checkpoint)

    def commit_stage(self, site_count: int, clipped_count: int = 0) -> None:
        """Record a stage that ends at `site_count` sites and has `clipped_count` clipped values."""
        if self._checkpoint is not None:
            sizes = self._get_file_sizes()
            changed_sizes = dict(sizes.items() - self._recorded_sizes.items())
            # The data must reach the disk before the checkpoint record that refers to it.
            for name in changed_sizes:
                sync_to_disk(self.directory / name)
            record = [clipped_count, list(changed_sizes), list(changed_sizes.values())]
            arrays = [np.array(field) for field in record]
            self._checkpoint.append(slice(self.site_count, site_count), arrays)
            self._recorded_sizes = sizes
        self.site_count = site_count
        self.clipped_count += clipped_count

    def _roll_back(self, checkpoint: WriteCheckpoint) -> None:
        for sites, (clipped_count, names, sizes) in checkpoint.replay():
            self.site_count = sites.stop
            self.clipped_count += int(clipped_count)
            self._recorded_sizes.update(zip(names.tolist(), sizes.tolist(), strict=True))
        actual_sizes = self._get_file_sizes()
        if any(actual_sizes.get(name, -1) < size for name, size in self._recorded_sizes.items()):
            checkpoint.discard()
            self.site_count = 0
            self.clipped_count = 0
            self._recorded_sizes = {}
        for name in actual_sizes:
            if name not in self._recorded_sizes:
                (self.directory / name).unlink()
            elif not Path(name).name.startswith("."):  # Zarr metadata is rewritten, not appended to
                os.truncate(self.directory / name, self._recorded_sizes[name])

    def _get_file_sizes(self) -> dict[str, int]:
        paths = (path for path in self.directory.rglob("*") if path.is_file())
        return {path.relative_to(self.directory).as_posix(): path.stat().st_size for path in paths}
