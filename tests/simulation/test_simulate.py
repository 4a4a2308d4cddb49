import numpy as np
import pandas as pd
import pytest
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import popstrat_dask as ps
from popstrat_dask.models.families import BINOMIAL, GAUSSIAN
from popstrat_dask.simulation import replicates
from popstrat_dask.simulation.scenarios import PAPER_LOG_ODDS, Scenario, build_case_stratum
from popstrat_dask.simulation.simulate import compute_wilson_interval
from tests.association.reference import from_dense
from tests.helpers import build_genotype_dataset, draw_random_codes, run_popstrat

CODES = draw_random_codes(4, m=400, n=200)
COHORT = build_genotype_dataset(CODES, contigs=("1", "2"))
SAMPLE_TABLE = pd.DataFrame({"IID": COHORT.sample_id.values, "group": ["a", "b"] * 100})
STRATIFIED = {"pheno": SAMPLE_TABLE, "group": "group", "case_fraction": "a=0.8,b=0.2"}
PAPER_TESTS = ["score", "ssu", "ssuw", "sum", "uminp"]
LOG3 = np.log(3)


def test_the_stratified_null_has_the_papers_case_counts():
    strata = [build_case_stratum(np.arange(283), 0.9), build_case_stratum(np.arange(283, 457), 0.1)]
    traits = Scenario(BINOMIAL, 457, strata=strata).draw_traits(0, range(2000))
    assert set(traits[:, :283].sum(axis=1)) == {255}
    assert set(traits[:, 283:].sum(axis=1)) == {17}
    assert abs(traits[:, :283].mean(axis=0) - 255 / 283).max() < 0.03


def test_the_power_model_is_logistic():
    g = np.repeat([0, 1, 2], [600, 300, 100])[:, None]
    scenario = Scenario(BINOMIAL, 1000, PAPER_LOG_ODDS, causal=1, effects=(LOG3, LOG3))
    risk = pd.Series(scenario.draw_traits(0, range(400), from_dense(g)).mean(axis=0)).groupby(
        g[:, 0]
    )
    assert_allclose(risk.mean(), [0.25, 0.5, 0.75], atol=0.01)


@given(st.integers(0, 10**6), st.integers(0, 19), st.booleans())
def test_trait_depends_on_replicate_index_and_not_on_batch(seed, index, binary):
    region = from_dense(CODES[:20].T)
    scenario = Scenario(BINOMIAL if binary else GAUSSIAN, 200, causal=5, effects=(-1, 1))
    single_trait = scenario.draw_traits(seed, [index], region)[0]
    assert_array_equal(scenario.draw_traits(seed, range(20), region)[index], single_trait)
    assert not np.array_equal(scenario.draw_traits(seed + 1, [index], region)[0], single_trait)


@given(st.integers(1, 5000), st.floats(0, 1))
def test_intervals_equal_scipys(n, fraction):
    k = round(fraction * n)
    assert_allclose(
        compute_wilson_interval(k / n, n),
        stats.binomtest(k, n).proportion_ci(method="wilson"),
        atol=1e-6,
    )


@pytest.mark.parametrize("method", ["asymptotic", "saddlepoint"])
def test_rates_equal_region_tests_on_each_trait(method):
    options = {"tests": "ssu,sum", "p_value": method}
    rates = ps.simulate(COHORT, "1:1-4000", **STRATIFIED, **options, replicates=25, alpha=0.3)
    strata = [
        build_case_stratum(np.arange(0, 200, 2), 0.8),
        build_case_stratum(np.arange(1, 200, 2), 0.2),
    ]
    p = [
        ps.region_tests(
            COHORT, "1:1-4000", pheno=SAMPLE_TABLE.assign(y=y), trait="y", **options
        ).p_value
        for y in Scenario(BINOMIAL, 200, strata=strata).draw_traits(0, range(25))
    ]
    assert_allclose(rates["rate"], (np.array(p) <= 0.3).mean(axis=0))


def test_results_do_not_depend_on_batches_chunks_or_workers(two_workers, monkeypatch):
    def run_simulation(cohort):
        pcs = ps.pca(cohort, n_pcs=3, refit=False)
        options = {"causal": 3, "effects": (0, 1), "replicates": 150, "pcs": pcs}
        return ps.simulate(cohort, ["1:1-4000", "2:30000-33000"], **STRATIFIED, **options)

    with Client(two_workers):
        distributed_result = run_simulation(COHORT.chunk({"variants": 37}))
    monkeypatch.setattr(replicates, "MAX_BATCH_REPLICATES", 7)
    with ps.connect(threads=1):
        pd.testing.assert_frame_equal(run_simulation(COHORT), distributed_result)


def test_failed_fits_and_untestable_regions_are_counted():
    sample_table = SAMPLE_TABLE.assign(site=["tiny"] * 3 + ["large"] * 197)
    regions = ["1:1-4000", "1:1-1", "1:1-600"]
    options = {"causal": 10, "effects": (0, 0), "tests": "ssu", "replicates": 200}
    rates = ps.simulate(COHORT, regions, pheno=sample_table, covariates="site", **options)
    assert rates["status"].tolist() == ["ok", "no_variants", "fewer_variants_than_causal"]
    # Three samples have the same status with probability 0.25³ + 0.75³.
    assert abs(rates["failed"][0] / 200 - 0.4375) < 0.11
    assert rates["rate"].isna().tolist() == [False, True, True]


def test_a_quantitative_trait_is_confounded_until_its_groups_are_adjusted_for():
    options = {
        "pheno": SAMPLE_TABLE,
        "group": "group",
        "group_mean": {"a": 0, "b": 3},
        "tests": "ssu",
    }
    naive = ps.simulate(COHORT, "1:1-20000", **options, replicates=400)
    adjusted = ps.simulate(COHORT, "1:1-20000", **options, replicates=400, covariates="group")
    assert naive["ci_low"][0] > 0.15
    assert adjusted["ci_low"][0] < 0.05 < adjusted["ci_high"][0]


def test_mixed_model_controls_type_i_error_for_heritable_traits(mouse):
    subset = mouse.select(keep=mouse.samples[:500])
    options = {"heritability": 0.6, "trait_type": "quantitative", "p_value": "asymptotic"}
    options |= {"tests": "ssu", "replicates": 300, "maf_class": "all"}
    assert ps.simulate(subset, "2:1-20000000", **options)["ci_low"][0] > 0.3
    mixed = ps.simulate(subset, "2:1-20000000", kinship=ps.kinship(subset), **options)
    assert mixed["ci_low"][0] < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "No scenario"),
        ({"causal": 3}, "requires both"),
        ({"causal": 3, "effects": "1,0"}, "LOW,HIGH"),
        ({"causal": 300, "effects": "0,1"}, "No region has"),
        (STRATIFIED | {"case_fraction": "a=0.9,c=0.1"}, "Unknown group"),
        (STRATIFIED | {"case_fraction": "a=90,b=10"}, "between 0 and 1"),
        (STRATIFIED | {"case_fraction": "a=0,9,b=0,1"}, "NAME=NUMBER"),
        (STRATIFIED | {"case_fraction": "a=0,b=0"}, "no cases"),
        (STRATIFIED | {"group": "gruop"}, "gruop"),
        (STRATIFIED | {"n_pcs": "0,5"}, "pcs is not set"),
        (STRATIFIED | {"alpha": 1e-4}, "resamples"),
        (STRATIFIED | {"replicates": 10**12}, "replicates"),
        (STRATIFIED | {"replicates": 2.5}, "replicates"),
        ({"heritability": 0.5, "replicates": 5, "regions": ["1:1-4000", "2:1-99999"]}, "fewer chr"),
    ],
)
def test_invalid_scenario_raises_input_error(options, message):
    with pytest.raises(ps.InputError, match=message):
        ps.simulate(COHORT, **{"regions": "1:1-4000"} | options)


def test_replicates_may_be_a_float_and_an_empty_list_of_methods_is_the_default():
    result = ps.simulate(COHORT, "1:1-4000", **STRATIFIED, replicates=2e1, p_value=",")
    assert result.equals(ps.simulate(COHORT, "1:1-4000", **STRATIFIED, replicates=20))


SCENARIOS = {
    "k1=8 U(0,log3)": ["--causal", 8, f"--effects=0,{LOG3}"],
    "k1=8 U(-log3,log3)": ["--causal", 8, f"--effects={-LOG3},{LOG3}"],
    "k1=30 U(0,log1.1)": ["--causal", 30, f"--effects=0,{np.log(1.1)}"],
    "stratified": ["--group", "super_pop", "--case-fraction", "EUR=0.9,AFR=0.1"],
}


@pytest.mark.parametrize("name", ["kg", "kg_from_vcf"])
def test_real_rates_match_the_reference(request, shared, tmp_path, name):
    store, data = request.getfixturevalue(name).store.url, shared / "data/kg"
    reference = pd.read_csv(shared / "reference/kg_simulation.tsv", sep="\t")
    reference["pc_source"] = reference["pc_source"].replace("none", "common_pruned")
    if name == "kg_from_vcf":
        reference = reference.query("scenario == 'stratified' and region == 'R2'")
    for source in reference["pc_source"].unique():
        maf_class, pruning = source.split("_")
        flag = "--no-refit" if pruning == "pruned" else "--no-prune"
        run_popstrat("pca", store, "--maf-class", maf_class, flag, "--out", tmp_path / source)
    errors, out = [], tmp_path / "rates.tsv"
    for (scenario, region, source), rows in reference.groupby(["scenario", "region", "pc_source"]):
        maf_class = "rare" if region == "R3" else "low"
        lines = (data / f"regions_{maf_class}.bed").read_text().splitlines()
        (tmp_path / "region.bed").write_text(next(x for x in lines if x.endswith(region)))
        run_popstrat("simulate", store, "--regions", tmp_path / "region.bed",
                 "--maf-class", maf_class, "--pheno", data / "samples.tsv", *SCENARIOS[scenario],
                 "--pcs", tmp_path / f"{source}.eigenvec",
                 "--n-pcs", ",".join(map(str, rows.n_pcs)), "--out", out)  # fmt: skip
        rates = pd.read_csv(out, sep="\t")
        actual = rates.pivot(index="n_pcs", columns="test", values="rate")[PAPER_TESTS].to_numpy()
        expected = rows[PAPER_TESTS].to_numpy()
        pooled = ((actual + 2 * expected) / 3).clip(0.003, 0.997)
        errors += list(((actual - expected) / np.sqrt(pooled * (1 - pooled) * 3 / 2000)).flat)
    assert np.abs(errors).max() < 3.6  # standard errors, for up to 130 cells
    assert np.sqrt(np.mean(np.square(errors))) < 1.4
