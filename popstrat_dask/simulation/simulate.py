"""Type I error and power of region tests, by simulating traits on real genotypes."""

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pandas as pd
from dask.delayed import delayed

from popstrat_dask.association.membership import Windows, find_members
from popstrat_dask.association.p_values import PValueOptions
from popstrat_dask.association.region_model import (
    DEFAULT_CLASS,
    read_region_options,
    select_samples,
)
from popstrat_dask.association.region_scan import MAX_VARIANTS, read_carriers
from popstrat_dask.association.statistics import parse_test_names
from popstrat_dask.exceptions import InputError, InsufficientDataError
from popstrat_dask.execution.checkpoints import stream_with_checkpoints
from popstrat_dask.execution.scheduler import broadcast_value, get_thread_count
from popstrat_dask.genotypes.cohort import CohortLike
from popstrat_dask.genotypes.filters import Filters, split_list
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.io.design import Design, read_design
from popstrat_dask.io.model_spec import (
    CovariateOptions,
    document_model_keywords,
)
from popstrat_dask.io.pcs import PcsLike
from popstrat_dask.io.regions import Regions, RegionsLike
from popstrat_dask.io.tables import TableLike
from popstrat_dask.models.carriers import Carriers
from popstrat_dask.models.options import split_options
from popstrat_dask.results.run_summary import Dropped, SummaryEntries, build_attrs
from popstrat_dask.simulation.replicates import (
    MAX_BATCH_REPLICATES,
    Adjustment,
    Experiment,
    is_rejected,
)
from popstrat_dask.simulation.scenario_options import ByGroup, parse_scenario_options
from popstrat_dask.structure.memory_estimates import count_local_tasks
from popstrat_dask.typing import Floats, Ints

if TYPE_CHECKING:
    from popstrat_dask.io.kinship import KinshipLike

PAPER_TESTS = "score,ssu,ssuw,sum,uminp"
MAX_REGIONS = 1_000
MAX_REPLICATES = 10**8
MAX_RESAMPLES = 10**6
Z_95 = 1.959964


class SimulationOptions(CovariateOptions, Filters):
    """The filters, and the covariate keywords of `ModelSpec`."""


@document_model_keywords
def simulate(
    cohort: CohortLike,
    regions: RegionsLike | Windows,
    *,
    pheno: TableLike | None = None,
    group: str | None = None,
    case_fraction: ByGroup | None = None,
    group_mean: ByGroup | None = None,
    causal: int | None = None,
    effects: str | Sequence[float] | None = None,
    heritability: float | None = None,
    trait_type: str | None = None,
    tests: str | Sequence[str] = PAPER_TESTS,
    pcs: PcsLike | None = None,
    n_pcs: int | str | Sequence[int] | None = None,
    kinship: "KinshipLike | None" = None,
    p_value: str | Sequence[str] | None = None,
    replicates: int = 1_000,
    bootstrap: int = 200,
    alpha: float = 0.05,
    seed: int = 0,
    **options: Unpack[SimulationOptions],
) -> pd.DataFrame:
    """Estimate how often region tests reject, under a null or under causal variants.

    Parameters
    ----------
    cohort, regions, tests, kinship
        As in `region_tests`.
    pheno, group, case_fraction, group_mean
        A stratified trait: a sample table, its column of groups, and for each group the fraction of
        cases (``"EUR=0.9,AFR=0.1"`` or a dict), or else a quantitative trait's mean.
    causal, effects
        Each replicate draws `causal` variants of the region, with effects that are uniform
        between the two `effects`: log odds ratios, or residual standard deviations.
    heritability
        The fraction of the liability that is polygenic, from chromosomes without a region.
    trait_type
        ``"binary"``, the default unless `group_mean` is given, or ``"quantitative"``.
    {covar, covariates, missing_code, pcs}
    n_pcs
        The numbers of PCs to compare. By default 0, 1 and all.
    p_value
        One or more of the methods of `region_tests`. By default ``"bootstrap"``, or
        ``"asymptotic"`` with a kinship matrix, which treats a binary trait as quantitative.
    bootstrap
        Resamples in each replicate, for ``"bootstrap"`` and ``"refit"``.
    **options
        Also the filters of `Cohort.select`.

    Returns
    -------
    DataFrame
        A row for each region, test, number of PCs and method. `rate` is the fraction of p ≤ `alpha`
        with its 95% Wilson interval, among the `replicates` excluding those that `failed`.
    """
    spec, filters = split_options(options, SimulationOptions, pheno=pheno, pcs=pcs)
    scenario_options = parse_scenario_options(
        trait_type, group, case_fraction, group_mean, causal, effects, heritability
    )
    test_names = parse_test_names(tests)
    methods = split_list(p_value or ()) or ["bootstrap" if kinship is None else "asymptotic"]
    p_value_options = _parse_p_value_options(
        methods, test_names, bootstrap, alpha, has_kinship=kinship is not None
    )
    if not 1 <= replicates <= MAX_REPLICATES or replicates % 1:
        raise InputError(
            f"replicates must be an integer in [1, {MAX_REPLICATES:,}], got {replicates:,}."
        )
    replicates = int(replicates)  # 1e4 is a float
    pc_counts = _parse_pc_counts(n_pcs)
    region_choice = read_region_options(regions)

    selected_cohort, relatedness = select_samples(cohort, filters, kinship)
    grouped_cohort, labels = scenario_options.select_groups(selected_cohort, pheno)
    design = read_design(grouped_cohort.samples, spec | {"n_pcs": max(pc_counts, default=None)})
    pc_counts = pc_counts or sorted({0, min(1, design.n_pcs), design.n_pcs})
    analysed_cohort = grouped_cohort.take_samples(design.rows)
    if relatedness is not None:
        relatedness = relatedness.select_samples(
            np.searchsorted(selected_cohort.sample_rows, analysed_cohort.sample_rows)
        )
        relatedness.require_fit_memory(fit_count=count_local_tasks(get_thread_count()))
        relatedness.spectrum  # noqa: B018  decomposed here once, not on every worker
    selection = analysed_cohort.resolve_selection(DEFAULT_CLASS)
    table, carriers, contigs, region_entries = load_testable_regions(
        selection, region_choice.regions, scenario_options.causal
    )

    experiment = Experiment(
        scenario_options.build_scenario(analysed_cohort, labels[design.rows], contigs, seed),
        carriers,
        [Adjustment(select_covariates(design, pc_count), relatedness) for pc_count in pc_counts],
        p_value_options,
        test_names,
        seed,
    )
    counts = np.zeros(
        (2, len(table), len(test_names), len(pc_counts), len(p_value_options)), np.int64
    )
    counts[:, table["status"] == "ok"] = _run_experiment(experiment, replicates, alpha)
    result = _build_rate_table(
        table, {"test": test_names, "n_pcs": pc_counts, "method": methods}, counts, replicates
    )
    settings = scenario_options._asdict()
    settings = {"binary": settings.pop("family").has_cases, **settings}
    settings |= {"effects": list(scenario_options.effects), "tests": test_names}
    settings |= {"replicates": replicates, "bootstrap": bootstrap, "alpha": alpha, "seed": seed}
    settings |= {"p_value": methods, "n_pcs": pc_counts, "kinship": kinship is not None}
    result.attrs = build_attrs(
        "simulation",
        grouped_cohort.filter_counts | design.account | selection.summary_entries | region_entries,
        settings,
    )
    return result


def _parse_p_value_options(
    methods: Sequence[str], tests: Sequence[str], bootstrap: int, alpha: float, has_kinship: bool
) -> list[PValueOptions]:
    """Return the options of each method, and validate that its p-values can be at most `alpha`."""
    if not 0 < alpha < 1:
        raise InputError(f"alpha must be in (0, 1), got {alpha}.")
    p_value_options = [
        PValueOptions(name, bootstrap if PValueOptions(name).fixed else None) for name in methods
    ]
    for options in p_value_options:
        options.check(tests, has_kinship)
        if options.fixed and not 1 / alpha - 1 - 1e-9 <= bootstrap <= MAX_RESAMPLES:
            raise InputError(
                f"bootstrap must be {int(np.ceil(1 / alpha)) - 1:,} to {MAX_RESAMPLES:,} resamples "
                f"for alpha={alpha:g}, got {bootstrap:,}. Change bootstrap or p_value."
            )
    return p_value_options


def select_covariates(design: Design, pc_count: int) -> Floats:
    """Return the covariates of `design` with only its first `pc_count` PCs."""
    if pc_count > design.n_pcs:
        raise InputError(
            f"n_pcs must not exceed the {design.n_pcs} usable PCs, got {pc_count}. Check pcs."
        )
    return design.covariates[:, : len(design.names) - design.n_pcs + pc_count]


def load_testable_regions(
    selection: Selection, regions: Regions | Windows, causal: int
) -> tuple[pd.DataFrame, list[Carriers], Ints, SummaryEntries]:
    """Return the status table, the testable regions' carriers and contigs, and summary entries."""
    memberships = find_members(selection, regions)
    if len(memberships) > MAX_REGIONS:
        raise InputError(
            f"regions must have at most {MAX_REGIONS:,} entries, got {len(memberships):,}."
        )
    region_variants = [memberships[index] for index in range(len(memberships))]
    variant_counts = np.array([len(region.rows) for region in region_variants])
    status = np.select(
        [variant_counts == 0, variant_counts < causal, variant_counts > MAX_VARIANTS],
        ["no_variants", "fewer_variants_than_causal", "too_many_variants"],
        "ok",
    )
    testable_regions = [
        region for region, state in zip(region_variants, status, strict=True) if state == "ok"
    ]
    if not testable_regions:
        raise InsufficientDataError(
            f"No region has from {max(causal, 1)} to {MAX_VARIANTS:,} selected variants: they have "
            f"{variant_counts.min():,} to {variant_counts.max():,}. Check the MAF class and causal."
        )
    table = memberships.labels[["region"]].assign(n_variants=variant_counts, status=status)
    summary_entries = memberships.account | {"regions simulated": len(testable_regions)}
    summary_entries |= {
        Dropped("regions", reason): int((status == reason).sum())
        for reason in np.unique(status)
        if reason != "ok"
    }
    contigs = np.unique(
        selection.contig[np.concatenate([region.rows for region in testable_regions])]
    )
    return table, read_carriers(selection, testable_regions), contigs, summary_entries


def _parse_pc_counts(n_pcs: int | str | Sequence[int] | None) -> list[int]:
    tokens = [] if n_pcs is None else split_list(n_pcs)
    if not all(token.isdecimal() for token in tokens):
        raise InputError(f"n_pcs must list non-negative integers, such as 0,1,10, got {n_pcs!r}.")
    return list(dict.fromkeys(map(int, tokens)))


def _run_experiment(experiment: Experiment, replicates: int, alpha: float) -> Ints:
    """Count the rejections and the p-values in each cell of `Experiment.compute_p_values`."""
    cell_count = (
        len(experiment.regions) * len(experiment.adjustments) * len(experiment.p_value_options)
    )
    task_size = MAX_BATCH_REPLICATES * min(
        max(replicates // (64 * MAX_BATCH_REPLICATES), 1), max(64 // cell_count, 1)
    )
    shared_experiment = broadcast_value(experiment)
    starts = range(0, replicates, task_size)
    tasks = (
        delayed(_count_rejections)(
            shared_experiment, start, min(start + task_size, replicates), alpha
        )
        for start in starts
    )
    task_counts = stream_with_checkpoints(
        tasks, "Simulating", len(starts), key=(experiment, replicates, alpha)
    )
    return reduce(np.add, task_counts)


def _count_rejections(experiment: Experiment, start: int, end: int, alpha: float) -> Ints:
    p = experiment.compute_p_values(range(start, end))
    return np.stack([is_rejected(p, alpha).sum(axis=-1), np.isfinite(p).sum(axis=-1)])


def _build_rate_table(
    regions: pd.DataFrame, axes: dict[str, Sequence], counts: Ints, replicates: int
) -> pd.DataFrame:
    cells = pd.MultiIndex.from_product(list(axes.values()), names=list(axes)).to_frame(index=False)
    table = regions.merge(cells, how="cross")
    rejection_counts, p_value_counts = counts.reshape(2, -1)
    n = np.where(p_value_counts > 0, p_value_counts, np.nan)
    table["rate"] = rejection_counts / n
    table["ci_low"], table["ci_high"] = compute_wilson_interval(rejection_counts / n, n)
    table = table.assign(replicates=replicates, failed=replicates - p_value_counts)
    table.loc[(p_value_counts == 0) & (table["status"] == "ok"), "status"] = "no_p_value"
    trailing_columns = ["n_variants", "status"]
    return table[[*table.columns.drop(trailing_columns), *trailing_columns]]


def compute_wilson_interval(rate: Floats, n: Floats) -> tuple[Floats, Floats]:
    """Return the 95% Wilson interval for a proportion `rate` of `n` independent trials."""
    correction = Z_95**2 / n
    centre = (rate + correction / 2) / (1 + correction)
    half_width = np.sqrt(correction * rate * (1 - rate) + correction**2 / 4) / (1 + correction)
    return np.clip(centre - half_width, 0, rate), np.clip(centre + half_width, rate, 1)
