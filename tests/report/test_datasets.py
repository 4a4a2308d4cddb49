"""Results as variables of an sgkit dataset."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import popstrat_dask as ps
from popstrat_dask.report.association_figures import manhattan_figure
from tests.helpers import build_genotype_dataset, draw_random_codes


@pytest.fixture
def filtered_dataset():
    """Every third site was filtered out, and chromosomes are not named as GWAS-SSF names them."""
    all_sites = build_genotype_dataset(draw_random_codes(2, m=240, n=80), contigs=("chr1", "chrX"))
    return all_sites.isel(variants=np.arange(240) % 3 > 0)


@pytest.fixture
def multi_allelic(filtered_dataset):
    alleles = np.array([["A", "C", ""]] * filtered_dataset.sizes["variants"], object)
    alleles[::5, 2] = "G"
    genotype = filtered_dataset["call_genotype"].to_numpy().copy()
    genotype[::5, :17, 0] = 2
    return filtered_dataset.drop_vars("variant_allele").assign(
        variant_allele=(("variants", "alleles"), alleles),
        call_genotype=(filtered_dataset["call_genotype"].dims, genotype),
    )


def test_samples_match_by_id_and_unmatched_are_nan(filtered_dataset):
    original = filtered_dataset.copy(deep=True)
    pcs = ps.pca(filtered_dataset, n_pcs=2, prune=False, keep=[f"s{i}" for i in range(10, 80)])
    reversed_samples = filtered_dataset.isel(samples=slice(None, None, -1))
    joined = ps.to_sgkit(reversed_samples, pcs)
    vectors = joined["sample_pca_eigenvector"]
    assert vectors.dims == ("samples", "pca_components")
    np.testing.assert_array_equal(vectors[:70][::-1], pcs["sample_eigenvector"])
    assert vectors[70:].isnull().all()
    used = joined["variant_pca_loading"].notnull().all("pca_components")
    np.testing.assert_array_equal(joined["variant_position"][used], pcs["variant_position"])
    xr.testing.assert_identical(filtered_dataset, original)


def test_pruning_result_becomes_mask(filtered_dataset):
    pruned = ps.prune(filtered_dataset, maf_class="common")
    kept = ps.to_sgkit(filtered_dataset, pruned)["variant_prune_kept"]
    expected = ps.variants(filtered_dataset, extract=pruned)["variant_id"].tolist()
    assert filtered_dataset.isel(variants=kept)["variant_id"].to_numpy().tolist() == expected


def test_sorted_scan_aligns_to_variants(filtered_dataset):
    pheno = pd.DataFrame(
        {"iid": filtered_dataset["sample_id"], "y": np.random.default_rng(0).normal(size=80)}
    )
    scan = ps.gwas(filtered_dataset, pheno=pheno, trait="y", maf_class="common").sort_values(
        "p_value"
    )
    p_values = ps.to_sgkit(filtered_dataset, scan, name="y")["variant_y_p_value"]
    expected = scan.set_index("source_id")["p_value"].reindex(
        filtered_dataset["variant_id"].to_numpy()
    )
    assert 0 < expected.count() < len(expected)
    np.testing.assert_array_equal(p_values, expected)
    no_hits = ps.to_sgkit(filtered_dataset, scan[scan["p_value"] < 1e-30])
    assert no_hits["variant_gwas_p_value"].isnull().sum() == filtered_dataset.sizes["variants"]


@pytest.mark.parametrize("has_source_id", [True, False])
def test_saved_scan_joins_and_plots(multi_allelic, has_source_id, tmp_path):
    cohort = multi_allelic.assign(contig_id=("contigs", np.array(["chr1", "PAR1"], object)))
    cohort["variant_allele"][0] = ["n", "<CN0>", "<CN2>"]
    pheno = pd.DataFrame({"iid": cohort["sample_id"], "y": np.arange(80) % 2})
    scan, variants = ps.gwas(cohort, pheno=pheno, trait="y"), ps.variants(cohort)
    assert len(scan) == len(variants)
    if not has_source_id:
        scan = scan.drop(columns=["source_id", "n_cas", "n_con"]).assign(
            chromosome=scan["chromosome"].cat.rename_categories({"23": "PAR1"}),
            variant_id=variants["variant_id"],
            other_allele=variants["ref"],
            effect_allele=variants["alt"],
        )
    ps.save(scan, tmp_path / "scan.parquet")
    loaded = ps.load(tmp_path / "scan.parquet")
    joined = ps.to_sgkit(ps.to_sgkit(cohort, variants), loaded)
    np.testing.assert_array_equal(joined["variant_gwas_mac"], joined["variant_variants_mac"])
    assert "variant_gwas_source_id" not in joined
    assert len(manhattan_figure(loaded).axes[0].get_xticks()) == 2


@pytest.mark.parametrize("contigs", [("1", "PAR1"), ("1", "XY"), ("chr1", "chrX", "PAR1")])
def test_pseudoautosomal_variants_align(contigs):
    genotypes = build_genotype_dataset(draw_random_codes(2, m=60, n=80), contigs=contigs)
    variants = ps.variants(genotypes)
    expected = variants.set_index("variant_id")["mac"].reindex(genotypes["variant_id"].to_numpy())
    assert expected.iloc[40:].count() > 0
    for result in (variants, ps.maf_classes(genotypes)):
        actual = ps.to_sgkit(genotypes, result, name="counts")["variant_counts_mac"]
        np.testing.assert_array_equal(actual, expected)


def test_each_alt_allele_has_its_own_value(multi_allelic):
    calls = multi_allelic["call_genotype"].to_numpy()
    copies = np.stack([(calls == allele).sum((1, 2)) for allele in (1, 2)], axis=1)
    # A major ALT allele is contrasted with REF alone.
    reference_copies = 160 - copies.sum(1, keepdims=True)
    mac = np.where(copies > 80, reference_copies, copies)
    for result in (ps.variants(multi_allelic), ps.maf_classes(multi_allelic)):
        actual = ps.to_sgkit(multi_allelic, result, name="own")["variant_own_mac"]
        assert actual.dims == ("variants", "alt_alleles")
        np.testing.assert_array_equal(actual, np.where(mac > 0, mac, np.nan))


def test_matrix_has_sgkit_dimensions(filtered_dataset):
    matrix = ps.kinship(filtered_dataset)
    actual = ps.to_sgkit(filtered_dataset.isel(samples=[5, 3, *range(10, 80)]), matrix)[
        "kinship_similarity"
    ]
    assert actual.dims == ("samples_0", "samples_1")
    assert actual[0, 1] == matrix["similarity"][5, 3]


def test_region_table_keeps_rows(filtered_dataset):
    pheno = pd.DataFrame(
        {"iid": filtered_dataset["sample_id"], "y": np.random.default_rng(0).normal(size=80)}
    )
    hits = ps.region_tests(
        filtered_dataset, ps.Windows(2000), pheno=pheno, trait="y", p_value="asymptotic"
    )
    joined = ps.to_sgkit(filtered_dataset, hits)
    np.testing.assert_array_equal(joined["regions_p_value"], hits["p_value"])
    assert joined["regions_region"].to_numpy().tolist() == hits["region"].tolist()


def test_result_replaces_same_name_but_not_user_variables(filtered_dataset):
    two_pcs, three_pcs = (ps.pca(filtered_dataset, n_pcs=k, prune=False) for k in (2, 3))
    assert (
        ps.to_sgkit(ps.to_sgkit(filtered_dataset, two_pcs), three_pcs).sizes["pca_components"] == 3
    )
    with pytest.raises(ps.InputError, match="already has 'pca_eigenvalue'"):
        ps.to_sgkit(filtered_dataset.assign(pca_eigenvalue=1.0), two_pcs)


def test_mismatched_variants_raise(filtered_dataset):
    for result in (ps.prune(filtered_dataset), ps.variants(filtered_dataset)):
        with pytest.raises(ps.InputError, match="not those of this dataset"):
            ps.to_sgkit(filtered_dataset.isel(variants=slice(20, None)), result)
