"""A real S3 server on loopback, with dummy credentials."""

import json
import os
import re
import socket
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit

import dask
import fsspec
import pytest

import popstrat_dask as ps
from popstrat_dask.genotypes.importers.workspace import Workspace
from tests.execution.processes import free_ports, server, wait_until
from tests.helpers import run_popstrat
from tests.http_server import serve_http

KEY, SECRET = "dummy-key", "dummy-secret"


@pytest.fixture(scope="module")
def s3(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    user = {"name": "tester", "actions": ["Admin", "Read", "Write", "List"]}
    user["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [
        f"{role}.port{grpc}"
        for role in ("s3", "master", "volume", "filer")
        for grpc in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = ports | {
        **{"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.peers": "none"},
        **{"s3": "true", "s3.config": folder / "users.json", "s3.port.iceberg": 0},
        **{"master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 32},
    }
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }

    def is_ready():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

    command = program("weed"), "server", *(f"-{name}={value}" for name, value in options.items())
    with (
        pytest.MonkeyPatch.context() as patch,
        open(folder / "log", "w") as log,
        server(*command, stderr=log, stdout=log, cwd=folder),
    ):
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            patch.delenv(name)
        for name, value in environment.items():
            patch.setenv(name, value)
        wait_until(is_ready)
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        filesystem = fsspec.filesystem("s3")
        filesystem.mkdir("bucket")
        yield filesystem
        filesystem.clear_instance_cache()


@pytest.fixture(scope="module")
def store(s3, study):
    """Import on two workers, from files that are in the bucket too."""
    for suffix in ".bed", ".bim", ".fam":
        s3.put_file(str(study.bed.with_suffix(suffix)), f"bucket/cohort{suffix}")
    with ps.connect({"kind": "local", "tls": False}, threads=2) as client:
        ps.import_genotypes("s3://bucket/cohort.bed", "s3://bucket/cohort.vcz", chunk_size=320)
        client.close()
        yield "s3://bucket/cohort.vcz", client.cluster.scheduler_address


@pytest.mark.parametrize("command", ["variants", "gwas", "regions"])
def test_workers_scan_a_store_in_a_bucket_as_one_on_disk(s3, store, study, command):
    url, scheduler = store
    run_popstrat(
        *study.arguments(command, f"s3://bucket/{command}.tsv", url), "--cluster", scheduler
    )
    assert s3.cat_file(f"bucket/{command}.tsv") == study.expected(command)


def test_store_is_complete_and_replacement_requires_overwrite(s3, store, study):
    url, _ = store
    cohort = ps.open_cohort(url)
    assert cohort.store.infos  # it is read through its compute layout
    calls = ps.open_cohort(study.store).to_xarray()["call_genotype"]
    assert cohort.to_xarray()["call_genotype"].equals(calls)
    assert not [name for name in s3.find("bucket") if ".importing/" in name]
    assert "exists already" in run_popstrat(*study.arguments("import", url), status=2).output
    assert ps.import_genotypes(study.bed, url, overwrite=True).store.bounds == [0, 640]


@pytest.mark.parametrize("command", ["import", "variants"])
def test_login_in_url_is_rejected_and_redacted(s3, study, command, tmp_path):
    url = f"s3://{KEY}:{SECRET}@bucket/cohort.vcz"
    arguments = study.arguments(command, url if command == "import" else tmp_path / "out", url)
    output = run_popstrat(*arguments, status=2).output
    assert "s3://***@bucket/cohort.vcz contains a login" in output
    assert SECRET not in output


def test_wrong_secret_is_not_reported_as_missing_store(s3, store, study, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    s3.clear_instance_cache()
    try:
        output = run_popstrat(
            *study.arguments("variants", tmp_path / "out", store[0]), status=2
        ).output
    finally:
        s3.clear_instance_cache()
    assert "hunter2" not in output
    assert "Cannot reach" in output


class PrefixPolicyHandler(BaseHTTPRequestHandler):
    """A proxy for the S3 server that denies every request outside `server.prefix`."""

    protocol_version = "HTTP/1.1"

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        keys = [unquote(url.path).removeprefix("/bucket").lstrip("/")]
        if keys == [""] and self.command == "GET":
            keys = parse_qs(url.query).get("prefix", keys)
        elif keys == [""] and self.command == "POST":
            keys = re.findall("<Key>(.*?)</Key>", body.decode())
        if all(key.startswith(self.server.prefix) for key in keys):
            with closing(HTTPConnection(self.server.upstream)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                status, headers, content = response.status, response.getheaders(), response.read()
        else:
            self.server.denied_requests.append(f"{self.command} {self.path}")
            status, headers, content = 403, [], b"<Error><Code>AccessDenied</Code></Error>"
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", dict(headers).get("Content-Length", len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    def log_message(self, *args):
        pass


@pytest.fixture
def proxy(s3, monkeypatch):
    upstream = urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc
    options = {"upstream": upstream, "prefix": "team/", "denied_requests": []}
    with serve_http(PrefixPolicyHandler, **options) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        s3.clear_instance_cache()
        yield proxy
        s3.clear_instance_cache()


def test_import_and_analysis_under_a_prefix_policy(s3, proxy, study, monkeypatch):
    def fail_copy(*args):
        raise ConnectionError("connection reset")

    for suffix in ".bed", ".bim", ".fam":
        s3.put_file(str(study.bed.with_suffix(suffix)), f"bucket/team/cohort{suffix}")
    store = "s3://bucket/team/cohort.vcz"
    arguments = "import", "s3://bucket/team/coh*.bed", "--out", store
    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "_publish_objects", fail_copy)
        assert "connection reset" in run_popstrat(*arguments, status=2).output
    s3.pipe_file("bucket/team/cohort.vcz.importing/.leases/0-killed", b"")
    with dask.config.set({"popstrat.lease-timeout": 0.5}):
        run_popstrat(*arguments)
    run_popstrat(*arguments, "--overwrite")
    run_popstrat(*study.arguments("variants", "s3://bucket/team/variants.tsv", store))
    assert proxy.denied_requests == []
    assert s3.cat_file("bucket/team/variants.tsv") == study.expected("variants")
    assert not [name for name in s3.find("bucket/team") if ".importing/" in name]

    proxy.prefix = "team/cohort.vcz/"
    s3.clear_instance_cache()
    assert ps.open_cohort(store).n_samples == 120
