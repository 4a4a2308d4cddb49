"""Projection of one cohort's samples onto the PCs of another."""

from functools import reduce
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pandas as pd
from dask.delayed import delayed

from popstrat_dask.exceptions import InputError, InsufficientDataError, quote_values
from popstrat_dask.execution.scheduler import broadcast_value, stream_results
from popstrat_dask.genotypes.cohort import CohortLike, open_cohort
from popstrat_dask.genotypes.filters import Filters, filter_sites
from popstrat_dask.genotypes.reader import ChunkReader
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.io.loadings import LoadingsLike, read_loadings
from popstrat_dask.io.variant_keys import (
    create_keys,
    format_coordinates,
    match_chromosome_column,
)
from popstrat_dask.kernels.products import multiply_block_transposed
from popstrat_dask.results.run_summary import Dropped, Metric, SummaryEntries, build_attrs
from popstrat_dask.typing import Bools, Floats, Ints

if TYPE_CHECKING:
    import xarray as xr

MIN_COVERAGE = 0.1  # fraction of a PC's squared loadings, for the cohort and for each sample
COMPLEMENT = str.maketrans("ACGT", "TGCA")
NO_ALLELE = (".", "0")


def project(
    cohort: CohortLike, pcs: LoadingsLike, *, unshrink: bool = True, **filters: Unpack[Filters]
) -> "xr.Dataset":
    """Compute a new cohort's PCs from the loadings and allele frequencies of a reference.

    Variants are matched by position and trimmed alleles, whichever is REF and on either strand.
    Scores are rescaled by the fraction of the loadings at absent variants and missing calls.

    Parameters
    ----------
    pcs
        The reference: a result of `pca`, or the prefix of ``popstrat pca --loadings``.
    unshrink
        Correct the shrinkage of out-of-sample scores towards zero. Pass False for samples that
        were in the reference.

    Returns
    -------
    Dataset
        `sample_eigenvector`, on the reference's scale, and `sample_coverage`, the minimum over
        PCs of the fraction of squared loadings at its calls. Below 10%, its PCs are NaN.
    """
    import xarray as xr

    for name in ("maf_class", "min_mac", "max_missing"):
        if filters.get(name) is not None:
            raise InputError(
                f"{name} does not apply: projection uses the reference's variants. Omit it."
            )
    variants, loadings, components = read_loadings(pcs)
    cohort = open_cohort(cohort).select(**filters)
    sites = filter_sites(cohort.count_all_variants(), cohort.rules, True).require_nonempty()
    matches, entries = _match_alleles(sites, variants)
    selection = sites.take_variants(matches["row"].to_numpy(), "not among the loadings")
    is_swapped = matches["swapped"].to_numpy()
    reference_rows = matches["reference"].to_numpy()
    loadings = np.where(is_swapped[:, None], -loadings[reference_rows], loadings[reference_rows])
    if matches.empty or (loadings**2).sum(axis=0).min() < MIN_COVERAGE:
        raise InsufficientDataError(
            f"Only {len(matches):,} of the {len(variants):,} variants with loadings are in the "
            "cohort, too few for projection. The loadings start with "
            f"{quote_values(format_coordinates(variants[:2]))}, the cohort with "
            f"{quote_values(format_coordinates(sites.read_labels(slice(2))))}. Check that the "
            "genome builds agree, or compute the reference's PCs on the shared variants."
        )
    frequency = variants["alt_frequency"].to_numpy()[reference_rows]
    sums, pc_coverage = compute_scores(
        selection, np.where(is_swapped, 1 - frequency, frequency), loadings
    )
    coverage = pc_coverage.min(axis=1)
    is_projected = coverage >= MIN_COVERAGE
    scale = components["scale"] / (components["shrinkage"] if unshrink else 1)
    eigenvectors = sums / np.where(is_projected[:, None], pc_coverage, np.nan) * scale.to_numpy()
    if not is_projected.all():
        entries["samples without PCs: too few calls"] = int((~is_projected).sum())
    return xr.Dataset(
        {
            "sample_eigenvector": (("samples", "components"), eigenvectors),
            "sample_coverage": ("samples", coverage),
            "eigenvalue": ("components", components["eigenvalue"].to_numpy()),
            "variance_explained": ("components", components["variance_explained"].to_numpy()),
        },
        coords=selection.sample_coords() | {"components": components["pc"].to_numpy()},
        attrs=build_attrs(
            "projection",
            selection.summary_entries | entries | {Metric.PC_COUNT: len(components)},
            {"unshrink": unshrink},
        ),
    )


def compute_scores(
    selection: Selection, frequency: Floats, loadings: Floats
) -> tuple[Floats, Floats]:
    """Sum each sample's loadings times its genotypes, standardised by an ALT `frequency`.

    Returns
    -------
    sums, pc_coverage : (n, k)
        `pc_coverage` is the sum of squared loadings over the sample's calls.
    """
    ref_is_minor = selection.ref_is_minor
    slices = selection.split_into_slices()
    score_chunk = delayed(_score_chunk)
    tasks = (
        score_chunk(
            selection.build_reader(rows), frequency[rows], ref_is_minor[rows], loadings[rows]
        )
        for rows in slices
    )
    sums, pc_coverage = reduce(np.add, stream_results(tasks, "Projecting", len(slices)))
    return sums, pc_coverage


def _score_chunk(
    reader: ChunkReader, frequency: Floats, ref_is_minor: Bools, loadings: Floats
) -> Floats:
    block = reader.read_calls()
    p = frequency[:, None]
    is_called = np.tile([1.0, 1.0, 1.0, 0.0], (len(p), 1))
    alt_count = np.where(ref_is_minor[:, None], 2 - np.arange(4), np.arange(4))
    values = is_called * (alt_count - 2 * p) / np.sqrt(2 * p * (1 - p))
    sums = multiply_block_transposed(block, values, loadings)
    return np.stack([sums, multiply_block_transposed(block, is_called, loadings**2)])


def _join_by_position(
    reader: ChunkReader, contig: Ints, position: Ints, first_row: int, reference_keys: pd.DataFrame
) -> pd.DataFrame:
    labels = reader.read_labels()
    keys = create_keys(contig, position, labels["ref"], labels["alt"])
    keys["row"] = first_row + np.arange(len(keys))
    candidates = reference_keys[reference_keys["pos"].between(keys["pos"].min(), keys["pos"].max())]
    return keys.merge(candidates, on=["contig", "pos"], suffixes=("", "_2"))


def _match_alleles(sites: Selection, variants: pd.DataFrame) -> tuple[pd.DataFrame, SummaryEntries]:
    """Pair each `row` of `sites` with a `reference` variant, and flag `swapped` alleles."""
    contig = match_chromosome_column(variants["chrom"], sites.contigs)
    keys = create_keys(contig, variants["pos"].to_numpy(), variants["ref"], variants["alt"])
    reference_keys = broadcast_value(keys.reset_index(names="reference"))
    slices = sites.split_into_slices()
    tasks = (
        delayed(_join_by_position)(
            sites.build_reader(rows, calls=False),
            sites.contig[rows],
            sites.position[rows],
            rows.start,
            reference_keys,
        )
        for rows in slices
    )
    matches = pd.concat(stream_results(tasks, "Matching alleles", len(slices)), ignore_index=True)
    ref, alt, ref_2, alt_2 = (matches[name] for name in ("ref", "alt", "ref_2", "alt_2"))

    def has_alleles(expected_ref: pd.Series, expected_alt: pd.Series) -> pd.Series:
        # A site that is monomorphic in the cohort may have no ALT allele.
        return (ref == expected_ref) & ((alt == expected_alt) | alt.isin(NO_ALLELE))

    is_snp = (ref_2.str.len() == 1) & (alt_2.str.len() == 1)
    flipped_ref, flipped_alt = ref_2.str.translate(COMPLEMENT), alt_2.str.translate(COMPLEMENT)
    # In order of priority: an indel with swapped alleles may be a different indel.
    conditions = [
        has_alleles(ref_2, alt_2),
        has_alleles(alt_2, ref_2),  # swapped
        is_snp & has_alleles(flipped_ref, flipped_alt),  # on the other strand
        is_snp & has_alleles(flipped_alt, flipped_ref),  # both
    ]
    matches["orientation"] = np.select([mask.to_numpy(bool) for mask in conditions], range(4), -1)
    matches["ambiguous"] = (is_snp & (flipped_ref == alt_2)).astype(bool)
    matches = matches[matches["orientation"] >= 0].sort_values("orientation", kind="stable")
    matches = matches.drop_duplicates("reference").drop_duplicates("row")
    match_count = len(matches)
    is_flipped = matches["orientation"] >= 2
    # If the strands differ, A/T and C/G SNPs cannot be oriented. If they agree, an isolated match
    # on the other strand is another allele of the site.
    strands_differ = is_flipped.sum() > 0.01 * match_count
    matches = matches[~(matches["ambiguous"] if strands_differ else is_flipped)]
    matches = matches.assign(swapped=matches["orientation"] % 2 == 1).sort_values("row")
    unmatched_count = len(variants) - match_count
    counts: SummaryEntries = {
        "variants with loadings": len(variants),
        Dropped("loadings", "no variant with that position and those alleles"): unmatched_count,
        Dropped("loadings", "strand in doubt"): match_count - len(matches),
        "variants with REF and ALT swapped": matches["swapped"].sum(),
        "variants on the other strand": (matches["orientation"] >= 2).sum(),
    }
    return matches, {label: int(count) for label, count in counts.items() if count}
