"""Sums of products of genotype values for every pair of samples, by table look-up.

Four calls of a sample fill one byte. So for four variants and a block of columns, a table of at
most 256 rows holds what any sample adds to its row of the result, and one vector addition does
the work of four multiply-adds. This is the method of the Four Russians.
"""

from typing import Any

import numpy as np
from numba import types

from popstrat_dask.kernels.jit import (
    allocate_aligned,
    emit_tree_sum,
    emit_vector_pointer,
    inline_kernel,
    kernel,
    llvm_intrinsic,
)
from popstrat_dask.kernels.pairs import HIGH, LOW, UNCALLED
from popstrat_dask.typing import Floats, Ints

BLOCK_WIDTH = 32  # columns in a block; it divides 64
WORDS_IN_FLOAT32 = 16  # summed before they are added to the float64 result
NIBBLES = np.uint64(0x0F0F_0F0F_0F0F_0F0F)

# One buffer of rows holds: 4 variants x 4 codes, their sums in pairs, 8 tables, the totals.
PAIRS, TABLES, TABLE_ROWS = 16, 48, 259  # over 256, to avoid cache-set conflicts
TOTALS = TABLES + 8 * TABLE_ROWS


def add_products(
    left: Ints, right: Ints, u: Floats, w: Floats, lower_only: bool, out: Floats
) -> None:
    """Add ``u[v, code of the row] * w[v, code of the column]`` for each variant v on planes.

    `left` and `right` are sample-major planes from the module `pairs`. With `lower_only`, they are
    the same samples and only the lower triangle of `out` is valid.
    """
    tables = np.zeros((2, 64 * left.shape[2], 4), np.float32)
    tables[0, : len(u)], tables[1, : len(w)] = u, w
    n_codes = 3 + left[UNCALLED].any(axis=(0, 2))
    rows = allocate_aligned((TOTALS + 64 * left.shape[1], BLOCK_WIDTH), np.float32)
    _add_products(left, right, tables[0], tables[1], n_codes, lower_only, rows, out)


@llvm_intrinsic
def _sum_rows(typing_context: Any, rows: Any, target: Any, sources: Any) -> Any:
    """Set ``rows[target]`` to the sum of the rows in the tuple `sources`, as whole vectors."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row_pointer = emit_vector_pointer(context, builder, rows, args[0], BLOCK_WIDTH)
        terms = [
            builder.load(builder.gep(row_pointer, [builder.extract_value(args[2], k)]), align=64)
            for k in range(sources.count)
        ]
        builder.store(emit_tree_sum(builder, terms), builder.gep(row_pointer, [args[1]]), align=64)
        return context.get_dummy_value()

    return types.void(rows, types.int64, sources), emit_code


@kernel
def _add_products(
    left: Ints,
    right: Ints,
    u: Floats,
    w: Floats,
    n_codes: Ints,
    lower_only: bool,
    rows: Floats,
    out: Floats,
) -> None:
    for first_word in range(0, left.shape[2], WORDS_IN_FLOAT32):
        for column in range(0, out.shape[1], BLOCK_WIDTH):
            first_row = column if lower_only else 0
            q = column >> 6
            j = column & 63
            rows[TOTALS + first_row :] = 0
            for word in range(first_word, min(first_word + WORDS_IN_FLOAT32, left.shape[2])):
                low, high = right[LOW, q, word, j:], right[HIGH, q, word, j:]
                for nibble_parity in range(2):  # the even nibbles of the word, then the odd
                    for t in range(8):
                        v = 64 * word + 8 * t + 4 * nibble_parity
                        _fill_table(
                            low, high, u, w, v, n_codes[word], TABLES + t * TABLE_ROWS, rows
                        )
                    _add_table_rows(left, word, np.uint64(4 * nibble_parity), first_row, rows)
            for i in range(first_row, len(out)):
                target = out[i, column : column + BLOCK_WIDTH]
                for c in range(len(target)):
                    target[c] += rows[TOTALS + i, c]


@inline_kernel
def _fill_table(
    low: Ints,
    high: Ints,
    u: Floats,
    w: Floats,
    first_variant: int,
    n_codes: int,
    table_start: int,
    rows: Floats,
) -> None:
    """Fill the table of four variants. Its index has their low bits, then their high bits."""
    for k in range(4):
        v = np.uint64(first_variant + k)
        bit = np.uint64(1) << (v & np.uint64(63))
        w0, w1, w2, w3 = w[v, 0], w[v, 1], w[v, 2], w[v, 3]
        u0, u1, u2, u3 = u[v, 0], u[v, 1], u[v, 2], u[v, 3]
        row = np.uint64(4 * k)
        for c in range(BLOCK_WIDTH):
            even, odd = (w2 if high[c] & bit else w0), (w3 if high[c] & bit else w1)
            value = odd if low[c] & bit else even
            rows[row, c], rows[row + np.uint64(1), c] = u0 * value, u1 * value
            rows[row + np.uint64(2), c], rows[row + np.uint64(3), c] = u2 * value, u3 * value
    for a in range(4):
        for b in range(4):
            _sum_rows(rows, PAIRS + 4 * a + b, (a, 4 + b))
            _sum_rows(rows, PAIRS + 16 + 4 * a + b, (8 + a, 12 + b))
    for a in range(n_codes):
        for b in range(n_codes):
            byte = table_start + _spread_code_bits(a) + 2 * _spread_code_bits(b)
            for c in range(4):
                for d in range(4):
                    if n_codes == 4 or (c < 3 and d < 3):
                        sources = (PAIRS + 4 * a + b, PAIRS + 16 + 4 * c + d)
                        _sum_rows(
                            rows,
                            byte + 4 * _spread_code_bits(c) + 8 * _spread_code_bits(d),
                            sources,
                        )


@inline_kernel
def _spread_code_bits(code: int) -> int:
    """Move the low bit of `code` to bit 0, and the high bit to bit 4."""
    return (code & 1) + 8 * (code & 2)


@inline_kernel
def _add_table_rows(left: Ints, word: int, shift: Any, first_row: int, rows: Floats) -> None:
    for p in range(first_row >> 6, left.shape[1]):
        for i in range(np.uint64(max(first_row - 64 * p, 0)), np.uint64(64)):
            low, high = left[LOW, p, word, i] >> shift, left[HIGH, p, word, i] >> shift
            calls = np.int64(low & NIBBLES | (high & NIBBLES) << np.uint64(4))
            total = TOTALS + 64 * p + np.int64(i)
            a = _get_table_row(calls, 0)
            b = _get_table_row(calls, 1)
            c = _get_table_row(calls, 2)
            d = _get_table_row(calls, 3)
            e = _get_table_row(calls, 4)
            f = _get_table_row(calls, 5)
            g = _get_table_row(calls, 6)
            h = _get_table_row(calls, 7)
            _sum_rows(rows, total, (a, b, c, d, e, f, g, h, total))


@inline_kernel
def _get_table_row(calls: Any, t: int) -> int:
    return TABLES + t * TABLE_ROWS + (calls >> 8 * t & 255)
