"""The screen's speed on real cohorts and on simulated data, against BayesianScreening.

Each real cohort has its default kernels, and its sites are repeated. The simulated workload is 500
samples, 9 kernels and 80% null sites. BayesianScreening is in no registry, so its rate is scaled
from R TCA's in the same run. Each case has a fresh process and no compilation cache, so its time
includes importing the screen and compiling it.
"""

import resource
import sys
import time
from typing import NamedTuple

import numpy as np
import pandas as pd

import jaxtca
from bench import peer
from bench.data import repeat_sites
from bench.process import run_in_new_process, time_call
from bench.screening.data import (
    GROUP_COLUMNS,
    NINE_KERNELS,
    ScreenCohort,
    build_parser,
    read_screen_cohort,
    simulate_from_kernels,
)

# Sites a second on one core of one machine: BayesianScreening 1.2 over R TCA 1.2.1.
PEER_TO_TCA_RATIO = 0.65 / 137


class ScreenCost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    not_converged: float
    sweeps: float


def simulate_cohort(site_count: int, sample_count: int) -> ScreenCohort:
    rng = np.random.default_rng(0)
    simulated = simulate_from_kernels(
        NINE_KERNELS, [sample_count // 2] * 2, rng.random(site_count) < 0.8, rng
    )
    return ScreenCohort(pd.DataFrame(simulated.values), simulated.groups, NINE_KERNELS)


def measure_screen(cohort: ScreenCohort, site_count: int) -> ScreenCost:
    """Measure one screen of `site_count` sites. The memory is the process's peak."""
    betas = repeat_sites(cohort.betas, site_count)
    start = time.process_time()
    wall_seconds, result = time_call(
        lambda: jaxtca.screen(betas, cohort.groups, kernels=cohort.kernels)
    )
    cpu_seconds = time.process_time() - start
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 2**20
    unconverged_proportion = (result.table["status"] == "not_converged").mean()
    return ScreenCost(
        wall_seconds,
        cpu_seconds,
        peak_megabytes,
        unconverged_proportion,
        result.table["sweeps"].mean(),
    )


def report_screen_cost(name: str, cohort: ScreenCohort, site_count: int) -> ScreenCost:
    cost = run_in_new_process(measure_screen, cohort, site_count)
    print(
        f"{name:16}{cohort.betas.shape[1]:8,}{len(cohort.kernels):9}{cost.seconds:9.1f}"
        f"{cost.cpu_seconds:7.1f}{site_count / cost.seconds:9,.0f}{cost.megabytes:9.0f}"
        f"{cost.sweeps:8.1f}{cost.not_converged:15.2%}",
        flush=True,
    )
    return cost


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--sites", type=int, default=20_000)
    parser.add_argument("--growth", action="store_true", help="also with 125 to 8,000 samples")
    parser.add_argument("--no-peer", action="store_true", help="do not run R")
    arguments = parser.parse_args()
    site_count = arguments.sites
    cohorts = {name: read_screen_cohort(name, arguments.kernel_cache) for name in GROUP_COLUMNS}
    print(
        f"{site_count:<15,}  samples  kernels  seconds    CPU  sites/s  "
        "peak MB  sweeps  not converged"
    )
    costs = [report_screen_cost(name, cohort, site_count) for name, cohort in cohorts.items()]
    report_screen_cost("simulated", simulate_cohort(site_count, 500), site_count)
    for sample_count in (125, 2000, 8000) if arguments.growth else ():
        report_screen_cost("simulated", simulate_cohort(1000, sample_count), site_count)

    rate = site_count / max(cost.seconds for cost in costs)
    if not arguments.no_peer:
        tca_rate = peer.measure_standard_rate()
        print(
            f"\nOn {peer.CORE_COUNT} cores: R TCA {tca_rate:.0f} sites/s, so BayesianScreening "
            f"{PEER_TO_TCA_RATIO * tca_rate:.2f}. "
            f"The slowest real cohort has {rate:,.0f}, which is "
            f"{rate / (PEER_TO_TCA_RATIO * tca_rate):,.0f}×."
        )
    passed = rate >= 700 and max(cost.not_converged for cost in costs) <= 0.005
    raise SystemExit(0 if passed else "A result misses its target.")
