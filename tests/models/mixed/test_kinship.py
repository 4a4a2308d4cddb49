"""Matrices as users give them, and leaving out the tested chromosome."""

import numpy as np
import pandas as pd
import pytest

import popstrat_dask as ps
from tests.association import reference_fits
from tests.helpers import build_genotype_dataset

CONTIGS = ("1", "2", "3", "X")


@pytest.fixture(scope="module")
def gwas_inputs():
    rng = np.random.default_rng(0)
    codes, k = reference_fits.simulate_sibships(0, [5] * 30, rng.uniform(0.02, 0.5, 400))
    y = rng.normal(0, 0.12, 400) @ codes + rng.normal(size=150)
    codes[rng.random(codes.shape) < 0.01] = 3
    return (
        build_genotype_dataset(codes, CONTIGS),
        k,
        {"pheno": reference_fits.make_sample_table(y)[10:], "trait": "y"},
    )


def assert_results_close(actual, expected):
    pd.testing.assert_frame_equal(actual.reset_index(drop=True), expected, rtol=1e-3, atol=1e-5)


def test_the_matrix_is_joined_on_id_and_may_lack_samples(gwas_inputs):
    cohort, k, model = gwas_inputs
    sample_ids = list(np.random.default_rng(0).permutation(reference_fits.make_sample_ids(140)))
    actual = ps.gwas(
        cohort, kinship=reference_fits.label_matrix(k).loc[sample_ids, sample_ids], **model
    )
    assert actual.attrs["account"]["samples dropped: not in the kinship matrix"] == 10
    assert actual.attrs["account"]["samples used"] == 130
    assert actual.attrs["account"]["pseudo-heritability"] > 0.2
    assert_results_close(
        actual, ps.gwas(cohort, kinship=reference_fits.label_matrix(k), keep=sample_ids, **model)
    )


@pytest.mark.parametrize("binary", [False, True])
def test_sparse_files_equal_the_dense_result(gwas_inputs, tmp_path, binary):
    cohort, k, model = gwas_inputs
    if binary:
        model = model | {"pheno": model["pheno"].assign(y=lambda t: t["y"] > t["y"].median())}
    both = (reference_fits.write_sparse(k, tmp_path / "k"), reference_fits.label_matrix(k))
    assert_results_close(*(ps.gwas(cohort, kinship=matrix, **model) for matrix in both))
    windows = ps.Windows(20, unit="variants")
    p = [ps.region_tests(cohort, windows, kinship=m, maf_class="all", **model) for m in both]
    np.testing.assert_allclose(p[0]["p_value"], p[1]["p_value"], rtol=1e-6)


@pytest.mark.parametrize("matrix", ["grm", "ibs", "cov"])
def test_leaving_out_a_chromosome_equals_a_matrix_of_the_others(gwas_inputs, tmp_path, matrix):
    cohort, _, model = gwas_inputs
    source = {"matrix": matrix, "keep": reference_fits.make_sample_ids(145)}
    actual = ps.gwas(cohort, kinship=ps.kinship(cohort, **source), loco=True, **model)
    for name, code in zip(CONTIGS, ["1", "2", "3", "23"], strict=True):
        others = [other for other in CONTIGS if other != name]
        without = ps.kinship(cohort, chrom=others, out=tmp_path / f"no{name}", **source)
        expected = ps.gwas(cohort, kinship=without, chrom=name, **model)
        assert_results_close(actual[actual["chromosome"] == code], expected)
    assert_results_close(actual, ps.gwas(cohort, kinship=tmp_path / "no{chrom}", **model))
    assert actual.attrs["settings"]["loco"]


def test_loco_rejects_matrix_that_the_markers_do_not_reproduce(gwas_inputs, tmp_path):
    cohort, k, model = gwas_inputs
    for kinship in (ps.kinship(cohort, chrom="1,2"), reference_fits.label_matrix(k)):
        with pytest.raises(ps.InputError, match="Make a matrix for each chromosome"):
            ps.gwas(cohort, kinship=kinship, loco=True, **model)
    reference_fits.write_sparse(k, tmp_path / "no1")
    with pytest.raises(ps.InputError, match=r"no kinship matrix at .*no2"):
        ps.gwas(cohort, kinship=tmp_path / "no{chrom}", **model)
