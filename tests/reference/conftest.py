import tarfile

import pytest

from tests.reference.cases import EXPECTED_ARCHIVE, write_inputs


@pytest.fixture(scope="session")
def working_directory(tmp_path_factory):
    """Return a directory that contains the simulated inputs."""
    directory = tmp_path_factory.mktemp("reference_inputs")
    write_inputs(directory)
    return directory


def extract_archive(path, directory):
    with tarfile.open(path) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="session")
def expected_directory(tmp_path_factory):
    """Return the directory of the reference outputs, which has one subdirectory per case."""
    return extract_archive(EXPECTED_ARCHIVE, tmp_path_factory.mktemp("reference_outputs"))


@pytest.fixture(scope="session")
def released_directory(tmp_path_factory):
    """Return the outputs of commit 7e1a735 that its saved files must still reproduce."""
    archive = EXPECTED_ARCHIVE.with_name("released_outputs.tar.xz")
    return extract_archive(archive, tmp_path_factory.mktemp("released_outputs"))
