import sys

import psutil
import pytest

from popstrat_dask.exceptions import InputError
from popstrat_dask.execution import memory
from popstrat_dask.execution.memory import read_cgroup_limits, require_memory
from tests.helpers import run_external_program

SLURM_JOB = "slurm/uid_1000/job_7"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param(
            f"0::/{SLURM_JOB}/step_0/task_0",
            {
                f"{SLURM_JOB}/step_0/task_0/memory.max": "max",
                f"{SLURM_JOB}/memory.max": 4000,
                "slurm/memory.high": 9000,
                "slurm/uid_1000/job_8/memory.max": 1,
            },
            [4000, 9000],
            id="v2 under Slurm",
        ),
        pytest.param(
            f"5:cpu,cpuacct:/other\n4:memory:/{SLURM_JOB}/step_0\n0::/",
            {
                f"memory/{SLURM_JOB}/memory.limit_in_bytes": 4000,
                "memory/other/memory.limit_in_bytes": 1,
            },
            [4000],
            id="v1 under Slurm",
        ),
        pytest.param("0::/", {"memory.max": 4000}, [4000], id="v2 container"),
        pytest.param(
            "4:memory:/docker/a:b",
            {"memory/memory.limit_in_bytes": 4000},
            [4000],
            id="v1 container",
        ),
        pytest.param("0::/user.slice", {"user.slice/memory.max": "max"}, [], id="no limit"),
    ],
)
def test_cgroup_limits_include_ancestors(tmp_path, membership, files, expected):
    contents = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (contents | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert read_cgroup_limits(tmp_path) == expected


def test_system_without_cgroups_has_no_cgroup_limit(tmp_path):
    assert read_cgroup_limits(tmp_path) == []


def test_smallest_limit_is_enforced(monkeypatch):
    monkeypatch.setattr(memory, "read_cgroup_limits", lambda: [2**62, 2**30])
    with pytest.raises(InputError, match=r"It needs 1\.0 GiB .*\(cgroup limit: 1\.0 GiB\)\. Stop"):
        require_memory(2**30, "It", "Stop.")


def test_physical_memory_is_enforced():
    with pytest.raises(InputError, match="It needs"):
        require_memory(psutil.virtual_memory().total, "It", "Stop.")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces both limits")
@pytest.mark.parametrize(("limit", "name"), [("AS", "ulimit -v"), ("DATA", "ulimit -d")])
def test_resource_limit_counts_current_usage(limit, name):
    code = f"""
import mmap, resource
from popstrat_dask.execution.memory import require_memory
resource.setrlimit(resource.RLIMIT_{limit}, (2**30, resource.RLIM_INFINITY))
buffers = []
for attempt in "First", "Second":
    try:
        require_memory(600 * 2**20, attempt, "")
    except ValueError as error:
        print(error)
    else:
        buffers.append(mmap.mmap(-1, 600 * 2**20, mmap.MAP_PRIVATE))
"""
    output = run_external_program(sys.executable, "-c", code)
    assert output.startswith("Second needs 600 MiB")
    assert f"({name}: 1.0 GiB)" in output
