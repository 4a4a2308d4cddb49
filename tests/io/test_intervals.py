from functools import partial

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import popstrat_dask as ps
from popstrat_dask.exceptions import InputError
from popstrat_dask.io.regions import read_regions

BED12_HEADER = (
    "#chrom chromStart chromEnd name score strand thickStart thickEnd itemRgb "
    "blockCount blockSizes blockStarts"
)


def group_intervals(source):
    regions = read_regions(source)
    intervals = {name: [] for name in regions.names}
    for row in regions.intervals.itertuples():
        intervals[regions.names[row.region]].append((row.start, row.end))
    return intervals


def read_lines(path, lines):
    path.write_text("".join(line.replace(" ", "\t").replace("~", " ") + "\n" for line in lines))
    return group_intervals(path)


@pytest.fixture
def read_bed(tmp_path):
    return partial(read_lines, tmp_path / "regions.bed")


@pytest.fixture
def read_gff(tmp_path):
    return partial(read_lines, tmp_path / "regions.gff")


def format_feature(feature_type, start, end, attributes):
    return f"1 source {feature_type} {start} {end} . + . {attributes}"


@pytest.mark.parametrize("header", [[], [BED12_HEADER]])
def test_bed12_contributes_only_its_blocks(header, read_bed):
    lines = [
        "1 100 500 A 0 + 100 500 255,0,0 3 10,20,100, 0,150,300,",
        "1 900 950 . 0 - 900 950 0 2 5,5 0,45",
        "2 0 4000000 long 0 + 0 0 0 2 100,100 0,3999900",
    ]
    assert read_bed(header + lines) == {
        "A": [(101, 110), (251, 270), (401, 500)],
        "1:901-950": [(901, 905), (946, 950)],
        "long": [(1, 100), (3999901, 4000000)],
    }


def test_twelve_columns_of_other_data_are_not_blocks(read_bed):
    assert read_bed(["1 100 500 A 0 + 1 120 130 7 8 9"]) == {"A": [(101, 500)]}


@pytest.mark.parametrize("blocks", ["2 10,20 0", "2 10,20 0,390"])
def test_inconsistent_blocks_are_rejected(blocks, read_bed):
    with pytest.raises(InputError, match="blockSizes and blockStarts of 'A' at 100-500"):
        read_bed([f"1 100 500 A 0 + 100 500 0 {blocks}"])


@pytest.mark.parametrize(
    "values", ["+ + - .", "0 0 0 0", "1000 1000 1000 1000", "0.5 0.5 2 3", "1 1 -1 -1", "5 9 5 9"]
)
def test_score_or_strand_in_column_four_merges_nothing(values, read_bed):
    starts = range(1000, 5000, 1000)
    lines = [f"1 {s} {s + 9} {value}" for s, value in zip(starts, values.split(), strict=True)]
    assert read_bed(lines) == {f"1:{s + 1}-{s + 9}": [(s + 1, s + 9)] for s in starts}


def test_numeric_gene_ids_merge_their_exons(read_bed):
    lines = ["1 0 5 672", "1 50 55 672", "1 100 105 7157", "1 900 905 7157"]
    assert read_bed(lines) == {"672": [(1, 5), (51, 55)], "7157": [(101, 105), (901, 905)]}


def test_gff3_genes_of_every_type_are_read(read_gff):
    gene_types = ["gene", "ncRNA_gene", "pseudogene", "miRNA_gene", "transposable_element_gene"]
    lines = [format_feature(name, 1, 9, f"ID={name}") for name in gene_types]
    lines += [
        format_feature("V_gene_segment", 1, 9, "ID=gene:G1;Name=IGHV"),
        format_feature("gene", 1, 9, "ID=lacZ;Parent=operon1"),
        format_feature("processed_pseudogene", 1, 5, "ID=transcript:T1;Parent=pseudogene"),
        format_feature("mRNA", 1, 5, "ID=transcript:T2;Parent=gene"),
    ]
    assert read_gff(lines) == {name: [(1, 9)] for name in [*gene_types, "IGHV", "lacZ"]}


@pytest.mark.parametrize("feature_type", ["gene", "transcript", "exon"])
def test_copies_of_a_gene_id_are_separate_regions(feature_type, read_gff):
    lines = [
        format_feature(feature_type, start, start + 9, f'gene_id~"G";~transcript_id~"T{start}";')
        for start in (100, 1000000)
    ]
    assert read_gff(lines) == {
        "G_1:100-109": [(100, 109)],
        "G_1:1000000-1000009": [(1000000, 1000009)],
    }


@pytest.mark.parametrize("attributes", ['gene_id~"G";', 'gene_id~"G";~transcript_id~"T";'])
def test_exons_of_a_long_gene_are_one_region(attributes, read_gff):
    starts = (2400000, 100, 1200000)
    lines = [format_feature("exon", start, start + 9, attributes) for start in starts]
    assert read_gff(lines) == {"G": [(100, 2400009)]}


@given(st.permutations([1, 1_000_000, 3_000_000, 9_000_000, 9_500_000]))
def test_distant_rows_are_split_in_any_order(starts):
    table = pd.DataFrame({"name": "G", "chrom": "1", "start": starts, "end": starts})
    actual = {name: sorted(s for s, _ in rows) for name, rows in group_intervals(table).items()}
    assert actual == {
        "G_1:1-3000000": [1, 1_000_000, 3_000_000],
        "G_1:9000000-9500000": [9_000_000, 9_500_000],
    }


def test_distant_gtf_copies_are_tested_separately(shared, tmp_path):
    directory = shared / "inputs/gtf-far-copies"
    cohort = ps.import_genotypes(directory / "g.vcf", tmp_path / "cohort.vcz")
    model = {"pheno": directory / "pheno.tsv", "trait": "y", "tests": "sum"}
    result = ps.region_tests(cohort, directory / "genes.gtf", **model)
    assert result["region"].tolist() == ["MIRX_chr1:100-200", "MIRX_chr1:9000000-9000100"]
    assert result["n_variants"].sum() == 2


@pytest.mark.parametrize("row_count", [1, 3])
@pytest.mark.parametrize("name", ["A", "A;B", "A|B"])
def test_space_delimited_bed12_is_not_split_within_fields(name, row_count, tmp_path):
    line = f"1 100 500 {name} 0 + 100 500 255,0,0 2 10,100, 0,300,\n"
    (tmp_path / "a.bed").write_text(line * row_count)
    assert group_intervals(tmp_path / "a.bed") == {name: [(101, 110), (401, 500)] * row_count}
    assert set(read_regions(tmp_path / "a.bed").intervals["chrom"]) == {"1"}
