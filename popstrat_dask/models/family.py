"""The interface of a trait's distribution. `models.families` registers the implementations."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from popstrat_dask.models.carriers import Carriers
from popstrat_dask.models.covariance import Covariance, Fit, IndependentCovariance, TraitCovariance
from popstrat_dask.typing import Floats

if TYPE_CHECKING:
    from popstrat_dask.models.mixed.relatedness import Relatedness


@dataclass(frozen=True)
class TraitFamily(ABC):
    """Everything about a null model that depends on the trait's distribution.

    Traits `y` are (..., n), and their `offset` is (..., n) or (..., 1). `z` (n, q) is an
    orthonormal basis of the covariates.
    """

    trait_type: ClassVar[str]  # the value of the keyword
    model_name: ClassVar[str]
    resampling_name: ClassVar[str]
    failure_cause: ClassVar[str]  # completes "the covariates ..." if a fit fails
    has_cases: ClassVar[bool] = False
    has_dispersion: ClassVar[bool] = False  # whether φ is estimated, and not 1
    min_score_variance: ClassVar[float] = 0.0  # below it a variant is uninformative
    effect_ridge: ClassVar[float] = 0.0  # EREC estimates an effect as U/(V + ridge)
    noise_sd: ClassVar[float]  # of `draw_noise`

    @abstractmethod
    def compute_variance(self, mean: Floats) -> Floats:
        """Return Var(y)/φ at `mean`."""

    @abstractmethod
    def fit_independent(
        self, y: Floats, z: Floats, offset: Floats, start_mean: Floats | None = None
    ) -> Fit[IndependentCovariance]:
        """Fit independent samples. An iterative fit starts from `start_mean` (n,), if passed."""

    @abstractmethod
    def fit_mixed(
        self, y: Floats, offset: Floats, start: Fit[IndependentCovariance], relatedness: Relatedness
    ) -> Fit[Covariance]:
        """Fit the mixed model, starting from the fit of independent samples."""

    @abstractmethod
    def draw_residuals(
        self,
        mean: Floats,
        covariance: TraitCovariance,
        key: np.uint64,
        first_index: int,
        out: Floats,
    ) -> None:
        """Fill `out` (n, b) with one trait's null residuals, from resample `first_index`."""

    @abstractmethod
    def compute_log_p(
        self,
        mean: Floats,
        covariance: TraitCovariance,
        carriers: Carriers,
        weights: Floats,
        z: Floats,
    ) -> Floats:
        """Return the saddlepoint log p of the burdens `weights` (c, k) at the z-scores `z`."""

    @abstractmethod
    def estimate_effect(
        self,
        mean: Floats,
        covariance: TraitCovariance,
        carriers: Carriers,
        weights: Floats,
        z: Floats,
        variance: Floats,
    ) -> tuple[Floats, Floats]:
        """Return the effect and standard error of a burden whose score has `z` and `variance`."""

    @abstractmethod
    def compute_effect_shift(self, y: Floats, offset: Floats) -> Floats | float:
        """Return EREC's δ for each trait."""

    @abstractmethod
    def draw_noise(self, rng: np.random.Generator, sample_count: int) -> Floats:
        """Return the noise of a simulated liability."""

    @abstractmethod
    def convert_liability(self, liability: Floats) -> Floats:
        """Return the trait values of simulated liabilities."""
