"""Each variant's score for a binary trait: its variance, its saddlepoint tail and its effect."""

from collections.abc import Iterator

import numpy as np

from popstrat_dask.kernels.blocks import Block, count_block_codes
from popstrat_dask.kernels.products import compute_imputed_values, multiply_block
from popstrat_dask.models.carriers import Carriers, Variants, extract_carriers
from popstrat_dask.models.saddlepoint import compute_binary_log_p, estimate_log_odds_ratio
from popstrat_dask.models.tails import compute_normal_log_p
from popstrat_dask.typing import Floats, Ints

MIN_STABLE_Z = 1.0  # below this |z| the saddlepoint formula is unstable, and no p-value is small
_UNWEIGHTED = Variants(np.empty(0), np.empty(0))


def extract_variant_carriers(block: Block, counts: Ints, rows: Ints) -> Carriers:
    """List the mean-imputed calls of the variants `rows`."""
    return extract_carriers(block, counts, rows, _UNWEIGHTED)


def compute_weighted_variance(block: Block, mean: Floats, basis: Floats) -> Floats:
    """Return g̃′Wg̃, the variance of each variant's score among independent samples."""
    values, weight = compute_imputed_values(block), (mean * (1 - mean))[:, None]
    explained = (multiply_block(block, values, weight * basis) ** 2).sum(1)
    return multiply_block(block, values**2, weight)[:, 0] - explained


def compute_saddlepoint_log_p(block: Block, z: Floats, mean: Floats, basis: Floats) -> Floats:
    """Return each variant's two-sided log p at its z-score: the normal one near the centre."""
    log_p = compute_normal_log_p(z)
    for j, samples, carrier_calls in _iter_variant_carriers(
        block, np.flatnonzero(np.abs(z) >= MIN_STABLE_Z)
    ):
        log_p[j] = compute_binary_log_p(
            carrier_calls, np.ones((1, 1)), z[j : j + 1], mean[samples], basis[samples]
        )[0]
    return log_p


def estimate_penalised_effects(block: Block, z: Floats, mean: Floats, basis: Floats) -> Floats:
    """Return the log odds ratio that each z-score implies, under Firth's penalty."""
    fits = (
        estimate_log_odds_ratio(carrier_calls, np.ones(1), z[j], mean[samples], basis[samples])[0]
        for j, samples, carrier_calls in _iter_variant_carriers(block, np.arange(len(z)))
    )
    return np.fromiter(fits, float, len(z))


def _iter_variant_carriers(block: Block, rows: Ints) -> Iterator[tuple[int, Ints, Carriers]]:
    """Yield each variant's index, its carriers' sample indices, and its calls among them."""
    counts = count_block_codes(block)
    for j in rows:
        carriers = extract_variant_carriers(block, counts, np.array([j]))
        samples = carriers.sample
        renumbered = np.arange(len(samples), dtype=samples.dtype)
        yield j, samples, carriers._replace(sample=renumbered, n_samples=len(samples))
