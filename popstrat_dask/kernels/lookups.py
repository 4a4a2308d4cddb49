"""Products with bit planes by table lookups, eight samples and sixteen columns per step.

A byte of a plane selects a subset of eight samples. So A @ x can look up, by that byte, the
precomputed sum of their rows of x; and A' @ y can add a row of y to the byte's bucket, and
distribute the buckets to the samples at the end. That is one vector addition where BLAS needs
eight.
"""

from functools import partial
from typing import Any

import numpy as np
from numba import types

from popstrat_dask.kernels.blocks import Block
from popstrat_dask.kernels.jit import (
    emit_add_to,
    emit_splat,
    emit_tree_sum,
    emit_vector_pointer,
    inline_kernel,
    kernel,
    llvm_intrinsic,
)
from popstrat_dask.typing import Floats, Ints

LANES = 16  # columns of x or y
VARIANT_BATCH_SIZE = 3_072  # their words stay in cache, and amortise a word's tables


_emit_row_pointer = partial(emit_vector_pointer, lanes=LANES)


def _emit_table_pointers(builder: Any, tables: Any, word: Any) -> list[Any]:
    """Emit a pointer to the row that each byte of `word` indexes in its 256-row table."""
    word_type = word.type
    bytes_ = (builder.and_(builder.lshr(word, word_type(8 * b)), word_type(255)) for b in range(8))
    return [
        builder.gep(tables, [builder.add(byte, word_type(256 * b))])
        for b, byte in enumerate(bytes_)
    ]


@llvm_intrinsic
def _gather_rows(typing_context: Any, tables: Any, word: Any, weight: Any, out: Any, j: Any) -> Any:
    """Add to ``out[j]`` the `weight` times the eight table rows that `word` indexes."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        table_rows = _emit_row_pointer(context, builder, tables, args[0])
        entries = _emit_table_pointers(builder, table_rows, args[1])
        terms = [builder.load(entry, align=1) for entry in entries]
        row = builder.gep(_emit_row_pointer(context, builder, out, args[3]), [args[4]])
        emit_add_to(
            builder,
            row,
            builder.fmul(emit_tree_sum(builder, terms), emit_splat(builder, args[2], LANES)),
        )
        return context.get_dummy_value()

    return types.void(tables, types.uint64, tables.dtype, out, types.int64), emit_code


@llvm_intrinsic
def _scatter_row(typing_context: Any, buckets: Any, word: Any, weight: Any, y: Any, j: Any) -> Any:
    """Add the `weight` times ``y[j]`` to the eight buckets that `word` indexes."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        y_rows = _emit_row_pointer(context, builder, y, args[3])
        row = builder.load(builder.gep(y_rows, [args[4]]), align=1)
        term = builder.fmul(row, emit_splat(builder, args[2], LANES))
        bucket_rows = _emit_row_pointer(context, builder, buckets, args[0])
        for entry in _emit_table_pointers(builder, bucket_rows, args[1]):
            emit_add_to(builder, entry, term)
        return context.get_dummy_value()

    return types.void(buckets, types.uint64, buckets.dtype, y, types.int64), emit_code


@llvm_intrinsic
def _add_row(typing_context: Any, out: Any, i: Any, a: Any, j: Any, b: Any, k: Any) -> Any:
    """Set ``out[i] = a[j] + b[k]``."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target, *terms = (
            builder.gep(
                _emit_row_pointer(context, builder, array_type, args[index]), [args[index + 1]]
            )
            for index, array_type in ((0, out), (2, a), (4, b))
        )
        builder.store(builder.fadd(*(builder.load(t, align=1) for t in terms)), target, align=1)
        return context.get_dummy_value()

    return types.void(out, types.int64, a, types.int64, b, types.int64), emit_code


@inline_kernel
def _allocate_tables(like: Floats) -> Floats:
    """Return 8 x 256 rows of zeros, aligned to a cache line."""
    flat = np.zeros((8 * 256 + 1) * LANES, like.dtype)
    offset = -flat.ctypes.data % np.uint64(64) // np.uint64(flat.itemsize)
    return flat[np.int64(offset) : np.int64(offset) + 8 * 256 * LANES]


@inline_kernel
def _copy_words(block: Block, first_row: int, end_row: int, first_word: int, out: Ints) -> None:
    """Copy up to eight words (a cache line) per row of planes to `out` (word, row, plane)."""
    for r in range(end_row - first_row):
        for w in range(min(8, block.planes.shape[2] - first_word)):
            out[w, r, 0] = block.planes[np.uint64(first_row + r), 0, np.uint64(first_word + w)]
            out[w, r, 1] = block.planes[np.uint64(first_row + r), 1, np.uint64(first_word + w)]


@kernel
def multiply_planes(block: Block, weights: Floats, x: Floats) -> Floats:
    """Sum, for each row of planes, ``weights[row, code] * x[sample]`` over its codes 1 to 3.

    `x` is (64 * words, `LANES`).
    """
    n_rows = len(block.planes)
    n_words = block.planes.shape[2]
    out = np.zeros((n_rows, LANES), x.dtype)
    tables = _allocate_tables(x)
    batch_size = -(-n_rows // -(-n_rows // VARIANT_BATCH_SIZE))
    words = np.empty((8, batch_size, 2), np.uint64)
    for first_row in range(0, n_rows, batch_size):
        end_row = min(first_row + batch_size, n_rows)
        for w in range(n_words):
            if w % 8 == 0:
                _copy_words(block, first_row, end_row, w, words)
            for sample in range(64):
                table, size = 256 * (sample >> 3), 1 << (sample & 7)
                for row in range(table, table + size):
                    _add_row(tables, row + size, tables, row, x, 64 * w + sample)
            for k in range(end_row - first_row):
                r = np.uint64(first_row + k)
                low = words[w & 7, k, 0]
                high = words[w & 7, k, 1]
                _gather_rows(tables, low & ~high, weights[r, 1], out, r)
                _gather_rows(tables, high & ~low, weights[r, 2], out, r)
                if low & high:
                    _gather_rows(tables, low & high, weights[r, 3], out, r)
    return out


@kernel
def add_planes_transposed(block: Block, weights: Floats, y: Floats, out: Floats) -> None:
    """Add ``weights[row, code] * y[row]`` to ``out[sample]`` for every code from 1 to 3.

    `y` is (rows, `LANES`), and `out` (64 * words, `LANES`).
    """
    n_rows = len(block.planes)
    n_words = block.planes.shape[2]
    buckets = _allocate_tables(y)
    batch_size = -(-n_rows // -(-n_rows // VARIANT_BATCH_SIZE))
    words = np.empty((8, batch_size, 2), np.uint64)
    for first_row in range(0, n_rows, batch_size):
        end_row = min(first_row + batch_size, n_rows)
        for w in range(n_words):
            if w % 8 == 0:
                _copy_words(block, first_row, end_row, w, words)
            for k in range(end_row - first_row):
                r = np.uint64(first_row + k)
                low = words[w & 7, k, 0]
                high = words[w & 7, k, 1]
                _scatter_row(buckets, low & ~high, weights[r, 1], y, r)
                _scatter_row(buckets, high & ~low, weights[r, 2], y, r)
                if low & high:
                    _scatter_row(buckets, low & high, weights[r, 3], y, r)
            # The upper half of a table is summed into its last sample, and added to the lower.
            for sample in range(63, -1, -1):
                table = 256 * (sample >> 3)
                size = 1 << (sample & 7)
                out_row = 64 * w + sample
                for row in range(table, table + size):
                    _add_row(buckets, row, buckets, row, buckets, row + size)
                half = size >> 1
                while half:
                    for row in range(table + size, table + size + half):
                        _add_row(buckets, row, buckets, row, buckets, row + half)
                    half >>= 1
                _add_row(out, out_row, out, out_row, buckets, table + size)
            buckets[:] = 0
