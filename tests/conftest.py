"""Fixtures for real genotypes and for other programs, both of which may be absent."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import popstrat_dask as ps

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# A shell's background job ignores SIGINT, as do its children, but some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

SHARED_DIRECTORY = Path(__file__).parents[2] / "shared"


def skip_or_fail(reason):
    """Skip the test, or fail it if POPSTRAT_NO_SKIP is set."""
    if os.environ.get("POPSTRAT_NO_SKIP"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def shared():
    if not (SHARED_DIRECTORY / "data").is_dir():
        skip_or_fail("the real genotypes in ../shared are absent")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def program():
    """Return a function that finds a program on PATH, or skips the test."""

    def find_program(name):
        path = os.pathsep.join([os.environ["PATH"], "/usr/lib/eigensoft"])
        return shutil.which(name, path=path) or skip_or_fail(f"{name} is not installed")

    return find_program


def _define_cohort_fixture(name, relative_path):
    @pytest.fixture(scope="session", name=name)
    def import_cohort(shared, tmp_path_factory):
        store = tmp_path_factory.mktemp(name) / f"{name}.vcz"
        return ps.import_genotypes(shared / "data" / relative_path, store)

    return import_cohort


kg = _define_cohort_fixture("kg", "kg/kg.bed")
kg_from_vcf = _define_cohort_fixture("kg_from_vcf", "kg/kg.vcf.gz")
trios = _define_cohort_fixture("trios", "trios/trios.bed")
mouse = _define_cohort_fixture("mouse", "mouse/mouse.bed")


@pytest.fixture(scope="session")
def two_workers():
    """A cluster of two processes on loopback. Enter `Client(two_workers)` to use it."""
    from distributed import LocalCluster

    loopback = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **loopback) as cluster:
        yield cluster
