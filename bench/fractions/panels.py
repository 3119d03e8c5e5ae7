"""The error of each built-in panel on mixtures of itself: `python -m bench.fractions.panels`."""

import os

import numpy as np
import pandas as pd

import jaxtca
from bench.data import DATA_DIRECTORY


def compute_mixture_errors(name: str, methods: tuple[str, ...] = ("robust",)) -> dict[str, float]:
    """Compute the fractions' mean absolute error, in 50 uniform mixtures with noise of sd 0.02."""
    panel = jaxtca.datasets.panel(name)
    rng = np.random.default_rng(0)
    truth = pd.DataFrame(rng.dirichlet(np.ones(panel.shape[1]), 50), columns=panel.columns)
    truth = truth.add_prefix("sample", axis=0)
    betas = panel @ truth.T + rng.normal(0, 0.02, (len(panel), len(truth)))
    estimates = {
        method: jaxtca.estimate_fractions(betas, name, method=method) for method in methods
    }
    return {method: np.abs((w - truth).to_numpy()).mean() for method, w in estimates.items()}


if __name__ == "__main__":
    os.environ.setdefault("JAXTCA_DATA", str(DATA_DIRECTORY))
    errors = {
        name: compute_mixture_errors(name, ("robust", "projection"))
        for name in jaxtca.datasets.PANELS
    }
    print(pd.DataFrame(errors).T.round(4).to_string())
