"""Generative models of simulated traits.

Every scenario defines a liability, ``baseline + confounder + G·effects + noise``. The noise is
logistic for a binary trait, so that effects are log odds ratios, and otherwise standard normal.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from popstrat_dask.execution.seeds import create_generator
from popstrat_dask.models.carriers import Carriers
from popstrat_dask.models.family import TraitFamily
from popstrat_dask.simulation.confounders import Confounder
from popstrat_dask.typing import Floats, Ints

PAPER_LOG_ODDS = -np.log(3)  # a prevalence of 25% among non-carriers


class Stratum(NamedTuple):
    """Samples that are assigned the fixed trait `values` in order of liability."""

    sample_indices: Ints
    values: Floats  # ascending


@dataclass(frozen=True)
class Scenario:
    """A generative model of traits.

    Attributes
    ----------
    baseline
        A scalar, or one value per sample.
    strata
        A partition of the samples that fixes the case count or the trait distribution.
        If empty, a case has a positive liability, and a quantitative trait is the liability.
    strength
        The confounder's variance as a fraction of the variance of confounder plus noise.
    causal, effects
        Each replicate draws `causal` variants of the region, and for each an effect per
        minor allele, uniform between the two `effects`.
    """

    family: TraitFamily
    n_samples: int
    baseline: Floats | float = 0.0
    strata: Sequence[Stratum] = ()
    confounder: Confounder | None = None
    strength: float = 0.0
    causal: int = 0
    effects: tuple[float, float] = (0.0, 0.0)

    def draw_traits(
        self, seed: int, replicates: Sequence[int], region: Carriers | None = None
    ) -> Floats:
        """Draw (replicates, n) traits. Each depends on `seed` and its replicate index only."""
        rngs = [create_generator(seed, "replicate", index) for index in replicates]
        noise = np.stack([self.family.draw_noise(rng, self.n_samples) for rng in rngs])
        liability = self.baseline + noise
        if self.confounder is not None:
            pattern = self.confounder.draw_patterns(rngs)
            pattern = pattern - pattern.mean(axis=1, keepdims=True)
            pattern /= np.maximum(pattern.std(axis=1, keepdims=True), 1e-12)
            liability += (
                self.family.noise_sd * np.sqrt(self.strength / (1 - self.strength)) * pattern
            )
        if self.causal and region is not None:
            liability += (
                np.stack([self._draw_effects(rng, region) for rng in rngs])
                @ region.to_sparse_transpose()
            )
        if not self.strata:
            return self.family.convert_liability(liability)
        traits = np.empty_like(liability)
        for sample_indices, values in self.strata:
            order = sample_indices[np.argsort(liability[:, sample_indices], axis=1)]
            np.put_along_axis(traits, order, values[None], axis=1)
        return traits

    def _draw_effects(self, rng: Generator, region: Carriers) -> Floats:
        effects = np.zeros(region.n_variants)
        causal = rng.permutation(region.n_variants)[: self.causal]
        effects[causal] = rng.uniform(*self.effects, len(causal))
        return effects


def build_case_stratum(sample_indices: Ints, fraction: float) -> Stratum:
    """Return a stratum with a `fraction` of cases, rounded to the nearest sample."""
    n_cases = int(fraction * len(sample_indices) + 0.5)
    return Stratum(
        sample_indices,
        (np.arange(len(sample_indices)) >= len(sample_indices) - n_cases).astype(float),
    )
