"""Check an allocation against the memory limits of this process."""

import resource
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from popstrat_dask.exceptions import InsufficientMemoryError

MIN_CHECKED_BYTES = 2**24  # smaller allocations do not justify the system calls
USABLE_FRACTION = 0.9  # of a limit; the remainder is for allocations that no caller estimates


class MemoryLimit(NamedTuple):
    """A limit, and this process's usage as that limit counts it."""

    name: str
    limit_bytes: int
    used_bytes: int

    @property
    def available_bytes(self) -> int:
        return max(0, int(USABLE_FRACTION * self.limit_bytes) - self.used_bytes)


def require_memory(n_bytes: int, what: str, advice: str) -> None:
    """Raise `InsufficientMemoryError` unless this process can allocate `n_bytes` more.

    `what` is the subject of the message, and `advice` is its last sentence.
    """
    if n_bytes < MIN_CHECKED_BYTES:
        return
    limit = min(get_memory_limits(), key=lambda limit: limit.available_bytes)
    if n_bytes > limit.available_bytes:
        raise InsufficientMemoryError(
            f"{what} needs {_format_size(n_bytes)} of memory, but only "
            f"{_format_size(limit.available_bytes)} is available ({limit.name}: "
            f"{_format_size(limit.limit_bytes)}). {advice}"
        )


def get_memory_limits() -> list[MemoryLimit]:
    """Return physical memory, and each cgroup limit and resource limit that is set."""
    usage = psutil.Process().memory_info()
    # File-backed pages are reclaimable. Only Linux reports `shared` and `data`.
    resident_bytes = usage.rss - getattr(usage, "shared", 0)
    limits = [MemoryLimit("physical memory", psutil.virtual_memory().total, resident_bytes)]
    for limit_bytes in read_cgroup_limits():
        limits.append(MemoryLimit("cgroup limit", limit_bytes, resident_bytes))
    for name, resource_id, used_bytes in [
        ("ulimit -v", resource.RLIMIT_AS, usage.vms),
        ("ulimit -d", resource.RLIMIT_DATA, getattr(usage, "data", resident_bytes)),
    ]:
        soft_limit, _ = resource.getrlimit(resource_id)
        if soft_limit != resource.RLIM_INFINITY:
            limits.append(MemoryLimit(name, soft_limit, used_bytes))
    return limits


def read_cgroup_limits(root: Path = Path("/")) -> list[int]:
    """Return the memory limits, in bytes, of this process's cgroups and all their ancestors.

    Slurm sets the limit on the job's cgroup, several levels above the task's. A container mounts
    its own cgroup as the top of the hierarchy, so the lower levels may not exist.
    """
    membership_file = root / "proc/self/cgroup"
    if not membership_file.exists():
        return []
    limits = []
    for line in membership_file.read_text().splitlines():
        _, controllers, cgroup_name = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount_point, file_names = "sys/fs/cgroup", ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            mount_point, file_names = "sys/fs/cgroup/memory", ["memory.limit_in_bytes"]
        else:
            continue
        cgroup = Path(cgroup_name.lstrip("/"))
        for directory in [cgroup, *cgroup.parents]:
            for file_name in file_names:
                with suppress(OSError, ValueError):  # no such file, or "max" for no limit
                    limits.append(int((root / mount_point / directory / file_name).read_text()))
    return limits


def _format_size(n_bytes: int) -> str:
    if n_bytes < 2**30:
        return f"{n_bytes / 2**20:,.0f} MiB"
    return f"{n_bytes / 2**30:,.1f} GiB"
