"""Input files, named by path or by fsspec URL."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from popstrat_dask.storage.filesystems import is_url, resolve_location, split_query
from popstrat_dask.storage.remote_file import RemoteFile, open_remote


def make_absolute(name: Any) -> str:
    """Return an absolute path or a URL, since workers have other working directories."""
    text = os.fspath(name).removeprefix("file://")
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))


def match_pattern(pattern: str) -> list[str]:
    """List the files that match a pattern. A file with exactly that name is the only match."""
    fs, path = resolve_location(pattern)
    fs.invalidate_cache()
    if fs.isfile(path):
        return [pattern]
    if split_query(pattern)[1]:  # a URL with a query names one file
        return []
    return [pattern.removesuffix(path) + file for file in fs.glob(path) if fs.isfile(file)]


def get_file_size(name: str) -> int:
    """Return a file's size in bytes."""
    with open_binary(name) as file:
        return file.seek(0, os.SEEK_END)


def open_binary(name: str, *, sequential: bool = False) -> Any:
    """Open a file. A remote one reads ahead only if `sequential`."""
    return open_remote(name, sequential=sequential) if is_url(name) else open(name, "rb")


def supports_range_requests(url: str) -> bool:
    """Whether a remote file can be read from an offset without downloading what precedes it."""
    with RemoteFile(url, sequential=False) as file:
        file.seek(1)
        file.read(1)
        return not file.is_streaming


@contextmanager
def ensure_local_file(name: str, limit: int | None = None) -> Iterator[str]:
    """Yield a local path, for libraries that need one. A download stops at `limit` bytes."""
    if not is_url(name):
        yield name
        return
    with tempfile.NamedTemporaryFile() as copy, open_binary(name, sequential=not limit) as file:
        if limit:
            copy.write(file.read(limit))
        else:
            shutil.copyfileobj(file, copy)
        copy.flush()
        yield copy.name
