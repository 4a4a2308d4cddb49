"""Asymptotic null distributions. Every tail is a natural logarithm, so none underflows."""

from functools import lru_cache

import numpy as np
from scipy.special import log_ndtr, logsumexp, ndtri_exp

from popstrat_dask.execution.seeds import create_generator
from popstrat_dask.kernels.tails import compute_mean_inverse_count, compute_mixture_log_tails
from popstrat_dask.typing import Floats

CAUCHY_CAP = 0.999  # a p-value of 1 would outweigh any signal

_MIN_DRAW_COUNT = 4096
_ROUND_COUNT = 8
_STRATUM_COUNT = 512


def compute_normal_log_p(z: Floats) -> Floats:
    """Return log P(|N(0, 1)| ≥ |z|)."""
    return np.minimum(np.log(2) + log_ndtr(-np.abs(z)), 0.0)


def compute_chi_square_log_p(x: Floats, df: Floats) -> Floats:
    """Return log P(χ²_df > x), for any df > 0."""
    x, df = np.broadcast_arrays(np.where(df > 0, x, np.nan), df)
    return compute_mixture_log_tails(
        x.flatten(), np.ones((1, 1)), df.astype(float).ravel()
    ).reshape(x.shape)


def compute_mixture_log_p(x: Floats, eigenvalues: Floats) -> Floats:
    """Return log P(Σλχ²₁ > x) exactly, for `eigenvalues` (..., k), or (k,) shared by every x."""
    points = np.array(x, float).ravel()
    spectra = np.ascontiguousarray(eigenvalues).reshape(-1, eigenvalues.shape[-1])
    return compute_mixture_log_tails(points, spectra, np.ones(len(points))).reshape(np.shape(x))


def compute_pan_log_p(x: Floats, covariance: Floats) -> Floats:
    """Approximate `compute_mixture_log_p` by a scaled, shifted χ² with the same three moments."""
    c1 = np.trace(covariance, axis1=-2, axis2=-1)
    c2 = (covariance**2).sum((-2, -1))
    c3 = (covariance @ covariance * covariance).sum((-2, -1))
    with np.errstate(invalid="ignore", divide="ignore"):
        return compute_chi_square_log_p((x - (c1 - c2**2 / c3)) / (c3 / c2), c2**3 / c3**2)


def compute_maximum_log_p(z: Floats, correlation: Floats) -> Floats:
    """Return log P(max|N(0, R)| ≥ max|z|) for z (..., k), ignoring variables with R_jj = 0.

    The Bonferroni bound counts an outcome once for each variable beyond the threshold. So the
    tail is that bound times the mean of 1/count, given that one variable is beyond: a mean which
    fixed draws estimate to about 0.5% at any depth, and for singular R too.
    """
    log_p = np.full(z.shape[:-1], np.nan)
    for index in np.ndindex(log_p.shape):
        variable_indices = np.flatnonzero(np.diagonal(correlation[index]) > 0)
        if len(variable_indices):
            log_p[index] = _estimate_maximum_log_p(
                np.abs(z[index]).max(),
                correlation[index][np.ix_(variable_indices, variable_indices)],
            )
    return log_p


def _estimate_maximum_log_p(threshold: float, correlation: Floats) -> float:
    k = len(correlation)
    one_sided = log_ndtr(-threshold)
    normals, strata = _generate_fixed_draws(1 << max(6, (k - 1).bit_length()))
    tail_quantiles = -ndtri_exp(
        one_sided + np.log((np.arange(_STRATUM_COUNT) + 0.5) / _STRATUM_COUNT)
    )
    mean_reciprocal = compute_mean_inverse_count(
        compute_symmetric_root(correlation).astype(np.float32) @ normals[:k],
        correlation.astype(np.float32),
        tail_quantiles.astype(np.float32)[strata],
        threshold * (1 - 1e-6),  # an identical variant exceeds it too, despite rounding
    )
    return min(one_sided + np.log(2 * k * mean_reciprocal), 0.0)


def compute_symmetric_root(covariance: Floats) -> Floats:
    """Return the symmetric square root, which is stable under rounding even if singular."""
    values, vectors = np.linalg.eigh(covariance)
    return (vectors * np.sqrt(np.where(values > 1e-10 * values[-1], values, 0))) @ vectors.T


@lru_cache(maxsize=4)
def _generate_fixed_draws(row_count: int) -> tuple[Floats, Floats]:
    draw_count = max(_MIN_DRAW_COUNT, row_count)
    normals = create_generator(0, "maximum tail").standard_normal(
        (row_count, draw_count), np.float32
    )
    golden_sequence = (
        np.arange(_ROUND_COUNT * draw_count) * (np.sqrt(5) - 1) / 2 % 1
    )  # low discrepancy
    return normals, (golden_sequence * _STRATUM_COUNT).astype(np.intp).reshape(
        _ROUND_COUNT, draw_count
    )


def compute_cauchy_term(p: Floats) -> Floats:
    """Return tan((½ − p)π), for p down to 1e-300."""
    return 1 / np.tan(np.pi * np.clip(p, 1e-300, CAUCHY_CAP))


def compute_cauchy_log_p(log_p: Floats, weights: Floats) -> Floats:
    """Combine p-values along the last axis by ACAT. A NaN, or a weight of 0, is ignored."""
    weights = np.where(np.isnan(log_p), 0.0, weights)
    log_p = np.where(weights > 0, log_p, -1.0)
    with np.errstate(invalid="ignore", divide="ignore"):
        weights = weights / weights.sum(-1, keepdims=True)
        combined = np.log(
            np.arctan2(1, (weights * compute_cauchy_term(np.exp(log_p))).sum(-1)) / np.pi
        )
        if log_p.min() > -600:
            return combined
        harmonic = -logsumexp(np.log(weights) - log_p, axis=-1)  # the limit for tiny p-values
    return np.where(log_p.min(-1) > -600, combined, harmonic)
