"""The first pass: read each input once, and stage its records for random access.

The size, order and widest site of a VCF are known only at its end, and it may not be seekable. So
its calls are parsed once and staged in small compressed batches. Formats that have random access
stage only their site columns.
"""

import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from dask.delayed import delayed
from numcodecs import VLenUTF8

from popstrat_dask.execution.scheduler import compute_collections
from popstrat_dask.genotypes.importers import source
from popstrat_dask.genotypes.importers.source import RecordBatch, Source
from popstrat_dask.genotypes.importers.vcz import CODEC
from popstrat_dask.genotypes.importers.workspace import Workspace
from popstrat_dask.genotypes.packing import Columns, concatenate_columns
from popstrat_dask.typing import Ints

BYTES_PER_SITE = 512  # an estimate, for site columns in memory
RECORD_COUNT_LABEL = "sites in the files"
SKIPPED_COUNT_LABEL = "sites skipped: negative position"


class Segment(NamedTuple):
    """Staged records: their site columns in `name`.sites, and their batches in `name`.calls."""

    name: str
    source_index: int
    site_count: int


class SiteIndexer(NamedTuple):
    """Locates staged sites: site i is row `row[i]` of `segments[segment_index[i]]`."""

    segments: list[Segment]
    segment_index: Ints
    row: Ints
    contig: Ints  # index into the store's contigs


class ScanTask(NamedTuple):
    """A partition of a source, and the name of its `ScanResult` in the workspace."""

    name: str
    source_index: int
    partition: Any


class ScanResult(NamedTuple):
    """The client's summary of a scanned partition. It has no text per site."""

    segments: list[Segment]
    counts: dict[str, int]
    dtypes: dict[str, str]  # of each staged array
    widths: dict[str, int]  # the maximum length of its last axis
    max_allele_count: int
    filters: list[str]
    contigs: list[str]
    contig: Ints  # of each site, as an index into `contigs`
    position: Ints

    def list_files(self) -> list[str]:
        suffixes = (".sites", ".calls") if self.dtypes else (".sites",)
        return [segment.name + suffix for segment in self.segments for suffix in suffixes]


def scan_sources(
    sources: Sequence[Source], keys: Sequence[str], workspace: Workspace
) -> list[ScanResult]:
    """Scan every partition of every source that has no finished scan under its key in `keys`."""
    stale_names = [
        name for name in workspace.list_directory("scan") if not name.startswith(tuple(keys))
    ]
    workspace.remove_files(f"scan/{name}" for name in stale_names)
    plans = compute_collections(
        [delayed(partial(input_source.plan_scan))() for input_source in sources]
    )
    tasks = [
        ScanTask(f"scan/{key}-{index}of{len(plan.partitions)}", source_index, partition)
        for source_index, (key, plan) in enumerate(zip(keys, plans, strict=True))
        for index, partition in enumerate(plan.partitions)
    ]
    scans = _run_scans(tasks, sources, workspace)
    # An index may omit records, as at position 0. Such a file is then read sequentially.
    sequential_tasks = [
        ScanTask(f"scan/{keys[index]}-sequential", index, None)
        for index, plan in enumerate(plans)
        if plan.record_count is not None
        and plan.record_count != sum(scan.counts[RECORD_COUNT_LABEL] for scan in scans[index])
    ]
    scans |= _run_scans(sequential_tasks, sources, workspace)
    return [scan for source_scans in scans.values() for scan in source_scans]


def _run_scans(
    tasks: list[ScanTask], sources: Sequence[Source], workspace: Workspace
) -> dict[int, list[ScanResult]]:
    """Run the `tasks` that lack any of their files. Return all results, by source index."""
    paths = {f"scan/{name}" for name in workspace.list_directory("scan")}
    finished = {task.name: _read_scan(workspace, task) for task in tasks if task.name in paths}
    finished = {name: scan for name, scan in finished.items() if paths >= set(scan.list_files())}
    pending = [
        delayed(partial(_scan_partition, workspace, task, sources[task.source_index]))()
        for task in tasks
        if task.name not in finished
    ]
    compute_collections(pending, "Reading")
    scans: dict[int, list[ScanResult]] = {task.source_index: [] for task in tasks}
    for task in tasks:
        scans[task.source_index].append(finished.get(task.name) or _read_scan(workspace, task))
    return scans


def _read_scan(workspace: Workspace, task: ScanTask) -> ScanResult:
    columns = decode_arrays(workspace.read_file(task.name))
    metadata = json.loads(columns.pop("metadata")[0])
    # The source index is not stored: the import that wrote the scan may have had other sources.
    segments = [Segment(name, task.source_index, size) for name, size in metadata.pop("segments")]
    return ScanResult(segments, **metadata, contig=columns["contig"], position=columns["position"])


def _scan_partition(workspace: Workspace, task: ScanTask, input_source: Source) -> None:
    """Stage one partition's segments, and then the file that `_read_scan` reads."""
    counts = Counter({RECORD_COUNT_LABEL: 0})
    dtypes: dict[str, str] = {}
    widths: dict[str, int] = {}
    contigs: dict[str, int] = {}
    filters: set[str] = set()
    segments: list[tuple[str, int]] = []
    loci: list[Columns] = [{"contig": np.empty(0, np.int32), "position": np.empty(0, np.int64)}]
    max_allele_count = 2
    for sites, calls in _group_batches(
        input_source.read_batches(task.partition), counts, dtypes, widths
    ):
        segment_name = f"{task.name}.{len(segments)}"
        workspace.write_file(f"{segment_name}.sites", encode_arrays(sites))
        if calls:
            workspace.write_file(f"{segment_name}.calls", calls)
        segments.append((segment_name, len(sites["position"])))
        max_allele_count = max(max_allele_count, int(source.count_alleles(sites).max()))
        filters.update(flag for text in set(sites["filter"]) if text for flag in text.split(";"))
        codes, names = pd.factorize(sites["chrom"])
        indices = np.array([contigs.setdefault(name, len(contigs)) for name in names], np.int32)
        loci.append({"contig": indices[codes], "position": sites["position"]})
    metadata = {
        "segments": segments,
        "counts": counts,
        "dtypes": dtypes,
        "widths": widths,
        "max_allele_count": max_allele_count,
        "filters": sorted(filters),
        "contigs": list(contigs),
    }
    columns = concatenate_columns(loci) | {"metadata": np.array([json.dumps(metadata)], object)}
    workspace.write_file(task.name, encode_arrays(columns))


def _group_batches(
    batches: Iterator[RecordBatch],
    counts: Counter[str],
    dtypes: dict[str, str],
    widths: dict[str, int],
) -> Iterator[tuple[Columns, bytes]]:
    """Yield each segment's sites and encoded calls. Update `counts`, `dtypes` and `widths`.

    The columns `start` and `end` are the byte offsets of each site's batch in the calls.
    """
    buffer_bytes = source.get_buffer_bytes()
    tables: list[Columns] = []
    calls = bytearray()
    site_count = 0
    for batch in batches:
        is_kept = batch.sites["position"] >= 0  # PLINK excludes a variant by a negative position
        size = len(is_kept)
        counts.update({RECORD_COUNT_LABEL: size, SKIPPED_COUNT_LABEL: int((~is_kept).sum())})
        counts.update(batch.counts)
        if not is_kept.any():
            continue
        for name, values in batch.arrays.items():
            dtypes[name] = values.dtype.str
            widths[name] = max(values.shape[-1], widths.get(name, 0))
        start = len(calls)
        if batch.arrays:
            calls += encode_arrays(batch.arrays)
        offsets = {"start": np.full(size, start), "end": np.full(size, len(calls))}
        tables.append(source.take_rows(batch.sites | offsets, is_kept))
        site_count += size
        if max(site_count * BYTES_PER_SITE, len(calls)) >= buffer_bytes:
            yield concatenate_columns(tables), bytes(calls)
            tables.clear()
            calls.clear()
            site_count = 0
    if tables:
        yield concatenate_columns(tables), bytes(calls)


def read_sites(workspace: Workspace, indexer: SiteIndexer) -> Columns:
    """Read the site columns that `indexer` selects, and add its `segment` and `contig` indices."""
    tables = []
    for index, segment in enumerate(indexer.segments):
        sites = decode_arrays(workspace.read_file(f"{segment.name}.sites"))
        tables.append(source.take_rows(sites, indexer.row[indexer.segment_index == index]))
    order = np.argsort(indexer.segment_index, kind="stable")
    sites = source.take_rows(concatenate_columns(tables), np.argsort(order))
    return sites | {"segment": indexer.segment_index, "contig": indexer.contig}


def read_calls(
    workspace: Workspace, segment: Segment, sites: Columns
) -> Iterator[tuple[Ints, Columns]]:
    """Read the batches that hold `sites` of `segment`, as a `source.CallReader` does."""
    request_bytes = source.get_buffer_bytes() // 4
    order = np.argsort(sites["start"], kind="stable")
    batch_rows = np.split(order, np.flatnonzero(np.diff(sites["start"][order])) + 1)
    first_rows = [rows[0] for rows in batch_rows]
    starts = sites["start"][first_rows].tolist()
    ends = sites["end"][first_rows].tolist()
    buffer = b""
    offset = 0  # of `buffer` in the file
    for index, rows in enumerate(batch_rows):
        if ends[index] > offset + len(buffer):  # coalesce adjacent batches into one request
            offset = starts[index]
            last = index
            while (
                last + 1 < len(starts)
                and starts[last + 1] == ends[last]
                and ends[last] - offset < request_bytes
            ):
                last += 1
            buffer = workspace.read_file(f"{segment.name}.calls", offset, ends[last])
        arrays = decode_arrays(buffer[starts[index] - offset : ends[index] - offset])
        yield rows, source.take_rows(arrays, sites["record"][rows])


def encode_arrays(arrays: Columns) -> bytes:
    """Compress named arrays into length-prefixed frames, without pickle."""
    header = [(name, values.dtype.str, values.shape) for name, values in arrays.items()]
    frames = [json.dumps(header).encode()]
    for values in arrays.values():
        buffer = VLenUTF8().encode(values) if values.dtype == object else values
        frames.append(CODEC.encode(np.ascontiguousarray(buffer)) if values.size else b"")
    return b"".join(len(frame).to_bytes(8, "little") + frame for frame in frames)


def decode_arrays(data: bytes) -> Columns:
    """Invert `encode_arrays`."""
    file = io.BytesIO(data)

    def read_frame() -> bytes:
        return file.read(int.from_bytes(file.read(8), "little"))

    arrays = {}
    for name, dtype, shape in json.loads(read_frame()):
        buffer = CODEC.decode(frame) if (frame := read_frame()) else b""
        values = VLenUTF8().decode(buffer) if dtype == "|O" else np.frombuffer(buffer, dtype)
        arrays[name] = values.reshape(shape)
    return arrays
