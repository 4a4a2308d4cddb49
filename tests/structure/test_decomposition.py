from functools import partialmethod

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import popstrat_dask as ps
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.kernels.blocks import to_codes
from popstrat_dask.structure.krylov import compute_top_eigenpairs
from tests.helpers import as_float, build_genotype_dataset, draw_random_codes, run_popstrat


def compute_reference_pca(codes):
    genotypes = as_float(codes)
    p = np.nanmean(genotypes, axis=1, keepdims=True) / 2
    a = np.nan_to_num((genotypes - 2 * p) / np.sqrt(2 * p * (1 - p)))
    values, vectors = np.linalg.eigh(a.T @ a / len(a))
    return values[::-1], vectors[:, ::-1]


@given(st.integers(0, 999), st.integers(1, 25), st.sampled_from([3, 40, 200, 2000]), st.booleans())
@settings(max_examples=15)
def test_lanczos_matches_dense_eigensolver(seed, k, rank, spiked):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=(rank, 400))
    a[:2] *= 30 if spiked else 1
    matrix = a.T @ a
    values, vectors = compute_top_eigenpairs(lambda x: matrix @ x, 400, k, rng)
    exact = np.linalg.eigvalsh(matrix)[::-1][:k]
    assert_allclose(values[:rank], exact[:rank], rtol=1e-4)
    assert_allclose(values[rank:], 0, atol=1e-5 * exact[0])
    assert_allclose(vectors.T @ vectors, np.eye(k), atol=1e-4)


@pytest.mark.parametrize("maf_class", ["common", "low", "rare", "all"])
@pytest.mark.parametrize("missing", [0, 0.03])
@pytest.mark.usefixtures("pca_solver")
def test_pca_of_sample_subset_matches_reference(maf_class, missing):
    codes = draw_random_codes(5, m=1500, n=400, missing=missing)
    is_kept = np.arange(400) % 7 > 0
    result = ps.pca(
        build_genotype_dataset(codes, chunk=400),
        maf_class=maf_class,
        keep=[f"s{i}" for i in np.flatnonzero(is_kept)],
        prune=False,
    )
    variant_rows = ps.maf_classes(
        build_genotype_dataset(codes[:, is_kept]), maf_class=maf_class
    ).variant_index.values
    values, vectors = compute_reference_pca(codes[variant_rows][:, is_kept])
    assert_allclose(result.eigenvalue, values[:10], rtol=1e-4)
    assert_allclose(result.variance_explained, values[:10] / values.sum(), rtol=1e-4)
    first = result.sample_eigenvector.values[:, 0]
    assert abs(first @ vectors[:, 0]) > 0.999
    assert first.max() == abs(first).max()


@pytest.mark.usefixtures("pca_solver")
def test_components_beyond_rank_are_omitted():
    cohort = build_genotype_dataset(draw_random_codes(1, n=300))
    result = ps.pca(cohort, n_variants=4, prune=False)
    assert result.sizes["components"] == 4
    assert np.isfinite(result.sample_eigenvector).all()


@pytest.mark.parametrize("persisted_bytes", [0, 2**20])
def test_streamed_chunks_match_persisted_chunks(kg, persisted_bytes, monkeypatch):
    with dask.config.set({"popstrat.exact-pca-max-samples": 0}):
        expected = ps.pca(kg, prune=False)
        monkeypatch.setattr(
            Selection, "split_into_slices", partialmethod(Selection.split_into_slices, 2_000)
        )
        with dask.config.set({"popstrat.pca-persisted-bytes": persisted_bytes}):
            streamed = ps.pca(kg, prune=False)
    assert_allclose(streamed.sample_eigenvector, expected.sample_eigenvector, atol=1e-4)


def test_variant_subset_is_determined_by_seed():
    cohort = build_genotype_dataset(draw_random_codes(2, m=600))
    first, repeated, other = (ps.pca(cohort, n_variants=50, refit=False, seed=s) for s in (1, 1, 2))
    assert first.attrs["account"]["variants used"] == 50
    assert_allclose(first.eigenvalue, repeated.eigenvalue)
    assert not np.allclose(first.eigenvalue, other.eigenvalue)


@pytest.mark.parametrize("name", ["kg", "kg_from_vcf"])
@pytest.mark.usefixtures("pca_solver")
def test_real_pcs_match_plink_and_split_the_continents(request, shared, tmp_path, name):
    cohort = request.getfixturevalue(name)
    run_popstrat("pca", cohort.store.url, "--no-refit", "--out", tmp_path / "pcs")
    values = np.loadtxt(tmp_path / "pcs.eigenval")
    assert_allclose(values[:3], [25.8027, 3.00949, 1.84434], rtol=1e-4)
    pruned = cohort.select(extract=ps.prune(cohort, maf_class="common")).resolve_selection()
    assert_allclose(values, compute_reference_pca(to_codes(pruned.read_calls()))[0][:10], rtol=1e-4)
    actual = pd.read_csv(tmp_path / "pcs.eigenvec", sep="\t")
    expected = pd.read_csv(shared / "reference/kg_pcs.eigenvec", sep="\t")
    for pc in ("PC1", "PC2", "PC3"):
        assert abs(actual[pc] @ expected[pc]) > 0.9999
    continent = pd.read_csv(shared / "data/kg/samples.tsv", sep="\t")["super_pop"]
    ranges = actual["PC1"].groupby(continent).agg(["min", "max"]).sort_values("min")
    assert ranges["max"].iloc[0] < ranges["min"].iloc[1]
