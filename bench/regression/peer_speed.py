"""The speed of `regress`, `refactor` and refitting beside R TCA, on the same cores.

python -m bench.regression.peer_speed [regress] [refactor] [refit] [--sites N]

Each timing of jaxtca includes compilation, except for the refit's second run.
"""

import argparse
import logging

import jax
import numpy as np
import pandas as pd

import jaxtca
from bench import process
from bench.peer import CORE_COUNT, TCA_CALL, build_standard_inputs, measure_r_rates, run_r
from bench.regression.supplement_data import simulate_noisy_fractions

CUSTOM_TEST = {"null": ["Neu"], "alternative": ["Neu", "CD4T", "CD8T"]}
# The test, `two_step`, and R's number of sites per core.
CASES = [
    ("joint", False, 100),
    ("single_effect", False, 100),
    ("marginal", False, 40),
    ("marginal_conditional", False, 20),
    ("custom", False, 60),
    ("joint", True, 400),
    ("marginal_conditional", True, 400),
]


def measure_seconds(function, *arguments, cold: bool = True, **options) -> float:
    if cold:
        jax.clear_caches()
    return process.time_call(function, *arguments, **options)[0]


def print_timings(name: str, jaxtca_seconds: float, r_seconds: float) -> None:
    print(
        f"{name:<42}{jaxtca_seconds:>9.2f} s{r_seconds:>11.1f} s"
        f"{r_seconds / jaxtca_seconds:>8.0f}×",
        flush=True,
    )


def compare_regress(site_count: int) -> None:
    """Time each test. R adjusts for the same covariates, and is extrapolated from a few sites."""
    cohort = jaxtca.simulate(site_count)
    model = jaxtca.fit(cohort.betas, cohort.fractions, cohort.samples, **process.MODEL)
    y = pd.Series(np.random.default_rng(0).normal(0, 0.1, 500), cohort.samples.index, name="y")
    for test, two_step, r_sites_per_core in CASES:
        cell_types = CUSTOM_TEST if test == "custom" else {}
        r_arguments = "".join(
            f", {name}_model = c({str(cell_types[name])[1:-1]})" for name in cell_types
        )
        code = f"""
            model <- {TCA_CALL.format("")}
            timed("test", tcareg(X, model, y, C3 = cbind(C1, C2, W[, -1]), test = "{test}",
                fast_mode = {str(two_step).upper()}, verbose = FALSE, log_file = NULL{r_arguments}))
        """
        tables = build_standard_inputs(cohort) | {
            "X": cohort.betas[: r_sites_per_core * CORE_COUNT],
            "y": y.to_frame(),
        }
        r_seconds = site_count / measure_r_rates(code, **tables)["test"]
        jaxtca_seconds = measure_seconds(
            jaxtca.regress, model, cohort.betas, y, test=test, two_step=two_step, **cell_types
        )
        print_timings(f"regress {test}{', two-step' * two_step}", jaxtca_seconds, r_seconds)


def compare_refactor(site_count: int) -> None:
    """Time ReFACTor. R's run cannot be split by site, so its time is divided by the core count."""
    betas = jaxtca.simulate(site_count).betas
    code = 'timed("time", refactor(X, 6, verbose = FALSE, log_file = NULL))'
    r_seconds = run_r(code, X=betas.round(4))["time"].iloc[0, 0] / CORE_COUNT
    print_timings("refactor", measure_seconds(jaxtca.refactor, betas, 6), r_seconds)


def compare_refit(_: int) -> None:
    """Time a whole fit of 500 sites × 500 samples. R's time is divided by the core count."""
    cohort = jaxtca.simulate(500)
    noisy = simulate_noisy_fractions(cohort.fractions, 0.7, 0)
    code = f'timed("time", {TCA_CALL.format(", refit_W = TRUE, refit_W.features = rownames(X)")})'
    r_seconds = (
        run_r(code, **build_standard_inputs(cohort) | {"W": noisy})["time"].iloc[0, 0] / CORE_COUNT
    )
    options = process.MODEL | {"refit_fractions": True, "refit_sites": cohort.betas.index}
    for name, cold in (("refit, first run", True), ("refit, once compiled", False)):
        jaxtca_seconds = measure_seconds(
            jaxtca.fit, cohort.betas, noisy, cohort.samples, cold=cold, **options
        )
        print_timings(name, jaxtca_seconds, r_seconds)


if __name__ == "__main__":
    parts = {"regress": compare_regress, "refactor": compare_refactor, "refit": compare_refit}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--sites", type=int, default=100_000)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    jax.config.update("jax_enable_compilation_cache", False)
    print(f"{f'{CORE_COUNT} cores':<42}{'jaxtca':>11}{'R TCA':>13}")
    for part in arguments.parts:
        parts[part](arguments.sites)
