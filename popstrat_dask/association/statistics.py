"""The region tests, as functions of the scores, and their registry `TESTS`.

A test's `statistic` does once whatever depends on V alone, and returns the function that takes
scores u (..., k, B), observed or resampled, to B statistics that are large under association.
Its `tail` returns the asymptotic log p of observed scores, or NaN where the test does not apply.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.linalg.lapack import dpstrf, dtrtri
from scipy.special import erfc

from popstrat_dask.association.skato import RHO, compute_rho_covariances, compute_skato_log_p
from popstrat_dask.exceptions import InputError, require_choice
from popstrat_dask.models import tails
from popstrat_dask.models.scores import ScoreStatistics, compute_reciprocal, scale_covariance
from popstrat_dask.typing import Floats, Ints

Statistic: TypeAlias = Callable[[Floats], Floats]
Weights: TypeAlias = Callable[[ScoreStatistics], Floats]

ACAT_COLLAPSE = 10  # ACAT-V merges the variants with at most this many minor alleles


class Test(NamedTuple):
    """A region test."""

    statistic: Callable[[ScoreStatistics], Statistic]
    tail: Callable[[ScoreStatistics], Floats] | None  # None: only resampling gives a p-value
    method: str = "resampling"  # the name of the tail, for a result's row
    weights: Weights | None = None  # nonzero for the variants that it uses; None: all, equally
    pan: Callable[[ScoreStatistics], Floats] | None = None
    ranked: bool = False  # the statistic is (..., c, B), and the minimum of c p-values is tested
    supports_batches: bool = True  # False if its array shapes depend on the region's variants


# Weights, (..., k). Lin and Tang's tests leave out the variants above 5%.


def get_flat_weights(scores: ScoreStatistics) -> Floats:
    return scores.has_variance.astype(float)


def get_inverse_sd_weights(scores: ScoreStatistics) -> Floats:
    return scores.inverse_sd


def compute_beta_weights(scores: ScoreStatistics) -> Floats:
    """Return the user's weights, else the Beta(1, 25) density at the MAF."""
    user_weights = scores.variants.weight
    return scores.has_variance * (
        25 * (1 - scores.variants.maf) ** 24 if user_weights is None else user_weights
    )


def compute_maf_threshold_weights(percent: int, scores: ScoreStatistics) -> Floats:
    return get_flat_weights(scores) * (
        100 * scores.variants.mac < percent * scores.variants.alleles
    )


def compute_low_frequency_weights(scores: ScoreStatistics) -> Floats:
    return get_flat_weights(scores) * (20 * scores.variants.mac <= scores.variants.alleles)


def compute_frequency_weights(scores: ScoreStatistics) -> Floats:
    p = (scores.variants.mac + 1) / (scores.variants.alleles + 2)
    return compute_low_frequency_weights(scores) / np.sqrt(p * (1 - p))


# Burdens: the largest |T(ξ)| = |ξ′U|/√(ξ′Vξ) over the rows ξ of a (..., c, k) array.


def _build_burden_z(scores: ScoreStatistics, weights: Floats) -> Statistic:
    standardised = (
        weights * compute_reciprocal(np.sqrt(scores.compute_burden_variance(weights)))[..., None]
    )
    return lambda u: standardised.astype(u.dtype) @ u


def _build_max_burden(scores: ScoreStatistics, weights: Floats) -> Statistic:
    z = _build_burden_z(scores, weights)
    return lambda u: (z(u) ** 2).max(-2)


def _compute_burden_log_p(scores: ScoreStatistics, weights: Floats) -> Floats:
    z = scores.compute_burden_z(weights[..., None, :])[..., 0]
    has_variance = scores.compute_burden_variance(weights[..., None, :])[..., 0] > 0
    return np.where(has_variance, tails.compute_normal_log_p(z), np.nan)


def create_burden_test(weights: Weights) -> Test:
    """Make the test of one weighted sum of the scores."""
    return Test(
        lambda scores: _build_max_burden(scores, weights(scores)[..., None, :]),
        lambda scores: _compute_burden_log_p(scores, weights(scores)),
        "normal",
        weights,
    )


def _compute_threshold_weights(scores: ScoreStatistics) -> Floats:
    maf = scores.variants.maf
    return compute_low_frequency_weights(scores)[..., None, :] * (maf <= np.unique(maf)[:, None])


def _build_vt(scores: ScoreStatistics) -> Statistic:
    return _build_max_burden(scores, _compute_threshold_weights(scores))


def _compute_vt_log_p(scores: ScoreStatistics) -> Floats:
    weights = _compute_threshold_weights(scores)
    inverse_sd = compute_reciprocal(np.sqrt(scores.compute_burden_variance(weights)))
    correlation = scale_covariance(weights @ scores.v @ weights.mT, inverse_sd)
    return tails.compute_maximum_log_p(scores.compute_burden_z(weights), correlation)


def _build_uminp(scores: ScoreStatistics) -> Statistic:
    return lambda u: ((scores.inverse_sd[..., None].astype(u.dtype) * u) ** 2).max(-2)


def _build_erec(scores: ScoreStatistics) -> Statistic:
    """Weigh by the estimated effects plus or minus δ, estimated afresh in every resample."""
    used = compute_low_frequency_weights(scores)[..., None]
    step = used * compute_reciprocal(scores.variance + scores.effect_ridge)[..., None]
    delta = used * np.asarray(scores.effect_shift)[..., None, None]

    def compute_statistic(u: Floats) -> Floats:
        v, shift, effect = scores.v.astype(u.dtype), delta.astype(u.dtype), step.astype(u.dtype) * u
        spread = v @ effect
        score, variance = (
            (effect * u).sum(-2),
            (effect * spread).sum(-2) + (shift.mT @ v @ shift)[..., 0],
        )
        extra, mixed = (shift.mT @ u)[..., 0, :], 2 * (shift.mT @ spread)[..., 0, :]
        plus, minus = compute_reciprocal(variance + mixed), compute_reciprocal(variance - mixed)
        return np.maximum((score + extra) ** 2 * plus, (score - extra) ** 2 * minus)

    return compute_statistic


# Quadratic forms.


def _build_sum_of_squares(weights: Floats) -> Statistic:
    return lambda u: ((weights**2)[..., None, :].astype(u.dtype) @ (u * u))[..., 0, :]


def _compute_quadratic_log_p(scores: ScoreStatistics, weights: Floats) -> Floats:
    s, psi = scores.apply_weights(weights)
    return tails.compute_mixture_log_p((s**2).sum(-1), np.linalg.eigvalsh(psi))


def create_quadratic_test(weights: Weights) -> Test:
    """Make the test of a weighted sum of squared scores."""

    def pan(scores: ScoreStatistics) -> Floats:
        s, psi = scores.apply_weights(weights(scores))
        return tails.compute_pan_log_p((s**2).sum(-1), psi)

    return Test(
        lambda scores: _build_sum_of_squares(weights(scores)),
        lambda scores: _compute_quadratic_log_p(scores, weights(scores)),
        "exact mixture",
        weights,
        pan,
    )


def _compute_whitening(covariance: Floats) -> Floats:
    """Return A (..., k, k) with |Au|² = u′V⁺u for u in V's span. It has rank(V) nonzero rows.

    Pivoted Cholesky picks variants until the rest have under 1e-8 of their variance left.
    """
    inverse_sd = compute_reciprocal(np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1)))
    lower, whitening = (
        np.triu(scale_covariance(covariance, inverse_sd)).mT,
        np.zeros(covariance.shape),
    )
    for index in np.ndindex(covariance.shape[:-2]):
        factor, pivots, rank, _ = dpstrf(lower[index], tol=1e-8, lower=1)
        if rank:
            whitening[index][:rank, pivots[:rank] - 1] = dtrtri(factor[:rank, :rank], lower=1)[0]
    return whitening * inverse_sd[..., None, :]


def _build_score(scores: ScoreStatistics) -> Statistic:
    whitening = _compute_whitening(scores.v)

    def compute_statistic(u: Floats) -> Floats:
        whitened = whitening.astype(u.dtype) @ u
        return np.einsum("...kb,...kb->...b", whitened, whitened)

    return compute_statistic


def _compute_score_log_p(scores: ScoreStatistics) -> Floats:
    u, v = scores.apply_weights(get_flat_weights(scores))
    whitening = _compute_whitening(v)
    statistic = ((whitening @ u[..., None]) ** 2).sum((-2, -1))
    return tails.compute_chi_square_log_p(statistic, whitening.any(-1).sum(-1, dtype=float))


# Omnibus tests. Resampling needs only a fixed statistic that orders outcomes as the p-value does,
# so there a matched χ² stands in for each mixture's exact tail.


def _build_matched_deviate(covariance: Floats) -> Statistic:
    """Make the function from quadratic forms (..., B) to their approximate normal deviates."""
    square = covariance @ covariance
    c1, c2 = (np.trace(x, axis1=-2, axis2=-1)[..., None] for x in (covariance, square))
    df = np.maximum(c2**2 * compute_reciprocal((square**2).sum((-2, -1)))[..., None], 1)
    unit = compute_reciprocal(np.sqrt(c2 * df))

    def compute_deviate(q: Floats) -> Floats:
        excess = np.maximum((q - c1) * unit, -0.999)  # χ²/df − 1
        root = np.sqrt(df * np.abs(excess - np.log1p(excess)))
        return np.copysign(root, excess) + np.sqrt(2 / df) / 3

    return compute_deviate


def _build_skato(scores: ScoreStatistics) -> Statistic:
    weights, rho = compute_beta_weights(scores), RHO[:, None]
    skat = _build_sum_of_squares(weights)
    deviate = _build_matched_deviate(compute_rho_covariances(scale_covariance(scores.v, weights)))

    def compute_statistic(u: Floats) -> Floats:
        burden = (weights[..., None, :].astype(u.dtype) @ u) ** 2
        return deviate((1 - rho) * skat(u)[..., None, :] + rho * burden).max(-2)

    return compute_statistic


def _compute_acatv_components(scores: ScoreStatistics, weights: Floats) -> tuple[Floats, Floats]:
    """Return the burdens (..., c, k) that ACAT-V combines, and their Cauchy weights (..., c)."""
    maf, is_collapsed = scores.variants.maf, scores.variants.mac <= ACAT_COLLAPSE
    variant_weight = weights**2 * maf * (1 - maf)
    collapsed_count = np.maximum(((weights != 0) & is_collapsed).sum(-1, keepdims=True), 1)
    singles = np.eye(len(maf))[~is_collapsed]
    singles = np.broadcast_to(singles, (*weights.shape[:-1], *singles.shape))
    burdens = np.concatenate([singles, (weights * is_collapsed)[..., None, :]], axis=-2)
    cauchy_weights = [
        variant_weight[..., ~is_collapsed],
        (variant_weight * is_collapsed).sum(-1, keepdims=True) / collapsed_count,
    ]
    return burdens, np.concatenate(cauchy_weights, axis=-1) * (
        scores.compute_burden_variance(burdens) > 0
    )


def _compute_two_sided_p(z: Floats) -> Floats:
    return erfc(np.abs(z, dtype=float) / np.sqrt(2))


def _build_acatv(weights: Weights, scores: ScoreStatistics) -> Statistic:
    burdens, cauchy_weights = _compute_acatv_components(scores, weights(scores))
    cauchy_weights, z = (
        cauchy_weights * compute_reciprocal(cauchy_weights.sum(-1, keepdims=True)),
        _build_burden_z(scores, burdens),
    )
    return lambda u: (
        cauchy_weights[..., None, :] @ tails.compute_cauchy_term(_compute_two_sided_p(z(u)))
    )[..., 0, :]


def _compute_acatv_log_p(weights: Weights, scores: ScoreStatistics) -> Floats:
    burdens, cauchy_weights = _compute_acatv_components(scores, weights(scores))
    return tails.compute_cauchy_log_p(
        tails.compute_normal_log_p(scores.compute_burden_z(burdens)), cauchy_weights
    )


def _build_acato(scores: ScoreStatistics) -> Statistic:
    def build_components(weights: Weights) -> Statistic:
        w = weights(scores)
        skat, deviate = (
            _build_sum_of_squares(w),
            _build_matched_deviate(scale_covariance(scores.v, w)),
        )
        burden, acatv = _build_burden_z(scores, w[..., None, :]), _build_acatv(weights, scores)
        return lambda u: (
            tails.compute_cauchy_term(erfc(deviate(skat(u)) / np.sqrt(2)) / 2)
            + tails.compute_cauchy_term(_compute_two_sided_p(burden(u)[..., 0, :]))
            + acatv(u)
        )

    weighted, unweighted = (
        build_components(compute_beta_weights),
        build_components(get_flat_weights),
    )
    return lambda u: weighted(u) + unweighted(u)


def _compute_acato_log_p(scores: ScoreStatistics) -> Floats:
    component_log_p = []
    for weights in (compute_beta_weights, get_flat_weights):
        w = weights(scores)
        component_log_p += [
            _compute_quadratic_log_p(scores, w),
            _compute_burden_log_p(scores, w),
            _compute_acatv_log_p(weights, scores),
        ]
    return tails.compute_cauchy_log_p(
        np.stack(component_log_p, axis=-1), np.ones(len(component_log_p))
    )


def _build_spu(scores: ScoreStatistics) -> Statistic:
    """Return |ΣU^γ| for γ = 1…8 and max|U|, in units that keep the eighth power within float32."""
    unit = get_flat_weights(scores) * compute_reciprocal(
        np.sqrt(scores.variance.max(-1, keepdims=True))
    )

    def compute_statistic(u: Floats) -> Floats:
        x = unit[..., None].astype(u.dtype) * u
        power, sums = x.copy(), [np.abs(x).max(-2), x.sum(-2)]
        for _ in range(7):
            power *= x
            sums.append(power.sum(-2))
        return np.abs(np.stack(sums, axis=-2))

    return compute_statistic


TESTS: dict[str, Test] = {
    "score": Test(_build_score, _compute_score_log_p, "chi-square"),
    "ssu": create_quadratic_test(get_flat_weights),
    "ssuw": create_quadratic_test(get_inverse_sd_weights)._replace(weights=None),
    "sum": create_burden_test(get_flat_weights),
    "uminp": Test(
        _build_uminp,
        lambda s: tails.compute_maximum_log_p(s.compute_variant_z(), s.correlation),
        "max normal",
    ),
    "t1": create_burden_test(partial(compute_maf_threshold_weights, 1)),
    "t5": create_burden_test(partial(compute_maf_threshold_weights, 5)),
    "fp": create_burden_test(compute_frequency_weights),
    "vt": Test(
        _build_vt,
        _compute_vt_log_p,
        "max normal",
        compute_low_frequency_weights,
        supports_batches=False,
    ),
    "erec": Test(_build_erec, None, weights=compute_low_frequency_weights),
    "skat": create_quadratic_test(compute_beta_weights),
    "burden": create_burden_test(compute_beta_weights),
    "skato": Test(
        _build_skato,
        lambda s: compute_skato_log_p(*s.apply_weights(compute_beta_weights(s))),
        "quadrature",
        compute_beta_weights,
    ),
    "acatv": Test(
        partial(_build_acatv, compute_beta_weights),
        partial(_compute_acatv_log_p, compute_beta_weights),
        "Cauchy",
        compute_beta_weights,
        supports_batches=False,
    ),
    "acato": Test(_build_acato, _compute_acato_log_p, "Cauchy", supports_batches=False),
    "aspu": Test(_build_spu, None, ranked=True),
}


def count_used_variants(test: Test, scores: ScoreStatistics) -> Ints:
    """Count (...,) the variants that `test` uses. Without any it has no p-value."""
    return (scores.has_variance if test.weights is None else test.weights(scores) != 0).sum(-1)


def normalize_test_name(name: str) -> str:
    """Spell a test's name, such as SKAT-O, as `TESTS` does."""
    return name.strip().lower().replace("-", "")


def parse_test_names(tests: str | Iterable[str]) -> list[str]:
    """Check a user's choice of tests: names, a comma list of them, or ``"all"``."""
    names = tests.split(",") if isinstance(tests, str) else list(tests)
    names = [normalize_test_name(name) for name in names if name.strip()]
    if not names:
        raise InputError(f"No test is named in tests. Pass any of {', '.join(TESTS)}.")
    if names == ["all"]:
        return list(TESTS)
    return [require_choice("test", name, TESTS) for name in dict.fromkeys(names)]
