"""Between the passes: sort the sites by numeric keys, and choose the store's schema."""

from collections.abc import Mapping, Sequence
from math import ceil, prod

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError, quote_values
from popstrat_dask.genotypes.importers import staging, vcz
from popstrat_dask.genotypes.importers.source import GENOTYPE, Source
from popstrat_dask.genotypes.importers.staging import ScanResult, SiteIndexer
from popstrat_dask.genotypes.importers.vcz import ArraySpec, Schema
from popstrat_dask.genotypes.importers.workspace import Workspace
from popstrat_dask.io.contigs import argsort_contigs, match_contigs
from popstrat_dask.typing import Ints

POSITION_BITS = 40  # a site's sort key has its contig index in the bits above its position
MAX_SITES = 2**16  # in a chunk, and in a partition
MAX_CHUNK_BYTES = 2**31 - 2**10  # Blosc's limit
TARGET_CHUNK_COUNT = 2000
CHUNK_BYTES_RANGE = 2**25, 2**29
TARGET_PARTITION_COUNT = 256
PARTITION_CALLS_RANGE = 2**27, 2**29
MAX_CHUNKS_PER_PARTITION = 32
WINDOW_OVERLAP = 1024  # sites, since those at one position may span two windows


class SiteOrder:
    """The scanned sites, stably sorted by contig and position."""

    def __init__(self, scans: Sequence[ScanResult]) -> None:
        self.segments = [segment for scan in scans for segment in scan.segments]
        self.offsets = np.cumsum([0] + [segment.site_count for segment in self.segments])
        self.max_position = max(int(scan.position.max(initial=0)) for scan in scans)
        if self.max_position >> POSITION_BITS:
            raise InputError(
                f"A site is at position {self.max_position:,}; the limit is 2^{POSITION_BITS}."
            )
        self.contigs, contig_indices = _index_contigs(scans)
        self.keys = np.empty(self.offsets[-1], np.int64)
        start = 0
        for scan in scans:
            indices = np.array([contig_indices[name] for name in scan.contigs], np.int64)
            stop = start + len(scan.position)
            self.keys[start:stop] = indices[scan.contig] << POSITION_BITS | scan.position
            start = stop
        self.permutation = np.argsort(self.keys, kind="stable")

    def __len__(self) -> int:
        return len(self.permutation)

    def find_segments(self, scan_indices: Ints) -> Ints:
        """Return the segment index of each site, given its index in scan order."""
        return np.searchsorted(self.offsets, scan_indices, side="right") - 1

    def make_indexer(self, sites: slice | Ints) -> SiteIndexer:
        """Locate the store's `sites` in the staged segments."""
        scan_indices = self.permutation[sites]
        segment_indices = self.find_segments(scan_indices)
        unique_indices, inverse = np.unique(segment_indices, return_inverse=True)
        return SiteIndexer(
            segments=[self.segments[index] for index in unique_indices],
            segment_index=inverse.astype(np.int32),
            row=(scan_indices - self.offsets[segment_indices]).astype(np.int32),
            contig=(self.keys[scan_indices] >> POSITION_BITS).astype(np.int32),
        )


def _index_contigs(scans: Sequence[ScanResult]) -> tuple[list[str], dict[str, int]]:
    """Return the sorted contigs that have sites, and the index of each alias, as `chr1` and `1`."""
    aliases = sorted({name for scan in scans for name in scan.contigs})
    # With a space appended no name matches exactly, so each matches the first of its aliases.
    canonical = match_contigs([f"{name} " for name in aliases], aliases)
    names = [aliases[i] for i in np.unique(canonical)]
    names = [names[i] for i in argsort_contigs(names)]
    indices = {name: i for i, name in enumerate(names)}
    return names, {name: indices[aliases[i]] for name, i in zip(aliases, canonical, strict=True)}


def validate_disjoint_sources(
    order: SiteOrder, sources: Sequence[Source], workspace: Workspace
) -> None:
    """Raise if a variant is in two `sources`, since every analysis would count it twice."""
    if len(sources) == 1:
        return
    segment_sources = np.array([segment.source_index for segment in order.segments])
    for start in range(0, len(order), MAX_SITES):
        scan_indices = order.permutation[start : start + MAX_SITES + WINDOW_OVERLAP]
        keys = order.keys[scan_indices]
        site_sources = segment_sources[order.find_segments(scan_indices)]
        shared_keys = keys[1:][(np.diff(keys) == 0) & (np.diff(site_sources) != 0)]
        shared_keys = shared_keys[shared_keys % 2**POSITION_BITS > 0]  # position 0 means unmapped
        rows = np.flatnonzero(np.isin(keys, shared_keys))
        if len(rows) == 0:
            continue
        sites = staging.read_sites(workspace, order.make_indexer(start + rows))
        table = pd.DataFrame({"key": keys[rows], "ref": sites["ref"], "alt": sites["alt"]})
        groups = table.assign(source=site_sources[rows]).groupby(list(table))["source"]
        first_source = groups.transform("min").to_numpy()
        last_source = groups.transform("max").to_numpy()
        if (is_duplicate := first_source < last_source).any():
            i = is_duplicate.argmax()
            label = ":".join(str(sites[name][i]) for name in ("chrom", "position", "ref", "alt"))
            raise InputError(
                f"The variant {label.expandtabs(1)} is both in {sources[first_source[i]].name} and "
                f"in {sources[last_source[i]].name}. Import each variant once: pass one of the "
                "files, or join them with `bcftools concat -a -D`."
            )


def make_schema(
    scans: Sequence[ScanResult],
    order: SiteOrder,
    sample_count: int,
    field_dimensions: Mapping[str, str],
    chunk_size: int | None,
) -> Schema:
    """Choose array shapes that fit every site, and the chunk size."""
    arrays = vcz.get_standard_arrays(len(order.contigs), order.max_position)
    filters = ["PASS", *sorted({flag for scan in scans for flag in scan.filters} - {"PASS"})]
    sizes = {"variants": len(order), "samples": sample_count, "filters": len(filters)}
    sizes["alleles"] = max(scan.max_allele_count for scan in scans)
    sizes["alt_alleles"] = sizes["alleles"] - 1
    # PLINK's calls are not staged, and are diploid.
    sizes["ploidy"] = max(scan.widths.get(GENOTYPE, 2) for scan in scans if scan.segments)
    for name in sorted({name for scan in scans for name in scan.dtypes} - set(arrays)):
        dtypes = sorted({scan.dtypes[name] for scan in scans if name in scan.dtypes})
        if len(dtypes) > 1:
            raise InputError(f"{name} must have one type in all files, got {quote_values(dtypes)}.")
        width = max(scan.widths.get(name, 0) for scan in scans)
        dims = ["variants", "samples"] if name.startswith("call_") else ["variants"]
        if name in field_dimensions and width <= sizes[field_dimensions[name]]:
            dims.append(field_dimensions[name])
        elif width > 1:
            dims.append(f"{name}_dim")
            sizes[dims[-1]] = width
        arrays[name] = ArraySpec(dtypes[0], tuple(dims))

    site_bytes = max(
        np.dtype(spec.dtype).itemsize * prod(sizes[dim] for dim in spec.dims[1:])
        for spec in arrays.values()
    )
    chunk_size = int(min(chunk_size or choose_chunk_size(len(order), site_bytes), len(order)))
    if chunk_size * site_bytes > MAX_CHUNK_BYTES:
        raise InputError(
            f"chunk_size must be at most {MAX_CHUNK_BYTES // site_bytes:,} for these files, got "
            f"{chunk_size:,}: a chunk would take {chunk_size * site_bytes / 2**30:.1f} GiB, and "
            "the limit is 2 GiB."
        )
    return Schema(arrays, sizes, chunk_size, order.contigs, filters)


def choose_chunk_size(site_count: int, site_bytes: int) -> int:
    """Return the sites per chunk that bound both the number of files and the memory of a task."""
    chunk_bytes = np.clip(site_count * site_bytes // TARGET_CHUNK_COUNT, *CHUNK_BYTES_RANGE)
    max_chunk_size = int(np.clip(chunk_bytes // site_bytes, 1, MAX_SITES))
    chunk_count = ceil(site_count / max_chunk_size)
    return ceil(site_count / chunk_count)  # minimises the padding of the last chunk


def choose_partition_size(schema: Schema) -> int:
    """Return the sites per partition, which is a task, a checkpoint and a block of the layout."""
    sample_count = schema.sizes["samples"]
    call_count = schema.sizes["variants"] * sample_count
    partition_calls = np.clip(call_count // TARGET_PARTITION_COUNT, *PARTITION_CALLS_RANGE)
    chunk_count = min(partition_calls // sample_count, MAX_SITES) // schema.chunk_size
    return schema.chunk_size * int(np.clip(chunk_count, 1, MAX_CHUNKS_PER_PARTITION))
