"""Tail probabilities with relative accuracy, as natural logarithms."""

import cmath
import math

import numpy as np

from popstrat_dask.kernels.jit import kernel, reassociating_kernel
from popstrat_dask.typing import Floats

_STEP = 0.125  # of the trapezoid rule; the error is near 1e-9
_ASPECT_RATIO = 0.5  # of the hyperbola; below 1, so that a nearly normal integrand decays on it
_BATCH_SIZE = 16  # contour points whose products are computed as one vector
_ABSCISSAE = _STEP * np.arange(1, 1 + 32 * _BATCH_SIZE).reshape(-1, _BATCH_SIZE)
_COSH, _SINH = np.cosh(_ABSCISSAE), np.sinh(_ABSCISSAE)

# The tanh-sinh rule on (0, 1). Its nodes cluster at the ends, where SKAT-O's integrand peaks.
_T = np.arange(-11, 12) / 4
_NODES = 1 / (1 + np.exp(-np.pi * np.sinh(_T)))
_NODE_WEIGHTS = np.pi / 4 * np.cosh(_T) * _NODES * (1 - _NODES)


def build_p_columns(log_p: Floats) -> dict[str, Floats]:
    """Return p, clipped at 2.2e-308 to avoid underflow to 0, and its exact −log10."""
    p = np.maximum(np.exp(log_p), np.finfo(float).tiny)
    return {"p_value": p, "neg_log_10_p_value": np.abs(log_p) / np.log(10)}


@kernel
def compute_mixture_log_tails(x: Floats, spectra: Floats, df: Floats) -> Floats:
    """Return log P(Σλχ²_df > x) for each x and df, with λ in one row of `spectra` or in each."""
    log_p = np.empty(len(x))
    for i in range(len(x)):
        spectrum = spectra[i % len(spectra)]
        max_eigenvalue = spectrum.max()
        if not (max_eigenvalue > 0 and math.isfinite(x[i])):
            log_p[i] = np.nan
        elif x[i] <= 1e-24 * max_eigenvalue:
            log_p[i] = 0.0
        else:
            log_p[i] = _invert_laplace(
                x[i] / max_eigenvalue,
                spectrum[spectrum > 1e-12 * max_eigenvalue] / max_eigenvalue,
                df[i],
            )
    return log_p


@kernel
def _invert_laplace(x: float, spectrum: Floats, df: float) -> float:
    """Invert the Laplace transform exactly: P = ∫ exp(K(s) − sx) ds / 2πis, with max λ = 1.

    The contour is a hyperbola through the integrand's saddle point. There the integrand has
    the magnitude of the result, so nothing cancels for any x. Below the mean the
    contour passes left of the pole at 0, whose residue adds 1.
    """
    is_upper_tail = bool(x > df * spectrum.sum())
    c, curvature = _find_saddle_point(x, spectrum, df, is_upper_tail)
    rate = 2 * spectrum / (1 - 2 * c * spectrum)
    width = 1.5 / math.sqrt(curvature)
    log_scale = -c * x
    for weight in spectrum:
        log_scale -= df / 2 * math.log1p(-2 * c * weight)
    total = 0.5 * width / c
    products = np.empty((4, _BATCH_SIZE))
    for batch in range(len(_COSH)):
        _multiply_factors(rate, width, batch, products)
        for i in range(_BATCH_SIZE):
            cosh = _COSH[batch, i]
            sinh = _SINH[batch, i]
            shift = width * complex(_ASPECT_RATIO * (cosh - 1), sinh)
            real, imag, n_windings, log_size = products[:, i]
            if df == 1:  # the same as below, without a logarithm
                sign = 1 - 2 * (int(n_windings) & 1)
                term = sign * cmath.exp(-log_size / 2 - shift * x) / cmath.sqrt(complex(real, imag))
            else:
                principal = cmath.log(complex(real, imag))
                logarithm = principal + complex(log_size, -2 * math.pi * n_windings)
                term = cmath.exp(-df / 2 * logarithm - shift * x)
            term *= width * complex(cosh, -_ASPECT_RATIO * sinh) / (c + shift)
            total += term.real
            if abs(term.real) + abs(term.imag) < 1e-11 * abs(total):
                total *= _STEP / math.pi
                if is_upper_tail:
                    return log_scale + math.log(total)
                return math.log1p(math.exp(log_scale) * total)
    return np.nan


@reassociating_kernel
def _find_saddle_point(
    x: float, spectrum: Floats, df: float, is_upper_tail: bool
) -> tuple[float, float]:
    """Find where K(s) − sx − log|s| is minimal on one side of 0, and its curvature there."""
    low, high = (0.0, 0.5) if is_upper_tail else (-(1 + df * len(spectrum) / 2) / x, 0.0)
    c = curvature = (low + high) / 2
    for _ in range(200):
        slope, curvature = -x - 1 / c, 1 / c**2
        for j in range(len(spectrum)):
            tilted = spectrum[j] / (1 - 2 * c * spectrum[j])
            slope += df * tilted
            curvature += 2 * df * tilted**2
        if slope**2 < 1e-3 * curvature:
            break
        low, high = (low, c) if slope > 0 else (c, high)
        newton_c = c - slope / curvature
        c = newton_c if low < newton_c < high else (low + high) / 2
    return c, curvature


@kernel
def _multiply_factors(rate: Floats, width: float, batch: int, out: Floats) -> None:
    """Multiply 1 − shift·rate over the rates, at a batch of the contour's points.

    `out` receives the real and imaginary parts, the winding number about 0, and the logarithm of
    a scale factor. Each factor rotates the product clockwise by less than π, so the winding
    number is the count of crossings from the lower half plane to the upper.
    """
    flat = out.reshape(-1)
    flat[:], flat[:_BATCH_SIZE] = 0, 1
    for first in range(0, len(rate), 8):
        for r in rate[first : first + 8]:
            for i in range(_BATCH_SIZE):
                a = 1 - r * width * _ASPECT_RATIO * (_COSH[batch, i] - 1)
                b = -r * width * _SINH[batch, i]
                real, imag = flat[i], flat[_BATCH_SIZE + i]
                flat[i], flat[_BATCH_SIZE + i] = real * a - imag * b, real * b + imag * a
                flat[2 * _BATCH_SIZE + i] += (imag <= 0) & (real * b + imag * a > 0)
        for i in range(_BATCH_SIZE):
            size = abs(out[0, i]) + abs(out[1, i])
            if not 1e-50 < size < 1e50:
                out[0, i], out[1, i] = out[0, i] / size, out[1, i] / size
                out[3, i] += math.log(size)


@kernel
def integrate_mixtures(intercept: Floats, slope: Floats, spectra: Floats) -> tuple[Floats, Floats]:
    """Return per row log P(Σλχ²₁ > h(Z²) > 0), for a standard normal Z, and the root of h(z²).

    h(x) is the minimum of the decreasing lines intercept − slope·x. Each interval between its
    breakpoints has a separate quadrature, over z, which removes the pole of the density of Z².
    """
    log_p = np.full(len(intercept), -np.inf)
    roots = np.empty(len(intercept))
    for i in range(len(intercept)):
        intercepts = intercept[i]
        slopes = slope[i]
        end = max((intercepts / slopes).min(), 0.0)
        line = intercepts.argmin()
        left = 0.0
        while left < end:
            right, next_line = end, line
            for k in range(len(intercepts)):
                crossing = (intercepts[k] - intercepts[line]) / (slopes[k] - slopes[line])
                if slopes[k] > slopes[line] and crossing < right:
                    right = max(crossing, left)
                    next_line = k
            if left < right:
                log_mass = _integrate_interval(
                    intercepts[line], slopes[line], left, right, spectra[i : i + 1]
                )
                log_p[i] = np.logaddexp(log_p[i], log_mass)
            left, line = right, next_line
        roots[i] = math.sqrt(end)
    return log_p, roots


@kernel
def _integrate_interval(
    intercept: float, slope: float, left: float, right: float, spectrum: Floats
) -> float:
    """Return log P(Σλχ²₁ > intercept − slope·Z², with Z² from `left` to `right`)."""
    width = math.sqrt(right) - math.sqrt(left)
    x = np.square(math.sqrt(left) + width * _NODES)
    terms = compute_mixture_log_tails(intercept - slope * x, spectrum, np.ones(len(x))) - x / 2
    mass = (np.exp(terms - terms.max()) * _NODE_WEIGHTS).sum() * width * math.sqrt(2 / math.pi)
    return terms.max() + math.log(mass)


@kernel
def compute_mean_inverse_count(
    normals: Floats, correlation: Floats, tail_draws: Floats, threshold: float
) -> float:
    """Average 1 / #{l : |e*_l| ≥ threshold}, where e* is e ~ N(0, R) given that e_j = s.

    `normals` (k, draws) holds e, and `tail_draws` (rounds, draws) holds s. Each round pairs every
    draw with another j, and all j have equally many draws. All arrays are float32.
    """
    k, draws = normals.shape
    limit = np.float32(threshold)
    total = 0.0
    n_terms = 0
    batch_size = draws // k
    shift, count = np.empty(batch_size, np.float32), np.empty(batch_size, np.int32)
    for round_index in range(len(tail_draws)):
        for j in range(k):
            begin = (j + round_index * max(1, k // len(tail_draws))) % k * batch_size
            e_j = normals[j, begin : begin + batch_size]
            s = tail_draws[round_index, j * batch_size :]
            for d in range(batch_size):
                shift[d] = s[d] - e_j[d]
                count[d] = 1
            for other_index in range(k):
                r = correlation[j, other_index]
                e = normals[other_index, begin : begin + batch_size]
                for d in range(batch_size if other_index != j else 0):
                    count[d] += abs(e[d] + r * shift[d]) >= limit
            for d in range(batch_size):
                total += 1 / count[d]
            n_terms += batch_size
    return total / n_terms
