import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import popstrat_dask as ps
from popstrat_dask.kernels.segments import find_max_sum_runs
from tests.helpers import build_genotype_dataset, draw_random_codes, run_popstrat
from tests.structure.synthetic import make_sample_ids, simulate_children, simulate_populations

R2 = (126_750_153, 126_764_090)  # on chromosome 5


@pytest.mark.parametrize(("matrix", "centre"), [("cov", True), ("ibs", True), ("ibs", False)])
@pytest.mark.usefixtures("pca_solver")
def test_pcs_of_a_similarity_matrix(matrix, centre):
    cohort = build_genotype_dataset(draw_random_codes(0, 900, 200, 0.02))
    result = ps.pca(cohort, matrix=matrix, centre=centre, prune=False, n_pcs=5)
    similarity = ps.kinship(cohort, matrix=matrix).similarity.values.astype(float)
    centering = np.eye(200) - 1 / 200
    centred = centering @ similarity @ centering if matrix == "ibs" else similarity
    values, vectors = np.linalg.eigh(centred if centre else similarity)
    values, vectors = values[:-6:-1], vectors[:, :-6:-1]
    assert_allclose(result.eigenvalue, values, rtol=1e-4)
    assert_allclose(abs((result.sample_eigenvector.values * vectors).sum(0)), 1, atol=2e-3)
    fractions = np.diag(vectors.T @ centred @ vectors) / centred.trace()
    assert_allclose(result.variance_explained, fractions, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("matrix", ["cov", "ibs"])
def test_four_hundred_components(kg, matrix):
    result = ps.pca(kg, matrix=matrix, n_pcs=400, maf_class="rare", refit=False, alleles=False)
    assert result.sizes["components"] == 400
    assert 400 / 553 < result.variance_explained.sum() < 1


@pytest.mark.usefixtures("pca_solver")
def test_loadings_are_the_other_singular_vectors():
    codes = simulate_populations(0, m=500)
    result = ps.pca(build_genotype_dataset(codes, chunk=120), prune=False, maf_class="all", n_pcs=3)
    p = codes.mean(axis=1, keepdims=True) / 2
    a = (codes - 2 * p) / np.sqrt(2 * p * (1 - p))
    expected = a @ result.sample_eigenvector.values / np.sqrt(500 * result.eigenvalue.values)
    assert_allclose(result.variant_loading, expected, atol=1e-5)
    assert_allclose(result.variant_alt_frequency, p[:, 0])


@given(st.integers(0, 999), st.integers(1, 30))
def test_maximum_sum_segment_matches_brute_force(seed, m):
    rng = np.random.default_rng(seed)
    loadings = rng.normal(size=(m, 1)).astype("f4")
    contig = np.sort(rng.integers(3, size=m))
    sums = {
        (i, j): (loadings[i : j + 1].astype(float) ** 2 - 1).sum()
        for i in range(m)
        for j in range(i, m)
        if contig[i] == contig[j]
    }
    (excess,), (first,), (last,) = find_max_sum_runs(loadings, contig.astype("i4"), 1.0)
    assert excess == pytest.approx(max(0, *sums.values()), abs=1e-5)
    assert excess == 0 or (first, last) == max(sums, key=sums.get)


def test_pc_dominated_by_ld_region_is_flagged(kg):
    result = ps.pca(kg, maf_class="low", prune=False)
    assert result.sample_fitted.all()
    assert result.sizes["variants"] == 10_867
    assert result.component_flag.values[:2].tolist() == ["", "stretch of LD"]
    chrom, ends = result.component_stretch.values[1].split(":")
    start, end = map(int, ends.split("-"))
    assert chrom == "5"
    assert 126_600_000 < start <= R2[0] < R2[1] <= end < 126_800_000
    assert "5:126" in result.attrs["account"]["PC2 flagged (stretch of LD)"]
    assert ps.pca(kg, maf_class="low").attrs["account"]["PCs flagged"] == 0


@pytest.mark.parametrize("matrix", ["grm", "ibs"])
def test_ld_region_that_survives_pruning_is_excluded(matrix):
    codes = simulate_populations(1, n=300)
    rng = np.random.default_rng(1)
    inversion = rng.binomial(2, 0.5, 300)
    codes[1000:1200] = rng.binomial(2, 0.4 + 0.1 * inversion, (200, 300))
    codes[1000:1200:2] = rng.binomial(2, 0.32 + 0.18 * inversion, (100, 300))
    baseline, refitted = (
        ps.pca(build_genotype_dataset(codes), matrix=matrix, r2=0.2, refit=r) for r in (False, True)
    )

    def correlate_with_inversion(result):
        return abs(np.corrcoef(inversion, result.sample_eigenvector.T)[0, 1:]).max()

    assert correlate_with_inversion(baseline) > 0.8 > 0.3 > correlate_with_inversion(refitted)
    assert baseline.component_flag[1] == "stretch of LD"
    summary = refitted.attrs["account"]
    assert summary["PCs flagged"] == 0
    assert 150 < summary["variants dropped: in a stretch of LD that shaped a PC"] < 220
    dropped = sum(n for label, n in summary.items() if label.startswith("variants dropped"))
    assert dropped + summary["variants used"] == 3000


@pytest.mark.parametrize("matrix", ["grm", "cov", "ibs"])
def test_duplicates_make_a_flagged_pc_unless_they_are_projected(matrix):
    codes = simulate_populations(2)
    cohort = build_genotype_dataset(np.hstack([codes, codes[:, :1]]))
    baseline, refitted = (ps.pca(cohort, matrix=matrix, refit=r) for r in (False, True))
    assert baseline.component_flag.values[:2].tolist() == ["", "few samples"]
    assert "s200" in baseline.attrs["account"]["PC2 flagged (few samples)"]
    assert refitted.attrs["account"]["PCs flagged"] == 0
    assert np.flatnonzero(~refitted.sample_fitted).tolist() == [200]
    vectors = refitted.sample_eigenvector.values
    assert_allclose(vectors[200], vectors[0], atol=1e-4)
    assert_allclose(np.linalg.norm(vectors, axis=0), 1)


@pytest.mark.parametrize("matrix", ["grm", "cov", "ibs"])
@pytest.mark.parametrize("fathers_known", [False, True])
def test_projected_children_match_population_mean(matrix, fathers_known):
    codes = simulate_populations(3, m=5000, n=400, fst=0.005)
    offspring = simulate_children(0, codes[:, :200], codes[:, 200:])
    parents = codes if fathers_known else codes[:, :200]
    result = ps.pca(
        build_genotype_dataset(np.hstack([parents, offspring])), matrix=matrix, n_pcs=2, r2=0.5
    )
    assert np.flatnonzero(~result.sample_fitted).tolist() == [
        len(parents.T) + i for i in range(200)
    ]
    assert result.component_shrinkage[0] < 0.7
    signed = result.sample_eigenvector.values[:, 0] * (-1) ** np.arange(result.sizes["samples"])
    assert signed[-200:].mean() / signed[:-200].mean() == pytest.approx(1, abs=0.05)


def test_low_call_rate_samples_match_population_mean():
    codes = simulate_populations(7, m=5000, n=400, fst=0.005)
    codes[:, :10][np.random.default_rng(0).random((5000, 10)) < 0.5] = 3
    codes[:, 399] = 3
    baseline, refitted = (
        ps.pca(build_genotype_dataset(codes), n_pcs=2, r2=0.5, refit=r) for r in (False, True)
    )

    def compute_score_ratio(result):
        signed = result.sample_eigenvector.values[:, 0] * (-1) ** np.arange(400)
        return signed[:10].mean() / signed[10:].mean()

    assert compute_score_ratio(baseline) < 0.5
    assert compute_score_ratio(refitted) == pytest.approx(1, abs=0.2)
    assert refitted.attrs["account"]["samples rescaled for many missing calls"] == 10
    assert refitted.attrs["account"]["samples with too few calls to place"] == "1 ('s399')"


def test_relatives_are_inferred_from_genome_wide_common_variants(kg):
    common = ps.pca(kg)
    rare = ps.pca(kg, maf_class="rare", chrom="1-8")
    assert (~common.sample_fitted).sum() == 10
    assert rare.sample_fitted.equals(common.sample_fitted)
    counts = (rare.variant_alt_frequency * 2 * 544).round()
    assert np.minimum(counts, 2 * 544 - counts).min() == 2


def test_a_private_homozygote_is_a_singleton():
    codes = simulate_populations(4, m=1000)
    codes[:3] = 0
    codes[0, 5], codes[1, 6], codes[2, 7:9] = 1, 2, 1
    result = ps.pca(build_genotype_dataset(codes), maf_class="all", r2=0.9)
    assert result.variant_index[0] == 2
    assert result.attrs["account"]["variants dropped: carried by one sample"] == 2


def test_relatives_are_projected_unless_most_samples_are_related(trios, mouse):
    result = ps.pca(trios)
    assert result.sample_fitted.sum() == 289
    assert ps.related_pairs(
        trios, keep=result.sample_id[result.sample_fitted], threshold=0.09
    ).empty
    result = ps.pca(mouse)
    assert result.sample_fitted.all()
    assert result.attrs["account"]["all samples fitted"] == "nearly all samples are related"


def test_linked_markers_do_not_cause_false_relatives():
    cohort = build_genotype_dataset(np.repeat(simulate_populations(8, m=300, n=300), 12, axis=0))
    assert len(ps.related_pairs(cohort, threshold=0.0884)) > 50
    assert ps.pca(cohort).sample_fitted.all()


def test_all_samples_are_fitted_with_too_few_markers():
    result = ps.pca(build_genotype_dataset(simulate_populations(5, m=100)))
    assert "too few" in result.attrs["account"]["all samples fitted"]


@pytest.mark.parametrize(("m", "n"), [(30, 400), (300, 300), (4000, 60), (4000, 12)])
def test_noise_and_ancestry_are_not_flagged(m, n):
    for seed in range(3):
        result = ps.pca(build_genotype_dataset(simulate_populations(seed, m, n)), prune=False)
        assert result.attrs["account"]["PCs flagged"] == 0


def test_pc_count_per_maf_class(kg):
    combined = ps.pca(kg, n_pcs={"rare": 2, "common": 3})
    assert combined.component_maf_class.values.tolist() == ["rare"] * 2 + ["common"] * 3
    for name, columns in (("rare", slice(2)), ("common", slice(2, 5))):
        class_pcs = combined.isel(components=columns)
        expected = ps.pca(kg, maf_class=name, n_pcs=class_pcs.sizes["components"])
        assert_allclose(class_pcs.sample_eigenvector, expected.sample_eigenvector)
        is_in_class = class_pcs.variant_index.isin(expected.variant_index)
        assert_allclose(class_pcs.variant_loading[is_in_class], expected.variant_loading)
        assert not class_pcs.variant_loading[~is_in_class].any()


def test_pca_command_writes_run_summary(kg, tmp_path):
    output = run_popstrat("pca", kg.store.url, "--tracy-widom", "--out", tmp_path / "p").output
    assert "samples projected: close relatives and duplicates: 10" in output
    record = json.loads((tmp_path / "p.pca.json").read_text())
    assert (len(record["projected"]), len(record["components"])) == (10, 10)
    assert pd.read_csv(tmp_path / "p.tracy_widom.tsv", sep="\t")["significant"][:2].all()
    run_popstrat("pca", kg.store.url, "--n-pcs", "common=2,rare=1", "--out", tmp_path / "p")
    assert ps.read_pcs(tmp_path / "p").columns[-1] == "PC3"
    assert "common=10" in run_popstrat("pca", "x", "--n-pcs", "ten", "--out", "p", status=2).output


def test_cluster_result_matches_local_result(two_workers):
    from distributed import Client

    codes = simulate_populations(6, m=1500, n=100)
    cohort = build_genotype_dataset(np.hstack([codes, codes[:, :2]]), chunk=500)
    local = ps.pca(cohort, n_pcs=2)
    with Client(two_workers):
        assert_allclose(
            ps.pca(cohort, n_pcs=2).sample_eigenvector, local.sample_eigenvector, atol=1e-4
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_pcs": 0}, r"n_pcs must be an integer in \[1, 149]"),
        ({"n_pcs": 2.5}, r"n_pcs must be an integer in \[1, 149]"),
        ({"n_pcs": {"rar": 2}}, "Did you mean 'rare'"),
        ({"matrix": "king"}, "Unknown matrix"),
        ({"centre": False}, "requires matrix='ibs'"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ps.InputError, match=message):
        ps.pca(build_genotype_dataset(draw_random_codes(0)), **options)


def test_single_sample_raises_insufficient_data_error():
    with pytest.raises(ps.InsufficientDataError, match="two samples"):
        ps.pca(build_genotype_dataset(draw_random_codes(0)), keep=make_sample_ids([0]))
