import os
import signal
import subprocess
import sys

import dask
import psutil
import pytest
import yaml
from dask import delayed
from distributed import LocalCluster
from tornado.iostream import SSLIOStream

import popstrat_dask as ps
from popstrat_dask.cluster.jobs import write_credentials
from popstrat_dask.execution.scheduler import broadcast_value, compute_collections
from tests.execution.processes import (
    assert_cluster_requires_credentials,
    assert_requires_credentials,
    free_ports,
    get_http_status,
    get_listening_addresses,
    server,
    wait_until,
)


@pytest.fixture(scope="class")
def earlier_listeners():
    return get_listening_addresses(os.getpid())


@pytest.fixture(scope="class")
def local_client(earlier_listeners):
    with ps.connect({"kind": "local", "workers": 2, "memory": "1GB"}) as client:
        yield client


class TestLocal:
    def test_listens_on_loopback_only(self, local_client, earlier_listeners):
        addresses = (
            get_listening_addresses(os.getpid(), *local_client.run(os.getpid).values())
            - earlier_listeners
        )
        assert {address.ip for address in addresses} == {"127.0.0.1"}

    def test_requires_credentials_by_default(self, local_client):
        assert_cluster_requires_credentials(local_client)
        # With bokeh installed, a worker would serve its dashboard whatever its routes are.
        assert not any(local_client.run(lambda dask_worker: dask_worker._dashboard).values())

    def test_killed_worker_changes_no_result(self, local_client, tmp_path):
        def add_offset(i, offset):
            if i == 7 and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return i + offset

        offset = broadcast_value(100)
        assert compute_collections([delayed(add_offset)(i, offset) for i in range(30)]) == list(
            range(100, 130)
        )
        assert (tmp_path / "killed").exists()

    def test_task_that_kills_every_worker_is_explained(self, local_client, monkeypatch):
        monkeypatch.setattr(local_client.cluster.scheduler, "allowed_failures", 0)
        with pytest.raises(ChildProcessError, match="ran out of memory"):
            compute_collections([delayed(os._exit)(1)])


def test_dashboard_requires_its_token(capsys):
    with ps.connect({"kind": "local", "workers": 1, "dashboard_port": 0}) as client:
        assert f"Dashboard: {client.dashboard_link}\n" in capsys.readouterr().err
        base_url, token, _ = client.dashboard_link.rsplit("/", 2)
        assert get_http_status(f"{base_url}/{token}/json/identity.json") == 200
        assert get_http_status(f"{base_url}/{token[::-1]}/json/identity.json") == 404
        assert get_http_status(f"{base_url}/sitemap.json") == 404
        assert_cluster_requires_credentials(client)


def test_scheduler_connection_uses_tls_files(tmp_path):
    for name in "right", "wrong":
        (tmp_path / name).mkdir()
        write_credentials(tmp_path / name)

    def build_settings(name):
        files = {"ca": "cert", "cert": "cert", "key": "key"}
        files = {role: tmp_path / name / file for role, file in files.items()}
        return {"kind": "scheduler", "address": cluster.scheduler_address, "tls": files}

    with LocalCluster(
        n_workers=1,
        processes=False,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        security=write_credentials(tmp_path / "right"),
    ) as cluster:
        with ps.connect(build_settings("right")):
            assert compute_collections([delayed(abs)(-3)]) == [3]
        assert cluster.scheduler.workers  # `connect` did not start it, so must not stop it
        with pytest.raises(ps.InputError, match="needs certificates"):
            ps.connect(cluster.scheduler_address)
        with pytest.raises(ps.InputError, match=r"(?i)certificate verify failed"):
            ps.connect(build_settings("wrong"))


def test_stopped_scheduler_is_input_error():
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        address = cluster.scheduler_address
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
        pytest.raises(ps.InputError, match="No Dask scheduler answered"),
    ):
        ps.connect(address)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_workers_exit_with_client(tmp_path, signal_number):
    code = (
        "import pathlib, sys, time, dask, popstrat_dask as ps\n"
        "from popstrat_dask.execution.scheduler import compute_collections\n"
        "def task(): pathlib.Path('started').touch(); time.sleep(600)\n"
        "try:\n"
        "    with ps.connect('local', threads=1): compute_collections([dask.delayed(task)()])\n"
        "except KeyboardInterrupt: sys.exit(3)"
    )
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True}
    with server(sys.executable, "-c", code, **options) as client:
        wait_until((tmp_path / "started").exists)
        children = psutil.Process(client.pid).children()
        (os.killpg if signal_number == signal.SIGINT else os.kill)(
            client.pid, signal_number
        )  # as Ctrl-C does
        stderr = client.communicate(timeout=60)[1]
        assert not psutil.wait_procs(children, timeout=60)[1]
    if signal_number == signal.SIGINT:
        assert (client.returncode, stderr) == (3, "")


def test_gateway_starts_and_stops_cluster(tmp_path, program, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    port, api = free_ports(2)
    (tmp_path / "config.py").write_text(
        "c.DaskGateway.backend_class = 'dask_gateway_server.backends.local.UnsafeLocalBackend'\n"
        f"c.DaskGateway.address = '127.0.0.1:{api}'\n"
        f"c.Proxy.address = '127.0.0.1:{port}'\n"
        f"c.ClusterConfig.scheduler_cmd = [{sys.executable!r}, '-m', 'dask', 'scheduler']\n"
        f"c.ClusterConfig.worker_cmd = [{sys.executable!r}, '-m', 'dask', 'worker']\n"
        f"c.LocalBackend.clusters_directory = {str(tmp_path)!r}\n"
    )
    settings = {"kind": "gateway", "address": f"http://127.0.0.1:{port}", "max_workers": 1}
    (tmp_path / "gateway.yaml").write_text(yaml.safe_dump(settings))
    command = program("dask-gateway-server"), "--config", "config.py"
    with (
        open(tmp_path / "log", "w") as log,
        server(*command, cwd=tmp_path, stderr=log) as gateway,
    ):
        wait_until(lambda: "200 GET /api/v1/routes" in (tmp_path / "log").read_text())
        gateway_process = psutil.Process(gateway.pid)
        proxy_processes = set(gateway_process.children())
        with pytest.raises(ps.InputError, match="colour"):
            ps.connect(settings | {"options": {"colour": "red"}})
        with ps.connect(tmp_path / "gateway.yaml") as client:
            (pid,) = compute_collections([delayed(os.getpid)()])
            assert client.scheduler.address.startswith("gateway://")
            close_module = client.run_on_scheduler(lambda: SSLIOStream.close_fd.__module__)
            assert close_module == "popstrat_dask.execution.tls"
            scheduler = client.scheduler_info()
            for address in scheduler["address"], *scheduler["workers"]:
                assert_requires_credentials(address, client.security)
            cluster_processes = set(gateway_process.children(recursive=True)) - proxy_processes
        assert pid in {process.pid for process in cluster_processes}
        assert len(cluster_processes) > 1  # the scheduler too
        # The gateway stops a cluster asynchronously, so it must outlive this assertion.
        assert not psutil.wait_procs(cluster_processes, timeout=60)[1]
