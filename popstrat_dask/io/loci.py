"""Group intervals that share a name into loci, so that distant copies of a gene stay separate.

`rows` always has the columns ``name``, ``chrom``, ``start`` and ``end``, and a unique index.
"""

import pandas as pd

# Gaps, in base pairs, above which intervals with one name are separate copies of a gene.
MAX_EXON_GAP = 2_500_000  # the length of the longest human genes
MAX_TRANSCRIPT_GAP = 500_000  # a transcript already spans its introns
PLACEHOLDER_NAMES = ("", ".", "NA")


def format_spans(rows: pd.DataFrame) -> pd.Series:
    """Format each row as ``chrom:start-end``."""
    return rows["chrom"] + ":" + rows["start"].astype(str) + "-" + rows["end"].astype(str)


def number_loci(rows: pd.DataFrame, keys: list[str], max_gap: int) -> pd.Series:
    """Number the runs of rows with equal `keys` and chromosome, and no gap above `max_gap`."""
    group = rows.groupby([*keys, "chrom"], sort=False).ngroup()
    ordered = rows[["start", "end"]].assign(group=group).sort_values(["group", "start"])
    previous_end = ordered.groupby("group")["end"].cummax().shift()
    is_first = (ordered["group"].diff() != 0) | (ordered["start"] - previous_end > max_gap)
    return is_first.cumsum().reindex(rows.index)


def merge_nearby(rows: pd.DataFrame, keys: list[str], max_gap: int) -> pd.DataFrame:
    """Return the span of each locus of `number_loci`, in order of first appearance."""
    aggregations = dict.fromkeys([*keys, "chrom"], "first") | {"start": "min", "end": "max"}
    loci = rows.groupby(number_loci(rows, keys, max_gap), sort=False)
    return loci.agg(aggregations).reset_index(drop=True)


def disambiguate_names(rows: pd.DataFrame, max_gap: int) -> pd.Series:
    """Append the chromosome to a name used on several, and the span to one used at several loci."""
    names, locus = rows["name"], number_loci(rows, ["name"], max_gap)
    on_several_contigs = rows["chrom"].groupby(names).transform("nunique") > 1
    has_copies = locus.groupby([names, rows["chrom"]]).transform("nunique") > 1
    spans = rows.assign(
        start=rows["start"].groupby(locus).transform("min"),
        end=rows["end"].groupby(locus).transform("max"),
    )
    suffixes = rows["chrom"].mask(has_copies, format_spans(spans))
    return names.mask(on_several_contigs | has_copies, names + "_" + suffixes)
