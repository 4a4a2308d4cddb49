"""Matrix products with a packed block.

The matrix A of a block is given by `values`, an (m, 4) array with the value of each code of
each variant: counts, mean-imputed counts or standardised genotypes. Code 0
is a rank-one term, so lists cost time in proportion to their carriers. Planes go through
`lookups`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from popstrat_dask.kernels.blocks import Block, count_block_codes
from popstrat_dask.kernels.jit import (
    allocate_aligned,
    emit_add_to,
    emit_splat,
    emit_vector_pointer,
    kernel,
    llvm_intrinsic,
)
from popstrat_dask.kernels.lookups import LANES, add_planes_transposed, multiply_planes
from popstrat_dask.typing import Floats, Ints


def compute_imputed_values(block: Block, dtype: type = np.float64) -> Floats:
    """Return the `values` of allele counts in which a missing call takes the variant's mean."""
    counts = count_block_codes(block)
    values: Floats = np.tile(np.arange(4, dtype=dtype), (block.n_variants, 1))
    n_called = block.n_samples - counts[:, 3]
    values[:, 3] = (counts[:, 1] + 2 * counts[:, 2]) / np.maximum(n_called, 1)
    return values


def compute_standardised_values(block: Block, dtype: type = np.float64) -> Floats:
    """Return the `values` (g - 2p) / sqrt(2p(1 - p)), and 0 where missing or monomorphic."""
    values = compute_imputed_values(block)
    mean = values[:, 3:]
    variance = mean * (1 - mean / 2)
    return ((values - mean) / np.sqrt(np.where(variance > 0, variance, np.inf))).astype(dtype)


def expand_block(block: Block, values: Floats, rows: Ints | None = None) -> Floats:
    """Unpack the variants `rows` of A, by default all, to a (len(rows), n) array."""
    rows = np.arange(block.n_variants) if rows is None else np.ascontiguousarray(rows, np.int64)
    return _expand_variants(block, values, rows)[:, : block.n_samples]


def multiply_block(block: Block, values: Floats, x: Floats) -> Floats:
    """Compute A @ x, (m, k), for x of shape (n, k), in the precision of `values`."""
    values = np.ascontiguousarray(values)
    out = np.empty((block.n_variants, x.shape[1]), values.dtype)
    dense_rows, weights = _compute_dense_weights(block, values)
    for columns, panel in _split_into_panels(x, 64 * block.planes.shape[2], values.dtype):
        sums = _multiply_lists(block, values, panel)
        if len(weights):
            sums[dense_rows] += multiply_planes(block, weights, panel)
        out[:, columns] = sums[:, : _get_width(columns)]
    return out


def multiply_block_transposed(block: Block, values: Floats, y: Floats) -> Floats:
    """Compute A' @ y, (n, k), for y of shape (m, k), in the precision of `values`."""
    values = np.ascontiguousarray(values)
    n = block.n_samples
    out = np.empty((n, y.shape[1]), values.dtype)
    dense_rows, weights = _compute_dense_weights(block, values)
    for columns, panel in _split_into_panels(y, len(y), values.dtype):
        sums = allocate_aligned((64 * block.planes.shape[2], LANES), values.dtype)
        sums[:] = values[:, 0] @ panel
        _add_lists_transposed(block, values, panel, sums)
        if len(weights):
            add_planes_transposed(block, weights, panel[dense_rows], sums)
        out[:, columns] = sums[:n, : _get_width(columns)]
    return out


def _compute_dense_weights(block: Block, values: Floats) -> tuple[Ints | slice, Floats]:
    """Return the variants on planes, and what each of their codes adds to code 0."""
    dense_rows = (
        slice(None) if len(block.planes) == block.n_variants else np.flatnonzero(block.row >= 0)
    )
    return dense_rows, values[dense_rows] - values[dense_rows, :1]


def _split_into_panels(x: Floats, n_rows: int, dtype: Any) -> Iterator[tuple[slice, Floats]]:
    """Split x into panels of `LANES` columns and `n_rows` rows, padded with zeros."""
    for first in range(0, x.shape[1], LANES):
        columns = slice(first, min(first + LANES, x.shape[1]))
        panel = allocate_aligned((n_rows, LANES), dtype)
        panel[len(x) :] = panel[:, _get_width(columns) :] = 0
        panel[: len(x), : _get_width(columns)] = x[:, columns]
        yield columns, panel


def _get_width(columns: slice) -> int:
    return columns.stop - columns.start


@llvm_intrinsic
def _expand_word(typing_context: Any, out: Any, start: Any, low: Any, high: Any, table: Any) -> Any:
    """Write `table[code]` for the 64 calls of a pair of words to `out`, from flat index `start`.

    Sixteen bits at a time serve as the mask of a vector select, which no loop written in
    Numba compiles to.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(out)(context, builder, args[0]).data
        lanes = ir.VectorType(context.get_value_type(out.dtype), LANES)
        v0, v1, v2, v3 = (
            emit_splat(builder, builder.extract_value(args[4], code), LANES) for code in range(4)
        )
        for shift in range(0, 64, 16):
            offset = ir.IntType(64)(shift)
            is_low, is_high = (
                builder.bitcast(
                    builder.trunc(builder.lshr(word, offset), ir.IntType(16)),
                    ir.VectorType(ir.IntType(1), 16),
                )
                for word in args[2:4]
            )
            selected = builder.select(
                is_high, builder.select(is_low, v3, v2), builder.select(is_low, v1, v0)
            )
            target = builder.gep(data, [builder.add(args[1], offset)])
            builder.store(selected, builder.bitcast(target, lanes.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.void(out, types.int64, types.uint64, types.uint64, table), emit_code


@kernel
def _expand_variants(block: Block, values: Floats, rows: Ints) -> Floats:
    n_words = block.planes.shape[2]
    out = np.empty((len(rows), 64 * n_words), values.dtype)
    for k, j in enumerate(rows):
        if block.row[j] >= 0:
            table = (values[j, 0], values[j, 1], values[j, 2], values[j, 3])
            low, high = block.planes[block.row[j], 0], block.planes[block.row[j], 1]
            for w in range(n_words):
                _expand_word(out, 64 * (k * n_words + w), low[w], high[w], table)
        else:
            out[k] = values[j, 0]
            for entry in block.carriers[block.start[j] : block.start[j + 1]]:
                out[k, entry >> 2] = values[j, entry & 3]
    return out


def _build_list_loop(transposed: bool) -> Any:
    """Build the loop over variant j's carriers, which holds the variant's row in registers.

    It adds the carriers' rows to the variant's or, if `transposed`, the variant's to theirs,
    each time weighted by what the carrier's code adds to code 0.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array_types = signature.args
        j, first, last = args[4:]
        variant_rows, sample_rows = (
            emit_vector_pointer(context, builder, array_types[a], args[a], LANES) for a in (0, 1)
        )
        values, carriers = (
            context.make_array(array_types[a])(context, builder, args[a]) for a in (2, 3)
        )
        table = builder.gep(values.data, [builder.mul(j, j.type(4))])
        row = builder.gep(variant_rows, [j])
        accumulator = cgutils.alloca_once_value(builder, builder.load(row, align=1))
        reference_value = builder.load(table)
        with cgutils.for_range(builder, last, start=first) as loop:
            entry = builder.zext(builder.load(builder.gep(carriers.data, [loop.index])), j.type)
            value = builder.load(builder.gep(table, [builder.and_(entry, j.type(3))]))
            sample_row = builder.gep(sample_rows, [builder.lshr(entry, j.type(2))])
            source, target = (accumulator, sample_row) if transposed else (sample_row, accumulator)
            weight = emit_splat(builder, builder.fsub(value, reference_value), LANES)
            emit_add_to(builder, target, builder.fmul(builder.load(source, align=1), weight))
        if not transposed:
            builder.store(builder.load(accumulator), row, align=1)
        return context.get_dummy_value()

    @llvm_intrinsic
    def traverse_list(
        _: Any,
        variant_rows: Any,
        sample_rows: Any,
        values: Any,
        carriers: Any,
        j: Any,
        first: Any,
        last: Any,
    ) -> Any:
        signature = types.void(variant_rows, sample_rows, values, carriers, *[types.int64] * 3)
        return signature, emit_code

    return traverse_list


_gather_carriers, _scatter_carriers = _build_list_loop(False), _build_list_loop(True)


@kernel
def _multiply_lists(block: Block, values: Floats, x: Floats) -> Floats:
    out = np.empty((len(block.row), LANES), x.dtype)
    totals = np.zeros(LANES)
    for i in range(len(x)):
        for c in range(LANES):
            totals[c] += x[i, c]
    for j in range(len(out)):
        for c in range(LANES):
            out[j, c] = values[j, 0] * totals[c]
    for j in range(len(out)):
        _gather_carriers(out, x, values, block.carriers, j, block.start[j], block.start[j + 1])
    return out


@kernel
def _add_lists_transposed(block: Block, values: Floats, y: Floats, out: Floats) -> None:
    for j in range(len(y)):
        _scatter_carriers(y, out, values, block.carriers, j, block.start[j], block.start[j + 1])
