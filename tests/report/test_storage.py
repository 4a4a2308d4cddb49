"""Format versions of saved results, and damage to their files."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import popstrat_dask as ps
from popstrat_dask.report import storage

FORMAT_KEY = "popstrat format"
ATTRS = {"kind": "table", "account": {}, "settings": {}}
VALUES = np.random.default_rng(0).random(50)


@pytest.fixture(params=["table", "arrays"])
def saved_path(request, tmp_path):
    result = pd.DataFrame({"a": VALUES})
    result.attrs = ATTRS
    if request.param == "arrays":
        result = xr.Dataset({"a": ("x", VALUES)}, attrs=ATTRS | {"kind": "pca"})
    ps.save(result, tmp_path / "result")
    return tmp_path / "result"


def set_format_version(path, version):
    """Rewrite the format version in the saved result at `path`."""
    if not zipfile.is_zipfile(path):
        table = pd.read_parquet(path)
        table.attrs[FORMAT_KEY] = version
        table.to_parquet(path)
        return
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.loads(arrays[FORMAT_KEY].tobytes())
    header["attrs"][FORMAT_KEY] = version
    arrays[FORMAT_KEY] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with path.open("wb") as file:
        np.savez(file, **arrays)


def test_newer_format_version_raises(saved_path):
    set_format_version(saved_path, storage.VERSION + 1)
    with pytest.raises(ps.InputError, match=f"has format version {storage.VERSION + 1}"):
        ps.load(saved_path)


def test_earlier_format_version_loads(saved_path):
    set_format_version(saved_path, storage.VERSION - 1)
    np.testing.assert_array_equal(ps.load(saved_path)["a"], VALUES)


def test_changed_byte_raises_input_error_only(saved_path):
    content = saved_path.read_bytes()
    error_count = 0
    for offset in range(0, len(content), 7):
        saved_path.write_bytes(
            content[:offset] + bytes([content[offset] ^ 0x55]) + content[offset + 1 :]
        )
        try:
            ps.load(saved_path)
        except ps.InputError:
            error_count += 1
    assert error_count >= VALUES.nbytes // 7
