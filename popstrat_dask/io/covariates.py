"""Parsing of covariates, indicator coding, and checks for collinearity and separation."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from popstrat_dask.exceptions import ConvergenceError, InputError, quote_values
from popstrat_dask.io.missing_codes import MissingCodes
from popstrat_dask.io.tables import get_column
from popstrat_dask.io.values import Column, parse_column
from popstrat_dask.results.run_summary import Dropped, SummaryEntries
from popstrat_dask.typing import Bools, Floats

MAX_COVARIATES = 2000  # columns of the design, indicators and PCs included

# A column is redundant when earlier ones leave less than this fraction of its variance. Values
# rounded to six digits leave about 1e-12 of an exact dependence.
_COLLINEARITY_TOLERANCE = 1e-9

# Numbers with a unit, a bound or a separator, and dates: 45 kg, 45y, <5, 12%, 1'200, 2020-01-31.
_QUANTITY_PATTERN = r"[-+<>~($€£'\s]*\d[-\d.,:/'’\sT]*(%|[$€£)]|\s\S+|[a-z]{1,5})?"


class Covariate(NamedTuple):
    """One covariate, before text becomes indicators."""

    name: str
    values: Floats  # numbers, or indices of `levels`; NaN where missing
    levels: list[str] | None = None


def read_covariate(table: pd.DataFrame, name: str, missing_codes: MissingCodes) -> Covariate:
    """Read a column of a sample table as numbers or, if it is text, as levels."""
    cells = get_column(table, name)
    name = str(cells.name)
    missing_codes = missing_codes.exclude_zero()
    if isinstance(cells.dtype, pd.CategoricalDtype):
        spellings = [*missing_codes.tokens, *missing_codes.numeric_codes]
        codes = np.where(cells.isna() | cells.isin(spellings), np.nan, cells.cat.codes)
        return Covariate(name, codes, [str(level) for level in cells.cat.categories])
    if table.attrs["plink"] and name.upper() == "SEX":
        missing_codes = MissingCodes((*missing_codes.tokens, "0"))
    column = parse_column(cells, table, missing_codes)
    word_count = column.is_non_numeric.sum()
    number_count = np.count_nonzero(~np.isnan(column.numbers))
    if not word_count + number_count:
        raise InputError(f"Every value is missing in {column.description}.")
    # A few numbers among many names are names too, as in cages 12, 13C and 19F.
    if word_count and (
        not number_count or (word_count > number_count and len(column.non_numeric_values) > 2)
    ):
        return _parse_categorical(name, column)
    values = column.require_numbers(
        "Correct it, write NA, or pass it as the missing code. If the column holds categories, "
        "start each with a letter."
    )
    return Covariate(name, values)


def build_design_matrix(covariates: list[Covariate], n: int) -> tuple[Floats, list[str]]:
    """Return the n x q design, intercept first, and its columns' names.

    Text with k levels becomes k - 1 indicators, named ``name=level``. The first level in sorted
    order is the reference.
    """
    observed_codes: list[list[int]] = [
        [] if covariate.levels is None else np.unique(covariate.values).astype(int).tolist()
        for covariate in covariates
    ]
    widths = [max(1, len(levels) - 1) for levels in observed_codes]
    if (q := 1 + sum(widths)) > MAX_COVARIATES:
        raise InputError(
            f"The covariates make {q} columns, {max(widths)} of them for "
            f"{covariates[int(np.argmax(widths))].name!r}; the limit is {MAX_COVARIATES}."
        )
    design = np.ones((q, n))
    names = ["intercept"]
    for (name, values, levels), codes in zip(covariates, observed_codes, strict=True):
        if levels is None or len(codes) == 1:
            design[len(names)] = values
            names.append(name)
            continue
        for code in codes[1:]:
            design[len(names)] = values == code
            names.append(f"{name}={levels[code]}")
    return design.T, names


def find_independent_columns(design: Floats, names: list[str]) -> tuple[Bools, SummaryEntries]:
    """Return a mask of the linearly independent columns, and a summary of the others."""
    is_constant = np.ptp(design, axis=0) <= 1e-12 * np.abs(design[0])
    centred = design - design.mean(axis=0)
    gram = centred.T @ centred
    # Cholesky's factor of the Gram matrix, skipping each column whose pivot vanishes.
    factor = np.zeros_like(gram)
    is_independent = ~is_constant
    for j in np.flatnonzero(is_independent):
        residual_column = gram[j:, j] - factor[j:, :j] @ factor[j, :j]
        is_independent[j] = residual_column[0] > _COLLINEARITY_TOLERANCE * gram[j, j]
        if is_independent[j]:
            factor[j:, j] = residual_column / np.sqrt(residual_column[0])
    is_independent[0] = True
    dropped = {
        "constant": is_constant & ~is_independent,
        "collinear with earlier ones": ~is_constant & ~is_independent,
    }
    return is_independent, {
        Dropped("covariates", reason): ", ".join(np.array(names)[is_dropped])
        for reason, is_dropped in dropped.items()
        if is_dropped.any()
    }


def check_separation(covariates: list[Covariate], y: Floats) -> None:
    """Raise ConvergenceError if a single covariate separates cases from controls in `y`."""
    case, control = np.flatnonzero(y == 1), np.flatnonzero(y == 0)
    separating_names = []
    for name, values, levels in covariates:
        cases, controls = values[case], values[control]
        if levels is not None:
            separating_names += [
                f"{name}={levels[int(code)]}" for code in np.setxor1d(cases, controls)
            ]
        elif (cases.min() >= controls.max() or cases.max() <= controls.min()) and np.ptp(values):
            separating_names.append(name)
    if separating_names:
        raise ConvergenceError(
            f"These covariates separate cases from controls: {quote_values(separating_names, 10)}. "
            "The samples on one side are all cases or all controls, so the logistic model has no "
            "finite fit. Remove the covariate, merge the level with another, or exclude those "
            "samples."
        )


def _parse_categorical(name: str, column: Column) -> Covariate:
    assert column.text is not None
    unique_texts = pc.unique(column.text.drop_null())
    # An accent can be stored in two ways that look alike.
    composed = [unicodedata.normalize("NFKC", level) for level in unique_texts.to_pylist()]
    codes, levels = pd.factorize(np.array(composed, dtype=object), sort=True)
    value_count = len(column.text) - column.text.null_count
    quantity_count = sum(bool(re.fullmatch(_QUANTITY_PATTERN, level)) for level in levels[:1000])
    if len(levels) > 10 and (
        2 * len(levels) > value_count or 2 * quantity_count > min(len(levels), 1000)
    ):
        raise InputError(
            f"There are {len(levels)} different texts in {column.description}, such as "
            f"{quote_values(levels, 3)}: too many for categories. Write measurements and dates as "
            "plain numbers without units, or leave this covariate out."
        )
    spellings: dict[str, str] = {}
    for level in levels:
        normalised = " ".join(level.casefold().rstrip(".").split())
        first = spellings.setdefault(normalised, level)
        if first != level:
            raise InputError(
                f"Both {first!r} and {level!r} occur in {column.description}. Spell a category one "
                "way."
            )
    indices = pc.index_in(column.text, value_set=unique_texts).fill_null(-1).to_numpy()
    return Covariate(name, np.where(indices < 0, np.nan, codes[indices]), list(levels))
