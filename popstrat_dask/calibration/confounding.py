"""Null traits with the observed trait's values, confounded by structure in held-out variants."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from popstrat_dask.calibration.candidates import MAX_PCA_VARIANTS
from popstrat_dask.exceptions import InsufficientDataError
from popstrat_dask.genotypes.cohort import Cohort
from popstrat_dask.models.carriers import Carriers
from popstrat_dask.models.family import TraitFamily
from popstrat_dask.simulation.confounders import (
    POLYGENIC_VARIANTS,
    Confounder,
    Gradient,
    Polygenic,
    SmallGroup,
)
from popstrat_dask.simulation.scenarios import Scenario, Stratum
from popstrat_dask.structure.pca import pca
from popstrat_dask.typing import Floats

N_AXES = 10
NULL_EIGENVALUE_RATIO = 1.1  # by chance alone the top eigenvalues differ by about this factor
SMALL_GROUP_FRACTION = 0.04  # of the cohort
DEFAULT_STRENGTH = 0.2
MAX_STRENGTH = 0.8
NONCENTRALITY = 10  # of the true genetic effect; a region test then has a power near one half
MAX_EFFECT = 5.0


def build_weighted_axes(pc_sets: Iterable[xr.Dataset]) -> Floats:
    """Concatenate `pc_sets`, scaling each PC by its excess over the set's last eigenvalue."""
    axes = []
    for pcs in pc_sets:
        values = pcs["eigenvalue"].to_numpy()[:N_AXES]
        excess = np.sqrt(np.maximum(values / values[-1] - NULL_EIGENVALUE_RATIO, 1e-3))
        axes.append(pcs["sample_eigenvector"].to_numpy()[:, :N_AXES] * excess)
    return np.hstack(axes)


def compute_held_out_axes(held_out: Cohort, seed: int) -> Floats:
    """Compute ancestry axes from both common and uncommon variants, so as to favour neither."""
    pc_sets = []
    n_pcs = min(N_AXES, held_out.n_samples // 10)
    for maf_classes in ("common", "low,rare"):
        with suppress(InsufficientDataError):  # a cohort may lack either
            class_cohort = held_out.select(maf_class=maf_classes)
            pcs = pca(
                class_cohort, n_pcs=n_pcs, n_variants=MAX_PCA_VARIANTS, alleles=False, seed=seed
            )
            pc_sets.append(pcs)
    if not pc_sets:
        raise InsufficientDataError(
            "The held-out third of the genome has too few variants to estimate structure."
        )
    return build_weighted_axes(pc_sets)


def estimate_strength(y: Floats, axes: Floats) -> float:
    """Return the adjusted R² of the regression of `y` on `axes`, clipped at 0."""
    design = np.hstack([np.ones((len(y), 1)), axes])
    coefficients, _, rank, _ = np.linalg.lstsq(design, y)
    return max(
        0.0, float(1 - ((y - design @ coefficients) ** 2).sum() / (len(y) - rank) / y.var(ddof=1))
    )


def build_unconfounded_scenario(y: Floats, family: TraitFamily) -> Scenario:
    """Return a scenario whose traits are random permutations of `y`."""
    return Scenario(family, len(y), strata=[Stratum(np.arange(len(y)), np.sort(y))])


def build_null_scenarios(
    base_scenario: Scenario,
    held_out: Cohort,
    axes: Floats,
    groups: np.ndarray | None,
    strength: float,
    seed: int,
) -> dict[str, Scenario]:
    """Add each confounder to `base_scenario`.

    The small group has half of `strength`, and the polygenic confounder twice `strength`.
    """
    markers = held_out.resolve_selection()
    if (markers.maf_class == 0).any():
        markers = markers.take_variants(markers.maf_class == 0, "not common")
    polygenic = Polygenic(markers.draw_subset(POLYGENIC_VARIANTS, seed).read_calls())
    small_group = SmallGroup(axes, max(5, round(SMALL_GROUP_FRACTION * len(axes))))
    confounders: dict[str, tuple[Confounder, float]] = {
        "smooth gradient": (Gradient(axes), strength),
        "small group": (small_group, strength / 2),
        "polygenic": (polygenic, min(2 * strength, MAX_STRENGTH)),
    }
    if groups is not None:
        confounders = {
            "given groups": (Gradient(pd.get_dummies(groups).to_numpy(float)), strength)
        } | confounders
    return {
        name: replace(base_scenario, confounder=confounder, strength=fraction)
        for name, (confounder, fraction) in confounders.items()
    }


def add_causal_effects(scenario: Scenario, region: Carriers) -> Scenario:
    """Assign positive effects to half the variants of `region`, scaled for intermediate power."""
    g = region.to_dense()
    values = scenario.strata[0].values
    causal = math.ceil(region.n_variants / 2)
    causal_fraction = causal / region.n_variants
    # The variance of G·effects, where a fraction of the effects is uniform on (0, 1).
    variance = (
        causal_fraction**2 / 4 * g.sum(axis=1).var()
        + (causal_fraction / 3 - causal_fraction**2 / 4) * g.var(axis=0).sum()
    )
    information = len(g) * variance * scenario.family.compute_variance(np.asarray(values.mean()))
    max_effect = min(float(np.sqrt(NONCENTRALITY / information)), MAX_EFFECT)
    return replace(scenario, causal=causal, effects=(0.0, max_effect))
