"""REML, EMMAX and the logistic mixed model, dense and sparse, against their references."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats
from scipy.special import expit

import popstrat_dask as ps
from popstrat_dask.association.single.effects import METHODS
from popstrat_dask.association.single.mixed import MixedTest
from popstrat_dask.exceptions import InputError
from popstrat_dask.io.kinship import Kinship
from popstrat_dask.models.families import BINOMIAL, GAUSSIAN
from popstrat_dask.models.mixed.relatedness import Relatedness
from popstrat_dask.models.mixed.reml import fit_reml
from popstrat_dask.models.null import fit_null_model
from tests.association import reference_fits
from tests.association.reference import from_dense
from tests.helpers import as_float, build_genotype_dataset, from_codes


def simulate_families(seed, q=2, max_family_size=8):
    """Return shuffled families: codes, sparse K, covariates and a heritable value."""
    rng = np.random.default_rng(seed)
    sizes = [*rng.integers(1, 8, 50), max_family_size]
    codes, k = reference_fits.simulate_sibships(seed, sizes, np.geomspace(0.01, 0.4, 25))
    order = rng.permutation(n := sum(sizes))
    codes, k = np.where(rng.random(codes.shape) < 0.01, 3, codes[:, order]), k[order][:, order]
    codes = codes[np.nanstd(as_float(codes), axis=1) > 0].astype(np.uint8)
    z = np.column_stack([np.ones(n), rng.normal(20, 5, (n, q - 1))])
    return rng, codes, k, z, np.linalg.cholesky(k.toarray()) @ rng.normal(size=n)


@settings(max_examples=12)
@given(st.integers(0, 999), st.integers(1, 4), st.sampled_from([0, 1, 5]), st.booleans())
def test_emmax_equals_whitened_least_squares(seed, q, genetic, dense):
    rng, codes, k, z, value = simulate_families(seed, q, max_family_size=[8, 90][seed % 2])
    y, related = 100 + genetic * value + rng.normal(size=len(z)), k.toarray() if dense else k
    fit = fit_reml(y, z, Relatedness.from_matrix(related))
    actual = fit.delta[0], fit.genetic_variance[0]
    assert actual == pytest.approx(reference_fits.estimate_reml(y, z, k.toarray()), rel=1e-3)

    null = fit_null_model(y, z, GAUSSIAN, Relatedness.from_matrix(related))
    effects = MixedTest.from_null_model(null).estimate_effects(from_codes(codes))
    expected = reference_fits.run_emmax(y, z, k.toarray(), fit.delta[0], as_float(codes)).T
    np.testing.assert_allclose(effects[:2], expected[:2], rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(effects.log_p, np.log(expected[2]), atol=1e-4)


@pytest.mark.parametrize("dense", [True, False])
def test_a_batch_of_traits_equals_single_trait_fits(dense):
    rng, codes, k, z, value = simulate_families(1, q=3)
    related, carriers = (
        Relatedness.from_matrix(k.toarray() if dense else k),
        from_dense(as_float(codes).T),
    )
    traits = np.outer([0, 0.7, 2], value) + rng.normal(size=(3, len(z)))
    fit, g = fit_reml(traits, z, related), carriers.to_dense()
    scores = fit_null_model(traits, z, GAUSSIAN, related).compute_scores(carriers)
    for t, y in enumerate(traits):
        covariance = fit.genetic_variance[t] * (k.toarray() + fit.delta[t] * np.eye(len(y)))
        p, null = (
            reference_fits.compute_projection(covariance, z),
            fit_null_model(y, z, GAUSSIAN, related),
        )
        for u, v in [
            (scores.u[t], scores.v[t]),
            (null.compute_scores(carriers).u, null.compute_scores(carriers).v),
        ]:
            np.testing.assert_allclose(u, g.T @ p @ y, rtol=1e-4, atol=1e-5)
            np.testing.assert_allclose(v, g.T @ p @ g, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("genetic", "dense"), [(3, True), (3, False), (0, False)])
def test_the_logistic_model_solves_the_quasi_likelihood_equations(genetic, dense):
    rng, codes, k, z, value = simulate_families(4)
    y = (rng.random(len(z)) < expit(genetic * value + 2 * (codes[-1] == 1) - 1.5)).astype(float)
    y = y if genetic else rng.permutation(y)
    null = fit_null_model(y, z, BINOMIAL, Relatedness.from_matrix(k.toarray() if dense else k))
    tau, mu, p = reference_fits.solve_quasi_likelihood(y, z, k.toarray())
    assert tau > 0.3 or not genetic
    assert null.summarise_fit()["genetic variance"] == pytest.approx(tau, abs=1e-4)
    np.testing.assert_allclose(null.mean, mu, atol=1e-5)

    g, effects = (
        reference_fits.impute_means(as_float(codes)),
        MixedTest.from_null_model(null).estimate_effects(from_codes(codes)),
    )
    u, v = g @ (y - mu), (g @ p * g).sum(1)
    near = np.array(METHODS)[effects.method] == "score"
    np.testing.assert_array_equal(near, u**2 / v < 4)
    np.testing.assert_allclose(effects.beta[near], (u / v)[near], atol=1e-3)
    np.testing.assert_array_equal(np.sign(effects.beta), np.sign(u))
    wald = 2 * stats.norm.sf(abs(effects.beta / effects.standard_error))
    np.testing.assert_allclose(np.exp(effects.log_p), wald, rtol=1e-6)
    np.testing.assert_allclose(np.log(wald), stats.chi2.logsf(u**2 / v, 1), rtol=0.3)


def test_heritability_is_invariant_to_matrix_scale():
    rng, _, k, z, value = simulate_families(5)
    y = value + rng.normal(size=len(z))
    actual = [
        fit_reml(y, z, Relatedness.from_matrix(k * unit)).heritability[0] for unit in (1, 1e-7, 1e7)
    ]
    assert 0.1 < actual[0] < 0.9
    assert actual == pytest.approx([actual[0]] * 3, rel=1e-4)


def test_unrelated_samples_have_no_heritability():
    y, z = np.random.default_rng(6).normal(size=80), np.ones((80, 1))
    assert fit_reml(y, z, Relatedness.from_matrix(np.eye(80))).heritability[0] < 1e-4


def test_a_slightly_indefinite_matrix_is_accepted():
    rng, codes, k, z, value = simulate_families(7)
    y, k = value + 0.9 * rng.normal(size=len(z)), k.toarray() - 0.52 * np.eye(len(z))
    assert np.linalg.eigvalsh(k)[0] < -0.01
    delta = reference_fits.estimate_reml(y, z, k)[0]
    actual = MixedTest.from_null_model(
        fit_null_model(y, z, GAUSSIAN, Relatedness.from_matrix(k))
    ).estimate_effects(from_codes(codes))
    expected = reference_fits.run_emmax(y, z, k, delta, as_float(codes))[:, 2]
    np.testing.assert_allclose(np.exp(actual.log_p), expected, rtol=1e-3)


def test_invalid_covariance_matrices_raise():
    rng, z = np.random.default_rng(8), np.ones((60, 1))
    noise = rng.normal(size=(60, 60))
    with pytest.raises(InputError, match="far from positive semidefinite"):
        fit_null_model(
            noise[0], z, GAUSSIAN, Relatedness.from_matrix(noise + noise.T + 4 * np.eye(60))
        )
    with pytest.raises(InputError, match="not distances"):
        fit_null_model(noise[0], z, GAUSSIAN, Relatedness.from_matrix(np.ones((60, 60))))


def test_oversized_family_raises_before_dense_allocation():
    chain = sparse.diags_array([0.1, 1, 0.1], offsets=[-1, 0, 1], shape=(60_000, 60_000))
    y = np.random.default_rng(9).normal(size=60_000)
    with pytest.raises(InputError, match="links 60,000 samples into one family"):
        fit_null_model(y, np.ones((60_000, 1)), GAUSSIAN, Relatedness.from_matrix(chain))


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize(("seed", "status"), [(4, 1), (5, 1), (6, 0), (7, 0)])
def test_a_variant_that_separates_its_carriers_can_be_conditioned_on(seed, status, dense):
    rng, codes, k, z, value = simulate_families(seed)
    y = (rng.random(len(z)) < expit(3 * value - 1)).astype(float)
    carriers = np.flatnonzero(y == status)[:5]
    codes = np.vstack([np.zeros((2, len(y)), np.uint8), codes % 3])
    codes[0, carriers], codes[1, carriers[:2]] = [1, 1, 1, 1, 2], 1
    ids = np.array(reference_fits.make_sample_ids(len(y)))
    if not dense:
        k = Kinship(pd.DataFrame({"iid": ids}), "sparse", True, lambda r, k=k: k[r][:, r])
    scan = partial(
        ps.region_tests,
        build_genotype_dataset(codes),
        {"nested": ["v0", "v1"], "all": [f"v{j}" for j in range(len(codes))]},
        pheno=reference_fits.make_sample_table(y, z[:, 1:]),
        trait="y",
        covariates="c0",
        kinship=reference_fits.label_matrix(k) if dense else k,
        tests="ssu,sum,score",
        maf_class="all",
    )
    actual, expected = scan(condition=["v0"]), scan(keep=np.delete(ids, carriers).tolist())
    assert set(actual["status"][:3]) == {"no_variation"}
    np.testing.assert_allclose(actual["p_value"][3:], expected["p_value"][3:], rtol=1e-3)
