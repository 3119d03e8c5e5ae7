"""Block functions and sources with known answers, importable by other processes."""

import os
import signal
from pathlib import Path

import numpy as np

from jaxtca.io.matrix import ArrayMatrix


def compute_affine(values, shared, by_site):
    return {"total": values @ shared + by_site, "first": values[:, :2]}


def compute_cross_products(values, shared, by_site, weight):
    return (values * weight[:, None]).T @ values


def wrap_matrix(values):
    import pandas as pd

    return ArrayMatrix(values, *(pd.RangeIndex(size).astype(str) for size in values.shape))


class InstrumentedMatrix(ArrayMatrix):
    """Logs each read in `directory`, and kills the first process that reads `fatal_row`."""

    portable = True

    def __init__(self, frame, directory, fatal_row=None):
        super().__init__(frame.to_numpy(), frame.index, frame.columns)
        self.directory, self.fatal_row = Path(directory), fatal_row

    def read(self, rows):
        with (self.directory / "reads").open("a") as log:
            log.write(f"{os.getpid()} {rows[0]} {len(rows)}\n")
        if rows[0] == self.fatal_row and not (self.directory / "killed").exists():
            (self.directory / "killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return super().read(rows)

    def _fingerprint_values(self):
        return str(np.nansum(self.values))

    def load_reads(self):
        """Return the process ID, first row and row count of each read so far."""
        return np.loadtxt(self.directory / "reads", int, ndmin=2)
