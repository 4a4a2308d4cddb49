"""Quantitative traits: the linear model."""

from typing import TYPE_CHECKING

import numpy as np

from popstrat_dask.exceptions import ConvergenceError
from popstrat_dask.kernels.draws import draw_permuted_residuals
from popstrat_dask.models.carriers import Carriers
from popstrat_dask.models.covariance import Covariance, Fit, IndependentCovariance, TraitCovariance
from popstrat_dask.models.family import TraitFamily
from popstrat_dask.models.saddlepoint import compute_empirical_log_p
from popstrat_dask.typing import Floats

if TYPE_CHECKING:
    from popstrat_dask.models.mixed.relatedness import Relatedness


class GaussianFamily(TraitFamily):
    """Least squares and REML, with tails and resamples from the empirical residuals."""

    trait_type = "quantitative"
    model_name = "linear"
    resampling_name = "permutation"
    failure_cause = "determine the trait"
    has_dispersion = True
    noise_sd = 1.0

    def compute_variance(self, mean: Floats) -> Floats:
        return np.ones_like(mean)

    def fit_independent(
        self, y: Floats, z: Floats, offset: Floats, start_mean: Floats | None = None
    ) -> Fit[IndependentCovariance]:
        n, q = z.shape
        mean = offset + (y - offset) @ z @ z.T
        residual = y - mean
        residual_sum_of_squares = (residual**2).sum(-1)
        converged = np.asarray((residual_sum_of_squares > 1e-24 * (y**2).sum(-1)) & (n > q))
        dispersion = np.where(converged, residual_sum_of_squares / max(n - q, 1), 1.0)
        root = np.broadcast_to(np.eye(q), (*y.shape[:-1], q, q))
        weight = self.compute_variance(mean)
        return Fit(mean, IndependentCovariance(residual, weight, dispersion, z, root), converged)

    def fit_mixed(
        self, y: Floats, offset: Floats, start: Fit[IndependentCovariance], relatedness: Relatedness
    ) -> Fit[Covariance]:
        from popstrat_dask.models.mixed.covariance import SpectralCovariance
        from popstrat_dask.models.mixed.reml import fit_reml

        if not start.converged.all():
            raise ConvergenceError(
                "The covariates alone determine the trait, so there is no null model."
            )
        reml = fit_reml(y - offset, start.covariance.z, relatedness)
        residual = reml.compute_residual()
        errors = (reml.genetic_variance * reml.delta)[:, None] * residual
        batch = SpectralCovariance(reml, residual, start.covariance.z)
        covariance: Covariance = batch if y.ndim > 1 else batch[0]
        return Fit(y - errors.reshape(y.shape), covariance, start.converged)

    def draw_residuals(
        self,
        mean: Floats,
        covariance: TraitCovariance,
        key: np.uint64,
        first_index: int,
        out: Floats,
    ) -> None:
        draw_permuted_residuals(key, covariance.errors, first_index, out)

    def compute_log_p(
        self,
        mean: Floats,
        covariance: TraitCovariance,
        carriers: Carriers,
        weights: Floats,
        z: Floats,
    ) -> Floats:
        return compute_empirical_log_p(
            carriers, weights, z, covariance.error_histogram, covariance.basis
        )

    def estimate_effect(
        self,
        mean: Floats,
        covariance: TraitCovariance,
        carriers: Carriers,
        weights: Floats,
        z: Floats,
        variance: Floats,
    ) -> tuple[Floats, Floats]:
        n, q = covariance.z.shape
        # Least squares removes the burden from the residual variance.
        variance_ratio = np.maximum(n - q - z * z, 0) / (n - q - 1)
        return z / variance**0.5, (variance_ratio / variance) ** 0.5

    def compute_effect_shift(self, y: Floats, offset: Floats) -> Floats:
        return 2 * (y - offset).std(axis=-1, ddof=1)

    def draw_noise(self, rng: np.random.Generator, sample_count: int) -> Floats:
        return rng.normal(size=sample_count)

    def convert_liability(self, liability: Floats) -> Floats:
        return liability
