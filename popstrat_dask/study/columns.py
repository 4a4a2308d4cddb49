"""Validation of the column names in a study's steps against their sample tables."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import pandas as pd

from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.filters import split_list
from popstrat_dask.io.samples import read_sample_table
from popstrat_dask.io.tables import get_column
from popstrat_dask.study.inputs import InputFile
from popstrat_dask.study.plan import Reference, Step, Study

# For each option that names columns, the options whose tables are searched, in order.
_TABLE_OPTIONS = {
    "trait": ("pheno",),
    "group": ("pheno",),
    "subgroup": ("pheno",),
    "covariates": ("covar", "pheno"),
    "column": ("groups",),
}
# The header of a synthetic cohort's sample table, which does not exist before its step runs.
SYNTHETIC_COLUMNS = ("iid", "pop", "super_pop", "sex", "age", "status", "sbp")


def validate_columns(study: Study) -> None:
    """Raise `InputError` if a step that is not optional names a column that its table lacks."""
    read_table = cache(read_sample_table)
    for step in study.steps.values():
        if step.optional:
            continue
        try:
            for column_name, table_options in _list_columns(step):
                tables = [_get_table(step, option, read_table) for option in table_options]
                known_tables = [table for table in tables if table is not None]
                if tables and len(known_tables) == len(tables):
                    _validate_column(column_name, known_tables)
        except InputError as error:
            raise InputError(f"{step.location}: step {step.name} cannot run. {error}") from None


def _list_columns(step: Step) -> Iterator[tuple[str, list[str]]]:
    """Yield each column name of `step`, with the options that supply its tables."""
    for option, table_options in _TABLE_OPTIONS.items():
        value: Any = step.options.get(option)
        if isinstance(value, str | list | tuple):
            accepts_list = option == "covariates" or step.call.accepts_type(option, list)
            supplied_options = [name for name in table_options if name in step.options]
            for column_name in split_list(value) if accepts_list else [str(value)]:
                yield column_name, supplied_options


def _get_table(
    step: Step, option: str, read_table: Callable[[str, str], pd.DataFrame]
) -> pd.DataFrame | None:
    """Return the table of `option`, or None if its columns depend on an earlier step's result."""
    source = step.options[option]
    if isinstance(source, InputFile):
        return read_table(source.path, "COVAR" if option == "covar" else "PHENO")
    if isinstance(source, Reference) and source.attribute == "samples":
        table = pd.DataFrame(columns=SYNTHETIC_COLUMNS)
        table.attrs["source"] = "the synthetic cohort's samples"
        return table
    return None


def _validate_column(column_name: str, tables: list[pd.DataFrame]) -> None:
    for table in tables:
        if column_name.casefold() in (str(name).casefold() for name in table.columns):
            get_column(table, column_name)  # raises if the name is ambiguous
            return
    get_column(tables[0], column_name)  # raises, and suggests the nearest name
