"""Results as variables of the sgkit dataset that they were computed from."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from popstrat_dask.exceptions import InputError, quote_values
from popstrat_dask.genotypes.packing import count_alt_alleles, label_variants, number_alleles
from popstrat_dask.genotypes.partitions import convert_to_text
from popstrat_dask.io.contigs import ContigKind, classify_contigs
from popstrat_dask.io.gwas_ssf import format_chromosome_names, format_variant_ids
from popstrat_dask.io.samples import build_sample_frame, match_samples
from popstrat_dask.report.kinds import Result, get_kind
from popstrat_dask.typing import Ints

_KEY = ["chrom", "pos", "ref", "alt", "variant_id"]
_GWAS_KEY = ["chromosome", "base_pair_location", "other_allele", "effect_allele", "variant_id"]
_LABEL_VARIABLES = {
    *("sample_id", "sample_family_id", "contig_id", "variant_index", "variant_site"),
    *("variant_contig", "variant_position", "variant_id", "variant_ref", "variant_alt"),
}
_VARIANT_MISMATCH_MESSAGE = (
    "The result's variants are not those of this dataset. Add it to the dataset that it was "
    "computed from, and select variants afterwards."
)


def to_sgkit(dataset: xr.Dataset, result: Result, *, name: str | None = None) -> xr.Dataset:
    """Return `dataset` with the values of `result` as new variables. `dataset` is not modified.

    Samples are matched by ID. Samples and variants that the result lacks get NaN, False or "".
    If the dataset has multi-allelic sites, values for variants have a dimension `alt_alleles`.

    Parameters
    ----------
    dataset
        The dataset, or the opened store, that the result was computed from.
    name
        Inserted into the name of each new variable, so that several results can coexist:
        ``variant_NAME_p_value``. By default the result's kind. An earlier result of the same
        name is replaced.
    """
    get_kind(result)
    name = name or result.attrs["kind"]
    if isinstance(result, pd.DataFrame):
        arrays, rows = _convert_table(dataset, result)
    else:
        arrays, rows = result, _find_variant_rows(dataset, result)
    indexers = {}
    if "samples" in arrays.dims:
        sample_indexer = match_samples(
            build_sample_frame(dataset), build_sample_frame(arrays), "the result"
        )[0]
        indexers = {"samples": sample_indexer, "samples_2": sample_indexer}
    if rows is not None:
        indexers["variants"] = _build_site_indexer(dataset, rows)
    added = {
        _format_variable_name(str(old_name), name): _align_variable(variable, indexers, name)
        for old_name, variable in arrays.variables.items()
        if old_name not in _LABEL_VARIABLES
    }
    previous_names = [
        old_name
        for old_name in dataset.variables
        if dataset[old_name].attrs.get("popstrat") == name
    ]
    remaining = dataset.drop_vars(previous_names)
    if conflicts := [new_name for new_name in added if new_name in remaining.variables]:
        raise InputError(
            f"dataset already has {quote_values(conflicts)}. Pass a name other than {name!r}."
        )
    return remaining.assign(added)


def _list_variants(dataset: xr.Dataset) -> pd.DataFrame:
    """List the dataset's variants, one for each ALT allele, reading no genotype."""
    alleles = convert_to_text(dataset["variant_allele"].variable)
    site, allele = number_alleles(count_alt_alleles(alleles))
    ids = convert_to_text(dataset["variant_id"].variable) if "variant_id" in dataset else None
    table = label_variants(alleles, ids).to_pandas().assign(site=site, allele=allele)
    contig, pos = (dataset[f"variant_{key}"].to_numpy()[site] for key in ("contig", "position"))
    return table.assign(chrom=convert_to_text(dataset["contig_id"].variable)[contig], pos=pos)


def _build_x_aliases(dataset: xr.Dataset) -> dict[str, str]:
    """Map X and its pseudoautosomal contigs to "X". Results label them as one chromosome."""
    contigs = convert_to_text(dataset["contig_id"].variable)
    kinds = classify_contigs(contigs, has_human_codes=True)
    return dict.fromkeys(contigs[np.isin(kinds, [ContigKind.X, ContigKind.PAR])], "X")


def _find_variant_rows(dataset: xr.Dataset, result: xr.Dataset) -> Ints | None:
    """Return the rows of `result`'s variants in `_list_variants`, validating their coordinates."""
    if "variant_index" not in result:
        return None
    rows = result["variant_index"].to_numpy()
    expected = _list_variants(dataset).reindex(rows)
    x_aliases = _build_x_aliases(dataset)
    expected["chrom"] = expected["chrom"].replace(x_aliases)
    chrom = pd.Series(result["contig_id"]).replace(x_aliases).to_numpy()[result["variant_contig"]]
    actual = {"chrom": chrom, "pos": result["variant_position"], "site": result["variant_site"]}
    if not all(np.array_equal(expected[key], values) for key, values in actual.items()):
        raise InputError(_VARIANT_MISMATCH_MESSAGE)
    return rows


def _convert_table(dataset: xr.Dataset, table: pd.DataFrame) -> tuple[xr.Dataset, Ints | None]:
    """Convert the columns of `table` to arrays, and return its variant rows if it has any."""
    if table.attrs["kind"] not in ("variants", "gwas"):
        return xr.Dataset(
            {str(column): ("rows", _convert_column(table[column])) for column in table}
        ), None
    variants = _list_variants(dataset).reset_index(names="row")
    key = label_columns = _KEY
    if table.attrs["kind"] == "gwas":
        variants = _label_as_scan(variants, convert_to_text(dataset["contig_id"].variable).tolist())
        label_columns = [*_GWAS_KEY, "source_id"]
        if "source_id" in table:
            key = ["variant_id", "source_id"]
        else:  # a scan saved by an earlier version has the store's ID in variant_id
            key = _GWAS_KEY
            variants["variant_id"] = variants["source_id"]
    else:
        x_aliases = _build_x_aliases(dataset)
        variants["chrom"] = variants["chrom"].replace(x_aliases)
        table = table.assign(chrom=table["chrom"].astype(str).replace(x_aliases))
    candidates = variants[[*key, "row"]].drop_duplicates()
    matches = table[key].astype(candidates[key].dtypes).merge(candidates, "left", key)
    if len(matches) > len(table):
        raise InputError(
            "dataset has variants with identical coordinates, alleles and ID, so the result cannot "
            "be aligned. Remove the duplicates or give them distinct IDs."
        )
    if matches["row"].isna().any():
        raise InputError(_VARIANT_MISMATCH_MESSAGE)
    columns = {
        f"variant_{column}": ("variants", _convert_column(table[column]))
        for column in table
        if column not in label_columns
    }
    return xr.Dataset(columns), matches["row"].to_numpy(int)


def _label_as_scan(variants: pd.DataFrame, contigs: list[str]) -> pd.DataFrame:
    """Label `variants` with a scan's columns, once for each name that their chromosome may have.

    The names depend on the species' autosomes, and a saved scan may have the store's own.
    """
    all_autosomal = np.ones(len(contigs), bool)
    namings = (
        format_chromosome_names(contigs),
        format_chromosome_names(contigs, all_autosomal),
        contigs,
    )
    pairs = [pair for names in namings for pair in zip(contigs, names, strict=True)]
    aliases = pd.DataFrame(pairs, columns=["chrom", "chromosome"]).drop_duplicates()
    labels = variants.merge(aliases, on="chrom")
    ref, alt, position = labels["ref"], labels["alt"], labels["pos"].to_numpy()
    return labels.assign(
        base_pair_location=position,
        other_allele=ref,
        effect_allele=alt,
        source_id=labels["variant_id"],
        variant_id=format_variant_ids(pd.Categorical(labels["chromosome"]), position, ref, alt),
    )


def _convert_column(column: pd.Series) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy()
    return column.astype(object).fillna("").to_numpy()


def _build_site_indexer(dataset: xr.Dataset, rows: Ints) -> Ints:
    """Return the result's index, or -1, for each site or for each ALT allele of each site."""
    site, allele = number_alleles(
        count_alt_alleles(convert_to_text(dataset["variant_allele"].variable))
    )
    is_multiallelic = allele.max() > 1
    indexer = np.full(
        (dataset.sizes["variants"], dataset.sizes["alleles"] - 1 if is_multiallelic else 1), -1
    )
    indexer[site[rows], allele[rows] - 1] = np.arange(len(rows))
    return indexer if is_multiallelic else indexer[:, 0]


def _align_variable(variable: xr.Variable, indexers: dict[str, Ints], name: str) -> xr.Variable:
    """Reindex `variable` to the dataset's order, and prefix its other dimensions with `name`."""
    values = xr.DataArray(variable.to_base_variable())
    values = values.rename({dim: f"{name}_{dim}" for dim in values.dims if dim not in indexers})
    for dim in indexers.keys() & set(values.dims):
        indexer = xr.DataArray(indexers[dim], dims=(dim, "alt_alleles")[: indexers[dim].ndim])
        if (indexer < 0).any():  # -1 selects the appended fill value; None means NaN
            fill_value: Any = {"b": False, "O": "", "U": ""}.get(values.dtype.kind)
            values = values.pad({dim: (0, 1)}, constant_values=fill_value)
        values = values.isel({dim: indexer})
    if "samples_2" in values.dims:
        values = values.rename(samples="samples_0", samples_2="samples_1")  # as in sgkit's matrices
    return xr.Variable(values.dims, values.data, {"popstrat": name})


def _format_variable_name(old_name: str, name: str) -> str:
    """Insert `name` into `old_name`, after any sgkit axis prefix."""
    axis, _, rest = old_name.partition("_")
    return (
        f"{axis}_{name}_{rest}" if axis in ("sample", "variant") and rest else f"{name}_{old_name}"
    )
