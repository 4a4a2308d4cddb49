"""Run Dask collections on the active `distributed.Client`, or on Dask's local scheduler."""

import sys
import uuid
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import is_dataclass
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

import dask
import dask.multiprocessing
import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import local_callbacks
from dask.delayed import Delayed, delayed
from dask.local import MultiprocessingPoolExecutor, get_sync
from dask.sizeof import sizeof
from dask.system import CPU_COUNT
from dask.task_spec import DataNode
from dask.utils import parse_bytes

from popstrat_dask.execution.blas import limit_blas_threads
from popstrat_dask.execution.graphs import TaskGraph
from popstrat_dask.execution.progress import Progress

MAX_SINGLE_THREAD_ROWS = 1_000
BYTES_PER_TABLE_CELL = 12
MIN_TASKS_PER_THREAD = 4
MAX_LOCAL_TASKS_PER_THREAD = 32  # threads idle at the end of a batch for about 1/64 of its time
MAX_CLUSTER_TASKS_PER_THREAD = 256  # an adaptive cluster needs 5 s of tasks per thread to grow
MAX_CLUSTER_BACKLOG = 4096  # tasks beyond the minimum, which the scheduler keeps in memory


def get_active_client() -> Any:
    """Return the client that Dask's configuration selects, or None."""
    if "distributed" not in sys.modules:  # importing it takes 0.5 s
        return None
    client = getattr(get_scheduler(), "__self__", None)
    return client if isinstance(client, sys.modules["distributed"].Client) else None


def get_thread_count() -> int:
    """Return the number of tasks that can run concurrently."""
    if client := get_active_client():
        return max(1, sum(client.nthreads().values()))
    if _get_local_scheduler() is get_sync:
        return 1
    if pool := _get_configured_pool():
        return pool._max_workers
    return dask.config.get("num_workers", None) or CPU_COUNT


def get_max_thread_count() -> int:
    """Return `get_thread_count`, or the thread count that an adaptive cluster may reach."""
    return max(get_thread_count(), dask.config.get("popstrat.max-threads", 0))


def limit_blas_for_size(size: int) -> AbstractContextManager[Any]:
    """Limit BLAS to one thread for a small `size`, where NumPy's and SciPy's threads contend."""
    return limit_blas_threads(1) if size <= MAX_SINGLE_THREAD_ROWS else nullcontext()


def broadcast_value(value: Any) -> Delayed:
    """Wrap a large `value` that many tasks use, so that it is sent to a cluster once.

    The scheduler keeps a copy, so unlike scattered data it survives the loss of a worker.
    """
    key = f"value-{uuid.uuid4().hex}"
    data = Delayed(key, {key: DataNode(key, value)})
    return persist_collections([delayed(_broadcast)(data)])[0] if get_active_client() else data


def _broadcast(value: Any) -> Any:
    return value


def persist_collections(tasks: Sequence[Any], description: str | None = None) -> list[Any]:
    """Persist Dask collections: return equivalents whose chunks stay where they are computed."""
    graph = TaskGraph(tasks, description)
    if client := get_active_client():
        from popstrat_dask.execution.workers import submit_graph

        return list(graph.rebuild_collections(iter(submit_graph(client, graph))))
    with Progress(description, len(graph.keys)) as progress, limit_blas_threads(1):
        results = _run_locally(graph, progress)
    return list(graph.rebuild_collections(map(DataNode, graph.keys, results, strict=True)))


def compute_collections(tasks: Sequence[Any], description: str | None = None) -> list[Any]:
    """Compute Dask collections as one graph, and return their values.

    `description` labels the progress report, and the output tasks in Dask's diagnostics.
    """
    graph = TaskGraph(tasks, description)
    with Progress(description, len(graph.keys)) as progress, limit_blas_threads(1):
        if client := get_active_client():
            from popstrat_dask.execution.workers import ResultQueue

            with ResultQueue(client, progress) as queue:
                queue.submit_graph(graph)
                results = [queue.pop_result() for _ in graph.keys]
        else:
            results = list(_run_locally(graph, progress))
    return list(graph.finalize_results(iter(results)))


def stream_results(
    tasks: Iterable[Delayed], description: str | None = None, total: int | None = None
) -> Generator[Any]:
    """Yield the results of `tasks` in order, with a bounded number submitted at a time.

    `tasks` may be a generator, so that the whole graph never exists; `total` is then its length.
    """
    if isinstance(tasks, Sequence):
        total = len(tasks)
    run_tasks = _stream_on_cluster if get_active_client() else _stream_locally
    # BLAS threads only contend on small products, and the tasks already use every core.
    with (
        Progress(description, total) as progress,
        limit_blas_threads(1),
        closing(run_tasks(iter(tasks), progress)) as results,
    ):
        yield from results


class _Window:
    """The number of tasks per thread that may be submitted but not yet consumed.

    It grows with each result, while the results would fit in ``popstrat.buffer-per-thread``.
    """

    def __init__(self, max_size: int, default_buffer: str) -> None:
        self.size = MIN_TASKS_PER_THREAD
        self.max_size = max_size
        self.buffer_bytes = parse_bytes(
            dask.config.get("popstrat.buffer-per-thread", default_buffer)
        )

    def record_result(self, result: Any) -> Any:
        """Update `size` from the memory that `result` uses, and return `result`."""
        self.max_size = min(self.max_size, self.buffer_bytes // _estimate_bytes(result))
        self.size = max(MIN_TASKS_PER_THREAD, min(2 * self.size, self.max_size))
        return result


def _estimate_bytes(value: Any) -> int:
    if is_dataclass(value):
        value = [getattr(value, name) for name in value.__dataclass_fields__]
    if isinstance(value, tuple | list) and len(value) < 100:  # `sizeof` samples longer ones
        return 1 + sum(map(_estimate_bytes, value))
    if hasattr(value, "columns") and hasattr(value, "size"):  # `sizeof` takes 1 ms on a frame
        return 1 + BYTES_PER_TABLE_CELL * int(value.size)
    return 1 + sizeof(value)


def _stream_locally(tasks: Iterator[Delayed], progress: Progress) -> Generator[Any]:
    thread_count = get_thread_count()
    window = _Window(MAX_LOCAL_TASKS_PER_THREAD, "16MiB")
    # With one thread, a batch would only use more memory.
    while batch := list(islice(tasks, window.size * thread_count if thread_count > 1 else 1)):
        results = _run_locally(TaskGraph(batch, progress.description), progress)
        del batch
        while results:
            yield window.record_result(results.popleft())


def _stream_on_cluster(tasks: Iterator[Delayed], progress: Progress) -> Generator[Any]:
    from popstrat_dask.execution.workers import ResultQueue

    window = _Window(MAX_CLUSTER_TASKS_PER_THREAD, "256MiB")  # on the workers, which can spill
    with ResultQueue(get_active_client(), progress) as queue:
        while True:
            thread_count = get_thread_count()
            # Dask runs graphs in the order of submission, so small ones keep results in order.
            batch_size = 2 * thread_count + 8
            backlog = min((window.size - MIN_TASKS_PER_THREAD) * thread_count, MAX_CLUSTER_BACKLOG)
            while len(queue) < MIN_TASKS_PER_THREAD * thread_count + 8 + backlog:
                if not (batch := list(islice(tasks, batch_size))):
                    break
                queue.submit_graph(TaskGraph(batch, progress.description))
            if not queue:
                return
            for _ in range(min(len(queue), batch_size)):
                yield window.record_result(queue.pop_result())


def _get_local_scheduler() -> Any:
    scheduler = dask.config.get("scheduler", None)
    if scheduler is None or isinstance(scheduler, Executor):
        return dask.threaded.get
    return get_scheduler()


def _get_configured_pool() -> Any:
    scheduler = dask.config.get("scheduler", None)
    pool = scheduler if isinstance(scheduler, Executor) else dask.config.get("pool", None)
    return pool if pool is None or isinstance(pool, Executor) else MultiprocessingPoolExecutor(pool)


def _run_locally(graph: TaskGraph, progress: Progress) -> deque[Any]:
    """Return the results of `graph.keys`. No task is running when this returns or raises."""
    output_keys = set(graph.keys)

    def sort_ready_tasks(_graph: Any, state: dict[str, Any]) -> None:
        # Dask's order of independent tasks is arbitrary, and so would be the first error.
        state["ready"].sort(key=graph.ranks.get, reverse=True)

    def count_task(key: Any, *_: Any) -> None:
        if key in output_keys:
            progress.update()

    scheduler = _get_local_scheduler()
    with local_callbacks() as callbacks, ExitStack() as stack:
        hooks = (None, sort_ready_tasks, None, count_task, None)  # as in `dask.callbacks.Callback`
        options: dict[str, Any] = {"callbacks": [*callbacks, hooks]}
        if scheduler is dask.multiprocessing.get:
            options |= {"optimize_graph": False, "initializer": partial(limit_blas_threads, 1)}
        elif scheduler is dask.threaded.get:
            if pool := _get_configured_pool():
                options["pool"] = _track_futures(pool, stack)
            elif (thread_count := get_thread_count()) > 1:
                options["pool"] = stack.enter_context(ThreadPoolExecutor(thread_count))
            else:
                scheduler = get_sync
        return deque(scheduler(graph.tasks, graph.keys, **options))


def _track_futures(pool: Any, stack: ExitStack) -> Any:
    """Return a proxy of the user's `pool`, whose tasks `stack` waits for when it exits."""
    running: set[Future] = set()

    def submit_task(*arguments: Any) -> Future:
        future = pool.submit(*arguments)
        running.add(future)
        future.add_done_callback(running.discard)
        return future

    stack.callback(lambda: wait(running.copy()))
    return SimpleNamespace(submit=submit_task, _max_workers=pool._max_workers)
