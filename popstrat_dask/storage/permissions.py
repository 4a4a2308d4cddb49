"""Copy the access permissions of a local file or directory to its replacement."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

METADATA_FILES = (".zgroup", "zarr.json")


def copy_permissions(source: Path, target: Path) -> None:
    """Apply the group, mode and ACL of `source` to `target`, which is about to replace it."""
    status = source.stat()
    with suppress(PermissionError):  # some file systems have no modes
        shutil.copystat(source, target)  # includes the ACL, which is an extended attribute
        os.utime(target)
    if target.stat().st_gid != status.st_gid:
        try:
            os.chown(target, -1, status.st_gid)
        except OSError:  # not a member, so another group must not inherit its access
            target.chmod(status.st_mode & 0o707)


def restrict_directory(directory: Path, store: Path) -> None:
    """Let only those users into the working `directory` who can read `store`."""
    copy_permissions(store, directory)
    mode = stat.S_IMODE(directory.stat().st_mode) | stat.S_IRWXU
    if metadata_file := _find_metadata_file(store):
        file_mode = metadata_file.stat().st_mode
        if not file_mode & stat.S_IRGRP:
            mode &= ~stat.S_IRWXG
        if not file_mode & stat.S_IROTH:
            mode &= ~stat.S_IRWXO
    with suppress(PermissionError):  # some file systems have no modes
        directory.chmod(mode)


def copy_tree_permissions(source: Path, target: Path) -> None:
    """Apply the permissions of a file or directory throughout its replacement.

    The files of a Zarr store get those of the old store's metadata file.
    """
    if not target.is_dir():
        copy_permissions(source, target)
        return
    old_file, new_file = _find_metadata_file(source), _find_metadata_file(target)
    # A store may have millions of files, and usually they have the right permissions already.
    if old_file and new_file and _get_access(old_file) != _get_access(new_file):
        for parent, _, names in target.walk():
            for path in {parent / name for name in names} - {new_file}:
                status = path.stat()
                copy_permissions(old_file, path)
                # Cache validation compares modification times.
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        copy_permissions(old_file, new_file)  # last, so that a rerun repeats the rest
    for parent, _, _ in target.walk():
        copy_permissions(source, parent)


def _find_metadata_file(store: Path) -> Path | None:
    return next((store / name for name in METADATA_FILES if (store / name).exists()), None)


def _get_access(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mode, status.st_gid
