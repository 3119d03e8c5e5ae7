import numpy as np
import pandas as pd
import pytest

from jaxtca.data.cohort import prepare_cohort
from jaxtca.data.dataset import FRACTIONS, open_dataset
from jaxtca.diagnostics import Diagnostics


class ExampleInputs:
    """Betas, fractions and a sheet for 96 samples of three cell types at 200 sites.

    Attributes:
        notes: The diagnostics of the last call of `read`.
    """

    def __init__(self):
        rng = np.random.default_rng(0)
        sample_ids = pd.Index([f"S{index:02d}" for index in range(96)], name="sample")
        self.fractions = pd.DataFrame(rng.dirichlet([12, 5, 3], 96), sample_ids, list("ABC"))
        means = rng.uniform(0.1, 0.9, (200, 1)) + rng.normal(0, 0.05, (200, 3))
        values = means @ self.fractions.T.to_numpy() + rng.normal(0, 0.02, (200, 96))
        self.betas = pd.DataFrame(values, [f"cg{index:08d}" for index in range(200)], sample_ids)
        columns = {"age": rng.integers(20, 80, 96), "sex": rng.choice(["F", "M"], 96)}
        self.sheet = pd.DataFrame(columns, sample_ids)

    def read(
        self, covariates=None, *, betas=None, fractions=None, sheet=None, scale="beta", **options
    ):
        """Return the cohort with these global covariates, and with any input overridden."""
        self.notes = Diagnostics()
        dataset = open_dataset(
            self.betas if betas is None else betas,
            self.notes,
            samples=self.sheet if sheet is None else sheet,
            tables={FRACTIONS: self.fractions if fractions is None else fractions},
            scale=scale,
        )
        return prepare_cohort(dataset, self.notes, global_covariates=covariates, **options)[0]

    def columns(self, covariates, values, **options):
        """Return the encoded covariates, after adding the columns `values` to the sheet."""
        return self.read(covariates, sheet=self.sheet.assign(**values), **options).design.global_


@pytest.fixture
def study():
    return ExampleInputs()
