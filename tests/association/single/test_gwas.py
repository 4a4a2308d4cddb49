import numpy as np
import pandas as pd
import pytest
from distributed import Client

import popstrat_dask as ps
from tests.association import reference_fits
from tests.helpers import (
    as_float,
    build_genotype_dataset,
    draw_random_codes,
    run_popstrat,
    write_plink,
)

COLUMNS = [
    *("chromosome", "base_pair_location", "effect_allele", "other_allele", "beta"),
    *("standard_error", "effect_allele_frequency", "p_value", "neg_log_10_p_value"),
    *("variant_id", "n", "mac", "method"),
]
CONTIGS = ("chr1", "chr2", "chr3")


@pytest.fixture(scope="module")
def study():
    rng, codes = np.random.default_rng(0), draw_random_codes(0, 240, 200, missing=0.01)
    y = np.where(rng.random(200) < 0.1, np.nan, rng.normal(size=200))
    status = np.where(rng.random(200) < 0.4, "case", "control")
    return codes, reference_fits.make_sample_table(y, age=rng.normal(50, 10, 200), status=status)


def test_effects_are_the_alt_alleles_among_the_samples_with_a_trait(study):
    codes, table = study
    shuffled = table.sample(frac=1, random_state=0)
    actual = ps.gwas(
        build_genotype_dataset(codes, CONTIGS), pheno=shuffled, trait="y", covariates="age"
    )
    has_trait = table["y"].notna().to_numpy()
    g = as_float(codes)[actual["source_id"].str[1:].astype(int)][:, has_trait]
    z = np.column_stack([np.ones(200), table["age"]])[has_trait]
    expected = [
        reference_fits.fit_least_squares(table["y"].to_numpy()[has_trait], z, row) for row in g
    ]
    np.testing.assert_allclose(actual[["beta", "standard_error", "p_value"]], expected, rtol=1e-7)
    np.testing.assert_allclose(actual["effect_allele_frequency"], np.nanmean(g, axis=1) / 2)
    assert actual["effect_allele_frequency"].max() > 0.9
    assert list(actual) == [*COLUMNS, "source_id"]
    assert set(actual["effect_allele"]) == {"C"}
    assert set(actual["chromosome"]) == {"1", "2", "3"}
    summary = actual.attrs["account"]
    dropped = sum(n for line, n in summary.items() if line.startswith("variants dropped"))
    assert summary["variants used"] == len(actual) == 240 - dropped
    assert (
        summary["samples dropped: no trait"] == 200 - summary["samples used"] == (~has_trait).sum()
    )
    assert summary["lambda"] == pytest.approx(ps.inflation(actual["p_value"]), abs=1e-4)


@pytest.mark.parametrize("related", [False, True])
@pytest.mark.parametrize("trait", ["y", "status"])
def test_chunks_and_workers_do_not_affect_results(study, two_workers, trait, related):
    codes, table = study
    options = {"pheno": table, "trait": trait, "covariates": "age"}
    options["kinship"] = ps.kinship(build_genotype_dataset(codes)) if related else None
    single_batch = ps.gwas(build_genotype_dataset(codes, CONTIGS), **options)
    with Client(two_workers):
        chunked = ps.gwas(build_genotype_dataset(codes, CONTIGS, chunk=90), **options)
    pd.testing.assert_frame_equal(single_batch, chunked, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("related", [False, True])
def test_case_and_control_counts_partition_each_fit(study, related, linear):
    codes, table = study
    cohort, table = build_genotype_dataset(codes), table[20:]
    kinship = ps.kinship(cohort) if related else None
    scan = ps.gwas(cohort, pheno=table, trait="status", kinship=kinship, linear=linear)
    is_called = codes[scan["source_id"].str[1:].astype(int), 20:] != 3
    assert not is_called.all()
    is_fitted = is_called | related
    for column, status in (("n_cas", "case"), ("n_con", "control")):
        np.testing.assert_array_equal(scan[column], is_fitted[:, table["status"] == status].sum(1))
    np.testing.assert_array_equal(scan["n_cas"] + scan["n_con"], scan["n"])


def test_a_huge_signal_keeps_a_finite_logarithm():
    rng = np.random.default_rng(1)
    codes = rng.binomial(2, 0.4, (2, 2000)).astype(np.uint8)
    table = reference_fits.make_sample_table(codes[0] + rng.normal(0, 0.05, 2000))
    hit = ps.gwas(build_genotype_dataset(codes), pheno=table, trait="y").iloc[0]
    assert 0 < hit["p_value"] < 1e-307
    ratio = (hit["beta"] / hit["standard_error"]) ** 2 / 1998
    assert hit["neg_log_10_p_value"] == pytest.approx(999 * np.log10(1 + ratio), abs=3)


def test_a_variant_conditioned_on_is_dropped_and_counted():
    rng = np.random.default_rng(2)
    codes = rng.binomial(2, 0.3, (5, 100)).astype(np.uint8)
    table = reference_fits.make_sample_table(rng.normal(size=100), lead=codes[2])
    for kinship in (
        None,
        reference_fits.label_matrix(reference_fits.simulate_sibships(0, [4] * 25, [0.5])[1]),
    ):
        actual = ps.gwas(
            build_genotype_dataset(codes),
            pheno=table,
            trait="y",
            covariates="lead",
            kinship=kinship,
        )
        assert actual["source_id"].tolist() == ["v0", "v1", "v3", "v4"]
        assert (
            actual.attrs["account"]["variants dropped: explained by the covariates, or no fit"] == 1
        )


def test_covariates_that_separate_only_together_raise():
    rng = np.random.default_rng(3)
    covariates = rng.normal(size=(150, 2))
    table = reference_fits.make_sample_table((covariates.sum(1) > 0).astype(int), covariates)
    with pytest.raises(ps.InputError, match=r"'c0', 'c1'\) separate the cases"):
        ps.gwas(
            build_genotype_dataset(draw_random_codes(3)), pheno=table, trait="y", covariates="c0,c1"
        )


def test_the_command_writes_the_same_table(study, tmp_path):
    codes, table = study
    store, pheno, out = tmp_path / "c.vcz", tmp_path / "pheno.tsv", tmp_path / "out.tsv.gz"
    ps.import_genotypes(write_plink(codes, tmp_path / "c", CONTIGS), store)
    table.to_csv(pheno, sep="\t", index=False, na_rep="NA")
    model = ["gwas", store, "--pheno", pheno, "--trait", "status"]
    assert "--kinship" in run_popstrat(*model, "--loco", "--out", out, status=2).output
    run_popstrat("kinship", store, "--matrix", "king", "--out", tmp_path / "king")
    refusal = run_popstrat(*model, "--kinship", tmp_path / "king", "--out", out, status=2)
    assert "KING" in refusal.output
    assert not list(tmp_path.glob("*out*"))

    run_popstrat("kinship", store, "--out", tmp_path / "k")
    mixed = {"kinship": tmp_path / "k", "loco": True, "linear": True}
    for flags, options in [([], {}), (["--kinship", tmp_path / "k", "--loco", "--linear"], mixed)]:
        said = run_popstrat(*model, *flags, "--out", out).output
        expected, written = (
            ps.gwas(store, pheno=pheno, trait="status", **options),
            pd.read_table(out),
        )
        assert list(written) == [*COLUMNS, "n_cas", "n_con", "source_id"]
        assert f"variants used: {len(expected)}" in said
        expected = expected.astype({"chromosome": int, "method": str})
        pd.testing.assert_frame_equal(written, expected, check_dtype=False, rtol=1e-6)
    assert set(written["method"]) == {"emmax"}
