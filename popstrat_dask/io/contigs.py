"""Contig names: synonyms, classification by inheritance, and sort order."""

import re
from collections.abc import Collection, Iterable
from enum import IntEnum

import numpy as np

from popstrat_dask.typing import Bools, Ints


class ContigKind(IntEnum):
    """How a contig is inherited."""

    AUTOSOME = 0
    X = 1
    PAR = 2  # a pseudoautosomal region, stored apart from X
    Y = 3
    MT = 4
    OTHER = 5  # diploid, but no autosome: Z, W or a scaffold
    UNKNOWN = 6  # PLINK's chromosome 0
    AMBIGUOUS = 7  # may be an autosome


_PAR_NAMES = ("XY", "PAR", "PAR1", "PAR2")
_NAMED_KINDS = {
    "X": ContigKind.X,
    "Y": ContigKind.Y,
    "MT": ContigKind.MT,
    "0": ContigKind.UNKNOWN,
    **dict.fromkeys(_PAR_NAMES, ContigKind.PAR),
    **dict.fromkeys(("Z", "W"), ContigKind.OTHER),
}
_NUMBERED_NAME = re.compile(r"[1-9]\d*[A-Z]?")
# Scaffolds, alternative haplotypes, patches, decoys, plastids and sequence accessions.
_UNPLACED_NAME = re.compile(
    r"RANDOM|_ALT$|_FIX$|_HAP\d|PATCH|DECOY|SCAF|CONTIG|CTG|TIG|HET$|^U(N|$)|^HLA|^HS37D5|^EBV"
    r"|^HSCHR|^HG\d|^[A-Z]{1,6}_?\d{5,}|^(C|CP|PT|PLTD)$|^MITO|^CHLORO"
)
# PLINK's numbers for the human chromosomes that are not autosomes.
_HUMAN_CODES = {"23": "X", "24": "Y", "25": "XY", "26": "MT"}
_LETTERED_NAMES = ("X", "Y", "XY", "PAR1", "PAR2", "Z", "W", "MT")
_SYNONYMS = {"M": "MT", "NC_012920": "MT", "NC_000023": "X", "NC_000024": "Y"} | {
    f"NC_{number:06}": str(number) for number in range(1, 23)
}


def match_contigs(requested: Iterable[object], available: Iterable[object]) -> Ints:
    """Find each of `requested` in `available`, regardless of chromosome naming convention.

    ``chr1``, ``1`` and ``01`` match, as do ``chrM`` and ``MT``. ``23`` matches ``X`` (and
    24 to 26 ``Y``, ``XY`` and ``MT``) unless either list shows that the species has a real
    chromosome 23. A name spelled exactly as in `available` always matches that contig. A
    pseudoautosomal region that `available` lacks matches X.

    Returns
    -------
    ndarray of int
        For each requested name its index in `available`, or -1.
    """
    requested_names = [str(name) for name in requested]
    available_names = [str(name) for name in available]
    requested_keys = {name: _normalize_name(name) for name in set(requested_names)}
    keys = [_normalize_name(name) for name in available_names]
    is_human = _has_human_numbering(requested_keys.values()) and _has_human_numbering(keys)
    codes = _HUMAN_CODES if is_human else {}
    index_by_name = {name: index for index, name in enumerate(available_names)}
    index_by_key = {codes.get(key, key): index for index, key in reversed(list(enumerate(keys)))}
    if "X" in index_by_key:
        index_by_key = dict.fromkeys(_PAR_NAMES, index_by_key["X"]) | index_by_key
    matches = {
        name: index_by_name.get(name, index_by_key.get(codes.get(key, key), -1))
        for name, key in requested_keys.items()
    }
    return np.array([matches[name] for name in requested_names], dtype=np.int64)


def classify_contigs(
    names: Iterable[object],
    *,
    autosome_indices: Collection[int] | None = None,
    has_human_codes: bool | None = None,
) -> Ints:
    """Return the `ContigKind` of each of a store's contigs.

    Numbered chromosomes (``7``, ``chr7``, ``2L``) are autosomes, and so is every scaffold of an
    assembly that has none. Two cases are `AMBIGUOUS`: 23 to 26 where they may be PLINK's human
    codes, and a name such as ``LG2`` beside numbered chromosomes.

    Parameters
    ----------
    autosome_indices
        The autosomes among `names`, if the user has listed them.
    has_human_codes
        Whether 23 to 26 are X, Y, XY and MT, if the genotypes show it.
    """
    keys = [_normalize_name(str(name)) for name in names]
    codes = {key for key in keys if key in _HUMAN_CODES}
    if not _may_have_human_codes(keys):
        has_human_codes = False
    elif autosome_indices is not None:
        has_human_codes = codes.isdisjoint(keys[index] for index in autosome_indices)
    elif has_human_codes is None and codes == {"23"}:
        has_human_codes = True
    has_numbered = any(map(_NUMBERED_NAME.fullmatch, keys))

    def classify_contig(index: int, key: str) -> ContigKind:
        if autosome_indices is not None and index in autosome_indices:
            return ContigKind.AUTOSOME
        if key in codes and has_human_codes is None:
            return ContigKind.AMBIGUOUS
        if has_human_codes:
            key = _HUMAN_CODES.get(key, key)
        if key in _NAMED_KINDS:
            return _NAMED_KINDS[key]
        if autosome_indices is not None:
            return ContigKind.OTHER
        if _NUMBERED_NAME.fullmatch(key) or not has_numbered:
            return ContigKind.AUTOSOME
        return ContigKind.OTHER if _UNPLACED_NAME.search(key) else ContigKind.AMBIGUOUS

    return np.array([classify_contig(index, key) for index, key in enumerate(keys)], np.int8)


def mark_autosomes(names: Iterable[object]) -> Bools:
    """Return a mask of the contigs that are autosomes, based only on their `names`."""
    return classify_contigs(names) == ContigKind.AUTOSOME


def find_possible_x(names: Iterable[object]) -> int | None:
    """Return the index of the contig 23, if it may be PLINK's code for X."""
    keys = [_normalize_name(str(name)) for name in names]
    return keys.index("23") if "23" in keys and _may_have_human_codes(keys) else None


def argsort_contigs(names: Iterable[object]) -> Ints:
    """Return the indices that sort `names`: by number, then X, Y and MT, then the rest."""
    ranks = [_compute_sort_key(str(name)) for name in names]
    return np.array(sorted(range(len(ranks)), key=ranks.__getitem__), dtype=np.int64)


def _normalize_name(name: str) -> str:
    key = re.sub(r"^(CHR(OM(OSOME)?)?[_ ]?)?(0+(?=\d))?", "", name.strip().upper())
    return _SYNONYMS.get(key.partition(".")[0], key.removesuffix(".0"))


def _has_human_numbering(keys: Collection[str]) -> bool:
    """Return whether 23 to 26 can denote X, Y, XY and MT in `keys`."""
    numbers = {int(key) for key in keys if key.isdecimal()}
    has_both_spellings = "X" in keys and 23 in numbers
    return max(numbers, default=0) <= 26 and not has_both_spellings and not {"Z", "W"} & set(keys)


def _may_have_human_codes(keys: Collection[str]) -> bool:
    """Return whether 23 to 26 can be codes in a store, which would not also have their names."""
    is_spelled_out = any(code in keys and name in keys for code, name in _HUMAN_CODES.items())
    return _has_human_numbering(keys) and "X" not in keys and not is_spelled_out


def _compute_sort_key(name: str) -> tuple[int, list[str | int], str]:
    key = _normalize_name(name)
    if key in _LETTERED_NAMES:
        return 1, [_LETTERED_NAMES.index(key)], name
    # Text and numbers alternate, so that scaffold_2 sorts before scaffold_10.
    parts = [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", key))]
    return (0 if re.fullmatch(r"\d+[A-Z]?", key) else 2), parts, name
