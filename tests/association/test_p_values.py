import numpy as np
import pytest
from scipy import sparse

from popstrat_dask import InputError
from popstrat_dask.association import p_values
from popstrat_dask.association.p_values import PValueOptions, compute_region_p_values
from popstrat_dask.association.statistics import TESTS
from popstrat_dask.models.families import BINOMIAL, GAUSSIAN
from popstrat_dask.models.mixed.relatedness import Relatedness
from popstrat_dask.models.null import fit_null_model
from tests.association import reference
from tests.association.reference import from_dense
from tests.association.test_resampling import KEY


def simulate_signal(effect, n=457):
    g, z, y = reference.simulate_study(1, n=n)
    selected = (g.sum(1) > 0) & (np.random.default_rng(0).random(n) < effect)
    return fit_null_model(np.where(selected, 1, y), z, BINOMIAL), from_dense(g)


def run_tests(null, region, tests, *options):
    return compute_region_p_values(null, [region], tests, PValueOptions(*options), KEY)[0]


def test_auto_does_not_resample_null_region_of_normal_trait():
    g, z, y = reference.simulate_study(2, n=2000, binary=False)
    fit, region = fit_null_model(y, z, GAUSSIAN), from_dense(g)
    assert run_tests(fit, region, ["ssu", "sum"], "auto") == run_tests(
        fit, region, ["ssu", "sum"], "asymptotic"
    )


def test_auto_resamples_null_region_when_cases_are_few():
    g, z, y = reference.simulate_study(2, cases=0.04)
    actual = run_tests(fit_null_model(y, z, BINOMIAL), from_dense(g), ["ssuw"], "auto")["ssuw"]
    assert actual.method == "bootstrap"
    assert actual.log_p > np.log(0.2)
    assert actual.resamples <= 512


def test_auto_scales_resample_count_with_p_value():
    fit, region = simulate_signal(0.38)
    actual = run_tests(fit, region, ["sum", "aspu"], "auto")
    fixed = run_tests(fit, region, ["sum", "aspu"], "bootstrap", 400_000)
    for name, result in actual.items():
        assert 25 <= np.exp(result.log_p) * result.resamples < 300
        assert result.log_p < np.log(0.01)
        assert result.log_p == pytest.approx(fixed[name].log_p, abs=0.4)


def test_default_max_resamples_resolves_exome_wide_threshold_at_the_papers_size():
    assert PValueOptions().budget(457) * 2.5e-6 >= 25


def test_only_a_scan_with_many_hits_lowers_max_resamples():
    null_genome = np.log(np.arange(1, 200) / 60_000)
    assert p_values.limit_max_resamples(10**7, np.r_[null_genome, [-20] * 5]) == 10**7
    assert p_values.limit_max_resamples(10**7, np.full(300, -20)) == 312_500


def test_unconverged_test_returns_saddlepoint_p_or_upper_bound():
    fit, region = simulate_signal(1)
    actual = run_tests(fit, region, ["sum", "skat", "erec"], "auto", 20_000)
    corrected = run_tests(fit, region, ["sum", "skat"], "saddlepoint")
    for name, result in corrected.items():
        assert actual[name][:2] == (result.log_p, f"{result.method}, past budget")
    assert actual["erec"] == (-np.log(20_001), "bootstrap", 20_000, True, True)


def test_analytic_p_inconsistent_with_resamples_is_rejected(monkeypatch):
    monkeypatch.setitem(TESTS, "sum", TESTS["sum"]._replace(tail=lambda scores: -50.0))
    actual = run_tests(*simulate_signal(0.38), ["sum"], "auto", 1000)["sum"]
    assert 1 < np.exp(actual.log_p) * 1001 < 11
    assert actual.method == "bootstrap"


def test_p_values_are_independent_of_other_regions(monkeypatch):
    fit, region = simulate_signal(0.2)
    others = [from_dense(reference.simulate_study(seed, n=457)[0]) for seed in (2, 3)]
    single_region = run_tests(fit, region, list(TESTS), "auto", 5000)
    monkeypatch.setattr(p_values, "VALUES_PER_BATCH", 2**12)
    actual = compute_region_p_values(
        fit, [others[0], region, others[1]], list(TESTS), PValueOptions("auto", 5000), KEY
    )
    assert actual[1] == single_region


def test_keeping_only_the_top_ranks_does_not_change_aspu(monkeypatch):
    fit, region = simulate_signal(0.38)
    monkeypatch.setattr(p_values, "TOP_RANKS", 200)
    pruned = run_tests(fit, region, ["aspu"], "auto")["aspu"]
    assert pruned.resamples > 64 * 200
    monkeypatch.setattr(p_values, "TOP_RANKS", None)
    assert run_tests(fit, region, ["aspu"], "auto")["aspu"] == pruned


def test_mixed_model_is_never_resampled_as_independent():
    fit, region = simulate_signal(0.15, n=2000)
    null = fit_null_model(
        fit.y, fit.covariance.z, BINOMIAL, Relatedness.from_matrix(sparse.eye_array(2000))
    )
    actual = run_tests(null, region, ["burden", "erec"], "auto", 2000)
    assert [result.method for result in actual.values()] == ["saddlepoint", "normal draws"]


def test_normal_draws_agree_with_the_bootstrap_in_a_large_sample():
    g, z, y = reference.simulate_study(4, n=3000)
    fit, region = fit_null_model(y, z, BINOMIAL), from_dense(g)
    normal = run_tests(fit, region, ["erec", "aspu"], "asymptotic")
    for name, result in run_tests(fit, region, ["erec", "aspu"], "bootstrap", 5000).items():
        assert normal[name].log_p == pytest.approx(result.log_p, abs=0.25)


@pytest.mark.parametrize(
    ("options", "related", "message"),
    [
        (("exact",), False, "Unknown p-value method"),
        (("bootstrap", 0), False, "integer from 1 to"),
        (("auto", 10**10), False, "integer from 1 to"),
        (("bootstrap", 10**8), False, "aSPU takes at most"),
        (("refit",), True, "independent samples"),
    ],
)
def test_invalid_options_raise(options, related, message):
    with pytest.raises(InputError, match=message):
        PValueOptions(*options).check(["aspu"], related)
