"""An on-disk cache of compiled kernels. This module holds every use of Numba's private cache API.

Numba's own cache hashes only the file that defines a kernel, so it serves stale code after a
callee changes. It also raises where no directory is writable, and processes that share it race on
its index files. Here each compiled signature is one file, named by everything that determines it.
"""

import hashlib
import os
import pickle
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import config, serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

SOURCE_DIRECTORY = Path(__file__).parent
CHECKSUM_SIZE = hashlib.sha256().digest_size


def enable_cache(dispatcher: Any) -> None:
    """Make the result of `numba.njit` load and save its compiled signatures."""
    if not config.DISABLE_JIT:  # type: ignore[attr-defined]
        dispatcher._cache = KernelCache(dispatcher.py_func)


class KernelCache(NullCache):
    """The compiled signatures of `function`. If none can be saved, each process compiles them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = f"{function.__module__}.{function.__qualname__}"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        file_name = self._get_file_name(sig, target_context.codegen())
        for directory in list_cache_directories():
            try:
                content = (directory / file_name).read_bytes()
            except OSError:
                continue
            checksum, payload = content[:CHECKSUM_SIZE], content[CHECKSUM_SIZE:]
            if hashlib.sha256(payload).digest() == checksum:
                return CompileResult._rebuild(target_context, *pickle.loads(payload))
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        if cres.library.has_dynamic_globals:  # addresses that are valid in this process only
            return
        payload = serialize.dumps(cres._reduce())
        file_name = self._get_file_name(sig, cres.codegen)
        for directory in list_cache_directories():
            temporary_path = directory / f"{file_name}.{secrets.token_hex(8)}"
            try:
                directory.mkdir(parents=True, exist_ok=True)
                temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
                temporary_path.replace(directory / file_name)
                return
            except OSError:
                with suppress(OSError):
                    temporary_path.unlink()

    def _get_file_name(self, signature: Any, codegen: Any) -> str:
        # The name of a named tuple's type omits its field names.
        arguments = [(str(type_), getattr(type_, "fields", None)) for type_ in signature]
        processor = codegen.magic_tuple()  # target triple, CPU model and instruction set
        key = repr((compute_build_fingerprint(), processor, arguments))
        return f"{self.name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"


def list_cache_directories() -> list[Path]:
    """Return the cache directories in order of preference.

    None is a shared temporary directory, where another user could plant a pickle.
    """
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    directories = [SOURCE_DIRECTORY / "__pycache__", Path(user_cache, "popstrat")]
    if configured := config.CACHE_DIR:  # type: ignore[attr-defined]
        directories.insert(0, Path(configured, "popstrat").absolute())
    return [directory for directory in directories if directory.is_absolute()]


@cache
def compute_build_fingerprint() -> str:
    """Hash the source of every kernel, and the versions and options of the compiler."""
    toolchain = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    options = config.BOUNDSCHECK, config.OPT  # type: ignore[attr-defined]
    digest = hashlib.sha256(repr((toolchain, options)).encode())
    for path in sorted(SOURCE_DIRECTORY.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
