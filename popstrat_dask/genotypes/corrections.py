"""Corrections that a task applies to stored calls, so that the store itself stays as imported.

All work on bit planes that count ALT, for all samples of the store.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from popstrat_dask.genotypes.partitions import BlockView
from popstrat_dask.kernels import blocks, subset
from popstrat_dask.kernels.blocks import Block
from popstrat_dask.typing import Bools, Ints

CALLS_PER_BATCH = 2**25


class CallSource(Protocol):
    """Variants that a task can read."""

    def read_views(self) -> Iterator[BlockView]: ...


class Thresholds(NamedTuple):
    """Calls as three (m, words) bit masks."""

    at_least_one: Ints
    two: Ints
    missing: Ints

    @classmethod
    def from_planes(cls, planes: Ints) -> Thresholds:
        low, high = planes[:, 0], planes[:, 1]
        return cls(low ^ high, high & ~low, low & high)

    def to_planes(self) -> Ints:
        low = self.at_least_one & ~self.two
        return np.stack([low | self.missing, self.two | self.missing], axis=1)


def take_maximum(target: Thresholds, source: Thresholds) -> Thresholds:
    """Return each sample's higher call, which is missing only if both are."""
    return Thresholds(
        target.at_least_one | source.at_least_one,
        target.two | source.two,
        target.missing & source.missing,
    )


def add_calls(target: Thresholds, source: Thresholds) -> Thresholds:
    """Return the sum of the calls, at most 2, which is missing where `target` is."""
    return Thresholds(
        target.at_least_one | source.at_least_one,
        target.two | source.two | (target.at_least_one & source.at_least_one),
        target.missing,
    )


@dataclass
class MergeCorrection:
    """Merge variant `source_rows[i]` of `sources` into variant `offsets[i]` of a chunk."""

    offsets: Ints  # ascending
    combine: Callable[[Thresholds, Thresholds], Thresholds]
    sources: CallSource
    source_rows: Ints
    is_swapped: Bools

    @cached_property
    def source_block(self) -> Block:
        return blocks.concatenate_blocks(
            [_take_alt(part, part.rows) for part in self.sources.read_views()]
        )

    def apply_in_place(self, planes: Ints, offsets: Ints) -> None:
        """Correct `planes`, which hold the variants `offsets`, in place."""
        starts = self.offsets.searchsorted(offsets)
        counts = self.offsets.searchsorted(offsets, "right") - starts
        for rank in range(counts.max()):
            rows = np.flatnonzero(counts > rank)
            pairs = starts[rows] + rank
            source = subset.take_subset(
                self.source_block, self.source_rows[pairs], flip=self.is_swapped[pairs]
            )
            planes[rows] = self.combine(
                Thresholds.from_planes(planes[rows]),
                Thresholds.from_planes(blocks.to_planes(source)),
            ).to_planes()


@dataclass
class MaskCorrection:
    """Make the calls of the samples in the bit mask `samples` missing at the variants `offsets`."""

    offsets: Ints
    samples: Ints

    def apply_in_place(self, planes: Ints, offsets: Ints) -> None:
        planes |= self.samples


type Correction = MergeCorrection | MaskCorrection


def apply_correction(stored: BlockView, first_offset: int, correction: Correction) -> BlockView:
    """Correct `stored`, whose variants start at `first_offset` within their chunk."""
    start, stop = correction.offsets.searchsorted([first_offset, first_offset + len(stored.rows)])
    if start == stop:
        return stored
    offsets, block = np.unique(correction.offsets[start:stop]), stored.block
    batch_size = max(1, CALLS_PER_BATCH // block.n_samples)
    corrected = []
    for batch in np.split(offsets, range(batch_size, len(offsets), batch_size)):
        planes = blocks.to_planes(_take_alt(stored, stored.rows[batch - first_offset]))
        correction.apply_in_place(planes, batch)
        corrected.append(blocks.from_planes(planes, block.n_samples))
    rows = stored.rows.copy()
    rows[offsets - first_offset] = block.n_variants + np.arange(len(offsets))
    counts_ref = np.concatenate([stored.counts_ref, np.zeros(len(offsets), bool)])
    return BlockView(blocks.concatenate_blocks([block, *corrected]), rows, stored.keep, counts_ref)


def _take_alt(stored: BlockView, rows: Ints) -> Block:
    return subset.take_subset(stored.block, rows, flip=stored.counts_ref[rows])
