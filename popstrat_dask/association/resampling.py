"""Null draws of the scores, and resampled p-values.

A *key* names a stream of resamples. Resample b of a key is the same in any batch, for any
region and on any worker, so all regions and tests share the draws.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from popstrat_dask.association.statistics import TESTS, count_used_variants
from popstrat_dask.execution.seeds import create_generator
from popstrat_dask.kernels.carriers import add_product
from popstrat_dask.kernels.draws import PERMUTATION_RUN_LENGTH, derive_subkeys
from popstrat_dask.models.carriers import Carriers, concatenate_carriers
from popstrat_dask.models.covariance import IndependentCovariance
from popstrat_dask.models.null import NullModel
from popstrat_dask.models.scores import ScoreStatistics
from popstrat_dask.models.tails import compute_symmetric_root
from popstrat_dask.typing import Floats, Ints

type IndependentModel = NullModel[IndependentCovariance]

TIE_TOLERANCE = 1e-5  # relative; resampled scores are float32 sums
MAX_BUFFERED_SCORES = 2**23  # resampled scores held at a time
RESIDUALS_PER_TILE = 2**17  # residuals drawn at a time, so that they stay in the processor's cache


def derive_resampling_keys(seed: int, numbers: Ints | Sequence[int]) -> Ints:
    """Return the key of each replicate, or trait, in `numbers`."""
    key = create_generator(seed, "resampling").integers(2**64, dtype=np.uint64)
    return derive_subkeys(key, np.asarray(numbers, np.int64))


def _iter_residual_tiles(
    fit: IndependentModel, key: np.uint64, first: int, count: int
) -> Iterator[tuple[slice, Floats]]:
    """Yield float32 null residuals (n, b): y* − μ, or permutations for a quantitative trait."""
    n = len(fit.y)
    width = max(RESIDUALS_PER_TILE // n // PERMUTATION_RUN_LENGTH, 1) * PERMUTATION_RUN_LENGTH
    buffer = np.empty(n * min(width, count), np.float32)
    for begin in range(0, count, width):
        end = min(begin + width, count)
        residuals = buffer[: n * (end - begin)].reshape(n, -1)
        fit.family.draw_residuals(fit.mean, fit.covariance, key, first + begin, residuals)
        yield slice(begin, end), residuals


def draw_projected_scores(
    fit: IndependentModel, carriers: Carriers, cross: Floats, key: np.uint64, first: int, count: int
) -> Floats:
    """Return U* = G̃′(y* − μ), float32 (k, count), with G̃ and V fixed at one trait's observed fit.

    `cross` is G′WB, from `compute_moments`. A quantitative trait's scores are rescaled by their
    own residual variance, which makes this its full refit.
    """
    n, q = fit.covariance.z.shape
    basis, cross = fit.covariance.basis.astype(np.float32), -cross.astype(np.float32)
    u = np.empty((carriers.n_variants, count), np.float32)
    squares = None
    for columns, residuals in _iter_residual_tiles(fit, key, first, count):
        fitted = basis.T @ residuals
        tile = cross @ fitted
        add_product(*carriers[:3], residuals, tile)
        if fit.family.has_dispersion:
            squares = squares or (residuals[:, 0].astype(float) ** 2).sum()
            residual_squares = np.maximum(squares - (fitted**2).sum(0), 1e-6 * squares)
            tile /= np.sqrt(residual_squares / (n - q) * fit.covariance.dispersion).astype(
                np.float32
            )
        u[:, columns] = tile
    return u


def draw_refitted_nulls(
    fit: IndependentModel, key: np.uint64, first: int, count: int
) -> IndependentModel:
    """Refit the null model of an integer-valued trait to `count` traits y* drawn from it."""
    y = np.empty((count, len(fit.y)))
    for columns, residuals in _iter_residual_tiles(fit, key, first, count):
        y[columns] = np.rint(residuals.T + fit.mean)
    offset = np.broadcast_to(fit.offset, (count, len(fit.offset)))
    refit = fit.family.fit_independent(y, fit.covariance.z, offset, start_mean=fit.mean)
    return NullModel(fit.family, y, offset, *refit)


def create_normal_sampler(covariance: Floats, key: np.uint64) -> Callable[[int], Floats]:
    """Return a function that generates the next `count` draws of N(0, V), float32 (k, count)."""
    root, stream = compute_symmetric_root(covariance).astype(np.float32), np.random.default_rng(key)
    return lambda count: root @ stream.standard_normal((count, len(root)), np.float32).T


def count_exceedances(observed: Floats, resampled: Floats) -> Ints:
    """Count the resampled statistics (..., B) that are at least `observed` (..., 1)."""
    return np.count_nonzero(resampled >= observed - TIE_TOLERANCE * np.abs(observed), axis=-1)


def count_ranked_exceedances(observed: Floats, resampled: Floats) -> Ints:
    """Count the resamples whose least p-value over c statistics (..., c, B) is as small.

    Each p-value is a rank among the B + 1 values. If the best observed rank is r, a resample
    counts if it exceeds the value of rank r + 1 by more than `TIE_TOLERANCE`.
    """
    best_rank = count_exceedances(observed, resampled).min(-1)[..., None, None] + 1
    sentinel = np.full(observed.shape, -np.inf, resampled.dtype)
    descending = -np.sort(-np.concatenate([observed, resampled, sentinel], axis=-1), axis=-1)
    threshold = np.take_along_axis(descending, np.broadcast_to(best_rank, observed.shape), axis=-1)
    return np.count_nonzero((resampled * (1 - TIE_TOLERANCE) > threshold).any(-2), axis=-1)


def compute_resampled_p_values(
    scores: ScoreStatistics, resampled: Floats, tests: Sequence[str]
) -> dict[str, Floats]:
    """Return each test's (1 + #{T* ≥ T})/(B + 1) from null scores (..., k, B), with V fixed."""
    p_values = {}
    for name in tests:
        test = TESTS[name]
        statistic = test.statistic(scores)
        count = count_ranked_exceedances if test.ranked else count_exceedances
        exceedance_count = count(statistic(scores.u[..., None]), statistic(resampled))
        p = (1 + exceedance_count) / (resampled.shape[-1] + 1)
        p_values[name] = np.where(count_used_variants(test, scores) > 0, p, np.nan)
    return p_values


def compute_bootstrap_p_values(
    fit: IndependentModel,
    regions: Sequence[Carriers],
    tests: Sequence[str],
    keys: Ints,
    resamples: int,
) -> Iterator[dict[str, Floats]]:
    """Yield each region's p-values (t,) by the projected bootstrap, for a batch of t traits.

    Each trait has its key, and regions share its draws in batches of `MAX_BUFFERED_SCORES` scores.
    """
    max_variant_count = max(region.n_variants for region in regions)
    batch_size = max(MAX_BUFFERED_SCORES // (max_variant_count * resamples * len(keys)), 1)
    for first in range(0, len(regions), batch_size):
        batch = regions[first : first + batch_size]
        moments = [fit.covariance.compute_moments(region) for region in batch]
        all_carriers, cross = (
            concatenate_carriers(batch),
            np.concatenate([m.cross for m in moments], axis=-2),
        )
        resampled = np.empty((len(keys), all_carriers.n_variants, resamples), np.float32)
        for t, key in enumerate(keys):
            resampled[t] = draw_projected_scores(fit[t], all_carriers, cross[t], key, 0, resamples)
        offsets = np.cumsum([region.n_variants for region in batch[:-1]], dtype=int)
        for region, sums, u in zip(
            batch, moments, np.split(resampled, offsets, axis=1), strict=True
        ):
            scores = fit.build_scores(fit.covariance.project_moments(sums), region.variants)
            yield compute_resampled_p_values(scores, u, tests)
