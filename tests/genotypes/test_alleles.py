"""Each allele of each sample is counted once, however a file spreads it over records."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import popstrat_dask as ps
from popstrat_dask.kernels.blocks import to_codes
from tests.genotypes.records import Record, make_calls, make_traits, write_bed, write_vcf
from tests.helpers import build_genotype_dataset, draw_random_codes, render_account

N = 200
TRAITS = make_traits(N)


def import_records(records, directory, file_format="vcf"):
    if file_format == "vcf":
        return ps.import_genotypes(write_vcf(records, directory / "a.vcf"), directory / "a.vcz")
    return ps.import_genotypes(write_bed(records, directory / "a"), directory / "a.vcz")


def run_burden(cohort, region="1:1-1000", pheno=TRAITS, **options):
    options |= {"pheno": pheno, "trait": "y", "tests": "sum", "p_value": "asymptotic"}
    return ps.region_tests(cohort, region, **options).iloc[0]


@pytest.mark.parametrize("file_format", ["vcf", "bed"])
@pytest.mark.parametrize("placeholder", ["*", "<NON_REF>", "<*>"])
def test_placeholder_allele_is_no_variant(tmp_path, file_format, placeholder):
    records = [
        Record("1", 100, "TAAC", ["T"], make_calls(N, c01=range(4))),
        Record("1", 102, "A", [placeholder, "G"], make_calls(N, c01=range(4), c02=[7, 8])),
    ]
    cohort = import_records(records, tmp_path, file_format)
    table = ps.variants(cohort)
    assert table[["alt", "mac"]].values.tolist() == [["T", 4], ["G", 2]]
    assert (
        table.attrs["account"]["variants dropped: placeholder allele, such as * or <NON_REF>"] == 1
    )
    assert run_burden(cohort)[["n_variants", "mac"]].tolist() == [2, 6]


@pytest.mark.parametrize(
    ("position", "ref", "alt"), [(100, "c", "t"), (100, "CAT", "TAT"), (98, "GGC", "GGT")]
)
def test_repeated_record_is_merged_with_highest_call(tmp_path, position, ref, alt):
    records = [
        Record("1", 100, "C", ["T"], make_calls(N, c01=[0, 1], cxx=[2, 5])),
        Record("1", position, ref, [alt], make_calls(N, c11=[1], c01=[2, 3], cxx=[0, 5])),
    ]
    selection = import_records(records, tmp_path).resolve_selection()
    assert (selection.mac.tolist(), selection.alleles.tolist()) == ([5], [2 * N - 2])
    assert to_codes(selection.read_calls())[0, :7].tolist() == [1, 2, 1, 1, 0, 3, 0]
    assert (
        render_account(selection.summary_entries)[
            "variants dropped: repeated record, merged into the first"
        ]
        == 1
    )


def test_repeated_snv_may_have_swapped_alleles(tmp_path):
    records = [
        Record("1", 100, "C", ["T"], make_calls(N, c01=[0, 1])),
        Record("1", 100, "T", ["C"], make_calls(N, (1, 1), c01=[1, 2])),
    ]
    selection = import_records(records, tmp_path, "bed").resolve_selection()
    assert np.flatnonzero(to_codes(selection.read_calls())[0]).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("chrom", "position", "alt"), [("0", 100, "T"), ("1", 0, "T"), ("1", 100, "<DEL>")]
)
def test_unplaced_and_symbolic_records_are_not_merged(tmp_path, chrom, position, alt):
    records = [Record(chrom, position, "C", [alt], make_calls(N, c01=[i])) for i in range(2)]
    assert ps.variants(import_records(records, tmp_path, "bed"))["mac"].tolist() == [1, 1]


def test_failed_copy_is_not_merged(tmp_path):
    records = [
        Record("1", 100, "C", ["T"], make_calls(N, c01=range(5)), "LowQual"),
        Record("1", 100, "C", ["T"], make_calls(N, c01=[0, 9])),
    ]
    cohort = import_records(records, tmp_path)
    assert ps.variants(cohort)["mac"].tolist() == [2]
    assert ps.variants(cohort, keep_failed=True)["mac"].tolist() == [6]


@given(st.integers(0, 999), st.sampled_from([None, 3, 16]))
def test_merged_repeats_equal_reference_across_chunks(seed, chunk):
    rng = np.random.default_rng(seed)
    codes = draw_random_codes(seed, m=60, n=90, missing=0.02)
    position = np.sort(rng.integers(1, 40, len(codes)))
    repeated = build_genotype_dataset(codes, chunk=chunk).assign(
        variant_position=("variants", position)
    )
    called = np.where(codes == 3, -1, codes.astype(int))
    highest = np.array([called[position == value].max(axis=0) for value in np.unique(position)])
    merged = build_genotype_dataset(np.where(highest < 0, 3, highest).astype(np.uint8))
    keep = [f"s{i}" for i in np.flatnonzero(rng.random(90) < 0.8)]
    actual, expected = (ps.open_cohort(x).select(keep=keep) for x in (repeated, merged))
    assert_array_equal(actual.resolve_selection().mac, expected.resolve_selection().mac)
    assert_array_equal(
        to_codes(actual.resolve_selection().read_calls()),
        to_codes(expected.resolve_selection().read_calls()),
    )
    assert_array_equal(ps.prune(actual)["variant_kept"], ps.prune(expected)["variant_kept"])


@pytest.mark.parametrize("file_format", ["vcf", "bed"])
def test_site_with_major_alt_counts_ref_and_other_alts_once(tmp_path, file_format):
    calls = make_calls(N, (1, 1), c01=[0, 1], c12=[2, 3, 4], c02=[5], c13=[6], cxx=[7])
    cohort = import_records([Record("1", 100, "A", ["C", "G", "*"], calls)], tmp_path, file_format)
    assert ps.variants(cohort)["mac"].tolist() == [3, 4]
    codes = to_codes(cohort.resolve_selection().read_calls())
    assert codes[:, :9].tolist() == [[1, 1, 0, 0, 0, 1, 0, 3, 0], [0, 0, 1, 1, 1, 1, 0, 3, 0]]
    assert run_burden(cohort)["mac"] == 7
    without_ref = ps.variants(cohort, keep=[f"s{i}" for i in (2, 3, *range(8, N))])
    assert without_ref[["alt", "mac"]].values.tolist() == [["G", 2]]


def test_indel_after_a_major_alt_is_another_site(tmp_path):
    records = [
        Record("1", 100, "A", ["C"], make_calls(N, (1, 1), c01=[0, 1])),
        Record("1", 100, "AT", ["A"], make_calls(N, c01=[0])),
    ]
    assert ps.variants(import_records(records, tmp_path))["mac"].tolist() == [2, 1]


def test_flags_of_typed_sites_are_no_failures(tmp_path):
    flags = ["PASS;GENOTYPED", "GENOTYPED_ONLY", "TYPED", "LowR2;GENOTYPED"]
    calls = make_calls(N, c01=[0, 1])
    records = [Record("1", 1 + j, "A", ["C"], calls, flag) for j, flag in enumerate(flags)]
    assert ps.variants(import_records(records, tmp_path))["pos"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("case", "expected"), [("star-allele", [3, 7]), ("duplicate-record", [2, 5])]
)
def test_shared_cases(shared, tmp_path, case, expected):
    directory = shared / "inputs" / case
    cohort = ps.import_genotypes(directory / "g.vcf", tmp_path / "a.vcz")
    row = run_burden(cohort, pheno=directory / "pheno.tsv")
    assert_allclose(row[["n_variants", "mac"]].tolist(), expected)


def test_shared_minimac_case(shared, tmp_path):
    directory = shared / "inputs/minimac-genotyped"
    cohort = ps.import_genotypes(directory / "g.vcf", tmp_path / "a.vcz")
    assert len(ps.gwas(cohort, pheno=directory / "pheno.tsv", trait="y")) == 4


def test_cutoff_of_five_percent_includes_a_maf_equal_to_it(tmp_path):
    carrier_counts = [3, 20, 21]
    records = [Record("1", k, "A", ["C"], make_calls(N, c01=range(k))) for k in carrier_counts]
    row = run_burden(import_records(records, tmp_path), max_maf=0.05)
    assert row[["n_variants", "mac"]].tolist() == [2, 23]


def test_absent_variants_to_extract_are_shown_beside_the_stored_ones(tmp_path):
    records = [Record("1", k, "A", ["C"], make_calls(N, c01=[k])) for k in (10, 20)]
    table = ps.variants(import_records(records, tmp_path), extract=["1:10:A:C", "1:21:A:C"])
    examples = table.attrs["account"]["examples of absent listed IDs"]
    assert examples == "the list has '1:21:A:C'; the store has '1:20:A:C'"
