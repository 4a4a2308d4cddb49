"""Write VCF Zarr in Zarr format 2.

A chunk of that format is one compressed buffer, so tasks write it directly to any file system.
They write every chunk: Zarr 2 reads an absent one as uninitialised memory.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numcodecs import Blosc, VLenUTF8, blosc
from numpy.typing import NDArray

from popstrat_dask.genotypes.importers import source
from popstrat_dask.genotypes.importers.source import GENOTYPE, PHASED
from popstrat_dask.genotypes.importers.workspace import Workspace
from popstrat_dask.genotypes.packing import Columns
from popstrat_dask.typing import Ints

ROOT_ATTRIBUTES = {"vcf_zarr_version": "0.5", "source": "popstrat-dask"}
MASK = "call_genotype_mask"
PROVISIONAL_REF = "variant_PR"  # PLINK 2's INFO/PR flag
# After a bit shuffle, seven bit planes of eight are nearly constant. With blocks that fit in cache,
# level 1 is several times faster than bio2zarr's level 7 and compresses almost as well.
CODEC = Blosc("zstd", clevel=1, shuffle=Blosc.BITSHUFFLE, blocksize=2**18)
TEXT_CODEC = Blosc("zstd", clevel=1, shuffle=Blosc.NOSHUFFLE, blocksize=2**18)
blosc.use_threads = False  # Dask uses the cores, and Blosc's threaded output is nondeterministic


class ArraySpec(NamedTuple):
    """An array's type, the names of its dimensions, and its description attribute."""

    dtype: str
    dims: tuple[str, ...]
    description: str = ""


class Schema(NamedTuple):
    """The arrays that have the dimension `variants`, and are chunked along it only."""

    arrays: dict[str, ArraySpec]
    sizes: dict[str, int]
    chunk_size: int
    contigs: list[str]
    filters: list[str]

    def get_chunk_shape(self, name: str) -> tuple[int, ...]:
        return (self.chunk_size, *(self.sizes[dim] for dim in self.arrays[name].dims[1:]))


def get_standard_arrays(contig_count: int, max_position: int) -> dict[str, ArraySpec]:
    """Return the specifications of the per-variant arrays that every store has."""
    site_dims = ("variants",)
    contig_dtype = np.min_scalar_type(-contig_count).str
    position_dtype = "<i4" if max_position < 2**31 else "<i8"
    return {
        "variant_contig": ArraySpec(contig_dtype, site_dims, "Index into contig_id"),
        "variant_position": ArraySpec(position_dtype, site_dims, "The reference position"),
        "variant_length": ArraySpec("<i4", site_dims, "The length of the variant in bases"),
        "variant_id": ArraySpec("|O", site_dims, "Identifiers of the variant"),
        "variant_id_mask": ArraySpec("|b1", site_dims),
        "variant_allele": ArraySpec("|O", ("variants", "alleles"), "REF and ALT alleles"),
        "variant_quality": ArraySpec("<f4", site_dims, "Phred-scaled quality score"),
        "variant_filter": ArraySpec("|b1", ("variants", "filters"), "Filter status of the variant"),
        PROVISIONAL_REF: ArraySpec("|b1", site_dims),
        GENOTYPE: ArraySpec("|i1", ("variants", "samples", "ploidy")),
        PHASED: ArraySpec("|b1", ("variants", "samples")),
        MASK: ArraySpec("|b1", ("variants", "samples", "ploidy")),
    }


def build_site_arrays(sites: Columns, schema: Schema) -> Columns:
    """Convert `source.build_site_columns`, with a `contig` index added, to VCF Zarr's arrays."""
    codes, alts = pd.factorize(sites["alt"])
    alleles = np.full((len(alts), schema.sizes["alleles"]), "", object)
    for row, alt in zip(alleles, alts, strict=True):
        row[1 : alt.count("\t") + 2] = alt.split("\t")
    alleles = alleles[codes]
    alleles[:, 0] = sites["ref"]
    codes, texts = pd.factorize(sites["filter"])
    flags = np.array([np.isin(schema.filters, text.split(";")) for text in texts])
    unchanged_columns = "contig", "position", "length", "quality", "id"
    return {f"variant_{name}": sites[name] for name in unchanged_columns} | {
        "variant_id_mask": sites["id"] == ".",
        "variant_allele": alleles,
        "variant_filter": flags[codes],
        PROVISIONAL_REF: sites["is_provisional"],
    }


def build_region_index(chunk_index: int, sites: Columns) -> list[list[int]]:
    """Return the rows of `region_index` for a chunk's `sites`, one per contig."""
    contig, position = sites["contig"], sites["position"]
    starts = np.flatnonzero(np.diff(contig, prepend=-1))
    stops = np.append(starts[1:], len(contig))
    max_ends = np.maximum.reduceat(position + sites["length"] - 1, starts)
    columns = contig[starts], position[starts], position[stops - 1], max_ends, stops - starts
    return [[chunk_index, *row] for row in np.column_stack(columns).tolist()]


def write_chunk(
    workspace: Workspace, schema: Schema, name: str, chunk_index: int, values: NDArray
) -> None:
    """Write a chunk of the array `name`, padded if it is the last."""
    dtype = np.dtype(schema.arrays[name].dtype)
    if len(values) < schema.chunk_size:
        shape = (schema.chunk_size - len(values), *values.shape[1:])
        values = np.concatenate([values, np.full(shape, source.get_fill_value(dtype), dtype)])
    data = _encode_chunk(values.astype(dtype, copy=False))
    workspace.write_file(_get_chunk_path(name, chunk_index, values.ndim), data)


def write_false_chunk(
    workspace: Workspace, name: str, chunk_index: int, shape: tuple[int, ...]
) -> None:
    """Write an all-false chunk of the array `name`."""
    workspace.write_file(_get_chunk_path(name, chunk_index, len(shape)), _encode_false(prod(shape)))


def _encode_chunk(values: NDArray) -> bytes:
    if values.dtype == object:
        return TEXT_CODEC.encode(VLenUTF8().encode(values))
    if values.dtype == bool and not values.any():
        return _encode_false(values.size)
    return CODEC.encode(np.ascontiguousarray(values))


def _get_chunk_path(name: str, chunk_index: int, ndim: int) -> str:
    return f"store/{name}/{chunk_index}" + ".0" * (ndim - 1)


@lru_cache(maxsize=8)
def _encode_false(size: int) -> bytes:
    """Compress an all-false chunk, as most masks and the phases of PLINK files are."""
    return CODEC.encode(np.zeros(size, bool))


def write_metadata(
    workspace: Workspace,
    schema: Schema,
    samples: pd.DataFrame,
    filter_descriptions: Mapping[str, str],
    region_index: Ints,
) -> dict[str, Any]:
    """Write the single-chunk arrays and all array metadata.

    Return the contents of the root files, which make the store readable and are written last.
    """
    descriptions = [filter_descriptions.get(name) or name for name in schema.filters]
    single_chunk_arrays = {
        "contig_id": (np.array(schema.contigs, object), ("contigs",)),
        "filter_id": (np.array(schema.filters, object), ("filters",)),
        "filter_description": (np.array(descriptions, object), ("filters",)),
        "region_index": (region_index, ("region_index_values", "region_index_fields")),
        **{name: (samples[name].to_numpy(), ("samples",)) for name in samples},
    }
    workspace.make_directories(*(f"store/{name}" for name in single_chunk_arrays))
    metadata: dict[str, Any] = {".zattrs": ROOT_ATTRIBUTES}
    for name, (values, dims) in single_chunk_arrays.items():
        workspace.write_file(_get_chunk_path(name, 0, values.ndim), _encode_chunk(values))
        spec = ArraySpec(values.dtype.str, dims)
        metadata |= _build_array_metadata(name, spec, values.shape, values.shape)
    for name, spec in schema.arrays.items():
        shape = tuple(schema.sizes[dim] for dim in spec.dims)
        metadata |= _build_array_metadata(name, spec, shape, schema.get_chunk_shape(name))
    for path, content in metadata.items():
        workspace.write_file(f"store/{path}", json.dumps(content).encode())
    group = {".zgroup": {"zarr_format": 2}}
    return {".zmetadata": {"zarr_consolidated_format": 1, "metadata": group | metadata}, **group}


def _build_array_metadata(
    name: str, spec: ArraySpec, shape: tuple[int, ...], chunk_shape: tuple[int, ...]
) -> dict[str, Any]:
    """Return the contents of the metadata files of the array `name`, by path."""
    is_text = spec.dtype == "|O"
    return {
        f"{name}/.zarray": {
            "shape": shape,
            "chunks": chunk_shape,
            "dtype": spec.dtype,
            "fill_value": None,
            "order": "C",
            "filters": [VLenUTF8().get_config()] if is_text else None,
            "dimension_separator": ".",
            "compressor": (TEXT_CODEC if is_text else CODEC).get_config(),
            "zarr_format": 2,
        },
        f"{name}/.zattrs": {"_ARRAY_DIMENSIONS": spec.dims, "description": spec.description},
    }
