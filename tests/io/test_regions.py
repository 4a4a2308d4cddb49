import gzip

import pandas as pd
import pytest

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.regions import read_regions
from popstrat_dask.io.variant_sets import read_weights

BED = "1\t999\t2000\tA\nX\t0\t5\tB\n"
GTF = (
    "#!genome-build GRCh38\n"
    '1\ts\tgene\t1000\t2000\t.\t+\t.\tgene_id "G1"; gene_name "A";\n'
    '1\ts\texon\t1000\t1200\t.\t+\t.\tgene_id "G1"; gene_name "A";\n'
    'X\ts\tgene\t1\t5\t.\t-\t.\tgene_id "B"; note "gene_name Z; more";\n'
)
INTERVALS = {
    "a.bed": BED,
    "spaces.BED": BED.replace("\t", " ").replace("\n", "\r\n"),
    "six_columns.bed": BED.replace("\n", "\t0\t+\n"),
    "header.bed": "#chrom\tstart\tend\tname\n" + BED,
    "comments.bed": "# genes\n" + BED + "#2\t5\t9\tC\n",
    "track.txt": 'browser position chr1:1-9\ntrack name="my genes"\n' + BED,
    "ucsc.tsv": "#chrom\tchromStart\tchromEnd\tname\n" + BED,
    "a.bed.gz": BED,
    "a.gtf": GTF,
    "a.gtf.gz": GTF,
    "spreadsheet.gtf": '1\ts\tgene\t1000\t2000\t.\t+\t.\t"gene_id ""A"";"\n' + GTF.splitlines()[-1],
    "exons_only.gtf": '1\ts\texon\t1500\t2000\t.\t+\t.\tgene_id "A";\n'
    '1\ts\texon\t1000\t1200\t.\t+\t.\tgene_id "A";\nX\ts\tCDS\t1\t5\t.\t+\t0\tgene_id "B";\n',
    "a.gff3": "##gff-version 3\n1\ts\tgene\t1000\t2000\t.\t+\t.\tID=gene:1;Name=%41\n"
    "1\ts\tmRNA\t1000\t1500\t.\t+\t.\tID=t;Parent=gene:1\n"
    "X\ts\tncRNA_gene\t1\t5\t.\t+\t.\tID=B\n##FASTA\n>1\nACGT\n",
    "spans.txt": "1:1,000-2,000 A\n\nB\tX:1-5\n",
    "spans.csv": "name,region\nA,1:1000-2000\nB,X:1-5\n",
    "table.csv": 'Gene,Chr,Start,End\nA,1,"1,000",2e3\nB,X,1,5\n',
    "lead_snps.csv": "gene,chr,start_pos,end_pos,snp\nA,1,1000,2000,rs1\nB,X,1,5,rs2\n",
    "table.txt": "gene chr start end\nA 1 1000 2000\nB X 1 5\n",
}
SET_LIST = "A 1 100 v1,v2,v3\nB 2 50 v4\n"
GROUPS = "A var v1 v2 v3\nA anno lof missense syn\nB var v4\nB anno missense\n"


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, content):
        data = content.encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path / name

    return write_content


def list_intervals(regions):
    return [(regions.names[i], *rest) for i, *rest in regions.intervals.itertuples(index=False)]


def group_members(regions):
    variants_by_region = regions.variants.groupby("region")["variant"].agg(list)
    keys = zip(regions.names, regions.masks, strict=True)
    return {key: variants_by_region.get(i, []) for i, key in enumerate(keys)}


@pytest.mark.parametrize("name", INTERVALS)
def test_every_format_yields_the_same_closed_intervals(name, write_file):
    regions = read_regions(write_file(name, INTERVALS[name]))
    assert list_intervals(regions) == [("A", "1", 1000, 2000), ("B", "X", 1, 5)]
    assert (len(regions), len(regions.variants), regions.account["regions read"]) == (2, 0, 2)


def test_regions_in_memory_and_in_a_workbook(tmp_path):
    frame = pd.DataFrame({"chrom": [1, "X"], "start": [1000, 1], "end": [2000, 5]})
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    texts = ["1:1000-2000", "X:1-5"]
    for source in (frame, tmp_path / "a.xlsx", texts, ",".join(texts), "1:1,000-2,000, X:1-5"):
        assert list_intervals(read_regions(source)) == [
            (texts[0], "1", 1000, 2000),
            (texts[1], "X", 1, 5),
        ]
    for source in (frame.set_axis(["A", "B"]), {"A": texts[0], "B": texts[1]}):
        assert read_regions(source).names == ["A", "B"]


def test_rows_of_one_name_and_chromosome_are_one_region(write_file):
    bed = "1\t0\t5\tA\n1\t20\t30\t.\n1\t10\t15\tA\nX\t0\t5\tP\nY\t0\t5\tP\n"
    assert list_intervals(read_regions(write_file("a.bed", bed))) == [
        ("A", "1", 1, 5),
        ("A", "1", 11, 15),
        ("1:21-30", "1", 21, 30),
        ("P_X", "X", 1, 5),
        ("P_Y", "Y", 1, 5),
    ]


def test_rows_named_na_remain_separate_regions(write_file):
    regions = read_regions(write_file("a.csv", "gene,chrom,start,end\nNA,1,1,5\nNA,1,70,90\n"))
    assert regions.names == ["1:1-5", "1:70-90"]


def test_genes_with_the_same_symbol_remain_separate_regions(write_file):
    line = '1\ts\tgene\t{0}\t{0}\t.\t+\t.\tgene_id "G{0}"; gene_name "Y_RNA";\n'
    regions = read_regions(write_file("a.gtf", line.format(1) + line.format(9)))
    assert regions.names == ["Y_RNA_G1", "Y_RNA_G9"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", BED, "count from 0 or 1"),
        ("a.txt", SET_LIST.replace("100", "100.0"), "integer position in column 3"),
        ("a.txt", "A 1 1000 2000\n", "count from 0 or 1"),
        ("a.csv", "chrom,start,end\n1,0,5\n", "starts before 1"),
        ("a.csv", "chrom,start,end,start\n1,1,5,2\n", "2 columns named 'start'"),
        ("a.bed", "1\t-1\t5\n", "starts before 0"),
        ("a.bed", "1\t9\t5\tA\n", "A 1:9-5 ends before it starts"),
        ("a.bed", "1\t1.5\t5\n", "not an integer"),
        ("a.bed", "1\t1\t1e30\n", "ends past"),
        ("a.bed", "1\t6.62E+07\t66300000\n", "spreadsheet has rounded"),
        ("a.bed", "1\t5\tten\n", "found 'ten'"),
        ("a.bed", "1\t5\n", "not a BED file"),
        ("a.bed", "# nothing\n", "no rows|not a BED file|no region"),
        ("a.gtf", GTF.replace("\t", " "), "Line 2 .* nine"),
        ("a.txt", "1:5-9\n1:5\n", "line 2"),
        ("a.txt", SET_LIST + "C 3 1 v5\nD 3\n", "line 4"),
        ("a.txt", GROUPS.replace(" syn", ""), "'A' has 3 variants, but 2"),
        ("a.txt", GROUPS + "B var v5\n", "each once"),
        ("a.txt", "A var v1\nA weight -1\n", "0 or more"),
        ("a.txt", "A 1 5 A C #DIV/0!\nA 1 9 G T 1\n", "found '#DIV/0!'"),
        ("a.txt", "A 1 5 A C 1 lof\n", "it has 7 columns"),
    ],
)
def test_invalid_file_error_names_the_cause(name, content, message, write_file):
    with pytest.raises(InputError, match=message):
        read_regions(write_file(name, content))


def test_plink_genotypes_are_not_regions(write_file):
    write_file("a.bim", "")
    with pytest.raises(InputError, match="PLINK's genotypes"):
        read_regions(write_file("a.bed", "l\x1b\x01"))


def test_every_set_format_yields_the_same_members(write_file):
    table = pd.DataFrame({"gene": list("ABAA"), "variant_id": ["v1", "v4", "v2", "v3"]})
    for source in (
        write_file("sets", SET_LIST),
        write_file("groups", GROUPS.replace(" ", "\t")),
        write_file("a.csv", table.to_csv(index=False)),
        table,
        {"A": ["v1", "v2", "v3", "v1"], "B": ["v4"]},
    ):
        assert group_members(read_regions(source)) == {
            ("A", ""): ["v1", "v2", "v3"],
            ("B", ""): ["v4"],
        }


SET_FILES = {
    "epacts": "A\t1:5_A/C\t1:9_G/GT\nB\t2:7_C/T\n",
    "skat": "A 1:5:A:C\nB 2:7:C:T\nA 1:9:G:GT\n",
    "skat_quoted": '"A"\t"1:5:A:C"\n"A"\t"1:9:G:GT"\n"B"\t"2:7:C:T"\n',
    "skat_header": "SetID SNP_ID\nA 1:5:A:C\nB 2:7:C:T\nA 1:9:G:GT\n",
    "gmmat": "A\t1\t5\tA\tC\t1\nA\t1\t9\tG\tGT\t1\nB\t2\t7\tC\tT\t1\n",
    "gmmat_csv": "A,1,5,A,C,1\nA,1,9,G,GT,1\nB,2,7,C,T,1\n",
    "gmmat_without_weights": "A 1 5 A C\nA 1 9 G GT\nB 2 7 C T\n",
}


@pytest.mark.parametrize("name", SET_FILES)
def test_group_files_of_other_programs(name, write_file):
    regions = read_regions(write_file(name, SET_FILES[name]))
    regions.variants["variant"] = regions.variants["variant"].str.replace("[_/]", ":", regex=True)
    assert group_members(regions) == {("A", ""): ["1:5:A:C", "1:9:G:GT"], ("B", ""): ["2:7:C:T"]}
    assert regions.variants["weight"].isna().all()


def test_rvtests_set_is_one_region_across_chromosomes(write_file):
    single_intervals = "".join(f"S{index} 3:1-5\n" for index in range(6))
    regions = read_regions(write_file("sets", single_intervals + "A\t1:100-150,2:190-250\n"))
    assert list_intervals(regions)[5:] == [
        ("S5", "3", 1, 5),
        ("A", "1", 100, 150),
        ("A", "2", 190, 250),
    ]
    with pytest.raises(InputError, match="line 7"):
        read_regions(write_file("sets", single_intervals + "A 1:1-5,2:9-x\n"))


@pytest.mark.parametrize("set_name", ["79501", "7", "X", "MT", "chr1_enhancer", "track", "snp"])
@pytest.mark.parametrize("variants", ["rs1", "v1,v2", "1:100:A:G"])
def test_regenie_set_list_accepts_any_set_name(set_name, variants, write_file):
    regions = read_regions(write_file("sets", f"{set_name} 1 100 {variants}\n"))
    assert group_members(regions) == {(set_name, ""): variants.split(",")}


@pytest.mark.parametrize(
    "middle", ["{}", "domain {}", "{} 0.5", "{} 1 20", "{} n/a", "3 {} 0.5", "x&{},y"]
)
@pytest.mark.parametrize(("lof", "missense"), [("lof", "missense"), ("7", "8")])
def test_regenie_masks(middle, lof, missense, write_file):
    rows = [("v1 A", lof), ("v2 A", missense), ("v4 B", missense), ("v3 B", lof)]
    regions = read_regions(
        write_file("sets", SET_LIST),
        annotations=write_file(
            "anno", "".join(f"{key} {middle.format(label)}\n" for key, label in rows)
        ),
        masks=write_file("masks", f"M1 {lof.upper()}\n, ,\nM2 {lof},{missense}\n"),
    )
    assert group_members(regions) == {
        ("A", "M1"): ["v1"],
        ("A", "M2"): ["v1", "v2"],
        ("B", "M1"): [],
        ("B", "M2"): ["v4"],
    }
    assert regions.account["variants of sets with no annotation"] == 1


def test_ambiguous_numeric_annotation_column_needs_a_header(write_file):
    sets, rows = write_file("sets", SET_LIST), "v1 A 1 2\nv2 A 2 1\n"
    with pytest.raises(InputError, match="Columns 3 and 4"):
        read_regions(sets, annotations=write_file("anno", rows), masks="1")
    annotations = write_file("anno", "variant_id set domain annotation\n" + rows)
    assert group_members(read_regions(sets, annotations=annotations, masks="1"))["A", "1"] == ["v2"]


@pytest.mark.parametrize("separator", "&,;|+")
def test_annotation_may_list_consequences(separator, write_file):
    consequences = f"splice{separator}missense"
    groups = write_file("groups", GROUPS.replace("lof", consequences))
    annotations = write_file("anno", f"rs1 A {consequences}\nrs2 A missense{separator}nmd\n")
    assert group_members(read_regions(groups, masks="missense"))["A", "missense"] == ["v1", "v2"]
    regions = read_regions({"A": ["rs1", "rs2"]}, annotations=annotations, masks="splice,missense")
    assert list(group_members(regions).values()) == [["rs1"], ["rs1", "rs2"]]


def test_saige_masks_and_weights(write_file):
    groups = write_file("groups", GROUPS + "B weight 4\nA weight 1 2.5 3\n")
    regions = read_regions(groups, masks="lof,missense;lof")
    assert regions.masks == ["lof", "missense;lof"] * 2
    assert regions.variants.values.tolist() == [
        [0, "v1", 1],
        [1, "v1", 1],
        [1, "v2", 2.5],
        [3, "v4", 4],
    ]


def test_inapplicable_masks_are_rejected(write_file):
    for source, options, message in [
        (
            write_file("groups", GROUPS),
            {"masks": "lof;misense"},
            "'misense'.*are 'lof', 'missense'",
        ),
        (write_file("sets", SET_LIST), {"masks": "lof"}, "Pass annotations"),
        (
            write_file("sets", SET_LIST),
            {"annotations": write_file("anno", "v1 A lof\n")},
            "need masks",
        ),
        ("1:1-5", {"masks": "lof"}, "sets of variants"),
    ]:
        with pytest.raises(InputError, match=message):
            read_regions(source, **options)


def test_every_weight_format_yields_the_same_weights(write_file):
    expected = {"1:5:A:C": 0.5, "1:9:G:T": 2}
    for source in (
        write_file("a.txt", "1:5:A:C 0.5\n1:9:G:T 2\n"),
        write_file("a.csv", "SNP;CADD\n1:5:A:C;0,5\n1:9:G:T;2\n"),
        write_file("a.tsv", "chrom pos ref alt weight\n1 5 A C .5\n1 9 G T 2\n"),
        write_file("anno", "1:5:A:C A lof 0.5\n1:9:G:T A syn 2\n1:9:G:T B lof,splice 2\n"),
        pd.Series(expected),
        expected,
    ):
        assert read_weights(source).to_dict() == expected
    for content, message in [("a 1\na 2\n", "different weights to 'a'"), ("a NA\n", "0 or more")]:
        with pytest.raises(InputError, match=message):
            read_weights(write_file("bad.txt", content))


@pytest.mark.parametrize("delimiter", "\t, ")
@pytest.mark.parametrize("fields", ["|C|1", "AT||0.5", "||0.5", "|C", "A|", ".|C|1", "A|.|1"])
def test_gmmat_group_file_with_empty_allele_column_is_rejected(fields, delimiter, write_file):
    content = f"A|1|5|{fields}\nB|2|7|{fields}\n".replace("|", delimiter)
    with pytest.raises(InputError, match="GMMAT's group file with an empty REF or ALT"):
        read_regions(write_file("groups", content))


def test_semicolon_delimited_set_list_keeps_set_names_and_id_lists(write_file):
    path = write_file("sets", 'A;1;100;rs1,rs2\nB;2;50;"rs3;rs4,rs5"\n')
    assert group_members(read_regions(path)) == {
        ("A", ""): ["rs1", "rs2"],
        ("B", ""): ["rs3;rs4", "rs5"],
    }
