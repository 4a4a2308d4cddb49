"""Selection of variants and samples from a block without unpacking it."""

import numpy as np

from popstrat_dask.kernels.blocks import (
    ONE,
    Block,
    build_full_mask,
    flip_planes,
    unpack_bits,
    write_planes,
)
from popstrat_dask.kernels.jit import kernel, popcount
from popstrat_dask.typing import Bools, Ints


def take_subset(
    block: Block, rows: Ints, sample_mask: Ints | None = None, flip: Bools | None = None
) -> Block:
    """Copy the variants `rows`, in that order.

    Parameters
    ----------
    sample_mask : (words,) uint64
        A bit mask of the samples to keep. By default, all of them.
    flip : (len(rows),) bool
        Whether to count the other allele of each variant.
    """
    rows = np.ascontiguousarray(rows, np.int64)
    flip = np.zeros(len(rows), bool) if flip is None else flip
    n = block.n_samples
    subset = Block(n, *_copy_variants(block, rows, flip, build_full_mask(n)))
    if sample_mask is None:
        return subset
    is_kept = unpack_bits(sample_mask, n)
    new_index = np.where(is_kept, np.cumsum(is_kept) - 1, -1)
    n_kept = int(is_kept.sum())
    planes = _compress_planes(subset.planes, sample_mask, (n_kept + 63) // 64)
    start, carriers = _compress_lists(subset.start, subset.carriers, new_index)
    return Block(n_kept, subset.row, planes, start, carriers)


@kernel
def _copy_variants(
    block: Block, rows: Ints, flip: Bools, all_samples: Ints
) -> tuple[Ints, Ints, Ints, Ints]:
    row = np.empty(len(rows), np.int32)
    start = np.zeros(len(rows) + 1, np.int64)
    n_dense = 0
    for k, j in enumerate(rows):
        if block.row[j] >= 0 or flip[k]:  # a flipped list would hold nearly all samples
            row[k] = n_dense
            start[k + 1] = start[k]
            n_dense += 1
        else:
            row[k] = -1
            start[k + 1] = start[k] + block.start[j + 1] - block.start[j]
    planes = np.empty((n_dense, 2, len(all_samples)), np.uint64)
    carriers = np.empty(start[-1], np.uint32)
    size = np.uint64(2 * len(all_samples))
    source_words = block.planes.reshape(-1)
    target_words = planes.reshape(-1)
    for k, j in enumerate(rows):
        if block.row[j] >= 0:
            source = size * np.uint64(block.row[j])
            target = size * np.uint64(row[k])
            for offset in range(size):
                target_words[target + offset] = source_words[source + offset]
        elif flip[k]:
            planes[row[k]] = 0
            write_planes(block, j, planes[row[k]])
        if flip[k]:
            flip_planes(planes[row[k]], all_samples)
        source, target = np.uint64(block.start[j]), np.uint64(start[k])
        for offset in range(np.uint64(start[k + 1] - start[k])):
            carriers[target + offset] = block.carriers[source + offset]
    return row, planes, start, carriers


@kernel
def _compress_lists(start: Ints, carriers: Ints, new_index: Ints) -> tuple[Ints, Ints]:
    """Renumber the samples of every list, dropping those whose `new_index` is -1."""
    new_start = np.zeros(len(start), np.int64)
    new_carriers = np.empty(len(carriers) + 1, np.uint32)
    n_entries = 0
    for j in range(len(start) - 1):
        for source in range(np.uint64(start[j]), np.uint64(start[j + 1])):
            entry = carriers[source]
            sample = new_index[np.uint64(entry >> 2)]
            new_carriers[np.uint64(n_entries)] = sample << 2 | entry & 3
            n_entries += sample >= 0
        new_start[j + 1] = n_entries
    return new_start, new_carriers[:n_entries]


@kernel
def _compress_planes(planes: Ints, sample_mask: Ints, n_words: int) -> Ints:
    """Remove the bits of the samples outside `sample_mask` from each plane.

    A kept bit must move down by the number of dropped bits below it in its word. If that distance
    is applied one binary digit at a time, lowest first, no two bits collide, so six masked shifts
    compress a word. The compressed words are then concatenated.
    """
    move_masks = np.zeros((6, len(sample_mask)), np.uint64)
    for w, word in enumerate(sample_mask):
        n_dropped = 0
        for bit in range(64):
            if word >> np.uint64(bit) & ONE:
                for digit in range(6):
                    moved = n_dropped & (1 << digit) - 1
                    must_move = np.uint64(n_dropped >> digit & 1)
                    move_masks[digit, w] |= must_move << np.uint64(bit - moved)
            else:
                n_dropped += 1
    out = np.empty((len(planes), 2, n_words), np.uint64)
    compressed = np.empty(len(sample_mask), np.uint64)
    packed = np.zeros(n_words + 2, np.uint64)
    for r in range(len(planes)):
        for plane in range(2):
            for w in range(len(sample_mask)):
                word = planes[r, plane, w] & sample_mask[w]
                for digit in range(6):
                    moving_bits = word & move_masks[digit, w]
                    word = word ^ moving_bits | moving_bits >> np.uint64(1 << digit)
                compressed[w] = word
            bit_offset, pending = np.uint64(0), np.uint64(0)
            for w in range(len(sample_mask)):
                word = compressed[w]
                shift = bit_offset & np.uint64(63)
                pending |= word << shift
                packed[bit_offset >> np.uint64(6)] = pending
                size = np.uint64(popcount(sample_mask[w]))
                overflow = word >> ONE >> (np.uint64(63) - shift)
                pending = overflow if shift + size >= 64 else pending
                bit_offset += size
            packed[bit_offset >> np.uint64(6)] = pending
            for w in range(n_words):
                out[r, plane, w] = packed[w]
    return out
