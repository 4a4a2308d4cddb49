"""Covariances of mixed models: Σ is σ_g²K + σ_e²I, or τK + W⁻¹ for a binary trait."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from popstrat_dask.models.carriers import Carriers
from popstrat_dask.models.covariance import ScoreTerms, TraitCovariance, TraitIndex
from popstrat_dask.models.mixed.relatedness import Matrix
from popstrat_dask.models.mixed.reml import RemlFit
from popstrat_dask.models.saddlepoint import adjust_burden_for_covariates
from popstrat_dask.models.scores import compute_inverse_root, compute_normal_deviate
from popstrat_dask.models.tails import compute_normal_log_p
from popstrat_dask.results.run_summary import Metric
from popstrat_dask.typing import Floats


@dataclass(frozen=True)
class KinshipCovariance(TraitCovariance):
    """One trait among relatives, with P = `precision` − cross·cross′.

    Attributes
    ----------
    residual : (n,)
        Py. For a binary trait that is y − μ.
    precision : (n, n)
        Σ⁻¹. Sparse if K is.
    z, cross : (n, q)
        A basis B of the covariates with B′Σ⁻¹B = I, and Σ⁻¹B.
    components
        The variance components.
    """

    precision: Matrix
    cross: Floats
    components: dict[Any, float]

    is_independent = False

    def __getitem__(self, index: TraitIndex) -> KinshipCovariance:
        raise IndexError("A model of one trait has no trait axis to index.")

    def compute_terms(self, carriers: Carriers) -> ScoreTerms:
        if carriers.variants.mac.ndim > 1:
            return _stack_terms([self.compute_terms(region) for region in carriers.split_regions()])
        g = carriers.to_sparse_transpose()
        if isinstance(self.precision, np.ndarray) and g.nnz > 0.05 * g.shape[0] * g.shape[1]:
            g = g.toarray()  # for common variants BLAS is faster
        gram = g @ (g @ self.precision).T
        cross = g @ self.cross
        gram = gram.toarray() if sparse.issparse(gram) else gram
        return ScoreTerms(g @ self.residual, (gram + gram.T) / 2 - cross @ cross.T, gram.diagonal())

    def compute_log_p(
        self,
        independent_tail: Callable[[Floats], Floats],
        carriers: Carriers,
        weights: Floats,
        z: Floats,
    ) -> Floats:
        """Rescale the log p of samples that are independent given the polygenic effects."""
        variance = np.array(
            [
                adjust_burden_for_covariates(carriers, row, self.weight, self.basis)[2]
                for row in weights
            ]
        )
        u = weights @ (carriers.to_sparse_transpose() @ self.residual)
        independent_z = u / np.sqrt(variance * self.dispersion)
        return rescale_log_p(independent_tail(independent_z), z / independent_z)


@dataclass(frozen=True)
class CovarianceBatch:
    """Traits that each have their own precision matrix."""

    covariances: Sequence[KinshipCovariance]

    is_independent = False

    def __getitem__(self, index: TraitIndex) -> KinshipCovariance | CovarianceBatch:
        traits = np.arange(len(self.covariances))[index]
        if traits.ndim == 0:
            return self.covariances[int(traits)]
        return CovarianceBatch([self.covariances[trait] for trait in traits])

    def compute_terms(self, carriers: Carriers) -> ScoreTerms:
        return _stack_terms([covariance.compute_terms(carriers) for covariance in self.covariances])


@dataclass(frozen=True)
class SpectralCovariance:
    """Linear mixed models of a batch of traits, which share K's eigenvectors and no other matrix.

    `residual` (t, n) is Py, and `z` an orthonormal basis of the covariates.
    """

    reml: RemlFit
    residual: Floats
    z: Floats

    is_independent = False

    def __getitem__(self, index: TraitIndex) -> KinshipCovariance | SpectralCovariance:
        reml = self.reml
        residual = self.residual[index]
        if residual.ndim > 1:
            subset = replace(reml, y=reml.y[index], delta=reml.delta[index])
            return SpectralCovariance(subset, residual, self.z)
        genetic_variance = float(reml.genetic_variance[index])
        error_variance = genetic_variance * float(reml.delta[index])
        weight = np.ones(len(residual))
        precision = reml.relatedness.compute_precision(genetic_variance, error_variance * weight)
        z, cross = normalise_basis(self.z, precision @ self.z)
        components = {
            "genetic variance": genetic_variance,
            "residual variance": error_variance,
            Metric.HERITABILITY: float(reml.heritability[index]),
        }
        root = compute_inverse_root(z.T @ z)
        return KinshipCovariance(
            residual, weight, np.asarray(residual.var()), z, root, precision, cross, components
        )

    def compute_terms(self, carriers: Carriers) -> ScoreTerms:
        return self.reml.compute_terms(carriers)


def rescale_log_p(log_p: Floats, ratio: Floats) -> Floats:
    """Correct a tail of independent samples by `ratio`, the true over the independent z-score.

    The ratio scales the tail's normal deviate. If it scaled the score, a rare variant whose
    few carriers are all cases would lie beyond the end of its support, and get a p-value near 0.
    """
    return compute_normal_log_p(compute_normal_deviate(log_p) * ratio)


def normalise_basis(z: Floats, weighted: Floats) -> tuple[Floats, Floats]:
    """Given Z and AZ, return B and AB for a basis B of Z's columns with B′AB = I."""
    root = compute_inverse_root(z.T @ weighted)
    return z @ root, weighted @ root


def _stack_terms(terms: Sequence[ScoreTerms]) -> ScoreTerms:
    return ScoreTerms._make(map(np.stack, zip(*terms, strict=True)))
