"""The part of a genome that an analysis concerns, so that nothing else is read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from popstrat_dask.typing import Bools, Ints

POSITION_BITS = 40
MAX_POSITION = 2**POSITION_BITS - 1


def encode_loci(contig: Ints, position: Ints) -> Ints:
    """Return keys that sort as the sites of an imported store do."""
    return contig.astype(np.int64) << POSITION_BITS | position.astype(np.int64).clip(
        0, MAX_POSITION
    )


@dataclass(frozen=True, eq=False)
class Scope:
    """Intervals of locus keys, with both ends included. They may overlap.

    Attributes
    ----------
    reason
        Why the other variants are dropped, or None if they are analysed in another scope.
    """

    starts: Ints
    ends: Ints
    reason: str | None = None

    @classmethod
    def from_contigs(cls, contigs: Sequence[int] | Ints) -> Scope:
        """Return the scope of whole contigs."""
        starts = np.asarray(contigs, np.int64) << POSITION_BITS
        return cls(starts, starts + MAX_POSITION)

    def mark_overlaps(self, starts: Ints, ends: Ints) -> Bools:
        """Mark each interval from `starts` to `ends` that has a locus in this scope."""
        begun_count = np.sort(self.starts).searchsorted(ends, "right")
        return begun_count > np.sort(self.ends).searchsorted(starts)

    def find_rows(self, loci: Ints) -> Ints:
        """Return the indices of the `loci` that are in this scope."""
        if (loci[1:] < loci[:-1]).any():
            return np.flatnonzero(self.mark_overlaps(loci, loci))
        # Searching for the intervals among sorted loci is several times faster.
        depth_changes = np.zeros(len(loci) + 1, np.int32)
        np.add.at(depth_changes, loci.searchsorted(self.starts), 1)
        np.add.at(depth_changes, loci.searchsorted(self.ends, "right"), -1)
        return np.flatnonzero(depth_changes[:-1].cumsum(dtype=np.int32) > 0)

    def list_contigs(self, contig_count: int) -> Ints:
        """Return the contigs that have a locus in this scope."""
        contigs = Scope.from_contigs(np.arange(contig_count))
        return np.flatnonzero(self.mark_overlaps(contigs.starts, contigs.ends))
