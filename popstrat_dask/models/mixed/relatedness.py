"""A kinship matrix as the blocks on its diagonal: one if it is dense, else one for each family."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from popstrat_dask.exceptions import InputError
from popstrat_dask.execution.memory import require_memory
from popstrat_dask.models.scores import compute_inverse_root
from popstrat_dask.typing import Floats, Ints

Matrix: TypeAlias = Any  # an (n, n) array, or a sparse array in compressed rows

MAX_BLOCK_SIZE = 46_000  # samples: LAPACK indexes a block's entries with 32 bits
# At the peak of a fit, for each entry of the blocks, in addition to the matrix itself.
DENSE_BYTES_PER_ENTRY = 40
SPARSE_BYTES_PER_ENTRY = 96
MATRICES_PER_FIT = 3  # concurrent dense fits share the eigenvectors
DENSE_ADVICE = "Use a matrix from `popstrat kinship --sparse`, with PCs."
MIN_LAPACK_BLOCK_SIZE = 64  # smaller blocks are inverted in one batched call


class InvalidKinshipError(InputError):
    """The kinship matrix is not a covariance matrix."""


class Spectrum(NamedTuple):
    """K = vectors·diag(values)·vectors′."""

    values: Floats
    vectors: Matrix


@dataclass(frozen=True, eq=False)
class Relatedness:
    """The covariance K of the samples' polygenic effects, up to a factor.

    Quantities derived from K are cached on first use, so many traits can reuse one object.
    """

    matrix: Matrix

    @classmethod
    def from_matrix(cls, matrix: Matrix) -> "Relatedness":
        """Wrap a symmetric array or sparse matrix."""
        return cls(sparse.csr_array(matrix) if sparse.issparse(matrix) else np.asarray(matrix))

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def select_samples(self, rows: Ints) -> "Relatedness":
        """Keep the samples `rows`, in that order."""
        if np.array_equal(rows, np.arange(len(self))):
            return self
        if not self.is_dense:
            return Relatedness(self.matrix[rows][:, rows])
        description = f"A dense kinship matrix of {len(rows):,} samples"
        require_memory(self.matrix.itemsize * len(rows) ** 2, description, DENSE_ADVICE)
        return Relatedness(self.matrix[np.ix_(rows, rows)])

    @property
    def is_dense(self) -> bool:
        return isinstance(self.matrix, np.ndarray)

    @cached_property
    def scale(self) -> float:
        """The variance among samples of an effect with covariance K: tr(HKH)/(n − 1)."""
        diagonal = self.matrix.diagonal().sum(dtype=float)
        variance = (diagonal - self.matrix.sum(dtype=float) / len(self)) / (len(self) - 1)
        if not variance > 1e-9 * abs(diagonal) / len(self):
            raise InvalidKinshipError(
                "The kinship matrix makes no sample more like itself than like the others. "
                "Pass similarities, such as a GRM or an IBS matrix, and not distances."
            )
        return float(variance)

    @cached_property
    def families(self) -> list[Ints]:
        """For each size k of block, the (blocks, k) samples of the blocks of that size."""
        if self.is_dense:
            return [np.arange(len(self))[None]]
        from scipy.sparse.csgraph import connected_components

        family = connected_components(self.matrix, directed=False)[1]
        size = np.bincount(family)[family]
        order = np.lexsort((family, size))
        return [order[size[order] == k].reshape(-1, k) for k in np.unique(size)]

    @cached_property
    def blocks(self) -> list[Floats]:
        """The (blocks, k, k) kinships within `families`."""
        self.require_fit_memory()
        if self.is_dense:
            return [self.matrix.astype(float, copy=False)[None]]
        blocks: list[Floats] = []
        for sample_indices in self.families:
            submatrix = self.matrix[sample_indices.ravel()][:, sample_indices.ravel()].tocoo()
            k = sample_indices.shape[1]
            blocks.append(np.zeros((len(sample_indices), k, k)))
            blocks[-1][submatrix.row // k, submatrix.row % k, submatrix.col % k] = submatrix.data
        return blocks

    @cached_property
    def spectrum(self) -> Spectrum:
        """The eigenvalues and eigenvectors. Raises if K is far from positive semidefinite."""
        values = np.empty(len(self))
        vectors = []
        for sample_indices, blocks in zip(self.families, self.blocks, strict=True):
            values[sample_indices], block_vectors = np.linalg.eigh(blocks)
            vectors.append(block_vectors)
        if values.min() < -self.scale:
            raise self.build_indefinite_error(f"it has the eigenvalue {values.min():.3g}")
        return Spectrum(values, self._assemble_matrix(vectors))

    def multiply_vectors(self, x: Floats) -> Floats:
        """Return Kx."""
        return (self.blocks[0][0] if self.is_dense else self.matrix) @ x

    def compute_product_trace(self, other: Matrix) -> float:
        """Return tr(K·other), for a symmetric matrix like those from `precision`."""
        return float(
            np.vdot(self.blocks[0], other) if self.is_dense else (self.matrix * other).sum()
        )

    def compute_precision(self, genetic: float, residual: Floats) -> Matrix:
        """Return (genetic·K + diag(residual))⁻¹. Raises `LinAlgError` unless that is positive."""
        inverses = []
        for sample_indices, blocks in zip(self.families, self.blocks, strict=True):
            covariance = genetic * blocks
            np.einsum("bii->bi", covariance)[:] += residual[sample_indices]
            inverses.append(_invert_blocks(covariance))
        return self._assemble_matrix(inverses)

    def build_indefinite_error(self, evidence: str) -> InvalidKinshipError:
        """Return the error for a K that is not positive semidefinite."""
        advice = "Compute it from more variants, or without the samples that miss many calls."
        return InvalidKinshipError(
            f"The kinship matrix is far from positive semidefinite: {evidence}. "
            + (advice if self.is_dense else "Make it again with a lower threshold.")
        )

    def require_fit_memory(self, rows: Ints | None = None, fit_count: int = 1) -> None:
        """Raise unless `fit_count` concurrent models of the samples `rows` fit in memory."""
        if self.is_dense:
            sample_count = len(self) if rows is None else len(rows)
            copy_count = int(sample_count < len(self)) + MATRICES_PER_FIT * (fit_count - 1)
            require_dense_fit_memory(sample_count, copy_count)
            return
        families = (self if rows is None else self.select_samples(rows)).families
        max_size = families[-1].shape[1]
        entry_count = sum(
            sample_indices.size * sample_indices.shape[1] for sample_indices in families
        )
        _require_block_memory(
            max_size,
            SPARSE_BYTES_PER_ENTRY * entry_count * fit_count,
            f"A sparse kinship matrix that links {max_size:,} samples into one family",
            "Make it again with a higher threshold, and adjust for ancestry with PCs.",
        )

    def _assemble_matrix(self, blocks: Sequence[Floats]) -> Matrix:
        if self.is_dense:
            return blocks[0][0]
        rows = [
            np.repeat(sample_indices, sample_indices.shape[1], axis=1)
            for sample_indices in self.families
        ]
        columns = [
            np.tile(sample_indices, sample_indices.shape[1]) for sample_indices in self.families
        ]
        entry, row, column = (np.concatenate(x, axis=None) for x in (blocks, rows, columns))
        return sparse.csr_array((entry, (row, column)), shape=self.matrix.shape)


def require_dense_fit_memory(sample_count: int, copy_count: int) -> None:
    """Raise unless a dense model fits in memory beside `copy_count` new float64 matrices."""
    _require_block_memory(
        sample_count,
        (DENSE_BYTES_PER_ENTRY + 8 * copy_count) * sample_count**2,
        f"A mixed model with a dense kinship matrix of {sample_count:,} samples",
        DENSE_ADVICE,
    )


def _require_block_memory(max_size: int, peak_bytes: int, description: str, advice: str) -> None:
    if max_size > MAX_BLOCK_SIZE:
        raise InputError(f"{description} is beyond the limit of {MAX_BLOCK_SIZE:,}. {advice}")
    require_memory(peak_bytes, description, advice)


def _invert_blocks(blocks: Floats) -> Floats:
    """Invert positive definite blocks, which may be overwritten."""
    if blocks.shape[1] < MIN_LAPACK_BLOCK_SIZE:
        root = compute_inverse_root(blocks)
        return root @ root.mT
    for block in blocks:
        # The transpose is in LAPACK's order, so it works in place.
        root, status = lapack.dpotrf(block.T, overwrite_a=True)
        if status:
            raise np.linalg.LinAlgError("The covariance is not positive definite.")
        upper = lapack.dpotri(root, overwrite_c=True)[0]
        block[:] = upper + upper.T
        block[np.diag_indices_from(block)] /= 2
    return blocks
