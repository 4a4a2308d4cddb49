"""Pack a run of sites, and count their alleles."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from popstrat_dask.kernels import blocks
from popstrat_dask.kernels.blocks import Block
from popstrat_dask.kernels.encode import encode_calls
from popstrat_dask.typing import Bools, Ints

# One number per variant, by name. A variant is one ALT allele of a site.
Columns = dict[str, NDArray]

SITE_COLUMNS = {
    "contig": "<i4",
    "position": "<i8",
    "allele": "<i2",  # 1 for a site's first ALT allele
    "passed": "?",
}
COUNT_COLUMNS = {
    "alt": "<i4",  # copies of the ALT allele
    "alleles": "<i4",  # called alleles
    "missing": "<i4",  # samples without a genotype
    "varies": "?",
}
# FILTER values with which imputation programs mark the origin of a site's calls.
TYPED_SITE_FLAGS = frozenset({"GENOTYPED", "GENOTYPED_ONLY", "TYPED", "TYPED_ONLY", "IMPUTED"})


class Sites(NamedTuple):
    """What packing needs to know of each site, as arrays of one length."""

    contig: Ints
    position: Ints
    passed: Bools  # see `mark_passing_sites`
    n_alt: Ints
    hemizygous: Bools  # not on an autosome, so a half-missing call is a haploid one


class Packed(NamedTuple):
    """Variants that count the minor allele, with their site and count columns."""

    block: Block
    columns: Columns
    is_diploid: bool  # every call is diploid or missing, so allele counts follow from the codes


def count_alt_alleles(variant_allele: NDArray) -> Ints:
    """Return the number of ALT alleles at each site, from `variant_allele`, which "" pads."""
    return (variant_allele[:, 1:] != "").sum(axis=1)


def mark_passing_sites(variant_filter: Bools, filter_id: Sequence[str]) -> Bools:
    """Mark the sites that have no FILTER flag but PASS and `TYPED_SITE_FLAGS`."""
    failures = [name.upper() not in {"PASS", ".", *TYPED_SITE_FLAGS} for name in filter_id]
    return np.logical_not(variant_filter[:, failures].any(axis=1))


def ref_is_minor(columns: Columns) -> Bools:
    """Mark the variants whose minor allele is REF. At a frequency of one half it is ALT."""
    return 2 * columns["alt"] > columns["alleles"]


def concatenate_columns(parts: Sequence[Columns]) -> Columns:
    """Concatenate tables that have the same columns."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def number_alleles(n_alt: Ints) -> tuple[Ints, Ints]:
    """Return each variant's site and allele. A site with no ALT is one variant too."""
    n_alt = np.maximum(n_alt, 1)
    site = np.repeat(np.arange(len(n_alt)), n_alt)
    return site, np.arange(len(site)) - (np.cumsum(n_alt) - n_alt)[site] + 1


def split_sites(sites: Sites) -> tuple[Ints, Columns]:
    """Return each variant's site and its site columns."""
    site, allele = number_alleles(sites.n_alt)
    columns = {
        "contig": sites.contig[site],
        "position": sites.position[site],
        "allele": allele,
        "passed": sites.passed[site],
    }
    return site, {name: columns[name].astype(dtype) for name, dtype in SITE_COLUMNS.items()}


def label_variants(variant_allele: NDArray, variant_id: NDArray | None) -> pa.Table:
    """Return each variant's `variant_id`, `ref` and `alt`, with "." for what is not known."""
    site, allele = number_alleles(count_alt_alleles(variant_allele))
    unknown = np.full(len(site), "", object)
    text = {
        "variant_id": unknown if variant_id is None else variant_id[site],
        "ref": variant_allele[site, 0],
        "alt": variant_allele[site, allele] if variant_allele.shape[1] > 1 else unknown,
    }
    return pa.table(
        {name: pa.array(np.where(v == "", ".", v), pa.large_string()) for name, v in text.items()}
    )


def build_count_columns(codes: Ints, flipped: Bools | bool = False) -> Columns:
    """Turn (m, 4) counts of diploid codes, of REF where `flipped`, into count columns."""
    none, one, two, missing = codes.T
    called = none + one + two
    return {
        "alt": one + 2 * np.where(flipped, none, two),
        "alleles": 2 * called,
        "missing": missing.copy(),
        "varies": np.maximum(np.maximum(none, one), two) < called,
    }


def pack_calls(genotype: Ints, sites: Sites) -> Packed:
    """Pack `call_genotype` of shape (sites, samples, ploidy)."""
    site, columns = split_sites(sites)
    planes, alt, alleles, regular = encode_calls(
        np.ascontiguousarray(genotype), site, columns["allele"], sites.hemizygous
    )
    n_samples = genotype.shape[1]
    columns |= _count_planes(planes, n_samples) | {"alt": alt, "alleles": alleles}
    flipped = np.flatnonzero(ref_is_minor(columns))
    planes[flipped, 1] ^= ~planes[flipped, 0] & blocks.build_full_mask(n_samples)
    return Packed(blocks.from_planes(planes, n_samples), columns, regular)


def _count_planes(planes: Ints, n_samples: int) -> Columns:
    row, start = blocks.build_block_index(np.full(len(planes), -1))
    return build_count_columns(
        blocks.count_block_codes(Block(n_samples, row, planes, start, np.empty(0, np.uint32)))
    )
