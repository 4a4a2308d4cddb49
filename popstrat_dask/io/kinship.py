"""Read kinship matrices from files, frames and results."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError, quote_values
from popstrat_dask.execution.memory import require_memory
from popstrat_dask.io import gcta, saige_grm
from popstrat_dask.io.delimited import parse_table
from popstrat_dask.io.kinship_zarr import open_zarr
from popstrat_dask.io.records import read_record
from popstrat_dask.io.samples import build_sample_frame
from popstrat_dask.io.tables import read_table
from popstrat_dask.io.text import append_suffix, file_exists, read_text
from popstrat_dask.io.values import parse_matrix
from popstrat_dask.storage.filesystems import is_url, strip_query, strip_signature
from popstrat_dask.typing import Floats, Ints, PathLike

if TYPE_CHECKING:
    import xarray as xr

KinshipLike: TypeAlias = Union["Kinship", PathLike, pd.DataFrame, "xr.Dataset", "xr.DataArray"]


@dataclass(frozen=True, eq=False)
class Kinship:
    """A kinship matrix for a mixed model. `take` reads only the requested samples.

    Attributes
    ----------
    samples
        `iid`, and `fid` where known, in the matrix's order.
    kind
        "grm", "cov", "ibs", "sparse" (twice the kinship of close relatives), or "unknown".
    """

    samples: pd.DataFrame
    kind: str
    sparse: bool
    read: Callable[[Ints], Any]
    settings: dict[str, Any] = field(default_factory=dict)

    def take(self, rows: Ints) -> Any:
        """Return the float64 submatrix at `rows`: an ndarray, or a `csr_array` if sparse."""
        if not self.sparse:
            description = f"A dense kinship matrix of {len(rows):,} samples"
            require_memory(
                12 * len(rows) ** 2, description, "Use `popstrat kinship --sparse` with PCs."
            )
        matrix = self.read(np.asarray(rows, np.int64)).astype(np.float64, copy=False)
        if not np.isfinite(matrix.data if self.sparse else matrix).all():
            raise InputError("The kinship matrix has entries that are missing or not numbers.")
        diagonal = matrix.diagonal()
        if (diagonal <= 0).any():
            invalid_ids = self.samples["iid"].iloc[np.asarray(rows)[diagonal <= 0]]
            raise InputError(
                "The kinship matrix has no positive diagonal entry for "
                f"{quote_values(invalid_ids)}. Pass similarities, not distances, and include the "
                "diagonal."
            )
        if len(diagonal) > 1 and (diagonal == 0.5).all() and matrix.min() < 0:
            raise _create_king_error()
        return matrix


def read_kinship(source: KinshipLike) -> Kinship:
    """Open a kinship matrix for a mixed model.

    Parameters
    ----------
    source
        The result of `kinship` or `sparse_kinship`; the prefix of GCTA's files, dense or sparse,
        or one of them; SAIGE's sparse GRM, ``NAME.mtx`` beside ``NAME.mtx.sampleIDs.txt``;
        a Zarr store from `write_kinship`; a square text matrix with its samples in
        ``NAME.id``, as PLINK writes; or a square table or frame with IDs on both sides.

    Raises
    ------
    InputError
        If the matrix is KING's, which is not a covariance, or is not square and symmetric.
    """
    if isinstance(source, Kinship):
        return source
    if isinstance(source, pd.DataFrame):
        return _convert_table(source, "The kinship matrix")
    if hasattr(source, "data_vars"):
        return _convert_dataset(source)
    if hasattr(source, "to_pandas"):
        return _convert_array(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"A kinship matrix needs its samples' IDs, which a {type(source).__name__} lacks. "
            "Pass pandas.DataFrame(matrix, index=ids, columns=ids)."
        )
    return _read_files(os.fspath(source) if is_url(source) else os.path.expanduser(source))


def _read_files(location: str) -> Kinship:
    path = strip_query(location)
    if path == location and file_exists(f"{path.rstrip('/')}/.zgroup"):
        return _convert_dataset(open_zarr(location))
    if paths := saige_grm.locate_files(location):
        samples = saige_grm.read_sample_ids(paths.sample_ids)
        return _build_sparse(samples, *saige_grm.read_entries(paths, len(samples)), "sparse", {})
    suffix = next((suffix for suffix in gcta.SUFFIXES if path.endswith(suffix)), "")
    prefix = append_suffix(location, "", replacing=[suffix])
    grm_id_path = append_suffix(prefix, ".grm.id")
    sidecar_exists = file_exists if suffix else _optional_sidecar_exists
    if sidecar_exists(grm_id_path):
        return _read_gcta(prefix, suffix)
    if suffix and file_exists(append_suffix(location, ".grm.id")):
        return _read_gcta(location, "")
    if suffix == ".grm.bin" or not file_exists(location):
        raise InputError(
            f"There is no kinship matrix at {location}: expected {grm_id_path} "
            "with a .grm.bin or .grm.sp beside it, from `popstrat kinship` or GCTA."
        )
    if path.endswith(".king"):
        raise _create_king_error()
    if not _optional_sidecar_exists(id_path := append_suffix(location, ".id")):
        return _convert_table(read_table(location), location)
    samples = gcta.read_ids(id_path)
    table = parse_table(read_text(location), location, None)
    if table.shape != (len(samples),) * 2:
        raise InputError(
            f"{location} must be a square matrix with a row for each of the {len(samples):,} "
            f"IDs in {id_path}, got shape {table.shape}. Pass files of one run."
        )
    return _build_dense(samples, parse_matrix(table), location)


def _optional_sidecar_exists(location: str) -> bool:
    """Return whether a sidecar file exists. Probing with another file's signature can fail."""
    return strip_signature(location) == location and file_exists(location)


def _read_gcta(prefix: str, suffix: str) -> Kinship:
    id_path, record_path, dense_path, sparse_path = (
        append_suffix(prefix, f".grm.{extension}") for extension in ("id", "json", "bin", "sp")
    )
    samples = gcta.read_ids(id_path)
    record = read_record(record_path, gcta.VERSION) if file_exists(record_path) else {}
    kind = _get_matrix_kind(record)
    settings = record.get("settings", {})
    # A prefix may have been written both dense and sparse. The record describes the later matrix.
    is_sparse = kind == "sparse" if record else not file_exists(dense_path)
    if suffix in (".grm.sp", ".grm.bin") and is_sparse != (suffix == ".grm.sp"):
        if record:
            raise InputError(
                f"{append_suffix(prefix, suffix)} is a stale file of an earlier matrix. "
                "Pass the prefix, or recompute the matrix."
            )
        is_sparse = not is_sparse
    matrix_path = sparse_path if is_sparse else dense_path
    if not file_exists(matrix_path):
        raise InputError(f"There is no {dense_path} or .grm.sp for the samples in {id_path}.")
    if is_sparse:
        return _build_sparse(samples, *gcta.read_entries(matrix_path, len(samples)), kind, settings)
    triangle = gcta.read_triangle(matrix_path, len(samples))

    def read_submatrix(rows: Ints) -> Floats:
        matrix = np.empty((len(rows), len(rows)))
        row_offsets = rows * (rows + 1) // 2
        for index, row in enumerate(rows):
            matrix[index] = triangle[
                np.where(rows <= row, row_offsets[index] + rows, row_offsets + row)
            ]
        return matrix

    return Kinship(samples, kind, False, read_submatrix, settings)


def _convert_array(array: Any) -> Kinship:
    if "sample_id" in array.coords:
        return _convert_dataset(array.to_dataset(name="similarity"))
    return _convert_table(array.to_pandas(), "The kinship matrix")


def _convert_dataset(result: Any) -> Kinship:
    if "sample_id" not in result or not {"similarity", "pair_similarity"} & set(result):
        raise InputError(f"Expected the result of kinship(), got {quote_values(result.variables)}.")
    kind = _get_matrix_kind(result.attrs)
    settings = result.attrs.get("settings", {})
    samples = build_sample_frame(result)
    if "similarity" not in result:
        names = ("pair_row", "pair_column", "pair_similarity")
        rows, columns, values = (result[name].to_numpy() for name in names)
        return _build_sparse(samples, rows, columns, values, kind, settings)
    matrix = result["similarity"].variable
    if matrix.shape != (len(samples),) * 2:
        raise InputError(f"The kinship matrix has shape {matrix.shape}. Subset both dimensions.")
    return Kinship(samples, kind, False, lambda rows: matrix[rows, rows].to_numpy(), settings)


def _build_sparse(
    samples: pd.DataFrame, rows: Ints, columns: Ints, values: Floats, kind: str, settings: Any
) -> Kinship:
    from scipy.sparse import csr_array, tril

    sample_count = len(samples)
    _, unique_indices = np.unique(
        rows * sample_count + columns, return_index=True
    )  # both triangles may be listed
    lower = csr_array(
        (values[unique_indices], (rows[unique_indices], columns[unique_indices])),
        shape=(sample_count, sample_count),
    )
    matrix = csr_array(lower + tril(lower, -1).T)
    return Kinship(samples, kind, True, lambda indices: matrix[indices][:, indices], settings)


def _convert_table(table: pd.DataFrame, source: str) -> Kinship:
    if table.shape[1] == len(table) + 1:
        table = table.set_index(table.columns[0])
    elif isinstance(table.index, pd.RangeIndex) and table.shape[1] == len(table):
        table = table.set_axis(table.columns)
    table = table.copy(deep=False)
    table.attrs = table.attrs | {"source": source}
    row_ids, column_ids = table.index.astype(str), table.columns.astype(str)
    if not row_ids.is_unique or sorted(row_ids) != sorted(column_ids):
        raise InputError(
            f"{source} must be square, with each sample ID once as a row name and once as a column "
            f"name, got {len(column_ids)} columns ({quote_values(column_ids, 3)}) and "
            f"{len(row_ids)} rows ({quote_values(row_ids, 3)}). For a matrix without names, list "
            "the IDs in a file with the additional suffix .id."
        )
    matrix = parse_matrix(table)[:, column_ids.get_indexer(row_ids)]
    return _build_dense(pd.DataFrame({"iid": row_ids}), matrix, source)


def _build_dense(samples: pd.DataFrame, matrix: Floats, source: str) -> Kinship:
    if not np.allclose(matrix, matrix.T, rtol=1e-4, atol=1e-6, equal_nan=True):
        raise InputError(
            f"{source} is not symmetric. Pass both triangles, in the same sample order."
        )
    return Kinship(samples, "unknown", False, lambda rows: matrix[np.ix_(rows, rows)])


def _get_matrix_kind(record: Mapping[str, Any]) -> str:
    if record.get("matrix") == "king":
        raise _create_king_error()
    return record.get("matrix", "unknown")


def _create_king_error() -> InputError:
    return InputError(
        "This is a KING matrix: it identifies relatives, but is not a covariance for a mixed "
        "model. Use `popstrat kinship` with --matrix grm, --matrix ibs or --sparse."
    )
