import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.samples import match_samples, read_sample_list, read_sample_table
from popstrat_dask.io.variant_lists import read_variant_list


def create_samples(iids, fids=None):
    return pd.DataFrame({"iid": list(iids)} | ({} if fids is None else {"fid": list(fids)}))


def match_rows(cohort_ids, table_ids):
    return match_samples(cohort_ids, table_ids, "the table")[0].tolist()


@given(st.permutations(range(30)), st.integers(0, 10))
def test_match_samples_equals_dictionary_lookup(order, omitted_count):
    cohort_ids, table_ids = [f"s{i}" for i in range(25)], [f"s{i}" for i in order[omitted_count:]]
    rows, summary_entries = match_samples(
        create_samples(cohort_ids), create_samples(table_ids), "it"
    )
    assert rows.tolist() == [
        table_ids.index(name) if name in table_ids else -1 for name in cohort_ids
    ]
    overlap_count = len(set(cohort_ids) & set(table_ids))
    assert summary_entries["samples matched in it"] == overlap_count
    assert (
        summary_entries.get("rows of it with no sample in the cohort", 0)
        == len(table_ids) - overlap_count
    )


def test_ids_are_text():
    ids = ["007", "7", "1e5", "100000", "NA", "nan"]
    assert match_rows(create_samples(ids), create_samples(ids[::-1])) == [5, 4, 3, 2, 1, 0]


def test_numeric_ids_of_a_frame_match_their_text():
    table = read_sample_table(pd.DataFrame({"IID": [8.0, np.nan, 7.0], "y": 1}))
    assert match_rows(create_samples("78"), table) == [2, 0]


@pytest.mark.parametrize(
    ("cohort_ids", "table_ids", "cause"),
    [
        (
            create_samples(["007", "008"]),
            create_samples("78"),
            "0 of the cohort's 2 .*'007'.*'7'.*leading zeros",
        ),
        (
            create_samples(f"{i:03}" for i in range(500)),
            create_samples(str(i) for i in range(500)),
            "Only 400 of the cohort's 500.*leading zeros",
        ),
        (
            create_samples("1212", ["01", "01", "10", "10"]),
            create_samples("1212", ["1", "1", "10", "10"]),
            "zeros",
        ),
        (create_samples(["a", "1e5"]), create_samples(["a", "1.00E+05"]), "read as numbers"),
        (create_samples(["a", "NA"]), create_samples(["a", ""]), "read as a missing value"),
        (create_samples(["F_a", "G_b"]), create_samples("ab"), "FID_IID"),
        (create_samples("ab", ["1_3", "1_4"]), create_samples(["1_3_a", "1_4_b"]), "FID_IID"),
        (create_samples("ab"), create_samples("AB"), "upper and lower case"),
        (create_samples(["a-1", "b"]), create_samples(["a.1", "b"]), "hyphens"),
        (create_samples("ab", "FG"), create_samples("ab", "FH"), "FIDs do not"),
        (create_samples("ab"), create_samples("xy", "ab"), "taken as FID"),
        (create_samples(["123456789012"]), create_samples(["1.23457E+11"]), "rounded"),
        (
            create_samples("abcdefghij"),
            create_samples("aklmnopqrs"),
            "Only 1 of the cohort's 10 .* the 10 rows",
        ),
    ],
)
def test_reformatted_ids_raise_with_the_likely_cause(cohort_ids, table_ids, cause):
    with pytest.raises(InputError, match=cause):
        match_rows(cohort_ids, table_ids)


def test_fid_distinguishes_samples_with_the_same_iid():
    cohort = create_samples("1212", "FFGG")
    assert match_rows(cohort, create_samples("2112", "GFGH")) == [1, -1, 2, 0]
    with pytest.raises(InputError, match=r"More than one sample .* '1', '2'.*FID"):
        match_rows(cohort, create_samples("12"))
    with pytest.raises(InputError, match="more than one row of the table: '1'"):
        match_rows(create_samples("12"), create_samples("112", "FGF"))


@pytest.mark.parametrize("placeholder", ["00", "ab"])
def test_placeholder_families_do_not_block_a_match(placeholder):
    assert match_rows(create_samples("ab", placeholder), create_samples("ba", "GF")) == [1, 0]
    assert match_rows(create_samples("ba", "GF"), create_samples("ab", placeholder)) == [1, 0]


def test_duplicate_row_is_rejected():
    with pytest.raises(InputError, match="more than one row of the table: 'G b'"):
        match_rows(create_samples("ab", "FG"), create_samples("abb", "FGG"))


@pytest.mark.parametrize(
    ("name", "content", "fids"),
    [
        ("a.txt", "007\nNA\n\n007\n", None),
        ("a.txt", "#IID\n007\nNA\n", None),
        ("a.txt", "# kept\n007 \r\nNA", None),
        ("a.csv", "pop,sample\nEUR,007\nAFR,NA\n", None),
        ("a.txt", "F 007\nG\tNA\n", "FG"),
        ("a.txt", "#FID\tIID\nF\t007\nG\tNA\n", "FG"),
        ("a.fam", "F 007 0 0 1 -9\nG NA 0 0 2 -9\n", "FG"),
    ],
)
def test_read_sample_list_from_file(name, content, fids, tmp_path):
    (tmp_path / name).write_text(content)
    assert read_sample_list(tmp_path / name).equals(create_samples(["007", "NA"], fids))


def test_read_sample_list_from_iterable():
    ids = ["b", "a"]
    for source in (
        ids,
        iter(ids),
        np.array(ids),
        pd.Series(ids),
        xr.DataArray(ids),
        create_samples(ids),
    ):
        assert read_sample_list(source)["iid"].tolist() == ids
    with pytest.raises(InputError, match="empty"):
        read_sample_list([])


@pytest.mark.parametrize("line", ["a,b", "a b c"])
def test_single_line_sample_list_is_rejected(line, tmp_path):
    (tmp_path / "a.txt").write_text(line)
    with pytest.raises(InputError, match="one sample on each line"):
        read_sample_list(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.prune.in", "rs1\r\n2:20:G:T\r\n\r\nrs1\r\n"),
        ("a.txt", "rs1 2:20:G:T\n"),
        ("a.csv", "p,SNP\n0.1,rs1\n0.2,2:20:G:T\n"),
        ("a.bim", "1 rs1 0 10 C A\n2 . 0 20 T G\n"),
        ("a.pvar", "##source=x\n#CHROM\tPOS\tID\tREF\tALT\n1\t10\trs1\tA\tC\n2\t20\t.\tG\tT\n"),
    ],
)
def test_variant_lists(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    assert read_variant_list(tmp_path / name) == ["rs1", "2:20:G:T"]


def test_variants_that_share_an_id_are_named_by_site():
    table = pd.DataFrame({"variant_id": "rs1", "chrom": 1, "pos": 5, "ref": "A", "alt": ["C", "G"]})
    assert read_variant_list(table) == ["1:5:A:C", "1:5:A:G"]


def test_a_real_pvar_is_a_variant_list(shared):
    names = read_variant_list(shared / "data/shapes/kg_chr22_1000.pvar")
    assert (len(names), names[0]) == (1003, "22:16050075:A:G")  # three sites have two ALTs


def test_a_site_with_two_alt_alleles_and_no_id_names_both(tmp_path):
    rows = ["#CHROM POS ID REF ALT", "1 5 . A C,G", "1 7 rs1 A C,T", "1 9 . G T"]
    (tmp_path / "a.pvar").write_text("\n".join(rows).replace(" ", "\t"))
    assert read_variant_list(tmp_path / "a.pvar") == ["1:5:A:C", "1:5:A:G", "rs1", "1:9:G:T"]
