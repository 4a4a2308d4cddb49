"""Save each task's result as a partition file, so that a killed run resumes from them.

Each call of `stream_with_checkpoints` has a private run directory,
``NAME.checkpoint/RANDOM.tasks``. It holds an empty file named after the fingerprint of the
analysis, and ``INDEX.partition`` for each finished task: a SHA-256 checksum, then the serialized
result.

Only the client creates the run directory, once ``popstrat.checkpoint-after`` has elapsed. A
worker writes its partition if it can; otherwise the client does, when it receives the result.
"""

import hashlib
import math
import os
import secrets
import shutil
import tempfile
import threading
import time
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import dask
from dask.base import tokenize
from dask.delayed import Delayed

from popstrat_dask.execution.graphs import map_result
from popstrat_dask.execution.scheduler import stream_results
from popstrat_dask.execution.serialization import deserialize_result, serialize_result
from popstrat_dask.results.run_summary import SummaryEntries
from popstrat_dask.storage.fingerprints import fingerprint_program
from popstrat_dask.typing import PathLike

RUN_SUFFIX = ".tasks"
PARTITION_SUFFIX = ".partition"
CHECKSUM_BYTES = 32


class Checkpoints:
    """The checkpoint directory of a `checkpoint` block, which a short run never creates."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.save_start_time = time.monotonic() + dask.config.get("popstrat.checkpoint-after", 5)
        self.resumed_count = 0

    @property
    def summary_entries(self) -> SummaryEntries:
        return {"tasks resumed from a checkpoint": self.resumed_count} if self.resumed_count else {}

    def remove_files(self) -> None:
        """Delete the run directories, and the checkpoint directory if it is then empty."""
        with suppress(OSError):
            for path in self.directory.glob(f"*{RUN_SUFFIX}"):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            self.directory.rmdir()

    def stop_saving(self, error: Exception) -> None:
        """Warn that a checkpoint cannot be written, and attempt no more."""
        self.save_start_time = math.inf
        warnings.warn(
            f"Cannot save progress in {self.directory}: {error}. The run continues, "
            "but if it is killed it will resume from this point.",
            stacklevel=1,
        )


_active_checkpoints: ContextVar[Checkpoints | None] = ContextVar("checkpoints", default=None)


@contextmanager
def checkpoint(name: PathLike) -> Iterator[Checkpoints]:
    """Let the scans and simulations of a `with` block resume after it is killed.

    Finished tasks are saved in the directory ``NAME.checkpoint``, from a few seconds into the
    block. Run the same code again to resume from them. They are used only for the same inputs
    and settings, and are deleted when the block ends without an error.

    Parameters
    ----------
    name
        Usually the path of the output. For a URL or a device, the directory is in
        ``~/.local/state/popstrat`` instead.

    Examples
    --------
    >>> with ps.checkpoint("hits.tsv"):  # doctest: +SKIP
    ...     ps.region_tests(cohort, "genes.bed", pheno=table, trait="status").to_csv("hits.tsv")
    """
    path = Path(name).expanduser()
    if "://" in os.fspath(name) or path.is_char_device() or path.is_fifo():
        state_directory = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        path = Path(state_directory, "popstrat", tokenize(os.fspath(name)))
    checkpoints = Checkpoints(Path(f"{os.path.abspath(path)}.checkpoint"))
    token = _active_checkpoints.set(checkpoints)
    try:
        yield checkpoints
    finally:
        _active_checkpoints.reset(token)
    checkpoints.remove_files()


def stream_with_checkpoints(
    tasks: Iterable[Delayed], description: str, total: int | None = None, *, key: Any
) -> Generator[Any]:
    """Yield results as `stream_results` does, but within `checkpoint` skip the tasks already saved.

    The results must be of the types that `serialize_result` accepts.

    Parameters
    ----------
    key
        Everything that determines the tasks and their results: arrays, frames, dataclasses,
        plain containers and objects with ``__dask_tokenize__``. It is hashed only if the
        checkpoint directory exists or is needed.
    """
    if isinstance(tasks, Sequence):
        total = len(tasks)
    if (checkpoints := _active_checkpoints.get()) is None:
        yield from stream_results(tasks, description, total)
        return
    run = _Run(checkpoints, (description, total, key))
    saved_paths = run.find_partitions()
    remaining_tasks = (
        map_result(task, _save_on_worker, run.get_partition_path(index))
        for index, task in enumerate(tasks)
        if index not in saved_paths
    )
    remaining_count = total and total - len(saved_paths)
    with (
        run.schedule_directory_creation(),
        closing(stream_results(remaining_tasks, description, remaining_count)) as outputs,
    ):
        for index in count():
            if path := saved_paths.get(index):
                if (content := _read_partition(path)) is None:
                    raise OSError(f"The checkpoint {path} changed during the run. Run it again.")
                checkpoints.resumed_count += 1
                yield deserialize_result(content)
            elif output := next(outputs, None):
                if not output.is_saved:
                    run.save_on_client(index, output.result)
                yield output.result
            else:
                return


class _TaskOutput(NamedTuple):
    result: Any
    is_saved: bool


class _Run:
    """The partitions of one call of `stream_with_checkpoints`."""

    def __init__(self, checkpoints: Checkpoints, key: Any) -> None:
        self.checkpoints = checkpoints
        self.key = key
        self.directory = checkpoints.directory / f"{secrets.token_hex(8)}{RUN_SUFFIX}"
        self.has_directory = False

    @cached_property
    def fingerprint(self) -> str:
        return tokenize(fingerprint_program(), self.key)

    def get_partition_path(self, index: int) -> Path:
        return self.directory / f"{index}{PARTITION_SUFFIX}"

    def find_partitions(self) -> dict[int, Path]:
        """Return the intact partitions of this user's earlier runs of the analysis, by index."""
        paths = {}
        with suppress(OSError):
            # Not `os.getuid`: some network file systems map the user to another ID.
            with tempfile.TemporaryFile(dir=self.checkpoints.directory) as probe:
                owner = os.fstat(probe.fileno()).st_uid
            for marker in self.checkpoints.directory.glob(f"*{RUN_SUFFIX}/{self.fingerprint}"):
                if marker.parent.lstat().st_uid == owner:
                    for path in marker.parent.glob(f"*{PARTITION_SUFFIX}"):
                        if path.stem.isdecimal() and _read_partition(path) is not None:
                            paths[int(path.stem)] = path
        return paths

    @contextmanager
    def schedule_directory_creation(self) -> Iterator[None]:
        """Create the run directory when saving is due, even if the client is then blocked."""
        delay = self.checkpoints.save_start_time - time.monotonic()
        if delay <= 0:
            self._create_directory()
            yield
            return
        timer = threading.Timer(min(delay, threading.TIMEOUT_MAX), self._create_directory)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def _create_directory(self) -> None:
        try:
            marker = self.directory / self.fingerprint
            self.checkpoints.directory.mkdir(0o700, parents=True, exist_ok=True)
            self.directory.mkdir(0o700)
            marker.touch(0o600)
            self.has_directory = True
        except OSError as error:
            self.checkpoints.stop_saving(error)

    def save_on_client(self, index: int, result: Any) -> None:
        if self.has_directory and self.checkpoints.save_start_time < math.inf:
            try:
                _write_partition(self.get_partition_path(index), result)
            except (OSError, TypeError) as error:
                self.checkpoints.stop_saving(error)


def _save_on_worker(result: Any, path: Path) -> _TaskOutput:
    try:
        _write_partition(path, result)
    except OSError, TypeError:
        return _TaskOutput(result, is_saved=False)
    return _TaskOutput(result, is_saved=True)


def _write_partition(path: Path, result: Any) -> None:
    """Write `result` atomically with mode 0600. Without a directory, fail before serializing."""
    descriptor, temporary_path = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            content = serialize_result(result)
            file.writelines([hashlib.sha256(content).digest(), content])
        os.replace(temporary_path, path)
    finally:
        Path(temporary_path).unlink(missing_ok=True)


def _read_partition(path: Path) -> bytes | None:
    """Return the serialized result in `path`, or None if it is unreadable or corrupt."""
    with suppress(OSError), open(path, "rb") as file:
        checksum = file.read(CHECKSUM_BYTES)
        content = file.read()
        if hashlib.sha256(content).digest() == checksum:
            return content
    return None
