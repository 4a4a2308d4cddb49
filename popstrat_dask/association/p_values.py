"""Region p-values: analytic, resampled, or selected adaptively."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import pdtr, pdtrc

from popstrat_dask.association import resampling
from popstrat_dask.association.resampling import IndependentModel
from popstrat_dask.association.statistics import TESTS, Test, count_used_variants, get_flat_weights
from popstrat_dask.exceptions import InputError, require_choice
from popstrat_dask.kernels.draws import PERMUTATION_RUN_LENGTH
from popstrat_dask.models.carriers import Carriers, concatenate_carriers
from popstrat_dask.models.null import NullModel
from popstrat_dask.models.scores import ScoreStatistics
from popstrat_dask.typing import Floats

METHODS = ("auto", "asymptotic", "pan", "saddlepoint", "bootstrap", "refit")
MAX_RESAMPLES = 10**9
MAX_RANKED_RESAMPLES = 10**7  # a fixed number of aSPU's resamples is held in memory
DEFAULT_RESAMPLES = 10_000

RESAMPLING_P_THRESHOLD = 0.1  # `auto` resamples below this asymptotic p-value
MAX_KURTOSIS = 0.2  # and wherever the scores' excess kurtosis is larger than this
INITIAL_RESAMPLES = 256
FIRST_PASS_RESAMPLES = 2**14  # resamples after which the saddlepoint p-value is computed
MIN_RESAMPLED_P = 1e-10  # resampling cannot verify a smaller analytic p-value
MAX_SCAN_RESAMPLES = 10**8  # resamples, summed over regions, in a scan's second pass
TOP_RANKS = 1024  # of aSPU's resamples; a test converges at a much lower exceedance count
VALUES_PER_BATCH = 2**21  # values in a batch of resampled scores


@dataclass(frozen=True)
class PValueOptions:
    """A choice among `METHODS`, with the number of resamples or, for `auto`, their maximum."""

    method: str = "auto"
    resamples: int | None = None

    def __post_init__(self) -> None:
        require_choice("p-value method", self.method, METHODS)
        if self.resamples is None:
            return
        if not 1 <= self.resamples <= MAX_RESAMPLES or self.resamples % 1:
            raise InputError(
                f"The number of resamples must be an integer from 1 to {MAX_RESAMPLES:,}, "
                f"got {self.resamples:g}."
            )
        object.__setattr__(self, "resamples", int(self.resamples))  # 1e6 is a float

    @property
    def fixed(self) -> bool:
        """Whether every region gets the same number of resamples."""
        return self.method in ("bootstrap", "refit")

    def check(self, tests: Iterable[str], related: bool) -> None:
        """Raise InputError if the method does not support `tests` or `related` samples."""
        if self.fixed and related:
            raise InputError(
                f"The p-value method {self.method!r} assumes independent samples, so it cannot "
                "be used with a kinship matrix. Use 'auto'."
            )
        ranked = any(TESTS[name].ranked for name in tests)
        if self.fixed and ranked and self.budget(1) > MAX_RANKED_RESAMPLES:
            raise InputError(
                f"aSPU takes at most {MAX_RANKED_RESAMPLES:,} resamples, "
                f"got {self.resamples:,}. For more, pass p_value='auto'."
            )

    def budget(self, n_samples: int) -> int:
        """Return the maximum resamples per test. The default decreases with `n_samples`."""
        if self.resamples is not None:
            return self.resamples
        if self.fixed:
            return DEFAULT_RESAMPLES
        return min(max(10**10 // n_samples, 50_000), 10**7)


def limit_max_resamples(max_resamples: int, log_p: Floats) -> int:
    """Halve `max_resamples` until the expected total for `log_p` is within `MAX_SCAN_RESAMPLES`.

    A stratified trait can put hundreds of regions near the limit of resampling.
    """
    needed = 2 * 25 / np.exp(np.maximum(log_p, -100))  # doubling overshoots 25 exceedances
    while (
        max_resamples > 2 * FIRST_PASS_RESAMPLES
        and np.minimum(needed, max_resamples).sum() > MAX_SCAN_RESAMPLES
    ):
        max_resamples //= 2
    return max_resamples


class PValue(NamedTuple):
    """One test's result. `log_p` is NaN if the region has no variant for the test."""

    log_p: float
    method: str
    resamples: int = 0
    is_upper_bound: bool = False  # the exceedance count is 0
    is_unconverged: bool = False  # resampling stopped before it converged


class _ExceedanceCounter:
    """Counts the resampled statistics that are at least the observed one."""

    def __init__(self, region: int, name: str, scores: ScoreStatistics, keep: int | None) -> None:
        self.region, self.name, self.test = region, name, TESTS[name]
        self.statistic = self.test.statistic(scores)
        self.observed = self.statistic(scores.u[:, None])
        self.resample_count = self._count = 0
        self._keep, self._kept = keep, list[Floats]()
        self.corrected_log_p = np.nan  # computed on demand

    def add_draws(self, draws: Floats | ScoreStatistics) -> None:
        """Take null scores (k, B), or the scores of B refitted models."""
        if isinstance(draws, ScoreStatistics):
            values = np.moveaxis(self.test.statistic(draws)(draws.u[..., None])[..., 0], 0, -1)
        else:
            values = self.statistic(draws)
        self.resample_count += values.shape[-1]
        if not self.test.ranked:
            self._count += int(resampling.count_exceedances(self.observed, values))
            return
        self._kept.append(values)
        if self._keep and sum(kept.shape[1] for kept in self._kept) > 64 * self._keep:
            kept = np.hstack(self._kept)  # only the top ranks matter while the count is small
            top = np.argpartition(kept, -self._keep, axis=1)[:, -self._keep :]
            self._kept = [kept[:, np.unique(top)]]

    @property
    def count(self) -> int:
        if self.test.ranked:
            return int(resampling.count_ranked_exceedances(self.observed, np.hstack(self._kept)))
        return self._count

    def needs_more_resamples(self) -> bool:
        """Return whether the exceedance count is too small for a precise p-value."""
        count = self.count
        min_count = 100 if self.resample_count < 2**13 else 50  # 10% to 20% relative error
        if self.resample_count >= 2**16:
            min_count = 25
        return count < min_count and not (
            count == 0 and self.corrected_log_p < np.log(MIN_RESAMPLED_P)
        )

    def compute_p_value(self, method: str) -> PValue:
        """Return the resampled p-value, or the analytic one if exceedances are too few."""
        count = self.count
        log_p, is_upper_bound = np.log((count + 1) / (self.resample_count + 1)), count == 0
        if count < 10 and not np.isnan(self.corrected_log_p):
            expected = np.exp(self.corrected_log_p) * self.resample_count
            # Poisson test that `count` is consistent with the analytic p-value.
            if pdtr(count, expected) > 0.01 and (count == 0 or pdtrc(count - 1, expected) > 0.05):
                log_p, is_upper_bound = self.corrected_log_p, False
                method = f"{_get_corrected_method(self.test)}, past budget"
        return PValue(
            log_p, method, self.resample_count, is_upper_bound, self.needs_more_resamples()
        )


# Takes region indices and a resample range [first, end), and yields each region with its draws.
_Resampler: TypeAlias = Callable[
    [list[int], int, int], Iterator[tuple[int, Floats | ScoreStatistics]]
]


def compute_region_p_values(
    null: NullModel,
    regions: Sequence[Carriers],
    tests: Sequence[str],
    options: PValueOptions,
    key: np.uint64,
    scores: Sequence[ScoreStatistics] | None = None,
) -> list[dict[str, PValue]]:
    """Test regions against one trait. They share resamples, but no result depends on another.

    Parameters
    ----------
    null
        The trait's null model. Residuals are resampled only if its samples are independent.
    regions
        Single regions or batches. Each region of a batch gets its own result.
    tests, options
    key
        From `resampling.derive_resampling_keys`.
    scores
        ``null.compute_scores`` of each of `regions`, if already computed.
    """
    score_batches = scores or [null.compute_scores(carriers) for carriers in regions]
    may_resample = options.fixed or options.method == "auto"
    fit = null if may_resample and null.covariance.is_independent else None
    use_saddlepoint, pan = (
        options.method in ("auto", "saddlepoint") and fit is None,
        options.method == "pan",
    )
    batched_p_values = {
        name: _compute_analytic_p_values(TESTS[name], score_batches, pan, use_saddlepoint)
        for name in tests
        if TESTS[name].tail
        and not (use_saddlepoint or options.fixed)
        and TESTS[name].supports_batches
    }
    if fit is None and len(batched_p_values) == len(tests):
        return [
            dict(zip(tests, row, strict=True))
            for row in zip(*batched_p_values.values(), strict=True)
        ]
    regions = [region for batch in regions for region in batch.split_regions()]
    scores = [region for batch in score_batches for region in batch.split_regions()]
    kurtosis = 0.0 if fit is None or options.fixed else _compute_excess_kurtosis(fit)

    def correct_scores(region: int) -> ScoreStatistics:
        return null.correct_scores(regions[region], scores[region])

    observed = [
        correct_scores(r) if use_saddlepoint else raw_scores for r, raw_scores in enumerate(scores)
    ]
    results = [dict.fromkeys(tests, PValue(np.nan, "")) for _ in regions]
    pending: list[tuple[int, str]] = []
    for name in tests:
        test = TESTS[name]
        if options.fixed or not test.tail:
            pending += [
                (r, name)
                for r, raw_scores in enumerate(scores)
                if count_used_variants(test, raw_scores)
            ]
            continue
        for r, p_value in enumerate(
            batched_p_values.get(name)
            or _compute_analytic_p_values(test, observed, pan, use_saddlepoint)
        ):
            results[r][name] = p_value
            if fit is not None and _needs_resampling(test, scores[r], p_value.log_p, kurtosis):
                pending.append((r, name))
    pending.sort(key=itemgetter(0))
    if use_saddlepoint:  # draws from N(0, V) are compared with scores that have been made normal
        for region in {region for region, _ in pending}:
            u, v = observed[region].apply_weights(get_flat_weights(scores[region]))
            observed[region] = replace(scores[region], u=u, v=v)
    kind, draw_scores = _create_resampler(fit, regions, observed, options, key)
    max_resamples, batch_size = options.budget(len(null.y)), max(len(pending), 1)
    if options.fixed and any(TESTS[name].ranked for name in tests):
        batch_size = len(tests) * max(MAX_RANKED_RESAMPLES // max_resamples, 1)
    for first in range(0, len(pending), batch_size):
        counters = [
            _ExceedanceCounter(region, name, observed[region], None if options.fixed else TOP_RANKS)
            for region, name in pending[first : first + batch_size]
        ]
        if options.fixed:
            _draw_resamples(counters, draw_scores, 0, max_resamples)
        else:
            _resample_until_converged(counters, draw_scores, max_resamples, correct_scores)
        for counter in counters:
            results[counter.region][counter.name] = counter.compute_p_value(kind)
    return results


def _compute_analytic_p_values(
    test: Test, score_batches: Sequence[ScoreStatistics], pan: bool, use_saddlepoint: bool
) -> list[PValue]:
    tail, method = test.tail, _get_corrected_method(test) if use_saddlepoint else test.method
    if pan and test.pan:
        tail, method = test.pan, "Pan's chi-square"
    assert tail is not None
    return [
        PValue(log_p, method) for batch in score_batches for log_p in np.ravel(tail(batch)).tolist()
    ]


def _get_corrected_method(test: Test) -> str:
    return "saddlepoint" if test.method == "normal" else f"{test.method} with saddlepoint"


def _compute_excess_kurtosis(fit: IndependentModel) -> float:
    squares = fit.covariance.residual**2
    return float(abs(np.mean(squares**2) / np.mean(squares) ** 2 - 3))


def _needs_resampling(test: Test, scores: ScoreStatistics, log_p: float, kurtosis: float) -> bool:
    """Return whether an asymptotic p-value is small, or the scores are far from normal.

    A sum of m residuals has 1/m of their excess kurtosis.
    """
    if not log_p >= np.log(RESAMPLING_P_THRESHOLD):
        return not np.isnan(log_p)
    mac = scores.variants.mac[(test.weights or get_flat_weights)(scores) != 0]
    return (
        kurtosis * (1 / mac.sum() if test.method == "normal" else np.mean(1 / mac)) > MAX_KURTOSIS
    )


def _create_resampler(
    fit: IndependentModel | None,
    regions: Sequence[Carriers],
    scores: Sequence[ScoreStatistics],
    options: PValueOptions,
    key: np.uint64,
) -> tuple[str, _Resampler]:
    if fit is None:
        return "normal draws", _create_normal_source(scores, key)
    # With a dispersion, the rescaled projection equals the full refit.
    if options.method == "refit" and not fit.family.has_dispersion:
        return "refit bootstrap", _create_refit_source(fit, regions, key)
    draw_scores = _create_projection_source(fit, regions, key, unbiased=not options.fixed)
    return fit.family.resampling_name, draw_scores


def _draw_resamples(
    counters: Sequence[_ExceedanceCounter], draw_scores: _Resampler, first: int, end: int
) -> None:
    by_region: dict[int, list[_ExceedanceCounter]] = {}
    for counter in counters:
        by_region.setdefault(counter.region, []).append(counter)
    for region, draws in draw_scores(list(by_region), first, end):
        for counter in by_region[region]:
            counter.add_draws(draws)


def _resample_until_converged(
    counters: Sequence[_ExceedanceCounter],
    draw_scores: _Resampler,
    max_resamples: int,
    correct_scores: Callable[[int], ScoreStatistics],
) -> None:
    """Double the resamples of the unconverged tests, up to `max_resamples`."""
    first = 0
    while counters and first < max_resamples:
        end = min(max(2 * first, INITIAL_RESAMPLES), max_resamples)
        _draw_resamples(counters, draw_scores, first, end)
        if first < min(max_resamples, FIRST_PASS_RESAMPLES) <= end:
            for counter in counters:
                if counter.test.tail and counter.count < 10:
                    counter.corrected_log_p = float(
                        counter.test.tail(correct_scores(counter.region))
                    )
        counters = [counter for counter in counters if counter.needs_more_resamples()]
        first = end


def _iter_batches(first: int, end: int, values_per_resample: int) -> Iterator[tuple[int, int]]:
    """Split the resample range [`first`, `end`) into (start, count) batches."""
    step = min(
        max(VALUES_PER_BATCH // values_per_resample // PERMUTATION_RUN_LENGTH, 1)
        * PERMUTATION_RUN_LENGTH,
        2**13,
    )
    return ((begin, min(step, end - begin)) for begin in range(first, end, step))


def _create_projection_source(
    fit: IndependentModel, regions: Sequence[Carriers], key: np.uint64, unbiased: bool
) -> _Resampler:
    # Fitting q coefficients shrinks μ(1 − μ), as it shrinks a linear model's residuals.
    n, q = fit.covariance.z.shape
    scale = (n / (n - q)) ** 0.5 if unbiased and not fit.family.has_dispersion else 1.0
    crosses: dict[int, Floats] = {}

    def draw_scores(indices: list[int], first: int, end: int) -> Iterator[tuple[int, Floats]]:
        crosses.update(
            {
                r: fit.covariance.compute_moments(regions[r]).cross
                for r in indices
                if r not in crosses
            }
        )
        all_carriers = concatenate_carriers([regions[r] for r in indices])
        cross = np.concatenate([crosses[r] for r in indices])
        offsets = np.cumsum([regions[r].n_variants for r in indices[:-1]], dtype=int)
        for begin, count in _iter_batches(first, end, all_carriers.n_variants):
            u = resampling.draw_projected_scores(fit, all_carriers, cross, key, begin, count)
            u *= scale
            yield from zip(indices, np.split(u, offsets), strict=True)

    return draw_scores


def _create_refit_source(
    fit: IndependentModel, regions: Sequence[Carriers], key: np.uint64
) -> _Resampler:
    def draw_scores(
        indices: list[int], first: int, end: int
    ) -> Iterator[tuple[int, ScoreStatistics]]:
        for begin, count in _iter_batches(first, end, 16 * len(fit.y)):
            refitted = resampling.draw_refitted_nulls(fit, key, begin, count)
            for region in indices:
                step = max(VALUES_PER_BATCH // 8 // regions[region].n_variants ** 2, 1)
                for start in range(0, count, step):
                    yield region, refitted[start : start + step].compute_scores(regions[region])

    return draw_scores


def _create_normal_source(scores: Sequence[ScoreStatistics], key: np.uint64) -> _Resampler:
    streams: dict[int, Callable[[int], Floats]] = {}

    def draw_scores(indices: list[int], first: int, end: int) -> Iterator[tuple[int, Floats]]:
        for region in indices:
            if first == 0:
                streams[region] = resampling.create_normal_sampler(scores[region].v, key)
            for _, count in _iter_batches(first, end, len(scores[region].u)):
                yield region, streams[region](count)

    return draw_scores
