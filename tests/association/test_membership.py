import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta

import popstrat_dask as ps
from popstrat_dask.association.membership import Windows, find_members
from popstrat_dask.results.run_summary import Metric
from tests.helpers import build_genotype_dataset, draw_random_codes


@pytest.fixture(scope="module")
def selection():
    """Variants on two chromosomes, out of order and with repeated positions."""
    cohort = build_genotype_dataset(draw_random_codes(0, m=80), contigs=("1", "X"))
    cohort["variant_position"][:] = np.random.default_rng(0).integers(1, 300, 80)
    return ps.open_cohort(cohort).resolve_selection()


def list_members(members):
    return [members[r].rows.tolist() for r in range(len(members))]


def find_rows_between(selection, contig, start, end):
    inside = (
        (selection.contig == contig) & (start <= selection.position) & (selection.position <= end)
    )
    return np.flatnonzero(inside).tolist()


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 320), st.integers(0, 60)), max_size=6))
def test_intervals_include_both_endpoints(selection, intervals):
    intervals = [(0, 1, 400), *intervals]
    table = pd.DataFrame(
        [
            (["chr1", "23"][c], a, a + length, f"r{at}")
            for at, (c, a, length) in enumerate(intervals)
        ],
        columns=["chrom", "start", "end", "name"],
    )
    expected = [find_rows_between(selection, c, a, a + length) for c, a, length in intervals]
    members = find_members(selection, ps.read_regions(table))
    assert list_members(members) == expected
    assert members.account[Metric.REGION_VARIANT_COUNT] == len(set().union(*expected))


def test_a_region_is_the_union_of_its_intervals(selection):
    table = pd.DataFrame({"chrom": "1", "start": [200, 10, 40], "end": [250, 60, 90], "name": "g"})
    expected = sorted(
        find_rows_between(selection, 0, 10, 90) + find_rows_between(selection, 0, 200, 250)
    )
    assert list_members(find_members(selection, ps.read_regions(table))) == [expected]


@given(st.integers(1, 120), st.integers(1, 120))
def test_windows_in_base_pairs(selection, a, b):
    size, step = max(a, b), min(a, b)
    expected = {
        f"{name}:{start}-{start + size - 1}": rows
        for contig, name in enumerate(["1", "X"])
        for start in range(1, 301, step)
        if (rows := find_rows_between(selection, contig, start, start + size - 1))
    }
    members = find_members(selection, Windows(size, step))
    assert list(zip(members.labels["region"], list_members(members), strict=True)) == list(
        expected.items()
    )


@given(st.integers(1, 50), st.integers(1, 50))
def test_windows_of_consecutive_variants_stop_at_a_chromosomes_end(selection, a, b):
    size, step, expected = max(a, b), min(a, b), []
    for contig in (0, 1):
        rows = sorted(
            find_rows_between(selection, contig, 0, 999), key=selection.position.__getitem__
        )
        for first in range(0, len(rows), step):
            expected.append(sorted(rows[first : first + size]))
            if first + size >= len(rows):
                break
    assert list_members(find_members(selection, Windows(size, step, "variants"))) == expected


def test_sets_with_cutoffs_and_weights(selection):
    ids = selection.read_labels()["variant_id"].tolist()
    sets = ps.read_regions({"a": [*ids[19::-1], "absent"], "b": ["absent"]})
    cutoff, weights = np.sort(selection.maf[:20])[9], pd.Series([2.0, 3.0], [ids[1], ids[0]])
    members = find_members(selection, sets, max_maf=[0.5, cutoff], weights=weights)
    rarer = np.flatnonzero(selection.maf[:20] <= cutoff).tolist()
    assert list_members(members) == [list(range(20)), rarer, [], []]
    assert members[0].weight.tolist() == [3, 2] + [0] * 18
    assert members.account["listed variants absent or not selected"] == 1
    assert members.account["variants in a region without a weight, given 0"] == 18


def test_invalid_options_raise(selection):
    for regions in ("7:1-1000", "1:5000-6000", {"a": ["absent"]}):
        with pytest.raises(ps.InputError, match="None of the"):
            find_members(selection, ps.read_regions(regions))
    with pytest.raises(ps.InputError, match="weighted variants"):
        find_members(selection, Windows(10), weights=pd.Series({"absent": 1.0}))
    with pytest.raises(ps.InputError, match="MAF of 1e-06 or less"):
        find_members(selection, Windows(10), max_maf=[1e-6])
    for size, step in [(0, None), (10, 11), (10, 0), (10.5, 2)]:
        with pytest.raises(ps.InputError, match="size and step"):
            Windows(size, step)


def test_cutoff_includes_an_equal_maf_despite_rounding():
    codes = np.zeros((2, 150), np.uint8)
    codes[0, :21] = codes[1, :22] = 1  # 21 of 300 alleles is 7%
    selection = ps.open_cohort(build_genotype_dataset(codes)).resolve_selection()
    cutoffs = [0.07, float(np.nextafter(0.07, 0)), 0.0699]
    assert list_members(find_members(selection, Windows(1000), max_maf=cutoffs)) == [[0], [0], []]


@pytest.mark.parametrize(
    ("window_size", "cutoff_count", "message"),
    [(12_500_000, 1, "25,000,000"), (1_000_000, 10**5, "2,000,000 windows needs .* of memory")],
)
def test_windows_are_counted_before_allocation(window_size, cutoff_count, message):
    cohort = build_genotype_dataset(np.eye(2, 10, dtype=np.uint8), contigs=("1", "2"))
    cohort["variant_position"][:] = 20_000_000
    selection = ps.open_cohort(cohort).resolve_selection()
    tracemalloc.start()
    try:
        with pytest.raises(ps.InputError, match=message):
            find_members(selection, Windows(window_size, 1), max_maf=[0.5] * cutoff_count)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10**7


def test_gmmat_weights_multiply_the_beta_weights(selection, tmp_path):
    labels = selection.read_labels(slice(2)).assign(set="G", weight=[1, 3])
    columns = ["set", "chrom", "pos", "ref", "alt", "weight"]
    labels[columns].to_csv(tmp_path / "groups", sep="\t", header=False, index=False)
    rows, weight = find_members(selection, ps.read_regions(tmp_path / "groups"))[0]
    assert rows.tolist() == [0, 1]
    assert weight == pytest.approx([1, 3] * beta.pdf(selection.maf[:2], 1, 25))
