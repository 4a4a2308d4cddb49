"""GCTA's relationship matrices, dense and sparse, and their JSON sidecar file."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.delimited import parse_table
from popstrat_dask.io.output import read_header, remove_stale_files, write_rows
from popstrat_dask.io.records import write_record
from popstrat_dask.io.samples import get_id_columns, read_sample_table
from popstrat_dask.io.suffixes import GCTA_SUFFIXES
from popstrat_dask.io.text import read_bytes, read_text
from popstrat_dask.io.values import parse_matrix
from popstrat_dask.storage.filesystems import is_url
from popstrat_dask.storage.permissions import copy_permissions
from popstrat_dask.storage.staging import write_atomically
from popstrat_dask.typing import Floats, Ints, PathLike

VERSION = 1
SUFFIXES = GCTA_SUFFIXES
COLUMNS_PER_WRITE = 8_192  # per write: long row segments are written faster than short ones
_RECORD_HEADER = rb'\{\s*"version": \d+,.*?"matrix": "(?P<matrix>\w+)"'


class Tile(NamedTuple):
    """A block of a similarity matrix, with the number of variants used for each entry."""

    rows: slice
    columns: slice
    similarity: Floats
    n_variants: Ints


def write_dense(
    prefix: PathLike, samples: pd.DataFrame, tiles: Iterable[Tile], record: Mapping[str, Any]
) -> None:
    """Write the lower triangle as float32, from `tiles` ordered by row, then by column."""
    with (
        _stage_files(prefix, samples, record, ".grm.bin", ".grm.N.bin") as (value_path, count_path),
        value_path.open("wb") as value_file,
        count_path.open("wb") as count_file,
    ):
        for _, adjacent_tiles in groupby(
            tiles, lambda tile: (tile.rows, tile.columns.start // COLUMNS_PER_WRITE)
        ):
            rows, columns, similarity, n_variants = zip(*adjacent_tiles, strict=True)
            _write_tile_rows(value_file, rows[0].start, columns[0].start, similarity)
            _write_tile_rows(count_file, rows[0].start, columns[0].start, n_variants)


def _write_tile_rows(
    file: BinaryIO, first_row: int, first_column: int, blocks: Sequence[Floats]
) -> None:
    end = -1
    for row, segments in enumerate(zip(*blocks, strict=True), first_row):
        values = np.concatenate(segments, dtype="<f4", casting="unsafe")[: row + 1 - first_column]
        if (start := 4 * (row * (row + 1) // 2 + first_column)) != end:  # a seek flushes the buffer
            file.seek(start)
        end = start + file.write(values.data)


def write_sparse(
    prefix: PathLike, samples: pd.DataFrame, entries: pd.DataFrame, record: Mapping[str, Any]
) -> None:
    """Write `entries`: the 0-based row and column, and the value."""
    with _stage_files(prefix, samples, record, ".grm.sp") as (path,):
        write_rows(entries, path, header=False)


@contextmanager
def _stage_files(
    prefix: PathLike, samples: pd.DataFrame, record: Mapping[str, Any], *suffixes: str
) -> Iterator[list[Path]]:
    stale_suffixes = _list_previous_suffixes(prefix) - set(suffixes)
    with ExitStack() as stack:
        id_path, record_path, *paths = (
            stack.enter_context(write_atomically(f"{os.fspath(prefix)}{suffix}"))
            for suffix in (".grm.id", ".grm.json", *suffixes)
        )
        table = pd.DataFrame({"fid": samples.get("fid", "0"), "iid": samples["iid"]})
        write_rows(table, id_path, header=False, verbatim=True)
        write_record(record_path, record, VERSION)
        yield paths
        # A private matrix stays private when it changes between dense and sparse.
        previous_suffix = ".grm.sp" if ".grm.sp" in stale_suffixes else ".grm.bin"
        previous_file = Path(f"{os.fspath(prefix)}{previous_suffix}").expanduser()
        if stale_suffixes and previous_file.is_file():
            for path in paths:
                copy_permissions(previous_file, path)
    remove_stale_files(prefix, dict.fromkeys(stale_suffixes, b""))


def _list_previous_suffixes(prefix: PathLike) -> set[str]:
    """Return the suffixes of the matrix that the record at `prefix` describes, if there is one.

    The matrix files have no header, and without a record they may be another program's.
    """
    match = re.match(_RECORD_HEADER, read_header(f"{os.fspath(prefix)}.grm.json"), re.DOTALL)
    if match is None:
        return set()
    return {".grm.sp"} if match["matrix"] == b"sparse" else {".grm.bin", ".grm.N.bin"}


def read_ids(path: str) -> pd.DataFrame:
    """Read the samples of a matrix, in its order."""
    table = read_sample_table(path)
    return table[get_id_columns(table)]


def read_triangle(path: str, sample_count: int) -> Floats:
    """Memory-map a `.grm.bin`: entry (i, j), j <= i, is at i(i + 1)/2 + j."""
    remote_content = read_bytes(path) if is_url(path) else None
    size = os.path.getsize(path) if remote_content is None else len(remote_content)
    expected_size = 2 * sample_count * (sample_count + 1)
    if size != expected_size:
        raise InputError(
            f"{path} has {size:,} bytes, but the {sample_count:,} samples of its .grm.id need "
            f"{expected_size:,}. It is truncated, or belongs to other samples."
        )
    return (
        np.memmap(path, "<f4", "r")
        if remote_content is None
        else np.frombuffer(remote_content, "<f4")
    )


def read_entries(path: str, sample_count: int) -> tuple[Ints, Ints, Floats]:
    """Read a `.grm.sp` as rows, columns and values of the lower triangle."""
    numbers = parse_matrix(parse_table(read_text(path), path, None))
    if numbers.shape[1] != 3 or not np.isin(numbers[:, :2], np.arange(sample_count)).all():
        raise InputError(
            f"Each line of {path} must contain a row, a column and a value, with rows and columns "
            f"from 0 to {sample_count - 1} for the samples of its .grm.id."
        )
    indices = numbers[:, :2].astype(np.int64)
    return indices.max(axis=1), indices.min(axis=1), numbers[:, 2]
