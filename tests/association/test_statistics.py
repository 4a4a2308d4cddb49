from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from popstrat_dask import InputError
from popstrat_dask.association.statistics import TESTS, parse_test_names
from popstrat_dask.models.families import BINOMIAL, GAUSSIAN
from popstrat_dask.models.null import fit_null_model
from tests.association import reference
from tests.association.reference import from_dense

PLAIN = ["score", "ssu", "ssuw", "sum", "uminp", "t1", "t5", "fp", "vt", "erec", "skat", "burden"]
WITH_TAIL = [name for name in TESTS if TESTS[name].tail]


def build_case(seed, binary=True):
    g, z, y = reference.simulate_study(seed, n=400, binary=binary, missing=0.02)
    g[:, 5] = g[:, 4]  # V is singular
    return (
        g,
        y,
        reference.compute_scores(g, y, z, binary),
        fit_null_model(y, z, BINOMIAL if binary else GAUSSIAN).compute_scores(from_dense(g)),
    )


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("name", PLAIN)
def test_statistics_equal_reference(name, binary):
    g, y, (u, v), scores = build_case(1, binary)
    draws = np.c_[u, v @ np.random.default_rng(0).normal(size=(len(u), 5))]
    expected = [
        reference.compute_statistic(name, x, v, g, None if binary else y.std(ddof=1))
        for x in draws.T
    ]
    np.testing.assert_allclose(TESTS[name].statistic(scores)(draws), expected, rtol=1e-6)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("name", [name for name in WITH_TAIL if name != "skato"])
def test_tails_equal_reference(name, seed):
    g, _, (u, v), scores = build_case(seed, binary=seed == 1)
    error = 0.02 if name in ("uminp", "vt") else 1e-5
    assert np.exp(TESTS[name].tail(scores)) == pytest.approx(
        reference.compute_p_value(name, u, v, g), rel=error
    )


@pytest.mark.parametrize("name", ["skato", "acatv", "acato"])
def test_omnibus_statistics_order_outcomes_as_their_p_values_do(name):
    scores, rng = build_case(3)[-1], np.random.default_rng(0)
    draws = rng.multivariate_normal(0 * scores.u, 3 * scores.v, 60).T
    log_p = [TESTS[name].tail(replace(scores, u=u)) for u in draws.T]
    assert stats.spearmanr(TESTS[name].statistic(scores)(draws), log_p)[0] < -0.99


@pytest.mark.parametrize("name", TESTS)
def test_leading_axes_and_constant_variants_do_not_affect_results(name):
    g, z, _ = reference.simulate_study(4)
    traits, test = np.array([reference.simulate_study(seed)[2] for seed in range(3)]), TESTS[name]
    batch = fit_null_model(traits, z, BINOMIAL).compute_scores(
        from_dense(np.c_[g, np.zeros(len(g))])
    )
    for index, y in enumerate(traits):
        single = fit_null_model(y, z, BINOMIAL).compute_scores(from_dense(g))
        np.testing.assert_allclose(
            test.statistic(batch)(batch.u[..., None])[index],
            test.statistic(single)(single.u[:, None]),
            rtol=1e-6,
        )
        if test.tail:
            assert test.tail(batch)[index] == pytest.approx(test.tail(single), rel=1e-4)


@pytest.mark.parametrize("copies", [1, 4])
@pytest.mark.parametrize("name", WITH_TAIL)
def test_one_variant_or_its_copies_give_its_own_p_value(name, copies):
    _, z, y = reference.simulate_study(5, n=2000)
    g = np.tile(1.0 * (np.arange(2000) < 15)[:, None], copies)
    u, v = reference.compute_scores(g, y, z, True)
    actual = TESTS[name].tail(fit_null_model(y, z, BINOMIAL).compute_scores(from_dense(g)))
    assert np.exp(actual) == pytest.approx(stats.chi2.sf(u[0] ** 2 / v[0, 0], 1), rel=1e-6)


def test_thresholds_are_on_counts():
    _, z, y = reference.simulate_study(6, n=100)
    two_alleles = np.zeros((100, 1))
    two_alleles[:2] = 1
    scores = fit_null_model(y, z, BINOMIAL).compute_scores(from_dense(two_alleles))
    assert np.isnan(TESTS["t1"].tail(scores))
    assert np.isfinite(TESTS["t5"].tail(scores))


def test_parse_test_names():
    assert parse_test_names("SKAT-O, ssu,ssu,") == ["skato", "ssu"]
    assert len(parse_test_names("all")) == 16
    with pytest.raises(InputError, match="Did you mean 'burden'"):
        parse_test_names(["burdn"])
    with pytest.raises(InputError, match="No test"):
        parse_test_names("")
