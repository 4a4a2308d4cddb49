"""SAIGE's sparse GRM: a Matrix Market file, and a file with one sample ID on each line."""

import io
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.text import file_exists, read_text
from popstrat_dask.storage.filesystems import split_query
from popstrat_dask.typing import Floats, Ints

_ID_SUFFIX = ".sampleIDs.txt"


class GrmPaths(NamedTuple):
    """The two files that SAIGE's createSparseGRM.R writes."""

    matrix: str
    sample_ids: str


def locate_files(path: str) -> GrmPaths | None:
    """Return both files given the path of either, or None if `path` is not a Matrix Market file."""
    path, query = split_query(path)
    match = re.fullmatch(rf"(.*\.mtx)(?:{re.escape(_ID_SUFFIX)}|(\.gz))?", path)
    if not match:
        return None
    paths = GrmPaths(match[1] + (match[2] or "") + query, match[1] + _ID_SUFFIX + query)
    for required_path in paths:
        if not file_exists(required_path):
            raise InputError(
                f"kinship expects SAIGE's sparse GRM in {paths.matrix} and its sample IDs in "
                f"{paths.sample_ids}, but {required_path} does not exist. Copy or rename the file."
            )
    return paths


def read_sample_ids(path: str) -> pd.DataFrame:
    """Read the samples in the order of the matrix. The file has no header and no FID."""
    lines = map(str.strip, read_text(path).split("\n"))
    return pd.DataFrame({"iid": list(filter(None, lines))}, dtype=str)


def read_entries(paths: GrmPaths, sample_count: int) -> tuple[Ints, Ints, Floats]:
    """Read the matrix as 0-based rows, columns and values of its lower triangle."""
    from scipy.io import mminfo, mmread

    content = read_text(paths.matrix).encode()
    try:
        row_count, column_count, _, layout, field, _ = mminfo(io.BytesIO(content))
        matrix = mmread(io.BytesIO(content), spmatrix=False)
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"Cannot parse {paths.matrix} as a Matrix Market file: {error} Write it again."
        ) from None
    if layout != "coordinate" or field not in ("real", "integer"):
        raise InputError(
            f"{paths.matrix} must have the Matrix Market type 'coordinate real', got "
            f"'{layout} {field}'. Pass the .sparseGRM.mtx file that SAIGE wrote."
        )
    if row_count != sample_count or column_count != sample_count:
        raise InputError(
            f"{paths.matrix} must have a row and a column for each of the {sample_count:,} IDs in "
            f"{paths.sample_ids}, got {row_count:,} x {column_count:,}. Pass files of one run."
        )
    indices = np.array(matrix.coords, np.int64)
    rows, columns = indices.max(axis=0), indices.min(axis=0)
    values = matrix.data.astype(float)
    order = np.lexsort((columns, rows))
    is_same_pair = (np.diff(rows[order]) == 0) & (np.diff(columns[order]) == 0)
    if (np.abs(np.diff(values[order]))[is_same_pair] > 1e-6).any():
        raise InputError(
            f"{paths.matrix} must be symmetric, but has two values for one pair of samples. "
            "Write it again."
        )
    return rows, columns, values
