import bz2
import gzip
import os
import subprocess
import sys
import zipfile

import fsspec
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from popstrat_dask.exceptions import InputError
from popstrat_dask.io import text
from popstrat_dask.io.delimited import parse_table
from popstrat_dask.io.samples import read_sample_table
from popstrat_dask.io.tables import get_column, read_table
from popstrat_dask.io.values import parse_column
from tests.http_server import serve_directory, sign_url

CLEAN = "IID\ttown\tbmi\n007\tGenève\t21.5\n1e5\tBern\t-0.25\nNA\tBern\t30\n"
CSV, SPACED = CLEAN.replace("\t", ","), CLEAN.replace("\t", " ")
FILE_CONTENTS = {
    "clean.tsv": CLEAN,
    "commas.csv": CSV,
    "commas_named_as_tabs.tsv": CSV,
    "spaces.txt": SPACED,
    "aligned.txt": "  " + CLEAN.replace("\t", "   ").replace("\n", " \n  "),
    "tabs_and_spaces.txt": CLEAN.replace("\t", " ", 3),
    "space_after_comma.csv": CSV.replace(",", ", ").replace("Bern", '"Bern"'),
    "semicolons.csv": CLEAN.replace("\t", ";").replace(".", ","),
    "decimal_commas.tsv": CLEAN.replace(".", ","),
    "decimal_commas.txt": SPACED.replace(".", ","),
    "crlf.tsv": CLEAN.replace("\n", "\r\n"),
    "cr.tsv": CLEAN.replace("\n", "\r"),
    "no_last_newline.tsv": CLEAN[:-1],
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.txt": CLEAN.encode("utf-16"),
    "windows.csv": CSV.encode("cp1252"),
    "minus_sign.tsv": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "empty_rows.csv": "\n" + CSV.replace("\n", "\n\n", 2) + ",,\n  \n",
    "title.csv": "Sample list, March 2024\n\n" + CSV,
    "padded_title.csv": "Sample,,\n,,\n" + CSV,
    "title_as_wide.txt": "Our sample table\n" + SPACED,
    "excel_hint.csv": "sep=,\n" + CSV,
    "comments.tsv": "## made by a script\n# on Monday\n#" + CLEAN + "# the end\n",
    "many_comments.tsv": "##contig=<ID=1,length=5>\n" * 100 + CLEAN,
    "trailing_separator.csv": CSV.replace("\n", ",\n"),
    "one_trailing_tab.tsv": CLEAN.replace("30\n", "30\t\n"),
    "quoted.csv": "".join('"' + line.replace("\t", '","') + '"\n' for line in CLEAN.splitlines()),
    "r_row_names.txt": '"town" "bmi"\n"007" "Genève" 21.5\n"1e5" "Bern" -0.25\n"NA" "Bern" 30\n',
    "r_row_numbers.txt": SPACED.replace("\n", "\n9 ", 3),
    "pandas_index.csv": CSV.removeprefix("IID"),
    "lower.tsv": CLEAN.replace("IID", "iid"),
    "sample.tsv": CLEAN.replace("IID", "sample"),
    "sample_id.csv": CSV.replace("IID", "Sample ID"),
    "zipped.tsv.gz": gzip.compress(CLEAN.encode()),
    "zipped.TSV.BGZ": gzip.compress(CLEAN.encode()),
    "zipped.csv.bz2": bz2.compress(CSV.encode()),
}


def write_file(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def assert_equals_clean_table(source):
    table = read_sample_table(source)
    assert list(table.columns) == ["iid", "town", "bmi"]
    assert table["iid"].tolist() == ["007", "1e5", "NA"]
    assert table["town"].tolist() == ["Genève", "Bern", "Bern"]
    assert parse_column(table["bmi"], table).require_numbers().tolist() == [21.5, -0.25, 30]


@pytest.fixture
def clean_frame():
    return parse_table(CLEAN, "clean").astype({"bmi": float})


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_every_file_variant_equals_the_clean_table(name, tmp_path):
    assert_equals_clean_table(write_file(tmp_path / name, FILE_CONTENTS[name]))


def test_frames_with_ids_in_a_column_or_the_index(clean_frame):
    before = clean_frame.copy()
    for source in (
        clean_frame,
        clean_frame.set_index("IID"),
        clean_frame.set_index("IID").rename_axis(None),
    ):
        assert_equals_clean_table(source)
    pd.testing.assert_frame_equal(clean_frame, before)


def test_workbook_with_a_title_and_notes(clean_frame, tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as workbook:
        pd.DataFrame([["Measured in May"]]).to_excel(workbook, sheet_name="notes", index=False)
        clean_frame.to_excel(workbook, sheet_name="data", index=False, startrow=2, startcol=1)
        workbook.sheets["data"]["B1"] = "Phenotypes"
    assert_equals_clean_table(tmp_path / "a.xlsx")


def test_workbook_with_two_tables_is_ambiguous(clean_frame, tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as workbook:
        for sheet in ("2023", "2024"):
            clean_frame.to_excel(workbook, sheet_name=sheet, index=False)
    with pytest.raises(InputError, match="2 sheets with data: '2023', '2024'"):
        read_sample_table(tmp_path / "a.xlsx")


def test_url_and_pipe():
    fsspec.filesystem("memory").pipe("/tables/a.tsv.gz", gzip.compress(CLEAN.encode()))
    assert_equals_clean_table("memory://tables/a.tsv.gz")
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "wb") as pipe:
        pipe.write(CLEAN.encode())
    assert_equals_clean_table(f"/dev/fd/{read_descriptor}")
    os.close(read_descriptor)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "", "is empty"),
        ("a.tsv", "IID\tbmi\n", "no rows of data"),
        (
            "a.tsv",
            CLEAN + "x\t22\n" + "y\tBern\t1\n",
            "Line 5 .* has 2 fields where the table has 3",
        ),
        ("a.tsv", CLEAN + "x\tBe", "Line 5"),
        ("a.txt", SPACED + "x New York 22\n", "Line 5 .* has 4 fields"),
        ("a.csv", CSV + "x,Bern,22,5\n", "Line 5 .* has 4 fields"),
        ("a.csv", CSV.replace("Bern", '"Bern'), "quote"),
        ("a.csv", CSV.replace("-0.25", '"-0.25'), "quote"),
        ("a.csv", "sample,sample_id,y\na,b,1\n", "any of 'sample', 'sample_id'"),
        ("a.tsv", gzip.compress(CLEAN.encode()), "not a text file"),
        ("a.tsv.gz", gzip.compress(CLEAN.encode())[:-12], "Cannot read"),
        pytest.param("a.csv", "a," * 100_000 + "b", "the limit is 100000", id="wide"),
        ("a.tsv.zst", CLEAN, "Cannot read"),
        ("a.xlsx", CLEAN, "not an .xlsx workbook"),
    ],
)
def test_malformed_file_error_names_the_cause(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_sample_table(write_file(tmp_path / name, content))


def test_missing_file_directory_and_wrong_type_are_rejected(tmp_path):
    for source, message in [(tmp_path / "no", "no file"), (tmp_path, "directory"), (3, "got int")]:
        with pytest.raises(InputError, match=message):
            read_table(source)


@pytest.mark.parametrize("ranges", ["supported", "ignored", "declined", "no length"])
def test_signed_urls_are_read_by_the_suffix_before_the_query(tmp_path, ranges):
    expected = read_table(write_file(tmp_path / "a.tsv", CLEAN))
    write_file(tmp_path / "a.tsv.gz", gzip.compress(CLEAN.encode()))
    expected.to_excel(tmp_path / "a.xlsx", index=False)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.tsv", CLEAN)
    with serve_directory(tmp_path, ranges=ranges, secret="hunter2") as server:
        for name in "a.tsv", "a.tsv.gz", "a.xlsx", "a.zip":
            table = read_table(sign_url(server, name))
            pd.testing.assert_frame_equal(table, expected)
            assert table.attrs["source"] == f"{server.url}/{name}?***"
        assert text.get_format_suffix(sign_url(server, "genes.BED.gz")) == ".bed"


def test_interrupted_download_is_rejected(tmp_path):
    write_file(tmp_path / "a.tsv", CLEAN)
    with serve_directory(tmp_path) as server:
        server.interrupted_files = {"a.tsv"}
        with pytest.raises(InputError, match="Cannot read"):
            read_table(f"{server.url}/a.tsv")


# Reads each file in a process whose address space is limited to 2 GiB more than it uses.
READ_WITH_MEMORY_LIMIT = """
import resource, sys, psutil
from popstrat_dask.exceptions import InputError
from popstrat_dask.io.tables import read_table
limit = psutil.Process().memory_info().vms + 2**31
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for path in sys.argv[1:]:
    try:
        read_table(path)
    except InputError as error:
        print(error)
"""


def test_table_that_exceeds_the_memory_limit_is_rejected(tmp_path):
    with open(tmp_path / "plain.tsv", "wb") as file:
        file.truncate(3 * 2**30)
    gzip_member = gzip.compress(b"0\t1\t2\t0\n" * 2**21, 1)  # 16 MiB
    (tmp_path / "large.tsv.gz").write_bytes(gzip_member * 576)
    (tmp_path / "many_cells.tsv.gz").write_bytes(gzip_member * 16)
    paths = [tmp_path / name for name in ("plain.tsv", "large.tsv.gz", "many_cells.tsv.gz")]
    command = [sys.executable, "-c", READ_WITH_MEMORY_LIMIT, *paths]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for path, message in zip(paths, result.stdout.splitlines(), strict=True):
        assert str(path) in message
        assert "of memory" in message


def test_size_limit_applies_after_decompression(tmp_path):
    path = write_file(tmp_path / "a.tsv.gz", gzip.compress(CLEAN.encode() * 100))
    assert path.stat().st_size < 1000
    with pytest.raises(InputError, match="over the limit"):
        text.read_bytes(path, max_bytes=1000)


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        ("\t", ["1.012", "2.500"], [1.012, 2.5]),
        ("\t", ["1.012", "907", "3.25"], [1.012, 907, 3.25]),
        ("\t", ["1,012", "0,125"], [1.012, 0.125]),
        (";", ["1,012", "2,500"], [1.012, 2.5]),
        (";", ["1.5", "2"], [1.5, 2]),
        (";", ["1,5E-03", "+2"], [0.0015, 2]),
        ("\t", ["1,012", "907"], "thousands"),
        ("\t", ["1.012", "907"], "thousands"),
        (";", ["1.012", "2.500"], "thousands"),
        (";", ["1.5", "2,5"], "one decimal mark"),
        ("\t", ["1,200.5", "3"], "found '1,200.5'"),
        ("\t", ["1", "#DIV/0!"], r"found '#DIV/0!' \(first in row 2"),
        ("\t", ["1", "Inf"], "infinite"),
        ("\t", ["NA", "-Inf"], "infinite"),
    ],
)
def test_decimal_marks_are_never_guessed(delimiter, cells, expected):
    table = parse_table("".join(f"a{delimiter}{cell}\n" for cell in ["x", *cells]), "a")
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            parse_column(table["x"], table).require_numbers()
    else:
        assert parse_column(table["x"], table).require_numbers().tolist() == expected


@given(
    st.lists(st.text('ab1,; "é', max_size=6).map(str.strip), min_size=2, max_size=12),
    st.sampled_from("\t,;"),
)
def test_text_written_by_pandas_round_trips(notes, delimiter):
    expected = pd.DataFrame({"IID": [f"s{i}" for i in range(len(notes))], "note": notes, "y": "1"})
    table = parse_table(expected.to_csv(sep=delimiter, index=False), "a", ["iid"])
    assert table.to_dict("list") == expected.to_dict("list")


def test_header_may_have_trailing_delimiters(tmp_path):
    (tmp_path / "a.panel").write_text("sample\tpop\tsex\t\t\nA\tGBR\tmale\nB\tYRI\tfemale\n")
    assert read_sample_table(tmp_path / "a.panel")["pop"].tolist() == ["GBR", "YRI"]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("Sample a 1\nSample b 2\nSample c 1\n", ["iid", "fid", "PHENO1"]),
        ("FID IID\nSample a\nSample b\nSample c\n", ["iid", "fid"]),
        ("IID,role\na,subject\nb,parent\nc,parent\n", ["iid", "role"]),
    ],
)
def test_value_equal_to_a_header_key_is_data(content, columns, tmp_path):
    table = read_sample_table(write_file(tmp_path / "a.txt", content))
    assert (list(table.columns), table["iid"].tolist()) == (columns, ["a", "b", "c"])


def test_unrecognised_id_column_error_names_the_cause(tmp_path):
    table = read_sample_table(write_file(tmp_path / "a.tsv", CLEAN.replace("IID", "Name")))
    with pytest.raises(InputError, match="name the sample IDs IID"):
        get_column(table, "bmi")


def test_zip_archive_must_contain_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, content in {"d/": "", "__MACOSX/d/._a.tsv": "x", "d/a.tsv": CLEAN}.items():
            archive.writestr(name, content)
    assert_equals_clean_table(tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("b.tsv", CLEAN)
    with pytest.raises(InputError, match=r"got 'd/a.tsv', 'b.tsv'"):
        read_table(tmp_path / "a.zip")
