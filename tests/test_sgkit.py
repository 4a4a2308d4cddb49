"""sgkit's main functions run on our store, and our analyses run on its datasets."""

import numpy as np
import pandas as pd
import pytest
import sgkit as sg
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import popstrat_dask as ps
from tests.helpers import as_float, draw_random_codes, write_plink

VARIANT_COUNT, SAMPLE_COUNT = 120, 80
GROUP = np.arange(SAMPLE_COUNT) % 2


@pytest.fixture(scope="module")
def codes():
    """ALT counts of variants with a MAF of 5% or more, and no missing call."""
    candidates = draw_random_codes(0, m=600, n=SAMPLE_COUNT)
    frequency = candidates.mean(axis=1) / 2
    return candidates[np.minimum(frequency, 1 - frequency) > 0.05][:VARIANT_COUNT]


def import_codes(codes, directory):
    bed_path = write_plink(codes, directory / "cohort", contigs=("1", "2"))
    ps.import_genotypes(bed_path, directory / "cohort.vcz", chunk_size=50)
    return directory / "cohort.vcz"


@pytest.fixture(scope="module")
def store(codes, tmp_path_factory):
    return import_codes(codes, tmp_path_factory.mktemp("sgkit"))


@pytest.fixture
def dataset(store):
    dataset = sg.load_dataset(store)
    return dataset.assign(call_dosage=dataset["call_genotype"].sum("ploidy"))


@pytest.fixture(scope="module")
def phenotypes():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"IID": [f"s{index}" for index in range(SAMPLE_COUNT)]})
    return table.assign(age=rng.normal(size=SAMPLE_COUNT), height=rng.normal(size=SAMPLE_COUNT))


def test_variant_and_sample_statistics_count_our_calls(tmp_path):
    codes = draw_random_codes(1, m=VARIANT_COUNT, n=SAMPLE_COUNT, missing=0.05)
    dataset = sg.load_dataset(import_codes(codes, tmp_path))
    alt_counts = sg.count_variant_alleles(dataset)["variant_allele_count"][:, 1]
    assert_array_equal(alt_counts, np.nansum(as_float(codes), axis=1))
    call_counts = sg.count_call_alleles(dataset)["call_allele_count"][..., 1]
    assert_array_equal(call_counts, np.nan_to_num(as_float(codes)))
    assert_allclose(sg.variant_stats(dataset)["variant_call_rate"], (codes < 3).mean(axis=1))
    assert_array_equal(sg.sample_stats(dataset)["sample_n_het"], (codes == 1).sum(axis=0))


def test_hardy_weinberg_test_matches_an_in_memory_dataset(dataset, codes):
    counts = np.stack([(codes == code).sum(axis=1) for code in range(3)], axis=1)
    actual = sg.hardy_weinberg_test(dataset)
    assert_array_equal(actual["variant_genotype_count"], counts)
    expected = sg.hardy_weinberg_test(dataset.compute())
    assert_allclose(actual["variant_hwe_p_value"], expected["variant_hwe_p_value"])


def test_diversity_and_fst_follow_their_formulas(dataset, codes):
    dataset["sample_cohort"] = ("samples", GROUP)
    frequency = np.stack([codes[:, group == GROUP].mean(axis=1) / 2 for group in (0, 1)], axis=1)
    diversity = 2 * frequency * (1 - frequency) * SAMPLE_COUNT / (SAMPLE_COUNT - 1)
    assert_allclose(sg.diversity(dataset)["stat_diversity"], diversity)

    first, second = frequency.T
    divergence = (first * (1 - second) + second * (1 - first)).reshape(-1, 20).sum(axis=1)
    hudson_fst = 1 - diversity.mean(axis=1).reshape(-1, 20).sum(axis=1) / divergence
    windows = sg.window_by_variant(dataset, size=20)
    assert_allclose(sg.Fst(windows)["stat_Fst"][:, 0, 1], hudson_fst)


def test_ld_matrix_and_pruning_use_our_calls(dataset, codes):
    windows = sg.window_by_variant(dataset, size=20)
    r_squared = np.corrcoef(codes) ** 2
    pairs = sg.ld_matrix(windows, threshold=0.2).compute().query("i != j")
    assert len(pairs) > 0
    assert_allclose(pairs["value"], r_squared[pairs["i"], pairs["j"]], rtol=1e-4)

    kept_ids = sg.ld_prune(windows, threshold=0.2)["variant_id"].to_numpy()
    is_kept = np.isin(dataset["variant_id"].to_numpy().tolist(), kept_ids.tolist())
    assert is_kept.sum() >= VARIANT_COUNT - len(pairs)
    assert not (is_kept[pairs["i"]] & is_kept[pairs["j"]]).any()


def test_pca_matches_ours(dataset, store):
    pcs = ps.pca(store, n_pcs=2, prune=False, refit=False)
    fitted = dataset.isel(samples=pcs["sample_fitted"].to_numpy())
    projection = sg.pca(fitted, n_components=2)["sample_pca_projection"].to_numpy()
    eigenvector = pcs["sample_eigenvector"].to_numpy()[pcs["sample_fitted"].to_numpy()]
    assert abs(np.corrcoef(projection[:, 0], eigenvector[:, 0])[0, 1]) > 0.999


def test_genomic_relationship_follows_van_raden(dataset, codes):
    frequency = codes.mean(axis=1) / 2
    dataset["frequency"] = ("variants", frequency)
    result = sg.genomic_relationship(dataset, ancestral_frequency="frequency")
    centred = codes - 2 * frequency[:, None]
    expected = centred.T @ centred / (2 * frequency * (1 - frequency)).sum()
    assert_allclose(result["stat_genomic_relationship"], expected, atol=1e-12)


def test_identity_by_state_uses_our_calls(dataset, codes):
    fraction = codes / 2
    expected = (fraction.T @ fraction + (1 - fraction).T @ (1 - fraction)) / VARIANT_COUNT
    assert_allclose(sg.identity_by_state(dataset)["stat_identity_by_state"], expected)


def test_linear_regression_matches_ours(dataset, store, phenotypes):
    dataset = dataset.assign({name: ("samples", phenotypes[name]) for name in ("age", "height")})
    result = sg.gwas_linear_regression(
        dataset, dosage="call_dosage", covariates="age", traits="height"
    )
    scan = ps.gwas(store, pheno=phenotypes, trait="height", covariates="age")
    assert_allclose(result["variant_linreg_beta"][:, 0], scan["beta"], rtol=1e-5)
    assert_allclose(result["variant_linreg_p_value"][:, 0], scan["p_value"], rtol=1e-5)


def test_display_genotypes_shows_our_calls(dataset, codes):
    text = str(sg.display_genotypes(dataset.isel(variants=slice(5), samples=slice(8))))
    assert text.count("0/0") == (codes[:5, :8] == 0).sum() > 0


ANALYSES = {
    "variants": lambda cohort, model: ps.variants(cohort)["maf"],
    "pca": lambda cohort, model: ps.pca(cohort, n_pcs=2, prune=False)["eigenvalue"],
    "kinship": lambda cohort, model: ps.kinship(cohort)["similarity"],
    "gwas": lambda cohort, model: ps.gwas(cohort, **model)["p_value"],
    "region_tests": lambda cohort, model: ps.region_tests(
        cohort, "1:1-2000", **model, maf_class="all", p_value="asymptotic"
    )["p_value"],
}


@pytest.mark.parametrize("analyze", ANALYSES.values(), ids=ANALYSES)
def test_dataset_filtered_and_saved_by_sgkit_matches_our_filters(
    analyze, dataset, store, phenotypes, tmp_path
):
    is_selected = (sg.variant_stats(dataset)["variant_n_het"] > 15).compute()
    assert 0 < is_selected.sum() < VARIANT_COUNT
    subset = dataset.isel(variants=is_selected, samples=slice(10, None))
    sg.save_dataset(subset, tmp_path / "subset.zarr", auto_rechunk=True)
    cohort = ps.open_cohort(store).select(
        extract=subset["variant_id"].to_numpy().tolist(), keep=phenotypes["IID"][10:].tolist()
    )
    model = {"pheno": phenotypes, "trait": "height"}
    expected = analyze(cohort, model)
    assert np.isfinite(expected).all()
    for source in (subset, tmp_path / "subset.zarr"):
        assert_allclose(analyze(source, model), expected, rtol=1e-5, atol=1e-7)


def test_result_joins_a_simulated_dataset():
    dataset = sg.simulate_genotype_call_dataset(50, 40, missing_pct=0.01, seed=0)
    dataset["contig_id"] = ("contigs", ["1"])  # sgkit names it 0, which is not an autosome
    joined = ps.to_sgkit(dataset, ps.kinship(dataset, matrix="ibs"))
    assert_array_equal(np.diagonal(joined["kinship_similarity"]), np.ones(40))
    xr.testing.assert_equal(joined["call_genotype"], dataset["call_genotype"])
