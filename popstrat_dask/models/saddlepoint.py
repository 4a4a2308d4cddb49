"""Saddlepoint p-values of burdens, for unbalanced binary traits and skewed quantitative ones.

The samples who carry the burden enter exactly. The others, whose adjusted genotypes are small
and many, enter as one normal term, so that the cost is proportional to the carrier count.
"""

import numpy as np

from popstrat_dask.kernels.carriers import compute_adjusted_burden, fit_burden_effects
from popstrat_dask.kernels.saddlepoint import compute_two_sided_log_p
from popstrat_dask.models.carriers import Carriers
from popstrat_dask.typing import Floats, Ints

_BIN_COUNT = 96
_EMPTY_HISTOGRAM = np.empty((2, 0))


def compute_binary_log_p(
    carriers: Carriers, weights: Floats, z: Floats, mean: Floats, basis: Floats
) -> Floats:
    """Return the two-sided log p of each burden in `weights` (c, k), at its z-score in `z`.

    `mean` is μ, and `basis` (n, q) spans the covariates with B′WB = I. A mixed model passes its
    own z-scores, which scales each score by its own ratio of variances.
    """
    log_p = np.empty(len(z))
    for index, row in enumerate(weights):
        carrier_indices, adjusted, variance, normal_variance = adjust_burden_for_covariates(
            carriers, row, mean * (1 - mean), basis
        )
        log_p[index] = compute_two_sided_log_p(
            z[index] * np.sqrt(variance),
            adjusted,
            mean[carrier_indices],
            normal_variance,
            _EMPTY_HISTOGRAM,
        )
    return log_p


def estimate_log_odds_ratio(
    carriers: Carriers, weights: Floats, z: Floats, mean: Floats, basis: Floats
) -> Floats:
    """Return the effects of the burdens `weights` (..., k) by Firth's penalty, and their errors.

    The covariates' effects follow a burden's to first order, through g̃.
    """
    rows = np.ascontiguousarray(weights, float).reshape(-1, weights.shape[-1])
    effects = fit_burden_effects(
        carriers.start,
        carriers.sample,
        carriers.value,
        carriers.called,
        rows,
        np.ravel(z),
        mean,
        np.ascontiguousarray(basis),
    )
    return effects.reshape(2, *np.shape(z))


def compute_empirical_log_p(
    carriers: Carriers, weights: Floats, z: Floats, histogram: Floats, basis: Floats
) -> Floats:
    """Return each burden's log p in a linear model whose errors follow `histogram`."""
    log_p = np.empty(len(z))
    for index, row in enumerate(weights):
        _, adjusted, variance, _ = adjust_burden_for_covariates(
            carriers, row, np.ones(len(basis)), basis
        )
        values, counts = _bin_values(adjusted)
        # Residuals are bounded and errors are not: a normal term keeps every tail finite.
        normal_variance = max(variance - float(counts @ values**2), 0.01 * variance)
        log_p[index] = compute_two_sided_log_p(
            z[index] * np.sqrt(variance), values, counts, normal_variance, histogram
        )
    return log_p


def compute_residual_histogram(residual: Floats) -> Floats:
    """Return (2, a) ascending values, of mean 0 and variance 1, and their relative frequencies."""
    values, counts = _bin_values(residual - residual.mean())
    fractions = counts / counts.sum()
    return np.stack([values / np.sqrt(fractions @ values**2), fractions])


def adjust_burden_for_covariates(
    carriers: Carriers, weights: Floats, w: Floats, basis: Floats
) -> tuple[Ints, Floats, float, float]:
    """Return a burden's carriers, their g̃, the variance g̃′Wg̃, and the non-carriers' term of it."""
    weights, basis = np.ascontiguousarray(weights, float), np.ascontiguousarray(basis)
    return compute_adjusted_burden(
        carriers.start, carriers.sample, carriers.value, carriers.called, weights, w, basis
    )


def _bin_values(x: Floats) -> tuple[Floats, Floats]:
    """Return the mean and the size of each occupied bin, among equal bins over the range of x."""
    width = np.ptp(x) / _BIN_COUNT or 1.0
    bins = ((x - x.min()) / width).astype(int)
    counts = np.bincount(bins).astype(float)
    return np.bincount(bins, x)[counts > 0] / counts[counts > 0], counts[counts > 0]
