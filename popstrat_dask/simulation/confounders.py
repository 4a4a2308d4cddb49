"""Confounders: associations of a trait with population structure, without a causal variant."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.random import Generator

from popstrat_dask.kernels.blocks import Block
from popstrat_dask.kernels.products import compute_standardised_values, multiply_block_transposed
from popstrat_dask.typing import Floats

POLYGENIC_VARIANTS = 2_000


class Confounder(Protocol):
    def draw_patterns(self, rngs: Sequence[Generator]) -> Floats:
        """Return one (n,) pattern of arbitrary scale for each replicate's generator in `rngs`."""


@dataclass(frozen=True)
class Gradient:
    """A random direction through `axes` (n, k). With indicator columns, random group means."""

    axes: Floats

    def draw_patterns(self, rngs: Sequence[Generator]) -> Floats:
        return np.stack([rng.standard_normal(self.axes.shape[1]) for rng in rngs]) @ self.axes.T


@dataclass(frozen=True)
class SmallGroup:
    """A random sample and its nearest neighbours along `axes` (n, k), `size` samples in total."""

    axes: Floats
    size: int

    def draw_patterns(self, rngs: Sequence[Generator]) -> Floats:
        centres = self.axes[[rng.integers(len(self.axes)) for rng in rngs]]
        distance = (self.axes**2).sum(axis=1) - 2 * centres @ self.axes.T
        sample_indices = np.argpartition(distance, self.size - 1, axis=1)[:, : self.size]
        pattern = np.zeros(distance.shape)
        np.put_along_axis(pattern, sample_indices, 1.0, axis=1)
        return pattern


@dataclass(frozen=True)
class Polygenic:
    """Normally distributed effects of all variants in `block`, correlated between relatives."""

    block: Block

    def draw_patterns(self, rngs: Sequence[Generator]) -> Floats:
        effects = np.stack([rng.standard_normal(self.block.n_variants) for rng in rngs], axis=1)
        return multiply_block_transposed(
            self.block, compute_standardised_values(self.block), effects
        ).T
