"""Count each allele of each sample once, however a file spreads it over records.

- A placeholder, such as the spanning deletion ``*``, is no variant.
- The records that repeat a variant are merged into the first, with each sample's highest call.
- Where a site's major allele is an ALT, its variant contrasts REF with all ALT alleles. Otherwise
  its minor allele count would include the site's other variants.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from popstrat_dask.genotypes.packing import COUNT_COLUMNS, Columns, ref_is_minor
from popstrat_dask.genotypes.scope import encode_loci
from popstrat_dask.io.variant_keys import trim_alleles
from popstrat_dask.typing import Bools, Ints

PLACEHOLDERS = ("*", "<*>", "<*:DEL>", "<NON_REF>", "<X>")
ALLELE_COLUMNS = {
    # A hash of the normalised variant, or 0 if it is never merged. The lowest bit
    # distinguishes the two orders of an SNV's alleles.
    "key": "<u8",
    "ref_hash": "<u4",  # of REF as written, which the split records of one site share
    "is_placeholder": "?",
}
COUNTS = (*COUNT_COLUMNS, "coded_alt")
MAX_PADDING = 1_000  # bases between the positions of two records of one variant
_MULTIPLIERS = np.array([0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


class Merges(NamedTuple):
    """Pairs of rows of the store: the calls of `source[i]` are merged into `target[i]`."""

    target: Ints  # ascending
    source: Ints
    is_swapped: Bools  # the source's REF is the target's ALT


NO_MERGES = Merges(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, bool))


def describe_alleles(sites: Columns, labels: pa.Table) -> Columns:
    """Return `ALLELE_COLUMNS` for the variants that have the site columns `sites`."""
    written_ref, written_alt = labels["ref"].combine_chunks(), labels["alt"].combine_chunks()
    position, trimmed_ref, trimmed_alt = trim_alleles(sites["position"], written_ref, written_alt)
    ref, alt = _hash_alleles(trimmed_ref), _hash_alleles(trimmed_alt)
    is_swapped = (ref.length == 1) & (alt.length == 1) & (ref.hash > alt.hash)
    locus = encode_loci(sites["contig"], position).astype(np.uint64)
    key = (
        locus * _MULTIPLIERS[0]
        + np.where(is_swapped, alt.hash, ref.hash) * _MULTIPLIERS[1]
        + np.where(is_swapped, ref.hash, alt.hash) * _MULTIPLIERS[2]
    )
    # Two <DEL> at one position may differ in their end, and position 0 means unplaced.
    is_comparable = ref.is_sequence & alt.is_sequence & (sites["position"] > 0)
    is_placeholder = pc.is_in(trimmed_alt, pa.array(PLACEHOLDERS, trimmed_alt.type))
    return {
        "key": (key << np.uint64(1) | is_swapped) * is_comparable,
        "ref_hash": _hash_alleles(written_ref).hash.astype(np.uint32),
        "is_placeholder": is_placeholder.to_numpy(zero_copy_only=False),
    }


class _HashedAlleles(NamedTuple):
    hash: Ints
    length: Ints
    is_sequence: Bools


def _hash_alleles(alleles: pa.Array) -> _HashedAlleles:
    encoded = alleles.dictionary_encode()
    distinct, indices = encoded.dictionary, encoded.indices.to_numpy()
    hashes = [xxh3_64_intdigest(allele.upper().encode()) for allele in distinct.to_pylist()]
    is_sequence = pc.match_substring_regex(distinct, "^[ACGT][ACGTN]*$")
    return _HashedAlleles(
        np.array(hashes, np.uint64)[indices],
        pc.binary_length(distinct).to_numpy()[indices],
        is_sequence.to_numpy(zero_copy_only=False)[indices],
    )


def clear_unique_keys(columns: Columns) -> Ints:
    """Return the keys of a block of a sorted store, with 0 where no record can repeat the variant.

    This spares every later analysis the search among all keys.
    """
    loci = encode_loci(columns["contig"], columns["position"])
    is_near_edge = (loci <= loci.min() + MAX_PADDING) | (loci >= loci.max() - MAX_PADDING)
    return columns["key"] * (is_near_edge | _mark_repeated_keys(columns["key"]))


def _mark_repeated_keys(keys: Ints) -> Bools:
    keys = keys >> np.uint64(1)
    ascending = np.sort(keys)  # several times faster than a hash table or an argsort
    return np.isin(keys, ascending[1:][ascending[1:] == ascending[:-1]])


def find_repeats(table: Columns, is_eligible: Bools) -> Merges:
    """Pair each eligible record that repeats an earlier one with the first of them."""
    rows = np.flatnonzero((table["key"] != 0) & is_eligible)
    rows = rows[_mark_repeated_keys(table["key"][rows])]
    if len(rows) == 0:
        return NO_MERGES
    keys = table["key"][rows] >> np.uint64(1)
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    target = rows[first][group]
    distance = np.abs(table["position"][rows] - table["position"][target])
    is_repeat = (rows != target) & (distance <= MAX_PADDING)
    source, target = rows[is_repeat], target[is_repeat]
    order = np.argsort(target, kind="stable")
    is_swapped = table["key"][source] != table["key"][target]
    return Merges(target[order], source[order], is_swapped[order])


def find_major_alts(table: Columns, is_eligible: Bools) -> Merges:
    """Pair each eligible major ALT allele with the other ALT alleles of its site.

    A site is consecutive rows with one position and REF, so it may have been split into records.
    """
    position = table["position"]
    tied = np.flatnonzero(position[1:] == position[:-1])
    rows = np.sort(np.concatenate([tied, tied + 1]))
    rows = rows[np.diff(rows, prepend=-1) > 0]  # `np.unique` takes ten times as long
    rows = rows[is_eligible[rows] & (position[rows] > 0) & (table["alt"][rows] > 0)]
    columns = {name: values[rows] for name, values in table.items()}
    is_major = ref_is_minor(columns)
    if not is_major.any():
        return NO_MERGES
    loci = encode_loci(columns["contig"], columns["position"]).astype(np.uint64)
    _, site = np.unique(loci * _MULTIPLIERS[0] + columns["ref_hash"], return_inverse=True)
    major_row = np.full(site.max() + 1, -1)
    major_row[site[is_major]] = rows[is_major]
    # Two major alleles at one position are separate measurements, such as an SNV and an indel.
    major_row[np.bincount(site, is_major) > 1] = -1
    is_source = ~is_major & (major_row[site] >= 0)
    target, source = major_row[site][is_source], rows[is_source]
    order = np.argsort(target, kind="stable")
    return Merges(target[order], source[order], np.zeros(len(order), bool))


def add_alt_counts(table: Columns, merges: Merges) -> Columns:
    """Add `coded_alt` to `table`: `alt`, plus that of the sources from `find_major_alts`."""
    if len(merges.target) == 0:
        return table | {"coded_alt": table["alt"]}
    alt, varies, rows = table["alt"].copy(), table["varies"].copy(), merges.target
    np.add.at(alt, rows, table["alt"][merges.source])
    alt[rows] = np.minimum(alt[rows], table["alleles"][rows])
    varies[rows] &= alt[rows] < table["alleles"][rows]
    return table | {"coded_alt": alt, "varies": varies}
