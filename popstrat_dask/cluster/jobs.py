"""Workers in the jobs of Slurm, PBS, SGE or LSF, through dask-jobqueue."""

import copy
import logging
import math
import os
import secrets
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import Adaptive, Client, Scheduler, SchedulerPlugin, Security
from distributed.core import Status

from popstrat_dask.cluster.dashboard import LOOPBACK, configure_http
from popstrat_dask.cluster.settings_files import MALLOC_ENVIRONMENT, Jobs
from popstrat_dask.exceptions import InputError

_sigint_handler = signal.getsignal(signal.SIGINT)
import dask_jobqueue  # noqa: E402

# Importing it makes Ctrl-C exit with status 0, which a pipeline would treat as success.
signal.signal(signal.SIGINT, _sigint_handler)

CLUSTER_CLASSES: dict[str, Any] = {
    "slurm": dask_jobqueue.SLURMCluster,
    "pbs": dask_jobqueue.PBSCluster,
    "sge": dask_jobqueue.SGECluster,
    "lsf": dask_jobqueue.LSFCluster,
}
QUEUE_NOTICE_DELAY = 10  # seconds

logger = logging.getLogger("popstrat_dask")


@contextmanager
def run_jobs(settings: Jobs) -> Iterator[Client]:
    """Submit jobs, wait for the first worker, and cancel them all at the end."""
    program = CLUSTER_CLASSES[settings.kind].job_cls.submit_command
    if not shutil.which(program):
        raise InputError(
            f"There is no {program} on PATH, so {settings.kind} jobs cannot be submitted from "
            "here. Run this on the cluster, or use the cluster `local`."
        )
    with (
        _create_private_directory(settings.shared_folder) as directory,
        configure_http(settings.dashboard_port) as scheduler_options,
        create_cluster(settings, directory, scheduler_options) as cluster,
        closing(Client(cluster)) as client,
        dask.config.set({"popstrat.max-threads": settings.max_jobs * settings.cores}),
    ):
        cluster.adapt(
            Adaptive=JobScaler,
            minimum_jobs=settings.min_jobs,
            maximum_jobs=settings.max_jobs,
            target_duration="100ms",  # so that any backlog adds jobs
            wait_count=60,  # idle seconds before a job is cancelled, as queueing again is slow
            worker_key=lambda worker: _get_job_name(worker.name, settings.process_count),
        )
        notice_time = time.monotonic() + QUEUE_NOTICE_DELAY
        while not client.nthreads():
            jobs = list(cluster.workers.values())
            submit_errors = [job.submit_error for job in jobs if job.submit_error]
            if len(submit_errors) >= settings.min_jobs:
                raise InputError(f"{program} rejected the job: {submit_errors[0]}")
            if any(job.has_exited() for job in jobs):
                raise InputError(
                    f"A job ended before its workers reached {cluster.scheduler_address}. Its log "
                    f"in {settings.logs} has the cause; check `setup`, `python` and `interface`."
                )
            if time.monotonic() > notice_time:
                logger.warning("Waiting for the first %s job to start.", settings.kind)
                notice_time = math.inf
            time.sleep(0.2)
        yield client


def create_cluster(settings: Jobs, directory: Path, scheduler_options: dict[str, Any]) -> Any:
    """Start a scheduler with no job yet. Keys and the jobs' markers go in `directory`."""
    cluster_class = CLUSTER_CLASSES[settings.kind]
    account = "account" if settings.kind in ("slurm", "pbs") else "project"
    options: dict[str, Any] = {account: settings.account}
    if settings.kind == "sge":  # for which dask-jobqueue requests no memory by itself
        options["resource_spec"] = f"h_vmem={math.ceil(settings.memory / settings.cores / 2**20)}M"
    exports = {
        f"DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON__{name}": str(value)
        for name, value in MALLOC_ENVIRONMENT.items()
    }
    exports["DASK_DISTRIBUTED__WORKER__HTTP__ROUTES"] = "[]"
    exports["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = str(settings.dashboard_port is not None)
    try:
        return cluster_class(
            job_cls=_create_job_class(cluster_class.job_cls, directory),
            job_name="popstrat",
            cores=settings.cores,
            processes=settings.process_count,
            memory=settings.memory,
            walltime=settings.walltime,
            queue=settings.queue,
            interface=settings.interface,
            log_directory=settings.logs,
            job_extra_directives=settings.directives or None,
            job_script_prologue=[
                *(f"export {name}={shlex.quote(value)}" for name, value in exports.items()),
                *settings.setup,
            ],
            python=shlex.quote(os.path.expanduser(settings.python or sys.executable)),
            local_directory=settings.scratch and shlex.quote(os.path.expanduser(settings.scratch)),
            worker_extra_args=["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"],
            security=write_credentials(directory) if settings.tls else None,
            scheduler_options=scheduler_options,
            silence_logs=logging.CRITICAL,
            **options,
        )
    except (ValueError, RuntimeError) as error:  # such as an interface that does not exist
        raise InputError(f"The {settings.kind} cluster did not start. {error}") from error


class JobScaler(Adaptive, SchedulerPlugin):
    """Scale by whole jobs, and replace those that end, as at their wall time.

    Dask's own scaling counts a job that has exited as one that is still queued.
    """

    def __init__(self, cluster: Any, **options: Any) -> None:
        self.last_seen: dict[str, float] = {}
        # Consecutive jobs that are replaced although none of their workers connected.
        self.max_retries = dask.config.get("popstrat.job-retries", 10)
        self.retries = 0  # until a first worker connects
        self.process_count = len(cluster.new_spec.get("group", [""]))
        super().__init__(cluster, **options)
        cluster.scheduler.add_plugin(self)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        """Record the job of `worker` on connection, as it may exit before the next poll."""
        self.last_seen[_get_job_name(scheduler.workers[worker].name, self.process_count)] = (
            time.monotonic()
        )
        self.retries = self.max_retries

    async def safe_target(self) -> int:
        await self._remove_exited_jobs()
        return math.ceil(await super().safe_target() / self.process_count) * self.process_count

    async def _remove_exited_jobs(self) -> None:
        now = time.monotonic()
        self.last_seen |= {_get_job_name(name, self.process_count): now for name in self.observed}
        # A worker that was killed alone restarts within this timeout.
        timeout = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
        exited = [job for job, seen in self.last_seen.items() if now - seen > timeout]
        cluster: Any = self.cluster
        if self.retries > 0:
            unseen = {name: j for name, j in cluster.workers.items() if name not in self.last_seen}
            failed = [name for name, job in unseen.items() if job.submit_error or job.has_exited()]
            exited += failed
            self.retries -= len(failed)
            if self.retries <= 0:
                logger.warning(
                    "Jobs keep being rejected, or exiting before their workers connect. Further "
                    "ones that do so are not replaced; see their logs."
                )
        if exited:
            self.last_seen = {job: t for job, t in self.last_seen.items() if job not in exited}
            await cluster.scale_down(exited)


def _get_job_name(worker_name: Any, process_count: int) -> str:
    return worker_name.rpartition("-")[0] if process_count > 1 else worker_name


def _create_job_class(base: Any, directory: Path) -> type:
    class Job(base):
        """A job that quotes its key files, and reports whether it was rejected or has exited."""

        def __init__(self, *args: Any, security: Security | None = None, **options: Any) -> None:
            if security := copy.copy(security):
                for field in ("tls_ca_file", "tls_worker_cert", "tls_worker_key"):
                    setattr(security, field, shlex.quote(getattr(security, field)))
            self.submit_error = ""
            self.marker = directory / f"job-{secrets.token_hex(8)}"
            trap = f"trap {shlex.quote(shlex.join(['rm', '-f', str(self.marker)]))} EXIT"
            options["job_script_prologue"] = [trap, *options["job_script_prologue"]]
            super().__init__(*args, security=security, **options)

        async def start(self) -> None:
            self.marker.touch()
            try:
                await super().start()
            except (RuntimeError, ValueError) as error:
                self.status = Status.running  # so that Dask does not resubmit it forever
                self.submit_error = str(error).rpartition("stderr:")[2].strip() or str(error)

        def has_exited(self) -> bool:
            return not self.marker.exists()

        async def close(self) -> None:
            await super().close()
            self.status = Status.closed

    return Job


@contextmanager
def _create_private_directory(parent: str) -> Iterator[Path]:
    """Create a temporary directory in `parent` that only this user can access."""
    parent_path = Path(parent).expanduser().absolute()
    if not parent_path.is_dir():
        raise InputError(f"shared_folder must be an existing directory, got {parent_path}.")
    with tempfile.TemporaryDirectory(prefix=".popstrat-cluster-", dir=parent_path) as directory:
        yield Path(directory)


def write_credentials(directory: Path) -> Security:
    """Write temporary credentials into `directory`, for every role to use."""
    credentials = Security.temporary().get_tls_config_for_role("worker")
    for name in "cert", "key":
        (directory / name).touch(0o600)
        (directory / name).write_text(credentials[name])
    roles = ("client", "scheduler", "worker")
    files = {
        f"tls_{role}_{name}": str(directory / name) for role in roles for name in ("cert", "key")
    }
    return Security(require_encryption=True, tls_ca_file=str(directory / "cert"), **files)
