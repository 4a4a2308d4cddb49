"""Start or join the cluster that validated settings describe.

Clients are closed but never entered: a notebook may close one in another cell's context.
"""

import logging
import os
import ssl
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from importlib.util import find_spec
from typing import Any

import dask
from distributed import Client, LocalCluster, Security

from popstrat_dask.cluster.dashboard import LOOPBACK, configure_http
from popstrat_dask.cluster.settings_files import (
    MALLOC_ENVIRONMENT,
    Cluster,
    Gateway,
    Jobs,
    Local,
    Scheduler,
)
from popstrat_dask.exceptions import InputError
from popstrat_dask.execution.tls import isolate_tls_errors


def open_client(settings: Cluster, threads: int) -> AbstractContextManager[Client]:
    """Return a context manager for a client. On exit, it stops any cluster that it started."""
    isolate_tls_errors()
    match settings:
        case Local():
            return _start_local_cluster(settings, threads)
        case Scheduler():
            return _connect_to_scheduler(settings)
        case Gateway():
            _require_extra("gateway", "dask_gateway")
            return _start_gateway_cluster(settings)
        case Jobs():
            _require_extra("hpc", "dask_jobqueue")
            from popstrat_dask.cluster.jobs import run_jobs

            return run_jobs(settings)


def _require_extra(extra: str, module: str) -> None:
    """Raise `InputError` unless `module`, which the package's `extra` installs, is available."""
    if find_spec(module) is None:
        raise InputError(
            f"This cluster needs {module}. Install popstrat-dask with its extra [{extra}]."
        )


@contextmanager
def _start_local_cluster(settings: Local, threads: int) -> Iterator[Client]:
    environ = dask.config.get("distributed.nanny.pre-spawn-environ") | MALLOC_ENVIRONMENT
    default_worker_count = max(1, threads // settings.threads_per_worker)
    with (
        dask.config.set({"distributed.nanny.pre-spawn-environ": environ}),
        configure_http(settings.dashboard_port) as scheduler_options,
        LocalCluster(
            n_workers=settings.workers or default_worker_count,
            threads_per_worker=settings.threads_per_worker,
            host=LOOPBACK,
            security=Security.temporary() if settings.tls else None,
            scheduler_kwargs=scheduler_options,
            local_directory=settings.scratch and os.path.expanduser(settings.scratch),
            silence_logs=logging.CRITICAL,  # a task's error is raised here, and is shown once
            **({"memory_limit": settings.memory} if settings.memory else {}),
        ) as cluster,
        closing(Client(cluster)) as client,
    ):
        yield client


@contextmanager
def _connect_to_scheduler(settings: Scheduler) -> Iterator[Client]:
    security = Security()  # from Dask's configuration
    if files := settings.tls:
        security = Security(
            tls_ca_file=str(files.ca),
            tls_client_cert=str(files.cert),
            tls_client_key=str(files.key),
        )
    ca_file = security.get_tls_config_for_role("client")["ca_file"]
    if settings.address.startswith("tls://") and not ca_file:
        raise InputError(
            f"{settings.address} needs certificates. Set them in a cluster file of kind "
            "scheduler, under tls: as ca, cert and key."
        )
    try:
        client = Client(settings.address.rstrip("/"), security=security)
    except ssl.SSLError as error:
        raise InputError(f"The TLS files are not certificates and their key: {error}") from error
    except OSError as error:
        raise InputError(
            f"No Dask scheduler answered at {settings.address}: {error.__cause__ or error}. "
            "Check the address, whether it is tcp:// or tls://, and the certificates."
        ) from error
    with closing(client):
        yield client


@contextmanager
def _start_gateway_cluster(settings: Gateway) -> Iterator[Client]:
    import aiohttp
    import dask_gateway

    with ExitStack() as cleanup:
        try:
            gateway = dask_gateway.Gateway(settings.address)
            cleanup.callback(_mark_closed, gateway)
            cleanup.callback(gateway.close)
            name = gateway.submit(**settings.options)
            cleanup.callback(gateway.stop_cluster, name)
            cluster = gateway.connect(name)
            cleanup.callback(_mark_closed, cluster.gateway)
            cleanup.callback(cluster.close)
        except (
            ValueError,
            aiohttp.ClientError,
            dask_gateway.GatewayClusterError,
            dask_gateway.GatewayServerError,
        ) as error:
            raise InputError(f"Dask Gateway did not start a cluster: {error}") from error
        cluster.adapt(minimum=settings.min_workers, maximum=settings.max_workers)
        cleanup.enter_context(dask.config.set({"popstrat.max-threads": settings.max_workers}))
        yield cleanup.enter_context(closing(cluster.get_client()))


def _mark_closed(gateway: Any) -> None:
    """Stop `gateway` from closing again on garbage collection, which prints a traceback."""
    gateway.close = lambda: None
