"""Which of a selection's variants belong to each region."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError, quote_values, require_choice
from popstrat_dask.execution.memory import require_memory
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.genotypes.set_members import (
    drop_repeated_variants,
    match_sets,
    match_variant_column,
)
from popstrat_dask.io.contigs import match_contigs
from popstrat_dask.io.regions import Regions
from popstrat_dask.results.run_summary import Metric, SummaryEntries
from popstrat_dask.typing import Bools, Floats, Ints

MAX_WINDOWS = 20_000_000
BYTES_PER_WINDOW = 750  # measured at the peak of a scan with one test
_POSITION_BITS = 40  # a genomic key is contig << 40 | position


@dataclass(frozen=True)
class Windows:
    """Sliding windows along each chromosome. Those without a selected variant are left out.

    Attributes
    ----------
    size
        Their length, in `unit`.
    step
        The offset between consecutive window starts. By default they do not overlap.
    unit
        ``"bp"``, or ``"variants"`` for so many consecutive variants of the selection.
    """

    size: int
    step: int | None = None
    unit: Literal["bp", "variants"] = "bp"

    def __post_init__(self) -> None:
        require_choice("unit", self.unit, ("bp", "variants"))
        if not 1 <= self.stride <= self.size < 2**31 or self.size % 1 or self.stride % 1:
            raise InputError(
                "size and step must be integers with 1 <= step <= size < 2**31, "
                f"got size={self.size} and step={self.stride}."
            )

    @property
    def stride(self) -> int:
        return self.size if self.step is None else self.step


class RegionVariants(NamedTuple):
    """One region's variants: ascending rows of the selection, and the user's weights if any."""

    rows: Ints
    weight: Floats | None


@dataclass(frozen=True, eq=False)
class Members:
    """Regions as runs of a `pool` of rows, so that overlapping windows take no more memory.

    Region r is ``pool[first[i]:end[i]]`` for i from ``bounds[r]`` to ``bounds[r + 1]``, less
    the variants above its cut-off. `labels` has its `region`, `mask` and `max_maf`.
    """

    labels: pd.DataFrame
    pool: Ints
    weight: Floats | None  # along the pool; NaN where none is given
    first: Ints
    end: Ints
    bounds: Ints
    cutoff: Floats  # by region; inf for none
    maf: Floats  # of the selection, as are `mac` and `alleles`
    mac: Ints
    alleles: Ints
    account: SummaryEntries

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, region: int) -> RegionVariants:
        runs = range(self.bounds[region], self.bounds[region + 1])
        indices = np.concatenate(
            [np.arange(self.first[i], self.end[i]) for i in runs] or [_EMPTY_INDICES]
        )
        rows = self.pool[indices]
        if (rows[1:] <= rows[:-1]).any():
            rows, unique = np.unique(rows, return_index=True)
            indices = indices[unique]
        if self.cutoff[region] < np.inf:
            kept = _is_within_cutoff(self.mac[rows], self.alleles[rows], self.cutoff[region])
            rows, indices = rows[kept], indices[kept]
        if self.weight is None:
            return RegionVariants(rows, None)
        weight = self.weight[indices]
        return RegionVariants(rows, None if np.isnan(weight).all() else np.nan_to_num(weight))

    def sum_by_region(self, values: Ints) -> Ints:
        """Sum per-variant `values` over each region's runs, before its cut-off."""
        pool_sums = np.concatenate([[0], np.cumsum(values[self.pool], dtype=np.int64)])
        by_run = np.concatenate([[0], np.cumsum(pool_sums[self.end] - pool_sums[self.first])])
        return np.diff(by_run[self.bounds])

    def get_first_rows(self) -> Ints:
        """Return a row near the start of each region, or -1 for an empty one."""
        rows = np.full(len(self), -1)
        is_nonempty = np.diff(self.bounds) > 0
        rows[is_nonempty] = self.pool[self.first[self.bounds[:-1][is_nonempty]]]
        return rows


_EMPTY_INDICES = np.empty(0, np.int64)


def _is_within_cutoff(mac: Ints, alleles: Ints, max_maf: float) -> Bools:
    """Return whether ``mac / alleles <= max_maf``, in integer arithmetic."""
    numerator, denominator = _convert_to_ratio(max_maf)
    return mac * np.int64(denominator) <= alleles * np.int64(numerator)


@cache
def _convert_to_ratio(value: float) -> tuple[int, int]:
    """Recover the fraction that `value` approximates, such as 1/20 from 0.05."""
    return Fraction(value).limit_denominator(10**9).as_integer_ratio()


def find_members(
    selection: Selection,
    regions: Regions | Windows,
    *,
    max_maf: Sequence[float] = (),
    weights: pd.Series | None = None,
) -> Members:
    """Match regions to a selection.

    Parameters
    ----------
    max_maf
        Cut-offs, each of which makes a copy of every region with the variants at or below it.
    weights
        By variant name. They replace the regions' own, and other variants get the weight 0.

    Raises
    ------
    InputError
        If no region holds a variant.
    """
    if isinstance(regions, Windows):
        members = _match_windows(selection, regions, max(len(max_maf), 1))
    elif len(regions.intervals):
        members = _match_intervals(selection, regions)
    else:
        members = _match_variant_sets(selection, regions)
    depth = np.zeros(len(members.pool) + 1, np.int32)
    np.add.at(depth, members.first, 1)
    np.add.at(depth, members.end, -1)
    is_in_region = np.zeros(len(selection), bool)
    is_in_region[members.pool[np.cumsum(depth[:-1], dtype=np.int32) > 0]] = True
    summary_entries = members.account | {Metric.REGION_VARIANT_COUNT: int(is_in_region.sum())}
    if unassigned_count := len(selection) - int(is_in_region.sum()):
        summary_entries["variants in no region"] = unassigned_count
    members = replace(members, account=summary_entries)
    if weights is not None:
        members = _apply_weights(members, selection, weights, is_in_region)
    if not max_maf:
        return members
    if not _is_within_cutoff(
        selection.mac[is_in_region], selection.alleles[is_in_region], max(max_maf)
    ).any():
        raise InputError(f"No region holds a variant with a MAF of {max(max_maf):g} or less.")
    return _expand_by_cutoffs(members, max_maf)


def _create_members(
    selection: Selection,
    labels: pd.DataFrame,
    pool: Ints,
    runs: tuple[Ints, Ints, Ints],
    summary_entries: SummaryEntries,
    weight: Floats | None = None,
) -> Members:
    """Build `Members` from `runs`: ascending region indices, and start and end in `pool`."""
    region, first, end = (column[runs[2] > runs[1]] for column in runs)
    bounds = np.searchsorted(region, np.arange(len(labels) + 1))
    cutoff, labels = np.full(len(labels), np.inf), labels.assign(max_maf=np.nan)
    counts = selection.maf, selection.mac, selection.alleles
    return Members(labels, pool, weight, first, end, bounds, cutoff, *counts, summary_entries)


def _create_labels(regions: Regions) -> pd.DataFrame:
    return pd.DataFrame({"region": regions.names, "mask": [m or None for m in regions.masks]})


def _sort_by_genomic_key(selection: Selection) -> tuple[Ints, Ints]:
    """Return the rows sorted by genomic key, and the keys. Omit PLINK's negative positions."""
    keys = selection.contig.astype(np.int64) << _POSITION_BITS | selection.position
    pool = np.argsort(keys, kind="stable")[np.count_nonzero(keys < 0) :]
    return pool, keys[pool]


def _match_intervals(selection: Selection, regions: Regions) -> Members:
    pool, keys = _sort_by_genomic_key(selection)
    table = regions.intervals
    codes, names = pd.factorize(table["chrom"])
    contig = match_contigs(names, selection.contigs)[codes]
    start, stop = (
        contig << _POSITION_BITS | table[edge].to_numpy().clip(0, 2**_POSITION_BITS - 1)
        for edge in ("start", "end")
    )
    first, end = np.searchsorted(keys, start), np.searchsorted(keys, stop, side="right")
    if not (end > first).any():
        chrom, begin, finish = table.iloc[0][["chrom", "start", "end"]]
        selected_contigs = np.array(selection.contigs, object)[np.unique(selection.contig)]
        raise InputError(
            f"None of the {len(regions):,} regions holds any of the {len(selection):,} selected "
            f"variants. The first region is {chrom}:{begin}-{finish}, and the variants are on "
            f"{quote_values(selected_contigs)}. Check the chromosome names, the genome build "
            "and the MAF class."
        )
    summary_entries = dict(regions.account)
    if (contig < 0).any():
        summary_entries["chromosomes of regions not in the store"] = quote_values(
            table["chrom"][contig < 0].unique()
        )
    runs = table["region"].to_numpy(), first, end
    return _create_members(selection, _create_labels(regions), pool, runs, summary_entries)


def _match_variant_sets(selection: Selection, regions: Regions) -> Members:
    table, summary_entries = match_sets(selection, regions)
    if table.empty:
        raise InputError(
            f"None of the {len(selection):,} selected variants is in a mask. Check the MAF class."
        )
    rows, weight = table["variant"].to_numpy(), table["weight"].to_numpy()
    if regions.has_relative_weights:
        weight = weight * 25 * (1 - selection.maf[rows]) ** 24  # the Beta(1, 25) density
    edges = np.searchsorted(table["region"].to_numpy(), np.arange(len(regions) + 1))
    runs = np.arange(len(regions)), edges[:-1], edges[1:]
    user_weights = None if np.isnan(weight).all() else weight
    return _create_members(
        selection,
        _create_labels(regions),
        rows,
        runs,
        regions.account | summary_entries,
        user_weights,
    )


def _match_windows(selection: Selection, windows: Windows, cutoff_count: int) -> Members:
    pool, keys = _sort_by_genomic_key(selection)
    position, size, step = keys & 2**_POSITION_BITS - 1, int(windows.size), int(windows.stride)
    edges = np.unique(
        np.searchsorted(keys >> _POSITION_BITS, np.arange(len(selection.contigs) + 1))
    )
    if len(pool) == 0:
        raise InputError("No selected variant has a position, so there are no windows.")
    window_count = sum(_count_windows(position[a:b], windows) for a, b in pairwise(edges))
    _validate_window_count(window_count, cutoff_count)
    names: list[str] = []
    firsts, ends = [], []
    for contig_start, contig_end in pairwise(edges):
        contig_positions = position[contig_start:contig_end]
        if windows.unit == "bp":
            numbers, counts = _find_new_windows(contig_positions, size, step)
            offsets = np.repeat(numbers - (np.cumsum(counts) - counts), counts)
            start = 1 + step * (offsets + np.arange(len(offsets)))
            stop = start + size - 1
            first, end = (
                np.searchsorted(contig_positions, start),
                np.searchsorted(contig_positions, stop, side="right"),
            )
        else:
            first = step * np.arange(_count_windows(contig_positions, windows))
            end = np.minimum(first + size, len(contig_positions))
            start, stop = contig_positions[first], contig_positions[end - 1]
        chrom = selection.contigs[keys[contig_start] >> _POSITION_BITS]
        names += [
            f"{chrom}:{max(a, 0)}-{b}" for a, b in zip(start.tolist(), stop.tolist(), strict=True)
        ]
        firsts.append(contig_start + first)
        ends.append(contig_start + end)
    runs = np.arange(len(names)), np.concatenate(firsts), np.concatenate(ends)
    labels = pd.DataFrame({"region": names, "mask": None})
    return _create_members(selection, labels, pool, runs, {"windows": len(names)})


def _find_new_windows(position: Ints, size: int, step: int) -> tuple[Ints, Ints]:
    """Return the first index and the count of the windows that each sorted position adds.

    Window i covers the positions from ``i * step + 1`` to ``i * step + size``.
    """
    last = (position - 1) // step
    first = np.maximum((position - 1 - size) // step + 1, np.minimum(last, 0))
    first = np.maximum(first, np.r_[-1, last[:-1] + 1])
    return first, last + 1 - first


def _count_windows(position: Ints, windows: Windows) -> int:
    """Count the windows over one contig's sorted `position`, without allocating them."""
    size, step = int(windows.size), int(windows.stride)
    if windows.unit == "bp":
        return int(_find_new_windows(position, size, step)[1].sum())
    return max(-(-(len(position) - size) // step), 0) + 1


def _validate_window_count(window_count: int, cutoff_count: int) -> None:
    advice = "Increase the window step, or scan one chromosome at a time."
    n_bytes = window_count * cutoff_count * BYTES_PER_WINDOW
    require_memory(n_bytes, f"A scan of {window_count:,} windows", advice)
    if window_count > MAX_WINDOWS:
        raise InputError(
            f"A scan has at most {MAX_WINDOWS:,} windows, got {window_count:,}. {advice}"
        )


def _apply_weights(
    members: Members, selection: Selection, weights: pd.Series, is_in_region: Bools
) -> Members:
    table = pd.DataFrame({"variant": weights.index, "weight": weights.to_numpy()})
    table, summary_entries = match_variant_column(selection, table, "weighted variants")
    table = drop_repeated_variants(selection, table, ["variant"])
    user_weights = np.full(len(selection), np.nan)
    user_weights[table["variant"]] = table["weight"]
    if np.isnan(user_weights[is_in_region]).all():
        raise InputError(
            f"None of the {len(weights):,} weighted variants, such as "
            f"{quote_values(weights.index, 3)}, is in a region. Pass weights for the variants of "
            "the regions."
        )
    unweighted_entry = {
        "variants in a region without a weight, given 0": int(
            np.isnan(user_weights[is_in_region]).sum()
        )
    }
    weight = np.nan_to_num(user_weights)[members.pool]
    return replace(
        members, weight=weight, account=members.account | summary_entries | unweighted_entry
    )


def _expand_by_cutoffs(members: Members, max_maf: Sequence[float]) -> Members:
    region = np.repeat(np.arange(len(members)), len(max_maf))
    cutoff = np.tile(np.array(max_maf, float), len(members))
    counts = np.diff(members.bounds)[region]
    bounds = np.concatenate([[0], np.cumsum(counts)])
    runs = np.repeat(members.bounds[region] - bounds[:-1], counts) + np.arange(bounds[-1])
    return replace(
        members,
        labels=members.labels.iloc[region].assign(max_maf=cutoff).reset_index(drop=True),
        first=members.first[runs],
        end=members.end[runs],
        bounds=bounds,
        cutoff=cutoff,
    )
