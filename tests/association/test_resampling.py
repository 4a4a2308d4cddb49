import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from popstrat_dask.association import resampling
from popstrat_dask.association.p_values import PValueOptions, compute_region_p_values
from popstrat_dask.association.statistics import TESTS
from popstrat_dask.kernels.draws import draw_bernoulli_residuals, draw_permuted_residuals
from popstrat_dask.models.families import BINOMIAL, GAUSSIAN
from popstrat_dask.models.null import fit_null_model
from tests.association import reference
from tests.association.reference import from_dense
from tests.association.test_statistics import PLAIN

KEY = resampling.derive_resampling_keys(0, [0])[0]


def draw_residuals(draw, source, count, first=0, key=KEY):
    out = np.empty((len(source), count), np.float32)
    draw(key, source, first, out)
    return out


@given(
    st.sampled_from([draw_bernoulli_residuals, draw_permuted_residuals]),
    st.integers(0, 5),
    st.integers(1, 200),
)
def test_a_resample_is_the_same_in_any_batch(draw, runs, count):
    source = np.linspace(0.1, 0.9, 37)
    single_batch = draw_residuals(draw, source, 600)
    np.testing.assert_array_equal(
        draw_residuals(draw, source, count, 64 * runs), single_batch[:, 64 * runs :][:, :count]
    )


def test_bernoulli_draws_have_their_means_and_are_independent():
    mean, count = np.geomspace(1e-3, 0.9, 60), 100_000
    z = draw_residuals(draw_bernoulli_residuals, mean, count) / np.sqrt(mean * (1 - mean))[:, None]
    other = draw_residuals(
        draw_bernoulli_residuals, mean, count, key=resampling.derive_resampling_keys(0, [1])[0]
    )
    assert stats.kstest(z.sum(1) / count**0.5, "norm").pvalue > 0.01
    between_samples = (z[20:] @ z[20:].T)[np.triu_indices(40, 1)] / count**0.5
    assert stats.kstest(between_samples, "norm").pvalue > 0.01
    for a, b in [(z[:, 1:], z[:, :-1]), (z[:, 2:], z[:, :-2]), (z, other)]:
        assert abs(np.corrcoef(a[20:].ravel(), b[20:].ravel())[0, 1]) < 4 / (40 * count) ** 0.5


def test_permutations_are_uniform():
    out = draw_residuals(draw_permuted_residuals, np.arange(4.0), 64 * 4800).astype(int)
    assert (np.sort(out, axis=0) == np.arange(4)[:, None]).all()
    counts = np.unique([64, 16, 4, 1] @ out[:, 5::64], return_counts=True)[1]
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize(
    ("binary", "method", "q"),
    [(True, "bootstrap", 3), (True, "bootstrap", 1), (True, "refit", 3), (False, "bootstrap", 3)],
)
def test_p_values_equal_a_loop_over_the_same_draws(binary, method, q):
    """With the intercept alone many statistics tie, and every tie must count."""
    (g, z, y), count = reference.simulate_study(1, n=250, k=6, binary=binary, q=q), 150
    fit, (u, v) = (
        fit_null_model(y, z, BINOMIAL if binary else GAUSSIAN),
        reference.compute_scores(g, y, z, binary),
    )
    if binary:
        traits = 1.0 * (draw_residuals(draw_bernoulli_residuals, fit.mean, count).T > 0)
    else:
        traits = draw_residuals(draw_permuted_residuals, fit.covariance.errors, count).T.astype(
            float
        )
    if method == "refit":
        null = [reference.compute_scores(g, trait, z, True) for trait in traits]
    elif binary:
        null = [
            (reference.adjust_genotypes(g, z, fit.covariance.weight).T @ (trait - fit.mean), v)
            for trait in traits
        ]
    else:
        refits = [reference.compute_scores(g, trait, z, False) for trait in traits]
        null = [(x * np.sqrt(v[0, 0] / w[0, 0]), v) for x, w in refits]
    (actual,) = compute_region_p_values(
        fit, [from_dense(g)], list(TESTS), PValueOptions(method, count), KEY
    )
    sd = None if binary else y.std(ddof=1)
    for name in PLAIN:
        observed = reference.compute_statistic(name, u, v, g, sd)
        exceedance_count = sum(
            reference.compute_statistic(name, *pair, g, sd) >= observed * (1 - 1e-9)
            for pair in null
        )
        assert np.exp(actual[name].log_p) == pytest.approx((exceedance_count + 1) / (count + 1)), (
            name
        )
    if method != "refit":
        expected = reference.compute_aspu_p(u, np.transpose([x for x, _ in null]))
        assert np.exp(actual["aspu"].log_p) == pytest.approx(expected)


@pytest.mark.parametrize("binary", [True, False])
def test_a_batch_of_traits_equals_the_scan(binary):
    g, z, _ = reference.simulate_study(2)
    fit = fit_null_model(
        [reference.simulate_study(seed, binary=binary)[2] for seed in range(3)],
        z,
        BINOMIAL if binary else GAUSSIAN,
    )
    keys, region = resampling.derive_resampling_keys(7, [4, 5, 6]), from_dense(g)
    other = from_dense(reference.simulate_study(3, k=5)[0])
    _, batch = resampling.compute_bootstrap_p_values(fit, [other, region], list(TESTS), keys, 600)
    for t, key in enumerate(keys):
        (actual,) = compute_region_p_values(
            fit[t], [region], list(TESTS), PValueOptions("bootstrap", 600), key
        )
        for name in TESTS:
            assert np.exp(actual[name].log_p) == pytest.approx(batch[name][t])


def test_robust_errors_reproduce_the_observed_scores_and_preserve_outliers():
    _, z, y = reference.simulate_study(3, n=60, binary=False)
    z[0, 1:], y[0] = 3, y[0] + 300
    fit = fit_null_model(y, z, GAUSSIAN)
    errors = fit.covariance.errors * np.sqrt(fit.covariance.dispersion)
    np.testing.assert_allclose(
        fit_null_model(errors, z, GAUSSIAN).covariance.residual, fit.covariance.residual, atol=1e-9
    )
    assert fit.covariance.residual[0] < 240 < 285 < errors[0] - np.median(errors)
