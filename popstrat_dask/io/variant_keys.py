"""The normalised key that identifies a variant in every input file.

A key is the index of a store's contig, a position, and the trimmed, upper-case REF and ALT.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from popstrat_dask.io.contigs import match_contigs
from popstrat_dask.typing import Ints

KEY_COLUMNS = ["contig", "pos", "ref", "alt"]

_SEPARATOR = "[-:_/>]"
_ALLELE = r"[A-Za-z0-9.*]+|-|<[^<>]+>"
_BREAKEND = r"[A-Za-z.]*[\[\]].+"
# Anchored at the end, so a contig name may contain separators. HGVS has none before REF
# (1:g.100A>G), and GTEx appends the build (chr1_100_A_G_b38).
_COORDINATES = (
    rf"^(?P<chrom>.+?){_SEPARATOR}(?:g\.)?(?P<pos>[0-9]{{1,18}})"
    rf"(?:{_SEPARATOR}(?P<ref>{_ALLELE})|(?P<attached_ref>[ACGTNacgtn]+))"
    rf"{_SEPARATOR}(?P<alt>{_ALLELE}|{_BREAKEND})(?:_b3[678])?$"
)


def is_variant_name(text: str) -> bool:
    """Return whether `text` is an rsID or spells out a variant's coordinates."""
    return bool(re.match(r"rs\d+(;|$)", text) or re.match(_COORDINATES, text))


def format_coordinates(labels: pd.DataFrame) -> list[str]:
    """Return ``chrom:pos:ref:alt`` for each row of `labels`, which has those four columns."""
    columns = (labels[name].tolist() for name in ("chrom", "pos", "ref", "alt"))
    return [f"{chrom}:{pos}:{ref}:{alt}" for chrom, pos, ref, alt in zip(*columns, strict=True)]


def split_id_lists(ids: pa.Array) -> tuple[Ints, pa.Array]:
    """Split the values of `ids` that are ``;`` lists. Return each item's index, and the items."""
    indices = np.flatnonzero(pc.match_substring(ids, ";"))
    lists = pc.split_pattern(ids.take(indices), ";")
    return indices[pc.list_parent_indices(lists).to_numpy()], lists.flatten()


def parse_keys(names: pa.Array, contigs: Sequence[str]) -> pd.DataFrame:
    """Parse the `names` that spell out coordinates.

    Returns
    -------
    DataFrame
        `KEY_COLUMNS`, indexed by the index in `names`. `contig` is -1 if it is not in `contigs`.
        `chrom` is the chromosome as written.
    """
    fields = pc.extract_regex(names, _COORDINATES)
    indices = np.flatnonzero(fields.is_valid())
    chrom, position, ref, attached_ref, alt = fields.take(indices).flatten()
    ref = pc.if_else(pc.equal(ref, ""), attached_ref, ref)
    chrom = chrom.to_pandas()
    contig = match_chromosome_column(chrom, contigs)
    keys = create_keys(contig, position.cast(pa.int64()).to_numpy(), ref, alt)
    return keys.assign(chrom=chrom).set_axis(indices)


def match_chromosome_column(chrom: pd.Series, contigs: Sequence[str]) -> Ints:
    """Return the index in `contigs` of each value of `chrom`, or -1."""
    codes, names = pd.factorize(chrom)
    contig = np.empty(len(names), np.int64)
    # Matched separately, because a list that merges two sources may have both 23 and X.
    is_number = np.array([str(name).isdecimal() for name in names], bool)
    for subset in (is_number, ~is_number):
        contig[subset] = match_contigs(names[subset], contigs)
    if (contig < 0).any():  # GWAS-SSF's variant_id has no punctuation: GL0001921 is GL000192.1
        indices = {re.sub(r"\W", "", name): index for index, name in enumerate(contigs)}
        contig[contig < 0] = [indices.get(name, -1) for name in names[contig < 0]]
    return contig[codes]


def create_keys(
    contig: Ints, position: Ints, ref: pa.Array | pd.Series, alt: pa.Array | pd.Series
) -> pd.DataFrame:
    """Return `KEY_COLUMNS` for each variant."""
    ref, alt = _remove_punctuation(pa.array(ref)), _remove_punctuation(pa.array(alt))
    position, ref, alt = trim_alleles(position.astype(np.int64), ref, alt)
    columns = contig.astype(np.int64), position, ref.to_pandas(), alt.to_pandas()
    return pd.DataFrame(dict(zip(KEY_COLUMNS, columns, strict=True)))


def _remove_punctuation(alleles: pa.Array) -> pa.Array:
    """Spell symbolic alleles and breakends as GWAS-SSF's variant_id does: <DEL> as DEL."""
    is_symbolic = pc.and_not(pc.greater(pc.binary_length(alleles), 1), pc.ascii_is_alpha(alleles))
    if not pc.any(is_symbolic).as_py():
        return alleles
    stripped = pc.ascii_upper(pc.replace_substring_regex(alleles, r"\W", ""))
    return pc.if_else(is_symbolic, stripped, alleles)


def trim_alleles(position: Ints, ref: pa.Array, alt: pa.Array) -> tuple[Ints, pa.Array, pa.Array]:
    """Convert alleles to upper case and remove the padding that `ref` and `alt` share.

    The common suffix is removed first, then the common prefix, which advances `position`. Each
    allele keeps at least one base. Symbolic alleles and breakends are returned unchanged.
    Chunked arrays are accepted, and no argument is modified.
    """
    ref, alt = _convert_to_upper_case(ref), _convert_to_upper_case(alt)
    is_candidate = pc.and_(_is_multi_base(ref), _is_multi_base(alt))
    rows = np.flatnonzero(is_candidate)
    if len(rows) == 0:
        return position, ref, alt
    pairs = zip(ref.take(rows).to_pylist(), alt.take(rows).to_pylist(), strict=True)
    trimmed = [_trim_allele_pair(*pair) for pair in pairs]
    offsets, trimmed_ref, trimmed_alt = zip(*trimmed, strict=True)
    position = position.copy()
    position[rows] += offsets
    ref = pc.replace_with_mask(ref, is_candidate, pa.array(trimmed_ref, ref.type))
    alt = pc.replace_with_mask(alt, is_candidate, pa.array(trimmed_alt, alt.type))
    return position, ref, alt


def _convert_to_upper_case(alleles: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(alleles, pa.ChunkedArray):
        alleles = alleles.combine_chunks()
    upper_case = pc.ascii_upper(alleles)
    if upper_case.equals(alleles):
        return alleles
    return pc.if_else(pc.ascii_is_alpha(alleles), upper_case, alleles)


def _is_multi_base(alleles: pa.Array) -> pa.BooleanArray:
    return pc.and_(pc.greater(pc.binary_length(alleles), 1), pc.ascii_is_alpha(alleles))


def _trim_allele_pair(ref: str, alt: str) -> tuple[int, str, str]:
    """Return the length of the removed prefix, and the trimmed alleles."""
    shorter_length = min(len(ref), len(alt))
    suffix_length = prefix_length = 0
    while suffix_length < shorter_length - 1 and ref[~suffix_length] == alt[~suffix_length]:
        suffix_length += 1
    max_prefix_length = shorter_length - suffix_length - 1
    while prefix_length < max_prefix_length and ref[prefix_length] == alt[prefix_length]:
        prefix_length += 1
    end = -suffix_length or None
    return prefix_length, ref[prefix_length:end], alt[prefix_length:end]
