"""Peak memory of the client process in the analyses of population structure.

An analysis checks its estimate twice. Before it reads genotypes, it assumes complete calls. Once
alleles are counted, it knows whether calls are missing and how large the selected variants are.
"""

from popstrat_dask.execution.scheduler import get_active_client, get_thread_count
from popstrat_dask.structure.krylov import MAX_BASIS_BLOCKS, get_block_width
from popstrat_dask.structure.pair_sums import IMPUTED

TASK_BYTES = 2**26  # a running task's genotype blocks and their temporary copies
QUEUED_RESULTS_PER_THREAD = 4  # in `stream_results`
THREADS_ADVICE = "Use fewer --threads, or a job with more memory."

# Bytes for each pair in `PairSums.sums`: with complete calls, and with missing calls.
SUM_BYTES_PER_PAIR = {
    "grm": (8, 12),
    "cov": (8, 28),
    "ibs": (4, 16),
    "king": (4, 16),
    IMPUTED: (8, 8),
}


def count_local_tasks(task_count: int) -> int:
    """Return how many of `task_count` tasks occupy this process's memory concurrently."""
    return 1 if get_active_client() else min(task_count, get_thread_count())


def count_resident_results(running_count: int) -> int:
    """Return how many streamed results may exist at once, including two that a caller uses."""
    queued_count = 1 if running_count == 1 else QUEUED_RESULTS_PER_THREAD * running_count
    return queued_count + 2


def estimate_tile_bytes(tile_size: int, task_count: int, matrix: str, has_missing: bool) -> int:
    """Estimate the running tasks and queued results, each for `tile_size`² pairs of samples."""
    running_count = count_local_tasks(task_count)
    sum_bytes = SUM_BYTES_PER_PAIR[matrix][has_missing]
    result_bytes = 8 if has_missing else 4  # float32 similarities and int32 counts
    queued_count = min(task_count, count_resident_results(running_count)) - running_count
    pair_bytes = running_count * (sum_bytes + result_bytes) + queued_count * result_bytes
    return pair_bytes * tile_size**2 + running_count * TASK_BYTES


def estimate_lanczos_bytes(sample_count: int, pc_count: int, task_count: int) -> int:
    """Estimate `compute_top_eigenpairs`, with `task_count` partial products in each pass."""
    width = get_block_width(pc_count)
    basis_width = min(MAX_BASIS_BLOCKS * width, sample_count)
    basis_bytes = 4 * sample_count * basis_width
    projected_bytes = 5 * 8 * basis_width**2  # the projected matrix and LAPACK's workspace
    block_count = 9 + 2 * count_local_tasks(task_count)  # temporary float64 blocks
    return basis_bytes + projected_bytes + block_count * 8 * sample_count * width
