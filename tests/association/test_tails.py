import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from popstrat_dask.association import skato
from popstrat_dask.models import tails
from tests.association import reference


@given(st.lists(st.floats(0.1, 1), min_size=1, max_size=30), st.floats(-3, 5))
def test_mixture_tail_has_relative_accuracy(spectrum, depth):
    spectrum = np.array(spectrum)
    x = spectrum.sum() * 0.2 * np.exp(depth)
    expected = np.log(reference.compute_mixture_tail(x, spectrum))
    assert tails.compute_mixture_log_p(x * 1e7, spectrum * 1e7) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "spectrum", [np.geomspace(1, 1e-8, 40), np.r_[1, np.full(2000, 1e-3)], np.r_[1, 1e-4]]
)
@pytest.mark.parametrize("mean_multiple", [0.3, 0.7, 1, 1.01, 3])
def test_mixture_tail_of_wide_spectra(spectrum, mean_multiple):
    x = mean_multiple * spectrum.sum()
    assert np.exp(tails.compute_mixture_log_p(x, spectrum)) == pytest.approx(
        reference.compute_imhof_tail(x, spectrum), abs=1e-7
    )


@given(st.floats(0.5, 5000), st.floats(1e-12, 1 - 1e-9), st.sampled_from([1, 1e-100]))
def test_chi_square_tail(df, p, scale):
    x = np.array(stats.chi2.isf(p * scale, df))
    assert tails.compute_chi_square_log_p(x, np.array(df)) == pytest.approx(
        np.log(p * scale), abs=1e-6
    )


def test_tails_stay_accurate_past_underflow():
    # Two pairs of equal weights give a difference of exponentials.
    assert tails.compute_mixture_log_p(1e5, np.array([2.0, 2, 1, 1])) == pytest.approx(
        np.log(2) - 25_000, abs=1e-6
    )
    assert tails.compute_mixture_log_p(np.array(1e6), np.ones(1)) == pytest.approx(
        tails.compute_normal_log_p(1e3), abs=1e-6
    )
    combined = tails.compute_cauchy_log_p(np.array([-2000, -0.5, np.nan]), np.array([1.0, 3, 5]))
    assert combined == pytest.approx(-2000 + np.log(4))


def test_pan_matches_three_moments_and_is_anticonservative_in_the_far_tail():
    spectrum = np.array([5, 2, 1, 0.5, 0.2])
    c1, c2, c3 = ((spectrum**r).sum() for r in (1, 2, 3))
    expected = stats.chi2.sf((150 - c1 + c2**2 / c3) * c2 / c3, c2**3 / c3**2)
    actual = tails.compute_pan_log_p(np.array(150.0), np.diag(spectrum))
    assert np.exp(actual) == pytest.approx(expected, rel=1e-6)
    assert actual < tails.compute_mixture_log_p(150.0, spectrum)


@pytest.mark.parametrize("r", [0, 0.5, 0.95])
@pytest.mark.parametrize("t", [1.5, 3, 6, 12])
def test_maximum_tail_of_equally_correlated_normals(r, t):
    k = 25

    def compute_integrand(w):
        marginal_p = sum(stats.norm.sf((t + s * w * r**0.5) / (1 - r) ** 0.5) for s in (1, -1))
        return stats.norm.pdf(w) * -np.expm1(k * np.log1p(-min(marginal_p, 1 - 1e-16)))

    expected = 2 * integrate.quad(compute_integrand, 0, t + 8, points=[t * r**0.5], epsabs=0)[0]
    actual = tails.compute_maximum_log_p(np.full(k, t), np.where(np.eye(k), 1, r))
    assert np.exp(actual) == pytest.approx(expected, rel=0.025, abs=0)


def test_identical_variants_count_once_in_the_maximum():
    assert tails.compute_maximum_log_p(np.full(7, 40.0), np.ones((7, 7))) == pytest.approx(
        tails.compute_normal_log_p(40.0)
    )


@pytest.mark.parametrize(("seed", "signal"), [(0, 0), (1, 0), (2, 1), (3, 3), (4, 6)])
def test_skato_equals_adaptive_quadrature(seed, signal):
    g, z, y = reference.simulate_study(seed)
    u, v = reference.compute_scores(g, y, z, True)
    u = u + signal * v @ np.ones(len(u)) / np.sqrt(v.sum())
    expected = reference.compute_skato_p(
        u, v, lambda x, spectrum: np.exp(tails.compute_mixture_log_p(x, spectrum))
    )
    assert np.exp(skato.compute_skato_log_p(u, v)) == pytest.approx(expected, rel=1e-4, abs=0)


@given(st.integers(0, 999), st.integers(1, 8), st.floats(0, 80))
def test_omnibus_tails_lie_between_min_p_and_bonferroni_bound(seed, k, signal):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(k, max(k - seed % 2, 1)))
    v, u = root @ root.T, root @ (rng.normal(size=root.shape[1]) * signal)
    sd = np.sqrt(np.diag(v))
    min_log_p = tails.compute_normal_log_p(u / sd).min()
    assert (
        min_log_p - 1e-6
        <= tails.compute_maximum_log_p(u / sd, v / np.outer(sd, sd))
        <= min_log_p + np.log(k) + 1e-6
    )
    q = (1 - skato.RHO) * (u**2).sum() + skato.RHO * u.sum() ** 2
    min_log_p = tails.compute_mixture_log_p(q, skato._compute_rho_spectra(v[None])[0][0]).min()
    assert min_log_p <= skato.compute_skato_log_p(u, v) <= min_log_p + np.log(7)


@given(st.integers(0, 999), st.integers(1, 12), st.integers(1, 12))
def test_one_reduction_yields_all_of_skatos_spectra(seed, k, rank):
    root = np.random.default_rng(seed).normal(size=(2, k, rank))
    root[:, 1::4] = 0
    psi = root @ root.mT
    u = psi.sum(2, keepdims=True)
    conditional_covariance = psi - u @ u.mT / u.sum(1, keepdims=True)
    expected_matrices = (skato.compute_rho_covariances(psi), conditional_covariance)
    for actual, matrices in zip(skato._compute_rho_spectra(psi), expected_matrices, strict=True):
        padded = np.pad(matrices, [(0, 0)] * (matrices.ndim - 2) + [(0, 1)] * 2)
        np.testing.assert_allclose(actual, np.linalg.eigvalsh(padded), atol=1e-9)
