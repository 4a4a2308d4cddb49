"""With heritable null traits, the mixed models hold their level and the others do not."""

import numpy as np
import pytest

import popstrat_dask as ps
from popstrat_dask.association.p_values import PValueOptions, compute_region_p_values
from popstrat_dask.association.single.scan import fit_test
from popstrat_dask.association.statistics import TESTS
from popstrat_dask.io.design import Design
from popstrat_dask.kernels.blocks import to_codes
from popstrat_dask.models.families import BINOMIAL, GAUSSIAN
from popstrat_dask.models.mixed.kinship import join_kinship
from popstrat_dask.models.mixed.relatedness import Relatedness
from popstrat_dask.models.null import fit_null_model
from tests.association import reference_fits
from tests.association.reference import from_dense
from tests.helpers import as_float, from_codes

REGION_TESTS = ["ssu", "burden", "skat"]


def simulate_null_traits(relatedness, count, seed=0):
    """Draw traits with a heritability of 0.6."""
    genetic, noise = np.random.default_rng(seed).normal(size=(2, count, len(relatedness)))
    values, vectors = relatedness.spectrum
    polygenic = (genetic * np.sqrt(values.clip(0) / relatedness.scale)) @ vectors.T
    return np.sqrt(0.6) * polygenic + np.sqrt(0.4) * noise


def threshold_traits(traits, case_fraction):
    return (traits > np.quantile(traits, 1 - case_fraction, axis=1, keepdims=True)).astype(float)


def scan_p_values(traits, binary, relatedness, codes):
    """Return the p-values of every trait and variant, through the scan's own tests."""
    trait_type = "binary" if binary else "quantitative"
    z, block = np.ones((traits.shape[1], 1)), from_codes(codes)
    tests = (fit_test(Design(None, y, trait_type, z, [], 0, {}), relatedness)[0] for y in traits)
    return np.exp([test.estimate_effects(block).log_p for test in tests])


def build_regions(codes, size):
    return [from_dense(as_float(rows).T) for rows in np.split(codes, len(codes) // size)]


def compute_rejection_rates(model, regions):
    scores = [model.compute_scores(carriers) for carriers in regions]
    return np.array(
        [np.mean([np.exp(TESTS[t].tail(s)) < 0.05 for s in scores]) for t in REGION_TESTS]
    )


@pytest.fixture(scope="module")
def sibling_data():
    codes, k = reference_fits.simulate_sibships(
        0, [8] * 250, np.random.default_rng(0).uniform(0.002, 0.01, 1100)
    )
    return codes[codes.any(1)][:1000], Relatedness.from_matrix(k)


@pytest.fixture(scope="module")
def mouse_data(mouse):
    some = mouse.select(keep=mouse.samples["iid"][::3].tolist())
    codes = to_codes(some.resolve_selection("common").read_calls())
    return codes[:8000], join_kinship(some, ps.kinship(some))[1]


def test_quantitative_traits_in_families_with_rare_variants(sibling_data):
    codes, relatedness = sibling_data
    traits, z, regions = (
        simulate_null_traits(relatedness, 100),
        np.ones((2000, 1)),
        build_regions(codes[:600], 20),
    )
    assert 0.045 < (scan_p_values(traits[:30], False, relatedness, codes) < 0.05).mean() < 0.055
    assert (scan_p_values(traits[:30], False, None, codes) < 0.05).mean() > 0.12
    assert (
        abs(
            compute_rejection_rates(fit_null_model(traits, z, GAUSSIAN, relatedness), regions)
            - 0.05
        ).max()
        < 0.013
    )
    assert compute_rejection_rates(fit_null_model(traits, z, GAUSSIAN), regions).min() > 0.12


def test_few_cases_in_families_with_rare_variants(sibling_data):
    codes, relatedness = sibling_data
    traits = threshold_traits(simulate_null_traits(relatedness, 30), 0.02)
    logistic, linear = (
        scan_p_values(traits, binary, relatedness, codes) for binary in (True, False)
    )
    assert 0.025 < (logistic < 0.05).mean() < 0.06
    assert (logistic < 1e-3).mean() < 2e-3
    assert (linear < 1e-3).mean() > 5e-3  # which is why it is not the default


def test_regions_of_a_binary_trait_in_families(sibling_data):
    codes, relatedness = sibling_data
    z = np.ones((2000, 1))
    regions = build_regions(codes, 20)
    traits = threshold_traits(simulate_null_traits(relatedness, 30), 0.2)
    policy = PValueOptions("saddlepoint")
    rates = {}
    for name, model_kinship in {"mixed": relatedness, "independent": None}.items():
        nulls = (fit_null_model(y, z, BINOMIAL, model_kinship) for y in traits)
        results = [
            p for m in nulls for p in compute_region_p_values(m, regions, REGION_TESTS, policy, 0)
        ]
        rates[name] = np.mean(
            [[p[t].log_p < np.log(0.05) for t in REGION_TESTS] for p in results], 0
        )
    assert abs(rates["mixed"] - 0.05).max() < 0.02
    assert rates["independent"].min() > 0.1


def test_type_i_error_is_controlled_in_mouse_data(mouse_data):
    codes, relatedness = mouse_data
    traits, z = simulate_null_traits(relatedness, 100), np.ones((len(relatedness), 1))
    fit, regions = fit_null_model(traits, z, GAUSSIAN, relatedness), build_regions(codes, 10)[::25]
    assert 0.044 < (scan_p_values(traits, False, relatedness, codes[::20]) < 0.05).mean() < 0.056
    assert (scan_p_values(traits[:10], False, None, codes[::20]) < 0.05).mean() > 0.25
    assert abs(compute_rejection_rates(fit, regions) - 0.05).max() < 0.013
    assert compute_rejection_rates(fit_null_model(traits, z, GAUSSIAN), regions).min() > 0.25
    status = threshold_traits(traits[:5], 0.15)
    assert 0.03 < (scan_p_values(status, True, relatedness, codes[::5]) < 0.05).mean() < 0.07
    assert (scan_p_values(status, True, None, codes[::5]) < 0.05).mean() > 0.12


@pytest.mark.parametrize("binary", [True, False])
def test_one_extreme_family_is_not_genome_wide_significant(sibling_data, binary):
    relatedness, z = sibling_data[1], np.ones((2000, 1))
    y = simulate_null_traits(relatedness, 1)
    y = threshold_traits(y, 0.2)[0] if binary else y[0]
    # Each variant is private to the four highest siblings of one family.
    codes, highest = np.zeros((250, 2000), np.uint8), y.reshape(250, 8).argsort(1)[:, 4:]
    np.put_along_axis(codes, highest + 8 * np.arange(250)[:, None], 1, axis=1)
    null, carriers = (
        fit_null_model(y, z, BINOMIAL if binary else GAUSSIAN, relatedness),
        from_dense(codes.T),
    )
    z_scores = null.compute_scores(carriers).compute_variant_z()
    far = np.flatnonzero(z_scores >= 2)
    log_p = null.compute_log_p(carriers, np.eye(250)[far], z_scores[far])
    assert len(far) > 10
    assert log_p.min() > np.log(1e-4 if binary else 1e-6)
    if binary:
        scan = scan_p_values(y[None], True, relatedness, codes[far])[0]
        np.testing.assert_allclose(scan, np.exp(log_p), rtol=1e-5)
