"""Registration and timing of benchmark rows."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, NamedTuple

import benchmarks.rows
from popstrat_dask.cluster.connection import connect

REPEAT_TIMEOUT_SECONDS = 8  # no further repeat starts after this total time


@dataclass
class Trial:
    """One job, as popstrat and its peers run it.

    Attributes
    ----------
    call
        The Python call. It opens the store itself.
    command
        The arguments of `popstrat` for the same job, without `--threads`.
    peers
        By name, a command line; or a function that runs the peer and returns its seconds, for
        a peer that is timed internally or on a fraction of the job. The first word of a
        name is the program to find on PATH.
    check_agreement
        Called with the result of `call` after the peers have run. Asserts that the results agree,
        and returns a description of the agreement.
    work
        A function of `benchmarks.limits`, and one that counts its units (bytes, words or
        operations) in a direct implementation of the job.
    """

    call: Callable[[], Any]
    command: Sequence[Any] | None = None
    peers: dict[str, Sequence[Any] | Callable[[], float]] = field(default_factory=dict)
    check_agreement: Callable[[Any], str] | None = None
    work: tuple[Callable[[], float], Callable[[], float]] | None = None


class Row(NamedTuple):
    title: str
    target: float | None  # speedup over the fastest peer
    build_trial: Callable[[Any], Trial | None]  # from a Case; None where the row does not apply


ROWS: dict[str, Row] = {}


def register_row(title, target=None):
    """Register a function `benchmark_<name>`, from a `Case` to a `Trial`, as the row `<name>`."""

    def register_builder(build_trial):
        ROWS[build_trial.__name__.removeprefix("benchmark_")] = Row(title, target, build_trial)
        return build_trial

    return register_builder


def load_rows():
    for module in iter_modules(benchmarks.rows.__path__):
        import_module(f"benchmarks.rows.{module.name}")
    return ROWS


def format_flags(options):
    """Convert the keyword arguments `options` to command-line options."""
    return [x for name, value in options.items() for x in (f"--{name.replace('_', '-')}", value)]


def run_program(args, cwd=None):
    """Run a program to completion, and return its seconds and its peak memory in MB."""
    # Through GNU time, because a child's own peak would start from this process's.
    with tempfile.NamedTemporaryFile("r") as peak_file:
        command = ["time", "-f", "%M", "-o", peak_file.name, *map(str, args)]
        start = time.perf_counter()
        process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
        seconds = time.perf_counter() - start
        if process.returncode:
            raise RuntimeError(f"{args} failed:\n{(process.stdout + process.stderr)[-2000:]}")
        return seconds, int(peak_file.read()) / 1024


def measure_median(run, repeats):
    """Repeat `run`, which returns (seconds, MB). Return the median time and the peak memory."""
    runs = [run()]
    while len(runs) < repeats and sum(seconds for seconds, _ in runs) < REPEAT_TIMEOUT_SECONDS:
        runs.append(run())
    return statistics.median(seconds for seconds, _ in runs), max(mb for _, mb in runs)


def measure_trial(trial, case, repeats):
    """Time `trial` in this process. The first call is a warm-up, unless it is slow."""
    results = []

    def time_call():
        results.clear()
        start = time.perf_counter()
        results.append(trial.call())
        return time.perf_counter() - start, 0

    first_seconds = time_call()[0]
    record = {
        "call_s": first_seconds
        if first_seconds > 2 * REPEAT_TIMEOUT_SECONDS
        else measure_median(time_call, repeats)[0]
    }
    if trial.work and case.threads == 1:
        measure_rate, count_units = trial.work
        record["limit"] = measure_rate.__name__.removeprefix("measure_")
        record["limit_rate"] = measure_rate()
        record["limit_s"] = count_units() / record["limit_rate"]
    if trial.command:
        args = [sys.executable, "-m", "popstrat_dask", *trial.command, "--threads", case.threads]
        record["command_s"], record["command_mb"] = measure_median(
            lambda: run_program(args), repeats
        )
    peers = {
        name: measure_median(_build_runner(peer, case), repeats)
        for name, peer in trial.peers.items()
        if shutil.which(name.split()[0])
    }
    if peers:
        record["peer"] = min(peers, key=peers.get)
        record["peer_s"], record["peer_mb"] = peers[record["peer"]]
        record["ratio"] = record["peer_s"] / record["call_s"]
        record["command_ratio"] = record["peer_s"] / record.get("command_s", float("nan"))
    if missing_peers := set(trial.peers) - set(peers):
        record["agreement"] = f"not checked: {', '.join(sorted(missing_peers))} not on PATH"
    elif trial.check_agreement:
        record["agreement"] = trial.check_agreement(results[0])
    return record


def run_row(name, case, repeats):
    """Return the result record of the row `name`, or None if it does not apply to `case`."""
    title, target, build_trial = load_rows()[name]
    with connect(threads=case.threads):
        trial = build_trial(case)
        if trial is None:
            return None
        record = measure_trial(trial, case, repeats)
    label = {"row": name, "shape": case.name, "threads": case.threads}
    return label | record | {"target": target, "title": title}


def _build_runner(peer, case):
    if callable(peer):
        return lambda: (peer(), float("nan"))
    return lambda: run_program(peer, cwd=case.output_directory)
