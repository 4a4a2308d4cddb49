"""Atomic output of tab-separated tables, on a local disk or at an fsspec URL."""

import gzip
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
import orjson
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.tables import as_arrow
from popstrat_dask.storage.filesystems import resolve_location
from popstrat_dask.storage.staging import write_atomically
from popstrat_dask.typing import Floats, PathLike

_ROWS_PER_BATCH = 2**16
_HEADER_BYTES = 4096
_TEXT = pa.large_string()


def read_header(path: str) -> bytes:
    """Return the first bytes of the regular file at `path`, or none if it cannot be read."""
    filesystem, name = resolve_location(path)
    with suppress(OSError):
        if filesystem.isfile(name):
            return filesystem.cat_file(name, start=0, end=_HEADER_BYTES)
    return b""


def remove_stale_files(prefix: PathLike, header_patterns: Mapping[str, bytes]) -> None:
    """Remove the side files that an earlier run wrote at `prefix`.

    `header_patterns` maps each suffix to a regular expression for the first bytes of such a file.
    A file that does not match is the user's, and stays.
    """
    for suffix, pattern in header_patterns.items():
        path = os.fspath(prefix) + suffix
        if (header := read_header(path)) and re.match(pattern, header, re.DOTALL):
            filesystem, name = resolve_location(path)
            filesystem.rm_file(name)


def write_table(
    frames: pd.DataFrame | Iterable[pd.DataFrame],
    path: PathLike,
    *,
    header: bool = True,
    verbatim: bool = False,
) -> None:
    """Write a frame, or a stream of frames with the same columns, as tab-separated text.

    Numbers keep all their digits and missing values are ``NA``. A name ending in ``.gz`` is
    compressed. Text that contains a tab, a line break or a quote is quoted, and text that a
    spreadsheet would run as a formula gets a leading apostrophe.

    Parameters
    ----------
    header
        Whether to write the column names.
    verbatim
        Write text exactly as it is, for files whose IDs other programs match.
    """
    with write_atomically(path) as temporary_path:
        write_rows(frames, temporary_path, header=header, verbatim=verbatim)


def write_rows(
    frames: pd.DataFrame | Iterable[pd.DataFrame],
    temporary_path: Path,
    *,
    header: bool = True,
    verbatim: bool = False,
) -> None:
    """Write as `write_table` does, to a path that `write_atomically` has yielded."""
    # gzip's default level would take several times longer than the formatting.
    compress = (
        partial(gzip.GzipFile, "", "wb", 2, mtime=0)
        if temporary_path.suffix == ".gz"
        else nullcontext
    )
    with open(temporary_path, "wb") as raw_file, compress(raw_file) as file:
        columns = None
        for frame in [frames] if isinstance(frames, pd.DataFrame) else frames:
            if columns is None:
                columns = frame.columns
                if header:
                    file.write(_format_rows(pd.DataFrame([columns.astype(str)]), verbatim))
            elif not frame.columns.equals(columns):
                raise ValueError(f"Columns changed from {list(columns)} to {list(frame.columns)}")
            for start in range(0, len(frame), _ROWS_PER_BATCH):
                file.write(_format_rows(frame.iloc[start : start + _ROWS_PER_BATCH], verbatim))


def _format_rows(frame: pd.DataFrame, verbatim: bool) -> pa.Buffer:
    """Return the rows of `frame` as UTF-8 lines."""
    cells = [_format_column(column, verbatim).fill_null("NA") for _, column in frame.items()]
    cells[-1] = _concatenate_text(cells[-1], "\n")
    lines = pc.binary_join_element_wise(*cells, pa.scalar("\t", _TEXT))
    # An Arrow array keeps its strings end to end in its last buffer.
    return lines.buffers()[-1][: pc.sum(pc.binary_length(lines)).as_py()]


def _format_column(column: pd.Series, verbatim: bool) -> pa.Array:
    if column.dtype in (np.float32, np.float64):
        return _format_floats(np.ascontiguousarray(column))
    if column.dtype.kind in "biuf":
        return pa.array(column.array, from_pandas=True).cast(_TEXT)
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes = column.cat.codes.to_numpy()
        levels = _format_column(column.cat.categories.to_series(), verbatim)
        return levels.take(pa.array(codes, mask=codes < 0))
    text = as_arrow(column.astype("string"))
    characters = text.buffers()[-1].to_pybytes()  # far faster to search than cell by cell
    if not any(character in characters for character in b'-+=@"\t\n\r'):
        return text
    special_pattern = r"[\t\n\r]" if verbatim else r'^ *[-+=@]|[\t\n\r"]'
    if not pc.any(is_special := pc.match_substring_regex(text, special_pattern)).as_py():
        return text
    if verbatim:
        raise InputError(
            f"{text.filter(is_special)[0].as_py()!r} contains a tab or a line break, which this "
            "file format cannot store. Rename it."
        )
    is_formula = pc.and_not(
        pc.match_substring_regex(text, r"^\s*[-+=@]"),
        pc.match_substring_regex(text, r"^[-+][0-9.]*([eE][-+]?[0-9]+)?$"),  # numbers, and strands
    )
    text = pc.if_else(is_formula, _concatenate_text("'", text), text)
    quoted = _concatenate_text('"', pc.replace_substring(text, '"', '""'), '"')
    return pc.if_else(pc.match_substring_regex(text, r'[\t\n\r"]'), quoted, text)


def _format_floats(values: Floats) -> pa.Array:
    """Return each number's shortest digits, in little over half the time of Arrow's cast."""
    json_numbers = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
    cells = pc.split_pattern(pa.array([json_numbers], pa.large_binary()), ",").values.view(_TEXT)
    if (is_finite := np.isfinite(values)).all():
        return cells[: len(values)]
    return pc.if_else(is_finite, cells, pa.array(values, mask=~np.isinf(values)).cast(_TEXT))


def _concatenate_text(*operands: pa.Array | str) -> pa.Array:
    arguments = [
        pa.scalar(item, _TEXT) if isinstance(item, str) else item for item in (*operands, "")
    ]
    return pc.binary_join_element_wise(*arguments)
