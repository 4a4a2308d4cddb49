"""Check every file of a store."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from dask.delayed import delayed

from popstrat_dask.exceptions import InputError, StoreError
from popstrat_dask.execution.scheduler import compute_collections
from popstrat_dask.genotypes import cache_validation, chunks
from popstrat_dask.genotypes.block_file import BLOCK_DIRECTORY
from popstrat_dask.genotypes.cohort import CohortLike, open_cohort
from popstrat_dask.genotypes.partitions import PackedPartition, Partition
from popstrat_dask.genotypes.stores import ZarrStore
from popstrat_dask.kernels import blocks
from popstrat_dask.results.run_summary import Account, SummaryEntries

MAX_FAULTS_SHOWN = 20


def verify_store(store: CohortLike) -> Account:
    """Read a whole store, and check that it is as the import wrote it.

    Every file is compared with its checksum. A store of format version 1 has no checksums for its
    packed blocks, so they are packed again from the standard arrays and compared. A store from
    another program has none at all, so its chunks are only decoded.

    Parameters
    ----------
    store
        The path or fsspec URL of a store, or a cohort opened from one.

    Returns
    -------
    dict
        What was checked.

    Raises
    ------
    InputError
        If a file is missing, damaged or edited. The message lists them.

    Examples
    --------
    >>> ps.verify_store("demo/cohort.vcz")["result"]  # doctest: +SKIP
    'intact'
    """
    opened = open_cohort(store).store
    if not isinstance(opened, ZarrStore):
        raise InputError("store must be the path or URL of a store, got a dataset.")
    location, manifest = opened.location, opened.manifest
    files = cache_validation.list_array_files(location)
    checksums = cache_validation.compute_checksums(location, files)
    if manifest is None:
        faults = [
            f"{name} is missing" for name in chunks.find_lost_foreign_chunks(location, checksums)
        ]
    elif manifest["format_version"] == 1:
        faults = list(_compare_digest(opened, checksums, manifest["digest"]))
    else:
        faults = list(_compare_checksums(cache_validation.read_checksums(location), checksums))
    tasks = [
        delayed(_check_part)(opened.get_partition(number))
        for number in range(opened.partition_count)
    ]
    faults += dict.fromkeys(filter(None, compute_collections(tasks, "Verifying")))
    location.require_unchanged()
    if faults:
        shown = "; ".join(faults[:MAX_FAULTS_SHOWN])
        if len(faults) > MAX_FAULTS_SHOWN:
            shown += f"; and {len(faults) - MAX_FAULTS_SHOWN:,} more"
        raise StoreError(
            f"{opened.name} is damaged or has been edited: {shown}. Copy or import it again."
        )
    entries: SummaryEntries = {
        "format version": manifest["format_version"] if manifest else "none: not from an import",
        "files read": len(files) + len(opened.infos),
        "packed blocks": len(opened.infos),
        "result": "intact" if manifest else "readable, but it has no checksums",
    }
    return Account.from_entries(entries)


def _compare_checksums(
    expected: cache_validation.Checksums, actual: cache_validation.Checksums
) -> Iterator[str]:
    for name, checksum in expected.items():
        if name not in actual:
            yield f"{name} is missing"
        elif actual[name] != checksum:
            yield f"{name} fails its checksum"


def _compare_digest(
    store: ZarrStore, checksums: cache_validation.Checksums, digest: str
) -> Iterator[str]:
    arrays = sorted(name for name in store.arrays if name.startswith(("call_", "variant_")))
    lost_chunks = list(chunks.find_lost_chunks(store.location, arrays, checksums))
    yield from (f"{name} is missing" for name in lost_chunks)
    if not lost_chunks and cache_validation.compute_digest(checksums) != digest:
        yield f"one of {', '.join(cache_validation.PACKED_ARRAYS)} fails its checksum"


def _check_part(part: Partition) -> str | None:
    """Return the fault of `part`, if it has one."""
    check: Callable[[], object] = partial(part.count_alleles, None)
    if isinstance(part, PackedPartition):
        check = partial(_check_block, part)
    try:
        check()
    except StoreError as error:
        if error.fault is None:
            raise
        return error.fault
    return None


def _check_block(part: PackedPartition) -> None:
    with part.open_block() as file:
        if part.info.checksum is not None:
            file.verify_checksums()
            return
        block = file.read_calls()[0]
    unpacked = Partition(part.arrays, part.autosomal, part.filter_id)
    expected = unpacked.pack_calls(None)
    columns = part.read_site_columns() | part.count_alleles(None)
    if not (
        part.read_labels().equals(unpacked.read_labels())
        and all(np.array_equal(columns[name], values) for name, values in expected.columns.items())
        and np.array_equal(blocks.to_planes(block), blocks.to_planes(expected.block))
    ):
        name = f"{BLOCK_DIRECTORY}/{part.number}"
        raise part.location.build_damage_error(name, "differs from the standard arrays")
