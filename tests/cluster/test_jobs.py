import os
import signal
import stat
import sys
import time
from itertools import pairwise

import dask
import numpy as np
import pytest
import yaml
from dask import delayed

import popstrat_dask as ps
from popstrat_dask.cluster.dashboard import configure_http
from popstrat_dask.cluster.jobs import create_cluster
from popstrat_dask.cluster.settings_files import read_cluster
from popstrat_dask.execution.scheduler import (
    broadcast_value,
    compute_collections,
    get_max_thread_count,
    stream_results,
)
from tests.cluster.conftest import SHELL_METACHARACTERS
from tests.execution.processes import assert_cluster_requires_credentials, server, wait_until
from tests.helpers import run_external_program, run_popstrat


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_queued_jobs():
    """Return the jobs that were submitted from this test's directory."""
    lines = run_external_program("squeue", "--noheader", "--format=%i %Z").splitlines()
    return [line.split()[0] for line in lines if line.endswith(os.getcwd())]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("slurm", "-p long|-A lab|--cpus-per-task=4|--mem=15G|-t 04:00:00"),
        ("pbs", "-q long|-A lab|-l select=1:ncpus=4:mem=15GB|-l walltime=04:00:00"),
        ("sge", "-q long|-P lab|-l h_vmem=7630M|-l h_rt=04:00:00"),
        ("lsf", '-q long|-P "lab"|-n 4|-W 04:00'),
    ],
)
def test_job_scripts_request_resources_and_quote_text(tmp_path, kind, expected):
    directory = tmp_path / SHELL_METACHARACTERS
    directory.mkdir()
    python = directory / "python"  # prints its arguments
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$GREETING" "$@"\n')
    python.chmod(0o700)
    settings = {
        "queue": "long",
        "account": "lab",
        "python": str(python),
        "scratch": SHELL_METACHARACTERS,
    }
    settings |= {"interface": "lo", "setup": ["export GREETING=hello"]}
    jobs = read_cluster(kind).model_copy(update=settings)
    with configure_http(None) as options, create_cluster(jobs, directory, options) as cluster:
        script = cluster.job_script()
    directives = {line.partition(" ")[2] for line in script.splitlines() if line.startswith("#")}
    assert set(expected.split("|")) <= directives
    assert "PRIVATE KEY" not in script
    arguments = run_external_program("bash", "-c", script).splitlines()
    next_argument = dict(pairwise(arguments))
    assert arguments[0] == "hello"
    assert next_argument["distributed.cli.dask_worker"].startswith("tls://127.0.0.1:")
    assert next_argument["--local-directory"] == SHELL_METACHARACTERS
    assert next_argument["--tls-key"] == str(directory / "key")
    assert next_argument["--dashboard-address"] == "127.0.0.1:0"
    assert not (tmp_path / "ran").exists()


def test_ctrl_c_still_raises_once_dask_jobqueue_is_imported():
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_missing_batch_system_is_input_error(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ps.InputError, match="no bsub on PATH"):
        ps.connect("lsf")


def test_demo_runs_on_slurm(slurm_settings, tmp_path):
    (tmp_path / "slurm.yaml").write_text(yaml.safe_dump(slurm_settings))
    run_popstrat("demo", "--out", "demo", "--cluster", "slurm.yaml")
    assert "Registered to" in "".join(log.read_text() for log in tmp_path.glob("popstrat-logs/*"))
    assert (tmp_path / "demo" / "report.html").exists()
    with ps.connect(threads=1):
        expected = ps.pca("demo/cohort.vcz")["sample_eigenvector"]
    np.testing.assert_allclose(ps.read_pcs("demo/pcs.eigenvec")["PC1"], expected[:, 0], atol=1e-5)


def test_slurm_cluster_requires_credentials(slurm_settings):
    with ps.connect(slurm_settings | {"max_jobs": 1, "dashboard_port": 0}) as client:
        assert_cluster_requires_credentials(client)


def test_scaler_replaces_job_that_exits_between_polls(slurm_settings, monkeypatch):
    from popstrat_dask.cluster.jobs import JobScaler

    monkeypatch.setattr(JobScaler, "observed", property(lambda self: set()))  # no poll sees it
    short_timeout = dask.config.set({"distributed.deploy.lost-worker-timeout": "8s"})
    with short_timeout, ps.connect(slurm_settings | {"max_jobs": 1}):
        (first,) = compute_collections([delayed(os.getenv)("SLURM_JOB_ID")])
        run_external_program("scancel", first)
        wait_until(lambda: not list_queued_jobs())
        wait_until(list_queued_jobs)


@pytest.mark.parametrize(("retries", "starts"), [(5, 4), (1, 3)])
def test_jobs_that_exit_before_connecting_are_replaced_up_to_retry_limit(
    slurm_settings, tmp_path, caplog, retries, starts
):
    def count_starts():
        return len((tmp_path / "starts").read_text().splitlines())

    setup = ["echo >> starts", "case $(wc -l < starts) in 2|3) exit 1;; esac"]
    short_timeout = dask.config.set(
        {"distributed.deploy.lost-worker-timeout": "1s", "popstrat.job-retries": retries}
    )
    with short_timeout, ps.connect(slurm_settings | {"max_jobs": 1, "setup": setup}):
        run_external_program("scancel", *list_queued_jobs())
        wait_until(lambda: count_starts() == starts)
        if retries == 5:
            assert compute_collections([delayed(abs)(-1)]) == [1]
        else:
            time.sleep(4)  # several polls
        assert count_starts() == starts
    assert caplog.text.count("are not replaced") == (retries == 1)


def test_slurm_scales_up_replaces_exited_jobs_and_cleans_up(slurm_settings, tmp_path):
    def add_offset(offset, i):
        time.sleep(0.05)
        return offset + i, os.environ["SLURM_JOB_ID"]

    def raise_error(url):
        raise OSError(url)

    short_timeout = dask.config.set({"distributed.deploy.lost-worker-timeout": "1s"})
    with short_timeout, ps.connect(slurm_settings | {"cores": 2}) as client:
        assert client.scheduler.address.startswith("tls://")
        assert get_max_thread_count() == 4
        (directory,) = (tmp_path / SHELL_METACHARACTERS).iterdir()
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (directory, directory / "key")]
        assert modes == [0o700, 0o600]
        offset, jobs = broadcast_value(100), []
        for i, (value, job) in enumerate(
            stream_results(delayed(add_offset)(offset, i) for i in range(4000))
        ):
            assert value == 100 + i
            if job not in jobs:
                jobs.append(job)
                if len(jobs) == 2:
                    run_external_program("scancel", *jobs)
                elif len(jobs) == 3:
                    break
        assert len(jobs) == 3
        with pytest.raises(OSError, match="hunter2"):
            compute_collections([delayed(raise_error)("ftp://me:hunter2@localhost/a")])
    wait_until(lambda: not list_queued_jobs())
    assert not list((tmp_path / SHELL_METACHARACTERS).iterdir())
    logs = "".join(path.read_text() for path in tmp_path.glob("popstrat-logs/*"))
    assert "ftp://***@localhost/a" in logs
    assert "hunter2" not in logs


@pytest.mark.parametrize(
    ("invalid_setting", "message"),
    [
        ({"queue": "absent"}, "sbatch rejected the job.*invalid partition"),
        ({"python": "/absent"}, "ended before its workers reached"),
        ({"interface": "absent0"}, "not a valid network interface"),
    ],
)
def test_invalid_job_stops_run(slurm_settings, tmp_path, invalid_setting, message):
    with pytest.raises(ps.InputError, match=message):
        ps.connect(slurm_settings | invalid_setting)
    assert not list((tmp_path / SHELL_METACHARACTERS).iterdir())


def test_terminated_client_cancels_jobs_and_deletes_keys(slurm_settings, tmp_path):
    settings = slurm_settings | {"directives": ["--hold"]}
    code = f"import popstrat_dask as ps; ps.connect({settings!r})"
    with server(sys.executable, "-c", code) as client:
        wait_until(list_queued_jobs)
        client.terminate()
        assert client.wait(60) == 128 + signal.SIGTERM
    assert not list_queued_jobs()
    assert not list((tmp_path / SHELL_METACHARACTERS).iterdir())
