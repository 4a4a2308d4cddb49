"""The standardised genotypes A (variants x samples) as a linear operator on a Dask array."""

from typing import NamedTuple, Self

import dask
import numpy as np
from dask.delayed import delayed

from popstrat_dask.execution.scheduler import (
    broadcast_value,
    compute_collections,
    get_thread_count,
    persist_collections,
)
from popstrat_dask.genotypes.arrays import map_chunks, stack_chunks, sum_chunks
from popstrat_dask.genotypes.reader import ChunkReader
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.kernels.blocks import Block, count_block_codes
from popstrat_dask.kernels.products import (
    compute_standardised_values,
    multiply_block,
    multiply_block_transposed,
)
from popstrat_dask.typing import Floats


def get_persisted_bytes() -> int:
    """Return the size of the chunks that each worker keeps between passes."""
    return dask.config.get("popstrat.pca-persisted-bytes", 2**28)


class StandardizedBlock(NamedTuple):
    """Packed calls, and the (variants, 4) standardised value of each code."""

    calls: Block
    values: Floats

    @classmethod
    def from_chunk(cls, chunk: ChunkReader | Self) -> Self:
        if isinstance(chunk, cls):
            return chunk
        assert isinstance(chunk, ChunkReader)
        calls = chunk.read_calls()
        return cls(calls, compute_standardised_values(calls, np.float32))


class GenotypeOperator:
    """Products with A, for methods that pass over the genotypes many times.

    The chunks that fit in the workers' memory are persisted. The rest are read in every pass.
    """

    def __init__(self, selection: Selection) -> None:
        slices = selection.split_into_slices()
        chunks = [selection.build_reader(rows) for rows in slices]
        ends = np.cumsum([selection.packed_size[rows].sum(dtype=np.int64) for rows in slices])
        persisted_count = int(
            ends.searchsorted(get_persisted_bytes() * get_thread_count(), "right")
        )
        reads = [delayed(StandardizedBlock.from_chunk)(chunk) for chunk in chunks[:persisted_count]]
        chunks[:persisted_count] = persist_collections(reads, "Reading variants")
        lengths = [rows.stop - rows.start for rows in slices]
        self.array = stack_chunks(chunks, lengths, selection.n_samples)

    def multiply_gram(self, x: Floats) -> Floats:
        """Return A'A x in float64, for x of shape (samples, k)."""
        total = sum_chunks(
            _multiply_gram, self.array, broadcast_value(x), name="pca-product", shape=x.shape
        )
        return compute_collections([total])[0]

    def multiply_vectors(self, x: Floats) -> Floats:
        """Return A x, for x of shape (samples, k)."""
        product = map_chunks(
            _multiply_chunk, self.array, broadcast_value(x), name="pca-loadings", width=x.shape[1]
        )
        return compute_collections([product])[0]

    def compute_trace(self) -> float:
        """Return the trace of A'A."""
        total = sum_chunks(_sum_squares, self.array, name="pca-trace", shape=(1, 1))
        return compute_collections([total])[0].item()


def _multiply_chunk(chunk: ChunkReader | StandardizedBlock, x: Floats) -> Floats:
    return multiply_block(*StandardizedBlock.from_chunk(chunk), x)


def _multiply_gram(chunk: ChunkReader | StandardizedBlock, x: Floats) -> Floats:
    calls, values = StandardizedBlock.from_chunk(chunk)
    return multiply_block_transposed(calls, values, multiply_block(calls, values, x))


def _sum_squares(chunk: ChunkReader | StandardizedBlock) -> Floats:
    calls, values = StandardizedBlock.from_chunk(chunk)
    return (count_block_codes(calls) * values**2).sum(keepdims=True)
