"""Real processes for the tests, on loopback."""

import asyncio
import os
import signal
import socket
import ssl
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from distributed import Security, rpc


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def assert_requires_credentials(address, security):
    """Check that the Dask server at `address` answers a request only with the key `security`."""

    async def request_identity(scheme, connection_args, timeout=0.5):
        url = f"{scheme}://{address.partition('://')[2]}"
        async with rpc(url, connection_args=connection_args, timeout=timeout) as remote:
            return await remote.identity()

    authorized = security.get_connection_args("client")
    assert "id" in asyncio.run(request_identity("tls", authorized, timeout=30))
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    other_key = Security.temporary().get_connection_args("client")["ssl_context"]
    for context in anonymous, other_key:  # so that only the server can reject the handshake
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with pytest.raises(OSError, match="before comm was established"):
            asyncio.run(request_identity("tls", {"ssl_context": context}))
    with pytest.raises(OSError, match="before comm was established"):
        asyncio.run(request_identity("tcp", {}))


def assert_cluster_requires_credentials(client):
    """Check the scheduler, and one worker with its nanny, and that no HTTP route is public."""
    worker_address, worker = next(iter(client.scheduler_info()["workers"].items()))
    for address in client.scheduler.address, worker_address, worker["nanny"]:
        assert_requires_credentials(address, client.security)
    worker_url = f"http://127.0.0.1:{worker['services']['dashboard']}"
    scheduler_url = f"http://127.0.0.1:{client.cluster.scheduler.http_server.port}"
    for path in "/", "/status", "/health", "/info/main/workers.html", "/json/identity.json":
        assert get_http_status(scheduler_url + path) == get_http_status(worker_url + path) == 404


def get_http_status(url):
    try:
        response = build_opener(ProxyHandler({})).open(url)
    except HTTPError as error:
        response = error
    with response:
        return response.status


def free_ports(n):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(n)]
        return [listener.getsockname()[1] for listener in sockets]


def get_listening_addresses(*pids):
    """Return the addresses on which these processes listen."""
    sockets = [connection for pid in pids for connection in psutil.Process(pid).net_connections()]
    return {connection.laddr for connection in sockets if connection.status == psutil.CONN_LISTEN}


@contextmanager
def server(*args, **options):
    """Start a program in a new process group. At exit, kill the group and all descendants."""
    with subprocess.Popen([str(a) for a in args], start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            descendants = []  # Dask Gateway starts each of them in a new session
            if process.poll() is None:
                descendants = psutil.Process(process.pid).children(recursive=True)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
