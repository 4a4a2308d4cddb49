"""Steps that arrange results: the cells of a grid, and tables as a paper prints them."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import xarray as xr

from popstrat_dask.exceptions import InputError, quote_values, require_choice
from popstrat_dask.genotypes.filters import split_list
from popstrat_dask.report.kinds import Result
from popstrat_dask.results.run_summary import SummaryValue, build_attrs


def gather_cells(cells: Sequence[Any], axes: Sequence[str], labels: Sequence[Sequence[str]]) -> Any:
    """Join a grid's tables, with a column for each axis. Other results are keyed by label.

    A cell is None if it could not be made.
    """
    results = {
        tuple(cell_labels): cell
        for cell_labels, cell in zip(labels, cells, strict=True)
        if cell is not None
    }
    if not results:
        raise InputError("No cell of the grid could be made.")
    if not isinstance(next(iter(results.values())), pd.DataFrame):
        return {", ".join(cell_labels): cell for cell_labels, cell in results.items()}
    frames = [
        _prepend_labels(cell, dict(zip(axes, cell_labels, strict=True)))
        for cell_labels, cell in results.items()
    ]
    return add_result_attrs(pd.concat(frames, ignore_index=True), {"cells": len(results)})


def table(
    of: Result | Mapping[str, Result],
    *,
    rows: str | Sequence[str],
    values: str | Sequence[str],
    columns: str | Sequence[str] = (),
    where: Mapping[str, str | Sequence[str]] | None = None,
) -> pd.DataFrame:
    """Arrange a result as a table to print. Rows and columns keep their order of appearance.

    Parameters
    ----------
    of
        A result, or several by label. The labels become a column named ``label``.
    rows, columns
        The columns whose values identify the table's rows and its columns.
    values
        The columns that fill it.
    where
        Keep only the rows with one of these values, by column.
    """
    rows, columns, values = (split_list(names) for names in (rows, columns, values))
    results = {"": of} if isinstance(of, Result) else of
    frames = [
        _prepend_labels(_convert_to_frame(result, values), {"label": name})
        for name, result in results.items()
    ]
    long_table = pd.concat(frames, ignore_index=True)
    for name in [*rows, *columns, *values, *(where or {})]:
        require_choice("column", name, list(long_table.columns))
    for name, requested in (where or {}).items():
        texts = [requested] if isinstance(requested, str) else list(requested)
        is_numeric = long_table[name].dtype.kind in "iuf"
        choices = pd.to_numeric(texts, errors="coerce") if is_numeric else texts
        is_selected = (long_table[name] if is_numeric else long_table[name].astype(str)).isin(
            choices
        )
        if not is_selected.any():
            available = quote_values(long_table[name].unique(), 10)
            raise InputError(f"No row has {name} {' or '.join(texts)}; there are {available}.")
        long_table = long_table[is_selected]
    if long_table.duplicated(rows + columns).any():
        raise InputError(
            f"Several rows have the same {', '.join(rows + columns)}. Add the column that "
            "distinguishes them to rows, columns or where."
        )
    wide_table = long_table[rows].drop_duplicates()
    if columns:  # nested, the first outermost
        long_table = long_table.sort_values(
            columns, key=lambda column: pd.factorize(column)[0], kind="stable"
        )
    groups = (
        long_table.groupby(columns, sort=False, dropna=False) if columns else [((), long_table)]
    )
    for key, group in groups:
        labels = [_format_label(name, value) for name, value in zip(columns, key, strict=True)]
        if labels and len(values) == 1:
            names = {values[0]: ", ".join(labels)}
        else:
            names = {value: ", ".join([*labels, value]) for value in values}
        wide_table = wide_table.merge(
            group[rows + values].rename(columns=names), on=rows, how="left"
        )
    return add_result_attrs(wide_table, {})


def best(of: Mapping[str, xr.Dataset], *, by: str) -> xr.Dataset:
    """Return the cell of a grid in which the number `by` is highest."""
    for result in of.values():
        require_choice("number", by, [str(name) for name, v in result.items() if v.ndim == 0])
    label = max(of, key=lambda name: float(of[name][by]))
    return of[label].assign_attrs(account=of[label].attrs["account"] | {f"highest {by}": label})


def _convert_to_frame(result: Result, values: list[str]) -> pd.DataFrame:
    if isinstance(result, pd.DataFrame):
        return result
    if not isinstance(result, xr.Dataset):
        raise InputError(f"A table is made from tables or datasets, not a {type(result).__name__}.")
    subset = result[[require_choice("variable", name, list(map(str, result))) for name in values]]
    return (subset if subset.dims else subset.expand_dims("row")).to_dataframe().reset_index()


def _prepend_labels(frame: pd.DataFrame, labels: Mapping[str, str]) -> pd.DataFrame:
    """Prepend a constant column for each of `labels` that `frame` lacks."""
    new_columns = {name: label for name, label in labels.items() if name not in frame}
    return pd.concat([pd.DataFrame(new_columns, frame.index), frame], axis=1)


def _format_label(name: str, value: Any) -> str:
    return value if isinstance(value, str) else f"{name}={value}"


def add_result_attrs(
    frame: pd.DataFrame, summary_entries: Mapping[Any, SummaryValue]
) -> pd.DataFrame:
    """Set the attributes that every result has on `frame`, and return it."""
    frame.attrs = build_attrs("table", summary_entries, {})
    return frame
