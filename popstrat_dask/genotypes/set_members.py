"""Match sets of variants, their annotations and weights to the rows of a selection."""

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError, quote_values
from popstrat_dask.genotypes.names import describe_mismatch, match_names, summarize_absent_names
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.io.masks import MaskedSets, apply_masks
from popstrat_dask.io.regions import Regions
from popstrat_dask.io.variant_keys import format_coordinates
from popstrat_dask.results.run_summary import SummaryEntries


def match_sets(selection: Selection, regions: Regions) -> tuple[pd.DataFrame, SummaryEntries]:
    """Return `regions.variants` with `variant` as a row of `selection`, each once in a region."""
    sets = regions.unjoined_sets
    table = regions.variants if sets is None else sets.members
    members, account = match_variant_column(selection, table, "listed variants")
    if sets is not None:
        members, mask_counts = apply_masks(_match_annotations(selection, sets, members))
        account |= mask_counts
    return drop_repeated_variants(selection, members, ["region", "variant"]), account


def match_variant_column(
    selection: Selection, table: pd.DataFrame, subject: str
) -> tuple[pd.DataFrame, SummaryEntries]:
    """Replace the names in `table["variant"]` by rows of `selection`, and count the unmatched.

    `subject` describes the names in messages, as a plural.
    """
    names = table["variant"]
    matches = match_names(selection, names)
    if len(matches.rows) == 0:
        raise InputError(
            f"None of the {names.nunique():,} {subject} is among the {len(selection):,} selected: "
            f"{describe_mismatch(selection, names.unique())}. Check the genome build and the MAF "
            "class, and name variants by the store's IDs or as chrom:pos:ref:alt."
        )
    matched = table.iloc[matches.name_indices]
    account: SummaryEntries = {}
    if unmatched_count := names.nunique() - matched["variant"].nunique():
        account[f"{subject} absent or not selected"] = unmatched_count
    account |= summarize_absent_names(selection, names, matches, subject)
    return matched.assign(variant=matches.rows).reset_index(drop=True), account


def drop_repeated_variants(
    selection: Selection, table: pd.DataFrame, key_columns: list[str]
) -> pd.DataFrame:
    """Merge the rows of `table` that name one variant in two ways, unless their weights differ."""
    table = table.drop_duplicates([*key_columns, "weight"])
    if (is_repeat := table.duplicated(key_columns)).any():
        labels = selection.read_labels(np.unique(table["variant"][is_repeat])[:6])
        raise InputError(
            f"Different weights are listed for {quote_values(format_coordinates(labels))}, under "
            "two names. Keep one weight for each variant."
        )
    return table


def _match_annotations(selection: Selection, sets: MaskedSets, members: pd.DataFrame) -> MaskedSets:
    assert sets.annotations is not None
    annotations, _ = match_variant_column(selection, sets.annotations, "annotated variants")
    if annotations.merge(members[["set", "variant"]]).empty:
        raise InputError(
            "No selected variant of a set has an annotation for that set. The sets have "
            f"{quote_values(sets.members['variant'], 3)}; the annotations have "
            f"{quote_values(sets.annotations['variant'], 3)}. Check that the two files belong "
            "together."
        )
    return MaskedSets(members, annotations.drop_duplicates(), sets.masks)
