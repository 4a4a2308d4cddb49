"""Mutual exclusion between writers of one output. No lock outlives a killed process for long."""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

import dask
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from popstrat_dask.exceptions import InputError

LOCK_FILE = ".popstrat-import"
LEASE_DIRECTORY = ".leases"
HEARTBEAT_SUFFIX = ".heartbeat"
DEFAULT_LEASE_TIMEOUT = 30  # seconds
HEARTBEATS_PER_TIMEOUT = 15


class LockHeldError(Exception):
    """Another process holds the lock."""


class FileLock:
    """An flock in `directory`, which the kernel releases when the process exits."""

    def __init__(self, directory: str, directory_mode: int = 0o777) -> None:
        self.path = f"{directory}/{LOCK_FILE}"
        self.directory_mode = directory_mode
        self.descriptor: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.release()

    def acquire(self, blocking: bool = False) -> bool:
        """Create the directory and lock it. Return False if the file system lacks flock."""
        while not self.is_held():
            self.release()
            os.makedirs(os.path.dirname(self.path), self.directory_mode, exist_ok=True)
            try:
                self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            except FileNotFoundError:
                if os.path.islink(self.path):
                    raise
                continue  # the previous holder has just removed the directory
            try:
                fcntl.flock(self.descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
            except BlockingIOError:
                self._close_descriptor()
                raise LockHeldError from None
            except OSError:
                self.release()
                return False
        return True

    def is_held(self) -> bool:
        """Whether the locked file is still the one at `path`."""
        if self.descriptor is None:
            return False
        try:
            return os.path.samestat(os.fstat(self.descriptor), os.stat(self.path))
        except FileNotFoundError:
            return False

    def release(self) -> None:
        """Remove the lock file and unlock it."""
        try:
            if self.is_held():
                os.unlink(self.path)
        finally:
            self._close_descriptor()

    def _close_descriptor(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None


class Lease:
    """A lock for storage without flock: a claim file, and a heartbeat file that a thread rewrites.

    Each process writes its claim and then lists the others, so of any two at least one sees the
    other. It revokes a claim whose heartbeat does not change for `timeout` seconds. This needs
    neither conditional writes nor synchronized clocks.
    """

    def __init__(self, fs: AbstractFileSystem, directory: str) -> None:
        self.fs, self.directory = fs, f"{directory}/{LEASE_DIRECTORY}"
        self.claim = f"{self.directory}/{time.time_ns()}-{uuid.uuid4().hex}"
        self.timeout = dask.config.get("popstrat.lease-timeout", DEFAULT_LEASE_TIMEOUT)
        self.interval = self.timeout / HEARTBEATS_PER_TIMEOUT
        self.stop_event = threading.Event()
        self.thread = threading.Thread(target=self._send_heartbeats, daemon=True)

    def acquire(self) -> None:
        """Take the lease, waiting up to `timeout` seconds for that of a killed process."""
        if isinstance(self.fs, LocalFileSystem):
            os.makedirs(self.directory, exist_ok=True)
        self.fs.pipe_file(self.claim, b"")
        self.thread.start()
        try:
            self._wait_for_other_claims()
        except BaseException:
            self.release()
            raise

    def is_held(self) -> bool:
        """Whether no other process has revoked the claim."""
        return self.claim in self._list_claims()

    def release(self) -> None:
        """Stop the heartbeat and remove the claim."""
        self.stop_event.set()
        self.thread.join()
        with suppress(Exception):  # if the storage is unreachable, the claim expires
            self._remove_claim(self.claim)
            if isinstance(self.fs, LocalFileSystem):
                os.rmdir(self.directory)

    def _wait_for_other_claims(self) -> None:
        heartbeats = {
            claim: self._read_heartbeat(claim) for claim in self._list_claims() - {self.claim}
        }
        deadline = time.monotonic() + self.timeout
        while claims := self._list_claims().intersection(heartbeats):
            timed_out = time.monotonic() > deadline
            for claim in claims:
                is_alive = self._read_heartbeat(claim) != heartbeats[claim]
                # Of two processes that wait for each other, the later claim withdraws.
                if is_alive and (claim < self.claim or timed_out):
                    raise LockHeldError
                if timed_out:
                    self._remove_claim(claim)
            if timed_out:
                return
            time.sleep(self.interval)

    def _list_claims(self) -> set[str]:
        self.fs.invalidate_cache()
        return {
            path for path in self.fs.find(self.directory) if not path.endswith(HEARTBEAT_SUFFIX)
        }

    def _read_heartbeat(self, claim: str) -> bytes | None:
        try:
            return self.fs.cat_file(claim + HEARTBEAT_SUFFIX)
        except FileNotFoundError:
            return None

    def _send_heartbeats(self) -> None:
        while not self.stop_event.wait(self.interval):
            with suppress(Exception):  # retried after the next interval
                self.fs.pipe_file(self.claim + HEARTBEAT_SUFFIX, uuid.uuid4().bytes)

    def _remove_claim(self, claim: str) -> None:
        for path in (claim + HEARTBEAT_SUFFIX, claim):
            with suppress(FileNotFoundError):
                self.fs.rm_file(path)


def acquire_lock(fs: AbstractFileSystem, directory: str) -> FileLock | Lease:
    """Lock `directory`, or raise `LockHeldError`."""
    if isinstance(fs, LocalFileSystem) and (file_lock := FileLock(directory)).acquire():
        return file_lock
    lease = Lease(fs, directory)
    lease.acquire()
    return lease


@contextmanager
def lock_directory(
    fs: AbstractFileSystem, directory: str, operation: str, output: str
) -> Iterator[Callable[[], None]]:
    """Lock a working `directory`, which is removed afterwards if it is empty.

    Yield a function that raises `InputError` if the lock has been lost. Messages name the
    `operation`, such as "import", and its `output`.
    """
    try:
        lock = acquire_lock(fs, directory)
    except LockHeldError:
        raise InputError(
            f"Another {operation} is writing to {output}. Wait until it has finished, or choose "
            "another output."
        ) from None

    def check_lock() -> None:
        if not lock.is_held():
            raise InputError(
                f"This {operation} lost its lock on {output}: another {operation} took over, or "
                f"{directory} was deleted. Run it again if the output is still missing."
            )

    try:
        yield check_lock
    finally:
        lock.release()
        if isinstance(fs, LocalFileSystem):
            with suppress(OSError):  # it is not empty
                os.rmdir(directory)
