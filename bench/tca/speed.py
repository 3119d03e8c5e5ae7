"""The run time of `fit`, in a new process with the betas in memory and no compiled programs.

python -m bench.tca.speed [--sites 865000] [CASE ...]
"""

import argparse
import logging
import time

import numpy as np

import jaxtca
from bench.process import MODEL, run_in_new_process

# The keywords of `simulate`, and the multiplier that is applied to `--sites`.
CASES = {
    "standard": ({}, 1),
    "5%-missing": ({"missing": 0.05}, 1 / 4),
    "2000-samples": ({"n_samples": 2000}, 1 / 16),
    "250-chips": ({"n_samples": 2000}, 1 / 16),
}


def time_two_fits(case, site_count):
    """Return the wall and CPU seconds of a first fit, which compiles, and of a second."""
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    cohort = jaxtca.simulate(site_count, **CASES[case][0])
    formulas = dict(MODEL)
    if case == "250-chips":
        cohort.samples["chip"] = [f"c{i // 8}" for i in np.arange(len(cohort.samples))]
        formulas["global_covariates"] += " + chip"
    fit, times = jaxtca.fit, []
    for _ in range(2):
        wall, cpu = time.perf_counter(), time.process_time()
        fit(cohort.betas, cohort.fractions, cohort.samples, **formulas, progress=False)
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--sites", type=int, default=865_000)
    arguments = parser.parse_args()
    for case in arguments.cases or CASES:
        site_count = round(arguments.sites * CASES[case][1])
        (cold, cold_cpu), (warm, warm_cpu) = run_in_new_process(time_two_fits, case, site_count)
        print(
            f"{case:13} {site_count:>8,} sites: cold {cold:.2f} s, warm {warm:.2f} s; "
            "CPU µs per site: "
            f"cold {1e6 * cold_cpu / site_count:.1f}, warm {1e6 * warm_cpu / site_count:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
