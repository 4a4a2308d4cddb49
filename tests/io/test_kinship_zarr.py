"""Publication of a kinship store, and detection of damage to it."""

import multiprocessing
import os
import shutil
import signal

import fsspec
import numpy as np
import pytest
import xarray as xr
from fsspec.implementations.memory import MemoryFileSystem

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.gcta import Tile
from popstrat_dask.io.kinship_zarr import open_zarr, write_zarr

MATRIX = np.random.default_rng(0).random((30, 30), np.float32)


def write_store(url, after_tile=lambda: None):
    def generate_tiles():
        yield Tile(slice(0, 30), slice(0, 30), MATRIX, np.full((30, 30), 7))
        after_tile()

    coords = {"sample_id": ("samples", [f"s{i}" for i in range(30)])}
    write_zarr(url, coords, generate_tiles(), {"kind": "kinship"})


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def assert_complete(url):
    np.testing.assert_array_equal(open_zarr(url)["similarity"], MATRIX)


@pytest.fixture(params=["local", "memory"])
def url(request, tmp_path):
    return f"{'memory:/' if request.param == 'memory' else ''}{tmp_path}/k.zarr"


def test_killed_write_leaves_no_store_and_the_rerun_removes_its_files(tmp_path):
    arguments = (tmp_path / "k.zarr", kill_process)
    process = multiprocessing.get_context("spawn").Process(target=write_store, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert [path.name[:9] for path in tmp_path.iterdir()] == [".partial-"]
    write_store(tmp_path / "k.zarr")
    assert os.listdir(tmp_path) == ["k.zarr"]
    assert_complete(tmp_path / "k.zarr")


def test_store_that_was_interrupted_in_place_is_replaced(url):
    write_store(url)
    filesystem, path = fsspec.url_to_fs(url)
    for name in (".zgroup", ".zattrs", ".zmetadata", "sample_id", "n_variants/0.0"):
        filesystem.rm(f"{path}/{name}", recursive=True)
    write_store(url)
    assert_complete(url)


def test_interrupted_upload_is_replaced(tmp_path, monkeypatch):
    url, copy_file = f"memory:/{tmp_path}/k.zarr", MemoryFileSystem.cp_file

    def copy_all_but_similarity(filesystem, source, target, **options):
        if "similarity" in source:
            raise ConnectionError
        copy_file(filesystem, source, target, **options)

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "cp_file", copy_all_but_similarity)
        with pytest.raises(ConnectionError):
            write_store(url)
    with pytest.raises(InputError):
        open_zarr(url)
    write_store(url)
    assert_complete(url)
    assert not [name for name in MemoryFileSystem().find(url) if ".partial" in name]


def test_second_of_two_concurrent_writes_is_refused(url):
    with pytest.raises(InputError, match="exists"):
        write_store(url, after_tile=lambda: write_store(url))
    assert_complete(url)


def test_store_of_another_program_is_not_replaced(url):
    xr.Dataset({"similarity": ("x", [1.0])}).to_zarr(url, zarr_format=2, consolidated=False)
    with pytest.raises(InputError, match="exists"):
        write_store(url)
    assert xr.open_zarr(url, consolidated=False)["similarity"].to_numpy().tolist() == [1.0]


def test_private_directory_stays_private(tmp_path):
    (tmp_path / "k.zarr").mkdir(0o700)
    write_store(tmp_path / "k.zarr")
    assert (tmp_path / "k.zarr").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "name", ["similarity/0.0", "n_variants/0.0", "sample_id/0", "similarity/.zarray", ".zattrs"]
)
def test_damaged_store_is_reported(name, tmp_path):
    write_store(tmp_path / "k.zarr")
    content = (tmp_path / "k.zarr" / name).read_bytes()
    for index, damaged_content in enumerate([None, b"", content[:-5], b"\xff" * 4 + content[4:]]):
        store = shutil.copytree(tmp_path / "k.zarr", tmp_path / f"{index}.zarr")
        (store / name).unlink()
        if damaged_content is not None:
            (store / name).write_bytes(damaged_content)
        with pytest.raises(InputError, match=r"damaged|not a complete store"):
            open_zarr(store).load()
