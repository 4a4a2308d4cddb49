"""The covariance Σ of a null model's residuals, which determines U and V.

With P = Σ⁻¹ − Σ⁻¹Z(Z′Σ⁻¹Z)⁻¹Z′Σ⁻¹, every covariance yields U = G′Py and V = G′PG. Those of
mixed models are in `models.mixed.covariance`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np

from popstrat_dask.kernels.carriers import compute_carrier_moments
from popstrat_dask.models.carriers import Carriers
from popstrat_dask.models.saddlepoint import compute_residual_histogram
from popstrat_dask.typing import Bools, Floats, Ints

type TraitIndex = int | slice | Ints | Bools


class ScoreTerms(NamedTuple):
    """U (..., k), V (..., k, k), and V's diagonal before the covariates are projected out."""

    u: Floats
    v: Floats
    unadjusted_variance: Floats


class Moments(NamedTuple):
    """G′(y − μ), G′WG and G′WB."""

    u: Floats
    gram: Floats
    cross: Floats


class Covariance(Protocol):
    """The fitted covariance of one trait or of a batch."""

    @property
    def is_independent(self) -> bool:
        """Whether Σ is diagonal, so that each sample's residual may be resampled separately."""

    def __getitem__(self, index: TraitIndex) -> Covariance:
        """Select traits of a batch. An integer `index` returns a `TraitCovariance`."""

    def compute_terms(self, carriers: Carriers) -> ScoreTerms:
        """Return U and V. Only a single trait accepts a batch of regions."""


@dataclass(frozen=True)
class TraitCovariance(ABC):
    """A covariance that also has what saddlepoint tails need.

    Attributes
    ----------
    residual : (..., n)
        The vector whose product with G is proportional to U.
    weight : (..., n)
        The diagonal of W: the family's variance function at the fitted mean.
    dispersion : (...)
        φ, the variance of `residual` divided by `weight`.
    z : (n, q)
        A basis of the covariates.
    root : (..., q, q)
        ``root @ root.T`` is (z′Wz)⁻¹.
    """

    residual: Floats
    weight: Floats
    dispersion: Floats
    z: Floats
    root: Floats

    @cached_property
    def basis(self) -> Floats:
        """The (..., n, q) basis B of the covariates with B′WB = I, so that G̃ = G − BB′WG."""
        return self.z @ self.root

    @cached_property
    def errors(self) -> Floats:
        """An estimate of a linear model's errors, up to a factor."""
        return self.residual

    @cached_property
    def error_histogram(self) -> Floats:
        return compute_residual_histogram(self.errors)

    @abstractmethod
    def compute_log_p(
        self,
        independent_tail: Callable[[Floats], Floats],
        carriers: Carriers,
        weights: Floats,
        z: Floats,
    ) -> Floats:
        """Return the log p of the burdens `weights` (c, k), whose z-scores are `z`.

        `independent_tail` maps their z-scores to log p among independent samples.
        """


@dataclass(frozen=True)
class IndependentCovariance(TraitCovariance):
    """Independent samples. `residual` is y − μ and `z` is orthonormal."""

    is_independent = True

    def __getitem__(self, index: TraitIndex) -> Self:
        return replace(
            self,
            residual=self.residual[index],
            weight=self.weight[index],
            dispersion=self.dispersion[index],
            root=self.root[index],
        )

    @cached_property
    def errors(self) -> Floats:
        """A linear model's errors over √φ, as Huber's robust fit estimates them.

        Least squares lets an outlier pull the fit towards itself. Permutations of its residuals
        then never attain a score that depends on the outlier, so its p-value is too small.
        """
        errors = self.residual / np.sqrt(self.dispersion)[..., None]
        for _ in range(12):
            clip_limit = np.abs(errors).mean(-1, keepdims=True)
            errors = errors - np.clip(errors, -clip_limit, clip_limit) @ self.z @ self.z.T
        return errors - errors.mean(-1, keepdims=True)

    def compute_moments(self, carriers: Carriers) -> Moments:
        *regions, k = carriers.variants.mac.shape
        n = carriers.n_samples
        shape = (*self.residual.shape[:-1], *regions)
        if not shape and 0.15 * n * k < len(carriers.value) and n * k < 2**25:
            g = carriers.to_dense()  # for common variants BLAS is faster than the sparse kernel
            weighted = g.T * self.weight
            return Moments(self.residual @ g, weighted @ g, weighted @ self.basis)
        residual, weight = self.residual.reshape(-1, n), self.weight.reshape(-1, n)
        u, gram, cross = compute_carrier_moments(
            carriers.start, carriers.sample, carriers.value, k, residual, weight, self.z
        )
        return Moments(
            u.reshape(*shape, k),
            gram.reshape(*shape, k, k),
            cross.reshape(*shape, k, -1) @ self.root,
        )

    def compute_terms(self, carriers: Carriers) -> ScoreTerms:
        return self.project_moments(self.compute_moments(carriers))

    def project_moments(self, moments: Moments) -> ScoreTerms:
        """Return U = G̃′(y − μ)/φ and V = G̃′WG̃/φ."""
        u, gram, cross = moments
        dispersion = self.dispersion[..., None]
        v = gram - cross @ cross.mT
        v /= dispersion[..., None]
        return ScoreTerms(u / dispersion, v, np.diagonal(gram, axis1=-2, axis2=-1) / dispersion)

    def compute_log_p(
        self,
        independent_tail: Callable[[Floats], Floats],
        carriers: Carriers,
        weights: Floats,
        z: Floats,
    ) -> Floats:
        return independent_tail(z)


class Fit[C: Covariance](NamedTuple):
    """The estimates of a null model, as `NullModel` defines them."""

    mean: Floats
    covariance: C
    converged: Bools
