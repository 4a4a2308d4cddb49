"""The rows of a region's results: p-values, counts and the burden's effect."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from popstrat_dask.association.p_values import PValue
from popstrat_dask.association.statistics import TESTS, get_flat_weights
from popstrat_dask.kernels.carriers import count_carriers
from popstrat_dask.models.carriers import Carriers
from popstrat_dask.models.null import NullModel
from popstrat_dask.models.scores import ScoreStatistics, compute_reciprocal
from popstrat_dask.typing import Bools, Floats, Ints

ROW = np.dtype(
    [
        *[("number", int), ("chrom", object), ("start", float), ("end", float), ("mean_r2", float)],
        *[("test", object), ("log_p", float), ("method", object), ("status", object)],
        *[("resamples", int), ("is_unconverged", bool), ("n_variants", int), ("n_carriers", int)],
        *[("mac", int), ("mac_cases", int), ("beta", float), ("standard_error", float)],
    ]
)


class Burden(NamedTuple):
    """The variants that a test uses, and the effect of their weighted sum."""

    n_variants: int = 0
    n_carriers: int = 0
    mac: int = 0
    mac_cases: int = 0
    beta: float = np.nan
    standard_error: float = np.nan


def compute_burdens(
    null: NullModel, is_case: Bools, carriers: Carriers, scores: ScoreStatistics, weights: Floats
) -> list[Burden]:
    """Count each region's carriers of the variants with a weight, and estimate the effect."""
    mac = scores.variants.mac
    mean = (mac * weights).sum(-1) * compute_reciprocal((mac * (weights != 0)).sum(-1))
    per_allele = weights * compute_reciprocal(mean)[..., None]  # the mean allele gets the weight 1
    columns = (
        *_count_burden(is_case, carriers, weights),
        *null.estimate_effect(carriers, scores, per_allele),
    )
    return list(map(Burden, *(np.ravel(column).tolist() for column in columns), strict=False))


def _count_burden(is_case: Bools, carriers: Carriers, weights: Floats) -> Ints:
    """Return the first four fields of `Burden`. A haploid call has the code 2, but one allele."""
    is_used, variants = np.atleast_2d(weights != 0), carriers.variants
    counts = count_carriers(*carriers[:4], is_used, is_case)
    counts[2] = (variants.mac * is_used).sum(-1)
    if variants.case_mac is not None:
        case_mac = np.where(is_used, variants.case_mac, 0).sum(-1)
        counts[3] = np.where(np.isnan(case_mac), np.minimum(counts[3], counts[2]), case_mac)
    return counts


def build_rows(
    null: NullModel,
    locations: Sequence[tuple[Any, ...]],
    carriers: Carriers,
    scores: ScoreStatistics,
    p_values: Sequence[dict[str, PValue]],
    unpooled: Carriers,
) -> Iterator[tuple[Any, ...]]:
    """Yield a `ROW` for each test and region in a batch, prefixed by its `locations` entry."""
    is_case, burdens = null.is_case, dict[Any, list[Burden]]()
    has_variance = np.atleast_1d(scores.has_variance.any(-1))
    for name in p_values[0]:
        compute_weights = TESTS[name].weights or get_flat_weights
        if compute_weights not in burdens:
            burdens[compute_weights] = compute_burdens(
                null, is_case, carriers, scores, compute_weights(scores)
            )
            if unpooled is not carriers:
                counts = _count_burden(
                    is_case, unpooled, compute_weights(_create_placeholder_scores(unpooled))
                )
                burdens[compute_weights] = [
                    Burden._make((*counts[:, 0], *burdens[compute_weights][0][4:]))
                ]
        for location, tests, burden, is_variable in zip(
            locations, p_values, burdens[compute_weights], has_variance, strict=True
        ):
            log_p, method, resamples, is_upper_bound, is_unconverged = tests[name]
            status = "upper_bound" if is_upper_bound else "ok" if unpooled is carriers else "pooled"
            if is_untested := math.isnan(log_p):
                status = "no_variants" if is_variable and not burden.n_variants else "no_variation"
            outcome = log_p, None if is_untested else method, status, resamples, is_unconverged
            yield *location, name, *outcome, *burden


def build_untested_rows(
    number: int, tests: Sequence[str], n_variants: int
) -> list[tuple[Any, ...]]:
    """Return the rows of a region that is empty, or too large to read."""
    location = number, None, np.nan, np.nan, np.nan
    outcome = np.nan, None, "too_large" if n_variants else "no_variants", 0, False
    return [(*location, name, *outcome, *Burden(n_variants)) for name in tests]


def add_mac_controls(table: pd.DataFrame, has_cases: bool) -> pd.DataFrame:
    """Add `mac_controls` beside `mac_cases`. Both are missing for a quantitative trait."""
    cases = table["mac_cases"].astype("Int64").where(np.full(len(table), has_cases))
    return table.assign(mac_cases=cases, mac_controls=table["mac"] - cases)


def _create_placeholder_scores(carriers: Carriers) -> ScoreStatistics:
    """Make scores that serve only to find weights, for a region too large to have a V."""
    k = carriers.n_variants
    return ScoreStatistics(np.zeros(k), np.broadcast_to(1.0, (k, k)), carriers.variants)
