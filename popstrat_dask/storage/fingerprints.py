"""Change detection for values, files, directories and the installed program.

Study and calibration directories store the results of `hash_values` and `compute_digest`, so
their encodings are part of those formats.
"""

import hashlib
import json
import os
import platform
import re
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from dask.tokenize import tokenize
from fsspec import AbstractFileSystem

from popstrat_dask.exceptions import InputError
from popstrat_dask.storage.filesystems import (
    get_filesystem,
    is_directory,
    is_url,
    resolve_location,
    strip_signature,
)
from popstrat_dask.typing import PathLike

HASH_LENGTH = 32  # hexadecimal digits
MAX_UNCACHED_BYTES = 2**25
_DISTRIBUTION = "popstrat-dask"
_IGNORED_SUFFIXES = (".stamp", ".DS_Store")


class _Listing(NamedTuple):
    """The fsspec metadata of the file `root`, or of each file below it, sorted by path."""

    filesystem: AbstractFileSystem
    root: str
    files: dict[str, dict[str, Any]]


def hash_values(*values: Any) -> str:
    """Hash `values`, equally in every process. Dask tokenizes those that JSON cannot encode."""
    return hashlib.sha256(json.dumps(values, default=tokenize).encode()).hexdigest()[:HASH_LENGTH]


def get_file_version(location: PathLike) -> str | None:
    """Return a string that changes whenever a file is rewritten, or None if it is absent.

    Unlike `fingerprint_metadata`, it ignores chmod and hard links, and takes one request.
    """
    filesystem, path = get_filesystem(location)
    filesystem.invalidate_cache(path)
    try:
        info = filesystem.info(path)
    except FileNotFoundError, NotADirectoryError:
        return None
    modified_time = info.get("mtime") or info.get("LastModified") or info.get("created")
    return f"{info.get('size')} {modified_time} {info.get('ETag') or info.get('etag')}"


def fingerprint_metadata(*locations: PathLike) -> str:
    """Hash the paths, sizes and times of files or directories, without reading their content.

    It detects a local rewrite that restores the modification time, and ignores a URL's signature.

    Raises
    ------
    InputError
        If one of `locations` does not exist.
    """
    return hash_values(*(_hash_metadata(_list_files(location)) for location in locations))


def compute_digest(location: PathLike) -> str:
    """Hash the content of a file, or the relative paths and contents of a directory's files.

    A remote directory is identified by the ETags of its objects instead.
    """
    return DigestCache({}).compute_digest(location)


class DigestCache:
    """Digests of large local files and directories, keyed by their metadata.

    Attributes
    ----------
    stored_entries
        The `used_entries` of an earlier run, and those added since.
    used_entries
        The entries that were requested, which are the ones worth saving.
    max_uncached_bytes
        Content up to this size is read on every call.
    """

    def __init__(
        self, stored_entries: dict[str, str], max_uncached_bytes: int = MAX_UNCACHED_BYTES
    ) -> None:
        self.stored_entries = stored_entries
        self.used_entries: dict[str, str] = {}
        self.max_uncached_bytes = max_uncached_bytes

    def compute_digest(self, location: PathLike) -> str:
        """Return `compute_digest(location)`, from the cache if the metadata is unchanged."""
        listing = _list_files(location)
        if is_url(location):
            is_file = listing.root in listing.files
            return _hash_content(listing) if is_file else _hash_metadata(listing)
        if sum(info["size"] for info in listing.files.values()) <= self.max_uncached_bytes:
            return _hash_content(listing)
        key = _hash_metadata(listing)
        if key not in self.stored_entries:
            self.stored_entries[key] = _hash_content(listing)
        self.used_entries[key] = self.stored_entries[key]
        return self.used_entries[key]


@cache
def compute_source_digest() -> str:
    """Hash the source files of this package."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@cache
def get_library_versions() -> dict[str, str]:
    """Return the installed versions of Python, this package and its required libraries."""
    requirements = metadata.requires(_DISTRIBUTION) or []
    names = sorted(re.split(r"[^\w.-]", line)[0] for line in requirements if "extra ==" not in line)
    versions = {name: metadata.version(name) for name in [_DISTRIBUTION, *names]}
    return {"python": platform.python_version(), **versions}


def fingerprint_program() -> str:
    """Hash the installed code and libraries, so that results from two versions never mix."""
    return hash_values(compute_source_digest(), get_library_versions())


def _list_files(location: PathLike) -> _Listing:
    filesystem, root = resolve_location(
        location if is_url(location) else os.path.realpath(location)
    )
    filesystem.invalidate_cache()
    try:
        if is_directory(filesystem, root):
            files = filesystem.find(root, detail=True)
        else:
            files = {root: filesystem.info(root)}
    except FileNotFoundError, NotADirectoryError:
        raise InputError(f"The input {location} no longer exists.") from None
    paths = sorted(path for path in files if not path.endswith(_IGNORED_SUFFIXES))
    return _Listing(filesystem, root, {path: files[path] for path in paths})


def _hash_metadata(listing: _Listing) -> str:
    entries = []
    for path, info in listing.files.items():
        modified_time = info.get("mtime", info.get("Last-Modified"))
        # Locally `created` is the inode's change time, which `touch` and `cp -p` cannot set back.
        identifiers = map(info.get, ("created", "ino", "ETag", "etag"))
        entries.append((strip_signature(path), [info.get("size"), modified_time, *identifiers]))
    return hashlib.sha256(repr(entries).encode()).hexdigest()


def _hash_content(listing: _Listing) -> str:
    digest = hashlib.sha256()
    for path in listing.files:
        digest.update(path.removeprefix(listing.root).encode())
        with listing.filesystem.open(path) as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
