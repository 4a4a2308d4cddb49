"""Similarity matrices on Dask: one square summed over blocks, or a triangle of tiles."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed

from popstrat_dask.exceptions import InputError, InsufficientDataError
from popstrat_dask.execution.checkpoints import stream_with_checkpoints
from popstrat_dask.execution.memory import require_memory
from popstrat_dask.execution.scheduler import (
    get_max_thread_count,
    persist_collections,
    stream_results,
)
from popstrat_dask.genotypes.arrays import META, create_name, map_chunks
from popstrat_dask.genotypes.reader import ChunkReader
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.io.gcta import Tile
from popstrat_dask.kernels.blocks import concatenate_blocks
from popstrat_dask.kernels.pairs import slice_samples
from popstrat_dask.kernels.products import compute_standardised_values
from popstrat_dask.structure.memory_estimates import (
    SUM_BYTES_PER_PAIR,
    TASK_BYTES,
    THREADS_ADVICE,
    count_local_tasks,
    count_resident_results,
    estimate_tile_bytes,
)
from popstrat_dask.structure.pair_sums import OPPOSITE_WEIGHT, PairSums, SampleBlock
from popstrat_dask.typing import Floats, Ints

MAX_VARIANTS = 2**28  # four times as many still fit the int32 counts


def get_tile_size() -> int:
    """Return the samples on a side of a tile, rounded up to whole words of a bit plane."""
    return 64 * math.ceil(dask.config.get("popstrat.tile-size", 2_048) / 64)


def is_single_tile(sample_count: int) -> bool:
    """Return whether the matrix is one tile, whose tasks split the variants and not the samples."""
    return sample_count <= dask.config.get("popstrat.single-tile-max-samples", 4_096)


def compute_similarity_with_counts(selection: Selection, matrix: str) -> tuple[Floats, Ints]:
    """Return a dense matrix, as float32, and the count of variants for each entry."""
    sample_count = selection.n_samples
    if not selection.missing.any():
        counts = np.broadcast_to(np.int32(len(selection)), (sample_count, sample_count))
        return compute_similarity(selection, matrix), counts
    if is_single_tile(sample_count):
        tile = next(stream_tiles(selection, matrix))
        return tile.similarity, tile.n_variants
    require_matrix_memory(sample_count, matrix, selection, pair_bytes=8)
    similarity, counts = (
        np.empty((sample_count, sample_count), np.float32),
        np.empty((sample_count, sample_count), np.int32),
    )
    for rows, columns, values, tile_counts in stream_tiles(selection, matrix):
        similarity[rows, columns], similarity[columns, rows] = values, values.T
        counts[rows, columns], counts[columns, rows] = tile_counts, tile_counts.T
    return similarity, counts


def compute_similarity(selection: Selection, matrix: str) -> Floats:
    """Return a dense matrix, as float32, without the counts of variants."""
    sample_count = selection.n_samples
    if is_single_tile(sample_count):
        return next(stream_tiles(selection, matrix)).similarity
    require_matrix_memory(sample_count, matrix, selection)
    similarity = np.empty((sample_count, sample_count), np.float32)
    for rows, columns, values, _ in stream_tiles(selection, matrix):
        similarity[rows, columns], similarity[columns, rows] = values, values.T
    return similarity


def require_matrix_memory(
    sample_count: int, matrix: str, selection: Selection | None = None, pair_bytes: int = 4
) -> None:
    """Raise unless a dense matrix, of `pair_bytes` for each entry, can be computed in memory."""
    require_memory(
        pair_bytes * sample_count**2 + estimate_workspace_bytes(sample_count, matrix, selection),
        f"The {matrix} matrix of {sample_count:,} samples",
        "`write_kinship` (popstrat kinship) writes it in tiles; `related_pairs`, `sparse_kinship` "
        "and the PCs of the GRM do not store it.",
    )


def require_tile_memory(
    sample_count: int, matrix: str, selection: Selection | None = None, buffer_bytes: int = 0
) -> None:
    """Raise unless `map_tiles` can run while its caller buffers `buffer_bytes` of results."""
    require_memory(
        buffer_bytes + estimate_workspace_bytes(sample_count, matrix, selection),
        f"Comparing {sample_count:,} samples in tiles ({matrix})",
        THREADS_ADVICE,
    )


def estimate_workspace_bytes(sample_count: int, matrix: str, selection: Selection | None) -> int:
    """Estimate the peak of `map_tiles`. Without `selection`, assume few, complete variants."""
    has_missing = selection is not None and bool(selection.missing.any())
    if is_single_tile(sample_count):
        # Each task returns partial sums for the whole tile. A cluster's are fetched one by one.
        task_count = 1 if selection is None else _count_groups(selection)
        running_count = count_local_tasks(task_count)
        partial_count = min(task_count, count_resident_results(running_count))
        partial_bytes = SUM_BYTES_PER_PAIR[matrix][has_missing] * sample_count**2
        return (
            estimate_tile_bytes(sample_count, 1, matrix, has_missing)
            + (partial_count - 1) * partial_bytes
            + (running_count - 1) * TASK_BYTES
        )
    packed_bytes = 0 if selection is None else _count_packed_bytes(selection)
    persisted_bytes = packed_bytes if packed_bytes <= _get_max_persisted_bytes() else 0
    tile_count = _count_tiles(sample_count)
    return persisted_bytes + estimate_tile_bytes(get_tile_size(), tile_count, matrix, has_missing)


def stream_tiles(selection: Selection, matrix: str) -> Iterator[Tile]:
    """Yield the tiles on and below the diagonal. Only KING may have undefined entries."""
    min_variants = 2 if matrix == "cov" else 1
    if len(selection) < min_variants:
        raise InsufficientDataError(
            f"The {matrix} matrix needs at least {min_variants} variants, got {len(selection)}."
        )
    for tile in map_tiles(selection, matrix, _return_tile):
        if matrix != "king" and selection.missing.any() and tile.n_variants.min() < min_variants:
            i, j = np.unravel_index(tile.n_variants.argmin(), tile.n_variants.shape)
            ids = selection.samples["iid"].iloc[[tile.rows.start + i, tile.columns.start + j]]
            raise InsufficientDataError(
                f"Samples {ids.iloc[0]!r} and {ids.iloc[1]!r} have too few calls in common for a "
                "similarity. Drop poorly called samples, e.g. with --max-sample-missing 0.1."
            )
        yield tile


def map_tiles(
    selection: Selection, matrix: str, function: Callable[[Tile], Any], key: Any = None
) -> Iterator[Any]:
    """Yield `function` of each tile on and below the diagonal, applied in the tile's task.

    With a `key` that identifies `function`, an interrupted command keeps the finished results.
    """
    if len(selection) > MAX_VARIANTS:
        raise InputError(
            f"A matrix takes at most {MAX_VARIANTS:,} variants, got {len(selection):,}. "
            "Use --n-variants."
        )
    sample_count = selection.n_samples
    description = f"Comparing samples ({matrix})"
    require_tile_memory(sample_count, matrix, selection)
    if is_single_tile(sample_count):
        all_samples = slice(0, sample_count)
        readers = selection.to_reader_array(_split_variants(selection))
        group_count = _count_groups(selection)
        groups = (readers.blocks[first::group_count] for first in range(group_count))
        tasks: Iterator[Delayed] = (
            _apply_blockwise(_sum_chunks, "", group, "ia", matrix, None).to_delayed(False).item()
            for group in groups
        )
        sums = reduce(PairSums.merge_sums, stream_results(tasks, description, group_count))
        yield function(Tile(all_samples, all_samples, *sums.compute_tile()))
        return
    tasks = _build_tile_tasks(selection, matrix, function)
    tile_count = _count_tiles(sample_count)
    if key is None:
        yield from stream_results(tasks, description, tile_count)
    else:
        yield from stream_with_checkpoints(
            tasks, description, tile_count, key=(selection, get_tile_size(), key)
        )


def _get_max_persisted_bytes() -> int:
    """Return the size up to which genotypes are read once, instead of once for each tile."""
    return max(1, dask.config.get("popstrat.tile-persisted-bytes", 2**30))


def _count_packed_bytes(selection: Selection) -> int:
    return int(selection.packed_size.sum(dtype=np.int64))


def _count_tiles(sample_count: int) -> int:
    return math.comb(math.ceil(sample_count / get_tile_size()) + 1, 2)


def _build_tile_tasks(
    selection: Selection, matrix: str, function: Callable[[Tile], Any]
) -> Iterator[Delayed]:
    """Yield the tasks of the lower triangle, with the graph of one row of tiles at a time."""
    tile_size = get_tile_size()
    readers = selection.to_reader_array()
    samples = da.arange(selection.n_samples, chunks=tile_size)
    sample_blocks = None
    if _count_packed_bytes(selection) <= _get_max_persisted_bytes():
        chunks = map_chunks(_read_sample_block, readers, matrix, name="read-genotypes")
        (sample_blocks,) = persist_collections(
            [_apply_blockwise(_slice_sample_block, "ij", chunks, "ia", samples, "j")],
            "Reading variants",
        )
    for row, start in enumerate(range(0, selection.n_samples, tile_size)):
        rows = slice(start, min(start + tile_size, selection.n_samples))
        arguments = (matrix, None, rows, None, samples.blocks[: row + 1], "j", function, None)
        if sample_blocks is None:
            tiles = _apply_blockwise(_read_tile, "j", readers, "ia", *arguments)
        else:
            left, right = sample_blocks.blocks[:, row], sample_blocks.blocks[:, : row + 1]
            tiles = _apply_blockwise(
                _multiply_sample_blocks, "j", left, "ia", right, "ij", *arguments
            )
        yield from tiles.to_delayed(optimize_graph=False)


def _apply_blockwise(function: Callable[..., Any], output_index: str, *args: Any) -> da.Array:
    """Apply `da.blockwise`. The chunks along a contracted index arrive as nested lists."""
    name = create_name("comparing-samples")
    return da.blockwise(
        function, output_index, *args, name=name, align_arrays=False, concatenate=False, meta=META
    )


def _split_variants(selection: Selection) -> list[slice]:
    return selection.split_into_slices(max(4096, len(selection) // get_max_thread_count()))


def _count_groups(selection: Selection) -> int:
    """Return the number of tasks for a single tile: few, as each returns sums for all of it."""
    chunk_count = len(_split_variants(selection))
    min_count = _count_packed_bytes(selection) // _get_max_persisted_bytes()
    if selection.store.has_unpacked_calls:
        min_count = chunk_count // 2
    return min(chunk_count, get_max_thread_count() * (1 + min_count // get_max_thread_count()))


def _read_sample_block(reader: ChunkReader, matrix: str) -> SampleBlock:
    block = reader.read_calls()
    values = np.empty((0, 4)) if matrix in OPPOSITE_WEIGHT else compute_standardised_values(block)
    return SampleBlock(block, values)


def _slice_sample_block(sample_blocks: Sequence[SampleBlock], samples: Ints | range) -> SampleBlock:
    ((block, values),) = sample_blocks
    return SampleBlock(slice_samples(block, int(samples[0]), int(samples[-1]) + 1), values)


def _sum_chunks(readers: Sequence[Sequence[ChunkReader]], matrix: str) -> PairSums:
    return _sum_pairs(matrix, ([_read_sample_block(reader, matrix)] for (reader,) in readers))


def _read_tile(
    readers: Sequence[Sequence[ChunkReader]], matrix: str, rows: slice, columns: Ints, function: Any
) -> Any:
    sides = [range(rows.start, rows.stop)]
    if columns[0] != rows.start:
        sides.append(range(columns[0], columns[-1] + 1))
    chunks = (_read_sample_block(reader, matrix) for (reader,) in readers)
    sums = _sum_pairs(
        matrix, ([_slice_sample_block([chunk], side) for side in sides] for chunk in chunks)
    )
    return function(Tile(rows, slice(sides[-1].start, sides[-1].stop), *sums.compute_tile()))


def _multiply_sample_blocks(
    left: Sequence[Sequence[SampleBlock]],
    right: Sequence[SampleBlock],
    matrix: str,
    rows: slice,
    columns: Ints,
    function: Any,
) -> Any:
    pairs = (
        [*row_block, sample_block] for row_block, sample_block in zip(left, right, strict=True)
    )
    sums = _sum_pairs(matrix, left if columns[0] == rows.start else pairs)
    return function(Tile(rows, slice(int(columns[0]), int(columns[-1]) + 1), *sums.compute_tile()))


def _sum_pairs(matrix: str, chunks: Iterable[Sequence[SampleBlock]]) -> PairSums:
    """Sum over `chunks`, each the row and column blocks, or one block on the diagonal."""
    sums = None
    for sample_blocks in _join_short_chunks(chunks):
        shape = sample_blocks[0].block.n_samples, sample_blocks[-1].block.n_samples
        sums = sums or PairSums(matrix, shape, diagonal=len(sample_blocks) == 1)
        sums.add_batch(sample_blocks[0], sample_blocks[-1])
    assert sums is not None
    return sums


def _join_short_chunks(chunks: Iterable[Sequence[SampleBlock]]) -> Iterator[list[SampleBlock]]:
    """Join consecutive chunks into batches, because each batch costs one sweep over the tile."""
    batch_bytes = dask.config.get("popstrat.tile-batch-bytes", 2**23)
    pending = []
    pending_bytes = 0
    for chunk in chain(chunks, [None]):
        if chunk is not None:
            pending.append(chunk)
            pending_bytes += sum(array.nbytes for array in chunk[0].block[1:])
        if pending and (chunk is None or pending_bytes >= batch_bytes):
            values = np.concatenate([sample_blocks[0].values for sample_blocks in pending])
            yield [
                SampleBlock(
                    concatenate_blocks([sample_block.block for sample_block in sample_blocks]),
                    values,
                )
                for sample_blocks in zip(*pending, strict=True)
            ]
            pending.clear()
            pending_bytes = 0


def _return_tile(tile: Tile) -> Tile:
    return tile
