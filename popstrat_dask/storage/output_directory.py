"""Directories of results, in which a run replaces only unchanged files of its earlier runs.

A JSON record in the directory has the digest of each such file.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from popstrat_dask.exceptions import InputError
from popstrat_dask.storage.filesystems import is_url
from popstrat_dask.storage.fingerprints import compute_digest
from popstrat_dask.storage.locks import lock_directory
from popstrat_dask.storage.permissions import copy_tree_permissions
from popstrat_dask.storage.staging import write_atomically
from popstrat_dask.storage.versions import validate_version
from popstrat_dask.typing import PathLike

WORKING_DIRECTORY = ".popstrat-work"


def resolve_output_directory(path: PathLike) -> Path:
    """Return the output directory `path`, which need not exist, with any ``~`` expanded."""
    directory = Path(path).expanduser()
    if is_url(path) or (directory.exists() and not directory.is_dir()):
        raise InputError(f"The output must be a local directory, got {path}.")
    return directory


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and exclude other runs. Its working directory is deleted on success."""
    working_directory = directory / WORKING_DIRECTORY
    working_directory.mkdir(0o700, parents=True, exist_ok=True)  # it stages private results too
    with lock_directory(LocalFileSystem(), str(working_directory), "run", str(directory)):
        yield
        shutil.rmtree(working_directory, ignore_errors=True)


def validate_ownership(
    path: Path, recorded_digest: str | None, get_digest: Callable[[Path], str] = compute_digest
) -> None:
    """Raise `InputError` unless the existing file or directory `path` has `recorded_digest`."""
    if recorded_digest is None:
        raise _make_conflict_error(path, "no earlier run of this kind wrote it")
    if get_digest(path) != recorded_digest:
        raise _make_conflict_error(path, "it has been changed since it was written")


def replace_files(
    directory: Path,
    old_names: Collection[str],
    new_files: Mapping[str, Path],
    write_record: Callable[[], None],
) -> None:
    """Replace `old_names` in the locked `directory` by the staged `new_files`, keyed by name.

    The record is written after the old files have moved out and before the new ones move in. So
    whenever a run is killed, it describes every file that is present, and runs never mix.
    """
    for name in new_files.keys() & old_names:
        copy_tree_permissions(directory / name, new_files[name])
    backup_directory = Path(tempfile.mkdtemp(dir=directory / WORKING_DIRECTORY))
    backups = {}
    try:
        for index, name in enumerate(old_names):
            backups[name] = shutil.move(directory / name, backup_directory / str(index))
        write_record()
    except Exception:  # not an interrupt, which may arrive after the record has been written
        for name, backup_path in backups.items():
            shutil.move(backup_path, directory / name)
        raise
    for name, path in new_files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        shutil.move(path, directory / name)
    shutil.rmtree(backup_directory, ignore_errors=True)


@contextmanager
def read_directory_record(path: Path, version_key: str, max_version: int) -> Iterator[Any]:
    """Yield the parsed record. A lookup that fails in the block means that it is invalid."""
    try:
        record = json.loads(path.read_bytes())
        validate_version(path, record[version_key], max_version)
        yield record
    except InputError:
        raise
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        reason = "it is damaged, or no earlier run of this kind wrote it"
        raise _make_conflict_error(path, reason) from None


def write_directory_record(path: Path, record: Mapping[str, Any]) -> None:
    """Replace the record atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(record, indent=1) + "\n")


@dataclass(frozen=True)
class OutputFileSet:
    """The files of a command whose every run replaces all that the previous one wrote.

    Attributes
    ----------
    record_name
        The name of the record.
    header
        The entries that distinguish such a record from any other file.
    version_key
        The entry of `header` that is the format version. Earlier versions are accepted too.
    names
        The relative path of every other file that a run may write.
    """

    record_name: str
    header: Mapping[str, Any]
    version_key: str
    names: Sequence[str]

    def validate_directory(self, directory: Path) -> None:
        """Raise `InputError` if a run would replace a file that no run wrote, or an edited one."""
        for parent in {(directory / name).parent for name in self.names}:
            if os.path.lexists(parent) and not parent.is_dir():
                raise _make_conflict_error(parent, "it is not a directory")
        digests = self._read_digests(directory / self.record_name)
        for name in self._list_existing(directory):
            validate_ownership(directory / name, digests.get(name))

    @contextmanager
    def stage_files(self, directory: Path, **metadata: Any) -> Iterator[Path]:
        """Yield a staging directory, whose files move to `directory` if the block succeeds."""
        self.validate_directory(directory)
        is_new = not directory.exists()
        try:
            with (
                lock_output_directory(directory),
                tempfile.TemporaryDirectory(dir=directory / WORKING_DIRECTORY) as staging_directory,
            ):
                yield Path(staging_directory)
                self._publish_files(Path(staging_directory), directory, metadata)
        finally:
            if is_new:
                with suppress(OSError):
                    directory.rmdir()  # only if the run left it empty

    def _publish_files(self, source: Path, directory: Path, metadata: Mapping[str, Any]) -> None:
        new_files = {name: source / name for name in self._list_existing(source)}
        digests = {name: compute_digest(path) for name, path in new_files.items()}
        record = {**self.header, **metadata, "files": digests}
        self.validate_directory(directory)
        replace_files(
            directory,
            self._list_existing(directory),
            new_files,
            lambda: write_directory_record(directory / self.record_name, record),
        )

    def _list_existing(self, directory: Path) -> list[str]:
        return [name for name in self.names if os.path.lexists(directory / name)]

    def _read_digests(self, path: Path) -> dict[str, str]:
        if not os.path.lexists(path):
            return {}
        with read_directory_record(path, self.version_key, self.header[self.version_key]) as record:
            for key in self.header.keys() - {self.version_key}:
                if record[key] != self.header[key]:
                    raise KeyError(key)
            return dict(record["files"])


def _make_conflict_error(path: Path, reason: str) -> InputError:
    return InputError(
        f"Cannot replace {path}: {reason}. Move or delete it, or choose another output directory."
    )
