"""Select the cluster or the local threads that run the analyses."""

import atexit
import signal
import sys
import threading
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import dask
from dask.system import CPU_COUNT

from popstrat_dask.exceptions import InputError
from popstrat_dask.execution.blas import limit_blas_threads

if TYPE_CHECKING:
    from popstrat_dask.cluster.settings_files import ClusterLike

MAX_THREADS = 4096


class Connection:
    """The cluster or threads in use until `close`. As a context manager, it yields `client`.

    Attributes
    ----------
    client : distributed.Client or None
        None for local threads.
    """

    def __init__(self, client: Any, cleanup: ExitStack) -> None:
        self.client = client
        self._cleanup = cleanup
        atexit.register(self.close)

    def close(self) -> None:
        """Stop the cluster that `connect` started, cancel its jobs and delete its keys."""
        atexit.unregister(self.close)
        self._cleanup.close()

    def __enter__(self) -> Any:
        return self.client

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Connection to {self.client or 'local threads'}"


def connect(cluster: "ClusterLike | None" = None, *, threads: int | None = None) -> Connection:
    """Run the analyses that follow on a cluster, or on local threads.

    Parameters
    ----------
    cluster
        A scheduler's address; a YAML file, or a dict with the same settings; or the name of a
        built-in file: "local", "slurm", "pbs", "sge", "lsf" or "gateway". Without one, tasks
        run on the active `distributed.Client` if there is one, else on threads.
    threads
        The cores to use on this machine. Default: all.

    Returns
    -------
    Connection
        It takes effect immediately. Use it in a `with` statement, or call its `close`.

    Raises
    ------
    InputError
        If the settings are invalid, or the cluster cannot be started or reached.

    Examples
    --------
    >>> with ps.connect("slurm.yaml"):  # doctest: +SKIP
    ...     pcs = ps.pca("cohort.vcz")
    """
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be between 1 and {MAX_THREADS:,}, got {threads}.")
    thread_count = threads or dask.config.get("num_workers", None) or CPU_COUNT
    with ExitStack() as cleanup:
        cleanup.enter_context(dask.config.set(num_workers=thread_count))
        cleanup.enter_context(limit_blas_threads(thread_count))
        client = None
        if cluster is not None:
            from popstrat_dask.cluster.launch import open_client
            from popstrat_dask.cluster.settings_files import read_cluster

            _handle_termination_signals(cleanup)
            client = cleanup.enter_context(open_client(read_cluster(cluster), thread_count))
        return Connection(client, cleanup.pop_all())


def _handle_termination_signals(cleanup: ExitStack) -> None:
    """Raise SystemExit on SIGTERM and SIGHUP, so that jobs are cancelled and keys deleted."""
    if threading.current_thread() is not threading.main_thread():
        return
    for signal_number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, lambda received, _: sys.exit(128 + received))
            cleanup.callback(signal.signal, signal_number, signal.SIG_DFL)
