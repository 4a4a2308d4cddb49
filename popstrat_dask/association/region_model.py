"""Prepare a region analysis: the variant selection, region membership and null models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from popstrat_dask.association.membership import Members, Windows, find_members
from popstrat_dask.exceptions import InputError, InsufficientDataError, quote_values
from popstrat_dask.genotypes.cohort import Cohort, CohortLike, open_cohort
from popstrat_dask.genotypes.counting import count_minor_alleles
from popstrat_dask.genotypes.filters import Filters, split_list
from popstrat_dask.genotypes.names import describe_mismatch, match_names
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.io.covariates import find_independent_columns
from popstrat_dask.io.design import Design
from popstrat_dask.io.regions import Regions, RegionsLike, read_regions
from popstrat_dask.io.tables import TableLike
from popstrat_dask.io.variant_lists import VariantsLike, read_variant_list
from popstrat_dask.io.variant_sets import MasksLike, WeightsLike, read_weights
from popstrat_dask.kernels.blocks import to_codes
from popstrat_dask.kernels.products import compute_imputed_values
from popstrat_dask.models.design_fit import fit_design
from popstrat_dask.models.families import FAMILIES
from popstrat_dask.models.null import NullModel, fit_null_model
from popstrat_dask.models.sex import ModelInputs, adjust_for_sex
from popstrat_dask.results.run_summary import Dropped, SummaryEntries
from popstrat_dask.typing import Floats, Ints

if TYPE_CHECKING:
    from popstrat_dask.io.kinship import KinshipLike
    from popstrat_dask.models.mixed.relatedness import Relatedness

DEFAULT_CLASS = "low,rare"
MAX_CONDITION_VARIANTS = 500


@dataclass(frozen=True, eq=False)
class RegionOptions:
    """The regions of an analysis, read but not yet matched to variants."""

    regions: Regions | Windows
    max_maf: tuple[float, ...] = ()
    weights: pd.Series | None = None
    condition: tuple[str, ...] = ()

    @property
    def default_class(self) -> str:
        """A cut-off of 5% or more selects common variants too."""
        return "all" if max(self.max_maf, default=0) >= 0.05 else DEFAULT_CLASS

    def settings(self) -> dict[str, Any]:
        windows = vars(self.regions) if isinstance(self.regions, Windows) else None
        return {
            "windows": windows,
            "max_maf": list(self.max_maf),
            "weights": "Beta(1, 25)" if self.weights is None else "given",
            "condition": list(self.condition),
        }


def read_region_options(
    regions: RegionsLike | Windows,
    annotations: TableLike | None = None,
    masks: MasksLike | None = None,
    max_maf: float | str | Sequence[float] | None = None,
    weights: WeightsLike | None = None,
    condition: VariantsLike | None = None,
) -> RegionOptions:
    """Read and check the options that `region_tests` describes."""
    if not isinstance(regions, Windows):
        regions = read_regions(regions, annotations=annotations, masks=masks)
    elif annotations is not None or masks is not None:
        raise InputError("Masks and annotations apply to sets of variants, not to windows.")
    return RegionOptions(
        regions,
        () if max_maf is None else tuple(dict.fromkeys(map(_parse_cutoff, split_list(max_maf)))),
        None if weights is None else read_weights(weights),
        () if condition is None else tuple(dict.fromkeys(read_variant_list(condition))),
    )


def _parse_cutoff(text: str) -> float:
    value = pd.to_numeric(text, errors="coerce")
    if not 0 < value <= 0.5:
        raise InputError(f"max_maf must be a number in (0, 0.5], got {text!r}.")
    return float(value)


class RegionGroup(NamedTuple):
    """The regions that share a null model, and the variants as counted among its samples."""

    region_indices: Ints
    selection: Selection
    case_mac: Floats | None  # see `Variants`
    null: NullModel
    checkpoint_key: Any  # the inputs of `null`, which identify it in a checkpoint


class RegionModel(NamedTuple):
    """One trait, ready to test."""

    members: Members
    groups: list[RegionGroup]  # the regions on X have their own if they need sex as a covariate
    account: SummaryEntries


def select_samples(
    cohort: CohortLike, filters: Filters, kinship: "KinshipLike | None"
) -> "tuple[Cohort, Relatedness | None]":
    """Select from a cohort, and restrict it to the samples of a kinship matrix if there is one."""
    selected_cohort = open_cohort(cohort).select(**filters)
    if kinship is None:
        return selected_cohort, None
    from popstrat_dask.models.mixed.kinship import join_kinship

    return join_kinship(selected_cohort, kinship)


def prepare_models(
    cohort: Cohort,
    options: RegionOptions,
    designs: Sequence[Design],
    relatedness: "Relatedness | None",
) -> Iterator[RegionModel]:
    """Yield each design's model. Alleles are counted again only where the samples differ."""
    rows = None
    for design in designs:
        fit_design(design)  # before the genotypes are read
        if relatedness is not None:
            relatedness.require_fit_memory(design.rows)
    for design in designs:
        if rows is None or not np.array_equal(rows, design.rows):
            rows, analysed = design.rows, cohort.take_samples(design.rows)
            selection, all_variants = _select_variants(analysed, options)
            members = find_members(
                selection, options.regions, max_maf=options.max_maf, weights=options.weights
            )
            related = None if relatedness is None else relatedness.select_samples(rows)
            condition_genotypes, names = _read_conditions(all_variants, options.condition)
        design = _add_conditions(design, condition_genotypes, names)
        groups, model_entries = _fit_groups(ModelInputs(design, selection), related, members)
        account = (
            cohort.filter_counts
            | design.account
            | model_entries
            | selection.summary_entries
            | members.account
        )
        yield RegionModel(members, groups, account)


def _select_variants(cohort: Cohort, options: RegionOptions) -> tuple[Selection, Selection]:
    """Return the variants that pass the filters, and all that were read.

    Only the regions are read if they are intervals, unless other variants are named too.
    """
    regions = options.regions
    is_local = options.weights is None and not options.condition
    if not (is_local and isinstance(regions, Regions) and len(regions.intervals)):
        variants = cohort.count_all_variants()
        return cohort.apply_filters(variants, options.default_class).require_nonempty(), variants
    variants = cohort.restrict_to_intervals(regions.intervals).count_all_variants()
    selection = cohort.apply_filters(variants, options.default_class)
    if len(selection) == 0:
        chrom, start, end = regions.intervals.iloc[0][["chrom", "start", "end"]]
        raise InsufficientDataError(
            f"None of the {len(regions):,} regions holds any selected variant; they hold "
            f"{len(variants):,} before filtering. The first region is {chrom}:{start}-{end}, and "
            f"the store has {quote_values(variants.contigs)}. Check the chromosome names, the "
            "genome build and the MAF class."
        )
    return selection, variants


def _fit_groups(
    inputs: ModelInputs, relatedness: "Relatedness | None", members: Members
) -> tuple[list[RegionGroup], SummaryEntries]:
    x_inputs, entries = adjust_for_sex(*inputs)
    is_on_x = np.zeros(len(members), bool)
    if x_inputs is not None:
        is_on_x = members.sum_by_region(inputs.selection.is_on_x.view(np.int8)) > 0
    groups = []
    for (design, selection), is_member in ((x_inputs or inputs, is_on_x), (inputs, ~is_on_x)):
        if not is_member.any():
            continue
        related = relatedness
        if relatedness is not None and len(design.rows) < len(relatedness):
            related = relatedness.select_samples(inputs.design.rows.searchsorted(design.rows))
        assert design.y is not None
        null = fit_null_model(design.y, design.covariates, FAMILIES[design.trait_type], related)
        case_mac = count_minor_alleles(selection, null.is_case) if null.family.has_cases else None
        region_indices = np.flatnonzero(is_member)
        groups.append(RegionGroup(region_indices, selection, case_mac, null, (design, related)))
        if related is not None:
            entries |= null.summarise_fit()
    return groups, entries


def _read_conditions(variants: Selection, names: Sequence[str]) -> tuple[Floats, list[str]]:
    """Return the (n, c) mean-imputed genotypes of the variants to condition on, of any class."""
    if not names:
        return np.empty((variants.n_samples, 0)), []
    if len(names) > MAX_CONDITION_VARIANTS:
        raise InputError(
            f"condition takes at most {MAX_CONDITION_VARIANTS} variants, got {len(names):,}."
        )
    name_indices, rows, _ = match_names(variants, names)
    if absent := [names[i] for i in np.setdiff1d(np.arange(len(names)), name_indices)]:
        raise InputError(
            f"Cannot condition on variants that are not in the store: "
            f"{describe_mismatch(variants, absent)}. Pass IDs as the store has them, or "
            "chrom:pos:ref:alt."
        )
    rows, first = np.unique(rows, return_index=True)
    block = variants.read_calls(rows)
    genotypes = np.take_along_axis(compute_imputed_values(block), to_codes(block), axis=1)
    return genotypes.T, [names[i] for i in name_indices[first]]


def _add_conditions(design: Design, genotypes: Floats, names: list[str]) -> Design:
    """Add variants to the covariates. If one separates the cases, its carriers lose all weight."""
    if not names:
        return design
    covariates, all_names = np.hstack([design.covariates, genotypes]), design.names + names
    is_independent, _ = find_independent_columns(covariates, all_names)
    is_kept = is_independent[len(design.names) :]
    if is_independent.sum() + 1 >= len(covariates):
        raise InsufficientDataError(
            f"{len(covariates)} samples are too few to condition on {len(names)} variants."
        )
    account = design.account | {"variants conditioned on": int(is_kept.sum())}
    if not is_kept.all():
        account[Dropped("conditions", "constant or collinear")] = ", ".join(
            np.array(names)[~is_kept]
        )
    names = [name for name, used in zip(all_names, is_independent, strict=True) if used]
    return design._replace(covariates=covariates[:, is_independent], names=names, account=account)
