import shutil
from compression import zstd

import numpy as np
import pgenlib
import pytest

import popstrat_dask as ps
from tests.genotypes.importers.support import (
    ALLELES,
    GT_LINE,
    assert_arrays_equal,
    assert_import_fails,
    import_arrays,
    read_arrays,
    write_vcf,
)
from tests.helpers import draw_random_codes, run_external_program, write_plink

NOT_IN_PLINK = [
    "variant_PR",
    "call_genotype_phased",
    "sample_sex",
    "variant_filter",
    "filter_description",
]


def edit_lines(path, change):
    path.write_text("".join(change(path.read_text().splitlines(keepends=True))))


def test_plink_files_and_their_vcf_produce_equal_stores(kg, kg_from_vcf):
    actual, expected = read_arrays(kg.store.url), read_arrays(kg_from_vcf.store.url)
    assert actual["call_genotype"].shape == (46141, 554, 2)
    assert "sample_family_id" not in actual
    assert_arrays_equal(actual, expected, exclude=NOT_IN_PLINK)


def test_pedigree_is_kept_and_negative_positions_are_skipped(mouse, shared):
    fam = np.loadtxt(shared / "data/mouse/mouse.fam", str, comments=None)
    bim = np.loadtxt(shared / "data/mouse/mouse.bim", str)
    actual = read_arrays(mouse.store.url)
    assert mouse.samples["fid"].tolist() == fam[:, 0].tolist()
    assert (
        actual["sample_paternal_id"].tolist() == np.where(fam[:, 2] == "0", ".", fam[:, 2]).tolist()
    )
    assert actual["sample_sex"].tolist() == fam[:, 4].astype(int).tolist()
    assert mouse.account["sites skipped: negative position"] == 1926
    assert set(actual["variant_id"].tolist()) == set(bim[bim[:, 3].astype(int) >= 0, 1])


def test_calls_equal_those_that_plink_exports(trios, shared, program, tmp_path):
    bfile = shared / "data/trios/trios"
    run_external_program(
        program("plink2"),
        "--bfile",
        bfile,
        "--export",
        "bcf",
        "id-paste=iid",
        "--out",
        tmp_path / "t",
    )
    actual = read_arrays(trios.store.url)
    assert actual["call_genotype_mask"].any()
    parents = ["sample_paternal_id", "sample_maternal_id"]
    assert_arrays_equal(
        actual, import_arrays(tmp_path / "t.bcf", tmp_path / "s"), exclude=NOT_IN_PLINK + parents
    )


def test_tables_with_bom_crlf_and_irregular_whitespace(tmp_path):
    codes = draw_random_codes(0, m=3, n=3)
    bed = write_plink(codes, tmp_path / "a")
    (tmp_path / "a.fam").write_bytes(
        b"\xef\xbb\xbf1 007 0 0 1 -9\r\n2\t007  0 0 F 1.5\r\n\r\n NA 1e5 0 0 x 2"
    )
    (tmp_path / "a.bim").write_text('1\tNA 0 1e+05 C A\n\n1 "x 0.5 7 0 G\n1 . 0 -7 T TA\n')
    for name in ("a", "a.bim", "a.*"):
        actual = import_arrays(tmp_path / name, tmp_path / "s", overwrite=True)
    assert actual["sample_id"].tolist() == ["007", "007", "1e5"]
    assert actual["sample_family_id"].tolist() == ["1", "2", "NA"]
    assert actual["sample_sex"].tolist() == [1, 2, -1]
    assert actual["variant_id"].tolist() == ['"x', "NA"]
    assert actual["variant_position"].tolist() == [7, 100_000]
    assert actual["variant_allele"].tolist() == [["G", "."], ["A", "C"]]
    assert (actual["call_genotype"] == ALLELES[codes[[1, 0]]]).all()
    assert_import_fails(bed, tmp_path, "Only VCF and BCF files have GQ", min_gq=20)


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        (".bim", lambda lines: lines[:-1], "99 variants of its .bim"),
        (".bim", lambda lines: lines + lines[:1], "101 variants of its .bim"),
        (".bim", lambda lines: [*lines[:-1], "1 v99 0 100"], "row 100 has fewer than 6 columns"),
        (".bim", lambda lines: ["chr id cm pos a1 a2\n", *lines], "position 'pos'"),
        (".bim", lambda lines: ["1,v,0,5,A,C\n"] * 100, "Expected the columns"),
        (".bim", lambda lines: ["1 0 100 C A\n", *lines[1:]], "5 fields in line 2, saw 6"),
        (".fam", lambda lines: [*lines[:-1], "0 s 29 0 0 0 -9\n"], "6 fields in line 30, saw 7"),
        (".fam", lambda lines: ["#IID SEX\n", "a\n", "b 1\n"], "row 1 has fewer than 2 columns"),
        (".fam", lambda lines: ["#IID SEX\n"], "no samples"),
        (".bim", lambda lines: [], "0 variants of its .bim"),
        (".fam", lambda lines: lines[:-4], "26 samples of its .fam"),
        (".fam", lambda lines: lines[:-1], "genotypes for more"),
        (".fam", lambda lines: [*lines, "0 new 0 0 0 -9\n"], "only padding"),
        (".fam", lambda lines: [lines[1], *lines[1:]], "share an ID: 's1'"),
        (".fam", lambda lines: [], "no samples"),
    ],
)
def test_tables_that_mismatch_the_bed_are_rejected(tmp_path, suffix, change, cause):
    bed = write_plink(draw_random_codes(1, m=100, n=30), tmp_path / "a")
    edit_lines(bed.with_suffix(suffix), change)
    assert_import_fails(bed, tmp_path, cause)


def test_a_damaged_fileset_is_rejected(tmp_path):
    bed = write_plink(draw_random_codes(1, m=100, n=30), tmp_path / "a")
    data = bed.read_bytes()
    bed.write_bytes(data[:-1])
    assert_import_fails(bed, tmp_path, "truncated")
    bed.write_bytes(b"\x6c\x1b\x00" + data[3:])
    assert_import_fails(bed, tmp_path, "sample-major")
    (tmp_path / "a.fam").unlink()
    assert_import_fails(bed, tmp_path, r"a\.fam is missing")


@pytest.fixture
def pgen_path(shared, tmp_path):
    for suffix in (".pgen", ".pvar", ".psam"):
        shutil.copyfile(shared / f"data/shapes/kg_chr22_1000{suffix}", tmp_path / f"a{suffix}")
    return tmp_path / "a.pgen"


def test_a_phased_multi_allelic_pgen_equals_its_bcf(pgen_path, shared, tmp_path):
    expected = import_arrays(shared / "data/shapes/kg_chr22_1000.bcf", tmp_path / "b")
    pvar = pgen_path.with_suffix(".pvar")
    (tmp_path / "a.pvar.zst").write_bytes(zstd.compress(pvar.read_bytes()))
    pvar.unlink()
    actual = import_arrays(
        tmp_path / "a", tmp_path / "s", chunk_size=3
    )  # most tasks see two alleles only
    assert actual["call_genotype"].max() > 1
    assert_arrays_equal(
        actual, expected, exclude=["region_index", "variant_length", "filter_description"]
    )


def test_a_pgen_of_dosages_stores_its_hard_calls(shared, program, tmp_path):
    pfile = shared / "data/shapes/hail.dosage"
    run_external_program(
        program("plink2"), "--pfile", pfile, "--export", "vcf", "--out", tmp_path / "a"
    )
    actual = import_arrays(pfile, tmp_path / "s")["call_genotype"]
    assert actual.max() == 1
    assert (actual == import_arrays(tmp_path / "a.vcf", tmp_path / "t")["call_genotype"]).all()


def test_a_pgen_may_be_a_bed_with_its_tables(tmp_path):
    codes = draw_random_codes(3, m=20, n=11, missing=0.1)
    write_plink(codes, tmp_path / "a").rename(tmp_path / "a.pgen")
    ps.import_genotypes(tmp_path / "a.bim", tmp_path / "s")
    assert (read_arrays(tmp_path / "s")["call_genotype"] == ALLELES[codes]).all()


@pytest.mark.parametrize(
    ("suffix", "cause"),
    [(".pgen", "truncated"), (".pvar", "999 variants"), (".psam", "2,503 samples")],
)
def test_a_short_file_of_a_pgen_is_rejected(pgen_path, tmp_path, suffix, cause):
    if suffix == ".pgen":
        pgen_path.write_bytes(pgen_path.read_bytes()[:-10])
    else:
        edit_lines(pgen_path.with_suffix(suffix), lambda lines: lines[:-1])
    assert_import_fails(pgen_path, tmp_path, cause)


def test_every_ref_of_a_bim_is_provisional(tmp_path):
    bed = write_plink(draw_random_codes(0, m=3, n=3), tmp_path / "a")
    assert import_arrays(bed, tmp_path / "s")["variant_PR"].tolist() == [True] * 3


@pytest.mark.parametrize(("variant_count", "fraction"), [(9, 0), (9, 1), (2**16 + 11, 0.5)])
def test_provisional_flags_are_read_from_the_pgen(program, tmp_path, variant_count, fraction):
    expected = np.random.default_rng(0).random(variant_count) < fraction
    infos = np.where(expected, "PR", ".")
    records = [f"1 {i + 1} . A C . . {info} GT 0/1 0/0" for i, info in enumerate(infos)]
    header = [GT_LINE, '##INFO=<ID=PR,Number=0,Type=Flag,Description="">']
    vcf = write_vcf(tmp_path / "a.vcf", records, header=header)
    options = "--make-pgen", "pvar-cols=-xheader,-maybeinfo", "--out", tmp_path / "a"
    run_external_program(program("plink2"), "--vcf", vcf, *options)
    assert "INFO" not in (tmp_path / "a.pvar").read_text()
    actual = import_arrays(tmp_path / "a.pgen", tmp_path / "s")["variant_PR"]
    np.testing.assert_array_equal(actual, expected)


def test_provisional_flags_are_read_from_the_pvar(tmp_path):
    with pgenlib.PgenWriter(bytes(tmp_path / "a.pgen"), 2, 4, nonref_flags=None) as writer:
        writer.append_biallelic_batch(np.ones((4, 2), np.int8))
    (tmp_path / "a.psam").write_text("#IID\na\nb\n")
    rows = [f"1 {i} . A C {info}\n" for i, info in enumerate(["PR", "X=PR", "A;PR;B", "PRX"], 1)]
    (tmp_path / "a.pvar").write_text("".join(["#CHROM POS ID REF ALT INFO\n", *rows]))
    actual = import_arrays(tmp_path / "a.pgen", tmp_path / "s")["variant_PR"]
    assert actual.tolist() == [True, False, True, False]


def test_psam_comments_source_ids_and_sex_labels(tmp_path):
    codes = draw_random_codes(3, m=4, n=5)
    write_plink(codes, tmp_path / "a").rename(tmp_path / "a.pgen")
    (tmp_path / "a.psam").write_text(
        '# Exported with "IID and SID\n#SEX is self-reported\n##source=x\n#FID IID SID SEX\n'
        "f a blood M\nf a saliva m\nf a 0 Male\nf b blood female\ng b blood NA\n"
    )
    actual = import_arrays(tmp_path / "a.pgen", tmp_path / "s")
    assert actual["sample_id"].tolist() == ["a_blood", "a_saliva", "a", "b", "b"]
    assert actual["sample_source_id"].tolist() == ["blood", "saliva", ".", "blood", "blood"]
    assert actual["sample_sex"].tolist() == [1, 1, 1, 2, -1]
    np.testing.assert_array_equal(actual["call_genotype"], ALLELES[codes])
    edit_lines(
        tmp_path / "a.psam", lambda lines: [line.replace("saliva", "blood") for line in lines]
    )
    assert_import_fails(tmp_path / "a.pgen", tmp_path, "share an ID: 'f a_blood'")


def test_vcf_pgen_and_bed_store_equivalent_calls(program, tmp_path):
    samples = ["m1", "m2", "f1", "f2"]
    records = [
        "1 10 v1 A C,G . . . GT 0/1 1/2 2/2 ./.",
        "1 20 v2 A * . . . GT 0/1 0/0 1/1 0/0",
        "1 30 v3 A <NON_REF> . . . GT 0/0 0/1 0/0 0/0",
        "1 40 v4 A <*> . . . GT 0/0 0/0 0/1 0/0",
        "1 50 v5 a ct . . . GT 1/1 0/0 0/1 0/0",
        "1 60 v6 A c,*,<NON_REF> . . . GT 0/1 1/2 0/3 2/2",
        "PAR1 70000 v7 A C . . . GT 0/1 1/1 0/0 0/1",
        "X 5000000 v8 A C . . . GT 1 0 0/1 1/1",
        "X 5000010 v9 A C,G . . . GT 2 . 1/2 0/0",
        "Y 5000000 v10 A C . . . GT 1 0 . .",
    ]
    vcf = write_vcf(tmp_path / "a.vcf", records, samples)
    (tmp_path / "sex.psam").write_text("#IID SEX\nm1 1\nm2 1\nf1 2\nf2 2\n")
    options = "--vcf", vcf, "--psam", tmp_path / "sex.psam"
    run_external_program(program("plink2"), *options, "--make-pgen", "--out", tmp_path / "a")
    run_external_program(
        program("plink2"), *options, "--max-alleles", 2, "--make-bed", "--out", tmp_path / "b"
    )
    expected = import_arrays(vcf, tmp_path / "vcf")
    alleles = dict(zip(expected["variant_id"], expected["variant_allele"].tolist(), strict=True))
    assert alleles["v4"][:2] == ["A", "<*>"]
    assert alleles["v6"] == ["A", "c", "*", "<NON_REF>"]
    # PLINK stores a haploid call as a homozygous diploid one.
    genotype = expected["call_genotype"]
    genotype = np.where(genotype == -2, genotype[..., :1], genotype)
    is_biallelic = expected["variant_allele"][:, 2] == ""
    for name, rows in {"a.pgen": slice(None), "b.bed": is_biallelic}.items():
        actual = import_arrays(tmp_path / name, tmp_path / f"{name}.vcz")
        allele_count = actual["variant_allele"].shape[1]
        expected_alleles = expected["variant_allele"][rows, :allele_count]
        np.testing.assert_array_equal(actual["call_genotype"], genotype[rows])
        np.testing.assert_array_equal(actual["variant_allele"], expected_alleles)
        np.testing.assert_array_equal(actual["variant_contig"], expected["variant_contig"][rows])
        assert actual["contig_id"].tolist() == expected["contig_id"].tolist()
        assert actual["sample_sex"].tolist() == [1, 1, 2, 2]
