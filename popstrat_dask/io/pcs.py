"""Principal components in the files of PLINK, GCTA and smartpca."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, TypeAlias, Union

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError, quote_values
from popstrat_dask.io.delimited import normalize_column_name, parse_table
from popstrat_dask.io.output import remove_stale_files, write_rows
from popstrat_dask.io.samples import (
    ID_COLUMN_KEYS,
    build_sample_frame,
    get_id_columns,
    label_samples,
)
from popstrat_dask.io.tables import TableLike, is_workbook, read_table
from popstrat_dask.io.text import append_suffix, file_exists, read_text
from popstrat_dask.io.values import parse_column
from popstrat_dask.storage.staging import write_atomically
from popstrat_dask.typing import PathLike

if TYPE_CHECKING:
    import xarray as xr

PcsLike: TypeAlias = Union[TableLike, "xr.Dataset"]
# The other files of a PCA's prefix, by the first bytes that identify them as this package's.
_SIDECAR_HEADERS = {
    ".pca.json": rb'\{\s*"version": \d+,.*"kind": "pca"',
    ".loadings.tsv": rb"variant_id\tchrom\tpos\tref\talt\talt_frequency\tPC1\b",
    ".tracy_widom.tsv": rb"pc\teigenvalue\tstatistic\teffective_markers\t",
}


def read_pcs(source: PcsLike, n_pcs: int | None = None) -> pd.DataFrame:
    """Read principal components.

    Parameters
    ----------
    source
        A PCA result; the ``.eigenvec`` of PLINK 1.9, PLINK 2 or GCTA, or its prefix; smartpca's
        ``.evec``; or any sample table with columns PC1, PC2 and so on.
    n_pcs
        The number of PCs to read. The default is all.

    Returns
    -------
    DataFrame
        ``iid``, ``fid`` where known, and ``PC1``, ``PC2``, ... as floats.
    """
    if n_pcs is not None and n_pcs < 0:
        raise InputError(f"n_pcs must be 0 or more, got {n_pcs}.")
    table = _read_pc_table(source)
    numbered_columns = [
        (int(match[2]), name)
        for name in table.columns
        if (match := re.fullmatch(r"(pc|ev)(\d+)(avg)?", normalize_column_name(name)))
    ]
    names = [name for _, name in sorted(numbered_columns)]
    if not names or sorted(number for number, _ in numbered_columns) != list(
        range(1, len(names) + 1)
    ):
        raise InputError(
            f"Expected columns PC1, PC2 and so on, each once, in {table.attrs['source']}, "
            f"got {quote_values(table.columns, 12)}."
        )
    if n_pcs is not None and n_pcs > len(names):
        raise InputError(
            f"n_pcs is {n_pcs}, but {table.attrs['source']} has {len(names)} PCs. Pass at most "
            f"{len(names)}."
        )
    pcs = {
        f"PC{i + 1}": parse_column(table[name], table).require_numbers()
        for i, name in enumerate(names[:n_pcs])
    }
    return pd.DataFrame({name: table[name] for name in get_id_columns(table)} | pcs)


def write_pcs(result: xr.Dataset, prefix: PathLike, *, keep_suffixes: Collection[str] = ()) -> None:
    """Write a PCA result as PLINK 2 does: ``PREFIX.eigenvec`` and ``PREFIX.eigenval``.

    The sidecar files of an earlier PCA at `prefix` are removed, except those with `keep_suffixes`.
    """
    table = read_pcs(result)
    id_names = {"fid": "#FID", "iid": "IID"} if "fid" in table else {"iid": "#IID"}
    table = table[[*id_names, *table.columns[len(id_names) :]]].rename(columns=id_names)
    values = pd.DataFrame({"eigenvalue": result["eigenvalue"].to_numpy()})
    with (
        write_atomically(f"{os.fspath(prefix)}.eigenval") as eigenval,
        write_atomically(f"{os.fspath(prefix)}.eigenvec") as eigenvec,
    ):
        write_rows(values, eigenval, header=False)
        write_rows(table, eigenvec, verbatim=True)
    stale_headers = {
        suffix: header for suffix, header in _SIDECAR_HEADERS.items() if suffix not in keep_suffixes
    }
    remove_stale_files(prefix, stale_headers)


def _read_pc_table(source: PcsLike) -> pd.DataFrame:
    if not isinstance(source, str | os.PathLike) and hasattr(source, "data_vars"):
        return _convert_dataset(source)
    if not isinstance(source, str | os.PathLike) or is_workbook(source):
        return label_samples(read_table(source, ID_COLUMN_KEYS), "PC")
    path = os.fspath(source)
    if not file_exists(path) and file_exists(eigenvec_path := append_suffix(path, ".eigenvec")):
        path = eigenvec_path
    text = read_text(path)
    if text[:1000].lstrip().startswith("#eigvals"):
        return label_samples(_label_smartpca_columns(parse_table(text, path, None)), "PC")
    return label_samples(parse_table(text, path, ID_COLUMN_KEYS), "PC")


def _label_smartpca_columns(evec: pd.DataFrame) -> pd.DataFrame:
    """Name the columns: ID, the PCs, and a population. From PLINK's files an ID is FID:IID."""
    ids = evec.iloc[:, 0].str.partition(":")
    columns = {"FID": ids[0], "IID": ids[2]} if (ids[1] == ":").all() else {"IID": evec.iloc[:, 0]}
    table = pd.DataFrame(columns | {f"PC{i}": evec.iloc[:, i] for i in range(1, evec.shape[1] - 1)})
    table.attrs = evec.attrs
    return table


def _convert_dataset(result: xr.Dataset) -> pd.DataFrame:
    if "sample_eigenvector" not in result or "sample_id" not in result:
        raise InputError(
            "Expected the result of pca(), with sample_eigenvector and sample_id, but the "
            f"dataset contains {quote_values(result.variables)}."
        )
    vectors = np.asarray(result["sample_eigenvector"].transpose("samples", "components"))
    pcs = pd.DataFrame(vectors, columns=[f"PC{i + 1}" for i in range(vectors.shape[1])])
    table = build_sample_frame(result).join(pcs)
    table.attrs = {"source": "the PCA result"}
    return table
