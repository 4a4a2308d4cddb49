"""Variance components by restricted maximum likelihood, for one trait or a batch.

The model is Var(y) = σ_g²(K + δI). In the basis of K's eigenvectors that matrix is diagonal, so
after one decomposition every value of δ is a weighted regression.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from popstrat_dask.models.carriers import Carriers
from popstrat_dask.models.covariance import ScoreTerms
from popstrat_dask.models.mixed.relatedness import Relatedness
from popstrat_dask.models.scores import compute_inverse_root
from popstrat_dask.typing import Floats

LOG_DELTA_GRID = np.linspace(-10, 10, 101)
TYPICAL_SCALE_RANGE = (1e-3, 10.0)  # of K; beyond them the grid of δ moves with K


class _Regression(NamedTuple):
    """Generalised least squares in the eigenbasis, for t traits."""

    weight: Floats  # (t, n): 1/(eigenvalue + δ)
    root: Floats  # (t, q, q): root·root′ = (z′Wz)⁻¹
    residual: Floats  # (t, n)


@dataclass(frozen=True)
class RemlFit:
    """Linear mixed models of t traits, with `y` (t, n) and `z` (n, q) in K's eigenbasis."""

    relatedness: Relatedness
    y: Floats
    z: Floats
    delta: Floats  # (t,): σ_e²/σ_g²

    @cached_property
    def genetic_variance(self) -> Floats:
        """σ_g², the factor of K."""
        weight, _, residual = self._regression
        return (weight * residual**2).sum(1) / (self.z.shape[0] - self.z.shape[1])

    @property
    def heritability(self) -> Floats:
        """The pseudo-heritability: the fraction of the variance that K accounts for."""
        return self.relatedness.scale / (self.relatedness.scale + self.delta)

    def compute_residual(self) -> Floats:
        """Return Py (t, n), in the basis of the samples."""
        weight, _, residual = self._regression
        return (
            weight * residual / self.genetic_variance[:, None]
        ) @ self.relatedness.spectrum.vectors.T

    def compute_terms(self, carriers: Carriers) -> ScoreTerms:
        """Return U = G′Py (t, k) and V = G′PG (t, k, k)."""
        g = self.relatedness.spectrum.vectors.T @ carriers.to_dense()
        weight, root, residual = self._regression
        variance = self.genetic_variance[:, None]
        u = weight * residual @ g / variance
        gram = np.stack([g.T * w @ g for w in weight / variance])
        cross = root.mT @ np.stack([weight * column @ g for column in self.z.T], axis=1)
        v = gram - cross.mT @ cross / variance[..., None]
        return ScoreTerms(u, v, np.diagonal(gram, axis1=1, axis2=2))

    @cached_property
    def _regression(self) -> _Regression:
        return _fit_weighted_regression(
            self.y, self.z, 1 / (self.relatedness.spectrum.values + self.delta[:, None])
        )


def fit_reml(y: Floats, covariates: Floats, relatedness: Relatedness) -> RemlFit:
    """Estimate each trait's variance components.

    Parameters
    ----------
    y : (t, n) or (n,)
        Traits without missing values. A binary one is taken as the numbers 0 and 1.
    covariates : (n, q)
        Of full rank, with the intercept among them.

    Returns
    -------
    RemlFit
        With one entry for each trait, also if there is only one.
    """
    from scipy.optimize.elementwise import find_minimum

    values, vectors = relatedness.spectrum
    traits = np.atleast_2d(np.asarray(y, float))
    basis = np.linalg.qr(covariates)[0]
    rotated = (traits - traits @ basis @ basis.T) @ vectors
    z = vectors.T @ basis

    def compute_loss(log_delta: Floats, trait: Floats) -> Floats:
        weight = 1 / (values + np.exp(log_delta)[:, None])
        _, root, residual = _fit_weighted_regression(rotated[trait.astype(int)], z, weight)
        return -_compute_log_likelihood(weight, root, (weight * residual**2).sum(1))

    grid = _build_delta_grid(float(values.min()), relatedness.scale)
    losses = -np.stack(
        [_compute_batch_log_likelihood(rotated, z, 1 / (values + np.exp(x))) for x in grid], 1
    )
    points = np.tile(grid, (len(traits), 1))
    # The likelihood may have several local maxima: refine each, and compare with the endpoints.
    left, middle, right = losses[:, :-2], losses[:, 1:-1], losses[:, 2:]
    trait, index = np.nonzero((middle < left - 1e-9) & (middle <= right))
    if len(trait):
        bracket = grid[index], grid[index + 1], grid[index + 2]
        tolerances = {"xatol": 1e-5, "frtol": 1e-14}
        result = find_minimum(compute_loss, bracket, args=(trait,), tolerances=tolerances)
        trait, index = trait[result.success], index[result.success] + 1
        points[trait, index], losses[trait, index] = (
            result.x[result.success],
            result.f_x[result.success],
        )
    # Where the likelihood is flat, as it is for K = I, the largest δ is selected: no heritability.
    best_index = (losses <= losses.min(1, keepdims=True) + 1e-8).cumsum(1).argmax(1)
    delta = np.exp(points[np.arange(len(traits)), best_index])
    return RemlFit(relatedness, rotated, z, delta)


def _build_delta_grid(min_eigenvalue: float, scale: float) -> Floats:
    """Return the values of log δ to try. They start where K + δI is safely positive definite."""
    is_typical_scale = TYPICAL_SCALE_RANGE[0] <= scale <= TYPICAL_SCALE_RANGE[1]
    grid = LOG_DELTA_GRID + (0.0 if is_typical_scale else np.log(scale))
    min_log_delta = np.log(max(-1.01 * min_eigenvalue, np.exp(grid[0])))
    return np.concatenate([[min_log_delta], grid[grid > min_log_delta + 0.01]])


def _fit_weighted_regression(y: Floats, z: Floats, weight: Floats) -> _Regression:
    root = compute_inverse_root(np.stack([weight * column @ z for column in z.T], axis=1))
    coefficients = root @ (root.mT @ (weight * y @ z)[..., None])
    return _Regression(weight, root, y - coefficients[..., 0] @ z.T)


def _compute_batch_log_likelihood(y: Floats, z: Floats, weight: Floats) -> Floats:
    """Return the likelihood of all traits at one δ, by two products."""
    root = compute_inverse_root(z.T * weight @ z)
    sum_of_squares = y**2 @ weight - ((y @ (weight[:, None] * z @ root)) ** 2).sum(1)
    return _compute_log_likelihood(weight, root, sum_of_squares)


def _compute_log_likelihood(weight: Floats, root: Floats, sum_of_squares: Floats) -> Floats:
    """Return ½[f·log(f/2π) − f − f·log y′Py − log|K + δI| − log|z′(K + δI)⁻¹z|], f = n − q."""
    f = weight.shape[-1] - root.shape[-1]
    determinants = np.log(weight).sum(-1) + 2 * np.log(np.einsum("...ii->...i", root)).sum(-1)
    return (f * np.log(f / (2 * np.pi)) - f - f * np.log(sum_of_squares) + determinants) / 2
