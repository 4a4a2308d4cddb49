"""The null model g(μ) = offset + Zγ + u of one trait or a batch, for every kind of test."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from popstrat_dask.execution.scheduler import limit_blas_for_size
from popstrat_dask.models.carriers import Carriers, Variants
from popstrat_dask.models.covariance import Fit, ScoreTerms, TraitIndex
from popstrat_dask.models.family import TraitFamily
from popstrat_dask.models.scores import (
    MIN_VARIANCE_FRACTION,
    CorrectedScores,
    ScoreStatistics,
    scale_covariance,
)
from popstrat_dask.results.run_summary import SummaryEntries
from popstrat_dask.typing import Bools, Floats, Ints

if TYPE_CHECKING:
    from popstrat_dask.models.mixed.relatedness import Relatedness


@dataclass(frozen=True)
class NullModel[C = Any]:
    """Fitted null models. Leading axes run over traits that share their samples and covariates.

    Attributes
    ----------
    y : (..., n)
        The traits.
    offset : (..., n) or (..., 1)
        The known part of the linear predictor.
    mean : (..., n)
        μ, which includes the offset and any predicted polygenic effects u.
    covariance
        A `Covariance`: of independent samples, or from a kinship matrix.
    converged : (...)
        False where the covariates separate the cases or determine the trait. The other fields
        then hold the last iterate, which is finite.
    """

    family: TraitFamily
    y: Floats
    offset: Floats
    mean: Floats
    covariance: C
    converged: Bools

    def __getitem__(self: NullModel, index: TraitIndex) -> NullModel:
        """Select traits of a batch."""
        return replace(
            self,
            y=self.y[index],
            offset=self.offset[index],
            mean=self.mean[index],
            covariance=self.covariance[index],
            converged=self.converged[index],
        )

    @property
    def is_case(self) -> Bools:
        """All False unless the family has cases."""
        return (self.y > 0) & self.family.has_cases

    @cached_property
    def _effect_shift(self) -> Floats | float:
        return self.family.compute_effect_shift(self.y, self.offset)

    def compute_scores(self: NullModel, carriers: Carriers) -> ScoreStatistics:
        """Return U and V of a region for each trait, or of a batch of regions for one trait."""
        return self.build_scores(self.covariance.compute_terms(carriers), carriers.variants)

    def build_scores(self, terms: ScoreTerms, variants: Variants) -> ScoreStatistics:
        """Return `terms` with zeros for the variants that the covariates explain."""
        u, v, unadjusted_variance = terms
        min_variance = np.maximum(
            MIN_VARIANCE_FRACTION * unadjusted_variance, self.family.min_score_variance
        )
        has_variance = np.diagonal(v, axis1=-2, axis2=-1) > min_variance
        if not has_variance.all():
            u, v = u * has_variance, scale_covariance(v, has_variance)
        return ScoreStatistics(u, v, variants, self.family.effect_ridge, self._effect_shift)

    def compute_log_p(self: NullModel, carriers: Carriers, weights: Floats, z: Floats) -> Floats:
        """Return one trait's saddlepoint log p of the burdens `weights` (c, k) at z-scores `z`."""
        tail = partial(self.family.compute_log_p, self.mean, self.covariance, carriers, weights)
        return self.covariance.compute_log_p(tail, carriers, weights, z)

    def correct_scores(self, carriers: Carriers, scores: ScoreStatistics) -> CorrectedScores:
        """Attach one trait's saddlepoint tail to `scores`."""
        return CorrectedScores(
            scores.u,
            scores.v,
            scores.variants,
            scores.effect_ridge,
            scores.effect_shift,
            saddlepoint=partial(self.compute_log_p, carriers),
        )

    def estimate_effect(
        self: NullModel, carriers: Carriers, scores: ScoreStatistics, weights: Floats
    ) -> tuple[Floats, Floats]:
        """Return the effect of G·`weights` and its standard error, or NaN if that is constant."""
        score = (weights * scores.u).sum(-1)
        variance = scores.compute_burden_variance(weights[..., None, :])[..., 0]
        variance = np.where(variance > 0, variance, np.nan)
        if not self.covariance.is_independent:
            return score / variance, variance**-0.5
        z = score / variance**0.5
        return self.family.estimate_effect(
            self.mean, self.covariance, carriers, weights, z, variance
        )

    def summarise_fit(self: NullModel) -> SummaryEntries:
        """Return the name and the variance components of one trait's model."""
        if self.covariance.is_independent:
            return {"null model": self.family.model_name}
        components = self.covariance.components.items()
        rounded = {name: float(f"{value:.6g}") for name, value in components}
        return {"null model": f"{self.family.model_name} mixed", **rounded}


def fit_null_model(
    y: Floats | Ints | Bools,
    covariates: Floats,
    family: TraitFamily,
    relatedness: Relatedness | None = None,
    offset: Floats | float = 0.0,
) -> NullModel:
    """Fit the null model of each trait in `y`.

    Parameters
    ----------
    y : (..., n)
        Traits without missing values. With `relatedness`, (n,) or (t, n).
    covariates : (n, q)
        Of full rank, with the intercept among them.
    relatedness
        The kinship of a mixed model. By default the samples are independent.
    offset
        A term of the linear predictor with the coefficient 1. It is broadcast against `y`.

    Raises
    ------
    ConvergenceError
        If a mixed model has no fit. A failed fit of independent samples is False in `converged`.
    """
    traits = np.ascontiguousarray(y, float)
    z = np.ascontiguousarray(np.linalg.qr(covariates)[0])
    offsets = np.atleast_1d(offset) + np.zeros((*traits.shape[:-1], 1))
    fit: Fit[Any] = family.fit_independent(traits, z, offsets)
    if relatedness is not None:
        with limit_blas_for_size(len(relatedness)):
            fit = family.fit_mixed(traits, offsets, fit, relatedness)
    return NullModel(family, traits, offsets, *fit)
