"""Binary traits: the logistic model."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.special import logit

from popstrat_dask.kernels.draws import draw_bernoulli_residuals
from popstrat_dask.models.carriers import Carriers
from popstrat_dask.models.covariance import Covariance, Fit, IndependentCovariance, TraitCovariance
from popstrat_dask.models.family import TraitFamily
from popstrat_dask.models.logistic import fit_logistic
from popstrat_dask.models.saddlepoint import compute_binary_log_p, estimate_log_odds_ratio
from popstrat_dask.typing import Floats

if TYPE_CHECKING:
    from popstrat_dask.models.mixed.relatedness import Relatedness


class BinomialFamily(TraitFamily):
    """Cases are 1 and controls 0. Offsets and effects are log odds."""

    trait_type = "binary"
    model_name = "logistic"
    resampling_name = "bootstrap"
    failure_cause = "separate the cases from the controls"
    has_cases = True
    min_score_variance = 1e-8  # carriers whose status the covariates determine
    effect_ridge = 1.0
    noise_sd = np.pi / np.sqrt(3)

    def compute_variance(self, mean: Floats) -> Floats:
        return mean * (1 - mean)

    def fit_independent(
        self, y: Floats, z: Floats, offset: Floats, start_mean: Floats | None = None
    ) -> Fit[IndependentCovariance]:
        if start_mean is None:  # the fit of the intercept alone
            start_mean = (y.sum(-1, keepdims=True) + 0.5) / (len(z) + 1)
        start = np.broadcast_to(logit(start_mean) - offset, y.shape) @ z
        mean, root, converged = fit_logistic(y, z, offset, start)
        weight, dispersion = self.compute_variance(mean), np.ones(y.shape[:-1])
        return Fit(mean, IndependentCovariance(y - mean, weight, dispersion, z, root), converged)

    def fit_mixed(
        self, y: Floats, offset: Floats, start: Fit[IndependentCovariance], relatedness: Relatedness
    ) -> Fit[Covariance]:
        from popstrat_dask.models.mixed.covariance import CovarianceBatch
        from popstrat_dask.models.mixed.quasi_likelihood import fit_quasi_likelihood

        fits = [
            fit_quasi_likelihood(
                y[trait], offset[trait], start.mean[trait], start.covariance.z, relatedness
            )
            for trait in np.ndindex(y.shape[:-1])
        ]
        batch = CovarianceBatch([fit.covariance for fit in fits])
        covariance: Covariance = batch if y.ndim > 1 else batch[0]
        mean = np.reshape([fit.mean for fit in fits], y.shape)
        return Fit(mean, covariance, np.ones(y.shape[:-1], bool))

    def draw_residuals(
        self,
        mean: Floats,
        covariance: TraitCovariance,
        key: np.uint64,
        first_index: int,
        out: Floats,
    ) -> None:
        draw_bernoulli_residuals(key, mean, first_index, out)

    def compute_log_p(
        self,
        mean: Floats,
        covariance: TraitCovariance,
        carriers: Carriers,
        weights: Floats,
        z: Floats,
    ) -> Floats:
        return compute_binary_log_p(carriers, weights, z, mean, covariance.basis)

    def estimate_effect(
        self,
        mean: Floats,
        covariance: TraitCovariance,
        carriers: Carriers,
        weights: Floats,
        z: Floats,
        variance: Floats,
    ) -> tuple[Floats, Floats]:
        beta, standard_error = estimate_log_odds_ratio(carriers, weights, z, mean, covariance.basis)
        return beta, standard_error

    def compute_effect_shift(self, y: Floats, offset: Floats) -> float:
        return 1.0

    def draw_noise(self, rng: np.random.Generator, sample_count: int) -> Floats:
        return rng.logistic(size=sample_count)

    def convert_liability(self, liability: Floats) -> Floats:
        return (liability > 0).astype(float)
