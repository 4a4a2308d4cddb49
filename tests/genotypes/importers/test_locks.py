"""Concurrent imports to one store."""

import errno
import fcntl
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import fsspec
import pytest

import popstrat_dask as ps
from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.importers.workspace import Workspace
from popstrat_dask.storage import locks
from tests.genotypes.importers.support import assert_arrays_equal, import_arrays, read_arrays
from tests.helpers import draw_random_codes, write_plink

MEMORY = fsspec.filesystem("memory")


@pytest.fixture(autouse=True)
def short_lease_timeout():
    with dask.config.set({"popstrat.lease-timeout": 2}):
        yield


@pytest.fixture
def bed(tmp_path):
    return write_plink(draw_random_codes(0, m=20, n=10), tmp_path / "a")


@pytest.fixture(params=["local", "no flock", "object storage"])
def store(request, tmp_path, monkeypatch):
    def fail_flock(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if request.param == "no flock":
        monkeypatch.setattr(fcntl, "flock", fail_flock)
    is_remote = request.param == "object storage"
    return f"memory://{tmp_path}/store" if is_remote else f"{tmp_path}/store"


def run_before_publish(monkeypatch, callback):
    publish = Workspace.publish_store

    def call_and_publish(*args):
        monkeypatch.setattr(Workspace, "publish_store", publish)
        callback()
        publish(*args)

    monkeypatch.setattr(Workspace, "publish_store", call_and_publish)


def test_second_import_is_refused_and_does_not_block_rerun(bed, store, tmp_path, monkeypatch):
    other_bed = write_plink(draw_random_codes(1, m=30, n=10), tmp_path / "b")
    expected = import_arrays(bed, tmp_path / "expected")

    def import_concurrently():
        for files in bed, other_bed:
            with pytest.raises(InputError, match="Another import is writing"):
                ps.import_genotypes(files, store, overwrite=True)

    run_before_publish(monkeypatch, import_concurrently)
    assert_arrays_equal(import_arrays(bed, store), expected)
    fs, path = fsspec.url_to_fs(store)
    assert not fs.exists(f"{path}.importing")
    assert len(import_arrays(other_bed, store, overwrite=True)["variant_id"]) == 30


def test_import_that_lost_its_lease_does_not_publish(bed, tmp_path, monkeypatch):
    store = f"memory://{tmp_path}/store"
    other_bed = write_plink(draw_random_codes(1, m=30, n=10), tmp_path / "b")

    def take_over():
        MEMORY.rm(f"{store}.importing/{locks.LEASE_DIRECTORY}", recursive=True)
        ps.import_genotypes(other_bed, store)

    run_before_publish(monkeypatch, take_over)
    with pytest.raises(InputError, match="lost its lock"):
        ps.import_genotypes(bed, store, overwrite=True)
    assert_arrays_equal(read_arrays(store), import_arrays(other_bed, tmp_path / "expected"))


def test_files_left_by_a_late_task_do_not_block_import(bed, tmp_path):
    (tmp_path / f"store.importing/{'0' * 24}/store/popstrat/blocks").mkdir(parents=True)
    assert ps.import_genotypes(bed, tmp_path / "store").n_samples == 10
    assert not (tmp_path / "store.importing").exists()


@pytest.mark.parametrize("has_stale_claim", [False, True])
def test_one_of_several_simultaneous_claims_gets_the_lease(tmp_path, has_stale_claim):
    if has_stale_claim:
        MEMORY.pipe_file(f"{tmp_path}/{locks.LEASE_DIRECTORY}/0-killed", b"")
    barrier = threading.Barrier(4)

    def try_acquire(_):
        barrier.wait()
        try:
            return locks.acquire_lock(MEMORY, str(tmp_path))
        except locks.LockHeldError:
            return None

    with ThreadPoolExecutor(4) as pool:
        (lease,) = filter(None, pool.map(try_acquire, range(4)))
    assert lease.is_held()
    lease.release()
    assert not MEMORY.find(str(tmp_path))
