"""Formatting of numbers and tables, for reports and summaries."""

import re
from collections.abc import Iterable
from math import floor, isfinite
from numbers import Integral, Real

import numpy as np
import pandas as pd

MISSING = "–"
_NUMBER_PATTERN = r"[-–+≤<]?[\d.,]*(e[-+]\d+|%)?( \(.*\))?"
# Users paste these into other programs, so they have no thousands separators.
_IDENTIFIER_COLUMNS = {"pos", "start", "end", "base_pair_location", "seed"}


def format_value(value: object) -> str:
    """Format a cell: an integer with separators, any other number to three significant digits."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{int(value):,}"
    if isinstance(value, Real):
        return _format_float(float(value))
    return MISSING if value is None or value is pd.NA else str(value)


def format_setting(value: object) -> str:
    """Format a setting or a run summary value, with up to six significant digits."""
    if isinstance(value, dict):
        return format_setting([f"{name} = {format_setting(item)}" for name, item in value.items()])
    if isinstance(value, list | tuple):
        return ", ".join(map(format_setting, value)) or MISSING
    return f"{value:.6g}" if isinstance(value, float) and isfinite(value) else format_value(value)


def _format_float(number: float) -> str:
    if not isfinite(number):
        return MISSING if np.isnan(number) else str(number)
    if number == 0 or 99.95 <= abs(number) < 1e9:
        return f"{number + 0:,.0f}"
    return f"{number:#.3g}" if 1e-3 <= abs(number) < 100 else f"{number:.1e}"


def format_p_value(neg_log_10_p: float) -> str:
    """Format a p-value from its −log10, including values that underflow a float."""
    if not 300 < neg_log_10_p < np.inf:
        return format_value(10.0**-neg_log_10_p)
    integer_part = floor(neg_log_10_p)
    digits, exponent = f"{10 ** (integer_part - neg_log_10_p):.1e}".split("e")
    return f"{digits}e{int(exponent) - integer_part}"


def join_words(words: Iterable[object]) -> str:
    """Join `words` as in "a, b and c"."""
    *others, last = list(map(str, words)) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def format_count(count: int, noun: str) -> str:
    """Format `count` with `noun`, pluralized: 1 region, 1,200 regions."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Format each cell of `table`. A named index becomes the first columns."""
    if any(table.index.names):
        table = table.reset_index()
    text = pd.DataFrame(
        {
            index: [format_value(value) for value in column.astype(object)]
            for index, (_, column) in enumerate(table.items())
        },
        dtype=object,
    ).set_axis([str(name) for name in table], axis=1)
    for name in _IDENTIFIER_COLUMNS.intersection(text):
        text[name] = [value.replace(",", "") for value in text[name]]
    if {"p_value", "neg_log_10_p_value"} <= set(text):
        text["p_value"] = [format_p_value(value) for value in table["neg_log_10_p_value"]]
        del text["neg_log_10_p_value"]
    return text


def is_numeric(column: pd.Series) -> bool:
    """Return whether a column from `format_cells` contains only numbers."""
    return all(re.fullmatch(_NUMBER_PATTERN, cell) for cell in column)


def align_table(text: pd.DataFrame) -> str:
    """Align a table from `format_cells` for a terminal, with numbers right-aligned."""
    columns = []
    for name, column in text.items():
        pad = str.rjust if is_numeric(column) else str.ljust
        width = max(map(len, [name, *column]))
        columns.append([pad(cell, width) for cell in [name, *column]])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
