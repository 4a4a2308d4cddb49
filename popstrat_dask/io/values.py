"""Cells as numbers or labels: missing values, decimal commas and non-numeric text."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from popstrat_dask.exceptions import InputError, quote_values
from popstrat_dask.io.missing_codes import MissingCodes
from popstrat_dask.io.tables import as_arrow, as_text
from popstrat_dask.typing import Bools, Floats

_MISSING_TOKENS = ("", ".", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")
_NUMBER = r"(?i)^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity)$"
_DECIMAL_COMMA = r"^[-+]?[0-9]*,[0-9]+([eE][-+]?[0-9]+)?$"


@dataclass(frozen=True)
class Column:
    """A column in which each cell is a number, non-numeric text (a "word") or missing."""

    description: str  # for messages: "column 'age' of pheno.tsv"
    numbers: Floats  # NaN where the cell is not a number
    is_non_numeric: Bools
    text: pa.Array | None  # null where missing; None if the column has a numeric dtype

    @property
    def non_numeric_values(self) -> list[str]:
        """The distinct cells that are neither numbers nor missing."""
        return (
            []
            if self.text is None
            else pc.unique(self.text.filter(self.is_non_numeric)).to_pylist()
        )

    def require_numbers(self, advice: str = "Correct it, or write NA.") -> Floats:
        """Return the numbers, or raise if any cell is non-numeric text."""
        if self.is_non_numeric.any():
            raise InputError(
                f"Expected numbers in {self.description}, but found "
                f"{quote_values(self.non_numeric_values)} (first in row "
                f"{self.is_non_numeric.argmax() + 1} of the data). {advice}"
            )
        return self.numbers


def describe_column(name: object, table: pd.DataFrame) -> str:
    """Identify a column in a message: ``column 'age' of pheno.tsv``."""
    return f"column {name!r} of {table.attrs['source']}"


def parse_column(
    cells: pd.Series, table: pd.DataFrame, missing_codes: MissingCodes | None = None
) -> Column:
    """Classify the `cells` of one column of `table` as numbers, words and missing values.

    `missing_codes` are additional numbers or words that mark a missing value.
    """
    description = describe_column(cells.name, table)
    missing_codes = missing_codes or MissingCodes()
    text = None
    is_word = np.zeros(len(cells), dtype=bool)
    if cells.dtype.kind in "biuf":
        numbers = cells.to_numpy(np.float64, na_value=np.nan)
    else:
        text = as_arrow(cells.astype("string"))
        is_semicolon_delimited = table.attrs.get("delimiter") == ";"
        try:
            numbers = _cast_to_floats(text)
        except pa.ArrowInvalid:
            text = pc.utf8_trim_whitespace(text)
            missing_tokens = pa.array([*_MISSING_TOKENS, *missing_codes.tokens], text.type)
            text = pc.if_else(pc.is_in(text, value_set=missing_tokens), None, text)
            numbers = _parse_mixed_numbers(text, description, is_semicolon_delimited)
            is_word = np.isnan(numbers) & text.is_valid().to_numpy(zero_copy_only=False)
        # Beside 907, or between semicolons, 1.012 may mean 1012.
        is_integer = numbers == np.rint(numbers)
        if not is_integer.all() and (is_semicolon_delimited or (numbers[is_integer] >= 100).any()):
            _check_thousands_separator(text, ".", description)
    if missing_codes.tokens:
        is_missing_code = np.isin(numbers, missing_codes.numeric_codes)
        numbers = np.where(is_missing_code, np.nan, numbers)
        text = text if text is None else pc.if_else(is_missing_code, None, text)
    if np.isinf(numbers).any():
        raise InputError(
            f"There is an infinite value in {description}, row {np.isinf(numbers).argmax() + 1} "
            "of the data. Correct it, or write NA."
        )
    return Column(description, numbers, is_word, text)


def parse_matrix(table: pd.DataFrame) -> Floats:
    """Return a table of numbers as an array, with NaN where one is missing."""
    matrix = np.empty(table.shape, order="F")
    for index, (_, cells) in enumerate(table.items()):
        matrix[:, index] = parse_column(cells, table).require_numbers(
            "A matrix must contain only numbers."
        )
    return matrix


def parse_labels(cells: pd.Series) -> np.ndarray:
    """Return `cells` as text, with ``""`` where one is missing."""
    text = as_text(cells)
    return text.mask(text.isin(_MISSING_TOKENS), "").to_numpy(str)


def _cast_to_floats(text: pa.Array) -> Floats:
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _parse_mixed_numbers(text: pa.Array, description: str, is_semicolon_delimited: bool) -> Floats:
    """Parse the numeric cells. In a semicolon-delimited file, a comma is a decimal mark."""
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    has_decimal_comma = pc.match_substring_regex(text, _DECIMAL_COMMA)
    if pc.any(has_decimal_comma).as_py():
        if not is_semicolon_delimited:
            _check_thousands_separator(text, ",", description)
        decimal_point_cells = text.filter(pc.match_substring_regex(text, r"^[-+]?[0-9]*\.[0-9]+$"))
        if len(decimal_point_cells):
            raise InputError(
                f"Both {text.filter(has_decimal_comma)[0].as_py()!r} and "
                f"{decimal_point_cells[0].as_py()!r} occur in {description}. "
                "Use one decimal mark, and no thousands separator."
            )
        text = pc.if_else(has_decimal_comma, pc.replace_substring(text, ",", "."), text)
    return _cast_to_floats(pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None))


def _check_thousands_separator(text: pa.Array, separator: str, description: str) -> None:
    """Raise if `separator` could separate thousands wherever it occurs."""
    separated_cells = text.filter(pc.match_substring_regex(text, f"[0-9][{separator}][0-9]"))
    is_digit_group = pc.match_substring_regex(
        separated_cells, f"^[-+]?[1-9][0-9]{{0,2}}[{separator}][0-9]{{3}}$"
    )
    if len(separated_cells) and pc.all(is_digit_group).as_py():
        raise InputError(
            f"In {description}, {separated_cells[0].as_py()!r} could have a decimal mark or a "
            "thousands separator. Save the table with tabs, no thousands separators and, for "
            "decimals, a point and four places."
        )
