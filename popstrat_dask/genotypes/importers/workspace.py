"""The working directory `STORE.importing`, where a store is built and from which it is published.

Work is keyed by fingerprints, so an import resumes only from results that are valid for it::

    popstrat-scans/  the records of each part of each input, by that input's fingerprint
    FINGERPRINT/     of all inputs and settings
        done/        metadata of each finished partition
        tmp/         files being written
        store/       the store, whose root metadata is written last
        old/         the replaced store, between two renames

One import at a time holds the directory's lock: see `storage.locks`.
"""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes import cache_validation, layout
from popstrat_dask.genotypes.location import StoreLocation
from popstrat_dask.storage.filesystems import list_files, resolve_location
from popstrat_dask.storage.locks import lock_directory
from popstrat_dask.storage.permissions import restrict_directory
from popstrat_dask.storage.staging import replace_directory, replace_objects
from popstrat_dask.typing import PathLike

SUFFIX = ".importing"
SCAN_DIRECTORY = "popstrat-scans"
WORK_ENTRY = re.compile(f"[0-9a-f]{{24,32}}|{SCAN_DIRECTORY}")
PUBLISHED_MARKER = "published"  # contains the manifest of the published store
UNFINISHED_MARKER = ".unfinished"  # marks a store that is still being copied to its target
ROOT_FILES = (".zmetadata", ".zgroup", "zarr.json")  # any of these lets a store open


class Workspace:
    """The work of one import. `fingerprint` is a hash of everything that determines the store."""

    def __init__(self, store: PathLike, fingerprint: str) -> None:
        self.url = os.fspath(store).rstrip("/") or "/"
        self.fs, self.target = resolve_location(self.url)
        self.is_local = isinstance(self.fs, LocalFileSystem)
        if (
            self.is_local
        ):  # a link keeps pointing at the store, and workers have other working directories
            self.url = self.target = os.path.realpath(self.target)
        if "/" not in self.target or (self.is_local and os.path.ismount(self.target)):
            raise InputError(f"{store} is a whole bucket or disk. Pass a store path within it.")
        self.directory = self.target + SUFFIX
        self.directory_url = self.url + SUFFIX
        self.build_directory = f"{self.directory}/{fingerprint}"
        self.store_url = f"{self.directory_url}/{fingerprint}/store"

    @contextlib.contextmanager
    def hold_lock(self) -> Iterator[Callable[[], None]]:
        """Exclude other imports. Yield a function that raises if the lock has been lost.

        After an error the working directory remains only if it has work to resume from.
        """
        self.fs.invalidate_cache()
        names = self._list_names(self.directory)
        if self.fs.isfile(self.directory) or any(
            not name.startswith(".") and not WORK_ENTRY.fullmatch(name) for name in names
        ):
            raise InputError(
                f"The import's working directory {self.directory_url} contains other files. "
                "Move them, or choose another name for the store."
            )
        with lock_directory(self.fs, self.directory, "import", self.url) as check_lock:
            try:
                yield check_lock
            except BaseException:
                with contextlib.suppress(Exception):  # report the original error
                    check_lock()
                    if not self._has_finished_work():
                        self.discard_work()
                raise

    def _has_finished_work(self) -> bool:
        # A scan's metadata file, which is written last, is the one without a suffix.
        return any("." not in name for name in self.list_directory("scan")) or any(
            self._list_names(f"{path}/done") for path in self._list_build_directories()
        )

    def _list_build_directories(self) -> set[str]:
        names = self._list_names(self.directory) - {SCAN_DIRECTORY}
        return {f"{self.directory}/{name}" for name in names if WORK_ENTRY.fullmatch(name)}

    def is_published(self) -> bool:
        """Whether this import published its store, and was interrupted during cleanup."""
        self.fs.invalidate_cache()
        if not self.fs.exists(f"{self.build_directory}/{PUBLISHED_MARKER}"):
            return False
        manifest = layout.read_manifest(StoreLocation(self.url))
        return manifest is not None and manifest == json.loads(self.read_file(PUBLISHED_MARKER))

    def prepare_directories(self, overwrite: bool) -> None:
        """Validate the target, and delete partitions built from other inputs or settings."""
        directories = self._list_build_directories()
        for directory in directories:
            if self.fs.exists(f"{directory}/old") and not self.fs.exists(self.target):
                os.rename(f"{directory}/old", self.target)  # killed between the two renames
        self.validate_target(overwrite)
        if self.is_local and os.path.exists(self.target):
            restrict_directory(Path(self.directory), Path(self.target))
        for directory in directories:
            if directory != self.build_directory or self._list_names(directory) & {
                "old",
                PUBLISHED_MARKER,
            }:
                with contextlib.suppress(FileNotFoundError):
                    self.fs.rm(directory, recursive=True)
        self.make_directories("scan", "done", "tmp", "store")

    def validate_target(self, overwrite: bool) -> None:
        """Raise `InputError` unless the target is empty, or is a store and `overwrite` is set."""
        self.fs.invalidate_cache()
        names = self._list_names(self.target)
        is_store = "call_genotype" in names and not names.isdisjoint(ROOT_FILES)
        if UNFINISHED_MARKER in names:
            return
        if not is_store and self._is_target_occupied():
            raise InputError(
                f"{self.url} exists and is not a VCF Zarr store, so it is never overwritten. "
                "Choose another name for the store."
            )
        if is_store and not overwrite:
            raise InputError(
                f"The store {self.url} exists already. Choose another name, or replace it with "
                "--overwrite (overwrite=True)."
            )

    def _is_target_occupied(self) -> bool:
        if self.fs.isfile(self.target):
            return True
        return bool(
            self._list_names(self.target) if self.is_local else list_files(self.fs, self.target)
        )

    def _list_names(self, directory: str) -> set[str]:
        paths = self.fs.ls(directory, detail=False) if self.fs.isdir(directory) else []
        return {path.rstrip("/").removeprefix(directory).lstrip("/") for path in paths} - {""}

    def _resolve_path(self, name: str) -> str:
        directory, separator, rest = name.partition("/")
        if directory == "scan":
            return f"{self.directory}/{SCAN_DIRECTORY}{separator}{rest}"
        return f"{self.build_directory}/{name}".rstrip("/")

    def make_directories(self, *names: str) -> None:
        """Create directories of the workspace. Object storage has none."""
        if self.is_local:
            for name in names:
                os.makedirs(self._resolve_path(name), exist_ok=True)

    def list_directory(self, directory: str) -> set[str]:
        """List the files of a subdirectory."""
        self.fs.invalidate_cache()
        return self._list_names(self._resolve_path(directory))

    def write_file(self, name: str, data: bytes) -> None:
        """Write a file atomically, as object storage does by itself."""
        if self.is_local:
            temporary = f"{self.build_directory}/tmp/{uuid.uuid4().hex}"
            self.fs.pipe_file(temporary, data)
            os.replace(temporary, self._resolve_path(name))
        else:
            self.fs.pipe_file(self._resolve_path(name), bytes(data))

    def read_file(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        """Read a file, or a range of its bytes."""
        return self.fs.cat_file(self._resolve_path(name), start=start, end=end)

    def remove_files(self, names: Iterable[str]) -> None:
        """Delete files of the workspace."""
        if paths := sorted(map(self._resolve_path, names)):
            self.fs.rm(paths)

    def publish_store(
        self, root_files: Mapping[str, object], check_lock: Callable[[], None]
    ) -> None:
        """Move the store to its target, with the `root_files` that make it open."""
        contents = {name: json.dumps(value).encode() for name, value in root_files.items()}
        check_lock()
        if self.is_local:
            for name, data in contents.items():
                self.write_file(f"store/{name}", data)
            replace_directory(
                Path(self.build_directory, "store"),
                Path(self.target),
                Path(self.build_directory, "old"),
            )
        else:
            self._publish_objects(contents, check_lock)
        self.write_file(
            PUBLISHED_MARKER, json.dumps(layout.read_manifest(StoreLocation(self.url))).encode()
        )

    def _publish_objects(
        self, root_files: dict[str, bytes], check_lock: Callable[[], None]
    ) -> None:
        """Copy within the storage service, which cannot rename. A rerun repeats this."""
        marker = f"{self.target}/{UNFINISHED_MARKER}"
        self.fs.pipe_file(marker, b"")
        replace_objects(self.fs, f"{self.build_directory}/store", self.target, marker, check_lock)
        check_lock()
        location = StoreLocation(self.url)
        versions = cache_validation.list_chunk_versions(location)  # copies have new versions
        cache_validation.record_chunk_versions(location, versions)
        for name, data in root_files.items():
            self.fs.pipe_file(f"{self.target}/{name}", data)
        self.fs.rm_file(marker)

    def discard_work(self) -> None:
        """Delete all work. The marker of a published store goes last."""
        paths = [
            self._resolve_path(name)
            for name in {"scan", *self.list_directory("")} - {PUBLISHED_MARKER}
        ]
        for path in [*paths, *self._list_build_directories()]:
            for _ in range(3):  # after an error, tasks that were running may still add files
                with contextlib.suppress(OSError):
                    self.fs.rm(path, recursive=True)
                    break
