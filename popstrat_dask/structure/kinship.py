"""Similarity between samples: the GRM, the covariance, IBS and KING-robust kinship."""

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from popstrat_dask.exceptions import InputError, require_choice
from popstrat_dask.genotypes.cohort import Cohort, CohortLike, open_cohort
from popstrat_dask.genotypes.filters import Filters
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.io import gcta
from popstrat_dask.io.collisions import validate_output
from popstrat_dask.io.kinship_zarr import open_zarr, write_zarr
from popstrat_dask.io.samples import build_sample_frame
from popstrat_dask.io.suffixes import GCTA_SUFFIXES
from popstrat_dask.results.run_summary import Account
from popstrat_dask.storage.filesystems import is_url
from popstrat_dask.structure.pair_sums import MATRICES
from popstrat_dask.structure.similarity import (
    compute_similarity_with_counts,
    get_tile_size,
    require_matrix_memory,
    require_tile_memory,
    stream_tiles,
)
from popstrat_dask.typing import PathLike

if TYPE_CHECKING:
    import xarray as xr


def kinship(
    cohort: CohortLike,
    *,
    matrix: str = "grm",
    n_variants: int | None = None,
    out: PathLike | None = None,
    seed: int = 0,
    **filters: Unpack[Filters],
) -> "xr.Dataset":
    """Compare every pair of samples, by default over the common autosomal variants, unpruned.

    Parameters
    ----------
    matrix
        "grm": the mean product of standardised genotypes. "cov": their covariance. "ibs": the
        fraction of alleles identical by state. "king": KING-robust kinship. Each is computed over
        the variants called in both samples.
    n_variants
        Use a seeded random subset of this many variants.
    out
        Also write the matrix, as `write_kinship` does. With a name that ends in ``.zarr`` it is
        never loaded into memory, and the result is a lazy view of that store.

    Returns
    -------
    Dataset
        `similarity` (float32) and `n_variants`, both ``(samples, samples_2)``.

    Raises
    ------
    InputError
        If the matrix does not fit in memory, or two samples have no call in common.
    """
    import xarray as xr

    if out is not None and _is_zarr_path(out):
        write_kinship(cohort, out, matrix=matrix, n_variants=n_variants, seed=seed, **filters)
        return open_zarr(out)
    if out is not None:
        validate_output("out", out, {"cohort": cohort, **filters}, GCTA_SUFFIXES)
    require_choice("matrix", matrix, MATRICES)
    selected_cohort = open_cohort(cohort).select(**filters)
    require_matrix_memory(selected_cohort.n_samples, matrix)
    selection, attrs = _select_with_attrs(selected_cohort, matrix, n_variants, seed)
    similarity, counts = compute_similarity_with_counts(selection, matrix)
    dims = ("samples", "samples_2")
    result = xr.Dataset(
        {"similarity": (dims, similarity), "n_variants": (dims, counts)},
        coords=selection.sample_coords(),
        attrs=attrs,
    )
    if out is not None:
        write_gcta(result, out)
    return result


def write_kinship(
    cohort: CohortLike,
    out: PathLike,
    *,
    matrix: str = "grm",
    n_variants: int | None = None,
    seed: int = 0,
    **filters: Unpack[Filters],
) -> Account:
    """Write the matrix of `kinship` one tile at a time, and return the run summary.

    `out` is the prefix of GCTA's files, or a new Zarr store if it ends in ``.zarr``.
    """
    validate_output("out", out, {"cohort": cohort, **filters}, GCTA_SUFFIXES)
    require_choice("matrix", matrix, MATRICES)
    selected_cohort = open_cohort(cohort).select(**filters)
    sample_count = selected_cohort.n_samples
    if not is_url(out):
        free_bytes = shutil.disk_usage(Path(out).expanduser().parent).free
        if (file_bytes := 4 * sample_count**2) > free_bytes:
            raise InputError(
                f"The matrix of {sample_count:,} samples needs {file_bytes / 2**30:,.1f} GiB on "
                f"disk, and {free_bytes / 2**30:,.1f} GiB are free. Use --sparse to store only "
                "close relatives."
            )
    # `write_dense` references two rows of adjacent tiles, at up to 8 bytes for each pair.
    buffer_bytes = (
        16 * min(sample_count, get_tile_size()) * min(sample_count, gcta.COLUMNS_PER_WRITE)
    )
    require_tile_memory(sample_count, matrix, buffer_bytes=buffer_bytes)
    selection, attrs = _select_with_attrs(selected_cohort, matrix, n_variants, seed)
    require_tile_memory(sample_count, matrix, selection, buffer_bytes)
    if _is_zarr_path(out):
        write_zarr(out, selection.sample_coords(), stream_tiles(selection, matrix), attrs)
    else:
        gcta.write_dense(out, selection.samples, stream_tiles(selection, matrix), attrs)
    return Account.from_entries(selection.summary_entries | {"matrix": matrix})


def write_gcta(result: "xr.Dataset", prefix: PathLike) -> None:
    """Write a result of `kinship` or `sparse_kinship` in GCTA's format."""
    samples = build_sample_frame(result)
    if "similarity" not in result:
        entries = result[["pair_row", "pair_column", "pair_similarity"]].to_dataframe()
        gcta.write_sparse(prefix, samples, entries, result.attrs)
        return
    rows = slice(0, len(samples))
    arrays = (np.asarray(result[name]) for name in ("similarity", "n_variants"))
    gcta.write_dense(prefix, samples, [gcta.Tile(rows, rows, *arrays)], result.attrs)


def select_markers(
    cohort: CohortLike, n_variants: int | None, seed: int, filters: Filters
) -> Selection:
    """Select the variants on which samples are compared: by default the common autosomal ones."""
    selection = (
        open_cohort(cohort).select(**filters).resolve_selection("common", autosomes_only=True)
    )
    return selection.draw_subset(n_variants, seed)


def _select_with_attrs(
    cohort: Cohort, matrix: str, n_variants: int | None, seed: int
) -> tuple[Selection, dict[str, Any]]:
    selection = select_markers(cohort, n_variants, seed, {})
    classes = ",".join(sorted(cohort.rules.classes or ["common"]))
    settings = {"matrix": matrix, "maf_class": classes, "n_variants": n_variants, "seed": seed}
    summary = Account.from_entries(selection.summary_entries | {"matrix": matrix}).to_attrs()
    return selection, {"kind": "kinship", "matrix": matrix, **summary, "settings": settings}


def _is_zarr_path(out: PathLike) -> bool:
    return os.fspath(out).rstrip("/").endswith(".zarr")
