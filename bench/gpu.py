"""Time whole arrays on a GPU, from host memory.

    python -m bench.gpu [WORKLOAD ...] [--device gpu cpu] [--site-proportion 1] [--profile]

Each workload runs twice on each device: cold, which includes compilation, and warm.
`--site-proportion 0.01 --device cpu` runs a hundredth of the sites, without a GPU.
"""

import argparse
import logging
from functools import partial

import numpy as np

import jaxtca
from bench.data import repeat_sites
from bench.process import MODEL, time_call
from bench.profiling import profile_main_thread
from bench.screening.data import read_screen_cohort
from bench.speed import build_workload, fit_and_test
from jaxtca.engine.devices import describe_devices, get_local_devices

EPIC_V1_SITE_COUNT = 865_000
EPIC_V2_SITE_COUNT = 935_000


def prepare_fit_and_test(site_proportion):
    return partial(
        fit_and_test, *build_workload(int(EPIC_V2_SITE_COUNT * site_proportion), n_samples=2000)
    )


def prepare_ewas(site_proportion, phenotype_count=1):
    cohort = jaxtca.simulate(int(EPIC_V1_SITE_COUNT * site_proportion), 1000)
    null_names = [f"null_{index}" for index in range(phenotype_count - 1)]
    null_values = np.random.default_rng(0).normal(size=(len(null_names), len(cohort.samples)))
    samples = cohort.samples.assign(**dict(zip(null_names, null_values, strict=True)))
    phenotype = ["disease", *null_names] if null_names else "disease"
    return partial(
        jaxtca.ewas, cohort.betas, cohort.fractions, samples, phenotype=phenotype, **MODEL
    )


def prepare_screen(site_proportion):
    tumours = read_screen_cohort("breast-tumours", None)
    betas = repeat_sites(tumours.betas, int(EPIC_V1_SITE_COUNT * site_proportion))
    return partial(jaxtca.screen, betas, tumours.groups, kernels=tumours.kernels)


WORKLOADS = {
    "fit-and-test": prepare_fit_and_test,
    "ewas": prepare_ewas,
    "10-phenotypes": partial(prepare_ewas, phenotype_count=10),
    "screen": prepare_screen,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--device", nargs="+", default=["gpu"])
    parser.add_argument("--site-proportion", type=float, default=1)
    parser.add_argument("--profile", action="store_true", help="also profile a third run")
    arguments = parser.parse_args()
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    for name in arguments.workloads or WORKLOADS:
        run_workload = WORKLOADS[name](arguments.site_proportion)
        for device in arguments.device:
            cold, warm = (
                time_call(run_workload, device=device, progress=False)[0] for _ in range(2)
            )
            device_name = describe_devices(get_local_devices(device))
            print(f"{name} on {device_name}: {cold:.2f} s cold, {warm:.2f} s warm", flush=True)
            if arguments.profile:
                with profile_main_thread():
                    run_workload(device=device, progress=False)


if __name__ == "__main__":
    main()
