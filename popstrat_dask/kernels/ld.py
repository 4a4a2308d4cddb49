"""PLINK 1.9's pruning by linkage disequilibrium, as a scan along the genome.

The r² of a pair is computed only when the scan needs it and no bound decides it. So a pruned
variant costs nothing more, and two rare variants cost nothing unless they share a carrier.
"""

from typing import NamedTuple

import numpy as np

from popstrat_dask.kernels.blocks import MISSING, ONE, Block, pack_bits, unpack_bits
from popstrat_dask.kernels.jit import find_lowest_bit, inline_kernel, nonallocating_kernel, popcount
from popstrat_dask.typing import Bools, Floats, Ints

EPSILON = 2.0**-44  # PLINK's rounding tolerance in its two comparisons
SUM, SQUARES, UNCALLED, MAX_EXPLAINED, MIN_EXPLAINED = range(5)  # the columns of `Scan.sums`
KEPT, FREQUENT, PENDING = range(3)  # the rows of `Scan.bit_sets`
ZERO = np.uint64(0)


class ScanSettings(NamedTuple):
    """The window length and step in variants, and the maximum r² between kept variants."""

    window: int
    step: int
    r2: float


class Scan(NamedTuple):
    """The state of a scan over m variants.

    Attributes
    ----------
    contig, maf : (m,)
    bit_sets : (3, m / 64) uint64
        Sets of variants. A frequent variant is not in `carried_variants`, and a pending variant
        has `partners`.
    partners : (m, window / 64) uint64
        Bit d of row i is set while variant i may be linked to variant i + d.
    sums, planes : (slots, 5) and (slots, 2, words)
        The variants of the window, in ring buffers. A power-of-two length avoids a division.
    carried_variants : (groups, samples) uint64
        The rare variants that each sample carries, in a ring buffer with 64 variants per row.
    cursor : (2,) int64
        The indices of the window's first variant and of the next variant to load.
    """

    settings: ScanSettings
    contig: Ints
    maf: Floats
    bit_sets: Ints
    partners: Ints
    sums: Floats
    planes: Ints
    carried_variants: Ints
    cursor: Ints

    def get_kept_flags(self) -> Bools:
        """Return whether each loaded variant is still kept."""
        return unpack_bits(self.bit_sets[KEPT], self.cursor[1])


def create_scan(
    settings: ScanSettings, contig: Ints, maf: Floats, is_kept: Bools, n_words: int
) -> Scan:
    """Create a scan whose first window starts at variant 0, over the variants `is_kept`."""
    m = len(maf)
    window = settings.window
    n_slots = 1 << (window - 1).bit_length()
    n_partner_words = (window + 63) // 64
    empty_set = np.zeros(m, bool)
    return Scan(
        settings,
        contig,
        maf,
        bit_sets=pack_bits(np.stack([is_kept, empty_set, empty_set])),
        partners=np.zeros((m, n_partner_words), np.uint64),
        sums=np.empty((n_slots, 5)),
        planes=np.zeros((n_slots, 2, (n_words + 7) // 8 * 8), np.uint64),
        carried_variants=np.zeros((1 << n_partner_words.bit_length(), 64 * n_words), np.uint64),
        cursor=np.zeros(2, np.int64),
    )


@nonallocating_kernel
def advance_scan(scan: Scan, block: Block, rows: Ints, sample_mask: Ints) -> None:
    """Scan the next variants, the `rows` of `block`, over the samples in `sample_mask`.

    A window is pruned when the next variant is reached, or after the last variant.
    """
    settings, contig, maf, bit_sets, partners, sums, planes, carried_variants, cursor = scan
    window, step, r2 = settings
    first, j = cursor[0], cursor[1]
    n = 0
    for word in sample_mask:
        n += popcount(word)
    for k in range(len(rows) + (j + len(rows) == len(maf))):
        is_contig_end = k == len(rows) or contig[j] != contig[first]
        if is_contig_end or j - first == window:
            _prune_window(bit_sets, partners, planes, sums, maf, n, r2, first, j)
            first = j if is_contig_end else first + step
        if k < len(rows):
            if j & 63 == 0:
                carried_variants[j >> 6 & len(carried_variants) - 1] = 0
            v = rows[k]
            s = _get_slot(sums, j)
            n_carriers = _load_variant(block, v, sample_mask, planes, sums, s, r2, n)
            # Two variants without a common carrier have r² <= x / (n' - x) * y / (n' - y), where
            # x and y count alleles, and n' the samples that are called at both.
            odds = sums[s, SUM] / max(n / 2 - sums[s, SUM], 0.0)
            is_bounded = 4 * sums[s, UNCALLED] <= n and odds**2 < r2
            is_rare = is_bounded and block.row[v] < 0 and n_carriers <= max(len(sample_mask), 32)
            _mark_partners(block, v, is_rare, bit_sets, partners, sums, carried_variants, first, j)
            j += 1
    cursor[0], cursor[1] = first, j


@inline_kernel
def _load_variant(
    block: Block,
    v: int,
    sample_mask: Ints,
    planes: Ints,
    sums: Floats,
    s: np.uint64,
    r2: float,
    n: int,
) -> int:
    """Store variant `v` of `block` and its sums in slot `s`. Return its carrier count."""
    r = block.row[v]
    low = high = both = 0
    if r < 0:
        for w in range(len(sample_mask)):
            planes[s, 0, w] = planes[s, 1, w] = 0
    else:
        for w in range(len(sample_mask)):
            a = planes[s, 0, w] = block.planes[np.uint64(r), 0, w] & sample_mask[w]
            b = planes[s, 1, w] = block.planes[np.uint64(r), 1, w] & sample_mask[w]
            low += popcount(a)
            high += popcount(b)
            both += popcount(a & b)
    for entry_index in range(np.uint64(block.start[v]), np.uint64(block.start[v + 1])):
        entry = np.uint64(block.carriers[entry_index])
        word = entry >> np.uint64(8)
        bit = entry >> np.uint64(2) & np.uint64(63)
        is_selected = sample_mask[word] >> bit & ONE
        a = is_selected & entry
        b = is_selected & entry >> ONE
        planes[s, 0, word] |= a << bit
        planes[s, 1, word] |= b << bit
        low += popcount(a)
        high += popcount(b)
        both += popcount(a & b)
    ones, twos = low - both, high - both
    x, xx = ones + 2 * twos, ones + 4 * twos
    sums[s, SUM], sums[s, SQUARES], sums[s, UNCALLED] = x, xx, both
    # Excluding a sample reduces a variant's centred sum of squares by under 4. Another variant
    # thus explains under 4 per carrier, and removes under 4 per missing call. So a pair can exceed
    # `r2` only if the MAX_EXPLAINED of each exceeds the MIN_EXPLAINED of the other.
    sums[s, MAX_EXPLAINED] = 4 * (ones + twos + r2 * both)
    sums[s, MIN_EXPLAINED] = r2 * (xx - x * x / max(n - both, 1))
    return ones + twos


@inline_kernel
def _mark_partners(
    block: Block,
    v: int,
    is_rare: bool,
    bit_sets: Ints,
    partners: Ints,
    sums: Floats,
    carried_variants: Ints,
    first: int,
    j: int,
) -> None:
    """Add variant j to the partners of each kept variant with which it may exceed `r2`."""
    variant_bit = ONE << np.uint64(j & 63)
    s = _get_slot(sums, j)
    bit_sets[FREQUENT, j >> 6] |= ZERO if is_rare else variant_bit
    for group in range(first >> 6, (j >> 6) + 1):
        candidates = ~ZERO
        ring = np.uint64(group & len(carried_variants) - 1)
        if is_rare:
            candidates = bit_sets[FREQUENT, group]
            carrier_bit = variant_bit if group == j >> 6 else ZERO
            for entry_index in range(np.uint64(block.start[v]), np.uint64(block.start[v + 1])):
                entry = block.carriers[entry_index]
                called_mask = ZERO if entry & 3 == MISSING else ~ZERO
                candidates |= carried_variants[ring, np.uint64(entry >> 2)] & called_mask
                carried_variants[ring, np.uint64(entry >> 2)] |= carrier_bit & called_mask
        candidates &= bit_sets[KEPT, group] & ~ZERO << np.uint64(max(first - 64 * group, 0))
        candidates &= variant_bit - ONE if group == j >> 6 else ~ZERO
        while candidates:
            bit = find_lowest_bit(candidates)
            i = 64 * group + bit
            t = _get_slot(sums, i)
            d = np.uint64(j - i)
            may_explain_j = sums[t, MAX_EXPLAINED] > sums[s, MIN_EXPLAINED]
            may_explain_i = sums[s, MAX_EXPLAINED] > sums[t, MIN_EXPLAINED]
            may_exceed = np.uint64(may_explain_j & may_explain_i)
            partners[np.uint64(i), d >> np.uint64(6)] |= may_exceed << (d & np.uint64(63))
            bit_sets[PENDING, group] |= may_exceed << np.uint64(bit)
            candidates &= candidates - ONE


@inline_kernel
def _prune_window(
    bit_sets: Ints,
    partners: Ints,
    planes: Ints,
    sums: Floats,
    maf: Floats,
    n: int,
    r2: float,
    first: int,
    last: int,
) -> None:
    """Prune the window until no pair exceeds `r2`.

    In each pass, a pending variant is resolved against its first partner that exceeds `r2`.
    """
    has_pruned = True
    while has_pruned:
        has_pruned = False
        for group in range(first >> 6, (last + 63) >> 6):
            pending_bits = bit_sets[PENDING, group]
            while pending_bits:
                bit = find_lowest_bit(pending_bits)
                pending_bits &= pending_bits - ONE
                i = 64 * group + bit
                j = -1
                for w in range(partners.shape[1] if _is_kept(bit_sets, i) else 0):
                    while partners[i, w] and j < 0:
                        k = i + 64 * w + find_lowest_bit(partners[i, w])
                        partners[i, w] &= partners[i, w] - ONE
                        if _is_kept(bit_sets, k) and _exceeds_r2(planes, sums, n, r2, i, k):
                            j = k
                if j < 0:
                    bit_sets[PENDING, group] &= ~(ONE << np.uint64(bit))
                else:
                    pruned = i if maf[i] < (1 - EPSILON) * maf[j] else j
                    has_pruned = True
                    bit_sets[KEPT, pruned >> 6] &= ~(ONE << np.uint64(pruned & 63))


@inline_kernel
def _get_slot(ring: Floats, j: int) -> np.uint64:
    return np.uint64(j & len(ring) - 1)


@inline_kernel
def _is_kept(bit_sets: Ints, j: int) -> bool:
    return bit_sets[KEPT, np.uint64(j >> 6)] >> np.uint64(j & 63) & ONE != 0


@inline_kernel
def _exceeds_r2(planes: Ints, sums: Floats, n: int, r2: float, i: int, j: int) -> bool:
    """Return whether the r² of two variants, over the samples called at both, exceeds `r2`."""
    a, b = _get_slot(sums, i), _get_slot(sums, j)
    x, xx, y, yy = sums[a, SUM], sums[a, SQUARES], sums[b, SUM], sums[b, SQUARES]
    n_called = n - sums[a, UNCALLED] - sums[b, UNCALLED]
    xy = 0
    for w in range(planes.shape[2]):
        x1, x2 = planes[a, 0, w] & ~planes[a, 1, w], planes[a, 1, w] & ~planes[a, 0, w]
        y1, y2 = planes[b, 0, w] & ~planes[b, 1, w], planes[b, 1, w] & ~planes[b, 0, w]
        xy += popcount(x1 & y1) + 2 * popcount(x1 & y2 | x2 & y1) + 4 * popcount(x2 & y2)
    if n_called < n:
        x_ones, x_twos, n_both_missing = _count_codes_at_missing(planes, a, b)
        y_ones, y_twos, _ = _count_codes_at_missing(planes, b, a)
        x, xx = x - (x_ones + 2 * x_twos), xx - (x_ones + 4 * x_twos)
        y, yy = y - (y_ones + 2 * y_twos), yy - (y_ones + 4 * y_twos)
        n_called += n_both_missing
    threshold = r2 * (1 + EPSILON) * (n_called * xx - x * x) * (n_called * yy - y * y)
    return (n_called * xy - x * y) ** 2 > threshold


@inline_kernel
def _count_codes_at_missing(planes: Ints, a: np.uint64, b: np.uint64) -> tuple[int, int, int]:
    """Count the codes 1, 2 and 3 of row `a` among the samples that are missing in row `b`."""
    low = high = both = 0
    for w in range(planes.shape[2]):
        missing_mask = planes[b, 0, w] & planes[b, 1, w]
        low += popcount(planes[a, 0, w] & missing_mask)
        high += popcount(planes[a, 1, w] & missing_mask)
        both += popcount(planes[a, 0, w] & planes[a, 1, w] & missing_mask)
    return low - both, high - both, both
