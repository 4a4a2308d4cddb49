"""Limit the thread count of the BLAS libraries."""

import sys
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

from threadpoolctl import ThreadpoolController


def limit_blas_threads(limit: int) -> AbstractContextManager[Any]:
    """Limit every loaded BLAS to `limit` threads, until the returned context exits."""
    return _get_controller(len(sys.modules)).limit(limits=limit)


@lru_cache(maxsize=1)
def _get_controller(module_count: int) -> ThreadpoolController:
    """Scan the loaded libraries, which is slow, only after an import changed `module_count`."""
    import scipy.linalg  # noqa: F401  kernels would load SciPy's BLAS after the limit is set

    return ThreadpoolController()
