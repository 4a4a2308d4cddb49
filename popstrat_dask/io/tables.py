"""Read tables: delimited text, workbooks and pandas frames."""

import io
import os
import zipfile
from collections.abc import Collection, Iterable
from typing import TypeAlias

import pandas as pd
import pyarrow as pa

from popstrat_dask.exceptions import InputError, quote_values, require_choice
from popstrat_dask.execution.memory import require_memory
from popstrat_dask.io.delimited import SNIFF_ROW_COUNT, normalize_column_name, parse_table
from popstrat_dask.io.text import SIZE_ADVICE, get_format_suffix, read_bytes, read_text
from popstrat_dask.typing import PathLike

TableLike: TypeAlias = PathLike | pd.DataFrame

_WORKBOOK_MEMORY_FACTOR = 3  # bytes of memory per byte of uncompressed XML


def read_table(source: TableLike, header_keys: Collection[str] = ()) -> pd.DataFrame:
    """Read a table, leaving every cell of a file as text.

    Parameters
    ----------
    source
        A frame, an ``.xlsx`` workbook, or text separated by tabs, semicolons, commas or
        whitespace, compressed or not.
    header_keys
        Column names, as `normalize_column_name` returns them, that identify the header. Lines
        above it are skipped. If no line contains one, the columns are numbered from 0. By default
        the header is the first line that names every column, except possibly the row names.

    Returns
    -------
    DataFrame
        Without empty rows. ``attrs["source"]`` names it for messages.
    """
    if isinstance(source, pd.DataFrame):
        return _normalize_frame(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"Expected a file path or a pandas DataFrame, got {type(source).__name__}."
        )
    if is_workbook(source):
        return parse_table(
            _read_workbook_text(source, header_keys),
            os.fspath(source),
            header_keys,
            delimiters="\t",
        )
    return parse_table(read_text(source), os.fspath(source), header_keys)


def is_workbook(path: PathLike) -> bool:
    """Return whether `path` has the suffix of a spreadsheet format."""
    return get_format_suffix(path) in (".xlsx", ".xlsm", ".xls", ".ods")


def has_header(table: pd.DataFrame) -> bool:
    """Return whether `read_table` found names for the columns."""
    return not isinstance(table.columns, pd.RangeIndex)


def find_column_name(table: pd.DataFrame, keys: Iterable[str]) -> str | None:
    """Return the name of the column that matches the earliest of `keys`, if any."""
    names = {normalize_column_name(name): name for name in reversed(table.columns)}
    name = next((names[key] for key in keys if key in names), None)
    if (count := list(table.columns).count(name)) > 1:
        raise InputError(f"{table.attrs['source']} has {count} columns named {name!r}.")
    return name


def get_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return the column `name`, ignoring case if there is no exact match."""
    names = [str(column) for column in table.columns]
    indices = [i for i, column in enumerate(names) if column == name] or [
        i for i, column in enumerate(names) if column.casefold() == str(name).casefold()
    ]
    if not indices and table.attrs.get("headerless"):
        raise InputError(
            f"Found no column {name!r} in {table.attrs['source']}. No line names a column of IDs, "
            f"so its columns are taken as PLINK's: {quote_values(names, 8)}. If it has a header, "
            "name the sample IDs IID."
        )
    if not indices:
        require_choice(f"column of {table.attrs['source']}:", name, names)
    if len(indices) > 1:
        raise InputError(f"{table.attrs['source']} has {len(indices)} columns named {name!r}.")
    return table.iloc[:, indices[0]]


def as_text(column: pd.Series) -> pd.Series:
    """Return IDs or names as trimmed text: ``7.0`` as ``"7"``, and a missing one as ``""``."""
    text = column.astype(str).where(column.notna(), "").str.strip()
    return text.str.removesuffix(".0") if column.dtype.kind == "f" else text


def as_arrow(text: pd.Series) -> pa.Array:
    """Return a column of text as one Arrow array."""
    array = pa.array(text, pa.large_string(), from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _normalize_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert a named index to columns, and an unnamed text index to row names."""
    index_names = [
        name for name in frame.index.names if name is not None and name not in frame.columns
    ]
    table = frame.reset_index(index_names) if index_names else frame.copy(deep=False)
    if frame.index.names == [None] and not pd.api.types.is_numeric_dtype(frame.index):
        table.insert(0, "", frame.index, allow_duplicates=True)
    table.index = pd.RangeIndex(len(table))
    if has_header(table):
        table.columns = pd.Index([str(name).strip() for name in table.columns])
    table.attrs = {"source": "the data frame"}
    return table


def _read_workbook_text(path: PathLike, header_keys: Collection[str]) -> str:
    """Return the only sheet that contains a table, as tab-separated text."""
    name = os.fspath(path)
    content = io.BytesIO(read_bytes(path))
    try:
        with zipfile.ZipFile(content) as archive:
            xml_bytes = sum(member.file_size for member in archive.infolist())
        require_memory(_WORKBOOK_MEMORY_FACTOR * xml_bytes, f"Reading {name}", SIZE_ADVICE)
        sheets = pd.read_excel(
            content, sheet_name=None, header=None, dtype=str, na_filter=False, engine="openpyxl"
        )
    except InputError:
        raise
    except zipfile.BadZipFile, KeyError, OSError, ValueError, SyntaxError:
        raise InputError(f"{name} is not an .xlsx workbook. Save it as .xlsx or CSV.") from None
    data_sheets = {sheet_name: sheet for sheet_name, sheet in sheets.items() if not sheet.empty}
    sheets_with_header = {
        sheet_name: sheet
        for sheet_name, sheet in data_sheets.items()
        if any(
            normalize_column_name(cell) in header_keys
            for cell in sheet.head(SNIFF_ROW_COUNT).to_numpy().flat
        )
    }
    data_sheets = sheets_with_header or data_sheets
    if len(data_sheets) > 1:
        raise InputError(
            f"{name} has {len(data_sheets)} sheets with data: {quote_values(data_sheets)}. "
            "Save the one to use as a separate file."
        )
    return "".join(
        sheet.to_csv(sep="\t", header=False, index=False) for sheet in data_sheets.values()
    )
