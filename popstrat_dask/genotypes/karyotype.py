"""The ploidy of every call: which contigs are which, and which samples are male."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from popstrat_dask.io.contigs import ContigKind
from popstrat_dask.typing import Bools, Ints

MALE, FEMALE, UNKNOWN_SEX = 1, 2, -1  # the codes of `sample_sex`


@dataclass(frozen=True, eq=False)
class Karyotype:
    """What is known of a store's chromosomes and of its samples' sex.

    Attributes
    ----------
    contigs, kinds
        The name and the `ContigKind` of each contig of the store.
    sex
        For each sample of the store, as recorded or as its haploid calls show it.
    is_sex_recorded
        Whether the store records the sex of any sample.
    lacks_y
        For each sample of the store.
    diploid_intervals
        The pseudoautosomal intervals, with both ends included, that the contig X itself holds.
    """

    contigs: Sequence[str]
    kinds: Ints
    sex: Ints
    is_sex_recorded: bool
    lacks_y: Bools
    diploid_intervals: Sequence[tuple[int, int]] = ()

    @cached_property
    def chromosome_contigs(self) -> Ints:
        """The contig that stands for each chromosome: all but the pseudoautosomal ones."""
        return np.unique(self._representative_contigs)

    @cached_property
    def chromosome_names(self) -> list[str]:
        return [
            "X" if self.kinds[contig] == ContigKind.PAR else self.contigs[contig]
            for contig in self.chromosome_contigs
        ]

    @cached_property
    def chromosome_kinds(self) -> Ints:
        kinds = self.kinds[self.chromosome_contigs]
        return np.where(kinds == ContigKind.PAR, ContigKind.X, kinds)

    def get_chromosomes(self, contig: Ints) -> Ints:
        """Return the index in `chromosome_names` of each index in `contigs`."""
        if len(self.chromosome_contigs) == len(self.contigs):
            return contig
        return self.chromosome_contigs.searchsorted(self._representative_contigs).astype(np.int32)[
            contig
        ]

    def is_haploid_in_males(self, contig: Ints, position: Ints) -> Bools:
        """Mark the variants on X, outside the pseudoautosomal regions."""
        is_haploid = self.kinds[contig] == ContigKind.X
        for start, end in self.diploid_intervals:
            is_haploid &= (position < start) | (position > end)
        return is_haploid

    def is_haploid_in_all(self, contig: Ints) -> Bools:
        """Mark the variants on Y and on the mitochondrion."""
        return np.isin(self.kinds, (ContigKind.Y, ContigKind.MT))[contig]

    def disregard_ambiguity(self, requested_contigs: Collection[int]) -> Karyotype:
        """Take the ambiguous contigs outside `requested_contigs` to be no autosomes."""
        is_requested = np.isin(np.arange(len(self.kinds)), list(requested_contigs))
        is_settled = (self.kinds == ContigKind.AMBIGUOUS) & ~is_requested
        return replace(self, kinds=np.where(is_settled, ContigKind.OTHER, self.kinds))

    @cached_property
    def _representative_contigs(self) -> Ints:
        contigs, is_par = np.arange(len(self.contigs)), self.kinds == ContigKind.PAR
        if is_par.any():
            contigs[is_par] = np.concatenate(
                [contigs[self.kinds == ContigKind.X], contigs[is_par]]
            )[0]
        return contigs


def mark_contigs(kinds: Ints, selected: Collection[int] | None) -> Bools:
    """Mark the `selected` contigs, by default all. With X come the pseudoautosomal regions."""
    if selected is None:
        return np.ones(len(kinds), bool)
    is_selected = np.isin(np.arange(len(kinds)), list(selected))
    return is_selected | (kinds == ContigKind.PAR) & (ContigKind.X in kinds[is_selected])
