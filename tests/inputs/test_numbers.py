"""Extreme numbers, from the cohort to the table."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_ndtr

import popstrat_dask as ps
from tests.helpers import build_genotype_dataset, draw_random_codes
from tests.inputs.files import format_codes_as_vcf


def create_trait_table(y):
    return pd.DataFrame({"IID": [f"s{i}" for i in range(len(y))], "y": y})


def test_p_value_below_float_range_keeps_its_logarithm(run_analysis, import_vcf):
    rng = np.random.default_rng(0)
    g = (rng.random(3000) < 0.06).astype(np.uint8)
    y = 20 * g + rng.normal(size=3000)
    options = {
        "regions": "1:1-999",
        "pheno": create_trait_table(y),
        "trait": "y",
        "p_value": "asymptotic",
    }
    table, _ = run_analysis(
        "regions",
        import_vcf(format_codes_as_vcf(g[None])),
        tests="ssu,skato,uminp,acato",
        **options,
    )
    # With one variant every test is the score test.
    expected = -(np.log(2) + log_ndtr(-np.sqrt(2999) * np.corrcoef(g, y)[0, 1])) / np.log(10)
    assert expected > 600
    assert table["neg_log_10_p_value"].tolist() == pytest.approx([expected] * 4, rel=1e-3)
    assert (table["p_value"] > 0).all()


@pytest.mark.parametrize("effect", [1, 3])
def test_extreme_p_value_is_between_minimum_and_bonferroni_bound(effect):
    rng = np.random.default_rng(0)
    codes = (rng.random((8, 2000)) < 0.04).astype(np.uint8)
    model = {"pheno": create_trait_table(effect * codes[0] + rng.normal(size=2000)), "trait": "y"}
    regions = {"all": "1:1-999"} | {f"v{j}": f"1:{100 * j}-{100 * j}" for j in range(1, 9)}
    table = ps.region_tests(
        build_genotype_dataset(codes),
        regions,
        tests="uminp,skat,burden,skato",
        p_value="asymptotic",
        **model,
    ).set_index(["region", "test"])
    score = table["neg_log_10_p_value"]
    max_score = score.drop("all").xs("uminp", level="test").max()
    assert max_score > 12
    assert max_score - np.log10(8) - 1e-6 <= score["all", "uminp"] <= max_score + 1e-6
    assert (
        score["all", "skato"]
        >= max(score["all", "skat"], score["all", "burden"]) - np.log10(7) - 1e-3
    )
    assert table["method"].notna().all()


def test_sample_pair_count_may_exceed_int32():
    rng = np.random.default_rng(0)
    codes = (rng.random((4, 50_000)) < 0.02).astype(np.uint8)
    y = rng.normal(size=50_000)
    table = ps.gwas(build_genotype_dataset(codes), pheno=create_trait_table(y), trait="y")
    assert table["beta"].tolist() == pytest.approx(
        [np.polyfit(g, y, 1)[0] for g in codes], rel=1e-4
    )


def test_matrix_exceeding_memory_is_rejected_with_its_size():
    codes = np.tile(np.uint8([0, 1, 2, 0]), (2, 250_000))
    with pytest.raises(ps.InputError, match=r"1,000,000.*\d [GT]i?B"):
        ps.kinship(build_genotype_dataset(codes), matrix="grm")


def test_indefinite_kinship_matrix_is_rejected(run_analysis, small_study, tmp_path):
    noise = np.triu(np.random.default_rng(0).uniform(-0.5, 0.5, (200, 200)), 1)
    ids = small_study.table["IID"].tolist()
    pd.DataFrame(np.eye(200) + noise + noise.T, ids, ids).to_csv(tmp_path / "k.csv")
    with pytest.raises(ps.InputError, match="positive semidefinite"):
        run_analysis(
            "gwas",
            small_study.store,
            pheno=small_study.table,
            trait="sbp",
            kinship=tmp_path / "k.csv",
        )


def test_variance_explained_is_a_fraction_of_the_trace():
    codes = draw_random_codes(0, m=300, n=40)
    result = ps.pca(build_genotype_dataset(codes), n_pcs=3, prune=False)
    p = codes.mean(1, keepdims=True) / 2
    common = (np.minimum(codes.sum(1), 80 - codes.sum(1)) >= 4) & (np.ptp(codes, axis=1) > 0)
    z = (codes[common] - 2 * p[common]) / np.sqrt(2 * p[common] * (1 - p[common]))
    spectrum = np.linalg.svd(z, compute_uv=False) ** 2
    np.testing.assert_allclose(
        result["variance_explained"], spectrum[:3] / spectrum.sum(), rtol=1e-4
    )
