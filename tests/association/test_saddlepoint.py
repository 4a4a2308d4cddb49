import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from popstrat_dask.association.statistics import TESTS
from popstrat_dask.kernels.saddlepoint import compute_two_sided_log_p
from popstrat_dask.models import saddlepoint
from popstrat_dask.models.families import BINOMIAL, GAUSSIAN
from popstrat_dask.models.null import fit_null_model
from tests.association import reference
from tests.association.reference import from_dense


@given(st.integers(0, 999), st.floats(2, 8), st.sampled_from([-1, 1]))
def test_saddlepoint_over_all_samples_equals_reference(seed, z_score, sign):
    g, z, y = reference.simulate_study(seed, cases=0.1)
    mu, w, _ = reference.fit_null_model(y, z, True)
    burden = reference.adjust_genotypes(g, z, w).sum(1)
    score = sign * z_score * np.sqrt(w @ burden**2)
    actual = np.exp(compute_two_sided_log_p(score, burden, mu, 0.0, np.empty((2, 0))))
    assert actual == pytest.approx(
        reference.compute_saddlepoint_p(score, burden, mu), rel=1e-4, abs=0
    )


@pytest.mark.parametrize("missing", [0, 0.02])
@pytest.mark.parametrize("z_score", [2.5, 4, 7])
def test_normal_approximation_for_non_carriers_is_accurate(z_score, missing):
    g, z, y = reference.simulate_study(1, n=5000, k=3, cases=0.02, missing=missing)
    fit = fit_null_model(y, z, BINOMIAL)
    burden = reference.adjust_genotypes(g, z, fit.covariance.weight).sum(1)
    expected = reference.compute_saddlepoint_p(
        z_score * np.sqrt(fit.covariance.weight @ burden**2), burden, fit.mean
    )
    actual = fit.compute_log_p(from_dense(g), np.ones((1, 3)), np.array([z_score]))
    assert np.exp(actual[0]) == pytest.approx(expected, rel=0.05, abs=0)


@pytest.mark.parametrize("carriers", [1, 2, 3])
def test_p_value_at_support_boundary_is_near_exact(carriers):
    y = np.arange(5000) < 100
    g = 1.0 * (np.arange(5000) < carriers)[:, None]
    fit = fit_null_model(y, np.ones((5000, 1)), BINOMIAL)
    region = from_dense(g)
    scores = fit.correct_scores(region, fit.compute_scores(region))
    for name in ("sum", "ssu", "uminp", "score"):
        assert 0.3 < np.exp(TESTS[name].tail(scores)) / 0.02**carriers < 3


def test_skewed_trait_uses_empirical_residual_distribution():
    n, m = 20_000, 12
    y = stats.expon.ppf((np.arange(n) + 0.5) / n)
    fit = fit_null_model(y, np.ones((n, 1)), GAUSSIAN)
    region = from_dense(1.0 * (np.arange(n) < m)[:, None])
    actual = np.exp(fit.compute_log_p(region, np.ones((1, 1)), np.array([4.0]))[0])
    # The normal approximation is 14 times smaller.
    assert actual == pytest.approx(stats.gamma.sf(m + 4 * m**0.5, m), rel=0.1)


def test_corrected_scores_are_the_saddlepoints_normal_deviates():
    g, z, y = reference.simulate_study(3, n=1500, cases=0.05)
    y[np.flatnonzero(g[:, g.sum(0).argsort()[3:6]].sum(1))[:6]] = 1
    fit = fit_null_model(y, z, BINOMIAL)
    region = from_dense(g)
    u, v = reference.compute_scores(g, y, z, True)
    adjusted_genotypes = reference.adjust_genotypes(g, z, fit.covariance.weight)

    def compute_expected_z(xi):
        if abs(uncorrected_z := xi @ u / np.sqrt(xi @ v @ xi)) < 2:
            return uncorrected_z
        return np.sign(uncorrected_z) * stats.norm.isf(
            reference.compute_saddlepoint_p(xi @ u, adjusted_genotypes @ xi, fit.mean) / 2
        )

    expected_scores = np.array([compute_expected_z(xi) for xi in np.eye(len(u))]) * np.sqrt(
        np.diag(v)
    )
    inflation = max(1, (expected_scores.sum() / compute_expected_z(np.ones(len(u)))) ** 2 / v.sum())
    assert (u / expected_scores).max() > 1.2
    s, psi = fit.correct_scores(region, fit.compute_scores(region)).apply_weights(np.ones(len(u)))
    np.testing.assert_allclose(s, expected_scores, rtol=0.02)
    np.testing.assert_allclose(psi, v * inflation, rtol=0.03)


@pytest.mark.parametrize("in_cases", [0, 3, 8])
def test_the_effect_is_near_firths_even_where_every_carrier_is_a_case(in_cases):
    _, z, y = reference.simulate_study(2, n=3000, cases=0.05)
    g = np.zeros((3000, 1))
    g[np.flatnonzero(y)[:in_cases]] = g[np.flatnonzero(y == 0)[: 8 - in_cases]] = 1
    fit = fit_null_model(y, z, BINOMIAL)
    region = from_dense(g)
    z_score = fit.compute_scores(region).compute_variant_z()[0]
    actual = saddlepoint.estimate_log_odds_ratio(
        region, np.ones(1), z_score, fit.mean, fit.covariance.basis
    )
    np.testing.assert_allclose(actual, reference.fit_firth(y, np.c_[z, g]), rtol=0.05)
