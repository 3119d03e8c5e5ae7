"""The messages for a cluster without working workers. Workers are threads of this process."""

import logging
import os
import threading

import numpy as np
import pytest
from distributed import Client, KilledWorker, LocalCluster

from jaxtca.engine import Engine, distributed
from tests.engine.functions import compute_affine, wrap_matrix

VALUES = np.random.default_rng(0).random((20, 5))
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@pytest.fixture
def idle_client(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != PREALLOCATE})
    options = {"processes": False, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, **options) as local, Client(local) as client:
        yield client


def compute_totals(client):
    engine = Engine(block_size=8, client=client)
    options = {"bytes_per_site": 100, "label": "Testing"}
    return engine.map(compute_affine, wrap_matrix(VALUES), np.ones(5), np.zeros(20), **options)[
        "total"
    ]


def test_a_cluster_without_workers_warns_and_waits(idle_client, monkeypatch):
    class WorkerStartingHandler(logging.Handler):
        def emit(self, record):
            if "no workers" in record.getMessage():
                warned.set()
                idle_client.cluster.scale(1)

    warned = threading.Event()
    monkeypatch.setattr(distributed, "_INITIAL_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(distributed.logger, "handlers", [WorkerStartingHandler()])
    fallback_timer = threading.Timer(60, idle_client.cluster.scale, [1])
    fallback_timer.start()
    np.testing.assert_allclose(compute_totals(idle_client), VALUES.sum(1), rtol=1e-6)
    fallback_timer.cancel()
    assert warned.is_set()
    assert os.environ[PREALLOCATE] == "false"


def test_workers_that_keep_dying_give_a_message(idle_client, monkeypatch):
    class MockWorker:
        address = "tcp://node:1"

    def raise_killed_worker(future, timeout):
        raise KilledWorker("task", MockWorker(), 3)

    monkeypatch.setattr("distributed.Future.result", raise_killed_worker)
    with pytest.raises(ChildProcessError, match=r"lack of memory.*tcp://node:1"):
        compute_totals(idle_client)
