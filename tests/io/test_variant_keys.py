import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from popstrat_dask.io.variant_keys import KEY_COLUMNS, parse_keys, trim_alleles

TRIMMING_CASES = [
    ((100, "A", "G"), (100, "A", "G")),
    ((100, "a", "gt"), (100, "A", "GT")),
    ((100, "CAT", "TAT"), (100, "C", "T")),
    ((100, "CAT", "CAg"), (102, "T", "G")),
    ((100, "CATAT", "CAT"), (100, "CAT", "C")),
    ((100, "GGCAT", "GGT"), (101, "GCA", "G")),
    ((100, "AAA", "AA"), (100, "AA", "A")),
    ((100, "AC", "GT"), (100, "AC", "GT")),
    ((100, "AC", "<INS:ME:Alu>"), (100, "AC", "<INS:ME:Alu>")),
    ((100, "AC", "AC]chr2:5]"), (100, "AC", "AC]chr2:5]")),
    ((100, "AC", "*"), (100, "AC", "*")),
    ((100, "AC", ""), (100, "AC", "")),
]


@pytest.mark.parametrize("string_type", [pa.string(), pa.large_string()])
@pytest.mark.parametrize("case_count", [0, 2, len(TRIMMING_CASES)])
def test_trim_alleles_returns_minimal_representation(string_type, case_count):
    cases = TRIMMING_CASES[:case_count]
    position = np.array([variant[0] for variant, _ in cases], np.int32)
    ref = pa.array([variant[1] for variant, _ in cases], string_type)
    alt = pa.array([variant[2] for variant, _ in cases], string_type)
    trimmed_position, ref, alt = trim_alleles(position, ref, pa.chunked_array([alt[:1], alt[1:]]))
    actual = list(zip(trimmed_position, ref.to_pylist(), alt.to_pylist(), strict=True))
    assert actual == [expected for _, expected in cases]
    assert (position == 100).all()


CONTIGS = ["chr1", "scaffold_12", "HLA-A*01:01", "chrUn_KI270302v1", "X"]


@given(
    contig=st.integers(0, len(CONTIGS) - 1),
    separators=st.text(":_-/>", min_size=3, max_size=3),
    alleles=st.sampled_from([("A", "G"), ("AT", "A"), ("A", "ATT"), ("AC", "GT")]),
    suffix=st.text("ACGTacgt", max_size=4),
)
def test_parse_keys_ignores_separators_and_padding(contig, separators, alleles, suffix):
    ref, alt = alleles
    first, second, third = separators
    name = f"{CONTIGS[contig]}{first}100{second}{ref}{suffix}{third}{alt}{suffix}"
    keys = parse_keys(pa.array(["rs1", name]), CONTIGS)
    assert keys.index.tolist() == [1]
    assert keys[KEY_COLUMNS].values.tolist() == [[contig, 100, ref, alt]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NC_000001.11:g.100A>G", [[0, 100, "A", "G"]]),
        ("chr1_100_A_G_b38", [[0, 100, "A", "G"]]),
        ("23_100_A_G", [[4, 100, "A", "G"]]),
        ("1:100:A:<INS:ME:ALU>", [[0, 100, "A", "INSMEALU"]]),
        ("1:100:A:A]2:500]", [[0, 100, "A", "A2500"]]),
        ("1-100---G", [[0, 100, "-", "G"]]),
        ("9:100:A:G", [[-1, 100, "A", "G"]]),
        ("1:100:A", []),
        ("1:100-200", []),
    ],
)
def test_parse_keys_special_spellings(name, expected):
    assert parse_keys(pa.array([name]), CONTIGS)[KEY_COLUMNS].values.tolist() == expected
