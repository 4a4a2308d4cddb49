"""An analysis of part of a genome reads only that part, and gives the results of the whole."""

import shutil

import dask
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import popstrat_dask as ps
from popstrat_dask.genotypes import cache_validation
from popstrat_dask.kernels.blocks import to_codes
from tests.genotypes.records import write_vcf
from tests.genotypes.test_sex_chromosomes import TRAITS, draw_records
from tests.helpers import run_popstrat


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A store of 14 blocks, with repeated records, multi-allelic sites and sex chromosomes."""
    directory, rng = tmp_path_factory.mktemp("scope"), np.random.default_rng(0)
    records = [
        record._replace(position=record.position + 5_000 * int(rng.integers(40)))
        for seed in range(11)
        for record in draw_records(seed, "XY")
    ]
    ps.import_genotypes(write_vcf(records, directory / "a.vcf"), directory / "a.vcz", chunk_size=1)
    return directory / "a.vcz"


def build_intervals(chrom, start, end):
    return pd.DataFrame({"chrom": [chrom], "start": [start], "end": [end]})


@given(
    st.sampled_from(["1", "chrX", "PAR1", "Y"]),
    st.sampled_from([10**6, 1_100_003, 5 * 10**6]),
    st.sampled_from([60_000, 5 * 10**6]),
)
def test_restricted_cohort_has_the_variants_of_the_whole(store, chrom, start, length):
    cohort = ps.open_cohort(store).select(keep=[f"s{i}" for i in range(5, 120)])
    restricted = cohort.restrict_to_intervals(build_intervals(chrom, start, start + length))
    actual, whole = (
        restricted.apply_filters(restricted.count_all_variants()),
        cohort.resolve_selection(),
    )
    name = {"chrX": "X", "PAR1": "X"}.get(chrom, chrom)
    is_inside = (whole.position >= start) & (whole.position <= start + length)
    expected = whole.take_variants(
        is_inside & (whole.contig == whole.contigs.index(name)), "outside"
    )
    for attribute in ("store_index", "site", "mac", "alleles", "missing"):
        assert_array_equal(getattr(actual, attribute), getattr(expected, attribute), attribute)
    if len(actual):
        assert_array_equal(to_codes(actual.read_calls()), to_codes(expected.read_calls()))


def test_one_region_needs_neither_other_blocks_nor_a_listing(store, tmp_path, monkeypatch):
    copy = shutil.copytree(store, tmp_path / "a.vcz")
    cohort = ps.open_cohort(copy).restrict_to_intervals(build_intervals("1", 10**6, 1_020_000))
    expected = cohort.resolve_selection().mac
    options = {"pheno": TRAITS, "trait": "y", "tests": "sum", "maf_class": "all"}
    assert cohort.store.partition_count > 10
    for number in range(2, cohort.store.partition_count):
        (copy / f"popstrat/blocks/{number}").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(
            cache_validation, "list_chunk_versions", lambda _: pytest.fail("the store was listed")
        )
        assert_array_equal(cohort.resolve_selection().mac, expected)
        assert ps.region_tests(copy, "1:1000000-1020000", **options)["mac"][0] == expected.sum()
    zarr.open_array(copy / "call_genotype", mode="r+")[0] = -1
    assert "edited" in cohort.resolve_selection().filter_counts["store"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["variants"],
        ["variants", "--unfiltered", "--chrom", "X"],
        ["variants", "--maf-class", "low"],
        ["gwas", "--pheno", "traits.tsv", "--trait", "y"],
        ["gwas", "--pheno", "traits.tsv", "--trait", "status", "--chrom", "X,MT"],
    ],
)
def test_slabs_give_the_output_and_account_of_the_whole(store, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    TRAITS.to_csv("traits.tsv", sep="\t", index=False)
    expected = run_popstrat(*arguments, store, "--out", tmp_path / "whole.tsv")
    with dask.config.set({"popstrat.slab-variants": 150}):
        assert len(ps.open_cohort(store).split_into_slabs()) > 3
        actual = run_popstrat(*arguments, store, "--out", tmp_path / "slabs.tsv")
    assert (tmp_path / "slabs.tsv").read_text() == (tmp_path / "whole.tsv").read_text()
    assert sorted(actual.stderr.splitlines()) == sorted(expected.stderr.splitlines())
