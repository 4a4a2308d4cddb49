"""The score vector U and its covariance V, of which every region test is a function."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri_exp

from popstrat_dask.models.carriers import Variants
from popstrat_dask.typing import Bools, Floats

MIN_VARIANCE_FRACTION = (
    1e-10  # the fraction of its raw variance below which the covariates explain a score
)
SADDLEPOINT_MIN_Z = 2.0  # |z|; below it the normal tail is accurate and the saddlepoint unstable


@dataclass(frozen=True)
class ScoreStatistics:
    """U (..., k) and V (..., k, k). Leading axes run over traits, refits or batched regions.

    A variant without variance has zeros in both, and is excluded from every test.
    """

    u: Floats
    v: Floats
    variants: Variants
    effect_ridge: float = 0.0  # EREC estimates an effect as U/(V + ridge)
    effect_shift: Floats | float = 1.0  # (...,): EREC's δ

    @cached_property
    def variance(self) -> Floats:
        return np.diagonal(self.v, axis1=-2, axis2=-1)

    @cached_property
    def has_variance(self) -> Bools:
        return self.variance > 0

    @cached_property
    def inverse_sd(self) -> Floats:
        return compute_reciprocal(np.sqrt(self.variance))

    @cached_property
    def correlation(self) -> Floats:
        return scale_covariance(self.v, self.inverse_sd)

    def split_regions(self) -> list["ScoreStatistics"]:
        """Return one trait's scores as one `ScoreStatistics` per region."""
        if self.u.ndim == 1:
            return [self]
        return [
            ScoreStatistics(
                u, v, self.variants.select_variants(index), self.effect_ridge, self.effect_shift
            )
            for index, (u, v) in enumerate(zip(self.u, self.v, strict=True))
        ]

    def compute_burden_variance(self, weights: Floats) -> Floats:
        """Return ξ′Vξ for each row ξ of `weights` (..., c, k), or 0 for a constant burden."""
        variance = (weights @ self.v * weights).sum(-1)
        uncorrelated = (weights**2 @ self.variance[..., None])[..., 0]
        return np.where(variance > MIN_VARIANCE_FRACTION * uncorrelated, variance, 0.0)

    def compute_burden_z(self, weights: Floats) -> Floats:
        """Return ξ′U/√(ξ′Vξ) per row ξ of `weights` (..., c, k), or 0 for a constant burden."""
        sd = np.sqrt(self.compute_burden_variance(weights))
        return (weights @ self.u[..., None])[..., 0] * compute_reciprocal(sd)

    def compute_variant_z(self) -> Floats:
        """Return U_j/√V_jj."""
        return self.u * self.inverse_sd

    def apply_weights(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return S = weights∘U and its covariance Ψ, for a tail that takes S as normal."""
        return weights * self.u, scale_covariance(self.v, weights)


@dataclass(frozen=True, kw_only=True)
class CorrectedScores(ScoreStatistics):
    """One trait's scores, with each z the normal deviate that has the saddlepoint's p-value."""

    saddlepoint: Callable[[Floats, Floats], Floats]  # (weights (c, k), z (c,)) -> log p (c,)

    def compute_burden_z(self, weights: Floats) -> Floats:
        z = super().compute_burden_z(weights)
        in_tail = np.abs(z) >= SADDLEPOINT_MIN_Z
        if in_tail.any():
            z[in_tail] = np.sign(z[in_tail]) * compute_normal_deviate(
                self.saddlepoint(weights[in_tail], z[in_tail])
            )
        return z

    def compute_variant_z(self) -> Floats:
        return self._variant_z

    @cached_property
    def _variant_z(self) -> Floats:
        z = super().compute_variant_z()
        in_tail = np.flatnonzero(np.abs(z) >= SADDLEPOINT_MIN_Z)
        z[in_tail] = self.compute_burden_z(np.eye(len(z))[in_tail])
        return z

    def apply_weights(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return S from the saddlepoint's normal deviates, and Ψ inflated to match the burden.

        Robust SKAT keeps the scores and inflates their variances instead. That rejects twice too
        often with many rare variants, for it inflates only those that happen to be extreme.
        """
        s = weights * self.compute_variant_z() * np.sqrt(self.variance)
        psi = scale_covariance(self.v, weights)
        if abs(super().compute_burden_z(weights[None])[0]) >= SADDLEPOINT_MIN_Z:
            psi *= max(1.0, (s.sum() / self.compute_burden_z(weights[None])[0]) ** 2 / psi.sum())
        return s, psi


def scale_covariance(matrix: Floats, weights: Floats | Bools) -> Floats:
    """Return diag(weights)·matrix·diag(weights)."""
    return matrix * weights[..., :, None] * weights[..., None, :]


def compute_inverse_root(matrix: Floats) -> Floats:
    """Return the upper triangles R with RR′ = matrix⁻¹, for positive definite (..., q, q)."""
    return np.linalg.inv(np.linalg.cholesky(matrix)).mT


def compute_reciprocal(x: Floats) -> Floats:
    """Return 1/x, or 0 where x is 0."""
    return np.divide(1.0, x, out=np.zeros(np.shape(x), x.dtype), where=x != 0)


def compute_normal_deviate(log_p: Floats) -> Floats:
    """Return the |z| whose two-sided normal p-value is exp(log_p)."""
    return -ndtri_exp(log_p - np.log(2))
