"""The top eigenpairs of a symmetric matrix that is known only through its products."""

import math
from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh, qr

from popstrat_dask.exceptions import ConvergenceError
from popstrat_dask.execution.blas import limit_blas_threads
from popstrat_dask.execution.progress import Progress
from popstrat_dask.typing import Floats

TOLERANCE = 5e-5  # on a conservative estimate of each eigenvalue's relative error
MAX_BASIS_BLOCKS = 12
RESTART_BLOCKS = 5
MAX_PASSES = 300


def get_block_width(component_count: int) -> int:
    """Return `component_count` plus oversampling, rounded up to a multiple of the SIMD width."""
    return 16 * math.ceil((component_count + max(6, component_count // 8)) / 16)


def compute_top_eigenpairs(
    multiply: Callable[[Floats], Floats], n: int, k: int, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Return the `k` largest eigenvalues of C and their unit eigenvectors, by block Lanczos.

    Each pass multiplies one tall-skinny block by C and orthogonalises it by QR. A basis of
    `MAX_BASIS_BLOCKS` blocks is restarted from its leading Ritz vectors, which bounds memory.

    Parameters
    ----------
    multiply
        Maps x of shape (n, width) and type float32 to C @ x.
    n
        The order of C; at least three times ``get_block_width(k)``.
    """
    width = get_block_width(k)
    capacity = min(MAX_BASIS_BLOCKS, n // width - 1) * width
    buffer = np.empty((n, capacity), np.float32, order="F")
    projected = np.zeros((capacity, capacity))  # basis' C basis, upper triangle
    size = 0
    # These matrices are small, and idle BLAS threads would spin on the cores that `multiply` uses.
    with Progress("PCA passes", None) as progress, limit_blas_threads(1):
        block, _ = _factor_qr(rng.standard_normal((n, width), np.float32))
        for _ in range(MAX_PASSES):
            buffer[:, size : size + width] = block
            size += width
            basis = buffer[:, :size]
            image = multiply(np.ascontiguousarray(block)).astype(np.float32)
            projected[:size, size - width : size] = overlap = basis.T @ image
            ascending = eigh(projected[:size, :size], lower=False, driver="evd", check_finite=False)
            values, vectors = (array[..., ::-1] for array in ascending)
            block, coupling = _factor_qr(image - basis @ overlap)
            progress.update()
            residuals = np.linalg.norm(coupling @ vectors[-width:, :k], axis=0)
            if size > width and _has_converged(values, residuals, width):
                return values[:k], (basis @ vectors[:, :k].astype(np.float32)).astype(np.float64)
            # Reorthogonalise: rounding leaves a component along the basis that would grow.
            block, _ = _factor_qr(block - basis @ (basis.T @ block))
            if size == capacity:
                size = min(RESTART_BLOCKS * width, capacity - width)
                buffer[:, :size] = basis @ vectors[:, :size].astype(np.float32)
                projected[:size, :size] = np.diag(values[:size])
    raise ConvergenceError(f"The PCs did not converge in {MAX_PASSES} passes.")


def _factor_qr(block: Floats) -> tuple[Floats, Floats]:
    return qr(block, mode="economic", check_finite=False)


def _has_converged(values: Floats, residuals: Floats, width: int) -> bool:
    """Bound each error by residual² / gap, with the gap to the first eigenvalue past the block."""
    top_values = values[: len(residuals)]
    gaps = np.maximum(top_values - values[width], residuals)
    rounding_error = 1e-7 * values[0]  # of a zero eigenvalue, in float32
    return bool((residuals**2 <= gaps * (TOLERANCE * np.abs(top_values) + rounding_error)).all())
