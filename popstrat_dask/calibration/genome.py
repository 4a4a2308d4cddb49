"""Split the genome, so that no confounder depends on the tested variants or the candidate PCs."""

import math
from typing import NamedTuple

import numpy as np

from popstrat_dask.association.membership import Members, RegionVariants, Windows, find_members
from popstrat_dask.association.region_model import DEFAULT_CLASS
from popstrat_dask.association.region_scan import read_carriers
from popstrat_dask.exceptions import InsufficientDataError
from popstrat_dask.execution.seeds import create_generator
from popstrat_dask.genotypes.cohort import Cohort
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.io.regions import Regions
from popstrat_dask.models.carriers import Carriers
from popstrat_dask.results.run_summary import Dropped, SummaryEntries
from popstrat_dask.typing import Bools, Floats, Ints

WINDOW = Windows(20, unit="variants")
MAX_NAMED_REGIONS = 10  # up to this count, regions are reported individually; above, sampled
MAX_SCREENED_REGIONS = 1_500
N_ORDINARY = 64
N_DIFFERENTIATED = 32
MAX_REGION_VARIANTS = 500  # in a region that is simulated
MIN_SEGMENTS = 6  # if whole chromosomes cannot be held out


class GenomeSplit(NamedTuple):
    """The variant subsets of a calibration.

    Attributes
    ----------
    held_out
        For the confounders: a third of the autosomes, excluding every second common variant.
    retained
        For PCs and regions: the other two thirds.
    for_kinship
        All but `held_out`. As in a real study, the kinship matrix then tags the polygenes without
        containing them.
    """

    held_out: Cohort
    retained: Cohort
    for_kinship: Cohort
    tested: Selection  # the variants from which regions are built
    region_pool: list[RegionVariants]  # regions in the retained part
    named_regions: dict[str, RegionVariants]
    summary_entries: SummaryEntries


def split_genome(cohort: Cohort, regions: Regions | Windows | None, seed: int) -> GenomeSplit:
    """Hold out every third chromosome, or chromosome segment, that has no named region."""
    all_variants = cohort.count_all_variants()
    all_class_cohort = cohort.clear_maf_classes()
    autosomal = all_class_cohort.apply_filters(
        all_variants, "all", autosomes_only=True
    ).require_nonempty()
    tested = cohort.apply_filters(all_variants, DEFAULT_CLASS, autosomes_only=True)
    if len(tested) < WINDOW.size * 4 * N_DIFFERENTIATED:  # an array with few uncommon variants
        tested = cohort.apply_filters(all_variants, "all", autosomes_only=True).require_nonempty()
    requested_regions = None if regions is None else find_members(tested, regions)
    is_named_set = requested_regions is not None and len(requested_regions) <= MAX_NAMED_REGIONS
    named_regions = (
        _index_by_name(requested_regions) if requested_regions is not None and is_named_set else {}
    )

    autosomal_indices = np.searchsorted(autosomal.index, tested.index)
    is_held_out, is_eligible = _select_held_out(
        autosomal, [autosomal_indices[region.rows] for region in named_regions.values()]
    )
    members = (
        find_members(tested, WINDOW)
        if requested_regions is None or is_named_set
        else requested_regions
    )
    region_pool = _sample_regions(members, ~is_held_out[autosomal_indices], seed)
    is_common = autosomal.maf_class == 0
    is_confounding = is_eligible & (~is_common | (np.cumsum(is_common) % 2 == 0))
    entries: SummaryEntries = {
        "variants held out to make confounders": int(is_confounding.sum()),
        "variants open to PCs and regions": int((~is_held_out).sum()),
        "regions screened": len(region_pool),
    }
    if (
        requested_regions is not None
        and is_named_set
        and len(named_regions) < len(requested_regions)
    ):
        reason = Dropped("regions", f"none or over {MAX_REGION_VARIANTS} selected variants")
        entries[reason] = len(requested_regions) - len(named_regions)
    held_out, retained, for_kinship = (
        all_class_cohort.take_variants(autosomal.index[mask])
        for mask in (is_confounding, ~is_held_out, ~is_confounding)
    )
    return GenomeSplit(
        held_out,
        retained,
        for_kinship,
        tested,
        region_pool,
        named_regions,
        autosomal.summary_entries | entries,
    )


def select_regions(split: GenomeSplit, axes: Floats) -> dict[str, list[Carriers]]:
    """Return ordinary regions, those best explained by orthonormal `axes`, and the named ones.

    `axes` must come from the retained variants. Regions selected by correlation with a confounder
    would be associated with it by chance, which no adjustment corrects.
    """
    explained = [
        _compute_explained_fraction(region, axes)
        for start in range(0, len(split.region_pool), N_ORDINARY)
        for region in read_carriers(split.tested, split.region_pool[start : start + N_ORDINARY])
    ]
    top_indices = np.argsort(explained)[::-1][: min(N_DIFFERENTIATED, len(explained) // 4)]
    region_sets = {
        "ordinary": split.region_pool[:N_ORDINARY],
        "differentiated": [split.region_pool[index] for index in top_indices],
    }
    region_sets |= {
        f"region {name}": [region_variants] for name, region_variants in split.named_regions.items()
    }
    return {name: read_carriers(split.tested, members) for name, members in region_sets.items()}


def _select_held_out(autosomal: Selection, named_regions: list[Ints]) -> tuple[Bools, Bools]:
    """Return masks of the held-out variants and of those among them eligible for confounders.

    Segments with a row of `named_regions` are retained. LD across a segment boundary causes true
    association in adjacent regions, which no PC removes. Whole chromosomes are therefore held out
    if possible; otherwise only the middle half of each segment is eligible.
    """
    _, chromosome, sizes = np.unique(autosomal.contig, return_inverse=True, return_counts=True)
    rank = np.arange(len(autosomal)) - (np.cumsum(sizes) - sizes)[chromosome]
    for segment_count in (1, math.ceil(MIN_SEGMENTS / len(sizes))):
        quarter = (4 * segment_count * rank // sizes[chromosome]).clip(
            0, 4 * segment_count - 1
        )  # of a segment
        segment = chromosome * segment_count + quarter // 4
        free_segments = np.setdiff1d(segment, [s for rows in named_regions for s in segment[rows]])
        is_held_out = np.isin(segment, free_segments[1::3])
        if 0.1 <= is_held_out.mean() <= 0.6:
            return is_held_out, is_held_out if segment_count == 1 else is_held_out & np.isin(
                quarter % 4, (1, 2)
            )
    raise InsufficientDataError(
        "Calibration needs to hold out about a third of the genome, away from the regions, and "
        f"could hold out {is_held_out.mean():.0%}. Use more chromosomes, or fewer regions."
    )


def _is_testable(region_variants: RegionVariants) -> bool:
    return 0 < len(region_variants.rows) <= MAX_REGION_VARIANTS


def _index_by_name(members: Members) -> dict[str, RegionVariants]:
    names = members.labels["region"]
    names = names.mask(names.duplicated(keep=False), names + " #" + (names.index + 1).astype(str))
    return {
        name: members[index] for index, name in enumerate(names) if _is_testable(members[index])
    }


def _sample_regions(members: Members, is_retained: Bools, seed: int) -> list[RegionVariants]:
    region_pool = []
    for index in create_generator(seed, "regions").permutation(len(members)):
        if (
            _is_testable(region_variants := members[index])
            and is_retained[region_variants.rows].all()
        ):
            region_pool.append(region_variants)
            if len(region_pool) == MAX_SCREENED_REGIONS:
                break
    if len(region_pool) < 4:
        raise InsufficientDataError(
            f"Only {len(region_pool)} regions of 1 to {MAX_REGION_VARIANTS} variants lie outside "
            "the held-out third of the genome. Select more variants, or omit regions for windows."
        )
    return region_pool


def _compute_explained_fraction(region: Carriers, axes: Floats) -> float:
    """Return the fraction of the genotype variance of `region` that `axes` explain."""
    g = region.to_dense()
    g = g - g.mean(axis=0)
    return float(((axes.T @ g) ** 2).sum() / (g**2).sum())
