"""The quadratic form g′Ag of each variant, at a cost that depends on its carrier count.

Variant j has ``value[start[j]:start[j + 1]]`` in the samples ``sample[start[j]:start[j + 1]]``.
"""

import numpy as np

from popstrat_dask.kernels.jit import kernel
from popstrat_dask.typing import Floats, Ints


@kernel
def compute_dense_forms(start: Ints, sample: Ints, value: Floats, matrix: Floats) -> Floats:
    """Return g′Ag for the symmetric `matrix` A, as a sum over pairs of carriers."""
    forms = np.zeros(len(start) - 1)
    for j in range(len(forms)):
        for e in range(np.uint64(start[j]), np.uint64(start[j + 1])):
            i = sample[e]
            lower_sum = 0.0
            for other_entry in range(np.uint64(start[j]), e):
                lower_sum += matrix[i, sample[other_entry]] * value[other_entry]
            forms[j] += value[e] * (2 * lower_sum + matrix[i, i] * value[e])
    return forms


@kernel
def compute_sparse_forms(
    start: Ints, sample: Ints, value: Floats, row_start: Ints, column: Ints, entry: Floats
) -> Floats:
    """Return g′Ag for A in CSR format, as a sum over each carrier's relatives."""
    forms, g = np.zeros(len(start) - 1), np.zeros(len(row_start) - 1)
    for j in range(len(forms)):
        for e in range(start[j], start[j + 1]):
            g[sample[e]] = value[e]
        for e in range(start[j], start[j + 1]):
            product = 0.0
            for k in range(np.uint64(row_start[sample[e]]), np.uint64(row_start[sample[e] + 1])):
                product += entry[k] * g[np.uint64(column[k])]
            forms[j] += value[e] * product
        for e in range(start[j], start[j + 1]):
            g[sample[e]] = 0
    return forms
