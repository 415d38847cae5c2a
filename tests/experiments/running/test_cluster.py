"""A real Dask scheduler and two workers, on loopback."""

import json
import socket
import subprocess
import time

import pytest

from environment import MOSTLY_CPU, as_flags, program
from mtp_experiments.planning.config_file import load_config
from mtp_experiments.planning.plan import Plan
from mtp_experiments.running.sweep import Sweep
from mtp_experiments.storage.columns import KEY


@pytest.fixture
def cluster(tmp_path):
    """The scheduler's address, and the workers' processes by name."""
    processes, record = {}, tmp_path / "scheduler.json"

    def start(name, *arguments):
        common = (
            "--scheduler-file",
            record,
            "--host",
            "127.0.0.1",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
        )
        processes[name] = subprocess.Popen([program("dask"), *arguments, *common], stderr=subprocess.DEVNULL)

    try:
        start("scheduler", "scheduler", "--port", "0")
        for name in "ab":
            start(name, "worker", "--name", name, "--no-nanny", "--nthreads", "2", "--local-directory", tmp_path)
        while not (record.exists() and record.read_text().endswith("}")):
            assert processes["scheduler"].poll() is None
            time.sleep(0.05)
        from distributed import Client

        with Client(address := json.loads(record.read_text())["address"]) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, processes
    finally:
        for process in processes.values():
            process.kill()
            process.wait()


@pytest.mark.parametrize("backend", MOSTLY_CPU)
@pytest.mark.slow
def test_a_sweep_outlives_a_worker(cluster, short, tiny_model, backend):
    address, processes = cluster
    settings = short | {"backend": backend, "threads": 1, "model": tiny_model(), "max_tokens": 8, "repeats": 5}
    settings |= {"dtype": "float32"}  # the others are slow on MLX's CPU device

    def kill_midway(done, total):
        if done == 6:
            first = json.loads((short["out"] / "journal.jsonl").read_text().splitlines()[0])
            processes[first["worker"]].kill()

    trials = Sweep(Plan(load_config(None, settings | {"scheduler": address}), {}), progress=kill_midway).run(
        lambda *_: None
    )
    assert len(trials) == 20 and not trials.duplicated(KEY).any() and trials.excluded.isna().all()
    assert set(trials.worker) == {"a", "b"}
    assert (trials.groupby(["prompt_index", "repeat"]).worker.nunique() == 1).all()
    assert (trials.groupby("prompt_index").token_ids.agg(lambda ids: len(set(map(tuple, ids)))) == 1).all()
    trials = trials.sort_values("started")
    assert (trials.started.shift(-1) >= trials.started + trials.prefill_s + trials.decode_s)[:-1].all()


def test_an_absent_scheduler_gets_one_line(command, short, monkeypatch):
    monkeypatch.setattr("mtp_experiments.running.cluster._CONNECT_S", 0.3)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        flags = as_flags(short | {"scheduler": f"127.0.0.1:{unused.getsockname()[1]}"})
        assert "cannot reach a Dask scheduler" in command("mtp-bench", *flags).error
    assert not short["out"].exists()
