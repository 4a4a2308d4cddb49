"""The second pass: one task writes consecutive chunks, and packs them into a block."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from popstrat_dask.genotypes import layout, packing
from popstrat_dask.genotypes.block_file import BlockInfo, write_block
from popstrat_dask.genotypes.importers import source, staging, vcz
from popstrat_dask.genotypes.importers.source import GENOTYPE, CallReader
from popstrat_dask.genotypes.importers.staging import Segment, SiteIndexer
from popstrat_dask.genotypes.importers.vcz import MASK, Schema
from popstrat_dask.genotypes.importers.workspace import Workspace
from popstrat_dask.genotypes.packing import Columns
from popstrat_dask.typing import Bools, Ints

MASK_TILE_BYTES = 2**18  # fits in cache


class PartitionMetadata(NamedTuple):
    """The record of a finished partition."""

    block: BlockInfo
    region_index: list[list[int]]
    failed_site_count: int  # sites that failed FILTER


@dataclass(eq=False)
class PartitionWriter:
    """Writes the partitions of one store.

    Attributes
    ----------
    partition_size
        Sites per partition: a multiple of the chunk size.
    readers
        For each source, None if its calls are staged.
    sample_orders
        For each source, its sample indices in the store's order, or None if the orders are equal.
    is_hemizygous
        For each contig.
    """

    workspace: Workspace
    schema: Schema
    partition_size: int
    readers: Sequence[CallReader | None]
    sample_orders: Sequence[Ints | None]
    is_hemizygous: Bools

    @property
    def partition_count(self) -> int:
        return ceil(self.schema.sizes["variants"] / self.partition_size)

    def list_pending_partitions(self) -> list[int]:
        """Return the indices of the partitions that lack their metadata or any of their files."""
        workspace, schema = self.workspace, self.schema
        chunks = range(ceil(schema.sizes["variants"] / schema.chunk_size))
        chunks_per_partition = self.partition_size // schema.chunk_size
        finished = workspace.list_directory("done") & workspace.list_directory(
            f"store/{layout.GROUP}/blocks"
        )
        if finished:
            for name in schema.arrays:
                written = {
                    file.partition(".")[0] for file in workspace.list_directory(f"store/{name}")
                }
                finished -= {
                    str(i // chunks_per_partition) for i in chunks if str(i) not in written
                }
        return [index for index in range(self.partition_count) if str(index) not in finished]

    def write(self, partition_index: int, indexer: SiteIndexer) -> None:
        """Write the sites of `indexer` as a partition, and then its `PartitionMetadata`."""
        workspace, schema = self.workspace, self.schema
        sites = staging.read_sites(workspace, indexer)
        site_arrays = vcz.build_site_arrays(sites, schema)
        packing_sites = packing.Sites(
            contig=indexer.contig,
            position=sites["position"],
            passed=packing.mark_passing_sites(site_arrays["variant_filter"], schema.filters),
            n_alt=source.count_alleles(sites) - 1,
            hemizygous=self.is_hemizygous[indexer.contig],
        )
        buffers = {  # reused by every chunk: page faults cost as much as filling the memory
            name: np.empty(schema.get_chunk_shape(name), spec.dtype)
            for name, spec in schema.arrays.items()
            if name not in site_arrays and name != MASK
        }
        packed_chunks, region_index = [], []
        for start in range(0, len(indexer.row), schema.chunk_size):
            rows = slice(start, start + schema.chunk_size)
            chunk_index = (partition_index * self.partition_size + start) // schema.chunk_size
            chunk_sites = source.take_rows(sites, rows)
            self._fill_buffers(buffers, indexer.segments, chunk_sites)
            genotype = buffers[GENOTYPE]
            subset = packing.Sites._make(column[rows] for column in packing_sites)
            packed_chunks.append(packing.pack_calls(genotype[: len(subset.contig)], subset))
            for name, values in (source.take_rows(site_arrays, rows) | buffers).items():
                vcz.write_chunk(workspace, schema, name, chunk_index, values)
            if genotype.min() < 0:
                vcz.write_chunk(workspace, schema, MASK, chunk_index, _mask_in_place(genotype))
            else:
                vcz.write_false_chunk(workspace, MASK, chunk_index, genotype.shape)
            region_index += vcz.build_region_index(chunk_index, chunk_sites)
        labels = packing.label_variants(site_arrays["variant_allele"], site_arrays["variant_id"])
        block = write_block(workspace.store_url, partition_index, packed_chunks, labels)
        metadata = PartitionMetadata(block, region_index, int((~packing_sites.passed).sum()))
        workspace.write_file(f"done/{partition_index}", json.dumps(metadata).encode())

    def read_metadata(self, partition_index: int) -> PartitionMetadata:
        """Read the metadata of a finished partition."""
        block, *other_fields = json.loads(self.workspace.read_file(f"done/{partition_index}"))
        return PartitionMetadata(BlockInfo(*block), *other_fields)

    def _fill_buffers(self, buffers: Columns, segments: Sequence[Segment], sites: Columns) -> None:
        for buffer in buffers.values():
            buffer[len(sites["contig"]) :] = "" if buffer.dtype == object else 0
        for rows, arrays in self._read_calls(segments, sites):
            # A slice is copied without the GIL, and twice as fast as an array of indices.
            index = slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows
            for name, buffer in buffers.items():
                if name in arrays:
                    _copy_rows(buffer, index, arrays[name])
                else:
                    buffer[index] = source.get_missing_value(buffer.dtype)

    def _read_calls(
        self, segments: Sequence[Segment], sites: Columns
    ) -> Iterator[tuple[Ints, Columns]]:
        for segment_index in np.unique(sites["segment"]):
            segment = segments[segment_index]
            segment_rows = np.flatnonzero(sites["segment"] == segment_index)
            read_staged_calls = partial(staging.read_calls, self.workspace, segment)
            read_calls = self.readers[segment.source_index] or read_staged_calls
            sample_order = self.sample_orders[segment.source_index]
            for rows, arrays in read_calls(source.take_rows(sites, segment_rows)):
                if sample_order is not None:
                    names = [name for name in arrays if name.startswith("call_")]
                    arrays |= {name: arrays[name].take(sample_order, axis=1) for name in names}
                yield segment_rows[rows], arrays


def _copy_rows(buffer: NDArray, index: slice | Ints, values: NDArray) -> None:
    """Set `buffer[index]`, padding the last axis of `values` or dropping an extra singleton one."""
    if values.ndim > buffer.ndim:
        buffer[index] = values[..., 0]
    else:
        width = values.shape[-1]
        buffer[index, ..., :width] = values
        buffer[index, ..., width:] = source.get_fill_value(buffer.dtype)


def _mask_in_place(genotype: Ints) -> Bools:
    """Overwrite `genotype` with its mask, to avoid allocating a second array of its size."""
    flat = genotype.reshape(-1)
    for start in range(0, len(flat), MASK_TILE_BYTES):
        tile = flat[start : start + MASK_TILE_BYTES]
        tile.view(bool)[:] = tile < 0
    return genotype.view(bool)
