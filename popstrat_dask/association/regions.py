"""Region tests, and the search for differentiated regions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pandas as pd

from popstrat_dask.association.inflation import inflation
from popstrat_dask.association.membership import Windows
from popstrat_dask.association.p_values import PValueOptions
from popstrat_dask.association.region_model import (
    RegionModel,
    RegionOptions,
    prepare_models,
    read_region_options,
    select_samples,
)
from popstrat_dask.association.region_rows import add_mac_controls
from popstrat_dask.association.region_scan import Scan, scan_regions
from popstrat_dask.association.statistics import parse_test_names
from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.cohort import Cohort, CohortLike, open_cohort
from popstrat_dask.genotypes.filters import Filters, split_list
from popstrat_dask.io.design import Design, read_design, read_groups
from popstrat_dask.io.model_spec import (
    document_model_keywords,
)
from popstrat_dask.io.regions import RegionsLike
from popstrat_dask.io.tables import TableLike
from popstrat_dask.io.variant_lists import VariantsLike
from popstrat_dask.io.variant_sets import MasksLike, WeightsLike
from popstrat_dask.kernels.tails import build_p_columns
from popstrat_dask.models.options import AnalysisOptions, split_options
from popstrat_dask.results.run_summary import (
    NOT_TESTED,
    Dropped,
    Metric,
    SummaryEntries,
    add_scope,
    build_attrs,
)
from popstrat_dask.structure.groups import validate_group_count

if TYPE_CHECKING:
    from popstrat_dask.io.kinship import KinshipLike
    from popstrat_dask.models.mixed.relatedness import Relatedness

COLUMNS = (
    *("trait", "region", "n_variants", "test", "p_value", "neg_log_10_p_value", "method", "status"),
    *("resamples", "beta", "standard_error", "n_carriers", "mac", "mac_cases", "mac_controls"),
    *("chrom", "start", "end", "mask", "max_maf"),
)
MIN_REGIONS_FOR_LAMBDA = 20  # the median of fewer p-values is too noisy
MAX_GROUPS = 100
PAPER_WINDOWS = Windows(40, unit="variants")


@document_model_keywords
def region_tests(
    cohort: CohortLike,
    regions: RegionsLike | Windows,
    *,
    pheno: TableLike,
    trait: str | Sequence[str],
    kinship: "KinshipLike | None" = None,
    tests: str | Sequence[str] = "ssu,burden,skat",
    p_value: str = "auto",
    bootstrap: int | None = None,
    annotations: TableLike | None = None,
    masks: MasksLike | None = None,
    max_maf: float | str | Sequence[float] | None = None,
    weights: WeightsLike | None = None,
    condition: VariantsLike | None = None,
    seed: int = 0,
    **options: Unpack[AnalysisOptions],
) -> pd.DataFrame:
    """Test each region's variants together for association with one or more traits.

    Parameters
    ----------
    cohort
        A cohort, a store's path or an sgkit dataset.
    regions
        Anything that `read_regions` takes, or `Windows`.
    trait
        One or more columns of `pheno`. Each is analysed in the samples that have it.
    {pheno, covar, covariates, pcs, n_pcs, trait_type, missing_code}
    kinship
        A matrix from `kinship`, or its prefix: test under the mixed model.
    tests
        Any of score, ssu, ssuw, sum, uminp, t1, t5, fp, vt, erec, skat, burden, skato, acatv,
        acato and aspu, or ``"all"``.
    p_value
        ``"auto"`` resamples wherever an asymptotic p-value is small or untrustworthy. The others
        are ``"asymptotic"``, ``"pan"``, ``"saddlepoint"``, ``"bootstrap"`` and ``"refit"``.
    bootstrap
        The number of resamples for ``"bootstrap"`` and ``"refit"`` (10,000 by default), or the
        maximum per test for ``"auto"``.
    annotations, masks
        For sets of variants, as `read_regions` takes them.
    max_maf
        One or more cut-offs. Each region is tested at each, with the variants at or below it.
    weights
        Weights by variant, in place of Beta(1, 25) in SKAT, the burden, SKAT-O and ACAT.
    condition
        Variants to add to the covariates.
    seed
        Of the resamples.
    **options
        Also the filters of `Cohort.select`. The MAF class is ``"low,rare"`` by default.

    Returns
    -------
    DataFrame
        One row for each trait, region and test.

    Raises
    ------
    InputError
        If no region holds a variant, or the null model has no fit.
    """
    spec, filters = split_options(options, pheno=pheno)
    scan = Scan(parse_test_names(tests), PValueOptions(p_value, bootstrap), seed)
    scan.p_value_options.check(scan.tests, related=kinship is not None)
    region_options = read_region_options(regions, annotations, masks, max_maf, weights, condition)
    selected_cohort, relatedness = select_samples(cohort, filters, kinship)
    designs = {
        name: read_design(selected_cohort.samples, spec | {"trait": name})
        for name in split_list(trait)
    }
    if not designs:
        raise InputError("trait is empty. Pass the name of a column of pheno.")
    return _scan_traits(selected_cohort, region_options, designs, scan, relatedness)


def differentiated_regions(
    cohort: CohortLike,
    regions: RegionsLike | Windows = PAPER_WINDOWS,
    *,
    pheno: TableLike,
    group: str,
    tests: str | Sequence[str] = "ssu",
    seed: int = 0,
    **filters: Unpack[Filters],
) -> pd.DataFrame:
    """Find the regions whose variants differ most between ancestry groups.

    A stratified trait inflates their tests most, so they are the hard cases for an adjustment.
    Membership of a group is tested as a binary trait without covariates, asymptotically: each
    group against the rest, or the second of two against the first.

    Parameters
    ----------
    cohort, regions, tests, seed, **filters
        As `region_tests` takes them. By default the regions are runs of 40 variants.
    pheno, group
        A sample table, and its column of group labels.

    Returns
    -------
    DataFrame
        The rows of `region_tests`, most significant first. `trait` is the group that counts as
        cases, and `mean_r2` is the mean r² over the region's pairs of variants.
    """
    scan = Scan(parse_test_names(tests), PValueOptions("asymptotic"), seed, linkage=True)
    selected_cohort = open_cohort(cohort).select(**filters)
    rows, labels, entries = read_groups(selected_cohort.samples, pheno, group)
    names = validate_group_count(labels, group, MAX_GROUPS)
    if len(names) == 2:
        names = names[1:]
    intercept = np.ones((len(rows), 1))
    designs = {
        name: Design(rows, (labels == name) * 1.0, "binary", intercept, ["intercept"], 0, entries)
        for name in names
    }
    results = _scan_traits(selected_cohort, read_region_options(regions), designs, scan)
    results.attrs["kind"] = "differentiated_regions"
    results.attrs["settings"]["group"] = group
    return results.sort_values(
        "neg_log_10_p_value", ascending=False, kind="stable", ignore_index=True
    )


def _scan_traits(
    cohort: Cohort,
    region_options: RegionOptions,
    designs: dict[str, Design],
    scan: Scan,
    relatedness: "Relatedness | None" = None,
) -> pd.DataFrame:
    frames, entries_by_trait = [], {}
    models = prepare_models(cohort, region_options, list(designs.values()), relatedness)
    for name, model in zip(designs, models, strict=True):
        results, scan_entries = scan_regions(model, scan)
        frames.append(_build_result_table(results, model, name, scan))
        entries_by_trait[name] = model.account | scan_entries | _summarize_results(frames[-1], scan)
    result = pd.concat(frames, ignore_index=True)
    settings = {
        "traits": list(designs),
        "covariates": next(iter(designs.values())).names[1:],
        "maf_class": ",".join(sorted(cohort.rules.classes or ())) or region_options.default_class,
        "tests": scan.tests,
        "p_value": scan.p_value_options.method,
        "bootstrap": scan.p_value_options.resamples,
        "kinship": relatedness is not None,
        "seed": scan.seed,
    }
    entries = _merge_summaries(entries_by_trait)
    result.attrs = build_attrs("regions", entries, settings | region_options.settings())
    return result


def _build_result_table(
    results: pd.DataFrame, model: RegionModel, trait: str, scan: Scan
) -> pd.DataFrame:
    labels = model.members.labels.iloc[results["number"]].reset_index(drop=True)
    table = pd.concat([labels, results], axis=1).assign(trait=trait)
    table = add_mac_controls(table, model.groups[0].null.family.has_cases).assign(
        **build_p_columns(results["log_p"].to_numpy(float))
    )
    table = table.reindex(columns=[*COLUMNS, "mean_r2"] if scan.linkage else COLUMNS)
    return table.astype({"start": "Int64", "end": "Int64"})


def _summarize_results(table: pd.DataFrame, scan: Scan) -> SummaryEntries:
    p = table["p_value"].to_numpy().reshape(-1, len(scan.tests))
    tested_count = int((~np.isnan(p)).any(1).sum())
    entries: SummaryEntries = {Metric.REGION_COUNT: tested_count}
    if tested_count < len(p):
        entries[Dropped("regions", NOT_TESTED)] = len(p) - tested_count
    statuses = table["status"].value_counts().drop("ok", errors="ignore")
    entries |= {f"rows with status {status}": int(n) for status, n in statuses.items()}
    for name, column in zip(scan.tests, p.T, strict=True):
        if not scan.linkage and np.count_nonzero(~np.isnan(column)) >= MIN_REGIONS_FOR_LAMBDA:
            entries[f"lambda of {name}"] = round(inflation(column), 3)
    return entries


def _merge_summaries(entries_by_trait: dict[str, SummaryEntries]) -> SummaryEntries:
    """Return the entries common to all traits, then the others prefixed by their trait."""
    first, *_ = entries_by_trait.values()
    shared = {
        k: v for k, v in first.items() if all(a.get(k) == v for a in entries_by_trait.values())
    }
    return shared | {
        add_scope(label, f"{trait}: "): value
        for trait, entries in entries_by_trait.items()
        for label, value in entries.items()
        if label not in shared
    }
