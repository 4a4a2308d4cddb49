"""The saddlepoint approximation to the tails of a score S = Σ g·residual."""

import math

import numpy as np

from popstrat_dask.kernels.jit import kernel
from popstrat_dask.typing import Floats


@kernel
def compute_two_sided_log_p(
    score: float, g: Floats, mean_or_count: Floats, normal_variance: float, histogram: Floats
) -> float:
    """Return log P(|S| ≥ |score|), where S includes a normal term with `normal_variance`.

    If `histogram` is empty, each residual is y − μ with y ~ Bernoulli(μ), and `mean_or_count` holds
    μ. Otherwise residuals are drawn from `histogram`, a (2, a) array of values with mean 0 and
    their probabilities, and `mean_or_count` holds the number of samples with each value of g.
    """
    x = abs(score)
    log_p = np.logaddexp(
        _compute_log_tail(x, g, mean_or_count, normal_variance, histogram),
        _compute_log_tail(x, -g, mean_or_count, normal_variance, histogram),
    )
    return min(log_p, 0.0)


@kernel
def _compute_log_tail(
    x: float, g: Floats, mean_or_count: Floats, normal_variance: float, histogram: Floats
) -> float:
    """Return log P(S ≥ x) for x > 0."""
    variance = _compute_cumulants(0.0, g, mean_or_count, normal_variance, histogram)[2]
    if normal_variance <= 0 and x > _compute_max_score(g, mean_or_count, histogram) * (1 + 1e-9):
        return -np.inf
    low = 0.0
    high = np.inf
    t = min(x / variance, 2 / np.abs(g).max())
    for _ in range(200):
        k0, k1, k2 = _compute_cumulants(t, g, mean_or_count, normal_variance, histogram)
        if abs(k1 - x) <= 1e-8 * x:
            break
        low, high = (low, t) if k1 > x else (t, high)
        newton_t = t + (x - k1) / k2
        t = newton_t if low < newton_t < min(high, 4 * t) else min((low + high) / 2, 4 * t)
    chernoff = min(k0 - t * x, 0.0)
    r = math.sqrt(-2 * chernoff)
    v = t * math.sqrt(k2)
    # At the edge of the support v tends to 0 and the formula fails, but Chernoff's bound holds.
    approximation = _compute_log_normal_tail(r + math.log(v / r) / r)
    return approximation if approximation < chernoff else chernoff


@kernel
def _compute_cumulants(
    t: float, g: Floats, mean_or_count: Floats, normal_variance: float, histogram: Floats
) -> tuple[float, float, float]:
    """Return K(t), K′(t) and K″(t)."""
    k0 = normal_variance * t * t / 2
    k1 = normal_variance * t
    k2 = normal_variance
    for i in range(len(g)):
        s = g[i] * t
        if histogram.size == 0:
            mean = mean_or_count[i]
            decay = math.exp(-abs(s))
            case, control = (mean, (1 - mean) * decay) if s > 0 else (mean * decay, 1 - mean)
            total = case + control
            k0 += math.log(total) + max(s, 0.0) - s * mean
            k1 += g[i] * (case / total - mean)
            k2 += g[i] ** 2 * case * control / total**2
        else:
            extreme = histogram[0, -1] if s > 0 else histogram[0, 0]
            m0 = m1 = m2 = 0.0
            for a in range(histogram.shape[1]):
                deviation = histogram[0, a] - extreme
                mass = histogram[1, a] * math.exp(s * deviation)
                m0 += mass
                m1 += mass * deviation
                m2 += mass * deviation**2
            k0 += mean_or_count[i] * (math.log(m0) + s * extreme)
            k1 += mean_or_count[i] * g[i] * (m1 / m0 + extreme)
            k2 += mean_or_count[i] * g[i] ** 2 * max(m2 / m0 - (m1 / m0) ** 2, 0.0)
    return k0, k1, k2


@kernel
def _compute_max_score(g: Floats, mean_or_count: Floats, histogram: Floats) -> float:
    """Return the upper end of the support."""
    total = 0.0
    for i in range(len(g)):
        if histogram.size == 0:
            total += max(g[i], 0.0) - g[i] * mean_or_count[i]
        else:
            total += mean_or_count[i] * max(g[i] * histogram[0, 0], g[i] * histogram[0, -1])
    return total


@kernel
def _compute_log_normal_tail(z: float) -> float:
    if z > 30:  # erfc would soon underflow
        return -z * z / 2 - math.log(z * math.sqrt(2 * math.pi)) + math.log1p(3 / z**4 - 1 / z**2)
    return math.log(math.erfc(z / math.sqrt(2)) / 2)


@kernel
def fit_penalised_effect(
    score: float, g: Floats, mean: Floats, normal_variance: float
) -> tuple[float, float]:
    """Return the log odds ratio t that maximises t·score − K(t) + ½·log K″(t), and K″(t).

    That is Firth's estimate with the null model's log odds as an offset.
    """
    low = -np.inf
    high = np.inf
    t = 0.0
    max_step = 2 / np.abs(g).max()
    for _ in range(100):
        k1 = normal_variance * t
        k2 = normal_variance
        k3 = 0.0
        k4 = 0.0
        for i in range(len(g)):
            p = mean[i] / (mean[i] + (1 - mean[i]) * math.exp(-g[i] * t))
            w = g[i] ** 2 * p * (1 - p)
            k1 += g[i] * (p - mean[i])
            k2 += w
            k3 += w * g[i] * (1 - 2 * p)
            k4 += w * g[i] ** 2 * (1 - 6 * p * (1 - p))
        slope = score - k1 + k3 / k2 / 2
        step = slope / max(k2 - (k4 / k2 - (k3 / k2) ** 2) / 2, k2 / 4)
        if step**2 * k2 < 1e-8:
            return t + step, k2
        low, high = (t, high) if slope > 0 else (low, t)
        newton_t = t + min(max(step, -max_step), max_step)
        t = newton_t if low < newton_t < high else (low + high) / 2
        max_step *= 1.5
    return t, k2
