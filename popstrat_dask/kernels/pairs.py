"""Sums over variants for every pair of samples: popcounts on planes, and pairs of carriers.

Each kernel adds to a tile `out`, with a row for each sample of `left` and a column for each of
`right`. With `lower_only`, the two are the same samples and only the lower triangle is valid.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from popstrat_dask.kernels.blocks import Block
from popstrat_dask.kernels.jit import allocate_aligned, emit_splat, kernel, llvm_intrinsic, popcount
from popstrat_dask.typing import Floats, Ints

LOW, HIGH, HET, UNCALLED = range(4)  # the planes of `transpose_planes`
WORDS_IN_CACHE = 32


def slice_samples(block: Block, first: int, last: int) -> Block:
    """Return the samples from `first` up to `last` of `block`.

    `first` must be a multiple of 64, and `last` a multiple of 64 or the sample count.
    """
    if last - first == block.n_samples:
        return block
    is_in_range = (block.carriers >= 4 * first) & (block.carriers < 4 * last)
    start = np.concatenate([[0], np.cumsum(is_in_range)])[block.start]
    planes = np.ascontiguousarray(block.planes[:, :, first // 64 : (last + 63) // 64])
    return Block(last - first, block.row, planes, start, block.carriers[is_in_range] - 4 * first)


def transpose_planes(planes: Ints) -> Ints:
    """Transpose (m, 2, panels) `planes`, in which a bit is a sample, so that a bit is a variant.

    Returns
    -------
    (4, panels, words, 64) uint64
        Entry [plane, p, w, i] holds variants 64w to 64w + 63 of sample 64p + i.
    """
    bits = allocate_aligned((4, planes.shape[2], (len(planes) + 63) // 64, 64), np.uint64)
    _transpose_bits(planes, bits)
    return bits


@kernel
def _transpose_bits(planes: Ints, bits: Ints) -> None:
    """Transpose 64 x 64 bit matrices by swapping off-diagonal blocks of size 32, 16, ..., 1."""
    panels = planes.shape[2]
    flat = planes.reshape(-1)
    squares = np.empty(128 * panels, np.uint64)
    for w in range(bits.shape[2]):
        source = flat[w * len(squares) : (w + 1) * len(squares)]
        for index in range(len(source)):
            squares[index] = source[index]
        squares[len(source) :] = 0
        half, mask = np.uint64(32), np.uint64(2**32 - 1)
        while half:
            stride = half * np.uint64(2 * panels)
            for group_start in range(np.uint64(0), np.uint64(len(squares)), stride + stride):
                for index in range(group_start, group_start + stride):
                    swap = (squares[index] >> half ^ squares[index + stride]) & mask
                    squares[index] ^= swap << half
                    squares[index + stride] ^= swap
            half >>= np.uint64(1)
            mask ^= mask << half
        for p in range(panels):
            for i in range(64):
                cell = np.uint64(2 * i * panels + p)
                low, high = squares[cell], squares[cell + np.uint64(panels)]
                bits[LOW, p, w, i], bits[HIGH, p, w, i] = low, high
                bits[HET, p, w, i] = low & ~high
                bits[UNCALLED, p, w, i] = low & high


def _build_counter(counts_opposite: bool) -> Any:
    """Build the inner loop: two samples against a panel of 64, with the counts held in registers.

    It counts the bits of ``a & b`` or, for opposite homozygotes, of
    ``(a_high ^ b_high) & ~(a | b)``, where a and b are the low planes.
    """
    word = ir.IntType(64)
    vector = ir.VectorType(word, 8)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, a_high, b, b_high, out = (
            context.make_array(array_type)(context, builder, value).data
            for array_type, value in zip(signature.args[:5], args, strict=False)
        )
        row, first, last = args[5:]
        vector_popcount = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector]), "llvm.ctpop.v8i64"
        )

        def emit_lane_pointer(data: Any, index: Any, offset: int) -> Any:
            pointer = builder.gep(data, [builder.add(index, word(offset))])
            return builder.bitcast(pointer, vector.as_pointer())

        def emit_broadcast(data: Any, index: Any, offset: int) -> Any:
            return emit_splat(
                builder, builder.load(builder.gep(data, [builder.add(index, word(offset))])), 8
            )

        cells = [(i, j) for j in range(0, 64, 8) for i in range(2)]
        totals = [cgutils.alloca_once(builder, vector) for _ in cells]
        out_offset = builder.mul(row, word(64))
        for (i, j), total in zip(cells, totals, strict=True):
            builder.store(
                builder.load(emit_lane_pointer(out, out_offset, 64 * i + j), align=8), total
            )
        with cgutils.for_range(builder, last, start=first) as loop:
            column_offset = builder.mul(loop.index, word(64))
            row_offset = builder.add(column_offset, row)
            for (i, j), total in zip(cells, totals, strict=True):
                x = emit_broadcast(a, row_offset, i)
                y = builder.load(emit_lane_pointer(b, column_offset, j), align=8)
                if counts_opposite:
                    high_xor = builder.xor(
                        emit_broadcast(a_high, row_offset, i),
                        builder.load(emit_lane_pointer(b_high, column_offset, j), align=8),
                    )
                    x, y = high_xor, builder.not_(builder.or_(x, y))
                bit_counts = builder.call(vector_popcount, [builder.and_(x, y)])
                builder.store(builder.add(builder.load(total), bit_counts), total)
        for (i, j), total in zip(cells, totals, strict=True):
            builder.store(
                builder.load(total), emit_lane_pointer(out, out_offset, 64 * i + j), align=8
            )
        return context.get_dummy_value()

    @llvm_intrinsic
    def count_panel(
        _: Any, a: Any, a_high: Any, b: Any, b_high: Any, out: Any, row: Any, first: Any, last: Any
    ) -> Any:
        return types.void(a, a_high, b, b_high, out, *[types.int64] * 3), emit_code

    return count_panel


_count_both, _count_opposite = _build_counter(False), _build_counter(True)


@kernel
def add_counts(
    left: Ints, right: Ints, a: int, b: int, weight: int, lower_only: bool, out: Ints
) -> None:
    """Add `weight` for each variant at which the row is on plane `a` and the column on `b`.

    `left` and `right` come from `transpose_planes`. For a = b = `HIGH`, count opposite homozygotes.
    """
    n_words = left.shape[2]
    square = np.empty((64, 64), np.int64)
    for p in range(left.shape[1]):
        for q in range(p + 1 if lower_only else right.shape[1]):
            square[:] = 0
            x = left[a, p]
            y = right[b, q]
            x_low = left[LOW, p]
            y_low = right[LOW, q]
            for first in range(0, n_words, WORDS_IN_CACHE):
                last = min(first + WORDS_IN_CACHE, n_words)
                for i in range(0, 64, 2):
                    if a == HIGH:
                        _count_opposite(x_low, x, y_low, y, square, i, first, last)
                    else:
                        _count_both(x, x, y, y, square, i, first, last)
            for i in range(min(64, len(out) - 64 * p)):
                target = out[64 * p + i, 64 * q : 64 * q + 64]
                for j in range(len(target)):
                    target[j] += weight * square[i, j]


@kernel
def add_pair_counts(bits: Ints, n_variants: int, first: Ints, second: Ints, out: Ints) -> None:
    """Add the counts of each pair (`first`, `second`), over the variants called in both, to `out`.

    The rows: opposite homozygotes, heterozygotes in both, in the first, in the second, and calls.
    """
    for k in range(len(first)):
        p, i, q, j = first[k] >> 6, first[k] & 63, second[k] >> 6, second[k] & 63
        out[4, k] += n_variants
        for w in range(bits.shape[2]):
            low, high = bits[LOW, p, w, i], bits[HIGH, p, w, i]
            other_low, other_high = bits[LOW, q, w, j], bits[HIGH, q, w, j]
            het, other_het = low & ~high, other_low & ~other_high
            uncalled = low & high | other_low & other_high
            out[0, k] += popcount((high ^ other_high) & ~(low | other_low))
            out[1, k] += popcount(het & other_het)
            out[2, k] += popcount(het & ~uncalled)
            out[3, k] += popcount(other_het & ~uncalled)
            out[4, k] -= popcount(uncalled)


@kernel
def add_list_products(
    left: Block, right: Block, u: Any, w: Any, lower_only: bool, out: Any
) -> None:
    """Add ``u[v, code of the row] * w[v, code of the column]`` for each listed variant v.

    Relative to the value of code 0, a product is a constant, a term for each sample, and a term
    that only pairs of carriers have. Either table may be a single row that serves all variants.
    """
    row_terms, column_terms = np.zeros(len(out), out.dtype), np.zeros(out.shape[1], out.dtype)
    constant = out.dtype.type(0)
    for v in range(len(left.row)):
        if left.row[v] >= 0:
            continue
        x, y = min(v, len(u) - 1), min(v, len(w) - 1)
        constant += u[x, 0] * w[y, 0]
        first, last = right.start[v], right.start[v + 1]
        for index in range(first, last):
            column_entry = right.carriers[index]
            column_terms[column_entry >> 2] += u[x, 0] * (w[y, column_entry & 3] - w[y, 0])
        for k in range(left.start[v], left.start[v + 1]):
            row_entry = left.carriers[k]
            i = np.uint64(row_entry >> 2)
            delta = u[x, row_entry & 3] - u[x, 0]
            if delta != 0:
                row_terms[i] += delta * w[y, 0]
                for index in range(np.uint64(first), np.uint64(k + 1 if lower_only else last)):
                    column_entry = right.carriers[index]
                    out[i, np.uint64(column_entry >> 2)] += delta * (
                        w[y, column_entry & 3] - w[y, 0]
                    )
    if constant != 0 or row_terms.any() or column_terms.any():
        for row in range(len(out)):
            for j in range(row + 1 if lower_only else out.shape[1]):
                out[row, j] += constant + row_terms[row] + column_terms[j]


@kernel
def mirror_lower_triangle(square: Floats | Ints) -> None:
    """Copy the lower triangle to the upper, in tiles that stay in cache."""
    n = len(square)
    for first_row in range(0, n, 32):
        for first_column in range(0, first_row + 1, 32):
            for j in range(first_column, min(first_column + 32, n)):
                for i in range(max(first_row, j + 1), min(first_row + 32, n)):
                    square[j, i] = square[i, j]
