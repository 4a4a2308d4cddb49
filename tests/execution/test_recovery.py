"""Killed workers, killed clients and full disks change no output."""

import os
import signal
import subprocess
import sys

import dask
import numpy as np
import pytest
from distributed import Client, WorkerPlugin

import popstrat_dask as ps
from popstrat_dask.execution.checkpoints import Checkpoints
from popstrat_dask.genotypes import selection
from popstrat_dask.storage.staging import write_atomically
from tests.conftest import skip_or_fail
from tests.execution.conftest import read_contents
from tests.helpers import run_external_program, run_popstrat

# By command, the key prefix of its main tasks.
KEY_PREFIXES = {
    "import": "writing",
    "regions": "testing",
    "gwas": "scanning",
    "simulate": "simulating",
}

# The command line, killed as it reaches the third of its main tasks.
KILLED_CLIENT_SCRIPT = """
import os, signal, sys
from popstrat_dask.cli import main
from popstrat_dask.genotypes import selection
from dask.callbacks import Callback

started_keys = []

def kill_at_third_task(key, *_):
    if str(key).startswith(os.environ["FATAL_TASK"]):
        started_keys.append(key)
        if len(started_keys) == 3:
            os.kill(os.getpid(), signal.SIGKILL)

Callback(pretask=kill_at_third_task).register()
selection.PARTITIONS_PER_TASK = 1
sys.argv += ["--threads", "1"]
main()
"""


class DieOnce(WorkerPlugin):
    """Kill the first worker to finish a certain task, before it can report the result."""

    name = "die-once"

    def __init__(self, task, marker_path):
        self.task = task
        self.marker_path = marker_path

    def transition(self, key, start, finish, **_):
        if (start, finish) == ("executing", "memory") and str(key).startswith(self.task):
            try:
                self.marker_path.touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr(selection, "PARTITIONS_PER_TASK", 1)


@pytest.fixture(scope="module")
def disposable_cluster():
    # Dask would retry a dead worker for 30 s.
    short_timeout = dask.config.set({"distributed.comm.timeouts.connect": "10s"})
    with short_timeout, ps.connect("local", threads=2) as client:
        client.close()  # so that it is not the active one
        yield client.cluster


@pytest.mark.parametrize("command", KEY_PREFIXES)
def test_output_matches_single_thread_after_worker_is_killed(
    study, disposable_cluster, command, tmp_path
):
    expected = study.expected(command)
    with Client(disposable_cluster) as client:
        client.wait_for_workers(2)
        client.register_plugin(DieOnce(KEY_PREFIXES[command], tmp_path / "killed"))
        run_popstrat(*study.arguments(command, tmp_path / "out"))
        client.unregister_worker_plugin(DieOnce.name)
    assert (tmp_path / "killed").exists()
    assert read_contents(tmp_path / "out") == expected


def test_cluster_pcs_match_single_thread(study, disposable_cluster):
    with ps.connect(threads=1):
        expected = ps.pca(study.store, n_pcs=2)
    with Client(disposable_cluster):
        actual = ps.pca(study.store, n_pcs=2)
    assert np.array_equal(actual["variant_index"], expected["variant_index"])
    np.testing.assert_allclose(
        actual["sample_eigenvector"], expected["sample_eigenvector"], atol=1e-5
    )


@pytest.mark.parametrize("command", ["regions", "gwas", "simulate"])
def test_mixed_model_fingerprint_ignores_cached_attributes(study, command, tmp_path, monkeypatch):
    """The first run hashes its inputs after some tasks have used them, and the second before."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(Checkpoints, "remove_files", lambda self: None)
    run_popstrat("kinship", study.store, "--out", tmp_path / "k")
    arguments = *study.arguments(command, tmp_path / "out"), "--kinship", tmp_path / "k"
    with dask.config.set({"popstrat.checkpoint-after": 0}):
        run_popstrat(*arguments)
        first = read_contents(tmp_path / "out")
        assert "tasks resumed" in run_popstrat(*arguments).output
        assert read_contents(tmp_path / "out") == first
        run_popstrat("kinship", study.store, "--n-variants", 100, "--out", tmp_path / "k")
        assert "tasks resumed" not in run_popstrat(*arguments).output


@pytest.mark.parametrize("command", KEY_PREFIXES)
def test_killed_client_resumes_to_same_output(study, command, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    out, expected = tmp_path / "out", study.expected(command)
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_CLIENT_SCRIPT, *map(str, study.arguments(command, out))],
        env=os.environ
        | {"FATAL_TASK": KEY_PREFIXES[command], "DASK_POPSTRAT__CHECKPOINT_AFTER": "0"},
    )
    assert killed.returncode == -signal.SIGKILL
    assert not out.exists()
    if command == "import":
        finished = {path.stat().st_ino for path in tmp_path.glob("*/*/store/call_genotype/0.*")}
    rerun = run_popstrat(*study.arguments(command, out), "--threads", 2)
    if command == "import":
        assert finished == {path.stat().st_ino for path in out.glob("call_genotype/0.*")}
    else:
        assert "tasks resumed from a checkpoint: 2" in rerun.output
    assert read_contents(out) == expected
    assert {path.name for path in tmp_path.iterdir()} <= {"out", "state"}


def test_active_temporary_file_is_not_removed_as_stale(tmp_path):
    with write_atomically(tmp_path / "out") as slow:
        slow.write_text("slow")
        with write_atomically(tmp_path / "out") as quick:
            quick.write_text("quick")
    assert (tmp_path / "out").read_text() == "slow"


@pytest.fixture
def small_disk(tmp_path):
    if not os.environ.get("POPSTRAT_TEST_SLURM"):
        skip_or_fail("mounting a small disk needs the private namespaces of .ci/with-slurm")
    (disk := tmp_path / "disk").mkdir()
    run_external_program("mount", "-t", "tmpfs", "-o", "size=40k", "tmpfs", disk)
    yield disk
    run_external_program("umount", disk)


@pytest.mark.filterwarnings("ignore:Cannot save progress")
@pytest.mark.parametrize("command", ["import", "gwas"])
def test_full_disk_is_reported_and_run_resumes(study, small_disk, command, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(small_disk.with_name("state")))
    arguments = study.arguments(command, small_disk / "out")
    with dask.config.set({"popstrat.checkpoint-after": 0}):
        assert "No space left on device" in run_popstrat(*arguments, status=2).output
        assert not (small_disk / "out").exists()
        run_external_program("mount", "-o", "remount,size=100m", small_disk)
        run_popstrat(*arguments)
    assert read_contents(small_disk / "out") == study.expected(command)
    assert os.listdir(small_disk) == ["out"]
