import pytest

import jaxtca

COVARIATES = {"cell_covariates": "disease + age", "global_covariates": "sex + plate + smoking"}


@pytest.fixture(scope="session")
def sim():
    """Simulate the cohort of most tests. Sharing one shape limits the number of compilations."""
    return jaxtca.simulate(100, 120, 4, seed=3)


@pytest.fixture(scope="session")
def fit(sim):
    """Call `jaxtca.fit` on `sim`, with any of its arguments overridden."""

    def fit_model(**overrides):
        defaults = {"betas": sim.betas, "fractions": sim.fractions, "samples": sim.samples}
        return jaxtca.fit(**defaults | COVARIATES | overrides)

    return fit_model


@pytest.fixture(scope="session", params=["shrunk", "ml"])
def model(fit, request):
    return fit(method=request.param)
