"""Packed genotypes: bit planes for frequent variants and carrier lists for rare ones.

A call is a two-bit code: 0, 1 or 2 copies of the counted allele, or `MISSING`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from popstrat_dask.kernels.jit import find_lowest_bit, kernel, popcount
from popstrat_dask.typing import Bools, Ints

MISSING = 3
ONE = np.uint64(1)


class Block(NamedTuple):
    """The calls of m variants. Each has either bit planes or a carrier list.

    Attributes
    ----------
    n_samples
    row : (m,) int32
        The variant's row in `planes`, or -1 if it has a carrier list.
    planes : (rows, 2, words) uint64
        Bit i of plane 0 is the low bit of sample i's code, and plane 1 has the high bit.
        Bits past the last sample are zero.
    start : (m + 1,) int64
        Variant j's list is ``carriers[start[j]:start[j + 1]]``.
    carriers : uint32
        ``sample << 2 | code`` for every code but 0, missing calls too, by ascending sample.
    """

    n_samples: int
    row: Ints
    planes: Ints
    start: Ints
    carriers: Ints

    @property
    def n_variants(self) -> int:
        return len(self.row)


def pack_bits(flags: Bools) -> Ints:
    """Pack (..., n) `flags` into (..., words) uint64, padded with zeros."""
    n = flags.shape[-1]
    packed = np.zeros((*flags.shape[:-1], (n + 63) // 64 * 8), np.uint8)
    packed[..., : (n + 7) // 8] = np.packbits(flags, axis=-1, bitorder="little")
    return packed.view(np.uint64)


def unpack_bits(words: Ints, n: int) -> Bools:
    """Unpack (..., words) uint64 into (..., n) flags."""
    return np.unpackbits(words.view(np.uint8), axis=-1, count=n, bitorder="little").view(bool)


def build_full_mask(n_samples: int) -> Ints:
    """Return the bit mask that selects all `n_samples` samples."""
    return pack_bits(np.ones(n_samples, bool))


def from_planes(planes: Ints, n_samples: int) -> Block:
    """Build a block from (m, 2, words) `planes`, with carrier lists where these are smaller."""
    length = _count_nonzero(planes)
    is_dense = length > n_samples // 16  # an entry takes 32 bits, and a call on planes takes 2
    row, start = build_block_index(np.where(is_dense, -1, length))
    return Block(n_samples, row, planes[is_dense], start, list_carriers(planes, start))


@kernel
def build_block_index(length: Ints) -> tuple[Ints, Ints]:
    """Return a block's `row` and `start` from its list lengths, where -1 marks bit planes."""
    row = np.empty(len(length), np.int32)
    start = np.zeros(len(length) + 1, np.int64)
    n_dense = n_carriers = 0
    for j, size in enumerate(length):
        row[j] = n_dense if size < 0 else -1
        n_dense += size < 0
        n_carriers += max(size, 0)
        start[j + 1] = n_carriers
    return row, start


def get_list_lengths(block: Block) -> Ints:
    """Return the length of each variant's carrier list, or -1 if it has bit planes."""
    return np.where(block.row >= 0, -1, np.diff(block.start))


def concatenate_blocks(blocks: Sequence[Block]) -> Block:
    """Concatenate `blocks` of the same samples along the variant axis."""
    if len(blocks) == 1:
        return blocks[0]
    row, start = build_block_index(np.concatenate([get_list_lengths(block) for block in blocks]))
    planes = np.concatenate([block.planes for block in blocks])
    carriers = np.concatenate([block.carriers for block in blocks])
    return Block(blocks[0].n_samples, row, planes, start, carriers)


def count_block_codes(block: Block, sample_mask: Ints | None = None) -> Ints:
    """Return the (m, 4) counts of each code among the samples in `sample_mask`, by default all."""
    return _count_codes(
        block, build_full_mask(block.n_samples) if sample_mask is None else sample_mask
    )


def to_codes(block: Block) -> Ints:
    """Unpack a block to an (m, n) uint8 array of codes."""
    bits = unpack_bits(to_planes(block), block.n_samples).view(np.uint8)
    return bits[:, 0] | bits[:, 1] << 1


@kernel
def to_planes(block: Block) -> Ints:
    """Return the (m, 2, words) uint64 bit planes of all variants."""
    planes = np.zeros((len(block.row), 2, block.planes.shape[2]), np.uint64)
    for j in range(len(block.row)):
        write_planes(block, j, planes[j])
    return planes


@kernel
def write_planes(block: Block, j: int, out: Ints) -> None:
    """Write variant j into the (2, words) planes `out`, which must start as zeros."""
    if block.row[j] >= 0:
        for plane in range(2):
            source = block.planes[block.row[j], plane]
            target = out[plane]
            for w in range(len(source)):
                target[w] = source[w]
    for entry in block.carriers[block.start[j] : block.start[j + 1]]:
        word = entry >> 8
        bit = np.uint64(entry >> 2 & 63)
        out[0, word] |= np.uint64(entry & 1) << bit
        out[1, word] |= np.uint64(entry >> 1 & 1) << bit


@kernel
def flip_planes(planes: Ints, sample_mask: Ints) -> None:
    """Count the other allele in the (2, words) `planes`: swap the codes 0 and 2."""
    for w in range(len(sample_mask)):
        planes[1, w] ^= ~planes[0, w] & sample_mask[w]


@kernel
def _count_nonzero(planes: Ints) -> Ints:
    length = np.empty(len(planes), np.int64)
    for j in range(len(planes)):
        total = 0
        for w in range(planes.shape[2]):
            total += popcount(planes[j, 0, w] | planes[j, 1, w])
        length[j] = total
    return length


@kernel
def list_carriers(planes: Ints, start: Ints) -> Ints:
    """Convert `planes` to entries of `Block.carriers`. Variant j's begin at ``start[j]``."""
    carriers = np.empty(start[-1], np.uint32)
    for j in range(len(planes)):
        entry_index = start[j]
        w = 0
        while entry_index < start[j + 1]:
            low, high = planes[j, 0, w], planes[j, 1, w]
            remaining_bits = low | high
            while remaining_bits:
                bit = np.uint64(find_lowest_bit(remaining_bits))
                code = (low >> bit & ONE) | (high >> bit & ONE) << ONE
                carriers[entry_index] = (64 * w + np.int64(bit)) << 2 | np.int64(code)
                entry_index += 1
                remaining_bits &= remaining_bits - ONE
            w += 1
    return carriers


@kernel
def _count_codes(block: Block, sample_mask: Ints) -> Ints:
    n = 0
    for word in sample_mask:
        n += popcount(word)
    counts = np.empty((len(block.row), 4), np.int32)
    planes, start, carriers = block.planes, block.start, block.carriers
    for j, row in enumerate(block.row):
        low = high = both = np.int64(0)
        if row >= 0:
            for w in range(len(sample_mask)):
                a, b = planes[row, 0, w] & sample_mask[w], planes[row, 1, w] & sample_mask[w]
                low += popcount(a)
                high += popcount(b)
                both += popcount(a & b)
        for entry_index in range(np.uint64(start[j]), np.uint64(start[j + 1])):
            entry = np.uint64(carriers[entry_index])
            is_selected = (
                sample_mask[entry >> np.uint64(8)] >> (entry >> np.uint64(2) & np.uint64(63)) & ONE
            )
            low += np.int64(is_selected & entry)
            high += np.int64(is_selected & entry >> ONE)
            both += np.int64(is_selected & entry & entry >> ONE)
        counts[j, 0] = n - low - high + both
        counts[j, 1] = low - both
        counts[j, 2] = high - both
        counts[j, 3] = both
    return counts
