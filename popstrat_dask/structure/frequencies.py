"""Minor allele frequencies and their classes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pandas as pd

from popstrat_dask.genotypes.cohort import Cohort, CohortLike, open_cohort
from popstrat_dask.genotypes.filters import Filters
from popstrat_dask.genotypes.karyotype import mark_contigs
from popstrat_dask.genotypes.selection import (
    MAF_CLASSES,
    Selection,
    SlabTotals,
    build_empty_selection_error,
)
from popstrat_dask.io.collisions import validate_output
from popstrat_dask.io.output import write_table
from popstrat_dask.results.run_summary import Account, SummaryEntries, build_attrs
from popstrat_dask.typing import PathLike

if TYPE_CHECKING:
    import xarray as xr


def maf_classes(cohort: CohortLike, **filters: Unpack[Filters]) -> "xr.Dataset":
    """Count alleles and bin variants by MAF, without reading IDs or alleles; for whole genomes.

    Returns
    -------
    Dataset
        `variant_mac`, `variant_maf` and `variant_maf_class` (0 common, 1 low, 2 rare) for each
        variant, and `n_variants` for each `maf_class`.
    """
    import xarray as xr

    selection = open_cohort(cohort).select(**filters).resolve_selection()
    return xr.Dataset(
        {
            "variant_mac": ("variants", selection.mac),
            "variant_maf": ("variants", selection.maf),
            "variant_maf_class": ("variants", selection.maf_class),
            "n_variants": ("maf_class", list(_count_by_class(selection).values())),
        },
        coords=selection.variant_coords() | {"maf_class": list(MAF_CLASSES)},
        attrs=build_attrs("maf_classes", _summarize_classes(selection), {}),
    )


def variants(
    cohort: CohortLike, *, unfiltered: bool = False, **filters: Unpack[Filters]
) -> pd.DataFrame:
    """List variants with their minor allele count, frequency, class and call rate.

    Parameters
    ----------
    unfiltered
        List every variant of the selected chromosomes, with a column `used` that is True if
        it passes the filters.

    Returns
    -------
    DataFrame
        ``variant_id chrom pos ref alt mac maf maf_class call_rate alt_count allele_count``
    """
    entries: SummaryEntries = {}
    frames = _stream_tables([open_cohort(cohort).select(**filters)], unfiltered, entries)
    table = pd.concat(frames, ignore_index=True)
    table.attrs = build_attrs("variants", entries, {"unfiltered": unfiltered})
    return table


def write_variants(
    cohort: CohortLike, out: PathLike, *, unfiltered: bool = False, **filters: Unpack[Filters]
) -> Account:
    """Stream the table of `variants` to a TSV file, and return the run summary."""
    validate_output("out", out, {"cohort": cohort, **filters})
    entries: SummaryEntries = {}
    slabs = open_cohort(cohort).select(**filters).split_into_slabs()
    write_table(_stream_tables(slabs, unfiltered, entries), out)
    return Account.from_entries(entries)


def _stream_tables(
    slabs: Sequence[Cohort], unfiltered: bool, entries: SummaryEntries
) -> Iterator[pd.DataFrame]:
    """Yield the rows of each of `slabs`, and fill `entries` once all are done."""
    totals = SlabTotals()
    class_sizes = Counter[str]()
    row_count = 0
    for slab in slabs:
        selection = slab.count_all_variants()
        passing = slab.apply_filters(selection)
        totals.add_selection(passing)
        class_sizes.update(_count_by_class(passing))
        is_selected = mark_contigs(selection.karyotype.kinds, slab.rules.contigs)
        selection = (
            selection.take_variants(is_selected[selection.get_column("contig")], "")
            if unfiltered
            else passing
        )
        row_count += len(selection)
        yield from _stream_frames(selection, passing if unfiltered else None)
    if row_count == 0:
        raise build_empty_selection_error(totals.entries)
    entries |= totals.entries | {f"{name} variants": size for name, size in class_sizes.items()}


def _stream_frames(selection: Selection, passing: Selection | None) -> Iterator[pd.DataFrame]:
    for rows, labels in selection.stream_labels("Listing variants"):
        mac = selection.mac[rows]
        classes = np.where(mac > 0, selection.maf_class[rows], -1)
        frame = labels.assign(
            mac=mac,
            maf=np.where(selection.alleles[rows] > 0, selection.maf[rows], np.nan),
            maf_class=pd.Categorical.from_codes(classes, MAF_CLASSES),
            call_rate=selection.call_rate[rows],
            alt_count=selection.alt[rows],
            allele_count=selection.alleles[rows],
        )
        if passing is not None:
            index = selection.index[rows]
            frame["used"] = passing.index.searchsorted(index) < passing.index.searchsorted(
                index, "right"
            )
        yield frame


def _count_by_class(selection: Selection) -> dict[str, int]:
    return {
        name: int(np.count_nonzero(selection.maf_class == class_index))
        for class_index, name in enumerate(MAF_CLASSES)
    }


def _summarize_classes(selection: Selection) -> SummaryEntries:
    sizes = _count_by_class(selection)
    return selection.summary_entries | {f"{name} variants": size for name, size in sizes.items()}
