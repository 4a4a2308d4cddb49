"""The on-disk kernel cache, in subprocesses on a copy of its modules with one small kernel."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from popstrat_dask.kernels import cache, jit

CALLEE_SOURCE = """
from popstrat_dask.kernels.jit import inline_kernel

@inline_kernel
def get_increment():
    return {increment}
"""
CALLER_SOURCE = """
from popstrat_dask.kernels.callee import get_increment
from popstrat_dask.kernels.jit import kernel

@kernel
def add_increment(value):
    return value + get_increment()
"""
MAIN_SOURCE = """
import json, sys
from popstrat_dask.kernels.caller import add_increment

value = add_increment(json.loads(sys.argv[1]))
print(json.dumps([value, bool(add_increment.stats.cache_hits)]))
"""


@dataclass
class KernelRun:
    value: float
    is_cache_hit: bool


@dataclass
class PackageCopy:
    root: Path

    @property
    def kernel_directory(self):
        return self.root / "popstrat_dask/kernels"

    @property
    def cache_directories(self):
        """The directories that the subprocess may use, in order of preference."""
        return [
            self.root / "numba/popstrat",
            self.kernel_directory / "__pycache__",
            self.root / "user/popstrat",
        ]

    def write_callee(self, increment):
        (self.kernel_directory / "callee.py").write_text(CALLEE_SOURCE.format(increment=increment))

    def list_entries(self):
        return sorted(self.root.rglob("*.kernel*"))

    def run_kernel(self, value=10, **variables):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
        environment["NUMBA_CACHE_DIR"] = str(self.root / "numba")
        environment["XDG_CACHE_HOME"] = str(self.root / "user")
        # Python's own cache would miss an edit that keeps a file's size within one second.
        environment["PYTHONDONTWRITEBYTECODE"] = "1"
        process = subprocess.run(
            [sys.executable, self.root / "main.py", str(value)],
            env=environment | variables,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert process.returncode == 0, process.stderr
        return KernelRun(*json.loads(process.stdout))


def create_package(root):
    package = PackageCopy(root)
    package.kernel_directory.mkdir(parents=True)
    for directory in (package.kernel_directory, package.kernel_directory.parent):
        (directory / "__init__.py").touch()
    for module in (cache, jit):
        shutil.copy(module.__file__, package.kernel_directory)
    (package.kernel_directory / "caller.py").write_text(CALLER_SOURCE)
    package.write_callee(increment=1)
    (root / "main.py").write_text(MAIN_SOURCE)
    return package


def make_unusable(directory):
    """Put a file at the directory's path, since permissions do not restrict root."""
    directory.parent.mkdir(exist_ok=True)
    directory.touch()


@pytest.fixture(scope="module")
def compiled_template(tmp_path_factory):
    package = create_package(tmp_path_factory.mktemp("package"))
    assert package.run_kernel() == KernelRun(11, is_cache_hit=False)
    return package


@pytest.fixture
def compiled_package(compiled_template, tmp_path):
    """A package whose kernel an earlier process has compiled and cached."""
    return PackageCopy(shutil.copytree(compiled_template.root, tmp_path / "package"))


def test_second_process_loads_from_cache(compiled_package):
    assert compiled_package.run_kernel() == KernelRun(11, is_cache_hit=True)
    (entry,) = compiled_package.list_entries()
    assert entry.parent == compiled_package.cache_directories[0]


def test_other_argument_type_recompiles(compiled_package):
    assert compiled_package.run_kernel(0.5) == KernelRun(1.5, is_cache_hit=False)


def test_editing_callee_in_another_file_recompiles(compiled_package):
    compiled_package.write_callee(increment=2)
    assert compiled_package.run_kernel() == KernelRun(12, is_cache_hit=False)


def test_processors_do_not_share_entries(compiled_package):
    assert compiled_package.run_kernel(NUMBA_CPU_NAME="generic") == KernelRun(11, False)
    assert len(compiled_package.list_entries()) == 2
    assert compiled_package.run_kernel() == KernelRun(11, is_cache_hit=True)


def flip_middle_byte(content):
    damaged = bytearray(content)
    damaged[len(damaged) // 2] ^= 0xFF
    return damaged


@pytest.mark.parametrize(
    "damage", [flip_middle_byte, lambda content: b""], ids=["flipped-byte", "empty"]
)
def test_damaged_entry_is_recompiled_and_replaced(compiled_package, damage):
    (entry,) = compiled_package.list_entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiled_package.run_kernel() == KernelRun(11, is_cache_hit=False)
    assert compiled_package.run_kernel() == KernelRun(11, is_cache_hit=True)


@pytest.mark.parametrize("unusable_count", [1, 2])
def test_next_directory_is_used_when_preferred_ones_are_unusable(tmp_path, unusable_count):
    package = create_package(tmp_path)
    for directory in package.cache_directories[:unusable_count]:
        make_unusable(directory)
    assert package.run_kernel() == KernelRun(11, is_cache_hit=False)
    (entry,) = package.list_entries()
    assert entry.parent == package.cache_directories[unusable_count]
    assert package.run_kernel() == KernelRun(11, is_cache_hit=True)


def test_kernel_runs_when_no_directory_is_writable(tmp_path):
    package = create_package(tmp_path)
    for directory in package.cache_directories:
        make_unusable(directory)
    assert package.run_kernel() == KernelRun(11, is_cache_hit=False)
    assert package.list_entries() == []
