"""Statistics of one region: its variants' frequencies by group, and the LD between them."""

from typing import TYPE_CHECKING, Unpack

import dask
import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError, InsufficientDataError, quote_values
from popstrat_dask.genotypes.cohort import Cohort, CohortLike, open_cohort
from popstrat_dask.genotypes.filters import Filters
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.genotypes.set_members import match_sets
from popstrat_dask.io.contigs import match_contigs
from popstrat_dask.io.regions import Regions, RegionsLike, read_regions
from popstrat_dask.kernels.blocks import Block
from popstrat_dask.kernels.pairs import slice_samples
from popstrat_dask.kernels.products import expand_block
from popstrat_dask.results.run_summary import build_attrs
from popstrat_dask.structure.groups import GroupsLike, count_by_group
from popstrat_dask.typing import Floats, Ints

if TYPE_CHECKING:
    import xarray as xr

MAX_VARIANTS = 5_000


def group_frequencies(
    cohort: CohortLike,
    region: RegionsLike,
    groups: GroupsLike,
    column: str | None = None,
    *,
    name: str | None = None,
    **filters: Unpack[Filters],
) -> pd.DataFrame:
    """Return, for each variant of a region, the frequency in each group of the pooled minor allele.

    Parameters
    ----------
    region, name
        Such as ``"15:66185666-66548071"``; or any regions, with the `name` of one.
    groups, column
        A sample table and its column of labels, or a Series of labels indexed by sample ID.

    Returns
    -------
    DataFrame
        ``variant_id chrom pos ref alt maf group frequency``, a row for each variant and group.
    """
    regions, region_index = _read_single_region(region, name)
    cohort = _select_chromosomes(open_cohort(cohort).select(**filters), regions, region_index)
    pooled, by_group, entries = count_by_group(cohort, groups, column, {})
    rows = _find_region_rows(pooled, regions, region_index)
    labels = pooled.read_labels(rows).assign(maf=pooled.maf[rows])
    frames = []
    for group, counts in by_group:
        allele_count = counts.alleles[rows]
        alt_frequency = counts.coded_alt[rows] / np.where(allele_count > 0, allele_count, np.nan)
        frequency = np.where(pooled.ref_is_minor[rows], 1 - alt_frequency, alt_frequency)
        frames.append(labels.assign(group=group, frequency=frequency))
    table = pd.concat(frames).rename_axis("variant").reset_index()
    table.attrs = build_attrs(
        "group_frequencies",
        entries | pooled.take_variants(rows, "outside the region").summary_entries,
        {"region": regions.names[region_index], "column": column},
    )
    return table


def ld_matrix(
    cohort: CohortLike, region: RegionsLike, *, name: str | None = None, **filters: Unpack[Filters]
) -> "xr.Dataset":
    """Compute r² between the variants of a region, each pair over the samples called at both.

    Returns
    -------
    Dataset
        `r2` ``(variants, variants_2)``, with `variant_id`, `variant_position` and `variant_maf`.
    """
    import xarray as xr

    regions, region_index = _read_single_region(region, name)
    cohort = _select_chromosomes(open_cohort(cohort).select(**filters), regions, region_index)
    selection = cohort.resolve_selection()
    rows = _find_region_rows(selection, regions, region_index)
    selection = selection.take_variants(rows, "outside the region")
    ids = selection.read_labels()["variant_id"].to_numpy(object)
    return xr.Dataset(
        {
            "r2": (("variants", "variants_2"), _compute_r2(selection.read_calls())),
            "variant_maf": ("variants", selection.maf),
        },
        coords=selection.variant_coords() | {"variant_id": ("variants", ids)},
        attrs=build_attrs(
            "ld_matrix", selection.summary_entries, {"region": regions.names[region_index]}
        ),
    )


def _compute_r2(block: Block) -> Floats:
    """Return r² = (n Σxy - Σx Σy)² / ((n Σx² - (Σx)²) (n Σy² - (Σy)²)) for each pair."""
    variant_count = block.n_variants
    # sum_x[i, j] sums variant i over the samples called at variant j.
    n, sum_x, sum_xx, sum_xy = np.zeros((4, variant_count, variant_count))
    code_tables = np.array([[0, 1, 2, 0], [1, 1, 1, 0]], np.float32)  # a batch's sums are exact
    batch_size = 64 * dask.config.get("popstrat.ld-batch-words", 64)  # 64 samples per word
    for start in range(0, block.n_samples, batch_size):
        batch = slice_samples(block, start, min(start + batch_size, block.n_samples))
        x, is_called = (
            expand_block(batch, np.tile(table, (variant_count, 1))) for table in code_tables
        )
        n += is_called @ is_called.T
        sum_x += x @ is_called.T
        sum_xx += x**2 @ is_called.T
        sum_xy += x @ x.T
    scaled_variance = n * sum_xx - sum_x**2
    denominator = scaled_variance * scaled_variance.T
    return (n * sum_xy - sum_x * sum_x.T) ** 2 / np.where(denominator > 0, denominator, np.inf)


def _read_single_region(source: RegionsLike, name: str | None) -> tuple[Regions, int]:
    """Return the regions of `source`, and the index of `name` or of the only region."""
    regions = read_regions(source)
    if name in regions.names or (name is None and len(regions) == 1):
        return regions, regions.names.index(name) if name else 0
    raise InputError(
        f"name must be one of the regions {quote_values(regions.names, 10)}, got {name!r}."
    )


def _select_chromosomes(cohort: Cohort, regions: Regions, region_index: int) -> Cohort:
    chroms = regions.intervals.loc[regions.intervals["region"] == region_index, "chrom"]
    return cohort.select(chrom=list(chroms.unique()) or None)


def _find_region_rows(selection: Selection, regions: Regions, region_index: int) -> Ints:
    intervals = regions.intervals[regions.intervals["region"] == region_index]
    is_inside = np.zeros(len(selection), bool)
    contigs = match_contigs(list(intervals["chrom"]), selection.contigs)
    for contig, start, end in zip(contigs, intervals["start"], intervals["end"], strict=True):
        position = selection.position
        is_inside |= (selection.contig == contig) & (start <= position) & (position <= end)
    if regions.intervals.empty:
        members, _ = match_sets(selection, regions)
        is_inside[members.loc[members["region"] == region_index, "variant"]] = True
    rows = np.flatnonzero(is_inside)
    if not 0 < len(rows) <= MAX_VARIANTS:
        error_type = InputError if len(rows) else InsufficientDataError
        raise error_type(
            f"Region {regions.names[region_index]!r} has {len(rows):,} selected variants, "
            f"expected 1 to {MAX_VARIANTS:,}. Change region or maf_class."
        )
    return rows
