import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st

from popstrat_dask.kernels.blocks import count_block_codes
from popstrat_dask.models.carriers import Variants, extract_carriers
from popstrat_dask.models.families import BINOMIAL, GAUSSIAN
from popstrat_dask.models.null import fit_null_model
from tests.association import reference
from tests.association.reference import from_dense
from tests.helpers import as_float, draw_random_codes, from_codes


@given(st.integers(0, 999), st.booleans(), st.sampled_from([0, 0.03, 0.3]), st.integers(1, 5))
def test_scores_equal_the_reference_formula(seed, binary, missing, q):
    g, z, y = reference.simulate_study(seed, n=150, binary=binary, missing=missing, q=q)
    scores = fit_null_model(y, z, BINOMIAL if binary else GAUSSIAN).compute_scores(from_dense(g))
    u, v = reference.compute_scores(g, y, z, binary)
    np.testing.assert_allclose(scores.u, u, atol=1e-7)
    np.testing.assert_allclose(scores.v, v, atol=1e-7)


def test_logistic_fit_equals_statsmodels_on_badly_scaled_covariates():
    _, z, y = reference.simulate_study(1, cases=0.1)
    z = z * [1, 1e-4, 1e5] + [0, 0, 1e6]
    expected = sm.GLM(y, z, sm.families.Binomial()).fit(tol=1e-12).fittedvalues
    np.testing.assert_allclose(fit_null_model(y, z, BINOMIAL).mean, expected, rtol=1e-6)


@pytest.mark.parametrize("binary", [True, False])
def test_a_batch_equals_single_trait_fits(binary):
    g, z, _ = reference.simulate_study(2)
    traits = np.array([reference.simulate_study(seed, binary=binary)[2] for seed in range(8)])
    batch = fit_null_model(
        traits.reshape(2, 4, -1), z, BINOMIAL if binary else GAUSSIAN
    ).compute_scores(from_dense(g))
    for index, y in zip(np.ndindex(2, 4), traits, strict=True):
        single = fit_null_model(y, z, BINOMIAL if binary else GAUSSIAN).compute_scores(
            from_dense(g)
        )
        np.testing.assert_allclose(batch.u[index], single.u, atol=1e-8)
        np.testing.assert_allclose(batch.v[index], single.v, atol=1e-8)


def test_failed_fits_are_reported_and_do_not_affect_other_traits():
    g, z, y = reference.simulate_study(3)
    z = np.c_[z, np.arange(len(y)) < 5]
    y[:2] = 0, 1
    quasi_separated = np.where(z[:, -1], 1, y)
    fit = fit_null_model([y, z[:, 1] + z[:, 2] > 0, 0 * y, quasi_separated], z, BINOMIAL)
    assert fit.converged.tolist() == [True, False, False, False]
    assert np.isfinite(fit.compute_scores(from_dense(g)).v).all()
    np.testing.assert_allclose(fit[0].mean, reference.fit_null_model(y, z, True)[0], atol=1e-9)
    assert fit_null_model([y, z @ [1, 2, 3, 4]], z, GAUSSIAN).converged.tolist() == [True, False]


def test_a_variant_among_the_covariates_has_no_variance():
    g, z, y = reference.simulate_study(4, binary=False)
    scores = fit_null_model(y, np.c_[z, g[:, 2]], GAUSSIAN).compute_scores(from_dense(g))
    assert np.flatnonzero(~scores.has_variance).tolist() == [2]
    assert scores.u[2] == 0


@given(st.integers(0, 999), st.sampled_from([0, 0.1]))
def test_carriers_of_a_block_are_its_imputed_genotypes(seed, missing):
    codes = draw_random_codes(seed, m=30, n=130, missing=missing)
    rows = np.arange(1, 30, 2)
    block = from_codes(codes)
    carriers = extract_carriers(
        block, count_block_codes(block), rows, Variants(np.ones(15), np.ones(15))
    )
    np.testing.assert_allclose(carriers.to_dense(), reference.impute_means(as_float(codes[rows]).T))
    assert (~carriers.called).sum() == (codes[rows] == 3).sum()


def test_pooling_keeps_the_sum_and_the_most_frequent_variants():
    g = reference.simulate_study(5, k=60)[0]
    pooled = from_dense(g).pool_variants(10).to_dense()
    np.testing.assert_allclose(pooled.sum(1), g.sum(1))
    np.testing.assert_array_equal(pooled[:, 5:].sum(0), np.sort(g.sum(0))[-5:])
