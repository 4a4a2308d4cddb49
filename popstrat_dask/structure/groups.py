"""Known groups of samples, and their allele frequencies."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeAlias, Unpack

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError, quote_values, require_choice
from popstrat_dask.genotypes.cohort import Cohort, CohortLike, open_cohort
from popstrat_dask.genotypes.filters import Filters
from popstrat_dask.genotypes.selection import MAF_CLASSES, Selection, classify_maf
from popstrat_dask.io.design import read_groups
from popstrat_dask.io.samples import get_id_columns, read_sample_table
from popstrat_dask.io.tables import TableLike
from popstrat_dask.results.run_summary import Metric, SummaryEntries, build_attrs
from popstrat_dask.typing import Ints

GroupsLike: TypeAlias = TableLike | pd.Series
MAX_GROUPS = 200  # each requires one allele count of the whole genome
MAF_EDGES = (0, 0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5)


class GroupCounts(NamedTuple):
    """Allele counts of the same variants, in all labelled samples and in each group."""

    pooled: Selection
    by_group: Iterator[tuple[str, Selection]]
    entries: SummaryEntries


def read_group_labels(
    samples: pd.DataFrame, groups: GroupsLike, column: str | None
) -> tuple[Ints, np.ndarray, SummaryEntries]:
    """Return the indices of the labelled samples, their labels, and the summary entries.

    `groups` is a Series indexed by sample ID, or a table. `column` may be None if the table has
    only one column besides the IDs.
    """
    if isinstance(groups, pd.Series):
        groups, column = pd.DataFrame({"iid": groups.index, "group": groups.to_numpy()}), "group"
    if column is None:
        table = read_sample_table(groups)
        label_columns = table.columns.drop(get_id_columns(table))
        if len(label_columns) != 1:
            raise InputError(
                f"The column of groups must be specified: one of {quote_values(label_columns, 20)}."
            )
        column = label_columns[0]
    return read_groups(samples[get_id_columns(samples)], groups, column)


def select_labelled_samples(
    cohort: Cohort, table: TableLike, column: str
) -> tuple[Cohort, np.ndarray]:
    """Keep the samples that have a label in `column`, and return their labels."""
    rows, labels, entries = read_groups(cohort.samples, table, column)
    return replace(cohort, filter_counts=cohort.filter_counts | entries).take_samples(rows), labels


def select_samples_in_groups(
    cohort: Cohort, table: TableLike, column: str, names: Collection[str]
) -> tuple[Cohort, np.ndarray]:
    """Keep the samples whose label is among `names`, and return their labels."""
    cohort, labels = select_labelled_samples(cohort, table, column)
    for name in names:
        require_choice(f"group in the column {column!r}:", name, np.unique(labels).tolist())
    is_requested = np.isin(labels, list(names))
    return cohort.take_samples(is_requested, "in a group that was not named"), labels[is_requested]


def validate_group_count(labels: np.ndarray, column: str, max_count: int) -> list[str]:
    """Return the sorted group names; raise unless there are 2 to `max_count` of them."""
    names = np.unique(labels).tolist()
    if not 2 <= len(names) <= max_count:
        raise InputError(
            f"The column {column!r} has {len(names):,} different labels ({quote_values(names)}). "
            f"Choose a column with 2 to {max_count:,} groups."
        )
    return names


def maf_spectrum(
    cohort: CohortLike, groups: GroupsLike, column: str | None = None, **filters: Unpack[Filters]
) -> pd.DataFrame:
    """Count, for each group, the selected variants by their MAF within that group.

    Returns
    -------
    DataFrame
        ``group n_samples maf_from maf_to maf_class n_variants share``. A bin includes its lower
        edge. Variants that are monomorphic in the group have a separate bin, from 0 to 0.
    """
    counts = count_by_group(cohort, groups, column, filters)
    per_mille = np.rint(1000 * np.array(MAF_EDGES)).astype(np.int64)
    classes = ["monomorphic", *np.array(MAF_CLASSES)[classify_maf(per_mille[:-1], np.array(1000))]]
    bins = {"maf_from": [0, *MAF_EDGES[:-1]], "maf_to": MAF_EDGES, "maf_class": classes}
    frames = []
    for name, group in counts.by_group:
        maf_per_mille = 1000 * group.mac / np.maximum(group.alleles, 1)
        bin_index = np.where(group.mac > 0, per_mille[:-1].searchsorted(maf_per_mille, "right"), 0)
        histogram = np.bincount(bin_index, minlength=len(MAF_EDGES))
        sizes = {"n_variants": histogram, "share": histogram / len(counts.pooled)}
        frames.append(pd.DataFrame({"group": name, "n_samples": group.n_samples, **bins, **sizes}))
    table = pd.concat(frames, ignore_index=True)
    table.attrs = build_attrs("maf_spectrum", counts.entries, {"column": column})
    return table


def count_by_group(
    source: CohortLike, groups: GroupsLike, column: str | None, filters: Filters
) -> GroupCounts:
    """Select variants among all labelled samples, then count their alleles in each group."""
    cohort = open_cohort(source).select(**filters)
    rows, labels, match_entries = read_group_labels(cohort.samples, groups, column)
    names = sorted(set(labels))
    if len(names) > MAX_GROUPS:
        raise InputError(f"groups must have at most {MAX_GROUPS} labels, got {len(names):,}.")
    pooled = cohort.take_samples(rows).resolve_selection()

    def count_group(name: str) -> tuple[str, Selection]:
        members = cohort.take_samples(rows[labels == name])
        return name, replace(members.count_all_variants(), index=pooled.index)

    entries = (
        pooled.filter_counts
        | match_entries
        | pooled.summary_entries
        | {Metric.GROUP_COUNT: len(names)}
    )
    return GroupCounts(pooled, map(count_group, names), entries)
