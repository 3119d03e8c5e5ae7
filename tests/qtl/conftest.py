import pytest

from tests.qtl.small_study import run_meqtl, simulate_small_study


@pytest.fixture(scope="session")
def study():
    return simulate_small_study()


@pytest.fixture(scope="session")
def result(study):
    return run_meqtl(study)
