"""Passes of a fit's block function over the whole matrix, or over a subsample of its sites."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxtca.engine import Engine, select_random_sites
from jaxtca.errors import InputError
from jaxtca.io.matrix import ArrayMatrix, Matrix
from jaxtca.stats.status import SiteStatus

# The number of sites from which τ and the priors are estimated.
SUBSAMPLE_SIZE = 2048
# The maximum number of draws of `SUBSAMPLE_SIZE` sites, if most sites are constant or missing.
_MAX_SUBSAMPLE_DRAWS = 16


@dataclass(frozen=True)
class FitPassRunner:
    """Runs block functions over `matrix` or its `subsample`, with one block shape for both."""

    engine: Engine
    matrix: Matrix
    subsample: Matrix
    bytes_per_site: int

    def run_pass(
        self,
        block_function: Callable[..., Any],
        source: Matrix,
        shared: object,
        rows: np.ndarray | None = None,
        variable_iterations: bool = False,
        postprocess_block: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Call `Engine.map` on `source`, which is `matrix` or `subsample`."""
        return self.engine.map(
            block_function,
            source,
            shared,
            rows=rows,
            bytes_per_site=self.bytes_per_site,
            label="Fitting" if source is self.matrix else "Estimating shared parameters",
            max_site_count=self.matrix.shape[0],
            variable_iterations=variable_iterations,
            postprocess_block=postprocess_block,
        )


def read_variable_subsample(matrix: Matrix, seed: int) -> ArrayMatrix:
    """Read up to `SUBSAMPLE_SIZE` random non-constant sites into memory."""
    rows = select_random_sites(matrix.sites, _MAX_SUBSAMPLE_DRAWS * SUBSAMPLE_SIZE, seed)
    draws: list[np.ndarray] = []
    for start in range(0, len(rows), SUBSAMPLE_SIZE):
        values = matrix.read_scattered(rows[start : start + SUBSAMPLE_SIZE])
        is_variable = np.fmax.reduce(values, axis=1) > np.fmin.reduce(values, axis=1)
        draws.append(values[is_variable])
        if sum(map(len, draws)) > SUBSAMPLE_SIZE // 2:
            break
    values = np.vstack(draws)[:SUBSAMPLE_SIZE]
    if not len(values):
        raise InputError(
            f"No site can be fitted: all {len(rows):,} sites read are constant or missing."
        )
    return ArrayMatrix(values, matrix.sites[: len(values)], matrix.samples, labelled=False)


def require_fitted_sites(status: np.ndarray) -> np.ndarray:
    """Return the mask of the sites whose `status` is OK. Raise `InputError` if there are none."""
    if (status != SiteStatus.OK).all():
        names = ", ".join(SiteStatus(code).name.lower() for code in np.unique(status))
        raise InputError(f"No site can be fitted. The sites have the statuses: {names}.")
    return status == SiteStatus.OK
