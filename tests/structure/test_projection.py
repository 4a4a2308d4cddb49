import numpy as np
import pytest
from numpy.testing import assert_allclose

import popstrat_dask as ps
from tests.helpers import build_genotype_dataset, run_external_program, run_popstrat
from tests.structure.synthetic import make_sample_ids, simulate_populations

CODES = simulate_populations(0, m=4000, n=500, fst=0.006)
REFERENCE_CODES, TARGET_CODES = CODES[:, :200], CODES[:, 200:]


@pytest.fixture(scope="module")
def reference_pcs():
    return ps.pca(build_genotype_dataset(REFERENCE_CODES), n_pcs=3, r2=0.5)


def measure_separation(result):
    """Return half the distance between the two populations on PC1."""
    return (result.sample_eigenvector.values[:, 0] * (-1) ** np.arange(len(result.samples))).mean()


def test_the_reference_projects_onto_itself(reference_pcs):
    result = ps.project(
        build_genotype_dataset(REFERENCE_CODES, chunk=900), reference_pcs, unshrink=False
    )
    assert_allclose(result.sample_eigenvector, reference_pcs.sample_eigenvector, atol=1e-5)


@pytest.mark.usefixtures("pca_solver")
def test_shrinkage_is_corrected():
    pcs = ps.pca(build_genotype_dataset(REFERENCE_CODES), n_pcs=3, r2=0.5)
    assert (
        measure_separation(ps.project(build_genotype_dataset(TARGET_CODES), pcs, unshrink=False))
        / measure_separation(pcs)
        < 0.65
    )
    assert measure_separation(
        ps.project(build_genotype_dataset(TARGET_CODES), pcs)
    ) / measure_separation(pcs) == pytest.approx(1, abs=0.06)


def test_absent_variants_and_missing_calls_do_not_shrink(reference_pcs):
    codes = np.where(np.random.default_rng(0).random(TARGET_CODES.shape) < 0.3, 3, TARGET_CODES)
    codes[:, 0] = 3
    result = ps.project(
        build_genotype_dataset(codes).isel(variants=slice(0, None, 2)), reference_pcs
    )
    assert np.isnan(result.sample_eigenvector[0]).all()
    assert result.attrs["account"]["samples without PCs: too few calls"] == 1
    assert measure_separation(result.isel(samples=slice(2, None))) / measure_separation(
        reference_pcs
    ) == pytest.approx(1, abs=0.1)


def test_swapped_alleles_other_strands_and_contig_names(reference_pcs):
    orientation = np.arange(len(TARGET_CODES)) % 4
    reoriented = build_genotype_dataset(
        np.where(orientation[:, None] % 2, 2 - TARGET_CODES, TARGET_CODES), contigs=("chr1",)
    )
    reoriented["variant_allele"][:] = np.array([list("AC"), list("CA"), list("TG"), list("gt")])[
        orientation
    ]
    result, expected = (
        ps.project(reoriented, reference_pcs),
        ps.project(build_genotype_dataset(TARGET_CODES), reference_pcs),
    )
    assert_allclose(result.sample_eigenvector, expected.sample_eigenvector, atol=1e-6)
    assert result.attrs["account"]["variants on the other strand"] == 2000


def test_padded_alleles_match_on_either_side(reference_pcs):
    expected = ps.project(build_genotype_dataset(TARGET_CODES), reference_pcs).sample_eigenvector
    reference, target = (
        build_genotype_dataset(REFERENCE_CODES),
        build_genotype_dataset(TARGET_CODES, chunk=900),
    )
    reference["variant_allele"][::2] = ["ATT", "CTT"]
    target["variant_allele"] = (
        target["variant_allele"].dims,
        np.array([["GA", "GC"]] * len(TARGET_CODES), object),
    )
    target["variant_position"] -= 1
    result = ps.project(target, ps.pca(reference, n_pcs=3, r2=0.5))
    assert_allclose(result.sample_eigenvector, expected, atol=1e-6)


def test_ambiguous_snps_are_used_only_if_strands_agree():
    reference, target = (
        build_genotype_dataset(REFERENCE_CODES),
        build_genotype_dataset(TARGET_CODES),
    )
    reference["variant_allele"][:500] = target["variant_allele"][:500] = ["A", "T"]
    pcs = ps.pca(reference, n_pcs=2, r2=0.5)
    assert ps.project(target, pcs).attrs["account"]["variants used"] == 4000
    target["variant_allele"][500:600] = ["T", "G"]
    assert ps.project(target, pcs).attrs["account"]["loadings dropped: strand in doubt"] == 500


def test_projection_is_independent_of_other_samples(reference_pcs):
    single_sample = build_genotype_dataset(TARGET_CODES[:, :1])
    single_sample["variant_allele"].values[TARGET_CODES[:, 0] == 0, 1] = ""
    expected = ps.project(
        build_genotype_dataset(TARGET_CODES), reference_pcs, keep=make_sample_ids(range(50))
    ).sample_eigenvector[:1]
    assert_allclose(
        ps.project(single_sample, reference_pcs).sample_eigenvector, expected, atol=1e-6
    )


def test_different_genome_build_raises(reference_pcs):
    shifted = build_genotype_dataset(TARGET_CODES)
    shifted["variant_position"] += 7
    with pytest.raises(ps.InsufficientDataError, match=r"Only 0 of the 4,000.*builds"):
        ps.project(shifted, reference_pcs)


@pytest.mark.parametrize(
    ("options", "message"), [({"prune": False}, "alleles=True"), ({"matrix": "ibs"}, "grm")]
)
def test_unsupported_reference_pcs_raise(options, message):
    with pytest.raises(ps.InputError, match=message):
        ps.project(
            build_genotype_dataset(TARGET_CODES),
            ps.pca(build_genotype_dataset(REFERENCE_CODES), **options),
        )


def test_projection_from_saved_loadings_matches_plink(kg, kg_from_vcf, shared, program, tmp_path):
    out = tmp_path / "ref"
    bfile = ["--bfile", shared / "data/kg/kg", "--threads", 1]
    run_popstrat("pca", kg.store.url, "--n-pcs", 2, "--loadings", "--no-refit", "--out", out)
    arguments = ["project", kg_from_vcf.store.url, "--loadings", out, "--out", tmp_path / "new"]
    run_popstrat(*arguments, "--no-unshrink")
    actual = ps.read_pcs(tmp_path / "new")[["PC1", "PC2"]].to_numpy()
    assert_allclose(actual, ps.read_pcs(out)[["PC1", "PC2"]], atol=1e-5)
    score = ["ref.loadings.tsv", 1, 5, "header-read", "variance-standardize", "--score-col-nums"]
    run_external_program(
        program("plink2"), *bfile, "--score", *score, "7-8", "--out", "plink", cwd=tmp_path
    )
    expected = np.loadtxt(tmp_path / "plink.sscore", usecols=(-2, -1))
    assert_allclose(actual, expected / np.linalg.norm(expected, axis=0), atol=1e-5)

    table = tmp_path / "ref.loadings.tsv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:3000]))
    assert "lost rows" in run_popstrat(*arguments, status=2).output
    run_popstrat(
        "pca", kg.store.url, "--n-pcs", 2, "--out", out
    )  # the saved loadings are now stale
    assert "no saved loadings" in run_popstrat(*arguments, status=2).output
