"""Study steps that only the two papers need."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, Unpack

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from popstrat_dask.association.region_model import read_region_options
from popstrat_dask.exceptions import InputError, require_choice
from popstrat_dask.genotypes.cohort import Cohort, CohortLike, open_cohort
from popstrat_dask.genotypes.filters import Filters, split_list
from popstrat_dask.io.contigs import match_contigs
from popstrat_dask.io.design import read_design, read_groups
from popstrat_dask.io.pcs import PcsLike
from popstrat_dask.io.regions import RegionsLike, read_regions
from popstrat_dask.io.tables import TableLike
from popstrat_dask.models.families import BINOMIAL
from popstrat_dask.models.null import fit_null_model
from popstrat_dask.results.run_summary import RunSummary
from popstrat_dask.simulation.replicates import MAX_BATCH_REPLICATES
from popstrat_dask.simulation.scenario_options import parse_scenario_options
from popstrat_dask.simulation.simulate import load_testable_regions
from popstrat_dask.structure.groups import select_samples_in_groups
from popstrat_dask.structure.kinship import kinship
from popstrat_dask.structure.locus import ld_matrix
from popstrat_dask.structure.significance import tracy_widom
from popstrat_dask.study.tables import add_result_attrs

LD_QUANTILES = {"weak": (0, 0.25), "moderate": (0.5, 0.9), "strong": (0.98, 1)}  # of mean r²


def select(cohort: CohortLike, **filters: Unpack[Filters]) -> Cohort:
    """Narrow a cohort, as `Cohort.select` does."""
    return open_cohort(cohort).select(**filters)


def select_groups(
    cohort: CohortLike, *, pheno: TableLike, group: str, names: str | Sequence[str] | Mapping
) -> Cohort:
    """Keep the samples whose label in the column `group` is among `names`.

    `names` may be case fractions, such as ``EUR=0.9,AFR=0.1``, of which only the groups count.
    """
    requested_groups = [word.partition("=")[0].strip() for word in split_list(names)]
    return select_samples_in_groups(open_cohort(cohort), pheno, group, requested_groups)[0]


def other_chromosomes(cohort: CohortLike, *, regions: RegionsLike) -> Cohort:
    """Keep the autosomes without a region, so that the regions' variants affect no PC.

    A cohort that has no other autosome is returned unchanged, with a note in its summary.
    """
    selected_cohort = open_cohort(cohort)
    chroms = read_regions(regions).intervals["chrom"]
    tested = match_contigs(chroms.unique().tolist(), selected_cohort.store.contigs)
    other_contigs = np.setdiff1d(
        selected_cohort.resolve_selection(autosomes_only=True).get_column("contig"), tested
    )
    if len(other_contigs) == 0:
        return replace(
            selected_cohort,
            filter_counts=selected_cohort.filter_counts | {"autosomes without a region": "none"},
        )
    return replace(
        selected_cohort,
        rules=replace(selected_cohort.rules, contigs=frozenset(other_contigs.tolist())),
    )


def group_sizes(cohort: CohortLike, *, pheno: TableLike, group: str, subgroup: str) -> pd.DataFrame:
    """Count the samples of each subgroup of each group."""
    samples = open_cohort(cohort).samples
    labels = {}
    for name, column in {"group": group, "subgroup": subgroup}.items():
        rows, column_labels, _ = read_groups(samples, pheno, column)
        labels[name] = pd.Series(column_labels, rows)
    sizes = pd.DataFrame(labels).groupby(list(labels), dropna=False).size()
    return add_result_attrs(sizes.reset_index(name="samples"), {})


def example_region(
    regions: RegionsLike, *, name: str, ld: Literal["weak", "moderate", "strong"] = "moderate"
) -> pd.DataFrame:
    """Return one region, renamed to `name`.

    Parameters
    ----------
    regions, ld
        From a result of `differentiated_regions`, the most differentiated window among the
        quarter with the lowest mean r², those from the median to the 90th percentile, or the top
        2%. From any other regions, the one that has the name already, or the only one.
    """
    if isinstance(regions, pd.DataFrame) and "mean_r2" in regions:
        return _select_window_by_ld(regions, name, ld)
    region_set = read_regions(regions)
    region_index = (
        region_set.names.index(require_choice("region", name, region_set.names))
        if len(region_set) > 1
        else 0
    )
    intervals = region_set.intervals[region_set.intervals["region"] == region_index]
    if intervals.empty:
        raise InputError(f"{name} must be an interval, such as 5:126750154-126764090.")
    return add_result_attrs(intervals.assign(region=name).reset_index(drop=True), {})


def _select_window_by_ld(windows: pd.DataFrame, name: str, ld: str) -> pd.DataFrame:
    tested = windows.dropna(subset=["neg_log_10_p_value", "mean_r2"]).drop_duplicates("region")
    if tested.empty:
        raise InputError("No window could be tested. Pass the region, or use smaller windows.")
    full_windows = tested[
        tested["n_variants"] == tested["n_variants"].max()
    ]  # not a chromosome's tail
    low, high = full_windows["mean_r2"].quantile(LD_QUANTILES[ld], interpolation="nearest")
    candidates = full_windows[full_windows["mean_r2"].between(low, high)]
    window = candidates.nlargest(1, "neg_log_10_p_value")
    summary_entries = {"candidate windows": len(candidates), "window": window["region"].iloc[0]}
    summary_entries |= {"mean r²": window["mean_r2"].iloc[0]}
    summary_entries |= {"−log₁₀ p": window["neg_log_10_p_value"].iloc[0]}
    intervals = window[["region", "chrom", "start", "end"]].assign(region=name)
    return add_result_attrs(intervals.reset_index(drop=True), summary_entries)


def ld_by_group(
    cohort: CohortLike,
    region: RegionsLike,
    *,
    pheno: TableLike,
    group: str,
    **filters: Unpack[Filters],
) -> xr.Dataset:
    """Return r² within each group, for the variants of a region that the pooled samples select.

    It is NaN for a variant that does not vary in the group.
    """
    selected_cohort = open_cohort(cohort).select(**filters)
    rows, labels, _ = read_groups(selected_cohort.samples, pheno, group)
    pooled = ld_matrix(selected_cohort.take_samples(rows), region)
    index = pooled["variant_index"].to_numpy()
    names = np.unique(labels).tolist()
    unfiltered_cohort = replace(
        selected_cohort, rules=replace(selected_cohort.rules, classes=None, min_mac=0)
    )
    r2 = np.full((len(names), len(index), len(index)), np.nan)
    for name, group_r2 in zip(names, r2, strict=True):
        group_ld = ld_matrix(unfiltered_cohort.take_samples(rows[labels == name]), region)
        _, pooled_index, group_index = np.intersect1d(
            index, group_ld["variant_index"], return_indices=True
        )
        group_r2[np.ix_(pooled_index, pooled_index)] = group_ld["r2"].to_numpy()[
            np.ix_(group_index, group_index)
        ]
    result = pooled.assign(group_r2=(("groups", "variants", "variants_2"), r2))
    return result.assign_coords(groups=np.array(names, object))


def group_score(
    cohort: CohortLike,
    regions: RegionsLike,
    *,
    pcs: PcsLike,
    causal: int,
    effects: str | Sequence[float],
    n_pcs: int | None = None,
    replicates: int = 1_000,
    seed: int = 0,
    **filters: Unpack[Filters],
) -> pd.DataFrame:
    """Measure how much of a region's signal the PCs absorb, on the traits that `simulate` draws.

    The PC-defined group score is the linear predictor of a logistic regression of the trait on
    the PCs. It is tested against the region's burden, the sum of its minor alleles.

    Returns
    -------
    DataFrame
        For each region, the medians over the replicates of the score's squared correlation with
        the burden, `r2_score`, and of its `p_value`; and `r2_pcs`, the fraction of the burden's
        variance that the PCs explain, which no trait's score can exceed.
    """
    options = parse_scenario_options("binary", None, None, None, causal, effects, None)
    if replicates < 1:
        raise InputError(f"replicates must be at least 1, got {replicates}.")
    selected_cohort = open_cohort(cohort).select(**filters)
    design = read_design(selected_cohort.samples, {"pcs": pcs, "n_pcs": n_pcs})
    selected_cohort = selected_cohort.take_samples(design.rows)
    covariates = design.covariates
    choice = read_region_options(regions)
    selection = selected_cohort.resolve_selection(choice.default_class)
    table, carriers, contigs, summary_entries = load_testable_regions(
        selection, choice.regions, causal
    )
    scenario = options.build_scenario(selected_cohort, np.array([]), contigs, seed)
    rows = []
    for region in carriers:
        burden = region.compute_burden(np.ones(region.n_variants))
        r2 = []
        for start in range(0, replicates, MAX_BATCH_REPLICATES):
            traits = scenario.draw_traits(
                seed, range(start, min(start + MAX_BATCH_REPLICATES, replicates)), region
            )
            fit = fit_null_model(traits, covariates, BINOMIAL)
            r2 += _compute_r2(special.logit(fit.mean[fit.converged]), burden).tolist()
        median = np.median(r2) if r2 else np.nan
        p_value = special.betainc(
            (len(covariates) - 2) / 2, 0.5, 1 - median
        )  # the t-test of a correlation
        explained = float(_compute_r2(covariates @ np.linalg.lstsq(covariates, burden)[0], burden))
        rows.append((explained, median, p_value, replicates - len(r2)))
    usable_index = table.index[table["status"] == "ok"]
    table = table.join(
        pd.DataFrame(rows, usable_index, ["r2_pcs", "r2_score", "p_value", "failed"])
    )
    return add_result_attrs(table, design.account | selection.summary_entries | summary_entries)


def eigenvalues(
    cohort: CohortLike,
    *,
    matrix: Literal["grm", "cov", "ibs"],
    n_variants: int | None = None,
    seed: int = 0,
    **filters: Unpack[Filters],
) -> pd.DataFrame:
    """List every positive eigenvalue of a centred similarity matrix, with its Tracy-Widom test.

    Returns
    -------
    DataFrame
        The columns of `tracy_widom` and `cumulative_variance`; and, the same in every row,
        `n_variants`, `n_above_1` and `n_significant`.
    """
    kinship_result = kinship(cohort, matrix=matrix, n_variants=n_variants, seed=seed, **filters)
    similarity = kinship_result["similarity"].to_numpy().astype(float)
    similarity -= similarity.mean(axis=0)
    similarity -= similarity.mean(axis=1, keepdims=True)
    values = np.linalg.eigvalsh(similarity)
    tested = tracy_widom(values[values > 1e-6 * values[-1]])  # the matrix was in single precision
    table = tested.assign(
        cumulative_variance=tested["eigenvalue"].cumsum() / np.trace(similarity),
        n_variants=RunSummary.from_attrs(kinship_result.attrs).variant_count,
        n_above_1=int((values > 1).sum()),
        n_significant=int(tested["significant"].sum()),
    )
    table.attrs = kinship_result.attrs | {"kind": "table", "settings": {}}
    return table


def _compute_r2(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the squared correlation of `y` (n,) with each of `x` (..., n)."""
    x = x - x.mean(axis=-1, keepdims=True)
    y = y - y.mean()
    return (x @ y) ** 2 / ((x**2).sum(axis=-1) * (y @ y))
