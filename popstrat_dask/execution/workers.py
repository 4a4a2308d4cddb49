"""Submit tasks to a `distributed` cluster, configure its workers, and explain their failures."""

import logging
import os
import secrets
import warnings
from collections import deque
from concurrent.futures import CancelledError
from typing import Any, Self
from weakref import WeakSet

from distributed import Client, Future, KilledWorker, Worker, WorkerPlugin, as_completed
from distributed.comm import CommClosedError

from popstrat_dask.exceptions import InputError, redact_credentials
from popstrat_dask.execution.blas import limit_blas_threads
from popstrat_dask.execution.graphs import TaskGraph
from popstrat_dask.execution.progress import Progress
from popstrat_dask.execution.tls import isolate_tls_errors

PROCESS_TOKEN = secrets.token_hex(8)

_configured_clients: WeakSet[Client] = WeakSet()


class WorkerSetup(WorkerPlugin):
    """Limit BLAS to one thread, as Dask's threads use every core, and redact the worker's log."""

    name = "popstrat"

    def __init__(self) -> None:
        self.client_process_token = PROCESS_TOKEN

    def setup(self, worker: Worker) -> None:
        isolate_tls_errors()
        logging.getLogger("distributed.worker").addFilter(_redact_record)
        # In the client's process, each analysis sets the limit and then restores it.
        if self.client_process_token != PROCESS_TOKEN:
            limit_blas_threads(1)


def submit_graph(client: Client, graph: TaskGraph) -> list[Future]:
    """Submit `graph`, and return a future for each of its output keys."""
    _configure_workers(client)
    if not graph.keys:
        return []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.get(graph.tasks, graph.keys, sync=False, fifo_timeout="0s")


class ResultQueue:
    """Results in the order of submission. As a context manager, it cancels the rest on exit."""

    def __init__(self, client: Client, progress: Progress) -> None:
        self.client = client
        self.progress = progress
        self.futures: deque[Future] = deque()
        self.completions = as_completed(loop=client.loop)
        self.completed_futures: set[Future] = set()

    def __len__(self) -> int:
        return len(self.futures)

    def submit_graph(self, graph: TaskGraph) -> None:
        futures = submit_graph(self.client, graph)
        self.futures.extend(futures)
        self.completions.update(futures)

    def pop_result(self) -> Any:
        """Wait for the oldest task and return its result, counting the tasks that finish."""
        while self.futures[0] not in self.completed_futures:
            self.completed_futures.add(next(self.completions))
            self.progress.update()
        result = self.futures[0].result()
        self.completed_futures.remove(self.futures.popleft())
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self.futures and self.client.status == "running":
            self.client.cancel(list(self.futures))
        if explanation := _explain_failure(error):
            raise explanation from error


def _configure_workers(client: Client) -> None:
    """Register `WorkerSetup` once per client. It also applies to workers that join later."""
    if client in _configured_clients:
        return
    isolate_tls_errors()
    try:
        client.run_on_scheduler(isolate_tls_errors)  # it may run in another process
        client.register_plugin(WorkerSetup())
    except ModuleNotFoundError as error:
        raise InputError(
            f"The cluster lacks a package ({error}). Install the client's version of "
            "popstrat-dask on the scheduler and the workers."
        ) from error
    _configured_clients.add(client)


def _explain_failure(error: BaseException | None) -> OSError | None:
    """Return an error that states the remedy, if `error` is specific to a cluster."""
    if isinstance(error, KilledWorker):  # not an InputError, after which an import cannot resume
        return ChildProcessError(
            f"{error.allowed_failures + 1} workers in turn died while running the same task. "
            "They most likely ran out of memory or wall time: increase `memory` or `walltime`, "
            "and run again."
        )
    if isinstance(error, FileNotFoundError) and error.filename and os.path.exists(error.filename):
        return FileNotFoundError(
            f"A worker cannot see {error.filename}. Put the genotypes on a file system that the "
            "workers share, or in object storage."
        )
    if isinstance(error, CancelledError | CommClosedError):
        return ConnectionError(
            "The cluster's scheduler disconnected or cancelled the tasks. Run the analysis again."
        )
    return None


def _redact_record(record: logging.LogRecord) -> bool:
    """Remove credentials: a worker logs a failed task with its arguments and its traceback."""
    record.msg = redact_credentials(logging.Formatter().format(record))
    record.args = record.exc_info = record.exc_text = record.stack_info = None
    return True
