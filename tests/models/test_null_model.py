"""Offsets and batches of `NullModel`, for both families, with and without kinship."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit, logit

from popstrat_dask.association.resampling import draw_refitted_nulls
from popstrat_dask.exceptions import ConvergenceError
from popstrat_dask.models.families import BINOMIAL, GAUSSIAN
from popstrat_dask.models.mixed.relatedness import Relatedness
from popstrat_dask.models.null import fit_null_model
from tests.association.reference import from_dense

N = 240
RNG = np.random.default_rng(0)
KINSHIP = np.kron(np.eye(N // 8), (np.eye(8) + 1) / 2)
RELATEDNESS = Relatedness.from_matrix(KINSHIP)
COVARIATES = np.column_stack([np.ones(N), RNG.normal(size=N)])
GENOTYPES = RNG.binomial(2, 0.1, (N, 4)).astype(float)
OFFSETS = RNG.normal(size=(3, N))
LIABILITIES = OFFSETS + 2 * RNG.normal(size=(3, N)) @ np.linalg.cholesky(KINSHIP).T
TRAITS = {
    GAUSSIAN: LIABILITIES + RNG.normal(size=(3, N)),
    BINOMIAL: (RNG.random((3, N)) < expit(LIABILITIES)).astype(float),
}
each_family = pytest.mark.parametrize("family", TRAITS, ids=lambda family: family.trait_type)


def compute_projection(covariance):
    precision = np.linalg.inv(covariance)
    cross = precision @ COVARIATES
    return precision - cross @ np.linalg.solve(COVARIATES.T @ cross, cross.T)


def assert_scores(model, residual, projection):
    scores = model.compute_scores(from_dense(GENOTYPES))
    assert_allclose(scores.u, GENOTYPES.T @ residual, atol=1e-3)
    assert_allclose(scores.v, GENOTYPES.T @ projection @ GENOTYPES, atol=1e-3)


@each_family
def test_offset_of_independent_samples_matches_statsmodels(family):
    y, offset = TRAITS[family][0], OFFSETS[0]
    distribution = sm.families.Binomial() if family.has_cases else sm.families.Gaussian()
    expected = sm.GLM(y, COVARIATES, distribution, offset=offset).fit()
    model = fit_null_model(y, COVARIATES, family, offset=offset)
    assert_allclose(model.mean, expected.mu, atol=1e-7)
    projection = compute_projection(np.diag(expected.scale / distribution.variance(expected.mu)))
    assert_scores(model, (y - expected.mu) / expected.scale, projection)


@each_family
def test_offset_of_relatives_solves_the_reml_equations(family):
    y, offset = TRAITS[family][0], OFFSETS[0]
    model = fit_null_model(y, COVARIATES, family, RELATEDNESS, offset)
    components = model.summarise_fit()
    if family.has_cases:
        predictor = logit(model.mean)
        error_variance = 1 / (model.mean * (1 - model.mean))
        working_trait = predictor + (y - model.mean) * error_variance
    else:
        predictor = model.mean
        error_variance = np.full(N, components["residual variance"])
        working_trait = y
    assert components["genetic variance"] > 0.3
    projection = compute_projection(
        components["genetic variance"] * KINSHIP + np.diag(error_variance)
    )
    residual = projection @ (working_trait - offset)
    assert residual @ KINSHIP @ residual == pytest.approx(np.vdot(projection, KINSHIP), rel=1e-4)
    assert_allclose(predictor, working_trait - error_variance * residual, atol=1e-4)
    assert_scores(model, residual, projection)


@each_family
@pytest.mark.parametrize("relatedness", [None, RELATEDNESS], ids=["independent", "kinship"])
def test_batch_equals_single_fits(family, relatedness):
    carriers = from_dense(GENOTYPES)
    batch = fit_null_model(TRAITS[family], COVARIATES, family, relatedness, OFFSETS)[[2, 0]]
    batch_scores = batch.compute_scores(carriers)
    for index, trait in enumerate([2, 0]):
        model = fit_null_model(
            TRAITS[family][trait], COVARIATES, family, relatedness, OFFSETS[trait]
        )
        expected = model.compute_scores(carriers)
        assert_allclose(batch[index].mean, model.mean, atol=1e-5)
        assert_allclose(batch[index].compute_scores(carriers).v, expected.v, atol=1e-4)
        assert_allclose(batch_scores.u[index], expected.u, atol=1e-4)
        assert_allclose(batch_scores.v[index], expected.v, atol=1e-4)


def test_refit_bootstrap_keeps_the_offset():
    model = fit_null_model(TRAITS[BINOMIAL][0], COVARIATES, BINOMIAL, offset=OFFSETS[0])
    refits = draw_refitted_nulls(model, np.uint64(1), 0, 4)
    expected = fit_null_model(refits.y, COVARIATES, BINOMIAL, offset=OFFSETS[0])
    assert_allclose(refits.mean, expected.mean, atol=1e-7)


def test_trait_determined_by_covariates_is_a_convergence_error():
    with pytest.raises(ConvergenceError):
        fit_null_model(COVARIATES[:, 1], COVARIATES, GAUSSIAN, RELATEDNESS)
