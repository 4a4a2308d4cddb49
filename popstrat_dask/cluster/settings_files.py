"""Parse `--cluster`: a scheduler's address, a YAML file, or the name of a built-in file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

import yaml
from dask.utils import format_bytes, parse_bytes
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FilePath,
    ValidationError,
    model_validator,
)

from popstrat_dask.exceptions import InputError, quote_values, require_choice
from popstrat_dask.typing import PathLike

MIN_WORKER_BYTES = 500 * 10**6  # bytes; a worker needs about half of this before its first task
# Dask's workers return all but the smallest arrays to the system at once, and so fault in every
# page of every temporary. With these, up to 128 MiB is kept for reuse.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": 2**25, "MALLOC_TRIM_THRESHOLD_": 2**27}


def _create_pattern_validator(pattern: str, expected: str) -> AfterValidator:
    def validate_text(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}")
        return text

    return AfterValidator(validate_text)


def _parse_size(size: Any) -> int:
    if not re.fullmatch(r"(?i)[\d.]+ ?[kmgt]i?b?", str(size)):
        raise ValueError("expected a size with its unit, such as 8GB")
    return parse_bytes(size)


# A batch system's directives have no quoting in common, so their values must need none.
Word = Annotated[
    str,
    _create_pattern_validator(r"[\w.,:@/+=][\w.,:@/+=-]*", "one word, without spaces or quotes"),
]
Line = Annotated[str, _create_pattern_validator(r"[^\r\n]+", "one line")]
Memory = Annotated[int, BeforeValidator(_parse_size)]
Count = Annotated[int, Field(ge=1, le=10_000)]
Address = Annotated[
    str,
    _create_pattern_validator(
        r"((tcp|tls)://)?([\w.-]+|\[[\w:]+\]):\d{1,5}/?", "tcp:// or tls://HOST:PORT"
    ),
]
ExpandUser = BeforeValidator(lambda path: os.path.expanduser(str(path)))


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Local(Settings):
    """Worker processes on this machine."""

    workers: Count | None = None
    threads_per_worker: Count = 1
    memory: Memory | None = Field(None, ge=MIN_WORKER_BYTES)  # for each worker
    scratch: Line | None = None
    tls: bool = True
    dashboard_port: int | None = Field(None, ge=0, le=65535)


class Jobs(Settings):
    """Workers in the jobs of a batch system."""

    kind: Literal["slurm", "pbs", "sge", "lsf"]
    cores: Count
    memory: Memory  # for each job
    walltime: Annotated[
        str, _create_pattern_validator(r"(\d+-)?\d+(:\d+){0,2}", "a time such as 04:00:00")
    ]
    threads_per_worker: Count = 1
    min_jobs: Count = 1
    max_jobs: Count = 10
    queue: Word | None = None
    account: Word | None = None
    interface: Word | None = None
    directives: list[Line] = []
    setup: list[Line] = Field([], repr=False)
    python: Line | None = None
    scratch: Line | None = None
    logs: Word = "popstrat-logs"
    shared_folder: Line = "~"
    tls: bool = True
    dashboard_port: int | None = Field(None, ge=0, le=65535)

    @property
    def process_count(self) -> int:
        return self.cores // self.threads_per_worker

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.min_jobs > self.max_jobs:
            raise ValueError(
                f"min_jobs ({self.min_jobs}) must not exceed max_jobs ({self.max_jobs})"
            )
        if self.cores % self.threads_per_worker:
            raise ValueError(
                f"cores ({self.cores}) must be a multiple of threads_per_worker "
                f"({self.threads_per_worker})"
            )
        if self.memory < MIN_WORKER_BYTES * self.process_count:
            raise ValueError(
                f"memory is for a whole job, and leaves each of its {self.process_count} workers "
                f"only {format_bytes(self.memory // self.process_count)}; allow each 2GB or more"
            )
        if self.kind == "lsf" and not re.fullmatch(r"\d+(:\d+)?", self.walltime):
            raise ValueError("LSF takes walltime as hours:minutes, such as 04:00")
        return self


class Gateway(Settings):
    """A cluster from Dask Gateway, which takes its login from Dask's own configuration."""

    address: (
        Annotated[str, _create_pattern_validator(r"https?://[^\s@?]+", "a URL without a login")]
        | None
    ) = None
    min_workers: Count = 1
    max_workers: Count = 10
    options: dict[str, Any] = Field({}, repr=False)

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.min_workers > self.max_workers:
            raise ValueError(
                f"min_workers ({self.min_workers}) must not exceed max_workers ({self.max_workers})"
            )
        return self


class Certificates(Settings):
    ca: Annotated[FilePath, ExpandUser]
    cert: Annotated[FilePath, ExpandUser]
    key: Annotated[FilePath, ExpandUser]


class Scheduler(Settings):
    """A cluster that is already running."""

    address: Address
    tls: Certificates | None = None

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.tls and not self.address.startswith("tls://"):
            raise ValueError("with tls files, the address must start with tls://")
        return self


Cluster: TypeAlias = Local | Jobs | Gateway | Scheduler
ClusterLike: TypeAlias = PathLike | Mapping[str, Any]
KINDS: dict[str, type[Cluster]] = {
    "local": Local,
    **dict.fromkeys(("slurm", "pbs", "sge", "lsf"), Jobs),
    "gateway": Gateway,
    "scheduler": Scheduler,
}


class _Loader(yaml.SafeLoader):
    """Load 4:00:00 and 007 as strings. YAML would parse them as integers in base 60 and 8."""

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if re.fullmatch(r"0|-?[1-9]\d*", node.value) else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


def list_builtin_files() -> dict[str, Path]:
    """Return the paths of the built-in cluster files, by name."""
    directory = Path(__file__).parents[1] / "conf" / "clusters"
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def read_cluster(source: ClusterLike) -> Cluster:
    """Return the validated settings for `source`: a mapping, a file or an address."""
    if isinstance(source, Mapping):
        return _validate_settings(source, "The cluster's settings")
    name = os.fspath(source)
    path = Path(name).expanduser()
    if not os.path.isfile(path):
        if "://" in name or re.search(r":\d+$", name):
            return _validate_settings({"kind": "scheduler", "address": name}, "The cluster")
        if name not in list_builtin_files():
            raise InputError(
                f"The cluster {name!r} is not a file, an address such as tcp://host:8786, or one "
                f"of {quote_values(list_builtin_files(), 10)}."
            )
        path = list_builtin_files()[name]
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        # YAML's own message quotes the line, which may contain a secret.
        mark = getattr(error, "problem_mark", None)
        location = f" at line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else ""
        raise InputError(f"The cluster file {path} is not valid YAML{location}.") from None
    return _validate_settings(content, f"The cluster file {path}")


def _validate_settings(content: Any, origin: str) -> Cluster:
    if not isinstance(content, Mapping) or "kind" not in content:
        raise InputError(
            f"{origin} must have a line `kind:`, with one of {quote_values(KINDS, 10)}."
        )
    kind = require_choice("kind of cluster", str(content["kind"]).lower(), KINDS)
    model = KINDS[kind]
    values = {str(name): value for name, value in content.items() if value is not None}
    for name in values:
        require_choice(f"setting of a {kind} cluster", name, {"kind": 0} | model.model_fields)
    del values["kind"]
    try:
        return model.model_validate(values | {"kind": kind} if model is Jobs else values)
    except ValidationError as error:
        # Values are omitted, as a line of `setup` may contain a secret.
        problems = [
            ": ".join([*map(str, detail["loc"]), detail["msg"].removeprefix("Value error, ")])
            for detail in error.errors()
        ]
        raise InputError(f"{origin} cannot be used. {'. '.join(problems)}.") from None
