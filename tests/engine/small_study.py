"""One small study, to be run in each way that the engine can run it.

As a script: `small_study.py DIRECTORY [FATAL_ROW]` runs it resumably, and saves the results there.
"""

import sys
from pathlib import Path

import numpy as np

import jaxtca
from tests.engine.functions import InstrumentedMatrix

COHORT = jaxtca.simulate(200, 60, 3, missing=0.02)
KERNELS = jaxtca.Kernels(mean=[0.15, 0.5, 0.85], sd=[0.1, 0.15, 0.1], alpha=[0.5, 0.5, 0.5])


def run_study(betas, **options):
    model = jaxtca.fit(betas, COHORT.fractions, COHORT.samples, cell_covariates="age", **options)
    screened = jaxtca.screen(betas, COHORT.samples["disease"], kernels=KERNELS, **options)
    return {
        "mu": model.mu.to_numpy(),
        "log p": np.log10(jaxtca.associate(model, betas, "disease", **options)["p_joint"].values),
        "tensor": jaxtca.tensor(model, betas, **options).to_numpy(),
        "prob_equal": screened.table["prob_equal"].to_numpy(),
    }


def assert_same_results(actual, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=2e-4, rtol=1e-4, err_msg=name)


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    with jaxtca.resumable(directory / "unfinished"):
        results = run_study(
            InstrumentedMatrix(COHORT.betas, directory, *map(int, sys.argv[2:])), block_size=16
        )
    np.savez(directory / "results.npz", **results)
