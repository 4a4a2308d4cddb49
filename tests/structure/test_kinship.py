import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import popstrat_dask as ps
from popstrat_dask.io import gcta
from tests.helpers import (
    as_float,
    build_genotype_dataset,
    draw_random_codes,
    run_external_program,
    run_popstrat,
    write_plink,
)

MATRICES = ["grm", "cov", "ibs", "king"]
ALL_VARIANTS = {"maf_class": "all", "max_missing": 1}


def compute_reference(codes, matrix):
    """Return the matrix and its counts of variants, computed directly from the definitions."""
    x = as_float(codes)
    x = x[[len(set(row[row < 3])) > 1 for row in codes]]
    x = np.where(np.nanmean(x, axis=1, keepdims=True) > 1, 2 - x, x)  # the minor allele
    p = np.nanmean(x, axis=1, keepdims=True) / 2
    z = (x - 2 * p) / np.sqrt(2 * p * (1 - p))
    sample_count = x.shape[1]
    expected, counts = np.empty((2, sample_count, sample_count))
    for i in range(sample_count):
        is_called = ~np.isnan(x[:, [i]] + x)
        counts[i] = count = is_called.sum(axis=0)
        left, right = (np.where(is_called, side, 0) for side in (z[:, [i]], z))
        difference = np.where(is_called, x[:, [i]] - x, 0)
        if matrix == "grm":
            expected[i] = (left * right).sum(0) / count
        elif matrix == "cov":
            products = (left - left.sum(0) / count) * (right - right.sum(0) / count)
            expected[i] = (is_called * products).sum(0) / (count - 1)
        elif matrix == "ibs":
            expected[i] = 1 - abs(difference).sum(0) / (2 * count)
        else:
            hets = np.minimum(*((is_called & (side == 1)).sum(0) for side in (x[:, [i]], x)))
            expected[i] = 0.5 - (difference**2).sum(0) / np.where(hets, 4 * hets, np.nan)
    return expected, counts


def assert_matches_reference(result, codes, matrix):
    expected, counts = compute_reference(codes, matrix)
    np.testing.assert_allclose(result.similarity, expected, atol=2e-6, rtol=2e-6)
    np.testing.assert_array_equal(result.n_variants, counts)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(gcta, "COLUMNS_PER_WRITE", 128)
    config = {"single-tile-max-samples": 64, "tile-size": 64, "tile-batch-bytes": 1000}
    with dask.config.set({f"popstrat.{name}": value for name, value in config.items()}):
        yield


@given(
    st.integers(0, 99),
    st.integers(60, 300),
    st.integers(8, 140),
    st.sampled_from([0, 0.001, 0.1]),
    st.sampled_from(MATRICES),
    st.integers(40, 300),
)
def test_matrix_matches_reference(seed, variant_count, sample_count, missing, matrix, chunk_size):
    codes = draw_random_codes(seed, variant_count, sample_count, missing)
    assert_matches_reference(
        ps.kinship(build_genotype_dataset(codes, chunk=chunk_size), matrix=matrix, **ALL_VARIANTS),
        codes,
        matrix,
    )


@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize("persisted_bytes", [0, 2**30])
def test_tiled_matrix_matches_reference(matrix, persisted_bytes, small_tiles):
    codes = draw_random_codes(1, 300, 200, 0.02)
    codes[:, 64:128] %= 3  # a sample block with no missing call
    with dask.config.set({"popstrat.tile-persisted-bytes": persisted_bytes}):
        result = ps.kinship(build_genotype_dataset(codes, chunk=100), matrix=matrix, **ALL_VARIANTS)
    assert_matches_reference(result, codes, matrix)


@pytest.mark.parametrize("matrix", MATRICES)
def test_matrix_of_many_variants_matches_reference(matrix):
    codes = draw_random_codes(2, 5000, 70, 0.01)
    assert_matches_reference(
        ps.kinship(build_genotype_dataset(codes), matrix=matrix, **ALL_VARIANTS), codes, matrix
    )


def test_matrix_on_cluster_matches_reference(two_workers, small_tiles):
    from distributed import Client

    codes = draw_random_codes(3, 300, 150, 0.02)
    with Client(two_workers):
        for subset in (codes, codes[:, :60]):
            assert_matches_reference(
                ps.kinship(build_genotype_dataset(subset, chunk=100), matrix="ibs", **ALL_VARIANTS),
                subset,
                "ibs",
            )


@pytest.fixture(params=["trios", "mouse"])
def real_cohort(request, shared, tmp_path, program):
    """A cohort, and PLINK files of only the variants that `kinship` selects."""
    cohort = request.getfixturevalue(request.param)
    cohort = cohort.take_samples(np.arange(min(cohort.n_samples, 600)))
    ids = cohort.resolve_selection("common", autosomes_only=True).read_labels()["variant_id"]
    ids.to_csv(tmp_path / "ids", index=False, header=False)
    bfile = shared / "data" / request.param / request.param
    lines = bfile.with_suffix(".fam").read_text().splitlines(keepends=True)
    (tmp_path / "keep").write_text("".join(lines[:600]))
    flags = ["--keep", "keep", "--extract", "ids", "--make-bed", "--out", "selected"]
    run_external_program(program("plink2"), "--bfile", bfile, *flags, "--threads", 1, cwd=tmp_path)
    return cohort


def test_matrices_match_plink(real_cohort, tmp_path, program):
    def run_plink(name, *flags, suffix):
        common = ["--bfile", "selected", "--nonfounders", "--threads", 1, "--out", "plink"]
        run_external_program(program(name), *common, *flags, cwd=tmp_path)
        return np.fromfile(tmp_path / f"plink.{suffix}").reshape(real_cohort.n_samples, -1)

    plink_matrices = {
        "grm": run_plink("plink2", "--make-rel", "square", "bin", suffix="rel.bin"),
        "king": run_plink("plink2", "--make-king", "square", "bin", suffix="king.bin"),
        "ibs": run_plink(
            "plink1.9", "--distance", "ibs", "flat-missing", "square", "bin", suffix="mibs.bin"
        ),
    }
    for matrix, expected in plink_matrices.items():
        np.testing.assert_allclose(
            ps.kinship(real_cohort, matrix=matrix).similarity, expected, atol=5e-7
        )


def test_ibs_equals_emmax_kin(real_cohort, tmp_path, program):
    flags = ["--recode", 12, "transpose", "--output-missing-genotype", 0, "--out", "t"]
    run_external_program(program("plink1.9"), "--bfile", "selected", *flags, cwd=tmp_path)
    run_external_program(program("emmax-kin"), "-s", "-h", "-d", 10, "t", cwd=tmp_path)
    expected = np.loadtxt(tmp_path / "t.hIBS.kinf")
    np.testing.assert_allclose(
        ps.kinship(real_cohort, matrix="ibs").similarity, expected, atol=1e-7
    )


def test_gcta_files_match_plink(real_cohort, tmp_path, program):
    flags = ["--bfile", "selected", "--nonfounders", "--make-grm-bin", "--threads", 1]
    run_external_program(program("plink2"), *flags, "--out", "plink", cwd=tmp_path)
    ps.write_kinship(real_cohort, tmp_path / "actual")
    for suffix in ("grm.bin", "grm.N.bin"):
        actual = np.fromfile(tmp_path / f"actual.{suffix}", "f4")
        expected = np.fromfile(tmp_path / f"plink.{suffix}", "f4")
        np.testing.assert_allclose(actual, expected, atol=5e-7)
    assert (tmp_path / "actual.grm.id").read_text() == (tmp_path / "plink.grm.id").read_text()
    assert ps.read_kinship(tmp_path / "plink").kind == "unknown"


@pytest.mark.parametrize("name", ["k", "k.zarr"])
def test_kinship_command_writes_tiles(name, tmp_path, small_tiles):
    codes = draw_random_codes(4, 300, 150, 0.01)
    ps.import_genotypes(write_plink(codes, tmp_path / "c"), tmp_path / "c.vcz")
    flags = ["--maf-class", "all", "--max-missing", 1, "--out", tmp_path / name]
    assert (
        "matrix: ibs"
        in run_popstrat("kinship", tmp_path / "c.vcz", "--matrix", "ibs", *flags).output
    )
    stored = ps.read_kinship(tmp_path / name)
    rows = np.array([149, 3, 70, 64])
    assert (stored.kind, stored.samples["iid"][149]) == ("ibs", "s149")
    np.testing.assert_allclose(
        stored.take(rows), compute_reference(codes, "ibs")[0][np.ix_(rows, rows)], 1e-6
    )


def test_zarr_result_is_lazy_and_never_overwritten(tmp_path, small_tiles):
    codes = draw_random_codes(5, 200, 150, 0.01)
    result = ps.kinship(build_genotype_dataset(codes), out=tmp_path / "k.zarr", **ALL_VARIANTS)
    assert result.similarity.chunks is not None
    assert_matches_reference(result, codes, "grm")
    assert_matches_reference(xr.open_zarr(tmp_path / "k.zarr"), codes, "grm")
    with pytest.raises(ps.InputError, match="exists"):
        ps.kinship(build_genotype_dataset(codes), out=tmp_path / "k.zarr")
    assert_matches_reference(result, codes, "grm")


@pytest.mark.parametrize("name", ["k", "k.zarr"])
def test_sample_without_calls_raises_and_leaves_no_file(name, tmp_path):
    codes = draw_random_codes(6)
    codes[:, 7] = 3
    with pytest.raises(ps.InsufficientDataError, match=r"'s7'.*max-sample-missing"):
        ps.write_kinship(build_genotype_dataset(codes), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_variant_subset_is_determined_by_seed():
    cohort = build_genotype_dataset(draw_random_codes(7))
    first, repeated, other = (ps.kinship(cohort, n_variants=30, seed=seed) for seed in (1, 1, 2))
    assert first.identical(repeated)
    assert not first.similarity.equals(other.similarity)
    assert pd.unique(first.n_variants.values.ravel()) == [30]
