"""The linear and logistic tests, against their reference implementations."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit

from popstrat_dask.association.single.effects import METHODS
from popstrat_dask.association.single.linear import LinearTest
from popstrat_dask.association.single.logistic import LogisticTest
from popstrat_dask.kernels.logistic import fit_lists
from popstrat_dask.models.families import BINOMIAL, GAUSSIAN
from popstrat_dask.models.null import fit_null_model
from tests.association import reference_fits
from tests.helpers import as_float, draw_random_codes, from_codes


def simulate_problem(seed, n, q, missing, m=30):
    rng, codes = np.random.default_rng(seed), draw_random_codes(seed, m, n, missing)
    codes = codes[np.nanstd(as_float(codes), axis=1) > 0]
    z = np.column_stack([np.ones(n), np.arange(n) % 2, 50 + 10 * rng.standard_t(6, (n, 8))])[:, :q]
    signal = 0.5 * z[:, -1] / (z[:, -1].std() or 1) + 0.7 * (codes[0] == 1)
    return rng, codes, z, signal - signal.mean()


def get_method_names(effects):
    return np.array(METHODS)[effects.method]


@given(st.integers(0, 999), st.integers(30, 300), st.integers(1, 8), st.sampled_from([0, 0.04]))
def test_linear_equals_least_squares(seed, n, q, missing):
    rng, codes, z, signal = simulate_problem(seed, n, q, missing)
    y = 1000 + signal + rng.normal(size=n)
    actual = LinearTest.from_null_model(fit_null_model(y, z, GAUSSIAN)).estimate_effects(
        from_codes(codes)
    )
    expected = np.array([reference_fits.fit_least_squares(y, z, g) for g in as_float(codes)]).T
    np.testing.assert_allclose([*actual[:2], np.exp(actual.log_p)], expected, rtol=1e-6, atol=1e-8)
    np.testing.assert_array_equal(actual.n, (codes != 3).sum(1))


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(150, 900), st.integers(1, 8), st.sampled_from([0, 0.03]))
def test_logistic_equals_newtons_method(seed, n, q, missing):
    rng, codes, z, signal = simulate_problem(seed, n, q, missing, m=15)
    y = (rng.random(n) < expit(signal - 1)).astype(float)
    actual = LogisticTest.from_null_model(fit_null_model(y, z, BINOMIAL)).estimate_effects(
        from_codes(codes)
    )
    for g, beta, error, method in zip(
        as_float(codes), *actual[:2], get_method_names(actual), strict=True
    ):
        expected = reference_fits.fit_logistic_regression(y, z, g, firth=method != "logistic")
        tolerance = 3e-4 if method == "logistic" else 3e-3
        assert beta == pytest.approx(expected[0], abs=tolerance * error)
        assert error == pytest.approx(expected[1], rel=tolerance)


@pytest.mark.parametrize("missing", [0, 0.02])
def test_rare_variants_are_fitted_from_their_carriers_alone(missing):
    rng, _, z, signal = simulate_problem(1, 3000, 10, 0)
    y = (rng.random(3000) < expit(signal - 1.5)).astype(float)
    codes = np.where(rng.random((20, 3000)) < missing, 3, 0).astype(np.uint8)
    for j in range(20):
        codes[j, rng.choice(3000, j + 1, replace=False)] = 1 + (j == 5)
    test = LogisticTest.from_null_model(fit_null_model(y, z, BINOMIAL))
    beta, error = fit_lists(from_codes(codes), np.arange(20), test.firth)
    expected = np.array(
        [reference_fits.fit_logistic_regression(y, z, g, True) for g in as_float(codes)]
    ).T
    np.testing.assert_allclose(beta / error, expected[0] / expected[1], atol=1e-3)
    np.testing.assert_allclose(error, expected[1], rtol=1e-3)


def test_firth_is_used_on_separation_and_few_alleles():
    y, codes = np.arange(400) % 2.0, np.zeros((4, 400), np.uint8)
    codes[0, :60], codes[1, 1:120:2], codes[2, :5] = 1, 1, 1
    codes[3] = np.where(y, 1 + (np.arange(400) % 4 == 1), np.arange(400) % 4 == 0)  # cases 1 or 2
    z = np.ones((400, 1))
    actual = LogisticTest.from_null_model(fit_null_model(y, z, BINOMIAL)).estimate_effects(
        from_codes(codes)
    )
    assert get_method_names(actual).tolist() == ["logistic", "firth", "firth", "firth"]
    # In a 2 × 2 table Firth's fit adds a half to each cell.
    assert actual.beta[1] == pytest.approx(np.log(60.5 / 0.5 * 200.5 / 140.5), rel=1e-4)
    assert actual.beta[3] == pytest.approx(
        reference_fits.fit_logistic_regression(y, z, codes[3] * 1.0, True)[0], rel=1e-3
    )


def test_rare_variants_give_no_false_hits_when_cases_are_few():
    rng, n, m = np.random.default_rng(0), 5000, 4000
    y, codes = (np.arange(n) < 15).astype(float), np.zeros((m, n), np.uint8)
    for row, carriers in zip(codes, rng.integers(1, 60, m), strict=True):
        row[rng.choice(n, carriers, replace=False)] = 1
    actual = LogisticTest.from_null_model(
        fit_null_model(y, np.ones((n, 1)), BINOMIAL)
    ).estimate_effects(from_codes(codes))
    wald = 2 * stats.norm.sf(abs(actual.beta / actual.standard_error))
    assert (wald < 1e-3).mean() > 0.02
    assert (np.exp(actual.log_p) < 1e-3).mean() <= 0.002
    assert (np.exp(actual.log_p) < 0.04).mean() <= 0.05


@pytest.mark.parametrize("binary", [False, True])
def test_a_variant_among_the_covariates_has_no_test(binary):
    rng = np.random.default_rng(2)
    codes = rng.binomial(2, [[0.3], [0.025], [0.3], [0.3]], (4, 600)).astype(np.uint8)
    codes[2], y = np.where(np.arange(600) < 10, 3, codes[0]), (rng.random(600) < 0.5) * 1.0
    null = fit_null_model(
        y, np.column_stack([np.ones(600), *codes[:2]]), BINOMIAL if binary else GAUSSIAN
    )
    actual = (
        (LogisticTest if binary else LinearTest)
        .from_null_model(null)
        .estimate_effects(from_codes(codes))
    )
    assert np.isnan(actual.log_p).tolist() == [True, True, True, False]
    assert get_method_names(actual)[:3].tolist() == ["none"] * 3


@pytest.mark.parametrize("binary", [False, True])
def test_a_batch_in_which_a_variant_was_never_called(binary):
    rng, batch = np.random.default_rng(3), np.arange(500) < 12
    codes = np.where(batch, 3, rng.binomial(2, [[0.3], [0.015]], (2, 500))).astype(np.uint8)
    y, z = (rng.random(500) < 0.5) * 1.0, np.column_stack([np.ones(500), rng.normal(size=500)])
    null = fit_null_model(y, np.column_stack([z, batch]), BINOMIAL if binary else GAUSSIAN)
    actual = (
        (LogisticTest if binary else LinearTest)
        .from_null_model(null)
        .estimate_effects(from_codes(codes))
    )
    for j, g in enumerate(as_float(codes)):
        firth = get_method_names(actual)[j] == "firth"
        expected = (
            reference_fits.fit_logistic_regression(y, z, g, firth)
            if binary
            else reference_fits.fit_least_squares(y, z, g)
        )
        assert (actual.beta[j], actual.standard_error[j]) == pytest.approx(expected[:2], abs=2e-3)
