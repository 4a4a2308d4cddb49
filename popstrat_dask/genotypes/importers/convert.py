"""Import genotypes: scan the inputs, order their sites, write partitions, publish the store."""

import errno
import os
from collections import ChainMap, Counter
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from dask.delayed import delayed

from popstrat_dask.exceptions import InputError
from popstrat_dask.execution.scheduler import broadcast_value, stream_results
from popstrat_dask.genotypes import layout
from popstrat_dask.genotypes.cohort import Cohort, open_cohort
from popstrat_dask.genotypes.importers import inputs, plan, staging, vcz
from popstrat_dask.genotypes.importers.partition import PartitionMetadata, PartitionWriter
from popstrat_dask.genotypes.importers.samples import apply_sex_table, read_shared_samples
from popstrat_dask.genotypes.importers.source import CallFilter, Source
from popstrat_dask.genotypes.importers.workspace import Workspace
from popstrat_dask.io.collisions import validate_output_directory
from popstrat_dask.io.contigs import mark_autosomes
from popstrat_dask.io.tables import TableLike
from popstrat_dask.results.run_summary import SummaryEntries
from popstrat_dask.storage.filesystems import is_io_error
from popstrat_dask.storage.fingerprints import hash_values
from popstrat_dask.typing import Ints, PathLike

WORKSPACE_VERSION = 3  # of the workspace's file formats, and of the partitioning rules


def import_genotypes(
    files: Any,
    store: PathLike,
    *,
    overwrite: bool = False,
    chunk_size: int | None = None,
    min_gq: float | None = None,
    min_dp: float | None = None,
    fields: Sequence[str] = (),
    sample_names: Sequence[str] | None = None,
    sex: TableLike | None = None,
) -> Cohort:
    """Convert genotypes to a VCF Zarr store that also holds the compute layout.

    An import that failed or was killed resumes from its finished work when called again.

    Parameters
    ----------
    files
        A path, a pattern, a PLINK prefix, a `tskit.TreeSequence`, or a list of these, in any
        order: VCF, BCF, .bed, .pgen or .trees files that hold the same samples. A dict holds
        tree sequences, or their files, by contig name. All but .pgen may be fsspec URLs.
    store
        A path or an fsspec URL such as ``s3://bucket/cohort.vcz``.
    overwrite
        Replace an existing store, once the new one is complete.
    chunk_size
        Sites in a Zarr chunk, at most 65,536. By default it follows the cohort's shape.
    min_gq, min_dp
        Make calls missing whose genotype quality or depth is lower. VCF and BCF only.
    fields
        Additional VCF fields to keep, such as ``["INFO/AF", "FORMAT/DP"]``.
    sample_names
        Names for the individuals of tree sequences, in place of ``tsk_0``, ``tsk_1``, ...
    sex
        A table with sample IDs and a column ``sex`` or ``gender``, or a .fam or .psam. It sets
        ``sample_sex``; a sample without a value in it keeps that of its genotype file.

    Returns
    -------
    Cohort
        The store, opened. It keeps the import's account.

    Raises
    ------
    InputError
        If an input is missing, truncated, lacks hard calls or has other samples than the rest,
        if `store` exists or cannot be written, or if another import is writing to it.
    """
    thresholds = {"GQ": min_gq, "DP": min_dp}
    call_filters = [
        CallFilter(tag, value) for tag, value in thresholds.items() if value is not None
    ]
    fields = sorted({fields} if isinstance(fields, str) else set(fields))
    _validate_options(chunk_size, call_filters)
    try:
        sources = inputs.open_sources(files, call_filters, fields, sample_names)
        samples, sample_orders = read_shared_samples(sources)
        if sex is not None:
            samples = apply_sex_table(samples, sex)
        scan_keys = _fingerprint_sources(sources, call_filters, fields)
    except Exception as error:
        if not is_io_error(error):
            raise
        raise InputError(f"An input cannot be read: {error}") from error
    validate_output_directory("store", store, {"files": tuple(s.name for s in sources), "sex": sex})
    sample_columns = samples.to_dict("list")
    fingerprint = hash_values(layout.FORMAT_VERSION, scan_keys, chunk_size, sample_columns)
    workspace = Workspace(store, fingerprint)
    try:
        with workspace.hold_lock() as check_lock:
            if not workspace.is_published():
                workspace.prepare_directories(overwrite)
                scans = staging.scan_sources(sources, scan_keys, workspace)
                root_files = _build_store(
                    workspace, sources, scans, samples, sample_orders, call_filters, chunk_size
                )
                if _fingerprint_sources(sources, call_filters, fields) != scan_keys:
                    raise InputError("An input changed during the import. Import it again.")
                workspace.validate_target(overwrite)
                workspace.publish_store(root_files, check_lock)
            workspace.discard_work()
    except Exception as error:
        if not is_io_error(error):
            raise
        raise InputError(_format_io_error(error, workspace)) from error
    return open_cohort(workspace.url)


def _validate_options(chunk_size: int | None, call_filters: Sequence[CallFilter]) -> None:
    if chunk_size is not None and not (
        isinstance(chunk_size, Integral) and 1 <= chunk_size <= plan.MAX_SITES
    ):
        raise InputError(
            f"chunk_size must be an integer from 1 to {plan.MAX_SITES:,} sites, got {chunk_size}."
        )
    for tag, min_value in call_filters:
        if not min_value >= 0:
            raise InputError(f"min_{tag.lower()} must be non-negative, got {min_value}.")


def _fingerprint_sources(
    sources: Sequence[Source], call_filters: Sequence[CallFilter], fields: Sequence[str]
) -> list[str]:
    """Return, for each source, a hash of everything that determines its scans."""
    return [
        hash_values(WORKSPACE_VERSION, source.get_version(), call_filters, fields)
        for source in sources
    ]


def _format_io_error(error: Exception, workspace: Workspace) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        cause = f"the disk or its quota is full ({os.strerror(error.errno)})"
        remedy = "Free space"
    else:
        cause = str(error).rstrip(".")
        remedy = "Fix the cause"
    return (
        f"The import into {workspace.url} stopped: {cause}. {remedy} and run it again: it resumes "
        f"from any work kept in {workspace.directory_url}, which you may also delete."
    )


def _build_store(
    workspace: Workspace,
    sources: Sequence[Source],
    scans: list[staging.ScanResult],
    samples: pd.DataFrame,
    sample_orders: Sequence[Ints | None],
    call_filters: Sequence[CallFilter],
    chunk_size: int | None,
) -> dict[str, Any]:
    """Build the store in `workspace`, and return the contents of its unwritten root files."""
    counts: Counter[str] = Counter()
    for scan in scans:
        counts.update(scan.counts)
    if counts[staging.RECORD_COUNT_LABEL] == counts[staging.SKIPPED_COUNT_LABEL]:
        has_records = counts[staging.RECORD_COUNT_LABEL] > 0
        cause = "only variants at negative positions" if has_records else "no variants"
        others = ", like the other files" if len(sources) > 1 else ""
        workspace.discard_work()  # the scans are empty
        raise InputError(f"{sources[0].name} has {cause}{others}, so no hard calls to import.")
    order = plan.SiteOrder(scans)
    dims = sources[0].field_dimensions
    schema = plan.make_schema(scans, order, len(samples), dims, chunk_size)
    scans.clear()  # their positions are in `order` now
    plan.validate_disjoint_sources(order, sources, workspace)

    readers = [source.get_call_reader() for source in sources]
    partition_size = plan.choose_partition_size(schema)
    is_hemizygous = ~mark_autosomes(schema.contigs)
    writer = PartitionWriter(
        workspace, schema, partition_size, readers, sample_orders, is_hemizygous
    )
    partitions = _write_partitions(writer, order)

    index_rows = [row for partition in partitions for row in partition.region_index]
    region_index = np.array(index_rows).astype(schema.arrays["variant_position"].dtype)
    descriptions = ChainMap(*(dict(source.filter_descriptions) for source in sources))
    root_files = vcz.write_metadata(workspace, schema, samples, descriptions, region_index)
    account: SummaryEntries = {"files": len(sources), "samples": len(samples)}
    if "sample_sex" in samples and (unknown_count := int((samples["sample_sex"] < 0).sum())):
        account["samples of unknown sex"] = unknown_count
    requested_labels = {call_filter.account_label for call_filter in call_filters}
    for label, count in counts.items():
        if count or label in requested_labels:  # a requested filter is reported even at 0
            account[label] = count
    account["sites imported"] = len(order)
    if failed_count := sum(partition.failed_site_count for partition in partitions):
        account["sites that failed FILTER, kept but not analysed by default"] = failed_count
    blocks = [partition.block for partition in partitions]
    account["variants, one per ALT allele"] = sum(block.n_variants for block in blocks)
    layout.write_manifest(workspace.store_url, blocks, account)
    return root_files


def _write_partitions(writer: PartitionWriter, order: plan.SiteOrder) -> list[PartitionMetadata]:
    writer.workspace.make_directories(*(f"store/{name}" for name in writer.schema.arrays))
    size = writer.partition_size
    pending = writer.list_pending_partitions()
    shared_writer = broadcast_value(writer)
    tasks = (
        delayed(PartitionWriter.write)(
            shared_writer, i, order.make_indexer(slice(i * size, (i + 1) * size))
        )
        for i in pending
    )
    for _ in stream_results(tasks, "Writing", len(pending)):
        pass
    if writer.list_pending_partitions():
        raise OSError("files of finished partitions were deleted from the working directory")
    return [writer.read_metadata(index) for index in range(writer.partition_count)]
