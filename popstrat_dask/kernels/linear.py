"""Per-variant least squares, and the tail of Student's t distribution."""

import math

import numpy as np

from popstrat_dask.kernels.blocks import MISSING, ONE, Block
from popstrat_dask.kernels.jit import find_lowest_bit, kernel
from popstrat_dask.typing import Floats, Ints


@kernel
def factor_cholesky(gram: Floats, min_pivot: Floats) -> None:
    """Overwrite the lower triangle of `gram` with its Cholesky factor.

    A column whose pivot is at most its `min_pivot` is linearly dependent, and is set to zero.
    """
    size = np.uint64(len(gram))
    for a in range(size):
        for b in range(a + ONE):
            remainder = gram[a, b]
            for c in range(b):
                remainder -= gram[a, c] * gram[b, c]
            if b < a:
                gram[a, b] = remainder / gram[b, b] if gram[b, b] else 0.0
            else:
                gram[a, a] = math.sqrt(remainder) if remainder > min_pivot[a] else 0.0


@kernel
def fit_least_squares(
    block: Block, counts: Ints, products: Floats, x: Floats, tolerance: float
) -> tuple[Floats, Floats, Floats]:
    """Return β, its standard error and the degrees of freedom, excluding missing calls.

    `x` (n, q + 1) is orthonormal: the covariates, then the trait's residual. `products` is G′x with
    missing calls at 0. β is NaN where the covariates leave at most the fraction `tolerance` of g′g
    unexplained.
    """
    m = len(counts)
    q = x.shape[1] - 1
    beta = np.full(m, np.nan)
    standard_error = np.full(m, np.nan)
    df = np.empty(m)
    missing_rows = np.empty((counts[:, MISSING].max(), q + 1))
    gram = np.empty((q + 2, q + 2))
    min_pivot = np.full(q + 2, tolerance)
    for j in range(m):
        sum_of_squares = counts[j, 1] + 4.0 * counts[j, 2]
        df[j] = len(x) - counts[j, MISSING] - q - 1
        if counts[j, MISSING] == 0:
            gg = sum_of_squares
            for c in range(q):
                gg -= products[j, c] ** 2
            gy = products[j, q]
            unexplained = 1 - gy**2 / gg
        else:
            rows = _gather_missing(block, j, x, missing_rows)
            _fill_called_gram(np.dot(rows.T, rows), products[j], sum_of_squares, gram)
            min_pivot[q] = tolerance * sum_of_squares
            factor_cholesky(gram, min_pivot)
            for c in range(q):
                df[j] += gram[c, c] == 0  # such as a factor level with no called sample
            gg = gram[q, q] ** 2
            gy = gram[q + 1, q] * gram[q, q]
            unexplained = gram[q + 1, q + 1] ** 2
        if gg > tolerance * sum_of_squares and df[j] > 0:
            beta[j] = gy / gg
            standard_error[j] = math.sqrt(max(unexplained, tolerance) / df[j] / gg)
    return beta, standard_error, df


@kernel
def _gather_missing(block: Block, j: int, x: Floats, out: Floats) -> Floats:
    """Copy the rows of `x` at which variant j is missing to the first rows of `out`."""
    n_missing = 0
    for entry in block.carriers[block.start[j] : block.start[j + 1]]:
        if entry & 3 == MISSING:
            for c in range(x.shape[1]):
                out[n_missing, c] = x[entry >> 2, c]
            n_missing += 1
    for w in range(block.planes.shape[2] if block.row[j] >= 0 else 0):
        remaining_bits = block.planes[block.row[j], 0, w] & block.planes[block.row[j], 1, w]
        while remaining_bits:
            i = 64 * w + find_lowest_bit(remaining_bits)
            for c in range(x.shape[1]):
                out[n_missing, c] = x[i, c]
            n_missing += 1
            remaining_bits &= remaining_bits - ONE
    return out[:n_missing]


@kernel
def _fill_called_gram(
    missing_gram: Floats, products: Floats, sum_of_squares: float, gram: Floats
) -> None:
    """Fill the lower triangle for the columns [covariates, g, residual] over the called samples."""
    q = len(missing_gram) - 1
    for a in range(q):
        for b in range(a + 1):
            gram[a, b] = (a == b) - missing_gram[a, b]
        gram[q, a] = products[a]
        gram[q + 1, a] = -missing_gram[q, a]
    gram[q, q] = sum_of_squares
    gram[q + 1, q] = products[q]
    gram[q + 1, q + 1] = 1 - missing_gram[q, q]


@kernel
def compute_student_log_p(t: Floats, df: Floats) -> Floats:
    """Return log P(|T_df| ≥ |t|), to a relative accuracy of 1e-9 in p however small p is."""
    log_p = np.full(len(t), np.nan)
    for j in range(len(t)):
        ratio = t[j] ** 2 / df[j]
        a = df[j] / 2
        if ratio >= 0.1:
            log_p[j] = _compute_log_incomplete_beta(1 / (1 + ratio), a, 0.5)
        elif ratio >= 0 and df[j] < 100:
            log_p[j] = math.log1p(
                -math.exp(_compute_log_incomplete_beta(ratio / (1 + ratio), 0.5, a))
            )
        elif t[j] ** 2 > 200:
            log_p[j] = _compute_log_incomplete_beta(1 / (1 + ratio), a, 0.5)
        elif ratio >= 0:
            # Hill's normal deviate (Communications of the ACM 13:617), ten times as fast.
            y = (df[j] - 0.5) * math.log1p(ratio)
            b = 48 * (df[j] - 0.5) ** 2
            correction = (((-0.4 * y - 3.3) * y - 24) * y - 85.5) / (0.8 * y * y + 100 + b)
            log_p[j] = math.log(math.erfc(((correction + y + 3) / b + 1) * math.sqrt(y / 2)))
    return log_p


@kernel
def _compute_log_incomplete_beta(x: float, a: float, b: float) -> float:
    """Return log I_x(a, b) from its hypergeometric series, whose terms shrink about as xᵏ."""
    total, term, k = 1.0, 1.0, 0
    while term > 1e-16 * total:
        term *= (a + b + k) / (a + 1 + k) * x
        total, k = total + term, k + 1
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return a * np.log(x) + b * math.log1p(-x) - math.log(a) - log_beta + math.log(total)
