"""A small form of the calibration benchmark, and the power of three tests."""

import numpy as np
import pytest
from scipy.special import expit

import popstrat_dask as ps
from benchmarks import calibration
from popstrat_dask.association.membership import find_members
from popstrat_dask.association.p_values import PValueOptions
from popstrat_dask.association.region_scan import read_carriers
from popstrat_dask.association.resampling import compute_bootstrap_p_values, derive_resampling_keys
from popstrat_dask.association.statistics import TESTS
from popstrat_dask.models.families import BINOMIAL
from popstrat_dask.models.null import fit_null_model


@pytest.fixture(scope="module")
def cohorts(kg):
    rng = np.random.default_rng(0)
    frequency = np.exp(rng.uniform(np.log(3e-4), np.log(0.008), (2400, 1)))
    codes = rng.random((2400, calibration.SYNTHETIC_SAMPLES), np.float32) < 2 * frequency
    synthetic = codes[codes.any(1)].astype(np.uint8), rng.normal(size=(codes.shape[1], 2))
    real = calibration.read_genotypes(kg)
    return {
        "real": calibration.make_cohort(real[0][:4000], real[1]),
        "synthetic": calibration.make_cohort(*synthetic),
    }


def table(cohorts, scenarios, tests, p_value_options, traits):
    rows = []
    for name in scenarios:
        cohort = cohorts[calibration.SCENARIOS[name].cohort]
        for trait in range(traits):
            rows += calibration.count_rejections(cohort, name, tests, p_value_options, trait)
    return calibration.summarise_rejections(rows)


def test_the_default_controls_type_i_error(cohorts):
    actual = table(
        cohorts, calibration.SCENARIOS, list(TESTS), PValueOptions("auto", 2048), traits=3
    )
    assert not actual["fails"].any()
    pooled = actual[actual["level"] == 0.05].groupby("test")[["rejected", "tested"]].sum()
    assert (pooled["rejected"] / pooled["tested"]).between(0.025, 0.07).all()
    assert "0 of 255 cells" in calibration.format_markdown(actual)


def test_the_saddlepoint_alone_controls_type_i_error(cohorts):
    actual = table(
        cohorts,
        ["1:10", "1:50"],
        ["ssuw", "skat", "burden"],
        PValueOptions("saddlepoint"),
        traits=12,
    )
    assert not actual["fails"].any()
    assert (actual.loc[actual["level"] == 0.05, "rate"] < 0.06).all()


def test_asymptotic_p_values_fail_the_same_check(cohorts):
    actual = table(
        cohorts, ["1:10", "1:50", "skewed"], ["ssuw"], PValueOptions("asymptotic"), traits=12
    )
    assert actual.loc[actual["level"] == 1e-3, "fails"].all()


@pytest.mark.parametrize(
    ("low", "expected"), [(-np.log(3), [0.51, 0.17, 0.63]), (0, [0.83, 0.68, 0.76])]
)
def test_power_with_eight_causal_variants(shared, kg, low, expected):
    selection, rng, count = kg.resolve_selection("low"), np.random.default_rng(0), 1500
    members = find_members(selection, ps.read_regions(shared / "data/kg/regions_low.bed"))
    (r1,) = read_carriers(selection, [members[0]])
    effects = rng.uniform(low, np.log(3), (count, 19)) * (rng.random((count, 19)).argsort(1) < 8)
    traits = rng.random((count, r1.n_samples)) < expit(effects @ r1.to_dense().T - np.log(3))
    fit, keys = (
        fit_null_model(traits, np.ones((r1.n_samples, 1)), BINOMIAL),
        derive_resampling_keys(0, range(count)),
    )
    (actual,) = compute_bootstrap_p_values(fit, [r1], ["erec", "t5", "ssu"], keys, 200)
    power = [np.mean(p <= 0.05) for p in actual.values()]
    assert power == pytest.approx(expected, abs=3 * np.sqrt(2 * 0.25 / count))  # both are estimates
