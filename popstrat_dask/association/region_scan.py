"""The scan: regions that lie near each other share a task, its genotypes and its resamples."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from dask.delayed import Delayed, delayed
from numpy.typing import NDArray

from popstrat_dask.association import region_rows
from popstrat_dask.association.membership import Members, RegionVariants
from popstrat_dask.association.p_values import (
    FIRST_PASS_RESAMPLES,
    PValueOptions,
    compute_region_p_values,
    limit_max_resamples,
)
from popstrat_dask.association.region_model import RegionGroup, RegionModel
from popstrat_dask.association.resampling import derive_resampling_keys
from popstrat_dask.execution.checkpoints import stream_with_checkpoints
from popstrat_dask.execution.scheduler import broadcast_value, compute_collections
from popstrat_dask.genotypes.reader import ChunkReader
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.kernels.blocks import count_block_codes
from popstrat_dask.models.carriers import Carriers, Variants, extract_carriers
from popstrat_dask.models.null import NullModel
from popstrat_dask.models.scores import ScoreStatistics
from popstrat_dask.results.run_summary import SummaryEntries
from popstrat_dask.typing import Floats, Ints

MAX_VARIANTS = 2_500  # a larger region's rarest variants are pooled, down to this many columns
MAX_ENTRIES = 2**27  # carriers and missing calls in one region, at 13 bytes each
REGIONS_PER_TASK = 512
VALUES_PER_TASK = 2**22  # carriers, and entries of V
FAST_METHODS = ("asymptotic", "pan")  # methods that take microseconds for a small region
MAX_BATCHED_REGION_VALUES = 2**13  # a larger region gains nothing from batching
VALUES_PER_BATCH = 2**17


class Scan(NamedTuple):
    """The tests and options that apply to every region."""

    tests: list[str]
    p_value_options: PValueOptions
    seed: int
    linkage: bool = False  # whether to add the column `mean_r2`


class _TaskRegions(NamedTuple):
    """A task's regions, with rows relative to the variants that the task reads."""

    members: list[RegionVariants]
    variants: Variants

    def read_regions(self, reader: ChunkReader) -> list[Carriers]:
        return self.read_batches(reader, [[r] for r in range(len(self.members))])

    def read_batches(self, reader: ChunkReader, groups: list[list[int]]) -> list[Carriers]:
        """Read each group of regions: as a batch, or as a single region if it has only one."""
        block, result = reader.read_calls(), []
        counts = count_block_codes(block)
        for group in groups:
            rows, weight = self.members[group[0]]
            if len(group) > 1:
                rows = np.array([self.members[r].rows for r in group])
                if weight is not None:
                    weight = np.array([self.members[r].weight for r in group])
            variants = self.variants.select_variants(rows)._replace(weight=weight)
            result.append(extract_carriers(block, counts, rows.ravel(), variants))
        return result


def _create_task_regions(
    selection: Selection, members: Sequence[RegionVariants], case_mac: Floats | None
) -> tuple[_TaskRegions, Delayed]:
    rows = np.sort(np.concatenate([member.rows for member in members]))
    rows = rows[np.diff(rows, prepend=-1) > 0]  # `np.unique` hashes, which takes ten times as long
    local_members = [
        RegionVariants(np.searchsorted(rows, member.rows), member.weight) for member in members
    ]
    variants = Variants(selection.mac[rows].astype(float), selection.alleles[rows].astype(float))
    if case_mac is not None:
        variants = variants._replace(case_mac=case_mac[rows])
    return _TaskRegions(local_members, variants), selection.build_reader(rows)


def read_carriers(
    selection: Selection, members: Sequence[RegionVariants], case_mac: Floats | None = None
) -> list[Carriers]:
    """Load the genotypes of a few regions, none of them empty, to the client."""
    batch, reader = _create_task_regions(selection, members, case_mac)
    return compute_collections([delayed(batch.read_regions)(reader)])[0]


def scan_regions(model: RegionModel, scan: Scan) -> tuple[pd.DataFrame, SummaryEntries]:
    """Test every region. Rows follow the regions, numbered in `number`, and then the tests."""
    results = [_scan_group(model.members, group, scan) for group in model.groups]
    if len(results) == 1:
        return results[0]
    entries = {key: value for _, group_entries in results for key, value in group_entries.items()}
    return _sort_by_region(pd.concat([rows for rows, _ in results])), entries


def _scan_group(
    members: Members, group: RegionGroup, scan: Scan
) -> tuple[pd.DataFrame, SummaryEntries]:
    """Test the regions that share a null model.

    Adaptive resampling takes two passes. The regions that do not converge in the first
    share the draws of the second, and their count limits the resamples per test.
    """
    run = partial(_run_pass, members, group, broadcast_value(group.null))
    p_value_options = scan.p_value_options
    max_resamples = p_value_options.budget(group.selection.n_samples)
    if p_value_options.fixed:
        return run(group.region_indices, scan, "Testing regions"), {"resamples": max_resamples}
    screen = scan._replace(
        p_value_options=PValueOptions(
            p_value_options.method, min(max_resamples, FIRST_PASS_RESAMPLES)
        )
    )
    result = run(group.region_indices, screen, "Testing regions")
    log_p = result["log_p"].mask(result["status"] == "upper_bound", -np.inf)
    min_log_p = log_p[result["is_unconverged"]].groupby(result["number"]).min()
    if p_value_options.resamples is None:
        max_resamples = limit_max_resamples(max_resamples, min_log_p.to_numpy())
    if len(min_log_p) and max_resamples > FIRST_PASS_RESAMPLES:
        second_scan = scan._replace(
            p_value_options=PValueOptions(p_value_options.method, max_resamples)
        )
        second_result = run(min_log_p.index.to_numpy(), second_scan, "Resampling the best regions")
        result = _sort_by_region(
            pd.concat([result[~result["number"].isin(min_log_p.index)], second_result])
        )
    entries: SummaryEntries = {"budget of resamples for a test": max_resamples}
    return result, entries if result["resamples"].any() else {}


def _sort_by_region(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values("number", kind="stable", ignore_index=True)


def _run_pass(
    members: Members,
    group: RegionGroup,
    null: Delayed,
    region_indices: Ints,
    scan: Scan,
    description: str,
) -> pd.DataFrame:
    selection, case_mac, checkpoint_key = group.selection, group.case_mac, group.checkpoint_key
    entries = selection.mac + selection.missing
    sizes = members.sum_by_region(entries)  # a cut-off may leave fewer
    groups = _partition_regions(
        members, region_indices, sizes, 128 if scan.p_value_options.method in FAST_METHODS else 8
    )
    skipped = list[tuple[Any, ...]]()

    def generate_tasks() -> Iterator[Delayed]:
        for task_numbers in groups:
            selected = {}
            for number in task_numbers.tolist():
                member = members[number]
                fits = sizes[number] <= MAX_ENTRIES or entries[member.rows].sum() <= MAX_ENTRIES
                if len(member.rows) and fits:
                    selected[number] = member
                else:
                    skipped.extend(
                        region_rows.build_untested_rows(number, scan.tests, len(member.rows))
                    )
            if selected:
                batch, reader = _create_task_regions(selection, list(selected.values()), case_mac)
                task = _Task(
                    batch,
                    _group_by_shape(batch.members, sizes[list(selected)].tolist()),
                    _get_locations(selection, selected),
                    scan,
                )
                yield delayed(task.run)(reader, null)

    key = (selection, members, region_indices, scan, checkpoint_key)
    rows = list(stream_with_checkpoints(generate_tasks(), description, len(groups), key=key))
    return _sort_by_region(
        pd.DataFrame(np.concatenate([*rows, np.array(skipped, region_rows.ROW)]))
    )


def _partition_regions(
    members: Members, region_indices: Ints, entries: Ints, min_regions: int
) -> list[Ints]:
    """Partition regions, in the order of their variants in the store, into tasks.

    A small scan uses every core too, as long as each task has `min_regions` small regions.
    """
    order = region_indices[np.argsort(members.get_first_rows()[region_indices], kind="stable")]
    sizes = np.minimum(members.sum_by_region(np.ones(len(members.maf), np.int8)), MAX_VARIANTS)
    max_regions = min(max(len(region_indices) // 8, min_regions), REGIONS_PER_TASK)
    load = np.maximum(entries + sizes**2, VALUES_PER_TASK // max_regions)[order]
    task = (np.cumsum(load) - 1) // VALUES_PER_TASK
    return np.split(order, np.flatnonzero(np.diff(task)) + 1)


def _group_by_shape(members: list[RegionVariants], entries: list[int]) -> list[list[int]]:
    """Group the regions that can share a batch: small ones with equally many variants."""
    groups: list[list[int]] = []
    open_groups: dict[tuple[int, bool], list[int]] = {}
    for r, ((rows, weight), size) in enumerate(zip(members, entries, strict=True)):
        k = len(rows)
        if size + k * k > MAX_BATCHED_REGION_VALUES or k > MAX_VARIANTS:
            groups.append([r])
            continue
        shape_key = k, weight is None
        if shape_key not in open_groups or len(open_groups[shape_key]) * k * k >= VALUES_PER_BATCH:
            open_groups[shape_key] = []
            groups.append(open_groups[shape_key])
        open_groups[shape_key].append(r)
    return groups


def _get_locations(
    selection: Selection, members: dict[int, RegionVariants]
) -> list[tuple[Any, ...]]:
    """Return each region's number, its first variant's chromosome, and its outermost positions."""
    rows = [member.rows for member in members.values()]
    starts = np.cumsum([0, *map(len, rows[:-1])])
    all_rows = np.concatenate(rows)
    contig, position = selection.contig[all_rows], selection.position[all_rows]
    chrom = np.array(selection.contigs, object)[contig[starts]]
    # The pseudoautosomal variants may follow the rest of X, so the rows are not in order.
    first, last = (
        extreme.reduceat(position, starts).tolist() for extreme in (np.minimum, np.maximum)
    )
    return list(zip(members, chrom, first, last, strict=True))


class _Task(NamedTuple):
    batch: _TaskRegions
    shape_groups: list[list[int]]
    locations: list[tuple[Any, ...]]
    scan: Scan

    def run(self, reader: ChunkReader, null: NullModel) -> NDArray:
        tests, p_value_options, seed, linkage = self.scan
        unpooled_batches = self.batch.read_batches(reader, self.shape_groups)
        batches = [carriers.pool_variants(MAX_VARIANTS) for carriers in unpooled_batches]
        scores = [null.compute_scores(carriers) for carriers in batches]
        key = derive_resampling_keys(seed, [0])[0]
        p_values = iter(compute_region_p_values(null, batches, tests, p_value_options, key, scores))
        rows = list[tuple[Any, ...]]()
        for group, batch, result, unpooled in zip(
            self.shape_groups, batches, scores, unpooled_batches, strict=True
        ):
            r2 = map(_compute_mean_r2, result.split_regions()) if linkage else repeat(np.nan)
            locations = [(*self.locations[r], next(r2)) for r in group]
            group_p_values = list(islice(p_values, len(group)))
            rows += region_rows.build_rows(null, locations, batch, result, group_p_values, unpooled)
        return np.array(rows, region_rows.ROW)


def _compute_mean_r2(scores: ScoreStatistics) -> float:
    k = int(scores.has_variance.sum())
    return float((scores.correlation**2).sum() - k) / (k * (k - 1)) if k > 1 else np.nan
