"""The CPU time of the calls for a whole array, from simulated estimates.

python -m bench.cell_type_calls.speed [--sites 865000] [--hits 10000] [--types 6]
"""

import argparse
import time

import numpy as np

from jaxtca.association.effects import CellTypeEffects
from jaxtca.cell_type_calls.calls import call_cell_types
from jaxtca.cell_type_calls.neighbors import SitePositions
from jaxtca.engine import Engine

_RUN_LENGTH = 5


def simulate_effects(site_count: int, hit_count: int, type_count: int) -> CellTypeEffects:
    """Give each run of the first `hit_count` sites an effect with z = 5 in one type."""
    rng = np.random.default_rng(0)
    fractions = rng.dirichlet(np.r_[12, np.full(type_count - 1, 8 / (type_count - 1))], 200)
    precision = fractions.T @ fractions
    covariance = np.linalg.inv(precision)
    estimates = rng.multivariate_normal(np.zeros(type_count), covariance, site_count)
    types = rng.integers(type_count, size=hit_count)[np.arange(hit_count) // _RUN_LENGTH]
    estimates[np.arange(hit_count), types] += 5 / np.sqrt(precision[types, types])
    packed = covariance[np.triu_indices(type_count)].astype(np.float32)
    return CellTypeEffects(estimates[:, :, None], np.tile(packed, (site_count, 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=865_000)
    parser.add_argument("--hits", type=int, default=10_000)
    parser.add_argument("--types", type=int, default=6)
    arguments = parser.parse_args()
    effects = simulate_effects(arguments.sites, arguments.hits, arguments.types)
    rows = np.arange(arguments.sites)
    positions = SitePositions(
        rows,
        np.where(rows % _RUN_LENGTH, 50, np.inf),
        lambda sites, lag_count: np.zeros((len(sites), lag_count)),
    )
    for label, site_positions in (("without positions", None), ("with positions", positions)):
        start = time.process_time()
        call_cell_types(
            effects,
            rows < arguments.hits,
            [f"type{index}" for index in range(arguments.types)],
            levels=["y"],
            fdr=0.05,
            engine=Engine(),
            positions=site_positions,
        )
        print(f"{label}: {time.process_time() - start:.1f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
