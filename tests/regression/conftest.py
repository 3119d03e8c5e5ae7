from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import jaxtca
from bench.regression.supplement_data import COVARIATES, simulate_phenotype_cohort


@pytest.fixture(scope="session")
def r():
    """Read the inputs and R TCA's results on them, by the names of `fixtures/make.py`."""
    files = (Path(__file__).parent / "fixtures").glob("*.csv")
    return SimpleNamespace(**{file.stem: pd.read_csv(file, index_col=0) for file in files})


@pytest.fixture(scope="session")
def study():
    """Simulate one shape for most tests, to limit compilation. The last 56 sites affect `y`."""
    strengths = np.r_[np.zeros(200), np.linspace(0.3, 0.97, 56)]
    cohort, betas, y, effects = simulate_phenotype_cohort(3, "I", strengths, seed=1, n_samples=200)

    def fit_model(**overrides):
        inputs = {"betas": betas, "fractions": cohort.fractions, "samples": cohort.samples}
        return jaxtca.fit(**inputs | COVARIATES | overrides)

    return SimpleNamespace(
        cohort=cohort, betas=betas, y=y, effects=effects, fit=fit_model, model=fit_model()
    )
