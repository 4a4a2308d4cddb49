"""Staging of a file or a Zarr store, which appears under its final name only when complete."""

import glob
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import batched
from pathlib import Path

from fsspec import AbstractFileSystem

from popstrat_dask.exceptions import InputError
from popstrat_dask.storage.filesystems import is_url, list_files, resolve_location
from popstrat_dask.storage.locks import FileLock, LockHeldError
from popstrat_dask.storage.permissions import copy_permissions, copy_tree_permissions
from popstrat_dask.typing import PathLike

STAGING_PREFIX = ".partial-"
_MAX_NAME_LENGTH = 100  # characters of the target's name in that of its staging directory
_COPY_BATCH_SIZE = 1000  # objects copied or deleted between two checks of the lock
# Without these a reader does not open a store, so they are deleted first and copied last.
_ROOT_METADATA = (".zattrs", ".zgroup", "zarr.json", ".zmetadata")


def validate_writable(path: PathLike) -> None:
    """Raise `InputError` if the file `path` cannot be written."""
    if is_url(path):
        resolve_location(path)
        return
    target = Path(path).expanduser()
    if target.is_dir():
        raise InputError(f"Cannot write {path}: it is a directory. Pass the path of a file.")
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no directory {target.parent}.")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: permission denied.")


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a local temporary path that becomes the file `path` if the block succeeds.

    The temporary path has the same suffix. Nest the blocks of files that belong together.

    Raises
    ------
    InputError
        If the directory is missing or the disk is full. An earlier file at `path` is then intact.
    """
    validate_writable(path)
    stage_file = _stage_remote_file if is_url(path) else _stage_local_file
    try:
        with stage_file(path) as temporary_path:
            yield temporary_path
    except OSError as error:
        if error.filename and Path(path).name[-_MAX_NAME_LENGTH:] not in str(error.filename):
            raise  # about another file, such as an input that the block reads
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise InputError(f"Cannot write {path}: {reason}.") from error


@contextmanager
def stage_zarr_store(url: str, validate_target: Callable[[str], None]) -> Iterator[str]:
    """Yield the location at which to build a store, and publish it if the block succeeds.

    `validate_target` must raise unless whatever is at `url` may be deleted. It is called before
    the block, and again before publication because another run may have finished meanwhile.
    """
    validate_target(url)
    filesystem, path = resolve_location(url)
    if "file" in filesystem.protocol:
        target = Path(path).resolve()
        with _make_staging_directory(target) as directory:
            yield str(directory / "store")
            validate_target(url)
            replace_directory(directory / "store", target, directory / "replaced")
        return
    # Below the store's own prefix, which may be all that a bucket policy allows.
    staging_name = STAGING_PREFIX + secrets.token_hex(4)
    staging_path = f"{path}/{staging_name}"
    try:
        yield f"{url}/{staging_name}"
        validate_target(url)
    except BaseException:
        with suppress(FileNotFoundError):
            filesystem.rm(staging_path, recursive=True)
        raise
    # If this fails, the staged objects stay and identify the target as an interrupted upload.
    replace_objects(filesystem, staging_path, path, kept_prefix=staging_path)
    filesystem.rm(staging_path, recursive=True)


def replace_directory(source: Path, target: Path, backup_path: Path) -> None:
    """Rename `source` to `target`, whose permissions it inherits and which moves to the backup."""
    with ExitStack() as rollback:
        if target.exists():
            copy_tree_permissions(target, source)
            target.rename(backup_path)
            rollback.callback(backup_path.rename, target)
        source.rename(target)
        rollback.pop_all()


def replace_objects(
    filesystem: AbstractFileSystem,
    source: str,
    target: str,
    kept_prefix: str,
    check_lock: Callable[[], None] = lambda: None,
) -> None:
    """Replace the store `target` by server-side copies from `source`. A rerun is safe.

    Objects whose paths start with `kept_prefix` are not deleted.
    """
    filesystem.invalidate_cache()
    old_paths = {
        path for path in list_files(filesystem, target) if not path.startswith(kept_prefix)
    }
    for batch in reversed(_split_into_batches(old_paths, target)):
        check_lock()
        filesystem.rm(batch)
    for batch in _split_into_batches(list_files(filesystem, source), source):
        check_lock()
        filesystem.copy(batch, [target + path.removeprefix(source) for path in batch])


def _split_into_batches(paths: set[str], store: str) -> list[list[str]]:
    """Return batches of the array files among `paths`, then one for each root metadata file."""
    metadata_paths = [path for name in _ROOT_METADATA if (path := f"{store}/{name}") in paths]
    batches = batched(sorted(paths.difference(metadata_paths)), _COPY_BATCH_SIZE, strict=False)
    return [*map(list, batches), *([path] for path in metadata_paths)]


@contextmanager
def _stage_local_file(location: PathLike) -> Iterator[Path]:
    path = Path(location).expanduser()
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        yield path
        return
    target = path.resolve()
    with _make_staging_directory(target.with_name(path.name)) as directory:
        temporary_path = directory / f"new-{path.name[-_MAX_NAME_LENGTH:]}"
        temporary_path.touch()
        yield temporary_path
        if target.exists():
            copy_permissions(target, temporary_path)
        temporary_path.replace(target)


@contextmanager
def _stage_remote_file(url: PathLike) -> Iterator[Path]:
    filesystem, target = resolve_location(url)
    if "file" in filesystem.protocol:
        with write_atomically(target) as temporary_path:
            yield temporary_path
        return
    with tempfile.TemporaryDirectory() as directory:
        temporary_path = Path(directory, Path(target).name)
        yield temporary_path
        filesystem.put_file(str(temporary_path), target)


@contextmanager
def _make_staging_directory(target: Path) -> Iterator[Path]:
    """Yield a private, locked sibling directory of `target`. Remove those of killed processes."""
    name = target.name[-_MAX_NAME_LENGTH:]
    for sibling in target.parent.glob(f"{STAGING_PREFIX}????????-{glob.escape(name)}"):
        with suppress(OSError, LockHeldError), FileLock(str(sibling)) as lock:
            if lock.acquire():
                shutil.rmtree(sibling)
    directory = target.with_name(f"{STAGING_PREFIX}{secrets.token_hex(4)}-{name}")
    try:
        with FileLock(str(directory), directory_mode=0o700) as lock:
            lock.acquire(blocking=True)
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
