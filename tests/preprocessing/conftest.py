import shutil

import pytest

import jaxtca
from bench.preprocessing.manifests import write_manifest


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    return write_manifest(tmp_path_factory.mktemp("manifest") / "manifest.tsv", 1500)


@pytest.fixture(scope="session")
def idat_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cohort") / "idats"


@pytest.fixture(scope="session")
def truth(manifest, idat_directory):
    """Write 40 arrays: the first failed, the second has a sex swap, the fourth is a duplicate."""
    return jaxtca.simulate_idats(idat_directory, manifest, 40, affected=0.03)


@pytest.fixture(scope="session")
def arrays(manifest, idat_directory, truth):
    return jaxtca.preprocess_idats(
        idat_directory,
        idat_directory.parent / "preprocessed",
        samples=idat_directory / "samples.csv",
        platform=manifest,
    )


@pytest.fixture
def chip_directory(idat_directory, truth, tmp_path):
    """Return a copy of the second chip's eight arrays, which have no fault."""
    return shutil.copytree(idat_directory / "209900000002", tmp_path / "idats")
