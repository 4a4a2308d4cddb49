"""Parsing of a column as a binary or quantitative trait. An ambiguous coding is an error."""

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from popstrat_dask.exceptions import InputError, quote_values, require_choice
from popstrat_dask.io.missing_codes import (
    MissingCodes,
    ValueCounts,
    find_invalid_statuses,
    format_counts,
)
from popstrat_dask.io.tables import get_column
from popstrat_dask.io.values import Column, parse_column
from popstrat_dask.typing import Floats

TRAIT_TYPES = ("binary", "quantitative")

_CASE_WORDS = ("case", "cases", "true", "t", "yes", "y", "affected")
_CONTROL_WORDS = ("control", "controls", "ctrl", "false", "f", "no", "n", "unaffected")
_STATUS_WORDS = {*_CASE_WORDS, *_CONTROL_WORDS}


def read_trait(
    table: pd.DataFrame, name: str, trait_type: str | None, missing_codes: MissingCodes
) -> tuple[Floats, bool]:
    """Return a trait's value in each row of a sample table, and whether it is binary.

    Cases are 1, controls 0 and missing values NaN. The coding is inferred from the whole column,
    so that it does not change with the samples selected.
    """
    if trait_type is not None:
        require_choice("trait type", trait_type, TRAIT_TYPES)
    column = parse_column(get_column(table, name), table, missing_codes)
    if column.is_non_numeric.any() and np.isnan(column.numbers).all():
        return _parse_status_words(column), trait_type != "quantitative"
    if (
        column.is_non_numeric.any()
        and {word.lower() for word in column.non_numeric_values} <= _STATUS_WORDS
    ):
        numbers = pd.Series(column.numbers).value_counts().sort_index()
        if not numbers.index.isin([0, 1, 2]).any():
            raise _build_status_error(column, numbers.head(10).to_dict(), missing_codes)
    y = column.require_numbers("Correct it, write NA, or pass it as the missing code.")
    is_plink = table.attrs["plink"]
    if is_plink and not missing_codes.is_exhaustive:  # the format defines this code
        y = np.where(y == -9, np.nan, y)
    values = set(np.unique(y[~np.isnan(y)])[:6].tolist())
    if not values:
        raise InputError(f"Every value is missing in {column.description}.")
    levels = values - {-9}
    if trait_type != "quantitative" and levels and levels <= {0, 1, 2}:
        if levels == {0, 1, 2} and not is_plink and trait_type is None:
            raise InputError(
                f"The values 0, 1 and 2 in {column.description} could be a count, or PLINK's "
                "missing, control and case. Pass the trait type (--trait-type quantitative), or "
                "the missing code (--missing-code 0)."
            )
        if levels != {0, 2}:
            control_code = 1 if 2 in levels else 0
            return np.where(y >= control_code, y - control_code, np.nan), True
    if trait_type != "quantitative" and (invalid_counts := find_invalid_statuses(y)):
        raise _build_status_error(column, invalid_counts, missing_codes)
    if trait_type == "binary" or (trait_type is None and len(levels) == 2):
        raise InputError(
            f"Cannot tell cases from controls in {column.description}, which has the values "
            f"{quote_values(f'{value:g}' for value in sorted(values))}. Code them 0/1, 1/2, "
            "false/true or control/case, or pass the trait type (--trait-type quantitative)."
        )
    return y, False


def _build_status_error(
    column: Column, invalid_counts: ValueCounts, missing_codes: MissingCodes
) -> InputError:
    alternative = (
        ""
        if column.non_numeric_values
        else " If they are measurements, pass --trait-type quantitative."
    )
    return InputError(
        f"Expected only cases and controls in {column.description}, but also found "
        f"{format_counts(invalid_counts)}. Correct these values or, if they mark missing values, "
        f"pass {missing_codes.format_option(invalid_counts)}.{alternative}"
    )


def _parse_status_words(column: Column) -> Floats:
    unknown_words = [
        word for word in column.non_numeric_values if word.lower() not in _STATUS_WORDS
    ]
    if unknown_words:
        raise InputError(
            f"Cannot read {quote_values(unknown_words)} in {column.description} as a trait. Use "
            "plain numbers, or 0/1, 1/2, false/true or control/case. If a word means "
            "unknown, pass it as the missing code."
        )
    words = pc.utf8_lower(column.text).to_pandas()
    return np.where(column.is_non_numeric, words.isin(_CASE_WORDS), np.nan)
