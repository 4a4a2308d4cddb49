"""Cache validation: whether a store's arrays are still those that its layout was packed from.

File sizes and times decide it without reading. Where they differ, as after a copy, checksums do.
"""

import contextlib
import hashlib
import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from typing import Any

from dask.delayed import delayed
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from xxhash import xxh3_64_digest

from popstrat_dask.execution.scheduler import stream_results
from popstrat_dask.genotypes.location import StoreLocation

# The arrays that the layout is packed from, and what follows the number in their chunks' names.
CHUNK_SUFFIXES = {
    "call_genotype": ".0.0",
    "variant_contig": "",
    "variant_position": "",
    "variant_allele": ".0",
    "variant_filter": ".0",
    "variant_id": "",
}
PACKED_ARRAYS = tuple(CHUNK_SUFFIXES)
STAMP_FILE = "popstrat/.stamp"
CHUNK_STAMP_FILE = "popstrat/.chunk_stamps"  # 8 bytes for each position along the variants
CHECKSUM_FILE = "popstrat/.checksums"  # from format version 2: `Checksums` of every array's files
FILES_PER_TASK = 64

type Checksums = dict[str, list[int]]  # size and CRC-32, by a file's name in the store


def list_chunk_versions(location: StoreLocation) -> dict[str, str]:
    """Return the size and version of every chunk of `PACKED_ARRAYS`, by its name in the store."""
    filesystem, prefix = location.get_filesystem()
    filesystem.invalidate_cache()
    return {
        path.removeprefix(prefix): _format_version(info)
        for array in PACKED_ARRAYS
        for path, info in sorted(_find_files(filesystem, prefix + array).items())
        if _is_chunk(path)
    }


def list_array_files(location: StoreLocation) -> list[str]:
    """Return the chunks and metadata files of every standard array."""
    filesystem, prefix = location.get_filesystem()
    filesystem.invalidate_cache()
    names = (path.removeprefix(prefix) for path in _find_files(filesystem, prefix.rstrip("/")))
    return sorted(name for name in names if "/" in name and not name.startswith("popstrat/"))


def compute_checksums(location: StoreLocation, names: Iterable[str]) -> Checksums:
    """Read the files `names` in parallel."""
    groups = batched(names, FILES_PER_TASK, strict=False)
    tasks = [delayed(_checksum_files)(delayed(location, traverse=False), list(g)) for g in groups]
    return {
        name: value
        for found in stream_results(tasks, "Checking the store")
        for name, value in found
    }


def read_checksums(location: StoreLocation) -> Checksums:
    """Read the checksums that the import recorded."""
    filesystem, prefix = location.get_filesystem()
    with location.translate_read_errors(CHECKSUM_FILE):
        return dict(json.loads(filesystem.cat_file(prefix + CHECKSUM_FILE)))


def compute_digest(checksums: Checksums) -> str:
    """Combine the checksums of the chunks of `PACKED_ARRAYS` into the manifest's `digest`."""
    return _hash_lines(
        f"{name} {checksums[name][1]}"
        for array in PACKED_ARRAYS
        for name in sorted(checksums)
        if name.startswith(f"{array}/") and _is_chunk(name)
    )


def record_chunk_versions(location: StoreLocation, files: Mapping[str, str]) -> None:
    """Record the versions of the packed chunk `files`, unless the store is read-only."""
    if location.is_archive:
        return
    filesystem, prefix = location.get_filesystem()
    with contextlib.suppress(OSError, NotImplementedError, ValueError):
        filesystem.pipe_file(prefix + CHUNK_STAMP_FILE, _hash_by_chunk(files))
        filesystem.pipe_file(prefix + STAMP_FILE, _hash_listing(files))


def is_recorded(location: StoreLocation, files: Mapping[str, str]) -> bool:
    """Return whether `files` has the chunk versions that were last recorded."""
    filesystem, prefix = location.get_filesystem()
    with contextlib.suppress(FileNotFoundError):
        return filesystem.cat_file(prefix + STAMP_FILE) == _hash_listing(files)
    return False


def are_chunks_recorded(location: StoreLocation, chunk_numbers: Sequence[int]) -> bool:
    """Return whether some chunks of `PACKED_ARRAYS` are as last recorded, without a listing."""
    filesystem, prefix = location.get_filesystem()
    filesystem.invalidate_cache()
    names = (
        f"{array}/{n}{suffix}" for array, suffix in CHUNK_SUFFIXES.items() for n in chunk_numbers
    )
    try:
        files = {name: _format_version(filesystem.info(prefix + name)) for name in names}
        stamps = filesystem.cat_file(prefix + CHUNK_STAMP_FILE)
    except FileNotFoundError:
        return False
    return _hash_by_chunk(files) == b"".join(stamps[8 * n : 8 * n + 8] for n in chunk_numbers)


def _hash_by_chunk(files: Mapping[str, str]) -> bytes:
    """Hash the versions of `files` for each chunk number, in ascending order."""
    versions = defaultdict[int, str](str)
    for name, version in files.items():
        if match := re.fullmatch(r"\w+/(\d+)(\.0)*", name):
            versions[int(match[1])] += version
    return b"".join(xxh3_64_digest(versions[number].encode()) for number in sorted(versions))


def _is_chunk(name: str) -> bool:
    basename = name.rpartition("/")[2]
    return not basename.startswith(".") and basename != "zarr.json"


def _format_version(info: Mapping[str, Any]) -> str:
    version = repr([info.get(key) for key in ("size", "mtime", "ETag", "etag")])
    return version if "mtime" in info else version + str(info.get("created"))


def _find_files(filesystem: AbstractFileSystem, directory: str) -> dict[str, dict[str, Any]]:
    if not isinstance(filesystem, LocalFileSystem):
        entries = filesystem.find(directory, detail=True)
        return {path: info for path, info in entries.items() if info["type"] == "file"}
    # Every analysis lists the store, and this takes a third of the time of `find`.
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(directory) for name in names)
    return {path: {"size": (s := os.stat(path)).st_size, "mtime": s.st_mtime} for path in paths}


def _checksum_files(location: StoreLocation, names: list[str]) -> list[tuple[str, list[int]]]:
    filesystem, prefix = location.get_filesystem()
    checksums = []
    for name in names:
        with location.translate_read_errors(name):
            content = filesystem.cat_file(prefix + name)
        checksums.append((name, [len(content), zlib.crc32(content)]))
    return checksums


def _hash_listing(files: Mapping[str, str]) -> bytes:
    return _hash_lines(f"{name} {version}" for name, version in files.items()).encode()


def _hash_lines(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
