"""Single-file storage of results with their attrs: Parquet for tables, NPZ for Datasets."""

import json
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.collisions import validate_output
from popstrat_dask.report.kinds import Result, get_kind
from popstrat_dask.storage.filesystems import resolve_location
from popstrat_dask.storage.staging import write_atomically
from popstrat_dask.storage.versions import validate_version
from popstrat_dask.typing import PathLike

VERSION = 1
_FORMAT_KEY = "popstrat format"
_UNSUPPORTED_SUFFIXES = {
    ".tsv",
    ".csv",
    ".txt",
    ".gz",
    ".xlsx",
    ".json",
    ".nc",
    ".zarr",
    ".vcz",
    ".pkl",
}
# What the readers of ZIP, NumPy, JSON and Parquet raise for damaged bytes.
_DECODING_ERRORS = (
    *(ValueError, LookupError, TypeError, AttributeError, OSError, EOFError, RuntimeError),
    *(SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error, pa.ArrowException),
)


def save(result: Result, path: PathLike) -> None:
    """Save `result` with its run summary and settings, for `load` to read.

    Parameters
    ----------
    path
        A file path or an fsspec URL, with the suffix ``.parquet`` for a table and ``.npz`` for a
        Dataset.
    """
    get_kind(result)
    suffix, other_suffix = (
        (".npz", ".parquet") if isinstance(result, xr.Dataset) else (".parquet", ".npz")
    )
    if Path(path).suffix.lower() in _UNSUPPORTED_SUFFIXES | {other_suffix}:
        raise InputError(
            f"path must end in {suffix} for this result, got {path}. To write a table as text, "
            "without its run summary, use to_csv."
        )
    validate_output("path", path, {"result": result})
    attrs = json.loads(_encode_json(result.attrs | {_FORMAT_KEY: VERSION}))
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if isinstance(result, xr.Dataset):
            _write_arrays(result, attrs, file)
        else:
            table = result.copy(deep=False)
            table.attrs = attrs
            table.to_parquet(file, compression="zstd", write_page_checksum=True)


def load(path: PathLike) -> Result:
    """Read a result that `save` wrote. Nothing in the file is ever run or unpickled."""
    filesystem, name = resolve_location(path)
    if not filesystem.isfile(name):
        raise InputError(f"path must name an existing file, got {path}.")
    with filesystem.open(name) as file:
        try:
            return _read_arrays(file) if file.read(2) == b"PK" else _read_table(file)
        except InputError:
            raise
        except _DECODING_ERRORS as error:
            raise InputError(
                f"{path} is not a result that `save` wrote, or it is damaged."
            ) from error


def _encode_json(value: Any) -> str:
    return json.dumps(value, default=lambda array: array.tolist())


def _write_arrays(result: xr.Dataset, attrs: dict[str, Any], file: IO[bytes]) -> None:
    arrays: dict[str, Any] = {}
    header: dict[str, Any] = {"attrs": attrs, "coords": list(result.coords), "variables": {}}
    for name, variable in result.variables.items():
        entry = header["variables"][name] = {"dims": variable.dims, "attrs": variable.attrs}
        values = variable.to_numpy()
        if values.dtype.kind in "OT":  # text, which NumPy would pickle
            entry |= {"text": values.ravel().tolist(), "shape": values.shape}
        else:
            arrays[str(name)] = values
    arrays[_FORMAT_KEY] = np.frombuffer(_encode_json(header).encode(), np.uint8)
    np.savez(file, **arrays)


def _read_arrays(file: IO[bytes]) -> xr.Dataset:
    file.seek(0)
    with np.load(file, allow_pickle=False) as arrays:
        header = json.loads(arrays[_FORMAT_KEY].tobytes())
        attrs = _pop_format_version(header["attrs"])
        variables = {}
        for name, entry in header["variables"].items():
            text = entry.get("text")
            values = (
                arrays[name] if text is None else np.array(text, object).reshape(entry["shape"])
            )
            variables[name] = (entry["dims"], values, entry["attrs"])
    return xr.Dataset(variables, attrs=attrs).set_coords(header["coords"])


def _read_table(file: IO[bytes]) -> pd.DataFrame:
    table = pd.read_parquet(file, page_checksum_verification=True)
    table.attrs = _pop_format_version(table.attrs)
    return table


def _pop_format_version(attrs: dict[Any, Any]) -> dict[Any, Any]:
    """Validate the format version in `attrs`, and return `attrs` without it."""
    validate_version("This result", attrs.pop(_FORMAT_KEY), VERSION)
    return attrs
