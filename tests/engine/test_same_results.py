"""The same study on several devices, on a cluster, and after a kill."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxtca
from tests.engine.functions import InstrumentedMatrix
from tests.engine.small_study import COHORT, assert_same_results, run_study

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def expected():
    return run_study(COHORT.betas, block_size=16, device="cpu")


def run_study_process(*arguments, **environment):
    command = [sys.executable, "-m", "tests.engine.small_study", *map(str, arguments)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    return subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode


def test_four_devices(expected, tmp_path):
    assert run_study_process(tmp_path, JAX_NUM_CPU_DEVICES="4") == 0
    with np.load(tmp_path / "results.npz") as results:
        assert_same_results(results, expected)


def test_a_killed_run_resumes(expected, tmp_path):
    assert run_study_process(tmp_path, 144) == -signal.SIGKILL
    with max((tmp_path / "unfinished").iterdir(), key=os.path.getmtime).open("ab") as log:
        log.write(b"half a record" * 5)
    (tmp_path / "reads").unlink()
    source = InstrumentedMatrix(COHORT.betas, tmp_path)
    with jaxtca.resumable(tmp_path / "unfinished"):
        assert_same_results(run_study(source, block_size=16, device="cpu"), expected)
    first_block_read = next(start for _, start, count in source.load_reads() if count == 16)
    assert 0 < first_block_read <= 144
    assert not (tmp_path / "unfinished").exists()


@pytest.mark.parametrize("change", ["betas", "option"])
def test_a_changed_run_is_not_resumed(change, tmp_path):
    def fit_model(betas=COHORT.betas, **options):
        return jaxtca.fit(
            betas, COHORT.fractions, COHORT.samples, cell_covariates="age", block_size=16, **options
        )

    with pytest.raises(KeyboardInterrupt), jaxtca.resumable(tmp_path):
        fit_model()
        raise KeyboardInterrupt
    changes = {"betas": COHORT.betas * 0.999} if change == "betas" else {"tau": 0.02}
    for _ in range(2):  # the error leaves the checkpoints intact
        with pytest.raises(jaxtca.InputError, match="other input"), jaxtca.resumable(tmp_path):
            fit_model(**changes)
    with jaxtca.resumable(tmp_path, restart=True):
        restarted = fit_model(**changes)
    assert restarted.mu.equals(fit_model(**changes).mu)


def test_a_cluster_that_loses_a_worker(expected, tmp_path):
    from distributed import Client, LocalCluster

    source = InstrumentedMatrix(COHORT.betas, tmp_path, fatal_row=96)
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        workers = set(client.run(os.getpid).values())
        assert_same_results(run_study(source, block_size=16, client=client), expected)
    assert int((tmp_path / "killed").read_text()) in workers
    assert os.getpid() not in {pid for pid, _, count in source.load_reads() if count == 16}
