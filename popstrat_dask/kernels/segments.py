"""The run of consecutive variants with the largest excess loading on each component."""

import numpy as np

from popstrat_dask.kernels.jit import kernel
from popstrat_dask.typing import Floats, Ints


@kernel
def find_max_sum_runs(loadings: Floats, contig: Ints, penalty: float) -> tuple[Floats, Ints, Ints]:
    """Find the run within a chromosome with the largest sum of ``loading² - penalty``.

    This is Kadane's algorithm: a run restarts wherever its running sum is not positive.

    Returns
    -------
    excess, first, last : (k,)
        That sum, and the run's first and last row, for each column of `loadings`.
    """
    k = loadings.shape[1]
    max_sum, first, last = np.zeros(k), np.zeros(k, np.int64), np.zeros(k, np.int64)
    running_sum, run_start = np.zeros(k), np.zeros(k, np.int64)
    for j in range(len(loadings)):
        if j and contig[j] != contig[j - 1]:
            running_sum[:] = 0
        for c in range(k):
            run_start[c] = run_start[c] if running_sum[c] > 0 else j
            running_sum[c] = max(running_sum[c], 0.0) + loadings[j, c] ** 2 - penalty
            if running_sum[c] > max_sum[c]:
                max_sum[c] = running_sum[c]
                first[c] = run_start[c]
                last[c] = j
    return max_sum, first, last
