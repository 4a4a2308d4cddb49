"""Per-variant logistic regression, by maximum likelihood or by Firth's penalty.

Samples lie along the last axis, in single precision, so that every loop over them is vectorised;
sums and the small matrices are in double precision. The variant is the last row of x.

A rare variant hardly moves the covariates' coefficients. The samples that do not carry it then
enter through the null log likelihood's Taylor series, and a fit costs as much as its carriers.
The series covers all samples, so each carrier and each missing call also has a correction
column, which subtracts that sample's term.
"""

import math
from typing import NamedTuple

import numpy as np

from popstrat_dask.kernels.blocks import MISSING, ONE, Block
from popstrat_dask.kernels.jit import inline_kernel, kernel, reassociating_kernel
from popstrat_dask.kernels.linear import factor_cholesky
from popstrat_dask.typing import Floats, Ints

F32 = np.float32
UNCALLED = 9.0  # marks a missing call among centred genotypes
CHUNK_SIZE = 512  # samples whose columns stay in the L1 cache
DEPENDENCE_TOLERANCE = 1e-5  # a smaller fraction of a column's information is rounding error
ORDINARY_ITERATIONS, FIRTH_ITERATIONS = 25, 200
ORDINARY_ERROR, FIRTH_ERROR = 3e-4, 3e-3  # bounds on the series' error in z


class Expansion(NamedTuple):
    """A null fit, and its log likelihood to the third order in the coefficients' change d.

    Attributes
    ----------
    z : (q, n) float32
        The covariates, in a basis with zWz′ = I.
    sign, offset : (n,) float32
        1 in cases and −1 in controls, and the fitted log odds.
    residual, weight, slope : (n,) float32
        y − μ, with Firth's term if `firth`; w = μ(1 − μ); and w(1 − 2μ), the derivative of w.
    cubic : (q, q·q) float64
        Σ slope·z⊗z⊗z: the information at d is I + d·cubic.
    shift_bound : (q, q) float64
        Σ w|z|²zz′, which bounds how far d moves the log odds, and so the omitted terms.
    """

    z: Floats
    sign: Floats
    offset: Floats
    residual: Floats
    weight: Floats
    slope: Floats
    cubic: Floats
    shift_bound: Floats
    firth: bool


# The rows of `work`, which has a column for each column of x.
SIGN, OFFSET, NULL_RESIDUAL, NULL_WEIGHT, SLOPE = range(5)
SHIFT, RESIDUAL, WEIGHT, LEVERAGE, SCRATCH = range(5, 10)


@kernel
def fit_lists(block: Block, rows: Ints, null: Expansion) -> Floats:
    """Return β and its standard error (2, m) for the variants `rows`, which have carrier lists.

    Both are NaN where the fit fails or the series is inaccurate.
    """
    q = len(null.z)
    out = np.full((2, len(rows)), np.nan)
    max_length = 0
    for j in rows:
        max_length = max(max_length, block.start[j + 1] - block.start[j])
    x, work = np.empty((q + 1, 2 * max_length), F32), np.empty((SCRATCH + 1, 2 * max_length), F32)
    for k, j in enumerate(rows):
        entries = block.carriers[block.start[j] : block.start[j + 1]]
        n_real = 0
        for entry in entries:
            n_real += entry & 3 != MISSING
        real_index, max_genotype = 0, 1.0
        for entry_index, entry in enumerate(entries):
            _copy_sample(null, entry >> 2, 0.0, x, work, n_real + entry_index)
            if entry & 3 != MISSING:
                _copy_sample(null, entry >> 2, float(entry & 3), x, work, real_index)
                real_index += 1
                max_genotype = max(max_genotype, float(entry & 3))
        out[0, k], out[1, k] = _fit_newton(
            null, x, work, n_real, n_real + len(entries), 0.0, max_genotype
        )
    return out


@reassociating_kernel
def fit_columns(centred: Floats, null: Expansion) -> Floats:
    """Return β and its standard error (2, m) from all samples, or NaN where the fit fails."""
    q, n = null.z.shape
    out = np.full((2, len(centred)), np.nan)
    x, work = np.empty((q + 1, n), F32), np.empty((SCRATCH + 1, n), F32)
    for i in range(n):
        _copy_sample(null, i, 0.0, x, work, i)
    sign = null.sign
    weight = null.weight
    residual = null.residual
    g = x[q]
    for k in range(len(centred)):
        raw_variance = score = variance = F32(0)
        for i in range(n):
            is_called = F32(centred[k, i] != F32(UNCALLED))
            work[SIGN, i], g[i] = is_called * sign[i], is_called * centred[k, i]
            raw_variance += weight[i] * g[i] * g[i]
        # Projecting out the covariates leaves β unchanged, and keeps single precision sufficient.
        for a in range(q):
            projection = F32(0)
            for i in range(n):
                projection += weight[i] * g[i] * x[a, i]
            _add_multiple(g, -projection, x[a])
        for i in range(n):
            score += g[i] * residual[i] * abs(work[SIGN, i])
            variance += weight[i] * g[i] * g[i]
        if variance > DEPENDENCE_TOLERANCE**2 * raw_variance:
            step = float(score) / float(variance)
            initial_beta = step * _compute_damping(2 * abs(step))
            out[0, k], out[1, k] = _fit_newton(null, x, work, n, n, initial_beta, 2.0)
    return out


@inline_kernel
def _copy_sample(null: Expansion, i: int, g: float, x: Floats, work: Floats, column: int) -> None:
    for a in range(len(null.z)):
        x[a, column] = null.z[a, i]
    x[len(null.z), column] = g
    work[SIGN, column] = null.sign[i]
    work[OFFSET, column] = null.offset[i]
    work[NULL_RESIDUAL, column] = null.residual[i]
    work[NULL_WEIGHT, column] = null.weight[i]
    work[SLOPE, column] = null.slope[i]


@kernel
def _fit_newton(
    null: Expansion,
    x: Floats,
    work: Floats,
    n_real: int,
    n: int,
    initial_beta: float,
    max_genotype: float,
) -> tuple[float, float]:
    """Return β and its standard error from n columns, or NaN if Newton's method fails.

    The columns from `n_real` on are correction columns.
    """
    p = len(x)
    q = len(x) - 1
    uses_series = n > n_real
    theta = np.zeros(p)
    score = np.empty(p)
    step = np.empty(p)
    min_pivot = np.empty(p)
    cholesky, curvature, inverse = np.empty((p, p)), np.empty((p, p)), np.empty((p, p))
    theta[q] = initial_beta
    for _ in range(FIRTH_ITERATIONS if null.firth else ORDINARY_ITERATIONS):
        _update_residuals(x, work, theta, np.uint64(n_real), np.uint64(n))
        _initialise_sums(null.cubic, theta, uses_series, score, curvature)
        _add_gram(x, work, WEIGHT, np.uint64(n), curvature)
        _factor_into(cholesky, curvature, min_pivot)
        if cholesky[q, q] == 0:
            break
        standard_error = 1 / cholesky[q, q]
        explained = 1 - cholesky[q, q] ** 2 / curvature[q, q]
        if null.firth:
            # Firth's score is that of data in which each sample gains h/2 of a case and a control.
            _invert_triangle(cholesky, inverse)
            _add_pseudo_counts(x, work, inverse, np.uint64(n_real))
            _add_gram(x, work, LEVERAGE, np.uint64(n_real), curvature)
            _factor_into(cholesky, curvature, min_pivot)
        _add_score(x, work, np.uint64(n), score)
        decrement = _solve_cholesky(cholesky, score, step)
        max_shift = max_genotype * abs(step[q]) + math.sqrt(
            _compute_quadratic_form(null.shift_bound, step)
        )
        for a in range(p):
            theta[a] += step[a] * _compute_damping(max_shift)
        # The standard error lags one step behind, and log p magnifies its error by z².
        tolerance = max(
            3e-4 / (1 + (theta[q] / standard_error) ** 2),
            3e-6 * (1 + abs(theta[q]) + standard_error),
        )
        if abs(step[q]) < tolerance and decrement < 1e-5:
            if uses_series and not _is_series_accurate(null, theta, explained, cholesky):
                break
            return theta[q], standard_error
    return np.nan, np.nan


@kernel
def _is_series_accurate(null: Expansion, theta: Floats, explained: float, cholesky: Floats) -> bool:
    """Return whether the series' error in z is within its bound.

    The error reaches β through `explained`, the fraction of g that the covariates explain.
    """
    squared_norm = 0.0
    for a in range(len(theta) - 1):
        squared_norm += theta[a] ** 2
        if cholesky[a, a] == 0:
            return False
    squared_shift = _compute_quadratic_form(null.shift_bound, theta)
    error = (
        math.sqrt(max(explained, 0.0) / (squared_norm + 1e-300))
        * squared_shift
        * (squared_norm + null.firth)
    )
    return error <= (FIRTH_ERROR if null.firth else ORDINARY_ERROR)


@kernel
def _compute_damping(max_shift: float) -> float:
    """Return the factor that shortens a step so that the likelihood cannot decrease.

    `max_shift` bounds the step's change in the log odds.
    """
    return math.log1p(max_shift) / max_shift if max_shift > 0.5 else 1.0


@reassociating_kernel
def _update_residuals(
    x: Floats, work: Floats, theta: Floats, n_real: np.uint64, n: np.uint64
) -> None:
    """Set each column's residual and weight. A sign of 0 excludes a sample."""
    q = len(x) - 1
    one = F32(1)
    for i in range(n):
        work[SHIFT, i] = 0
    for a in range(q + 1):
        coefficient = F32(theta[a])
        for i in range(n):
            work[SHIFT, i] += coefficient * x[a, i]
    for i in range(n_real):
        sign = work[SIGN, i]
        log_odds = work[OFFSET, i] + work[SHIFT, i]
        odds = _compute_exp_negative(abs(log_odds))
        max_probability = one / (one + odds)
        work[RESIDUAL, i] = sign * max_probability * (odds if sign * log_odds > 0 else one)
        work[WEIGHT, i] = abs(sign) * odds * max_probability * max_probability
    for i in range(n_real, n):
        shift, weight, slope = work[SHIFT, i], work[NULL_WEIGHT, i], work[SLOPE, i]
        work[RESIDUAL, i] = shift * (weight + F32(0.5) * slope * shift) - work[NULL_RESIDUAL, i]
        work[WEIGHT, i] = -weight - slope * shift


@inline_kernel
def _compute_exp_negative(x: np.float32) -> np.float32:
    """Return exp(−x) for x ≥ 0 in single precision. Unlike the C library's, it is vectorised."""
    x = x if x < F32(60) else F32(60)
    exponent = np.int32(x * F32(1.442695) + F32(0.5))
    r = F32(exponent) * F32(0.69314718) - x
    series = F32(1 / 24) + r * (F32(1 / 120) + r * (F32(1 / 720) + r * F32(1 / 5040)))
    series = F32(1) + r * (F32(1) + r * (F32(0.5) + r * (F32(1 / 6) + r * series)))
    return series * np.int32((127 - exponent) << 23).view(F32)


@reassociating_kernel
def _initialise_sums(
    cubic: Floats, theta: Floats, uses_series: bool, score: Floats, gram: Floats
) -> None:
    """Set the score and the information to those of the series, or to zero without it."""
    p = np.uint64(len(theta))
    q = p - ONE
    for a in range(p):
        score[a] = 0
        for b in range(p):
            gram[a, b] = 0
    for a in range(q if uses_series else np.uint64(0)):
        for b in range(a + ONE):
            change = 0.0
            for c in range(q):
                change += cubic[a, b * q + c] * theta[c]
            gram[a, b] = change + (a == b)
            score[a] -= (change / 2 + (a == b)) * theta[b]
            if b < a:
                score[b] -= change / 2 * theta[a]


@reassociating_kernel
def _add_gram(x: Floats, work: Floats, weight: int, n: np.uint64, gram: Floats) -> None:
    """Add x·diag(work[weight])·x′ to the lower triangle, two rows by two at a time."""
    last = len(x) - 1
    for first in range(np.uint64(0), n, np.uint64(CHUNK_SIZE)):
        end = np.minimum(first + np.uint64(CHUNK_SIZE), n)
        for row in range(0, last + 1, 2):
            a, a2 = np.uint64(row), np.uint64(min(row + 1, last))
            for column in range(0, row + 1, 2):
                b, b2 = np.uint64(column), np.uint64(min(column + 1, last))
                s11 = s12 = s21 = s22 = F32(0)
                for i in range(first, end):
                    upper, lower = work[weight, i] * x[a, i], work[weight, i] * x[a2, i]
                    s11 += upper * x[b, i]
                    s12 += upper * x[b2, i]
                    s21 += lower * x[b, i]
                    s22 += lower * x[b2, i]
                gram[a, b] += s11
                if b2 > b:
                    gram[a, b2] += s12
                if a2 > a:
                    gram[a2, b] += s21
                    gram[a2, b2] += s22


@reassociating_kernel
def _add_score(x: Floats, work: Floats, n: np.uint64, score: Floats) -> None:
    for a in range(len(x)):
        total = F32(0)
        for i in range(n):
            total += work[RESIDUAL, i] * x[a, i]
        score[a] += total


@reassociating_kernel
def _add_pseudo_counts(x: Floats, work: Floats, inverse_cholesky: Floats, n: np.uint64) -> None:
    """Add h(½ − μ) to each residual, and store hw in the row `LEVERAGE`."""
    for i in range(n):
        work[LEVERAGE, i] = 0
    for a in range(len(x)):
        for i in range(n):
            work[SCRATCH, i] = 0
        for b in range(a + 1):
            coefficient = F32(inverse_cholesky[a, b])
            for i in range(n):
                work[SCRATCH, i] += coefficient * x[b, i]
        for i in range(n):
            work[LEVERAGE, i] += work[SCRATCH, i] * work[SCRATCH, i]
    for i in range(n):
        h = work[LEVERAGE, i] * work[WEIGHT, i]
        work[RESIDUAL, i] += h * (work[RESIDUAL, i] - F32(0.5) * work[SIGN, i])
        work[LEVERAGE, i] = h * work[WEIGHT, i]


@reassociating_kernel
def _add_multiple(total: Floats, multiple: np.float32, term: Floats) -> None:
    for i in range(len(total)):
        total[i] += multiple * term[i]


@kernel
def _factor_into(cholesky: Floats, gram: Floats, min_pivot: Floats) -> None:
    for a in range(len(gram)):
        min_pivot[a] = DEPENDENCE_TOLERANCE * abs(gram[a, a])
        for b in range(a + 1):
            cholesky[a, b] = gram[a, b]
    factor_cholesky(cholesky, min_pivot)


@kernel
def _invert_triangle(cholesky: Floats, inverse: Floats) -> None:
    """Invert a lower triangle, with zeros for its dependent columns."""
    for a in range(np.uint64(len(cholesky))):
        scale = inverse[a, a] = 1 / cholesky[a, a] if cholesky[a, a] else 0.0
        for b in range(a):
            total = 0.0
            for c in range(b, a):
                total -= cholesky[a, c] * inverse[c, b]
            inverse[a, b] = total * scale


@kernel
def _solve_cholesky(cholesky: Floats, score: Floats, step: Floats) -> float:
    """Solve LL′·step = score for L = `cholesky`, and return score′step."""
    decrement = 0.0
    for a in range(np.uint64(len(cholesky))):
        total = score[a]
        for b in range(a):
            total -= cholesky[a, b] * step[b]
        step[a] = total / cholesky[a, a] if cholesky[a, a] else 0.0
        decrement += step[a] ** 2
    for row in range(len(cholesky) - 1, -1, -1):
        step[row] = step[row] / cholesky[row, row] if cholesky[row, row] else 0.0
        for b in range(row):
            step[b] -= cholesky[row, b] * step[row]
    return decrement


@reassociating_kernel
def _compute_quadratic_form(matrix: Floats, vector: Floats) -> float:
    """Return v′Mv over as many leading entries of v as M has rows."""
    total = 0.0
    for a in range(len(matrix)):
        for b in range(len(matrix)):
            total += vector[a] * matrix[a, b] * vector[b]
    return max(total, 0.0)
