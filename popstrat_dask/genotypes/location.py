"""Access to the files of one version of a store: a directory, a URL or a zip archive."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from fsspec import AbstractFileSystem
from fsspec.implementations.zip import ZipFileSystem
from numpy.typing import NDArray

from popstrat_dask.exceptions import InputError, StoreError, redact_credentials
from popstrat_dask.storage.filesystems import get_filesystem
from popstrat_dask.storage.fingerprints import get_file_version

GROUP_FILES = (".zgroup", "zarr.json")
# Every writer of a store creates one of these, and adding a variable to the store touches neither.
SENTINEL_FILES = ("sample_id/.zarray", "sample_id/zarr.json")
# What the codecs and the parsers of metadata raise on truncated or altered bytes.
DECODING_ERRORS = (ValueError, RuntimeError, KeyError, TypeError, EOFError, zlib.error)


@dataclass(frozen=True)
class StoreLocation:
    """Where a store is, and how to tell that another has taken its name.

    Attributes
    ----------
    url
        An absolute path or an fsspec URL.
    sentinel
        The URL of a file that changes if the store is replaced, or None for no check.
    version
        The version of `sentinel` when the store was opened.
    is_archive
        Whether `url` is a zip file.
    """

    url: str
    sentinel: str | None = None
    version: str | None = None
    is_archive: bool = False

    @classmethod
    def capture_version(cls, url: str, is_archive: bool) -> StoreLocation:
        """Record the version of the store that is at `url` now."""
        for sentinel in [url] if is_archive else [f"{url}/{name}" for name in SENTINEL_FILES]:
            if version := get_file_version(sentinel):
                return cls(url, sentinel, version, is_archive)
        return cls(url)

    def get_filesystem(self) -> tuple[AbstractFileSystem, str]:
        """Return the file system, and the prefix of the store's files in it."""
        if self.is_archive:
            return _open_archive(self.url, self.version)
        filesystem, root = get_filesystem(self.url)
        return filesystem, f"{root.rstrip('/')}/"

    def require_unchanged(self) -> None:
        """Raise `StoreError` if the store has been replaced or removed since it was opened."""
        if self.sentinel is not None and get_file_version(self.sentinel) != self.version:
            raise StoreError(
                f"The store {self.url} has been replaced or removed since it was opened. "
                "Open it again, and repeat the analysis."
            )

    def build_damage_error(self, name: str, fault: str) -> StoreError:
        """Describe a `fault` of the file or array `name`, unless a replacement explains it."""
        self.require_unchanged()
        return StoreError(
            f"The store {self.url} is damaged: {name} {fault}. Copy or import it again. "
            "`popstrat verify` lists every damaged file.",
            f"{name} {fault}",
        )

    @contextmanager
    def translate_read_errors(self, name: str) -> Iterator[None]:
        """Turn a failure to find or decode `name` within the block into a `StoreError`."""
        try:
            yield
        except InputError:
            raise
        except FileNotFoundError as error:
            if self.sentinel is not None and get_file_version(self.sentinel) is None:
                raise FileNotFoundError(error.errno, error.strerror, self.sentinel) from error
            raise self.build_damage_error(name, "is missing") from error
        except (*DECODING_ERRORS, zipfile.BadZipFile) as error:
            reason = redact_credentials(str(error)).partition("\n")[0].rstrip(".")
            raise self.build_damage_error(name, f"cannot be decoded ({reason})") from error

    def open_zarr_store(self) -> Any:
        """Return the store as Zarr and xarray take it."""
        if not self.is_archive:
            return self.url
        from zarr.storage import FsspecStore

        filesystem, prefix = self.get_filesystem()
        return FsspecStore.from_mapper(filesystem.get_mapper(prefix), read_only=True)

    def open_array(self, name: str) -> Any:
        """Open the Zarr array `name` for reading."""
        import zarr

        with self.translate_read_errors(name):
            return zarr.open_array(self.open_zarr_store(), path=name, mode="r")


@dataclass(frozen=True)
class ZarrSlice:
    """The `rows` of the Zarr array `name`, read when NumPy asks for them.

    An absent chunk is damage if `is_complete`. Otherwise it holds the fill value, since other
    writers omit such chunks.
    """

    location: StoreLocation
    name: str
    rows: slice
    is_complete: bool

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray:
        from zarr.errors import ChunkNotFoundError

        array = self.location.open_array(self.name)
        with self.location.translate_read_errors(self.name):
            try:
                values = array.with_config({"read_missing_chunks": not self.is_complete})[self.rows]
            except ChunkNotFoundError as error:
                raise self.location.build_damage_error(self.name, "lacks a chunk") from error
        self.location.require_unchanged()
        return np.asarray(values)


@lru_cache(maxsize=4)
def _open_archive(url: str, version: str | None) -> tuple[AbstractFileSystem, str]:
    """Read an archive's index once per process. The store may be within one directory of it."""
    try:
        filesystem = ZipFileSystem(url, mode="r")
    except zipfile.BadZipFile as error:
        raise StoreError(f"{url} is truncated or is not a zip file. Copy it again.") from error
    groups = [name for name in filesystem.zip.namelist() if os.path.basename(name) in GROUP_FILES]
    root = min(groups, key=lambda name: name.count("/"), default="")
    return filesystem, root.removesuffix(os.path.basename(root))
