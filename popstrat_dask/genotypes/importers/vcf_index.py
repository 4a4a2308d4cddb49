"""Use a VCF's index to read it in parallel. An index that does not match its file is ignored."""

import gzip
import struct
import zlib
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from deflate import DeflateError

from popstrat_dask.genotypes.importers import bgzf, files
from popstrat_dask.genotypes.importers.source import ScanPlan
from popstrat_dask.io.text import file_exists
from popstrat_dask.storage.filesystems import is_url

BCF_MAGIC = b"BCF"
MAX_TASK_BYTES = 2**27  # compressed
TARGET_TASK_COUNT = 16  # per file
DECOMPRESSION_ERRORS = EOFError, gzip.BadGzipFile, zlib.error, DeflateError


class Region(NamedTuple):
    """A query for htslib, and the minimum position of its records."""

    query: str
    start: int


class IndexSummary(NamedTuple):
    """What a .tbi or .csi records about its file."""

    regions: list[Region]  # disjoint, and of similar compressed sizes
    record_count: float  # infinite if the index does not store it
    end_offset: int  # the bgzip virtual offset after the last record


class Partition(NamedTuple):
    """One task's regions, and the compressed bytes that it checks for NULs: none of a BCF."""

    regions: Sequence[Region]
    text_offsets: range


def find_indexes(path: str) -> list[str]:
    """List the index files of a local `path`. A remote file is downloaded and read sequentially."""
    suffixes = () if is_url(path) else (".tbi", ".csi")
    return [path + suffix for suffix in suffixes if file_exists(path + suffix)]


def plan_indexed_scan(path: str, min_task_bytes: int) -> ScanPlan | None:
    """Partition a file by its index. Return None if it must be read sequentially."""
    size = files.get_file_size(path)
    task_count = size // min(max(size // TARGET_TASK_COUNT, min_task_bytes), MAX_TASK_BYTES)
    if task_count < 2 or not find_indexes(path):
        return None
    try:
        index = _read_index(path, task_count)
        with gzip.open(path) as content:
            text_size = 0 if content.read(len(BCF_MAGIC)) == BCF_MAGIC else size
        if text_size and not bgzf.has_final_newline(path):
            return None  # a sequential read validates the last line
    except (OSError, ValueError, AssertionError, struct.error, *DECOMPRESSION_ERRORS):
        return None  # the index or the file is damaged
    if not 0 < index.record_count < np.inf or not bgzf.is_end_offset(index.end_offset, size):
        return None
    # Each contig is at least one region, and an assembly may have thousands.
    groups = list(batched(index.regions, max(1, len(index.regions) // task_count), strict=False))
    if not groups:
        return None
    bounds = [text_size * index // len(groups) for index in range(len(groups) + 1)]
    partitions = [Partition(group, range(*bounds[i : i + 2])) for i, group in enumerate(groups)]
    return ScanPlan(partitions, int(index.record_count))


def _read_index(path: str, region_count: int) -> IndexSummary:
    """Parse the index of `path`. This is the only use of bio2zarr's undocumented `vcf_utils`."""
    from bio2zarr.vcf_utils import VcfFile

    with VcfFile(path) as file:
        regions = file.partition_into_regions(num_parts=region_count)
        chunks = [chunk for bins in file.index.bins for bin_ in bins for chunk in bin_.chunks]
        return IndexSummary(
            regions=[Region(str(region), region.start) for region in regions],
            record_count=sum(file.index.record_counts),
            # A contig's pseudo-bin stores counts in place of offsets, but they are smaller.
            end_offset=max(chunk.cnk_end for chunk in chunks),
        )


def query_records(vcf: Any, regions: Sequence[Region]) -> Iterator[Any]:
    """Yield the records that start in `regions`, without deletions that only overlap them."""
    for region in regions:
        yield from (record for record in vcf(region.query) if region.start <= record.POS)
