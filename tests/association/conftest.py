import pytest

import jaxtca


@pytest.fixture
def reduced_draw_count(monkeypatch):
    """Use 1/8 of the null draws, which suffices for tests of many phenotypes at moderate α."""
    monkeypatch.setattr("jaxtca.association.permutation_null.DRAW_COUNT", 1 << 17)


@pytest.fixture(scope="package")
def simulated():
    """Simulate three cell types and 200 samples, so that most tests share one compiled program."""
    return jaxtca.simulate(500, 200, 3, affected=0.2, seed=3)


@pytest.fixture(scope="package")
def fit_simulated(simulated):
    def fit_model(sheet=None, cell="disease + age", global_="sex", **options):
        sheet = simulated.samples if sheet is None else sheet
        covariates = {"cell_covariates": cell, "global_covariates": global_}
        return jaxtca.fit(simulated.betas, simulated.fractions, sheet, **covariates, **options)

    return fit_model


@pytest.fixture(scope="package")
def model(fit_simulated):
    return fit_simulated()


@pytest.fixture(scope="package")
def disease_table(simulated, model):
    return jaxtca.associate(model, simulated.betas, "disease")
