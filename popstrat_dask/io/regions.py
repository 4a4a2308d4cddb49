"""Read regions: named intervals, or named sets of variants."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

import pandas as pd

from popstrat_dask.exceptions import InputError, quote_values
from popstrat_dask.io import intervals, variant_sets
from popstrat_dask.io.delimited import DELIMITERS, normalize_column_name, parse_table
from popstrat_dask.io.masks import MaskedSets, MasksLike, apply_masks, read_masked_sets
from popstrat_dask.io.tables import TableLike, is_workbook, read_table
from popstrat_dask.io.text import get_format_suffix, iter_data_lines, read_text
from popstrat_dask.results.run_summary import SummaryEntries


@dataclass(frozen=True, eq=False)
class Regions:
    """Regions to test. Either `intervals` or `variants` is empty.

    Attributes
    ----------
    names, masks
        One entry per region, in the file's order. A set under three masks is three regions of
        one name; without masks the entry is ``""``.
    intervals
        ``region`` (an index into `names`, ascending), ``chrom``, ``start`` and ``end``: 1-based,
        with both ends included. A region is the union of its rows.
    variants
        ``region``, ``variant`` (an ID or ``chrom:pos:ref:alt``) and ``weight`` (NaN if none).
    account
        Summary entries: the format, its coordinate system and the region count.
    unjoined_sets
        The sets and annotations, if the two spell some variants differently. They are then
        joined through the store, and `variants` is only the join on equal spellings.
    has_relative_weights
        Whether the weights multiply the Beta(1, 25) weights, as GMMAT's do, or replace them.
    """

    names: list[str]
    masks: list[str]
    intervals: pd.DataFrame
    variants: pd.DataFrame
    account: SummaryEntries
    unjoined_sets: MaskedSets | None = None
    has_relative_weights: bool = False

    def __len__(self) -> int:
        return len(self.names)


RegionsLike: TypeAlias = Regions | TableLike | Iterable[str] | Mapping[str, str | Iterable[str]]

_GMMAT_FORMAT = "GMMAT's group file"
_RVTESTS_FORMAT = "rvtests' set file (1-based, closed)"
_SNIFF_LINE_COUNT = 5
_SPACE_DELIMITED_BED_ROW = re.compile(r"^ *[^\s,;|#]+ +\d+ +\d+\s", re.MULTILINE)
_HEADER_KEYS = (*intervals.CHROM_COLUMN_KEYS, *variant_sets.SET_HEADER_KEYS)
_INTERVAL_DTYPES = {"region": "int64", "chrom": str, "start": "int64", "end": "int64"}
_VARIANT_DTYPES = {"region": "int64", "variant": str, "weight": "float64"}


def read_regions(
    source: RegionsLike, *, annotations: TableLike | None = None, masks: MasksLike | None = None
) -> Regions:
    """Read regions in any supported format.

    Parameters
    ----------
    source
        A BED, GTF or GFF file; the set file of regenie, SAIGE, EPACTS, GMMAT, SKAT or rvtests; a
        table or frame with ``chrom``, ``start`` and ``end`` (1-based, closed) or with ``region``
        and ``variant_id``; ``chr:start-end`` strings, alone, in a list or in a file; or a
        mapping from names to such strings or to lists of variants.
    annotations
        regenie's annotation file: variant, set and annotation.
    masks
        The annotations that each mask includes: regenie's mask file, a mapping from names to
        lists, or SAIGE's ``"lof,missense;lof"``.

    Raises
    ------
    InputError
        If the format is unknown, if it is ambiguous whether positions are 0- or 1-based, or
        if a mask term matches no annotation.
    """
    if isinstance(source, Regions) and annotations is None and masks is None:
        return source
    rows, format_name = _read_rows(source)
    if "variant" in rows:
        return _create_set_regions(rows, read_masked_sets(rows, annotations, masks), format_name)
    if annotations is not None or masks is not None:
        raise InputError(
            f"Masks and annotations apply to sets of variants, but the regions are {format_name}. "
            "Pass regenie's set list or SAIGE's group file."
        )
    if format_name == _RVTESTS_FORMAT:  # a set is one region, wherever its intervals are
        codes, set_names = pd.factorize(rows.pop("name"))
        rows.insert(0, "region", codes)
        names = list(set_names)
        spans = rows.sort_values("region", kind="stable", ignore_index=True)
    else:
        names, spans = intervals.group_by_name(rows)
    summary_entries: SummaryEntries = {"regions read as": format_name, "regions read": len(names)}
    return Regions(
        names, [""] * len(names), spans, _create_empty_frame(_VARIANT_DTYPES), summary_entries
    )


def _create_set_regions(rows: pd.DataFrame, sets: MaskedSets, format_name: str) -> Regions:
    """Create one region for each set under each mask."""
    set_names = list(rows["name"].cat.categories)
    mask_names = list(sets.masks or [""])
    names = [name for name in set_names for _ in mask_names]
    members, counts = apply_masks(sets)
    if (is_repeat := members.duplicated(["region", "variant"])).any():
        raise InputError(
            f"A set has different weights for {quote_values(members['variant'][is_repeat])}."
        )
    is_joined = sets.annotations is None or len(sets.annotations) == len(
        sets.annotations.merge(sets.members[["set", "variant"]].drop_duplicates())
    )
    return Regions(
        names,
        mask_names * len(set_names),
        _create_empty_frame(_INTERVAL_DTYPES),
        members,
        {"regions read as": format_name} | counts | {"regions read": len(names)},
        unjoined_sets=None if is_joined else sets,
        has_relative_weights=format_name == _GMMAT_FORMAT,
    )


def _create_empty_frame(columns: Mapping[str, object]) -> pd.DataFrame:
    return pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in columns.items()})


def _read_rows(source: RegionsLike) -> tuple[pd.DataFrame, str]:
    """Return rows of (name, chrom, start, end) or of (name, variant, ...), and the format name."""
    if isinstance(source, Regions):
        raise InputError("Pass masks and annotations when the regions are first read.")
    if isinstance(source, pd.DataFrame):
        return _parse_region_table(read_table(source), is_bed=False)
    if isinstance(source, str) and intervals.is_span(source) and not os.path.exists(source):
        source = intervals.split_spans(source)
    if isinstance(source, str | os.PathLike):
        return _read_file(os.fspath(source))
    if not isinstance(source, Mapping):
        source = dict.fromkeys(map(str, source), "")
        return intervals.parse_spans(list(source), list(source.values())), intervals.SPAN_FORMAT
    if all(isinstance(value, str) for value in source.values()):
        return intervals.parse_spans(list(source.values()), list(source)), intervals.SPAN_FORMAT
    return variant_sets.convert_set_mapping(source), "sets of variants"


def _read_file(path: str) -> tuple[pd.DataFrame, str]:
    if is_workbook(path):
        return _parse_region_table(read_table(path, _HEADER_KEYS), is_bed=False)
    if get_format_suffix(path) == ".bed" and os.path.isfile(path[:-3] + "bim"):
        raise InputError(f"{path} contains PLINK's genotypes, not regions in UCSC's BED format.")
    text = read_text(path)
    head = text[:100_000]
    if get_format_suffix(path) in (".gtf", ".gff", ".gff3") or head.startswith("##gff-version"):
        return intervals.read_gff(text, path), "genes (1-based, closed)"
    if re.search(r"^\S+[ \t]+var[ \t]", head, re.MULTILINE):
        return variant_sets.read_saige_group_file(text, path), "SAIGE's group file"
    if get_format_suffix(path) != ".bed" and (result := _read_headerless_file(text, path)):
        return result
    track_line = re.compile(r"^(track|browser)[ \t].*$", re.MULTILINE)
    is_bed = get_format_suffix(path) == ".bed" or bool(track_line.search(head))
    header_keys = ("chrom", "chr", "chromosome") if is_bed else _HEADER_KEYS
    # In whitespace-delimited BED, other delimiters belong to a field, as in BED12's block lists.
    delimiters = "\t " if is_bed and _SPACE_DELIMITED_BED_ROW.search(head) else DELIMITERS
    return _parse_region_table(
        parse_table(track_line.sub("", text), path, header_keys, delimiters), is_bed
    )


def _read_headerless_file(text: str, path: str) -> tuple[pd.DataFrame, str] | None:
    """Read a format that its first lines identify, or return None."""
    lines = [line for _, line in islice(iter_data_lines(text), _SNIFF_LINE_COUNT)]
    if not lines:
        return None
    has_header_key = [
        not set(map(normalize_column_name, re.split("[\t,; ]", line[:1000]))).isdisjoint(
            _HEADER_KEYS
        )
        for line in lines
    ]
    if any(map(variant_sets.is_gmmat_line, lines)) and not any(has_header_key):
        return variant_sets.read_gmmat_group_file(text, path), _GMMAT_FORMAT
    if variant_sets.is_regenie_set_list(lines[:3]):
        variant_sets.check_gmmat_alleles(lines, path)
        return variant_sets.read_regenie_set_list(text, path), "regenie's set list"
    if has_header_key[0] or lines[0].startswith(("track ", "browser ")):
        return None
    if all(map(_parse_rvtests_line, lines)) and re.search(r"\d,[^\s,:]+:\d", text):
        return _read_rvtests_set_file(text, path), _RVTESTS_FORMAT
    if any(map(intervals.parse_named_span, lines[:3])):
        return intervals.read_span_file(text, path), intervals.SPAN_FORMAT
    if variant_sets.is_epacts_group_file(lines):
        return variant_sets.read_set_lines(text), "EPACTS' group file"
    if variant_sets.is_skat_set_file(lines) and not any(has_header_key):
        return variant_sets.read_set_lines(text), "SKAT's SetID file"
    return None


def _parse_rvtests_line(line: str) -> list[tuple[str, str]]:
    """Return (interval, set name) pairs, or an empty list if `line` has another format."""
    set_name, *remainder = line.split(None, 1)
    if not remainder or intervals.is_span(set_name) or not intervals.is_span(remainder[0]):
        return []
    return [(span, set_name) for span in intervals.split_spans(remainder[0])]


def _read_rvtests_set_file(text: str, path: str) -> pd.DataFrame:
    pairs = []
    for number, line in iter_data_lines(text):
        if not (line_pairs := _parse_rvtests_line(line)):
            raise InputError(
                f"Expected a set's name and a comma list of chr:start-end on line {number} of "
                f"{path}: {line[:80]!r}."
            )
        pairs += line_pairs
    return intervals.parse_spans(*zip(*pairs, strict=True))


def _parse_region_table(table: pd.DataFrame, is_bed: bool) -> tuple[pd.DataFrame, str]:
    if not is_bed and variant_sets.is_set_table(table):
        return variant_sets.parse_set_table(table), "sets of variants"
    return intervals.parse_interval_table(table, is_bed)
