"""Parse delimited text: detect the delimiter and the header, and split the cells."""

import csv
import io
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from popstrat_dask.exceptions import InputError, redact_credentials
from popstrat_dask.execution.memory import require_memory
from popstrat_dask.io.text import SIZE_ADVICE, TEXT_COPY_COUNT, iter_numbered_lines

MAX_COLUMNS = 100_000

DELIMITERS = "\t;,| "  # by preference; the space denotes any run of whitespace
SNIFF_ROW_COUNT = 40
# Peak memory per cell, besides its characters: Arrow's offsets, or a Python string in a list.
_ARROW_CELL_BYTES, _PYTHON_CELL_BYTES = 20, 120

# Under a delimiter that is only being tried, a whole line of a wide table is one field.
csv.field_size_limit(2**31 - 1)


class _Layout(NamedTuple):
    header: list[str] | None
    skip_line_count: int  # lines above the first data row
    column_count: int
    score: tuple[bool, int]  # of the delimiter; the highest is selected


def parse_table(
    text: str, source: str, header_keys: Collection[str] | None = (), delimiters: str = DELIMITERS
) -> pd.DataFrame:
    """Parse the `text` of the file `source` as `tables.read_table` does.

    `header_keys` is None for a format that never has a header.
    """
    first_lines = list(islice(_iter_nonempty_lines(text), SNIFF_ROW_COUNT))
    if not first_lines:
        raise InputError(f"{source} is empty.")
    candidates = [
        candidate
        for candidate in delimiters[1:]
        if any(candidate in line for _, line in first_lines)
    ]
    layouts = {
        candidate: _detect_layout(first_lines, candidate, header_keys)
        for candidate in (delimiters[0], *candidates)
    }
    delimiter = max(layouts, key=lambda candidate: layouts[candidate].score)
    layout = layouts[delimiter]
    if layout.column_count > MAX_COLUMNS:
        raise InputError(f"{source} has {layout.column_count} columns; the limit is {MAX_COLUMNS}.")
    _require_parse_memory(text, source, layout, _ARROW_CELL_BYTES)
    columns = _split_columns(text, source, delimiter, layout)
    table = _build_frame(columns, layout.header, source)
    table.attrs = {"source": redact_credentials(source), "delimiter": delimiter}
    return table


def normalize_column_name(name: object) -> str:
    """Return a column name in lower case and without punctuation: ``#IID`` as ``iid``."""
    return re.sub(r"[\W_]", "", str(name)).lower()


def _iter_nonempty_lines(text: str) -> Iterator[tuple[int, str]]:
    """Skip empty rows, and the ``##`` lines of which a .pvar may have thousands."""
    for number, line in iter_numbered_lines(text):
        if line.strip(DELIMITERS + '"\n') and not line.startswith("##"):
            yield number, line


def _collapse_whitespace(text: str) -> str:
    text = text.replace("\t", " ")
    while "  " in text:
        text = text.replace("  ", " ")
    return text.replace("\n ", "\n").replace(" \n", "\n").strip(" ")


def _detect_layout(
    first_lines: list[tuple[int, str]], delimiter: str, header_keys: Collection[str] | None
) -> _Layout:
    """Detect the header and the column count from `first_lines`, assuming `delimiter`."""
    lines = [_collapse_whitespace(line) if delimiter == " " else line for _, line in first_lines]
    rows = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines]
    data_indices = [i for i, row in enumerate(rows) if not row[0].startswith("#")] or [
        len(rows) - 1
    ]
    column_count = Counter(len(rows[i]) for i in reversed(data_indices)).most_common(1)[0][0]
    header_index = (
        None if header_keys is None else _find_header(rows, column_count, delimiter, header_keys)
    )
    has_known_header = header_index is not None
    if header_index is None and _is_row_name_header(
        rows[data_indices[0]], rows[data_indices[-1]], column_count
    ):
        header_index = data_indices[0]
    ragged_row_count = sum(
        len(rows[i]) != column_count
        for i in data_indices
        if header_index is None or i > header_index
    )
    # Any delimiter parses a file as one column, so that layout has the lowest score.
    score = (
        has_known_header and column_count > 1,
        -ragged_row_count if column_count > 1 else -len(rows),
    )
    if header_index is None:
        return _Layout(None, first_lines[data_indices[0]][0] - 1, column_count, score)
    return _Layout(rows[header_index], first_lines[header_index][0], column_count, score)


def _find_header(
    rows: list[list[str]], column_count: int, delimiter: str, header_keys: Collection[str]
) -> int | None:
    # R omits the name of its row-name column, and a line may have a trailing delimiter.
    if not header_keys:
        column_counts = (column_count, column_count - 1) if column_count > 2 else (column_count,)
        return next((i for i, row in enumerate(rows) if len(row) in column_counts), None)
    # A value that repeats in a column is data: PLINK derives the FID Sample from the ID Sample_1.
    cell_counts = Counter(
        indexed_cell for row in set(map(tuple, rows)) for indexed_cell in enumerate(row)
    )
    candidates = [
        i
        for i, row in enumerate(rows)
        if len(row) >= column_count - 1
        and not "".join(row[column_count + 1 :]).strip()
        and any(
            normalize_column_name(cell) in header_keys and cell_counts[j, cell] < 3
            for j, cell in enumerate(row)
        )
    ]
    if not candidates:
        return None
    if (
        delimiter != " "
        and column_count > 1
        and len(rows[candidates[0]]) == column_count
        and all(rows[candidates[0]][1:])
    ):
        return candidates[0]
    # A title such as "Sample list" also contains a header key. The header then follows closely.
    following = [
        i for i in candidates[1:] if i <= candidates[0] + 3 and rows[i] != rows[candidates[0]]
    ]
    return next(
        (i for i in following if len(rows[i]) == column_count and _is_text_row(rows[i])),
        candidates[0],
    )


def _is_row_name_header(first: list[str], last: list[str], column_count: int) -> bool:
    """Return whether `first` names all columns but the first, as R and pandas write a frame."""
    names = first[1:] if len(first) == column_count and not first[0].strip() else first
    is_unambiguous = column_count > 2 or names is not first
    return (
        is_unambiguous
        and len(names) == column_count - 1
        and _is_text_row(names)
        and bool(last[0].strip())
    )


def _is_text_row(row: list[str]) -> bool:
    return any(row) and not any(re.fullmatch(r"[-+\d.,eE]*\d|NA", cell.strip()) for cell in row)


def _require_parse_memory(text: str, source: str, layout: _Layout, cell_bytes: int) -> None:
    cell_count = text.count("\n") * layout.column_count
    byte_count = TEXT_COPY_COUNT * sys.getsizeof(text) + cell_bytes * cell_count
    require_memory(byte_count, f"Parsing the {cell_count:,} cells of {source}", SIZE_ADVICE)


def _split_columns(
    text: str, source: str, delimiter: str, layout: _Layout
) -> list[pa.ChunkedArray]:
    """Return the trimmed cells below the header, by column."""
    body = text[
        sum(len(line) for _, line in islice(iter_numbered_lines(text), layout.skip_line_count)) :
    ]
    body = _collapse_whitespace(body) if delimiter == " " else body
    names = [str(index) for index in range(layout.column_count)]
    schema = pa.schema(dict.fromkeys(names, pa.string()))
    try:
        cells = pyarrow.csv.read_csv(
            pa.BufferReader(body.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
            pyarrow.csv.ParseOptions(delimiter=delimiter),
            pyarrow.csv.ConvertOptions(column_types=schema, check_utf8=False),
        )
    except pa.ArrowInvalid:
        cells = None
    # Arrow is ten times faster than the csv module, but it fails on a ragged row, reads past
    # line ends after an unclosed quote, and ignores a quote that follows a space.
    if cells is None or (
        '"' in body and (len(cells) != body.strip("\n").count("\n") + 1 or f'{delimiter} "' in body)
    ):
        _require_parse_memory(text, source, layout, _PYTHON_CELL_BYTES)
        rows = list(_iter_validated_rows(body, source, delimiter, layout))
        cells = pa.table(
            [[row[i] for row in rows] for i in range(layout.column_count)], schema=schema
        )
    return [pc.utf8_trim_whitespace(column) for column in cells.columns]


def _iter_validated_rows(
    body: str, source: str, delimiter: str, layout: _Layout
) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        line_number = layout.skip_line_count + reader.line_num
        has_expected_length = (
            len(row) >= layout.column_count and not "".join(row[layout.column_count :]).strip()
        )
        if has_expected_length and not any(cell.count("\n") and delimiter in cell for cell in row):
            yield row
        elif has_expected_length:
            raise InputError(
                f"{source} has an unclosed quote above line {line_number}. Close or remove it."
            )
        elif "".join(row).strip() and not row[0].startswith("#"):
            raise InputError(
                f"Line {line_number} of {source} has {len(row)} fields where the "
                f"table has {layout.column_count}: {delimiter.join(row)[:80]!r}. "
                "Write NA for a missing value, quote text that contains the delimiter, and "
                "remove comments."
            )


def _build_frame(
    columns: list[pa.ChunkedArray], header: list[str] | None, source: str
) -> pd.DataFrame:
    """Build a frame named by `header`, without empty rows and empty unnamed columns."""
    is_nonempty = [pc.not_equal(column, "").to_numpy() for column in columns]
    is_nonempty_row = np.any(is_nonempty, axis=0)
    if not is_nonempty_row.any():
        raise InputError(f"{source} has no rows of data.")
    names = [cell.strip() for cell in header or []]
    if header and len(names) == len(columns) - 1 and is_nonempty[-1].any():
        names.insert(0, "")
    if any(names[len(columns) :]):
        raise InputError(
            f"The header of {source} has {len(names)} names for {len(columns)} columns."
        )
    names += [""] * (len(columns) - len(names))
    kept_indices = [i for i, cells in enumerate(is_nonempty) if names[i] or cells.any()]
    cells = pa.table({str(i): columns[i] for i in kept_indices})
    table = (cells if is_nonempty_row.all() else cells.filter(is_nonempty_row)).to_pandas(
        use_threads=False
    )
    table.columns = (
        pd.Index([names[i] for i in kept_indices]) if header else pd.RangeIndex(len(kept_indices))
    )
    return table
