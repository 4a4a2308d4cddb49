"""Regions defined by lists of variants, and weights by variant.

Each reader of sets returns rows of ``name``, ``variant``, ``annotation`` and ``weight``.
"""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError, quote_values
from popstrat_dask.io.delimited import parse_table
from popstrat_dask.io.intervals import END_COLUMN_KEYS, NAME_COLUMN_KEYS
from popstrat_dask.io.masks import ANNOTATION_COLUMN_KEYS
from popstrat_dask.io.masks import MasksLike as MasksLike
from popstrat_dask.io.tables import TableLike, as_text, find_column_name, has_header
from popstrat_dask.io.text import iter_data_lines
from popstrat_dask.io.values import parse_column
from popstrat_dask.io.variant_keys import is_variant_name
from popstrat_dask.io.variant_lists import (
    VARIANT_COLUMN_KEYS,
    get_variant_names,
    read_variant_table,
)
from popstrat_dask.typing import Floats

WeightsLike: TypeAlias = TableLike | pd.Series | Mapping[str, float]

SET_HEADER_KEYS = tuple(key for key in VARIANT_COLUMN_KEYS if key != "id")

_SEMICOLON_DELIMITED_LINE = re.compile(r"[^\s,;]+;[^\s,;]+;\d+;")
_GMMAT_COLUMNS = ["region", "chrom", "pos", "ref", "alt", "weight"]
_GMMAT_ALLELE = r"([ACGTN]+|[-*]|<\S+>)"
_GMMAT_LINE = re.compile(rf"(?i)\S+ \S+ \d+ {_GMMAT_ALLELE} {_GMMAT_ALLELE}( |$)")
_INCOMPLETE_GMMAT_LINE = re.compile(
    rf"\S+ \S+ \d+(( ({_GMMAT_ALLELE}|\.)){{1,2}}( [\d.eE+-]+)?| \d*\.\d+)"
)


def split_fields(line: str) -> list[str]:
    """Split `line` into fields and list items, without the quotes that R and spreadsheets add."""
    if _SEMICOLON_DELIMITED_LINE.match(line):  # in other lines, a semicolon joins a variant's IDs
        line = " ".join(next(csv.reader([line], delimiter=";")))
    return line.replace(",", " ").replace('"', " ").split()


def is_regenie_set_list(lines: Sequence[str]) -> bool:
    """Return whether each of `lines` has a set, a chromosome, a position and variants."""
    rows = [split_fields(line) for line in lines]
    if not all(len(row) >= 4 and row[2].isdecimal() for row in rows):
        return False
    if all(len(row) == 4 and row[3].isdecimal() for row in rows):
        return False
    # "1 100 200 GENE" has that shape too, but is an interval. So is "GL01 100 200 GENE".
    if any(row[1].isdecimal() and len(row[1]) > 2 for row in rows):
        return all(is_variant_name(row[3]) and not _is_chromosome(row[0]) for row in rows)
    has_set_name = any(not row[1].isdecimal() or not _is_chromosome(row[0]) for row in rows)
    has_variants = any(is_variant_name(row[3]) for row in rows)
    has_list = any(re.fullmatch(r"([^\s,]+\s+){3}\S+,\S+", line) for line in lines)
    return has_set_name or has_variants or has_list


def _is_chromosome(name: str) -> bool:
    return bool(re.fullmatch(r"(?i)(chr)?(\d\d?|[XY]|MT?)", name))


def is_gmmat_line(line: str) -> bool:
    """Return whether `line` starts with a set, a chromosome, a position, REF and ALT."""
    return bool(_GMMAT_LINE.match(" ".join(split_fields(line.replace(";", " ")))))


def check_gmmat_alleles(lines: Sequence[str], name: str) -> None:
    """Raise if `lines` resemble regenie's set list only because a REF or ALT column is empty."""
    if all(_INCOMPLETE_GMMAT_LINE.fullmatch(" ".join(split_fields(line))) for line in lines):
        raise InputError(
            f"{name} appears to be GMMAT's group file with an empty REF or ALT column. Expected "
            f"set, chromosome, position, REF, ALT and weight, got {lines[0][:80]!r}. Add both "
            "alleles."
        )


def is_epacts_group_file(lines: Sequence[str]) -> bool:
    """Return whether each of `lines` has a set and then only variants."""
    rows = [split_fields(line) for line in lines]
    return any(len(row) > 2 for row in rows) and all(
        is_variant_name(field) for row in rows for field in row[1:10]
    )


def is_skat_set_file(lines: Sequence[str]) -> bool:
    """Return whether each of `lines` has a set and one variant."""
    rows = [split_fields(line) for line in lines]
    return all(len(row) == 2 for row in rows) and not all(row[1].isdecimal() for row in rows)


def is_set_table(table: pd.DataFrame) -> bool:
    """Return whether a table lists variants, not intervals."""
    return has_header(table) and (
        find_column_name(table, END_COLUMN_KEYS) is None
        and find_column_name(table, (*SET_HEADER_KEYS, "alt")) is not None
    )


def read_regenie_set_list(text: str, name: str) -> pd.DataFrame:
    """Read regenie's ``--set-list``."""
    sets: dict[str, list[str]] = {}
    for number, line in iter_data_lines(text):
        fields = split_fields(line)
        if len(fields) < 4 or not fields[2].isdecimal():
            raise InputError(
                f"Expected a set's name, chromosome, position and variants on line {number} of "
                f"{name}: {line[:80]!r}."
            )
        sets.setdefault(fields[0], []).extend(fields[3:])
    return convert_set_mapping(sets)


def read_set_lines(text: str) -> pd.DataFrame:
    """Read lines of a set and its variants: all of them (EPACTS), or one on each line (SKAT)."""
    sets: dict[str, list[str]] = {}
    for _, line in iter_data_lines(text):
        if fields := split_fields(line):
            sets.setdefault(fields[0], []).extend(fields[1:])
    return convert_set_mapping(sets)


def read_gmmat_group_file(text: str, name: str) -> pd.DataFrame:
    """Read GMMAT's ``group.file``. Weights that are all 1 are omitted."""
    table = parse_table(text, name, None)
    if table.shape[1] not in (5, 6):
        raise InputError(
            f"Expected the columns set, chromosome, position, REF, ALT and weight in {name}, but "
            f"it has {table.shape[1]} columns. Remove the others, or add a header."
        )
    rows = parse_set_table(table.set_axis(_GMMAT_COLUMNS[: table.shape[1]], axis=1))
    return rows.assign(weight=np.nan) if (rows["weight"] == 1).all() else rows


def read_saige_group_file(text: str, name: str) -> pd.DataFrame:
    """Read SAIGE's ``--groupFile``: for each set a line ``var``, and ``anno`` and ``weight``."""
    lines: dict[str, dict[str, list[str]]] = {"var": {}, "anno": {}, "weight": {}}
    for number, line in iter_data_lines(text):
        set_name, line_type, *values = [*line.split(), ""]
        if line_type not in lines or set_name in lines[line_type]:
            raise InputError(
                f"Line {number} of {name} starts {f'{set_name} {line_type}'[:80]!r}. "
                "Expected a set's name and then var, anno or weight, each once for a set."
            )
        lines[line_type][set_name] = values[:-1]
    rows = convert_set_mapping(lines["var"])
    for line_type, column in (("anno", "annotation"), ("weight", "weight")):
        if not lines[line_type]:
            continue
        for set_name in lines["var"] | lines[line_type]:
            variant_count = len(lines["var"].get(set_name, ()))
            value_count = len(lines[line_type].get(set_name, ()))
            if variant_count != value_count:
                raise InputError(
                    f"In {name}, the set {set_name!r} has {variant_count} variants, but "
                    f"{value_count} values on its line {line_type}. Write one value per variant."
                )
        rows[column] = [
            value for set_name in lines["var"] for value in lines[line_type].get(set_name, ())
        ]
    rows.attrs = {"source": name}
    return rows.assign(weight=_parse_weights(rows["weight"], rows)) if lines["weight"] else rows


def convert_set_mapping(sets: Mapping[str, Iterable[str]]) -> pd.DataFrame:
    """Read each set's variants from a mapping."""
    members = {name: [ids] if isinstance(ids, str) else list(ids) for name, ids in sets.items()}
    names = pd.Categorical.from_codes(
        np.repeat(np.arange(len(members)), [len(ids) for ids in members.values()]),
        [str(name) for name in members],  # a set with no variant remains a category
    )
    variants = pd.Series([variant for ids in members.values() for variant in ids], dtype=str)
    return pd.DataFrame({"name": names, "variant": variants, "annotation": "", "weight": np.nan})


def parse_set_table(table: pd.DataFrame) -> pd.DataFrame:
    """Read a table with a row per variant and set, and perhaps ``annotation`` and ``weight``."""
    name_column, annotation, weight = (
        find_column_name(table, keys)
        for keys in ((*NAME_COLUMN_KEYS, "group", "setid"), ANNOTATION_COLUMN_KEYS, ("weight",))
    )
    if name_column is None or (as_text(table[name_column]) == "").any():
        raise InputError(
            f"Each variant in {table.attrs['source']} needs a name in a column region."
        )
    names = as_text(table[name_column])
    return pd.DataFrame(
        {
            "name": pd.Categorical(names, categories=names.unique()),
            "variant": get_variant_names(table),
            "annotation": "" if annotation is None else as_text(table[annotation]),
            "weight": np.nan if weight is None else _parse_weights(table[weight], table),
        }
    )


def read_weights(source: WeightsLike) -> pd.Series:
    """Read a weight for each variant.

    Parameters
    ----------
    source
        Two columns, variant and weight; a table with ``variant_id`` (or ``chrom``, ``pos``,
        ``ref`` and ``alt``) and ``weight``; regenie's annotation file with one column of weights;
        or a mapping or series from variants to weights.

    Returns
    -------
    Series
        Weights of 0 or more, indexed by variant.
    """
    if isinstance(source, pd.Series | Mapping):
        source = pd.DataFrame(list(source.items()), columns=["variant_id", "weight"])
    table = read_variant_table(source, (*VARIANT_COLUMN_KEYS, "weight", "weights"))
    if not has_header(table) and _has_one_weight_column(table):
        table = table.iloc[:, [0, -1]].set_axis(["variant_id", "weight"], axis=1)
    column = find_column_name(table, ("weight", "weights"))
    if column is None and table.shape[1] != 2:
        raise InputError(
            f"Expected two columns, or columns variant_id and weight, in {table.attrs['source']}."
        )
    values = _parse_weights(table[column or table.columns[1]], table)
    pairs = pd.DataFrame({"variant": get_variant_names(table), "weight": values}).drop_duplicates()
    if (is_duplicate := pairs["variant"].duplicated()).any():
        raise InputError(
            f"{table.attrs['source']} assigns different weights to "
            f"{quote_values(pairs['variant'][is_duplicate])}. Keep one weight per variant."
        )
    return pairs.set_index("variant")["weight"]


def _has_one_weight_column(table: pd.DataFrame) -> bool:
    """Return whether only the last column of a table without a header can be the weights."""
    if table.shape[1] in (4, 5):
        is_annotation_file = (
            table.shape[1] == 4 or parse_column(table[3], table).is_non_numeric.any()
        )
        return bool(is_annotation_file and not table[0].str.fullmatch(r"(chr)?(\d\d?|X|Y)").any())
    return table.shape[1] == 2


def _parse_weights(cells: pd.Series, table: pd.DataFrame) -> Floats:
    column = parse_column(cells, table)
    weights = column.require_numbers("Weights must be numbers.")
    if (is_invalid := ~(weights >= 0)).any():
        raise InputError(
            f"Weights must be numbers of 0 or more, but {column.description} has "
            f"{quote_values(cells[is_invalid])}."
        )
    return weights
