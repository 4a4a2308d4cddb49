"""Sidecar files of a PCA: a record of the fit, and the loadings for projection."""

import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, Union

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.output import write_rows
from popstrat_dask.io.pcs import write_pcs
from popstrat_dask.io.records import read_record, write_record
from popstrat_dask.io.samples import build_sample_frame
from popstrat_dask.io.tables import read_table
from popstrat_dask.io.text import append_suffix, file_exists, read_text
from popstrat_dask.storage.staging import write_atomically
from popstrat_dask.typing import Floats, PathLike

if TYPE_CHECKING:
    import xarray as xr

VERSION = 1
LoadingsLike: TypeAlias = Union[PathLike, "xr.Dataset"]
SITE_COLUMNS = ["variant_id", "chrom", "pos", "ref", "alt", "alt_frequency"]
_LOADINGS_ADVICE = "Run `popstrat pca` with --loadings, or pca() with alleles=True."


class Loadings(NamedTuple):
    """The data needed to project a new sample onto existing PCs."""

    variants: pd.DataFrame  # `SITE_COLUMNS`
    values: Floats  # (m, k)
    components: pd.DataFrame  # from `build_component_table`


def build_component_table(result: "xr.Dataset") -> pd.DataFrame:
    """Return a row for each PC of a PCA result, with its eigenvalue and diagnostics."""
    names = [str(name) for name, array in result.items() if array.dims == ("components",)]
    columns = {name.removeprefix("component_"): result[name].to_numpy() for name in names}
    return pd.DataFrame({"pc": result["components"].to_numpy(), **columns})


def write_pca(
    result: "xr.Dataset", prefix: PathLike, *, tracy_widom: pd.DataFrame | None = None
) -> None:
    """Write a PCA result: PLINK's two files, ``PREFIX.pca.json`` and ``PREFIX.loadings.tsv``.

    The loadings are written if the result has its variants' alleles, and the table
    `tracy_widom` to ``PREFIX.tracy_widom.tsv``. Those of an earlier PCA at `prefix` are removed.
    """
    projected = build_sample_frame(result)[~result["sample_fitted"].to_numpy()]
    record = {
        **result.attrs,
        "loadings": "variant_ref" in result,
        "components": build_component_table(result).to_dict("records"),
        "projected": projected.to_dict("records"),
    }
    tables = {} if tracy_widom is None else {".tracy_widom.tsv": tracy_widom}
    if record["loadings"]:
        names = [f"PC{number}" for number in result["components"].to_numpy()]
        values = pd.DataFrame(result["variant_loading"].to_numpy(), columns=names)
        tables[".loadings.tsv"] = _build_variant_table(result).join(values)
    with ExitStack() as stack:
        path = stack.enter_context(write_atomically(f"{os.fspath(prefix)}.pca.json"))
        write_record(path, record, VERSION)
        for suffix, table in tables.items():
            write_rows(table, stack.enter_context(write_atomically(os.fspath(prefix) + suffix)))
        write_pcs(result, prefix, keep_suffixes=[".pca.json", *tables])


def read_loadings(source: LoadingsLike) -> Loadings:
    """Read the loadings of a PCA result, or of the prefix to which `write_pca` wrote one."""
    if not isinstance(source, str | os.PathLike):
        if "variant_loading" not in source or "variant_ref" not in source:
            raise InputError(f"These PCs lack their variants' alleles. {_LOADINGS_ADVICE}")
        _require_grm(source.attrs["settings"]["matrix"])
        values = source["variant_loading"].to_numpy()
        return Loadings(_build_variant_table(source), values, build_component_table(source))
    prefix = os.fspath(source)
    suffixes = (".loadings.tsv", ".pca.json", ".eigenvec")
    record_path = append_suffix(prefix, ".pca.json", replacing=suffixes)
    loadings_path = append_suffix(prefix, ".loadings.tsv", replacing=suffixes)
    if not file_exists(record_path) or not (record := read_record(record_path, VERSION)).get(
        "loadings"
    ):
        raise InputError(f"There are no saved loadings at {prefix}. {_LOADINGS_ADVICE}")
    try:
        matrix = record["settings"]["matrix"]
        components = pd.DataFrame(record["components"])
    except KeyError, TypeError, ValueError:
        raise InputError(f"{record_path} is damaged. {_LOADINGS_ADVICE}") from None
    _require_grm(matrix)
    table = read_table(loadings_path)
    try:
        variants = table[SITE_COLUMNS].astype({"pos": np.int64, "alt_frequency": float})
        values = table[[f"PC{number}" for number in components["pc"]]].to_numpy(np.float32)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{loadings_path} is damaged ({error}). {_LOADINGS_ADVICE}") from None
    if not np.allclose((values**2).sum(axis=0, dtype=float), 1, atol=1e-4):
        raise InputError(f"{loadings_path} has lost rows since it was written. {_LOADINGS_ADVICE}")
    return Loadings(variants, values, components)


def read_eigenvalues(pcs: Any, k: int) -> Floats:
    """Return the first `k` eigenvalues of a result or of a .eigenvec's sidecar file; else ones."""
    if hasattr(pcs, "data_vars") and "eigenvalue" in pcs:
        return np.asarray(pcs["eigenvalue"])[:k]
    if not isinstance(pcs, str | os.PathLike):
        return np.ones(k)
    path = append_suffix(pcs, ".eigenval", replacing=[".eigenvec"])
    if not file_exists(path):
        return np.ones(k)
    values = np.asarray(pd.to_numeric(read_text(path).split()[:k], errors="coerce"))
    if len(values) < k or not (values > 0).all():
        raise InputError(f"{path} must start with {k} positive eigenvalues, one for each PC.")
    return values


def _build_variant_table(result: "xr.Dataset") -> pd.DataFrame:
    chrom = result["contig_id"].to_numpy()[result["variant_contig"].to_numpy()]
    names = ("id", "position", "ref", "alt", "alt_frequency")
    ids, *columns = (result[f"variant_{name}"].to_numpy() for name in names)
    return pd.DataFrame(dict(zip(SITE_COLUMNS, [ids, chrom, *columns], strict=True)))


def _require_grm(matrix: str) -> None:
    if matrix != "grm":
        raise InputError(f"These PCs are of the {matrix} matrix. Projection needs --matrix grm.")
