import os
import stat
from contextlib import suppress
from itertools import islice

import dask
import numpy as np
import pandas as pd
import pytest
from dask import delayed
from distributed import Client
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import popstrat_dask as ps
from popstrat_dask.execution import checkpoints
from popstrat_dask.execution.checkpoints import stream_with_checkpoints
from tests.execution.processes import wait_until

TASK_COUNT = 8
INDICES = list(range(TASK_COUNT))
SQUARES = [i * i for i in INDICES]


@pytest.fixture(autouse=True)
def save_immediately(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with dask.config.set({"popstrat.checkpoint-after": 0}), ps.connect(threads=1):
        yield


def compute_squares(out, stop=None, key="inputs"):
    """Return the results and the indices of the tasks that ran. Fail after `stop` results."""
    executed, results = [], []
    square = delayed(lambda i: executed.append(i) or i * i)
    with suppress(KeyboardInterrupt), ps.checkpoint(out):
        results += islice(
            stream_with_checkpoints(map(square, INDICES), "Squaring", TASK_COUNT, key=key), stop
        )
        if stop is not None:
            raise KeyboardInterrupt
    return results, executed


def list_partitions(directory):
    return sorted(directory.glob("*.checkpoint/*/*.partition"))


def test_each_run_resumes_and_success_removes_checkpoint(tmp_path):
    out = tmp_path / "out.tsv"
    assert compute_squares(out, stop=3) == (SQUARES[:3], [0, 1, 2])
    assert compute_squares(out, stop=5) == (SQUARES[:5], [3, 4])
    assert len(list_partitions(tmp_path)) == 5
    for path in tmp_path.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    assert compute_squares(out) == (SQUARES, [5, 6, 7])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("delay", [600, 1e9])
def test_short_run_writes_and_hashes_nothing(tmp_path, delay):
    class Unhashable:
        def __dask_tokenize__(self):
            raise AssertionError

    with dask.config.set({"popstrat.checkpoint-after": delay}):
        assert compute_squares(tmp_path / "out", stop=3, key=Unhashable())[0] == SQUARES[:3]
    assert not list(tmp_path.iterdir())


def test_task_submitted_before_delay_is_saved_without_reaching_client(tmp_path):
    def wait_for_directory():
        return bool(wait_until(lambda: list(tmp_path.glob("out.checkpoint/*")), timeout=20))

    tasks = [delayed(wait_for_directory)(), delayed(divmod)(1, 0)]
    with (
        dask.config.set({"popstrat.checkpoint-after": 0.2, "num_workers": 2}),
        pytest.raises(ZeroDivisionError),
        ps.checkpoint(tmp_path / "out"),
    ):
        next(stream_with_checkpoints(tasks, "Waiting", key=0))
    assert [path.name for path in list_partitions(tmp_path)] == ["0.partition"]


@pytest.mark.parametrize("is_reachable", [True, False])
def test_worker_writes_partition_or_else_client(two_workers, tmp_path, monkeypatch, is_reachable):
    client_writes = []
    write_partition = checkpoints._write_partition

    def record_write(path, result):
        client_writes.append(result)
        write_partition(path, result)

    monkeypatch.setattr(checkpoints, "_write_partition", record_write)  # not in the workers
    monkeypatch.chdir(tmp_path)
    if not is_reachable and not os.path.exists("/proc/self/cwd"):
        pytest.skip("needs a path that differs between processes")
    out = tmp_path / "out" if is_reachable else "/proc/self/cwd/out"
    with Client(two_workers):
        compute_squares(out, stop=TASK_COUNT)
    assert client_writes == ([] if is_reachable else SQUARES)
    assert compute_squares(tmp_path / "out") == (SQUARES, [])


@pytest.mark.parametrize("changed", [0, 1, 2, None])
def test_changed_inputs_invalidate_partitions(tmp_path, changed):
    def build_key(change):
        y = np.zeros(100_000)
        y[54_321] = change == 0
        return y, pd.DataFrame({"iid": ["a", "bc" if change == 1 else "b"]}), {"seed": change == 2}

    compute_squares(tmp_path / "out", stop=TASK_COUNT, key=build_key(None))
    _, executed = compute_squares(tmp_path / "out", key=build_key(changed))
    assert executed == ([] if changed is None else INDICES)


def test_changed_program_invalidates_partitions(tmp_path, monkeypatch):
    compute_squares(tmp_path / "out", stop=TASK_COUNT)
    monkeypatch.setattr(checkpoints, "fingerprint_program", lambda: "newer")
    assert compute_squares(tmp_path / "out") == (SQUARES, INDICES)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.sampled_from(INDICES), st.floats(0, 1, exclude_max=True), st.booleans())
def test_only_corrupt_partition_is_recomputed(tmp_path, index, fraction, is_truncated):
    compute_squares(tmp_path / "out", stop=TASK_COUNT)
    path = list_partitions(tmp_path)[index]
    content = bytearray(path.read_bytes())
    offset = int(fraction * len(content))
    content[offset] ^= 128
    path.write_bytes(content[:offset] if is_truncated else content)
    assert compute_squares(tmp_path / "out") == (SQUARES, [index])


def test_partitions_of_another_user_are_ignored(tmp_path, monkeypatch):
    def lstat_as_other_user(path):
        fields = list(os.lstat(path))
        fields[stat.ST_UID] += 1
        return os.stat_result(fields)

    compute_squares(tmp_path / "out", stop=TASK_COUNT)
    monkeypatch.setattr(type(tmp_path), "lstat", lstat_as_other_user)
    assert compute_squares(tmp_path / "out") == (SQUARES, INDICES)


def test_result_is_saved_before_caller_can_modify_it(tmp_path):
    def resume_results():
        return stream_with_checkpoints([delayed(np.ones)(2), delayed(np.ones)(2)], "Work", key=0)

    with suppress(KeyError), ps.checkpoint(tmp_path / "out"):
        next(resume_results())[:] = 7
        raise KeyError
    with ps.checkpoint(tmp_path / "out") as saved:
        assert np.array_equal(list(resume_results()), np.ones((2, 2)))
    assert saved.summary_entries == {"tasks resumed from a checkpoint": 1}


def test_run_continues_if_checkpoint_is_unwritable(tmp_path):
    (tmp_path / "out.checkpoint").write_text("user data")
    with pytest.warns(UserWarning, match="Cannot save progress") as caught:
        assert compute_squares(tmp_path / "out")[0] == SQUARES
    assert len(caught) == 1
    assert (tmp_path / "out.checkpoint").read_text() == "user data"


@pytest.mark.parametrize("out", ["s3://bucket/hits.tsv", "/dev/null"])
def test_url_or_device_has_checkpoint_in_state_directory(tmp_path, out):
    compute_squares(out, stop=3)
    assert len(list(tmp_path.glob("state/popstrat/*.checkpoint"))) == 1
    assert compute_squares(out) == (SQUARES, [3, 4, 5, 6, 7])
