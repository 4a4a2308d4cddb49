"""The decorators, bit instructions and vector instructions that the kernels share."""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import extending, njit, types

from popstrat_dask.kernels.cache import enable_cache


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` on first use, cache it on disk, and run it without the GIL."""
    return _compile_cached(function)


def reassociating_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a `kernel` whose floating-point sums may be reordered, so that they vectorise."""
    return _compile_cached(function, fastmath={"reassoc", "contract", "nsz"})


def nonallocating_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a `kernel` that allocates nothing, and so needs no reference counting."""
    return _compile_cached(function, _nrt=False)


def _compile_cached[F: Callable[..., Any]](function: F, **options: Any) -> F:
    dispatcher = njit(nogil=True, error_model="numpy", **options)(function)
    enable_cache(dispatcher)
    return cast(F, dispatcher)


def inline_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a helper into each kernel that calls it, for use in the innermost loops."""
    return cast(F, njit(forceinline=True, error_model="numpy")(function))


def llvm_intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Declare a function that emits LLVM code. Its callers omit the typing context."""
    return extending.intrinsic(function)


@llvm_intrinsic
def popcount(typing_context: Any, word: Any) -> Any:
    """Count the set bits of a uint64. LLVM vectorises a plain loop over it where it can."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), emit_code


@llvm_intrinsic
def find_lowest_bit(typing_context: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of a uint64, or 64 if there is none."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], context.get_constant(types.boolean, False))

    return types.int64(types.uint64), emit_code


def allocate_aligned(shape: tuple[int, ...], dtype: Any) -> Any:
    """Allocate an array that starts on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def emit_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, lanes: int) -> Any:
    """Emit a pointer to a C-contiguous array as rows of `lanes`."""
    row = ir.VectorType(context.get_value_type(array_type.dtype), lanes)
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(data, row.as_pointer())


def emit_splat(builder: Any, scalar: Any, lanes: int) -> Any:
    """Emit a vector of copies of `scalar`."""
    undefined = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    index = ir.IntType(32)
    first = builder.insert_element(undefined, scalar, index(0))
    return builder.shuffle_vector(first, undefined, ir.Constant(ir.VectorType(index, lanes), None))


def emit_add_to(builder: Any, row: Any, vector: Any) -> None:
    """Emit ``*row += vector``."""
    builder.store(builder.fadd(builder.load(row, align=1), vector), row, align=1)


def emit_tree_sum(builder: Any, terms: list[Any]) -> Any:
    """Emit a pairwise sum of floats, so that the additions are pipelined."""
    while len(terms) > 1:
        terms = [*terms[2:], builder.fadd(*terms[:2])]
    return terms[0]
