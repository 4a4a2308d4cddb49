"""Dask arrays whose chunks are objects that stand for packed genotypes, and sums over them."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias

from popstrat_dask.typing import Floats

# Dask treats the chunks as NumPy arrays of this kind. They convert to one where it needs that.
META = np.empty((0, 0), np.float32)
SUM_FAN_IN = 8


def create_name(prefix: str) -> str:
    """Return a unique name for an array. Dask would otherwise hash every argument to make one."""
    return f"{prefix}-{uuid.uuid4().hex}"


def stack_chunks(chunks: Sequence[Delayed], lengths: Sequence[int], width: int) -> da.Array:
    """Return the (sum(lengths), width) array whose chunks along the first axis are `chunks`."""
    name = create_name("genotypes")
    layer: dict[Any, Alias] = {
        (name, i, 0): Alias((name, i, 0), chunk.key) for i, chunk in enumerate(chunks)
    }
    graph = HighLevelGraph.from_collections(name, layer, dependencies=chunks)
    return da.Array(graph, name, (tuple(lengths), (width,)), meta=META)


def map_chunks(
    function: Callable[..., Any], array: da.Array, *args: Any, name: str, width: int | None = None
) -> da.Array:
    """Return the array of ``function(chunk, *args)``, which has `width` columns if given."""
    return da.blockwise(
        function,
        "ij",
        *(array, "ij"),
        *(item for arg in args for item in (arg, None)),
        name=create_name(name),
        adjust_chunks=None if width is None else {"j": width},
        meta=META,
    )


def sum_chunks(
    function: Callable[..., Floats], array: da.Array, *args: Any, name: str, shape: tuple[int, int]
) -> da.Array:
    """Return the float64 sum of ``function(chunk, *args)``, of `shape`, by a tree reduction."""
    terms = map_chunks(function, array, *args, name=name, width=shape[1])
    if array.numblocks[0] <= SUM_FAN_IN:  # one task, whose graph takes half as long to build
        options: dict[str, Any] = {"new_axes": {"r": shape[0]}, "concatenate": False, "meta": META}
        return da.blockwise(_add_terms, "rj", terms, "ij", name=create_name(name), **options)
    return da.reduction(
        terms,
        _pass_term,
        _add_terms,
        axis=0,
        keepdims=True,
        dtype=np.float64,
        split_every=SUM_FAN_IN,
        name=f"{name}-sum",
        concatenate=False,
        output_size=shape[0],
        meta=META.astype(np.float64),
    )


def _pass_term(term: Floats, **_: Any) -> Floats:
    return term


def _add_terms(terms: list[Floats] | Floats, **_: Any) -> Floats:
    if not isinstance(terms, list):
        return terms
    total = terms[0].astype(np.float64)
    for term in terms[1:]:
        total += term
    return total
