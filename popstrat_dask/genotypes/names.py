"""Variants by name: an ID where it is unique, and ``chrom:pos:ref:alt`` for any."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.delayed import delayed

from popstrat_dask.exceptions import quote_values
from popstrat_dask.execution.scheduler import broadcast_value, compute_collections
from popstrat_dask.genotypes.partitions import Partition
from popstrat_dask.genotypes.reader import ChunkReader
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.io.contigs import ContigKind, match_contigs
from popstrat_dask.io.tables import as_arrow
from popstrat_dask.io.variant_keys import (
    KEY_COLUMNS,
    create_keys,
    format_coordinates,
    parse_keys,
    split_id_lists,
)
from popstrat_dask.results.run_summary import SummaryEntries
from popstrat_dask.typing import Bools, Ints

MAX_ABSENT_FRACTION = 0.1  # of a list; above it, the run summary shows examples
EXAMPLE_COUNT = 3


# The columns `name`, `row` and `evidence`, of which the last may be a scalar.
type _Matches = pd.DataFrame | dict[str, Any]


class _Evidence(IntEnum):
    """How a name matches a variant. The variants with the greatest sum are the name's result."""

    SWAPPED_KEY = 1
    ID_LIST_ITEM = 2
    ID = 4
    FALLBACK_KEY = 8  # under the less likely meaning of chromosome 25
    KEY = 16


class _Query(NamedTuple):
    """The distinct names to look up. A `name` column is an index into them."""

    ids: pd.Index  # the names, then the other items of their ID lists
    item_ids: Ints  # sorted indices into `ids`, for the items that are not coordinates
    item_names: Ints  # the `name` of each of those items
    keys: pd.DataFrame  # `KEY_COLUMNS`, `name` and `evidence`, sorted by `pos`
    name_count: int


class NameMatches(NamedTuple):
    """Pairs of an index into the names and a row of the selection, sorted in that order."""

    name_indices: Ints
    rows: Ints
    is_absent: Bools  # for each name: no match on the selection's contigs, before any filter


def stream_names(selection: Selection) -> Iterator[tuple[slice, pd.Series]]:
    """Yield spans with names that pick out just those variants from the whole store."""
    store = selection.store
    tasks = [
        delayed(_hash_ids)(store.get_partition(b, calls=False))
        for b in range(store.partition_count)
    ]
    hashes = np.concatenate(compute_collections(tasks))
    ascending = np.sort(hashes)  # far quicker than a hash table that no cache holds
    repeated = pd.Index(np.unique(ascending[1:][ascending[1:] == ascending[:-1]]))
    for span, labels in selection.stream_labels("Naming variants"):
        ids = labels["variant_id"]
        unusable = (repeated.get_indexer(hashes[selection.store_index[span]]) >= 0) | (ids == ".")
        if unusable.any():
            ids = ids.copy()
            ids[unusable] = format_coordinates(labels[unusable])
        yield span, ids


def match_names(selection: Selection, names: Sequence[str] | pd.Series) -> NameMatches:
    """Look up `names`, each a variant ID or coordinates in any supported spelling.

    Names are resolved before filtering. Otherwise a name whose variant is filtered out would
    fall back to a weaker match, such as another allele with the same ID. A repeated record
    resolves to its first copy.
    """
    codes, distinct = pd.factorize(pd.array(names, dtype="str"))
    unfiltered = _remove_filters(selection)
    query = broadcast_value(_create_query(pd.Series(distinct), selection))
    tasks = [
        delayed(_match_span)(
            unfiltered.build_reader(span, calls=False),
            unfiltered.contig[span],
            unfiltered.position[span],
            unfiltered.is_ref_provisional[span],
            unfiltered.index[span],
            query,
        )
        for span in unfiltered.split_into_slices()
    ]
    if not tasks:
        return NameMatches(np.empty(0, int), np.empty(0, int), np.ones(len(codes), bool))
    matches = _select_best_matches(pd.concat(compute_collections(tasks, "Finding variants")))
    first_copies = pd.Series(selection.repeats.target, index=selection.repeats.source)
    matches["row"] = matches["row"].map(first_copies).fillna(matches["row"]).astype(np.int64)
    matches = matches.drop_duplicates()
    is_absent = ~np.isin(codes, matches["name"])
    matches = matches[np.isin(matches["row"], selection.index)]
    pairs = pd.DataFrame({"index": np.arange(len(codes)), "name": codes}).merge(matches, on="name")
    pairs = pairs.sort_values(["index", "row"])
    rows = selection.index.searchsorted(pairs["row"].to_numpy())
    return NameMatches(pairs["index"].to_numpy(), rows, is_absent)


def describe_mismatch(selection: Selection, names: Sequence[str] | pd.Series) -> str:
    """Quote examples of the unmatched `names`, and of the selected variants closest to them."""
    examples = list(names[:EXAMPLE_COUNT])
    rows = []
    for key in parse_keys(pa.array(examples, pa.string()), selection.contigs).itertuples():
        candidates = np.flatnonzero(selection.contig == key.contig)
        if len(candidates):
            distance = np.abs(selection.position[candidates].astype(np.int64) - key.pos)
            rows.append(candidates[distance.argmin()])
    labels = selection.read_labels(np.unique(rows) if rows else slice(EXAMPLE_COUNT))
    variants = [
        coordinates if variant_id in (".", coordinates) else f"{coordinates} ({variant_id})"
        for coordinates, variant_id in zip(
            format_coordinates(labels), labels["variant_id"], strict=True
        )
    ]
    return (
        f"the list has {quote_values(names, EXAMPLE_COUNT)}; the store has {quote_values(variants)}"
    )


def summarize_absent_names(
    selection: Selection, names: Sequence[str] | pd.Series, matches: NameMatches, subject: str
) -> SummaryEntries:
    """Return a run summary line with examples, if many of `names` are absent from the store."""
    if matches.is_absent.mean() <= MAX_ABSENT_FRACTION:
        return {}
    indices = np.flatnonzero(matches.is_absent)[: EXAMPLE_COUNT + 1]
    examples = pd.Series(names).iloc[indices].tolist()
    return {f"examples of absent {subject}": describe_mismatch(selection, examples)}


def _remove_filters(selection: Selection) -> Selection:
    """Return every variant on the contigs of `selection`."""
    if len(selection) == selection.offsets[-1]:
        return selection
    is_selected = np.zeros(len(selection.contigs), bool)
    is_selected[selection.contig] = True
    unfiltered = replace(selection, index=np.arange(selection.offsets[-1]))
    return replace(selection, index=np.flatnonzero(is_selected[unfiltered.contig]))


def _create_query(names: pd.Series, selection: Selection) -> _Query:
    list_indices, list_items = split_id_lists(as_arrow(names))
    items = pd.concat([names, list_items.to_pandas()], ignore_index=True)
    name_indices = np.concatenate([np.arange(len(names)), list_indices])
    keys = parse_keys(as_arrow(items), selection.contigs)
    keys = keys.assign(name=name_indices[keys.index], evidence=_Evidence.KEY)
    # Coordinates within an ID list may be those of another allele of the site.
    is_id = ~items.isin(["", "."]).to_numpy()
    is_id[keys.index] = False
    codes, ids = pd.factorize(items)
    item_order = np.flatnonzero(is_id)[codes[is_id].argsort(kind="stable")]
    keys = _add_mitochondrial_keys(keys, items, selection)
    return _Query(
        pd.Index(ids, dtype=object),
        codes[item_order],
        name_indices[item_order],
        keys[keys["contig"] >= 0].drop(columns="chrom").sort_values("pos"),
        len(names),
    )


def _add_mitochondrial_keys(
    keys: pd.DataFrame, items: pd.Series, selection: Selection
) -> pd.DataFrame:
    """Try chromosome 25 both as GWAS-SSF's MT and as PLINK's XY, unless it is an autosome."""
    is_ambiguous = (keys["chrom"] == "25").to_numpy()
    if not is_ambiguous.any():
        return keys
    plink_keys = keys[is_ambiguous]
    contig = plink_keys["contig"].iloc[0]
    if contig >= 0 and selection.karyotype.chromosome_kinds[contig] == ContigKind.AUTOSOME:
        return keys
    is_ssf = items[plink_keys.index].str.startswith("25_")
    ssf_keys = plink_keys.assign(
        contig=match_contigs(["MT"], selection.contigs)[0],
        evidence=np.where(is_ssf, _Evidence.KEY, _Evidence.FALLBACK_KEY),
    )
    plink_keys = plink_keys.assign(evidence=np.where(is_ssf, _Evidence.FALLBACK_KEY, _Evidence.KEY))
    return pd.concat([keys[~is_ambiguous], plink_keys, ssf_keys])


def _match_span(
    reader: ChunkReader,
    contig: Ints,
    position: Ints,
    is_ref_provisional: Bools,
    store_rows: Ints,
    query: _Query,
) -> pd.DataFrame:
    """Return `name`, `row` in the store, `evidence` and `is_indel` for each match in `reader`."""
    labels = reader.read_labels()
    matches = list(_match_ids(labels["variant_id"], query))
    is_indel = np.zeros(len(labels), bool)  # only read for matches by coordinates
    if len(query.keys):
        keys = create_keys(contig, position, labels["ref"], labels["alt"])
        matches += _match_keys(keys, is_ref_provisional, query)
        is_indel = (keys["ref"].str.len() != keys["alt"].str.len()).to_numpy()
    name, rows, evidence = (
        np.concatenate([np.broadcast_to(match[column], len(match["row"])) for match in matches])
        for column in ("name", "row", "evidence")
    )
    _, first, inverse = np.unique(name * len(labels) + rows, return_index=True, return_inverse=True)
    pair_evidence = np.zeros(len(first), np.int64)
    np.bitwise_or.at(pair_evidence, inverse, evidence)
    rows = rows[first]
    return pd.DataFrame(
        {
            "name": name[first],
            "row": store_rows[rows],
            "evidence": pair_evidence,
            "is_indel": is_indel[rows],
        }
    )


def _match_ids(variant_ids: pd.Series, query: _Query) -> Iterator[_Matches]:
    id_indices = query.ids.get_indexer(variant_ids)
    rows = np.flatnonzero((id_indices >= 0) & (variant_ids != ".").to_numpy())
    id_indices = id_indices[rows]
    is_name = id_indices < query.name_count
    yield {"name": id_indices[is_name], "row": rows[is_name], "evidence": _Evidence.ID}
    list_rows, list_items = split_id_lists(as_arrow(variant_ids))
    if len(list_rows):
        id_indices = np.concatenate([id_indices, query.ids.get_indexer(list_items.to_pandas())])
        rows = np.concatenate([rows, list_rows])
    start = query.item_ids.searchsorted(id_indices)
    counts = query.item_ids.searchsorted(id_indices, "right") - start
    items = np.repeat(start - counts.cumsum() + counts, counts) + np.arange(counts.sum())
    yield {
        "name": query.item_names[items],
        "row": np.repeat(rows, counts),
        "evidence": _Evidence.ID_LIST_ITEM,
    }


def _match_keys(
    keys: pd.DataFrame, is_ref_provisional: Bools, query: _Query
) -> Iterator[pd.DataFrame]:
    start, stop = query.keys["pos"].searchsorted([keys["pos"].min(), keys["pos"].max() + 1])
    listed_keys = query.keys[start:stop]
    keys = keys.assign(row=np.arange(len(keys)))
    is_candidate = keys["pos"].isin(listed_keys["pos"])
    yield keys[is_candidate].merge(listed_keys, on=KEY_COLUMNS)
    if is_ref_provisional.any():
        swapped = keys[is_candidate & is_ref_provisional].rename(
            columns={"ref": "alt", "alt": "ref"}
        )
        yield swapped.merge(listed_keys, on=KEY_COLUMNS).assign(evidence=_Evidence.SWAPPED_KEY)


def _select_best_matches(matches: pd.DataFrame) -> pd.DataFrame:
    """Return `name` and `row` for the matches that no other match of the name outranks."""
    # A>AT and AT>A are two variants, so a list that has the exact one means another by the swap.
    exact_rows = matches.loc[matches["evidence"] >= _Evidence.FALLBACK_KEY, "row"]
    is_swapped_indel = matches["is_indel"] & (matches["evidence"] == _Evidence.SWAPPED_KEY)
    matches = matches[~(is_swapped_indel & matches["row"].isin(exact_rows))]
    best_evidence = matches.groupby("name")["evidence"].transform("max")
    return matches.loc[matches["evidence"] == best_evidence, ["name", "row"]]


def _hash_ids(part: Partition) -> Ints:
    return pd.util.hash_array(part.read_labels()["variant_id"].to_numpy(), categorize=False)
