"""The chunk type of a cohort's Dask array, whose calls stay packed."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from popstrat_dask.kernels import blocks, products, subset
from popstrat_dask.kernels.blocks import MISSING, Block
from popstrat_dask.typing import Bools, Floats, Ints

if TYPE_CHECKING:
    from scipy.sparse import csc_array


@dataclass(frozen=True, eq=False)
class GenotypeBlock(NDArrayOperatorsMixin):
    """A (variants, samples) float32 array of ALT allele counts, with NaN for a missing call.

    Slicing and matrix products work on the packed calls. Any other NumPy operation unpacks them.

    Attributes
    ----------
    calls
        The packed codes, which count each variant's minor allele.
    counts_ref
        The variants whose minor allele is REF.
    """

    calls: Block
    counts_ref: Bools

    dtype = np.dtype(np.float32)
    ndim = 2
    __array_priority__ = -1.0  # Dask picks the function of the operand with the highest

    @property
    def shape(self) -> tuple[int, int]:
        return self.calls.n_variants, self.calls.n_samples

    @property
    def size(self) -> int:
        return self.calls.n_variants * self.calls.n_samples

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.calls[1:])

    def __sizeof__(self) -> int:
        return self.nbytes

    def __len__(self) -> int:
        return self.calls.n_variants

    def __array__(self, dtype: Any = None, copy: Any = None) -> Floats:
        array = np.take_along_axis(self._get_values(np.nan), blocks.to_codes(self.calls), axis=1)
        return array.astype(dtype or self.dtype, copy=False)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and method == "__call__" and not options:
            left, right = inputs
            if left is self and _is_finite_matrix(right):
                return self.matmat(right)
            if right is self and _is_finite_matrix(left):
                return self.rmatmat(left.T).T
        arrays = [np.asarray(x) if isinstance(x, GenotypeBlock) else x for x in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __getitem__(self, key: Any) -> GenotypeBlock | Floats:
        keys = key if isinstance(key, tuple) else (key, slice(None))
        if len(keys) != 2 or not all(isinstance(item, slice) for item in keys):
            return np.asarray(self)[key]
        rows, columns = (np.arange(n)[item] for n, item in zip(self.shape, keys, strict=True))
        if len(rows) == 0 or len(columns) == 0 or columns[0] > columns[-1]:
            return np.asarray(self)[key]
        sample_mask = None
        if len(columns) < self.shape[1]:
            sample_mask = blocks.pack_bits(np.isin(np.arange(self.shape[1]), columns))
        return GenotypeBlock(
            subset.take_subset(self.calls, rows, sample_mask), self.counts_ref[rows]
        )

    def __getattr__(self, name: str) -> Any:
        """Unpack for the other methods of an array, which Dask calls on chunks, such as `copy`."""
        if name.startswith("_") or not hasattr(np.ndarray, name) or name == "flags":
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def matmat(self, x: Floats) -> Floats:
        """Return G @ x for x of shape (samples, k). A variant with a missing call gets NaN."""
        values = self._get_values(0).astype(np.result_type(self.dtype, x))
        product = products.multiply_block(self.calls, values, x)
        product[blocks.count_block_codes(self.calls)[:, MISSING] > 0] = np.nan
        return product

    def rmatmat(self, y: Floats) -> Floats:
        """Return G.T @ y for y of shape (variants, k). A sample with a missing call gets NaN."""
        values = self._get_values(0).astype(np.result_type(self.dtype, y))
        product = products.multiply_block_transposed(self.calls, values, y)
        product[self.count_missing_calls() > 0] = np.nan
        return product

    def count_alleles(self) -> Ints:
        """Return each variant's (REF, ALT) counts, with two alleles for every call."""
        none, one, two, _ = blocks.count_block_codes(self.calls).T
        counts = np.column_stack([2 * none + one, 2 * two + one])
        return np.where(self.counts_ref[:, None], counts[:, ::-1], counts)

    def count_missing_calls(self) -> Floats:
        """Return each sample's number of missing calls."""
        is_missing = np.tile(np.eye(4)[MISSING], (len(self), 1))
        return products.multiply_block_transposed(self.calls, is_missing, np.ones((len(self), 1)))[
            :, 0
        ]

    def to_sparse_columns(self) -> "csc_array":
        """Return G.T as a sparse (samples, variants) array, in which a missing call is NaN."""
        from scipy.sparse import csc_array

        from popstrat_dask.kernels.carriers import list_calls

        rows = np.arange(len(self))
        calls = subset.take_subset(self.calls, rows, flip=self.counts_ref)
        offsets, samples, values, is_called = list_calls(
            calls, rows, blocks.count_block_codes(calls)
        )
        data = np.where(is_called, values, np.nan).astype(self.dtype)
        return csc_array((data, samples.astype(np.int64), offsets), shape=self.shape[::-1])

    def _get_values(self, missing_value: float) -> NDArray:
        """Return the (variants, 4) ALT counts that the codes stand for."""
        values = np.array([[0, 1, 2, missing_value], [2, 1, 0, missing_value]], self.dtype)
        return values[self.counts_ref.astype(int)]


def _is_finite_matrix(x: Any) -> bool:
    is_real_matrix = isinstance(x, np.ndarray) and x.ndim == 2 and x.dtype.kind in "biuf"
    return is_real_matrix and bool(np.isfinite(x).all())
