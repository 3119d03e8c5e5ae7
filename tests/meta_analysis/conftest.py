import numpy as np
import pytest

import jaxtca

SITE_COUNT = 250
COHORT_SIZE = 300


@pytest.fixture(scope="session")
def population():
    """Simulate the samples of all three cohorts."""
    cohort = jaxtca.simulate(
        SITE_COUNT, 3 * COHORT_SIZE, 3, affected=0.15, effect_size=0.03, seed=5
    )
    cohort.samples["disease"] = cohort.samples["disease"].map({0: "control", 1: "case"})
    rng = np.random.default_rng(0)
    cohort.samples["stage"] = rng.choice(["early", "late", "none"], 3 * COHORT_SIZE)
    return cohort


@pytest.fixture(scope="session")
def run_cohort(population):
    """Return a function that runs `ewas` on the third of the population at `index`.

    A fractional `index` gives a cohort that overlaps its neighbours.
    """

    def run_ewas(index, phenotype="disease", *, fractions=None, phenotype_values=None, **options):
        sample_ids = population.samples.index[round(index * COHORT_SIZE) :][:COHORT_SIZE]
        sheet = population.samples
        if phenotype_values is not None:
            sheet = sheet.assign(**{phenotype: phenotype_values})
        return jaxtca.ewas(
            population.betas[sample_ids],
            (population.fractions if fractions is None else fractions).loc[sample_ids],
            sheet.loc[sample_ids],
            phenotype=phenotype,
            cell_covariates=None if phenotype == "age" else "age",
            global_covariates="sex + plate + smoking",
            **options,
        )

    return run_ewas


@pytest.fixture(scope="session")
def studies(run_cohort):
    return [run_cohort(index) for index in range(3)]


@pytest.fixture(scope="session")
def pooled(studies):
    return jaxtca.meta(studies)
