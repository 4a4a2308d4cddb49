"""Evaluate all candidate adjustments for one cohort and trait."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from popstrat_dask.association.membership import Windows
from popstrat_dask.association.p_values import PValueOptions
from popstrat_dask.calibration import candidates, classification, confounding
from popstrat_dask.calibration.candidates import Candidate
from popstrat_dask.calibration.genome import select_regions, split_genome
from popstrat_dask.calibration.trials import UNCONFOUNDED, Trials
from popstrat_dask.genotypes.cohort import Cohort
from popstrat_dask.io.design import Design
from popstrat_dask.io.regions import Regions
from popstrat_dask.models.families import FAMILIES
from popstrat_dask.models.mixed.relatedness import Relatedness
from popstrat_dask.results.run_summary import SummaryEntries
from popstrat_dask.simulation.simulate import select_covariates

MAX_BOOTSTRAP_SAMPLES = 1_000  # above, asymptotic p-values are accurate at an alpha near 0.05
SCREENING_AXES = 5


@dataclass(frozen=True)
class CalibrationSettings:
    """The settings of a calibration."""

    tests: Sequence[str]
    alpha: float
    replicates: int
    strength: float | None
    seed: int


@dataclass(frozen=True, eq=False)
class CalibrationResult:
    """The results of a calibration's simulations."""

    advice: str
    choice: Candidate | None
    candidates: pd.DataFrame
    rates: pd.DataFrame
    pc_sets: dict[str, xr.Dataset]  # the evaluated PCs, from the retained variants
    summary_entries: SummaryEntries
    settings: dict[str, Any]


def evaluate_candidates(
    cohort: Cohort,
    design: Design,
    groups: np.ndarray | None,
    regions: Regions | Windows | None,
    relatedness: Relatedness | None,
    config: CalibrationSettings,
) -> CalibrationResult:
    """Evaluate every adjustment on the samples of `design`, whose PCs are the source "given"."""
    assert design.y is not None
    seed = config.seed
    split = split_genome(cohort, regions, seed)
    pc_sets, skipped_entries = candidates.compute_pc_sets(split.retained, seed)
    vectors = {source: pcs["sample_eigenvector"].to_numpy() for source, pcs in pc_sets.items()}
    if design.n_pcs:
        vectors["given"] = design.covariates[:, -design.n_pcs :]
    if relatedness is None:
        relatedness = candidates.find_relatedness(
            split.for_kinship, next(iter(pc_sets.values())), seed
        )
    if relatedness is None:
        skipped_entries["mixed model not tried"] = "hardly any close relatives"
    adjustments = candidates.list_candidates(select_covariates(design, 0), vectors, relatedness)

    axes = confounding.compute_held_out_axes(split.held_out, seed)
    observed_strength = confounding.estimate_strength(design.y, axes)
    strength = config.strength
    if strength is None:
        strength = min(
            max(confounding.DEFAULT_STRENGTH, observed_strength), confounding.MAX_STRENGTH
        )
    base_scenario = confounding.build_unconfounded_scenario(design.y, FAMILIES[design.trait_type])
    null_scenarios = confounding.build_null_scenarios(
        base_scenario, split.held_out, axes, groups, strength, seed
    )
    retained_axes = confounding.build_weighted_axes(pc_sets.values())
    main_axes = np.linalg.svd(retained_axes, full_matrices=False)[0][:, :SCREENING_AXES]
    p_value_options = PValueOptions("asymptotic")
    if cohort.n_samples <= MAX_BOOTSTRAP_SAMPLES:
        p_value_options = PValueOptions("bootstrap", round(5 / config.alpha) - 1)
    first_name = next(iter(null_scenarios))
    rejections = Trials(
        {UNCONFOUNDED: base_scenario} | null_scenarios,
        {UNCONFOUNDED: base_scenario} | {first_name: null_scenarios[first_name]},
        select_regions(split, main_axes),
        list(adjustments.values()),
        p_value_options,
        config.tests,
        config.alpha,
        seed,
    ).simulate_rejections(config.replicates)

    rates = classification.tabulate_rates(rejections, list(adjustments), config.tests)
    table = classification.classify_candidates(rates, rejections, list(adjustments), config.alpha)
    recommended = [
        candidate
        for candidate, label in zip(adjustments, table["verdict"], strict=True)
        if label == classification.RECOMMENDED
    ]
    summary_entries = (
        split.summary_entries | skipped_entries | {"adjustments tried": len(adjustments)}
    )
    summary_entries["share of the trait's variance that follows structure"] = round(
        observed_strength, 3
    )
    settings = vars(replace(config, strength=round(strength, 3)))
    settings |= {
        "p_value": p_value_options.method,
        "bootstrap": p_value_options.resamples,
        "scenarios": list(null_scenarios),
    }
    advice = classification.format_advice(table, rates, config.alpha)
    return CalibrationResult(
        advice, next(iter(recommended), None), table, rates, pc_sets, summary_entries, settings
    )
