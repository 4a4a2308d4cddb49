import io
import logging
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass

import dask
import dask.array as da
import dask.bag
import numpy as np
import pytest
from dask import delayed
from dask.diagnostics import Profiler
from dask.utils import key_split
from distributed import Client, LocalCluster, get_task_stream
from threadpoolctl import threadpool_info, threadpool_limits

import popstrat_dask as ps
from popstrat_dask.execution.progress import log_to_stderr
from popstrat_dask.execution.scheduler import (
    broadcast_value,
    compute_collections,
    get_thread_count,
    persist_collections,
    stream_results,
)
from tests.helpers import run_external_program


@pytest.fixture(params=["one thread", "three threads", "two processes"])
def any_scheduler(request):
    if request.param == "two processes":
        with Client(request.getfixturevalue("two_workers")):
            yield
    else:
        with ps.connect(threads=1 if request.param == "one thread" else 3):
            yield


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def get_thread_name():
    return threading.current_thread().name


def test_results_are_ordered(any_scheduler):
    values = broadcast_value(np.arange(100) ** 2)
    persisted = persist_collections([delayed(np.take)(values, i) for i in range(60)], "Taking")
    tasks = [delayed(int)(item) for item in persisted]
    assert (
        compute_collections(tasks)
        == list(stream_results(tasks, "Casting"))
        == [i * i for i in range(60)]
    )
    assert compute_collections([]) == persist_collections([]) == list(stream_results([])) == []


@pytest.mark.parametrize("description", [None, "Adding"])
def test_any_collection_is_computed_and_persisted(any_scheduler, description):
    matrix = np.arange(24).reshape(4, 6)
    array = da.from_array(matrix, chunks=(2, 3)) + 1
    task = delayed(abs)(-2)
    bag = dask.bag.from_sequence([1, 2, 3], npartitions=2).map(str)
    collections = [array, array.sum(axis=0), array.to_delayed()[1, 0], bag, task, task, task + 1]
    expected = [matrix + 1, (matrix + 1).sum(axis=0), matrix[2:, :3] + 1, ["1", "2", "3"], 2, 2, 3]
    np.testing.assert_equal(compute_collections(collections, description), expected)
    persisted = persist_collections(collections, description)
    assert len(persisted[0].dask) == 4
    np.testing.assert_equal(compute_collections(persisted, description), expected)
    assert (2 * persisted[0]).sum().compute() == 600


def test_chunks_of_one_array_run_concurrently():
    barrier = threading.Barrier(3, timeout=30)
    array = da.zeros(3, chunks=1).map_blocks(lambda x: x + barrier.wait(), meta=np.zeros(0))
    with ps.connect(threads=3):
        assert sorted(compute_collections([array])[0]) == [0, 1, 2]


@pytest.mark.parametrize("option", ["pool", "scheduler"])
def test_configured_executor_runs_tasks(option):
    with ThreadPoolExecutor(5, "configured") as pool, dask.config.set({option: pool}):
        assert get_thread_count() == 5
        assert compute_collections([delayed(get_thread_name)()])[0].startswith("configured")


def test_configured_scheduler_overrides_client(two_workers):
    with Client(two_workers), dask.config.set(scheduler="synchronous"):
        assert list(stream_results([delayed(get_thread_name)()])) == ["MainThread"]


def test_process_scheduler_limits_blas():
    with dask.config.set(scheduler="processes", num_workers=1):
        pid, pools = compute_collections([delayed(os.getpid)(), delayed(threadpool_info)()])
    assert pid != os.getpid()
    assert {pool["num_threads"] for pool in pools} == {1}


@pytest.mark.parametrize("threads", [1, 3])
def test_callbacks_see_tasks_named_after_description(threads):
    with ps.connect(threads=threads), Profiler() as profiler:
        list(stream_results((delayed(abs)(i) for i in range(40)), "Testing regions"))
    assert [key_split(task.key) for task in profiler.results] == ["testing-regions"] * 40


def test_dashboard_shows_tasks_named_after_description(two_workers):
    with Client(two_workers), get_task_stream() as task_stream:
        list(stream_results((delayed(abs)(i) for i in range(40)), "Testing regions"))
    assert [key_split(task["key"]) for task in task_stream.data] == ["testing-regions"] * 40


@pytest.mark.parametrize("description", [None, "Appending"])
def test_tasks_start_in_order(description):
    started = []
    append = broadcast_value(lambda _, index: started.append(index))
    with ps.connect(threads=1):
        compute_collections(
            [delayed(lambda f, i: f(0, i))(append, i) for i in range(30)], description
        )
    assert started == list(range(30))


@dataclass
class ArrayResult:
    values: np.ndarray


def test_large_results_bound_the_submitted_tasks(any_scheduler):
    indices = iter(range(10**6))
    with dask.config.set({"popstrat.buffer-per-thread": "32kB"}):
        results = stream_results(
            delayed(lambda i: ArrayResult(np.full(1000, i)))(i) for i in indices
        )
        assert [next(results).values[0] for _ in range(50)] == list(range(50))
    results.close()
    assert next(indices) <= 50 + 28


def test_task_error_reaches_caller(any_scheduler):
    def raise_error():
        raise ps.InputError("no such trait")

    with pytest.raises(ps.InputError, match="no such trait"):
        compute_collections([delayed(raise_error)()])


def test_file_missing_on_workers_is_explained(two_workers, tmp_path, monkeypatch):
    with Client(two_workers):
        monkeypatch.chdir(tmp_path)  # the workers keep their working directory
        (tmp_path / "cohort.bed").touch()
        with pytest.raises(FileNotFoundError, match=r"A worker cannot see cohort\.bed"):
            compute_collections([delayed(os.stat)("cohort.bed")])


@pytest.mark.parametrize("has_pool", [False, True])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_no_task_outlives_interrupt_or_error(error, has_pool):
    started, finished = [], []

    def run_task(index):
        if index == 3:
            time.sleep(0.05)
            if error is ZeroDivisionError:
                raise error
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        started.append(index)
        time.sleep(0.2)
        finished.append(index)

    with ThreadPoolExecutor(2) if has_pool else nullcontext() as pool:
        with dask.config.set(pool=pool, num_workers=2), pytest.raises(error):
            compute_collections([delayed(run_task)(i) for i in range(100)])
        assert sorted(started) == sorted(finished)
    assert len(started) < 16


def test_blas_has_one_thread_per_task_and_is_restored():
    with ps.connect(threads=2):
        assert (
            compute_collections([delayed(get_blas_thread_counts)() for _ in range(4)]) == [{1}] * 4
        )
        assert list(stream_results([delayed(get_blas_thread_counts)()])) == [{1}]
        assert get_blas_thread_counts() == {2}


def test_blas_is_limited_on_user_client(two_workers):
    def raise_limit():
        import scipy.linalg  # noqa: F401

        threadpool_limits(2)

    with Client(two_workers) as client:
        client.run(raise_limit)
        assert compute_collections([delayed(lambda: threadpool_info())()])[0][0]["num_threads"] == 1


def test_in_process_workers_restore_blas():
    options = {
        "processes": False,
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with ps.connect(threads=2), LocalCluster(**options) as cluster, Client(cluster):
        assert compute_collections([delayed(get_blas_thread_counts)()]) == [{1}]
        assert get_blas_thread_counts() == {2}


def test_connect_applies_until_closed():
    initial_count = get_thread_count()
    connection = ps.connect(threads=initial_count + 1)
    assert get_thread_count() == initial_count + 1
    connection.close()
    assert get_thread_count() == initial_count
    with pytest.raises(ps.InputError, match=r"threads.* 0"):
        ps.connect(threads=0)


def test_threads_do_not_import_distributed():
    code = (
        "import sys, dask, popstrat_dask as ps\n"
        "from popstrat_dask.execution.checkpoints import stream_with_checkpoints\n"
        "with ps.connect(threads=2):\n"
        "    list(stream_with_checkpoints([dask.delayed(abs)(1)], 'Work', key=1))\n"
        "print({'distributed', 'pydantic'} & set(sys.modules))"
    )
    assert run_external_program(sys.executable, "-c", code).strip() == "set()"


@pytest.mark.parametrize("destination", ["terminal", "notebook", "log"])
def test_progress_bar_is_interactive_only(any_scheduler, destination, monkeypatch):
    stderr = io.StringIO()
    stderr.isatty = lambda: destination == "terminal"
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    if destination == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", os)
    with dask.config.set({"popstrat.progress-delay": 0}):
        compute_collections([delayed(abs)(i) for i in range(30)], "Counting")
    assert stderr.getvalue() == "" if destination == "log" else "30/30" in stderr.getvalue()


def test_progress_is_logged_only_after_interval(any_scheduler, caplog):
    caplog.set_level(logging.INFO, "popstrat_dask")
    for interval in 600, 0:
        assert "Counting" not in caplog.text
        with dask.config.set({"popstrat.log-interval": interval}):
            compute_collections([delayed(abs)(i) for i in range(30)], "Counting")
    assert caplog.messages[-1].startswith("Counting: 30/30 tasks in ")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_lines_are_printed_only_to_batch_log(is_terminal, monkeypatch):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with dask.config.set({"popstrat.log-interval": 0}):
        with log_to_stderr():
            compute_collections([delayed(abs)(1)], "Inside")
        compute_collections([delayed(abs)(1)], "Outside")
    assert ("Inside: 1/1 tasks" in stderr.getvalue()) != is_terminal
    assert "Outside: 1/1 tasks" not in stderr.getvalue()


def test_backlog_makes_adaptive_cluster_grow():
    """Dask Gateway scales to `Scheduler.adaptive_target`, with its default target duration."""

    def create_result():
        time.sleep(0.1)
        return np.ones(10**6, np.uint8)

    def get_target_after(count):
        for _ in range(count):
            next(results)
        return cluster.sync(get_target)

    async def get_target():
        return cluster.scheduler.adaptive_target()

    options = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    options |= {"processes": False, "protocol": "tcp", "host": "127.0.0.1"}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        results = stream_results((delayed(create_result)() for _ in range(10**6)), "Sleeping")
        worker_count = 1
        while worker_count < 16:
            target = get_target_after(4 * worker_count + 16)
            assert target >= 2 * worker_count
            worker_count = min(target, 16)
            cluster.scale(worker_count)
            client.wait_for_workers(worker_count)
        assert len(cluster.scheduler.tasks) < 5000
        results.close()
