"""A region's genotypes, stored sparsely as the carriers of each variant."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from popstrat_dask.kernels.blocks import Block
from popstrat_dask.kernels.carriers import list_calls
from popstrat_dask.typing import Bools, Floats, Ints

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Variants(NamedTuple):
    """The inputs of the variant weights: (k,) arrays, or (r, k) for a batch of regions."""

    mac: Floats  # copies of the minor allele
    alleles: Floats  # called alleles
    weight: Floats | None = None  # the user's, in place of Beta(1, 25)
    case_mac: Floats | None = None  # among cases; None or NaN where it is the sum of their codes

    @property
    def maf(self) -> Floats:
        return self.mac / np.maximum(self.alleles, 1)

    def select_variants(self, index: int | slice | Ints) -> "Variants":
        return Variants._make(None if column is None else column[index] for column in self)


class Carriers(NamedTuple):
    """The n × k matrix G of minor allele counts, column by column, without its zeros.

    Variant j has ``value[start[j]:start[j + 1]]`` at those indices of `sample`. A missing call
    has its variant's mean and is False in `called`. A batch concatenates the columns of r small
    regions of k variants each, so that one NumPy call processes all of them.
    """

    start: Ints
    sample: Ints
    value: Floats
    called: Bools
    n_samples: int
    variants: Variants

    @property
    def n_variants(self) -> int:
        return len(self.start) - 1

    def to_dense(self) -> Floats:
        """Return G as an (n, k) array."""
        columns = np.zeros((self.n_variants, self.n_samples))
        variant = np.repeat(np.arange(self.n_variants), np.diff(self.start))
        columns[variant, self.sample] = self.value
        return columns.T

    def to_sparse_transpose(self) -> "csr_array":
        """Return G′ as a sparse (k, n) array."""
        from scipy.sparse import csr_array

        shape = (self.n_variants, self.n_samples)
        return csr_array((self.value, self.sample, self.start), shape=shape)

    def select_column(self, j: int) -> "Carriers":
        """Return the column of variant `j`."""
        return self._slice_columns(j, 1, self.variants.select_variants(slice(j, j + 1)))

    def split_regions(self) -> list["Carriers"]:
        """Return one `Carriers` per region."""
        if self.variants.mac.ndim == 1:
            return [self]
        r, k = self.variants.mac.shape
        return [
            self._slice_columns(index * k, k, self.variants.select_variants(index))
            for index in range(r)
        ]

    def _slice_columns(self, first_index: int, k: int, variants: Variants) -> "Carriers":
        start = self.start[first_index : first_index + k + 1]
        entry_slice = slice(start[0], start[-1])
        entries = self.sample[entry_slice], self.value[entry_slice], self.called[entry_slice]
        return Carriers(start - entry_slice.start, *entries, self.n_samples, variants)

    def compute_burden(self, weights: Floats) -> Floats:
        """Return G·weights, an (n,) array."""
        terms = self.value * np.repeat(weights, np.diff(self.start))
        return np.bincount(self.sample, terms, self.n_samples).astype(float, copy=False)

    def pool_variants(self, limit: int) -> "Carriers":
        """Sum variants of adjacent frequency, so that at most `limit` columns remain.

        The rarest are pooled and the most frequent half of `limit` stay as they are. A pool has
        its members' mean frequency and weight, so that a burden hardly changes.
        """
        if self.variants.mac.shape[-1] <= limit:
            return self
        from scipy import sparse

        k = self.n_variants
        pool_count = limit - limit // 2
        rare_count = k - limit // 2
        column = np.concatenate(
            [np.arange(rare_count) * pool_count // rare_count, np.arange(pool_count, limit)]
        )
        order = np.argsort(self.variants.maf, kind="stable")
        pooling_matrix = sparse.csr_array((np.ones(k), (column, order)), shape=(limit, k))
        pool_sums = pooling_matrix @ self.to_sparse_transpose()
        pool_sizes = np.bincount(column)
        mac, alleles, weight, _ = self.variants
        return Carriers(
            pool_sums.indptr.astype(np.int64),
            pool_sums.indices.astype(np.uint32),
            pool_sums.data,
            np.ones(pool_sums.nnz, bool),
            self.n_samples,
            Variants(
                pooling_matrix @ mac / pool_sizes,
                pooling_matrix @ alleles / pool_sizes,
                None if weight is None else pooling_matrix @ weight / pool_sizes,
            ),
        )


def extract_carriers(block: Block, counts: Ints, rows: Ints, variants: Variants) -> Carriers:
    """Return the carriers of the variants `rows` of `block`, whose code counts are `counts`."""
    return Carriers(*list_calls(block, rows, counts), block.n_samples, variants)


def concatenate_carriers(regions: Sequence[Carriers]) -> Carriers:
    """Concatenate the columns of `regions`, without the user's weights."""
    if len(regions) == 1:
        return regions[0]
    lengths = np.concatenate([np.diff(region.start) for region in regions])
    return Carriers(
        np.concatenate([[0], np.cumsum(lengths)]),
        np.concatenate([region.sample for region in regions]),
        np.concatenate([region.value for region in regions]),
        np.concatenate([region.called for region in regions]),
        regions[0].n_samples,
        Variants(
            np.concatenate([region.variants.mac for region in regions]),
            np.concatenate([region.variants.alleles for region in regions]),
        ),
    )
