"""`Cohort.genotypes` and `to_xarray`, against NumPy on the unpacked calls."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import popstrat_dask as ps
from popstrat_dask.genotypes.block import GenotypeBlock
from popstrat_dask.genotypes.reader import ChunkReader
from tests.genotypes.records import Record, make_calls, write_vcf
from tests.helpers import as_float, build_genotype_dataset, draw_random_codes

CODES = draw_random_codes(5, m=700, n=130, missing=0.001)
KEEP = [f"s{i}" for i in range(3, 130, 2)]


def get_expected(cohort):
    rows = ps.variants(cohort)["pos"].to_numpy() // 100 - 1
    return as_float(CODES[rows][:, cohort.sample_rows]).astype(np.float32)


@pytest.fixture(scope="module")
def cohort():
    return ps.open_cohort(build_genotype_dataset(CODES, ("1", "2"), chunk=15))


@pytest.fixture(scope="module")
def genotypes(cohort):
    return cohort.genotypes.persist()


@pytest.fixture(scope="module")
def expected(cohort):
    return get_expected(cohort)


@pytest.mark.parametrize(
    "filters", [{}, {"keep": KEEP}, {"maf_class": "rare", "chrom": 2}, {"extract": ["v3", "v9"]}]
)
def test_array_and_dataset_follow_the_selection(cohort, filters):
    selected = cohort.select(**filters)
    actual = selected.genotypes.compute()
    assert (type(actual), actual.dtype) == (np.ndarray, np.float32)
    assert_array_equal(actual, get_expected(selected))
    positions = selected.to_xarray()["variant_position"]
    if filters.keys() - {"keep"}:
        assert_array_equal(positions, ps.variants(selected)["pos"])
    else:
        assert len(positions) == len(CODES)


def test_building_expressions_reads_no_calls(cohort, monkeypatch):
    genotypes = cohort.genotypes
    monkeypatch.setattr(ChunkReader, "read_calls", lambda _: pytest.fail("calls were read"))
    assert isinstance((genotypes[5:50] @ np.ones(130)).sum() + da.nanmean(genotypes), da.Array)
    with pytest.raises(pytest.fail.Exception):
        genotypes.compute(scheduler="sync")


@given(st.slices(600), st.slices(130))
def test_slices_equal_numpy(genotypes, expected, rows, columns):
    assert_array_equal(genotypes[rows, columns].compute(), expected[rows, columns])


@pytest.mark.parametrize(
    "operation",
    [
        lambda g: g[7],
        lambda g: g[:, [9, 2, 2]],
        lambda g: g[[400, 3]][:, None, 4],
        lambda g: np.nansum(g, axis=1),
        lambda g: np.nanmean(g, axis=0),
        lambda g: np.nanstd(g, axis=1),
        lambda g: g.max(axis=1),
        lambda g: (g > 0).sum(),
        lambda g: np.where(np.isnan(g), 0, 2 - g).astype(np.int8),
        lambda g: g.T @ np.arange(g.shape[0], dtype=float),
        lambda g: np.dot(g, np.ones(g.shape[1])),
        lambda g: np.concatenate([g[:3], g[-3:]]).reshape(-1),
    ],
)
def test_operations_equal_numpy(genotypes, expected, operation):
    assert_allclose(operation(genotypes).compute(), operation(expected), rtol=1e-5, atol=1e-6)


def test_slicing_and_products_never_unpack(genotypes, expected, monkeypatch):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(100, 3)), rng.normal(size=(2, 590))
    monkeypatch.setattr(GenotypeBlock, "__array__", lambda *_, **__: pytest.fail("unpacked"))
    window, reference = genotypes[10:600, :100], expected[10:600, :100]
    assert genotypes.numblocks[0] > 1
    assert_allclose((window @ x).compute(), reference @ x, atol=1e-9)
    assert_allclose((da.from_array(y) @ window).compute(), y @ reference, atol=1e-9)


def test_block_methods_equal_numpy(cohort, expected):
    selection = cohort.resolve_selection()
    block = selection.build_reader(slice(None)).compute().read_block()
    assert_array_equal(block.to_sparse_columns().toarray(), expected.T)
    assert_array_equal(block.count_alleles()[:, 1], np.nansum(expected, axis=1))
    assert_array_equal(block.count_alleles()[:, 0], np.nansum(2 - expected, axis=1))


def test_major_alt_of_a_multi_allelic_site_counts_only_itself(tmp_path):
    calls = make_calls(50, (1, 1), c01=[0], c12=[1, 2])
    vcf = write_vcf([Record("1", 5, "A", ["C", "G"], calls)], tmp_path / "a.vcf")
    cohort = ps.import_genotypes(vcf, tmp_path / "a.vcz")
    assert cohort.genotypes.sum(axis=1).compute().tolist() == [97, 2]
    assert ps.variants(cohort)[["alt_count", "mac"]].values.tolist() == [[97, 1], [2, 2]]
