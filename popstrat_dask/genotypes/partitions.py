"""A partition is a run of sites that one task can read: from the compute layout, or from calls."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from popstrat_dask.genotypes import packing
from popstrat_dask.genotypes.alleles import ALLELE_COLUMNS, describe_alleles
from popstrat_dask.genotypes.block_file import BlockFile, BlockInfo
from popstrat_dask.genotypes.location import StoreLocation
from popstrat_dask.genotypes.packing import COUNT_COLUMNS, SITE_COLUMNS, Columns, Packed, Sites
from popstrat_dask.kernels import blocks, subset
from popstrat_dask.kernels.blocks import Block
from popstrat_dask.typing import Bools, Ints


def convert_to_text(values: Any) -> NDArray:
    """Turn an array of any string type into one of Python strings."""
    values = np.asarray(values)
    return (values.astype(str) if values.dtype.kind in "Siu" else values).astype(object)


class BlockView(NamedTuple):
    """Calls as a partition stores them, with the selected variants `rows` and samples `keep`."""

    block: Block  # of all the store's samples
    rows: Ints
    keep: Ints | None  # a bit mask, or None for all
    counts_ref: Bools  # for every variant of the block

    def extract_block(self, count_ref: Bools) -> Block:
        """Make a block of the selected calls, counting REF where `count_ref` and ALT elsewhere."""
        flip = self.counts_ref[self.rows] != count_ref
        if self.keep is None and len(self.rows) == self.block.n_variants and not flip.any():
            return self.block
        return subset.take_subset(self.block, self.rows, self.keep, flip)


class Partition:
    """Sites in VCF Zarr's standard arrays, packed each time that they are read.

    Parameters
    ----------
    arrays
        The rows of this part in each array, as anything that `np.asarray` takes.
    autosomal
        Which of the store's contigs are autosomes.
    """

    def __init__(
        self, arrays: Mapping[str, Any], autosomal: Bools, filter_id: Sequence[str]
    ) -> None:
        self.arrays, self.autosomal, self.filter_id = arrays, autosomal, filter_id

    def read_site_columns(self) -> Columns:
        """Return `SITE_COLUMNS` and `ALLELE_COLUMNS` for every variant."""
        columns = packing.split_sites(self._read_sites())[1]
        labels = packing.label_variants(convert_to_text(self.arrays["variant_allele"]), None)
        return columns | describe_alleles(columns, labels)

    def count_alleles(self, keep: Ints | None) -> Columns:
        """Return `COUNT_COLUMNS` for every variant, among the samples of the bit mask `keep`."""
        columns = self.pack_calls(keep).columns
        return {name: columns[name] for name in COUNT_COLUMNS}

    def read_view(self, rows: Ints, keep: Ints | None) -> BlockView:
        """Read the variants `rows` for the samples of the bit mask `keep`."""
        block, columns, _ = self.pack_calls(None)
        return BlockView(block, rows, keep, packing.ref_is_minor(columns))

    def read_labels(self) -> pa.Table:
        """Return `variant_id`, `ref` and `alt` for every variant."""
        ids = convert_to_text(self.arrays["variant_id"]) if "variant_id" in self.arrays else None
        return packing.label_variants(convert_to_text(self.arrays["variant_allele"]), ids)

    def pack_calls(self, keep: Ints | None) -> Packed:
        """Pack the calls of the samples of the bit mask `keep`."""
        genotype = np.asarray(self.arrays["call_genotype"])
        if keep is not None:
            genotype = genotype.compress(blocks.unpack_bits(keep, genotype.shape[1]), axis=1)
        return packing.pack_calls(genotype, self._read_sites())

    def _read_sites(self) -> Sites:
        contig = np.asarray(self.arrays["variant_contig"])
        passed = np.ones(len(contig), bool)
        if "variant_filter" in self.arrays:
            flags = np.asarray(self.arrays["variant_filter"], bool)
            passed = packing.mark_passing_sites(flags, self.filter_id)
        return Sites(
            contig=contig,
            position=np.asarray(self.arrays["variant_position"]),
            passed=passed,
            n_alt=packing.count_alt_alleles(convert_to_text(self.arrays["variant_allele"])),
            hemizygous=~self.autosomal[contig],
        )


class PackedPartition(Partition):
    """Sites that also have a block in the compute layout, which is much quicker to read."""

    def __init__(
        self, part: Partition, location: StoreLocation, number: int, info: BlockInfo
    ) -> None:
        super().__init__(part.arrays, part.autosomal, part.filter_id)
        self.location, self.number, self.info = location, number, info

    def read_site_columns(self) -> Columns:
        with self.open_block() as file:
            if self.info.checksum is not None:
                return {name: file.read_column(name) for name in SITE_COLUMNS | ALLELE_COLUMNS}
            # Format version 1 lacks the allele columns, and took every flag but PASS for a failure.
            if not packing.TYPED_SITE_FLAGS.isdisjoint(map(str.upper, self.filter_id)):
                return super().read_site_columns()
            columns = {name: file.read_column(name) for name in SITE_COLUMNS}
            if not np.isin(columns["contig"], range(len(self.autosomal))).all():
                raise self.location.build_damage_error(file.name, "names an unknown contig")
            return columns | describe_alleles(columns, file.read_labels())

    def count_alleles(self, keep: Ints | None) -> Columns:
        if keep is not None and not self.info.is_diploid:
            return super().count_alleles(keep)  # codes alone do not say how many alleles they hold
        with self.open_block() as file:
            if keep is None:
                return {name: file.read_column(name) for name in COUNT_COLUMNS}
            block, _, flipped = file.read_calls()
        return packing.build_count_columns(blocks.count_block_codes(block, keep), flipped)

    def read_view(self, rows: Ints, keep: Ints | None) -> BlockView:
        with self.open_block() as file:
            block, rows, flipped = file.read_calls(rows)
        return BlockView(block, rows, keep, flipped)

    def read_labels(self) -> pa.Table:
        with self.open_block() as file:
            return file.read_labels()

    def open_block(self) -> BlockFile:
        return BlockFile(self.location, self.number, self.info)
