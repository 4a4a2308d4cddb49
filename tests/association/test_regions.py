import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from distributed import Client
from scipy import stats

import popstrat_dask as ps
from popstrat_dask.association import p_values, region_scan
from popstrat_dask.association.statistics import TESTS
from tests.association import reference
from tests.helpers import as_float, build_genotype_dataset, draw_random_codes

N = 400
CODES = draw_random_codes(3, m=120, n=N, missing=0.01)
IDS = [f"s{i}" for i in range(N)]
ALL_VARIANTS, FIRST = "1:1-99999", "1:100-3000"


@pytest.fixture(scope="module")
def cohort():
    return build_genotype_dataset(CODES, chunk=50)


@pytest.fixture(scope="module")
def pheno():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"iid": IDS, "age": rng.normal(50, 9, N), "y": rng.normal(size=N)})
    table["status"] = 1 * (rng.random(N) < 0.3)
    table["group"] = np.where(np.arange(N) % 2, "odd", "even")
    table.loc[:30, "y"] = np.nan
    return table


def get_dense_inputs(pheno, trait, rows=slice(30), below=0.05):
    """Return the minor allele counts of the selected variants, y and the covariates."""
    known = pheno[trait].notna().to_numpy()
    g = as_float(CODES[rows][:, known]).T
    g = np.where(np.nanmean(g, axis=0) > 1, 2 - g, g)
    maf = reference.compute_frequencies(g)[1]
    g = pd.DataFrame(g, columns=[f"v{j}" for j in np.arange(len(CODES))[rows]])
    z = np.c_[np.ones(N), pheno["age"]][known]
    return g.loc[:, (maf > 0) & (maf < below)], pheno[trait].to_numpy()[known], z


def run_scan(cohort, pheno, regions=FIRST, **options):
    options = {"trait": "status", "covariates": "age", "p_value": "asymptotic"} | options
    return ps.region_tests(cohort, regions, pheno=pheno, **options)


@pytest.mark.parametrize("maf_class", ["low", "rare"])
def test_p_values_equal_those_of_r(shared, kg, maf_class):
    expected = pd.read_csv(shared / "reference/kg_region_p_values.tsv", sep="\t")
    expected = expected[expected["maf_class"] == maf_class].drop(columns="maf_class")
    expected = expected.melt(["trait", "region", "n_variants"], var_name="test", value_name="p")
    result = ps.region_tests(
        kg,
        shared / "data/kg/windows.bed",
        pheno=shared / "data/kg/samples.tsv",
        trait=["status", "sbp"],
        covariates="age,sex",
        pcs=shared / "reference/kg_pcs.eigenvec",
        tests=list(expected["test"].unique()),
        p_value="asymptotic",
        maf_class=maf_class,
    ).merge(expected)
    assert len(result) == len(expected) == 918
    uminp, skato = result[result["test"] == "uminp"], result[result["test"] == "skato"]
    others = result.drop(uminp.index).drop(skato.index)
    np.testing.assert_allclose(others["p_value"], others["p"], atol=1e-6, rtol=0)
    np.testing.assert_allclose(uminp["p_value"], uminp["p"], atol=2e-4, rtol=0.02)
    # R's quadrature is good to about 1e-4, and returns 1 where it misses the mass near 0.
    skato = skato[skato["p"] < 1]
    np.testing.assert_allclose(skato["p_value"], skato["p"], atol=1e-6, rtol=0.004)


@pytest.mark.parametrize("trait", ["status", "y"])
def test_rows_equal_reference(cohort, pheno, trait):
    """ALT is the major allele of some variants, calls are missing, and so are values of y."""
    result = run_scan(cohort, pheno, trait="status,y", tests="sum,skat,fp,t1,score")
    assert result.attrs["account"]["y: samples dropped: no trait"] == 31
    result = result[result["trait"] == trait].set_index("test")
    g, y, z = get_dense_inputs(pheno, trait)
    g = g.to_numpy()
    u, v = reference.compute_scores(g, y, z, trait == "status")
    for name in result.index:
        assert result.loc[name, "p_value"] == pytest.approx(
            reference.compute_p_value(name, u, v, g), rel=1e-5
        )
    for name, used in {"sum": g, "t1": g[:, reference.compute_frequencies(g)[1] < 0.01]}.items():
        row, x = result.loc[name], np.c_[z, reference.impute_means(used).sum(1)]
        counts = used.shape[1], (np.nansum(used, axis=1) > 0).sum(), np.nansum(used)
        assert (row["n_variants"], row["n_carriers"], row["mac"]) == counts
        if trait == "status":
            assert row["mac_cases"] == np.nansum(used[y == 1]) == row["mac"] - row["mac_controls"]
            assert (row["beta"], row["standard_error"]) == pytest.approx(
                reference.fit_firth(y, x), abs=0.01
            )
        else:
            fit = sm.OLS(y, x).fit()
            assert (row["beta"], row["standard_error"]) == pytest.approx(
                (fit.params[-1], fit.bse[-1])
            )
            assert pd.isna(row["mac_cases"])


def test_weights_cutoffs_and_masks(cohort, pheno):
    g, y, z = get_dense_inputs(pheno, "status")
    weights = pd.Series(np.arange(1.0, g.shape[1] + 1), g.columns)
    annotations = pd.DataFrame({"variant": g.columns, "set": "gene", "annotation": "lof"})
    annotations.loc[::2, "annotation"] = "missense"
    result = run_scan(
        cohort,
        pheno,
        {"gene": list(g.columns)},
        annotations=annotations,
        masks={"M1": ["lof"], "M2": ["lof", "missense"]},
        max_maf=[0.01, 0.05],
        weights=weights,
        tests="burden",
    )
    u, v = reference.compute_scores(g.to_numpy(), y, z, True)
    assert len(result) == 4
    for row in result.itertuples():
        used = (annotations["annotation"] == "lof").to_numpy() | (row.mask == "M2")
        xi = (
            weights.to_numpy()
            * used
            * (reference.compute_frequencies(g.to_numpy())[1] <= row.max_maf)
        )
        assert row.p_value == pytest.approx(stats.chi2.sf((xi @ u) ** 2 / (xi @ v @ xi), 1))


def test_conditioning_is_adding_the_variants_as_covariates(cohort, pheno):
    g, y, z = get_dense_inputs(pheno, "y")
    lead, common = g.sum().idxmax(), get_dense_inputs(pheno, "y", slice(40, None), 1)[0]
    given = [lead, common.sum().idxmax()]
    result = run_scan(cohort, pheno, trait="y", tests="ssu", condition=given)
    z, g = (
        np.c_[z, reference.impute_means(np.c_[g[lead], common[given[1]]])],
        g.drop(columns=lead).to_numpy(),
    )
    assert result["n_variants"].item() == g.shape[1]
    assert result["p_value"].item() == pytest.approx(
        reference.compute_p_value("ssu", *reference.compute_scores(g, y, z, False), g)
    )
    with pytest.raises(ps.InputError, match=r"not in the store.*rs0"):
        run_scan(cohort, pheno, condition=["rs0"])


@pytest.mark.parametrize(
    "method", ["auto", "asymptotic", "saddlepoint", "bootstrap", "refit", "pan"]
)
def test_every_kind_of_region_gets_a_row_with_a_status(pheno, method):
    codes = np.zeros((6, N), np.uint8)
    codes[0, :5] = codes[1:4, 10:16] = codes[4, 20] = codes[5, 30:50] = 1
    regions = {"none": "1:900-999", "one": "1:100-100", "same": "1:200-400", "given": "1:500-500"}
    regions |= {"elsewhere": "9:1-999", "low": "1:600-600"}
    options = {"tests": "all", "p_value": method, "bootstrap": 1e2, "condition": ["v4"]}
    result = run_scan(build_genotype_dataset(codes), pheno, regions, **options)
    assert result["region"].tolist() == np.repeat(list(regions), 16).tolist()
    expected = dict.fromkeys(regions, "ok") | {"given": "no_variation"}
    expected = result["region"].map(expected | dict.fromkeys(["none", "elsewhere"], "no_variants"))
    expected[(result["region"] == "low") & (result["test"] == "t1")] = "no_variants"
    assert result["status"].tolist() == expected.tolist()
    assert (result["p_value"].between(0, 1) == (expected == "ok")).all()
    assert result.attrs["account"]["regions not tested"] == 3


def test_a_huge_region_is_pooled_or_skipped(cohort, pheno, monkeypatch):
    exact = run_scan(cohort, pheno, ALL_VARIANTS, tests="sum,skat,t5")
    monkeypatch.setattr(region_scan, "MAX_VARIANTS", 20)
    pooled = run_scan(cohort, pheno, ALL_VARIANTS, tests="sum,skat,t5")
    assert (pooled["status"] == "pooled").all()
    assert pooled["p_value"][0] == pytest.approx(exact["p_value"][0])
    counts = ["n_variants", "n_carriers", "mac", "mac_cases"]
    pd.testing.assert_frame_equal(pooled[counts], exact[counts])
    monkeypatch.setattr(region_scan, "MAX_ENTRIES", 500)
    assert run_scan(cohort, pheno, [ALL_VARIANTS, FIRST], tests="sum")["status"].tolist() == [
        "too_large",
        "ok",
    ]
    assert run_scan(cohort, pheno, ALL_VARIANTS, tests="sum")["status"].tolist() == ["too_large"]


@pytest.mark.parametrize("method", ["asymptotic", "auto"])
def test_a_huge_signal_stays_finite(method):
    n = 4000
    codes = (np.random.default_rng(0).random((4, n)) < 0.08).astype(np.uint8)
    y = codes.sum(0) + np.random.default_rng(1).normal(0, 0.1, n)
    pheno = pd.DataFrame({"iid": [f"s{i}" for i in range(n)], "y": y})
    tests = [name for name in TESTS if TESTS[name].tail and name != "t1"]
    result = ps.region_tests(
        build_genotype_dataset(codes),
        ALL_VARIANTS,
        pheno=pheno,
        trait="y",
        tests=tests,
        p_value=method,
    )
    assert (result["p_value"] > 0).all()
    assert result["neg_log_10_p_value"].between(100, 1000).all()
    if method == "asymptotic":
        z = np.corrcoef(codes.sum(0), y)[0, 1] * np.sqrt(n - 1)
        expected = -(np.log(2) + stats.norm.logsf(z)) / np.log(10)
        assert result["neg_log_10_p_value"][tests.index("sum")] == pytest.approx(expected)
    else:
        assert result["method"].str.endswith("past budget").all()


def test_results_do_not_depend_on_tasks_passes_or_workers(cohort, pheno, two_workers, monkeypatch):
    pheno = pheno.assign(
        status=pheno["status"] | (CODES[3:9] == 1).any(0) & (np.arange(N) % 3 == 0)
    )
    options = {"regions": ps.Windows(8, 4, "variants"), "p_value": "auto", "bootstrap": 4096}
    expected = run_scan(cohort, pheno, **options)
    assert expected["resamples"].max() == 4096
    with Client(two_workers):
        pd.testing.assert_frame_equal(
            run_scan(build_genotype_dataset(CODES, chunk=7), pheno, **options), expected
        )
    monkeypatch.setattr(region_scan, "VALUES_PER_TASK", 300)
    monkeypatch.setattr(region_scan, "FIRST_PASS_RESAMPLES", 512)
    pd.testing.assert_frame_equal(run_scan(cohort, pheno, **options), expected)
    assert not run_scan(cohort, pheno, **options, seed=1)["p_value"].equals(expected["p_value"])


@pytest.mark.parametrize("trait", ["status", "y"])
@pytest.mark.parametrize("method", ["asymptotic", "pan", "saddlepoint", "auto"])
def test_batched_regions_equal_single_regions(cohort, pheno, trait, method, monkeypatch):
    weights = pd.Series(np.arange(120) % 3 * 0.5, [f"v{j}" for j in range(120)])
    options = {"trait": trait, "tests": "all", "p_value": method, "bootstrap": 256}
    options |= {"condition": ["v4"], "weights": weights if trait == "y" else None}
    windows = ps.Windows(500, 150)  # they overlap, and differ in size
    stacked = run_scan(cohort, pheno, windows, **options)
    assert stacked.query("test == 'sum'")["n_variants"].value_counts().nlargest(2).min() > 8
    monkeypatch.setattr(region_scan, "MAX_BATCHED_REGION_VALUES", 0)
    pd.testing.assert_frame_equal(stacked, run_scan(cohort, pheno, windows, **options), rtol=1e-7)


def test_scan_with_many_hits_reports_lower_max_resamples(cohort, pheno, monkeypatch):
    monkeypatch.setattr(p_values, "MAX_SCAN_RESAMPLES", 50_000)
    options = {"trait": "group", "p_value": "auto", "tests": "ssu", "maf_class": "all"}
    result = run_scan(
        cohort, pheno.assign(group=np.arange(N) % 2), ps.Windows(2, unit="variants"), **options
    )
    assert (
        result["resamples"].max()
        == result.attrs["account"]["budget of resamples for a test"]
        < 50_000
    )


def test_covariates_that_separate_together_are_named(cohort, pheno):
    pheno = pheno.assign(dose=pheno["age"] + 3 * pheno["status"])
    with pytest.raises(ps.InputError, match=r"'age', 'dose'\) separate"):
        run_scan(cohort, pheno, covariates="age,dose")


def test_a_kinship_matrix_gives_the_mixed_models_scores(cohort, pheno):
    kinship = ps.kinship(cohort, matrix="grm")
    result = run_scan(cohort, pheno, trait="y", kinship=kinship, p_value="auto", tests="sum,erec")
    assert result["method"].tolist() == ["saddlepoint", "normal draws"]
    with pytest.raises(ps.InputError, match="independent samples"):
        run_scan(cohort, pheno, kinship=kinship, p_value="bootstrap")


def test_causal_variant_is_listed_first(cohort, pheno):
    g = get_dense_inputs(pheno, "status")[0]
    causal = g.sum().sort_values().index[-3]
    pheno = pheno.assign(status=pheno["status"] | (g[causal] > 0))
    options = {"pheno": pheno, "trait": "status", "covariates": "age"}
    result = ps.region_variants(
        cohort, {"a": FIRST, "b": ALL_VARIANTS}, region="a", test="ssu", **options
    )
    assert sorted(result["variant_id"]) == sorted(g.columns)
    best, u = (
        result.iloc[0],
        reference.compute_scores(g.to_numpy(), *get_dense_inputs(pheno, "status")[1:], True)[0],
    )
    assert (best["variant_id"], best["mac_controls"]) == (causal, 0)
    assert best["share"] == pytest.approx((u**2).max() / (u @ u))
    sets = {"all": list(g), "rest": list(g.drop(columns=causal)), "one": [causal]}
    expected = run_scan(cohort, pheno, sets, tests="ssu", p_value="saddlepoint")["p_value"]
    shown = best[["region_p_value", "region_p_value_without", "p_value"]].tolist()
    assert shown == pytest.approx(expected.tolist(), rel=1e-6)
    with pytest.raises(ps.InputError, match="region is required"):
        ps.region_variants(cohort, [FIRST, ALL_VARIANTS], **options)
    with pytest.raises(ps.InputError, match="'all'"):
        ps.region_variants(cohort, FIRST, test="all", **options)


def test_differentiated_regions(cohort, pheno):
    result = ps.differentiated_regions(cohort, [FIRST, "1:3100-9000"], pheno=pheno, group="group")
    assert result["p_value"].is_monotonic_increasing
    row, g = result.set_index("region").loc[FIRST], get_dense_inputs(pheno, "status")[0].to_numpy()
    u, v = reference.compute_scores(g, np.arange(N) % 2, np.ones((N, 1)), True)
    assert (row["trait"], row["p_value"]) == (
        "odd",
        pytest.approx(reference.compute_p_value("ssu", u, v, g), abs=1e-7),
    )
    r = np.corrcoef(reference.impute_means(g).T)[np.triu_indices(g.shape[1], 1)]
    assert row["mean_r2"] == pytest.approx((r**2).mean())
    three = pheno.assign(group=np.array(list("abc"))[np.arange(N) % 3])
    assert set(ps.differentiated_regions(cohort, pheno=three, group="group")["trait"]) == set("abc")
    with pytest.raises(ps.InputError, match="400 different labels"):
        ps.differentiated_regions(cohort, pheno=pheno, group="age")
