"""Leading eigenpairs of standardised genotypes A (variants x samples), or of any matrix."""

from typing import NamedTuple

import dask
import numpy as np
from scipy.linalg import eigh

from popstrat_dask.exceptions import InsufficientDataError
from popstrat_dask.execution.scheduler import limit_blas_for_size
from popstrat_dask.execution.seeds import create_generator
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.structure.krylov import compute_top_eigenpairs, get_block_width
from popstrat_dask.structure.memory_estimates import estimate_lanczos_bytes
from popstrat_dask.structure.operator import GenotypeOperator
from popstrat_dask.structure.pair_sums import IMPUTED
from popstrat_dask.structure.similarity import compute_similarity
from popstrat_dask.typing import Floats

ZERO_TOLERANCE = 1e-5  # the rounding error of a zero eigenvalue, relative to the largest


class Spectrum(NamedTuple):
    """The largest eigenvalues of an n x n matrix, and the moments of all of them."""

    values: Floats  # (k,), descending
    vectors: Floats  # (n, k), of unit length
    trace: float
    sum_of_squares: float  # of all eigenvalues
    is_exact: bool  # if False, `sum_of_squares` is an estimate


def decompose_genotypes(selection: Selection, k: int, seed: int) -> tuple[Spectrum, Floats]:
    """Return at most min(`k`, rank of A) components of A'A / M, and their loadings."""
    n, m = selection.n_samples, len(selection)
    if _prefers_exact_solver(n, k):
        spectrum = decompose_matrix(compute_similarity(selection, IMPUTED), k, seed)
        return spectrum, compute_loadings(selection, spectrum.vectors)
    operator = GenotypeOperator(selection)
    probes: list[Floats] = []

    def multiply_gram(x: Floats) -> Floats:
        image = operator.multiply_gram(x) / m
        if not probes:
            probes.extend([x.astype(np.float64), image.copy()])
        return image

    values, vectors = _keep_positive(
        *compute_top_eigenpairs(multiply_gram, n, k, create_generator(seed, "pca"))
    )
    trace = operator.compute_trace() / m
    squares = _estimate_squares(values, vectors, trace, probes[0], probes[1])
    spectrum = Spectrum(values, vectors, trace, squares, is_exact=False)
    return spectrum, compute_loadings(selection, vectors, operator)


def decompose_matrix(matrix: Floats, k: int, seed: int, centred: bool = True) -> Spectrum:
    """Return at most `k` components of a symmetric matrix: those with positive eigenvalues.

    The first eigenvalue of a matrix that is not `centred` dominates, so the others need float64.
    """
    n = len(matrix)
    if _prefers_exact_solver(n, k) or not centred:
        with limit_blas_for_size(n):
            values, vectors = eigh(matrix.astype(np.float64), subset_by_index=(n - k, n - 1))
        values, vectors = values[::-1], vectors[:, ::-1]
    else:
        values, vectors = compute_top_eigenpairs(
            matrix.__matmul__, n, k, create_generator(seed, "pca")
        )
    values, vectors = _keep_positive(
        values, vectors, ZERO_TOLERANCE if centred else ZERO_TOLERANCE / n
    )
    trace = float(matrix.trace(dtype=float))
    return Spectrum(values, vectors, trace, sum_squared_entries(matrix), is_exact=True)


def estimate_solver_bytes(sample_count: int, pc_count: int, centred: bool, task_count: int) -> int:
    """Estimate the peak of the eigensolver, with `task_count` tasks in each product."""
    if _prefers_exact_solver(sample_count, pc_count) or not centred:
        # The matrix in float32, two float64 copies and a mask; and copies of the eigenvectors.
        return 21 * sample_count**2 + 32 * sample_count * pc_count
    return estimate_lanczos_bytes(sample_count, pc_count, task_count)


def sum_squared_entries(matrix: Floats) -> float:
    """Sum the squared entries, and so the squared eigenvalues, in float64."""
    return float(np.einsum("ij,ij", matrix, matrix, dtype=np.float64))


def compute_loadings(
    selection: Selection, vectors: Floats, operator: GenotypeOperator | None = None
) -> Floats:
    """Return A @ vectors, scaled to unit columns: (m, k) float32, for the ALT allele."""
    operator = operator or GenotypeOperator(selection)
    loadings = operator.multiply_vectors(vectors.astype(np.float32))
    loadings *= np.where(selection.ref_is_minor, np.float32(-1), np.float32(1))[:, None]
    norms = np.sqrt(np.einsum("ij,ij->j", loadings, loadings, dtype=np.float64))
    loadings /= np.where(norms > 0, norms, 1).astype(np.float32)
    return loadings


def compute_shrinkage(spectrum: Spectrum) -> Floats:
    """Return the factor by which each out-of-sample score shrinks towards zero.

    It is 1 / mean(λ / (λ - μ)) over the eigenvalues μ of the noise. Those are not computed, so
    use the Marchenko-Pastur law with their mean and variance, for which it has a closed form.
    """
    values = spectrum.values
    noise_count = len(spectrum.vectors) - 1 - len(values)
    noise_sum = spectrum.trace - values.sum()
    if noise_count < 1 or noise_sum <= ZERO_TOLERANCE * spectrum.trace:
        return np.ones(len(values))
    mean = float(noise_sum / noise_count)
    y = max(float(spectrum.sum_of_squares - values @ values) / noise_count / mean**2 - 1, 1e-4)
    z = np.maximum(values / mean, (1 + np.sqrt(y)) ** 2)  # no lower than the edge of the noise
    return (z - 1 + y + np.sqrt(np.maximum((z - 1 - y) ** 2 - 4 * y, 0))) / (2 * z)


def compute_orientation(vectors: Floats) -> Floats:
    """Return the signs that make each column's entry of the largest magnitude positive."""
    return np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(vectors.shape[1])])


def _prefers_exact_solver(n: int, k: int) -> bool:
    """Return whether forming the n x n matrix is faster than iterating."""
    return n <= max(
        dask.config.get("popstrat.exact-pca-max-samples", 1_000), 8 * get_block_width(k)
    )


def _keep_positive(
    values: Floats, vectors: Floats, tolerance: float = ZERO_TOLERANCE
) -> tuple[Floats, Floats]:
    if not values[0] > 0:
        raise InsufficientDataError(
            "The samples do not differ at the selected variants, so there is no PC."
        )
    is_positive = values > tolerance * values[0]
    return values[is_positive], vectors[:, is_positive]


def _estimate_squares(
    values: Floats, vectors: Floats, trace: float, x: Floats, image: Floats
) -> float:
    """Estimate the sum of squared eigenvalues from random probes x, the first Lanczos block.

    With the known components projected out, the distance of C x from a multiple of x measures the
    variance of the other eigenvalues.
    """
    noise_count = len(x) - 1 - len(values)
    mean = (trace - values.sum()) / noise_count
    x, image = (a - a.mean(axis=0) - vectors @ (vectors.T @ a) for a in (x, image))
    variance = ((image - mean * x) ** 2).sum() / (x**2).sum()
    return float(values @ values + noise_count * (mean**2 + variance))
