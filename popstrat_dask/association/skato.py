"""The null distribution of SKAT-O: the minimum p-value of (1 − ρ)·SKAT + ρ·burden² over a grid."""

import numpy as np
from scipy.linalg.lapack import dsterf, dsytrd
from scipy.special import chdtri

from popstrat_dask.kernels.tails import integrate_mixtures
from popstrat_dask.models.scores import compute_reciprocal
from popstrat_dask.models.tails import compute_mixture_log_p, compute_normal_log_p
from popstrat_dask.typing import Floats

RHO = np.array([0, 0.01, 0.04, 0.09, 0.25, 0.5, 0.999])


def compute_rho_covariances(psi: Floats) -> Floats:
    """Return LΨL (..., 7, k, k), where L is the symmetric root of (1 − ρ)I + ρ11′."""
    k, rho = psi.shape[-1], RHO[:, None, None]
    a = np.sqrt(1 - rho)
    b = (np.sqrt(1 - rho + rho * k) - a) / k
    psi = psi[..., None, :, :]
    sums = psi.sum(-1, keepdims=True)
    return a**2 * psi + a * b * (sums + sums.mT) + b**2 * sums.sum(-2, keepdims=True)


def compute_skato_log_p(weighted: Floats, psi: Floats) -> Floats:
    """Return SKAT-O's log p from the weighted scores S (..., k) and their covariance Ψ."""
    k = weighted.shape[-1]
    scores, psi = weighted.reshape(-1, k), psi.reshape(-1, k, k)
    q = (1 - RHO) * (scores**2).sum(1)[:, None] + RHO * scores.sum(1)[:, None] ** 2
    spectra, ell = _compute_rho_spectra(psi)
    log_p = compute_mixture_log_p(q, spectra).min(1)
    # If the burden is constant, every ρ gives SKAT; if Ψ has rank 1, every ρ gives the burden.
    needs_integral = psi.sum((1, 2)) > 1e-10 * np.trace(psi, axis1=1, axis2=2)
    needs_integral &= ell[:, -1] > 1e-10 * spectra[:, 0, -1]
    bound = np.where(needs_integral, np.minimum(log_p + np.log(len(RHO)), 0.0), log_p)
    needs_integral &= (
        log_p >= -600
    )  # else too small for the χ² quantile; the bound is within a factor of 7
    integral = _integrate_over_burden(
        log_p[needs_integral, None],
        psi[needs_integral],
        spectra[needs_integral],
        ell[needs_integral],
    )
    bound[needs_integral] = np.clip(integral, log_p[needs_integral], bound[needs_integral])
    return bound.reshape(weighted.shape[:-1])


def _compute_rho_spectra(psi: Floats) -> tuple[Floats, Floats]:
    """Return zero-padded eigenvalues of `compute_rho_covariances`, and of Ψ given the burden.

    Bordering Ψ with ones makes its reduction to a tridiagonal matrix take the burden as the first
    axis. There L is diagonal, and the burden meets only the second axis, so one reduction
    serves all eight matrices.
    """
    k = psi.shape[-1]
    bordered = np.zeros((len(psi), k + 2, k + 2))
    bordered[:, 1:-1, 1:-1], bordered[:, 0, 1:-1] = psi, 1
    diagonal, off_diagonal = np.empty((len(psi), 1, k + 1)), np.empty((len(psi), 1, k))
    for index, matrix in enumerate(bordered):
        _, d, e, _, _ = dsytrd(matrix.T, lower=1, lwork=1 + 32 * k * (k > 100), overwrite_a=1)
        diagonal[index], off_diagonal[index] = d[1:], e[1:]
    squares = np.zeros((len(RHO) + 1, k + 1))  # of L's diagonal, and last of one that drops an axis
    squares[:-1], squares[-1, 1:] = 1 - RHO[:, None], 1
    squares[:-1, 0] += RHO * k
    explained = off_diagonal[:, 0, 0] ** 2 * compute_reciprocal(diagonal[:, 0, 0])
    diagonal, off_diagonal = (
        diagonal * squares,
        off_diagonal * np.sqrt(squares[:, 1:] * squares[:, :-1]),
    )
    diagonal[:, -1, 1] -= explained
    for d, e in zip(diagonal.reshape(-1, k + 1), off_diagonal.reshape(-1, k), strict=True):
        d[:] = dsterf(d, e)[0]
    return diagonal[:, :-1], diagonal[:, -1]


def _integrate_over_burden(min_log_p: Floats, psi: Floats, spectra: Floats, ell: Floats) -> Floats:
    """Integrate over the burden the probability that any ρ has log p ≤ `min_log_p` (t, 1)."""
    c1, c2, c4 = spectra.sum(2), (spectra**2).sum(2), ((spectra**2) ** 2).sum(2)
    df = c2**2 / c4
    quantile = c1 + (chdtri(df, np.exp(min_log_p)) - df) * np.sqrt(c2 / df)
    u = psi.sum(2, keepdims=True)
    s, uu = u.sum(1), (u.mT @ u)[:, 0]
    umu = np.maximum((u.mT @ psi @ u)[:, 0] - uu**2 / s, 0)  # M = Ψ − uu′/s has the spectrum `ell`
    mean, variance = ell.sum(1, keepdims=True), 2 * (ell**2).sum(1, keepdims=True)
    shrink, tau = np.sqrt(variance / (variance + 4 * umu / s)), RHO * s + (1 - RHO) * uu / s
    intercept, slope = mean + (quantile / (1 - RHO) - mean) * shrink, tau / (1 - RHO) * shrink
    within, root = integrate_mixtures(intercept, slope, ell)
    # Beyond the root, the conditional tail probability is 1.
    return np.logaddexp(within, compute_normal_log_p(root))
