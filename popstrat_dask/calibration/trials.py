"""Run every candidate on the same simulated traits, a batch of replicates per task."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from dask.delayed import delayed

from popstrat_dask.association.p_values import PValueOptions
from popstrat_dask.calibration.confounding import add_causal_effects
from popstrat_dask.execution.checkpoints import stream_with_checkpoints
from popstrat_dask.execution.scheduler import broadcast_value
from popstrat_dask.models.carriers import Carriers
from popstrat_dask.simulation.replicates import Adjustment, Experiment, is_rejected
from popstrat_dask.simulation.scenarios import Scenario
from popstrat_dask.typing import Floats

TYPE_I, POWER = "type I error", "power"
UNCONFOUNDED = "no confounding"
REPLICATES_PER_TASK = 50  # tasks take regions from each set in round-robin order
REGIONS_PER_TASK = 2


class Cell(NamedTuple):
    """The key of one estimated rate."""

    measure: str
    scenario: str
    regions: str


class Trials(NamedTuple):
    """The scenarios, regions and adjustments that a calibration simulates."""

    null_scenarios: dict[str, Scenario]
    power_scenarios: dict[str, Scenario]  # to which causal effects are added
    regions: dict[str, list[Carriers]]
    adjustments: Sequence[Adjustment]
    p_value_options: PValueOptions
    tests: Sequence[str]
    alpha: float
    seed: int

    def simulate_rejections(self, replicates: int) -> dict[Cell, Floats]:
        """Return rejections by (candidate, test, region, replicate): 1, 0, or NaN (failed fit)."""
        task_arguments = list(self._iterate_task_arguments(replicates))
        shared_trials = broadcast_value(self)
        tasks = (
            delayed(Trials.run_task)(shared_trials, *arguments) for arguments in task_arguments
        )
        arrays = defaultdict(list)
        for task_result in stream_with_checkpoints(
            tasks, "Trying adjustments", len(task_arguments), key=(self, replicates)
        ):
            for cell, rejected in task_result.items():
                arrays[cell].append(rejected)
        return {
            cell: np.concatenate(array, axis=-1).astype(float) for cell, array in arrays.items()
        }

    def run_task(self, measure: str, scenario: str, start: int, end: int) -> dict[Cell, Floats]:
        """Run one task. Under a null all regions share a trait; for power each has its own."""
        task_index = start // REPLICATES_PER_TASK
        replicate_indices = range(start, end)
        if measure == POWER:
            selected_regions = {
                name: region_set[task_index % len(region_set)]
                for name, region_set in self.regions.items()
            }
            return {
                Cell(POWER, scenario, name): self._compute_rejections(
                    add_causal_effects(self.power_scenarios[scenario], region),
                    [region],
                    replicate_indices,
                )
                for name, region in selected_regions.items()
                if name != "differentiated"
            }
        selected_sets = {
            name: [
                region_set[(REGIONS_PER_TASK * task_index + offset) % len(region_set)]
                for offset in range(min(REGIONS_PER_TASK, len(region_set)))
            ]
            for name, region_set in self.regions.items()
        }
        regions = [region for subset in selected_sets.values() for region in subset]
        rejected = self._compute_rejections(
            self.null_scenarios[scenario], regions, replicate_indices
        )
        arrays = np.split(
            rejected, np.cumsum([len(subset) for subset in selected_sets.values()])[:-1], axis=2
        )
        return {
            Cell(TYPE_I, scenario, name): array
            for name, array in zip(selected_sets, arrays, strict=True)
        }

    def _iterate_task_arguments(self, replicates: int) -> Iterator[tuple[str, str, int, int]]:
        # Power is compared between candidates on the same traits, so it needs fewer replicates.
        for measure, scenarios, replicate_count in (
            (TYPE_I, self.null_scenarios, replicates),
            (POWER, self.power_scenarios, replicates // 2),
        ):
            for scenario in scenarios:
                for start in range(0, replicate_count, REPLICATES_PER_TASK):
                    yield (
                        measure,
                        scenario,
                        start,
                        min(start + REPLICATES_PER_TASK, replicate_count),
                    )

    def _compute_rejections(
        self, scenario: Scenario, regions: list[Carriers], replicate_indices: range
    ) -> Floats:
        arrays = []
        for mixed, p_value_options in (
            (False, self.p_value_options),
            (True, PValueOptions("asymptotic")),
        ):
            if subset := [
                adjustment
                for adjustment in self.adjustments
                if (adjustment.relatedness is not None) == mixed
            ]:
                experiment = Experiment(
                    scenario, regions, subset, [p_value_options], self.tests, self.seed
                )
                arrays.append(experiment.compute_p_values(replicate_indices)[:, :, :, 0])
        p = np.concatenate(arrays, axis=2).transpose(2, 1, 0, 3)
        return np.where(np.isnan(p), np.nan, is_rejected(p, self.alpha)).astype(np.float16)
