"""A dense kinship matrix as a Zarr store."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from fsspec import AbstractFileSystem

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.gcta import VERSION, Tile
from popstrat_dask.storage.filesystems import resolve_location
from popstrat_dask.storage.staging import STAGING_PREFIX, stage_zarr_store
from popstrat_dask.storage.versions import validate_version
from popstrat_dask.typing import PathLike

if TYPE_CHECKING:
    import xarray as xr

CHUNK_SIZE = 1_024
_MATRIX_DTYPES = {"similarity": "<f4", "n_variants": "<i4"}
_FILL_VALUE = -1
_STORE_ENTRY = re.compile(r"similarity|n_variants|sample_\w+|\.zgroup|\.zattrs|.*\.partial")
_DECODING_ERRORS = (ValueError, RuntimeError)
_BLOSC_SIZE_FIELD = slice(12, 16)  # of a chunk's header: the compressed size in bytes


def write_zarr(
    url: PathLike, coords: Mapping[str, Any], tiles: Iterable[Tile], attrs: Mapping[str, Any]
) -> None:
    """Write tiles as a store that xarray opens. It is published at `url` only when complete."""
    import xarray as xr
    import zarr

    _, sample_ids = coords["sample_id"]
    options: Any = {
        "shape": (len(sample_ids),) * 2,
        "chunks": (CHUNK_SIZE,) * 2,
        "fill_value": _FILL_VALUE,
    }
    with stage_zarr_store(os.fspath(url).rstrip("/"), _validate_target) as staging_url:
        arrays = [
            zarr.open_array(
                f"{staging_url}/{name}", mode="w", dtype=dtype, zarr_format=2, **options
            )
            for name, dtype in _MATRIX_DTYPES.items()
        ]
        for rows, columns, *values in tiles:
            for array, value in zip(arrays, values, strict=True):
                array[rows, columns] = value
                if rows != columns:
                    array[columns, rows] = value.T
        for array in arrays:
            array.attrs["_ARRAY_DIMENSIONS"] = ["samples", "samples_2"]
        text_coords = {name: (dim, np.array(ids, str)) for name, (dim, ids) in coords.items()}
        labels = xr.Dataset(coords=text_coords, attrs={"version": VERSION, **attrs})
        labels.to_zarr(staging_url, mode="a", zarr_format=2)


def open_zarr(url: PathLike) -> "xr.Dataset":
    """Open a store of `write_zarr` lazily, after checking for missing and truncated chunks."""
    import dask.array as da
    import xarray as xr

    location = os.fspath(url).rstrip("/")
    try:
        result = xr.open_zarr(location, consolidated=False, mask_and_scale=False)
        if result.attrs.get("kind") != "kinship":
            raise InputError(f"{location} is not a complete store from `popstrat kinship`.")
        validate_version(location, result.attrs["version"], VERSION)
        for name in ("sample_id", *_MATRIX_DTYPES):
            _validate_chunks(location, name)
        labels = [name for name in result.variables if str(name).startswith("sample_")]
        for label in labels:
            result.variables[label].load()
    except InputError:
        raise
    except (OSError, KeyError, TypeError, *_DECODING_ERRORS) as error:
        raise _make_damage_error(location, error) from error
    for name in _MATRIX_DTYPES:
        reader = _MatrixReader(location, name)
        result[name].data = da.from_array(reader, result[name].chunks, name=False, fancy=False)
    return result.set_coords(labels)


class _MatrixReader:
    """A Zarr array for `dask.array.from_array`, which reports an undecodable chunk by message."""

    def __init__(self, url: str, array_name: str) -> None:
        import zarr

        self.url, self.array = url, zarr.open_array(f"{url}/{array_name}", mode="r")
        self.shape, self.dtype, self.ndim = self.array.shape, self.array.dtype, self.array.ndim

    def __getitem__(self, index: Any) -> Any:
        try:
            return self.array[index]
        except _DECODING_ERRORS as error:
            raise _make_damage_error(self.url, error) from error


def _make_damage_error(url: str, cause: Exception) -> InputError:
    return InputError(
        f"The kinship store {url} is damaged ({cause}). Delete it and compute it again."
    )


def _validate_chunks(url: str, array_name: str) -> None:
    """Raise `ValueError` for a chunk that Zarr would read as the fill value, or beyond its end."""
    filesystem, path = resolve_location(f"{url}/{array_name}")
    metadata = json.loads(filesystem.cat_file(f"{path}/.zarray"))
    sizes = {entry["name"]: entry["size"] for entry in filesystem.ls(path, detail=True)}
    chunk_counts = -(-np.array(metadata["shape"]) // metadata["chunks"])
    chunks = [f"{path}/{'.'.join(map(str, index))}" for index in np.ndindex(*chunk_counts)]
    for chunk in chunks:
        if not sizes.get(chunk):
            raise ValueError(f"the chunk {chunk} is missing or empty")
    if (metadata["compressor"] or {}).get("id") == "blosc":
        fields = filesystem.cat_ranges(
            chunks, _BLOSC_SIZE_FIELD.start, _BLOSC_SIZE_FIELD.stop, on_error="raise"
        )
        for chunk, field in zip(chunks, fields, strict=True):
            if int.from_bytes(field, "little") != sizes[chunk]:
                raise ValueError(f"the chunk {chunk} is truncated")


def _validate_target(url: str) -> None:
    """Raise `InputError` unless `url` is absent or has only the files of an interrupted write."""
    filesystem, path = resolve_location(url)
    filesystem.invalidate_cache()
    if filesystem.exists(path) and not _is_incomplete_store(filesystem, path):
        raise InputError(f"{url} exists. Remove it, or choose another name.")


def _is_incomplete_store(filesystem: AbstractFileSystem, path: str) -> bool:
    if not filesystem.isdir(path):
        return False
    names = [name.removeprefix(f"{path}/") for name in filesystem.find(path)]
    entries = {name.partition("/")[0] for name in names if not name.startswith(STAGING_PREFIX)}
    # A complete store also has `.zmetadata`, which is written last.
    if not all(map(_STORE_ENTRY.fullmatch, entries)):
        return False
    if all(name.startswith(STAGING_PREFIX) or name.endswith(".partial") for name in names):
        return True
    # An interrupted upload has copied any subset of the staged files.
    if any(name.startswith(STAGING_PREFIX) for name in names):
        return True
    with suppress(OSError, ValueError, KeyError, TypeError):
        metadata = json.loads(filesystem.cat_file(f"{path}/similarity/.zarray"))
        return metadata["fill_value"] == _FILL_VALUE and metadata["chunks"] == [CHUNK_SIZE] * 2
    return False
