"""Parse the options of `simulate` into a scenario."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import (
    InputError,
    InsufficientDataError,
    require_choice,
    require_fraction,
)
from popstrat_dask.genotypes.cohort import Cohort
from popstrat_dask.genotypes.filters import VariantRules, split_list
from popstrat_dask.io.tables import TableLike
from popstrat_dask.models.families import FAMILIES
from popstrat_dask.models.family import TraitFamily
from popstrat_dask.simulation.confounders import POLYGENIC_VARIANTS, Polygenic
from popstrat_dask.simulation.scenarios import PAPER_LOG_ODDS, Scenario, build_case_stratum
from popstrat_dask.structure.groups import select_samples_in_groups

ByGroup = str | Mapping[str, float]


class ScenarioOptions(NamedTuple):
    """The validated scenario options."""

    family: TraitFamily
    group: str | None
    by_group: dict[str, float]  # case fractions, or means
    causal: int
    effects: tuple[float, float]
    heritability: float

    def select_groups(self, cohort: Cohort, pheno: TableLike | None) -> tuple[Cohort, np.ndarray]:
        """Return the samples of the groups in `by_group`, and their group labels."""
        if self.group is None:
            return cohort, np.full(cohort.n_samples, "")
        if pheno is None:
            raise InputError(f"group={self.group!r} requires a sample table. Pass pheno.")
        return select_samples_in_groups(cohort, pheno, self.group, self.by_group)

    def build_scenario(
        self, cohort: Cohort, labels: np.ndarray, tested_contigs: np.ndarray, seed: int
    ) -> Scenario:
        """Build the scenario for `cohort`, whose regions are on `tested_contigs`."""
        scenario = Scenario(self.family, cohort.n_samples, causal=self.causal, effects=self.effects)
        if self.group is None:
            scenario = replace(scenario, baseline=PAPER_LOG_ODDS if self.family.has_cases else 0.0)
        elif self.family.has_cases:
            groups = self.by_group.items()
            strata = [
                build_case_stratum(np.flatnonzero(labels == name), fraction)
                for name, fraction in groups
            ]
            if np.ptp(np.concatenate([stratum.values for stratum in strata])) == 0:
                raise InputError(
                    f"case_fraction={self.by_group} yields no cases or no controls. "
                    "Pass fractions that yield both."
                )
            scenario = replace(scenario, strata=strata)
        else:
            scenario = replace(
                scenario, baseline=pd.Series(labels).map(self.by_group).to_numpy(float)
            )
        if not self.heritability:
            return scenario
        # Exclude the tested chromosomes, where LD would cause true association in a null region.
        common_variants = replace(cohort, rules=VariantRules()).resolve_selection(
            "common", autosomes_only=True
        )
        is_untested_contig = ~np.isin(common_variants.contig, tested_contigs)
        if not is_untested_contig.any():
            raise InsufficientDataError(
                "heritability requires common variants on an autosome without a region, found "
                "none. Pass regions on fewer chromosomes."
            )
        block = (
            common_variants.take_variants(is_untested_contig, "")
            .draw_subset(POLYGENIC_VARIANTS, seed)
            .read_calls()
        )
        return replace(scenario, confounder=Polygenic(block), strength=self.heritability)


def parse_scenario_options(
    trait_type: str | None,
    group: str | None,
    case_fraction: ByGroup | None,
    group_mean: ByGroup | None,
    causal: int | None,
    effects: str | Sequence[float] | None,
    heritability: float | None,
) -> ScenarioOptions:
    """Validate and parse the scenario parameters of `simulate`."""
    resolved_trait_type = trait_type or ("binary" if group_mean is None else "quantitative")
    family = FAMILIES[require_choice("trait type", resolved_trait_type, FAMILIES)]
    by_group = case_fraction if family.has_cases else group_mean
    inapplicable_option = group_mean if family.has_cases else case_fraction
    if inapplicable_option is not None:
        raise InputError(
            "case_fraction requires a binary trait and group_mean a quantitative trait, got "
            f"trait_type={resolved_trait_type!r}. Pass only the matching option."
        )
    if (group is None) != (by_group is None):
        raise InputError(
            "A stratified trait requires both group and either case_fraction or group_mean, got "
            f"{group!r} and {by_group!r}. Example: --group super_pop "
            "--case-fraction EUR=0.9,AFR=0.1."
        )
    if (not causal) != (effects is None) or (causal or 0) < 0:
        raise InputError(
            "A power simulation requires both a positive causal count and a range of effects, got "
            f"causal={causal}, effects={effects!r}. Example: --causal 8 --effects=0,1.1."
        )
    if group is None and not causal and heritability is None:
        raise InputError(
            "No scenario is specified. Pass --group with --case-fraction for a stratified null, "
            "--causal with --effects for power, or --heritability (0 for a plain null)."
        )
    if not 0 <= (heritability or 0) < 1:
        raise InputError(f"heritability must be in [0, 1), got {heritability}.")
    values = {} if by_group is None else _parse_group_values(by_group)
    if family.has_cases:
        for name, value in values.items():
            require_fraction(f"The case fraction of {name}", value)
    return ScenarioOptions(
        family, group, values, causal or 0, _parse_effect_range(effects), heritability or 0
    )


def _parse_group_values(specification: ByGroup) -> dict[str, float]:
    if isinstance(specification, str):
        pairs: list[Any] = [item.rpartition("=")[::2] for item in split_list(specification)]
    else:
        pairs = list(specification.items())
    values = {str(name).strip(): pd.to_numeric(value, errors="coerce") for name, value in pairs}
    if (
        not values
        or len(values) < len(pairs)
        or "" in values
        or not np.isfinite([*values.values()]).all()
    ):
        raise InputError(
            "case_fraction and group_mean must list each group once as NAME=NUMBER, got "
            f"{specification!r}. Example: EUR=0.9,AFR=0.1."
        )
    return {name: float(value) for name, value in values.items()}


def _parse_effect_range(effects: str | Sequence[float] | None) -> tuple[float, float]:
    bounds = pd.to_numeric(split_list((0, 0) if effects is None else effects), errors="coerce")
    if len(bounds) != 2 or not (np.isfinite(bounds).all() and bounds[0] <= bounds[1]):
        raise InputError(f"effects must be LOW,HIGH, such as -1.1,1.1, got {effects!r}.")
    return float(bounds[0]), float(bounds[1])
