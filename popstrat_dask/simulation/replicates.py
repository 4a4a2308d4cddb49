"""Test simulated traits, a batch of replicates at a time. Plain arrays: no Dask, no files."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from popstrat_dask.association.p_values import PValueOptions, compute_region_p_values
from popstrat_dask.association.resampling import compute_bootstrap_p_values, derive_resampling_keys
from popstrat_dask.association.statistics import TESTS
from popstrat_dask.exceptions import ConvergenceError
from popstrat_dask.models.carriers import Carriers
from popstrat_dask.models.families import GAUSSIAN
from popstrat_dask.models.mixed.relatedness import InvalidKinshipError, Relatedness
from popstrat_dask.models.null import fit_null_model
from popstrat_dask.simulation.scenarios import Scenario
from popstrat_dask.typing import Floats

MAX_BATCH_REPLICATES = 64  # replicates whose null models are fitted together
MAX_BATCH_ELEMENTS = 2**22


class Adjustment(NamedTuple):
    """A null model's covariates (n, q), and its kinship if it is a mixed model."""

    covariates: Floats
    relatedness: Relatedness | None = None


class Experiment(NamedTuple):
    """The configuration that all replicates share."""

    scenario: Scenario
    regions: Sequence[Carriers]
    adjustments: Sequence[Adjustment]
    p_value_options: Sequence[PValueOptions]
    tests: Sequence[str]
    seed: int

    def compute_p_values(self, replicates: range) -> Floats:
        """Return p-values by (region, test, adjustment, method, replicate); NaN for failed fits.

        All adjustments use the same traits and resamples, so that comparisons are paired.
        """
        shape = len(self.regions), len(self.tests), len(self.adjustments), len(self.p_value_options)
        p = np.full((*shape, len(replicates)), np.nan)
        # Without causal variants all regions use the same trait.
        region_slices = (
            [slice(region_index, region_index + 1) for region_index in range(shape[0])]
            if self.scenario.causal
            else [slice(None)]
        )
        for columns in self._iterate_batches(len(replicates)):
            replicate_indices = replicates[columns]
            keys = derive_resampling_keys(self.seed, replicate_indices)
            for region_slice in region_slices:
                regions = self.regions[region_slice]
                traits = self.scenario.draw_traits(self.seed, replicate_indices, regions[0])
                for adjustment_index, adjustment in enumerate(self.adjustments):
                    self._fill_p_values(
                        traits,
                        keys,
                        regions,
                        adjustment,
                        p[region_slice, :, adjustment_index, :, columns],
                    )
        return p

    def _iterate_batches(self, replicate_count: int) -> Iterator[slice]:
        variant_count = max(region.n_variants for region in self.regions)
        resample_count = max(
            options.budget(1) if options.fixed else 1 for options in self.p_value_options
        )
        elements_per_replicate = max(
            variant_count * max(variant_count, resample_count), 4 * self.scenario.n_samples
        )
        batch_size = min(max(MAX_BATCH_ELEMENTS // elements_per_replicate, 1), MAX_BATCH_REPLICATES)
        return (slice(start, start + batch_size) for start in range(0, replicate_count, batch_size))

    def _fill_p_values(
        self,
        traits: Floats,
        keys: np.ndarray,
        regions: Sequence[Carriers],
        adjustment: Adjustment,
        out: Floats,
    ) -> None:
        """Fill `out` (region, test, method, replicate) for traits whose null model converges."""
        covariates, relatedness = adjustment
        fit = fit_null_model(traits, covariates, self.scenario.family)
        converged_indices = np.flatnonzero(fit.converged)
        if len(converged_indices) == 0:
            return
        fit, keys = fit[converged_indices], keys[converged_indices]
        for method_index, options in enumerate(self.p_value_options):
            if options.method == "bootstrap":
                by_region = compute_bootstrap_p_values(
                    fit, regions, self.tests, keys, options.budget(1)
                )
                for region_index, region_result in enumerate(by_region):
                    out[region_index, :, method_index][:, converged_indices] = [
                        region_result[name] for name in self.tests
                    ]
            elif options.method == "asymptotic" and all(TESTS[name].tail for name in self.tests):
                batch_fit = fit
                if relatedness is not None:  # a binary trait is treated as quantitative
                    batch_fit = fit_null_model(fit.y, covariates, GAUSSIAN, relatedness)
                for region_index, region in enumerate(regions):
                    scores = batch_fit.compute_scores(region)
                    log_p = [
                        compute(scores) for name in self.tests if (compute := TESTS[name].tail)
                    ]
                    out[region_index, :, method_index][:, converged_indices] = np.exp(log_p)
            else:
                for fit_index, (column, key) in enumerate(
                    zip(converged_indices, keys, strict=True)
                ):
                    with suppress(ConvergenceError, InvalidKinshipError):  # counted as failed
                        null = fit[fit_index]
                        if relatedness is not None:
                            null = fit_null_model(null.y, covariates, null.family, relatedness)
                        results = compute_region_p_values(null, regions, self.tests, options, key)
                        by_test = [[row[name].log_p for name in self.tests] for row in results]
                        out[:, :, method_index, column] = np.exp(by_test)


def is_rejected(p: Floats, alpha: float) -> np.ndarray:
    """Return the mask p ≤ `alpha`, with a rounding tolerance for resampled p-values equal to it."""
    return p <= alpha * (1 + 1e-12)
