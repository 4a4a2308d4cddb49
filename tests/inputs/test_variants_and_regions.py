"""End-to-end tests of variants and regions, from the input file to the p-values."""

import gzip

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2

import popstrat_dask as ps
from tests.helpers import as_float, build_genotype_dataset, run_popstrat, write_plink
from tests.inputs.files import CALLS, format_codes_as_vcf, format_vcf

IDS = [f"s{i}" for i in range(200)]


def create_calls(*counts, rest="0/0"):
    """Return 200 calls: runs of (call, count) from `counts`, padded with `rest`."""
    leading_calls = [call for call, count in counts for _ in range(count)]
    return leading_calls + [rest] * (200 - len(leading_calls))


@pytest.fixture
def run_regions(run_analysis, small_study):
    def run_tests(store, regions, **options):
        model = {
            "pheno": small_study.table.assign(IID=IDS),
            "trait": "sbp",
            "p_value": "asymptotic",
        }
        return run_analysis("regions", store, regions=regions, **model | options).table

    return run_tests


@pytest.mark.parametrize(
    ("store_contigs", "region_contigs"),
    [(("chr1", "chrX"), ("1", "23")), (("1", "23"), ("chr1", "X"))],
)
def test_contig_names_match(store_contigs, region_contigs, run_regions, import_vcf, small_study):
    store = import_vcf(format_codes_as_vcf(small_study.codes, contigs=store_contigs))
    same, other = (
        run_regions(store, f"{a}:1-99999,{b}:1-99999") for a, b in (store_contigs, region_contigs)
    )
    assert same["p_value"].notna().all()
    assert other["p_value"].tolist() == same["p_value"].tolist()
    with pytest.raises(ps.InputError, match="None of the 1 regions holds"):
        run_regions(store, "2:1-99999")


def test_classes_follow_the_minor_allele_and_integer_counts(run_analysis, import_vcf):
    counts = [3, 4, 19, 20]  # of 400 alleles: just below and exactly 1% and 5%
    records = [
        ("1", 10 * count + flip, ".", "A", "C", "PASS", create_calls(("0/1", count), rest=rest))
        for count in counts
        for flip, rest in enumerate(["0/0", "1/1"])
    ]
    table, _ = run_analysis("variants", import_vcf(format_vcf(records, IDS)))
    assert table["mac"].tolist() == np.repeat(counts, 2).tolist()
    assert table["maf_class"].tolist() == np.repeat(["rare", "low", "low", "common"], 2).tolist()


def test_each_alt_allele_is_tested_as_its_own_variant(run_regions, import_vcf):
    site = ("1", 5, "rs1", "A")
    split = [create_calls(("0/1", 3)), create_calls(("0/0", 2), ("0/1", 3), ("1/1", 1))]
    multiallelic_record = (
        *site,
        "C,G,T",
        "PASS",
        create_calls(("0/1", 2), ("1/2", 1), ("0/2", 2), ("2/2", 1)),
    )
    other_record = ("1", 9, "rs2", "A", "C", "PASS", create_calls(("0/0", 50), ("0/1", 4)))
    biallelic_records = [
        (*site, alt, "PASS", allele_calls) for alt, allele_calls in zip("CG", split, strict=True)
    ]
    actual = run_regions(
        import_vcf(format_vcf([multiallelic_record, other_record], IDS), "one"), "1:1-9"
    )
    expected = run_regions(
        import_vcf(format_vcf([*biallelic_records, other_record], IDS), "two"), "1:1-9"
    )
    assert (set(actual["n_variants"]), set(actual["mac"])) == ({3}, {12})
    assert actual["p_value"].tolist() == pytest.approx(expected["p_value"].tolist())


def test_haploid_calls_are_not_missing(run_analysis, import_vcf):
    males = ("X", 5, ".", "A", "C", "PASS", create_calls(("1", 10), ("0", 90), ("0/1", 5)))
    half = ("1", 5, ".", "A", "C", "PASS", create_calls(("./0", 2), ("0/1", 99)))
    table, _ = run_analysis("variants", import_vcf(format_vcf([half, males], IDS)))
    assert table["call_rate"].tolist() == [0.99, 1]
    assert table["maf"].tolist() == pytest.approx([99 / 398, 15 / 300])  # of called alleles


@pytest.mark.parametrize(("last_contig", "autosome_count"), [("X", 2), ("23", 2), ("29", 3)])
def test_structure_uses_the_autosomes_of_the_species(last_contig, autosome_count, small_study):
    options = {"n_pcs": 2, "prune": False}
    actual = ps.pca(build_genotype_dataset(small_study.codes, ("1", "2", last_contig)), **options)
    expected = ps.pca(build_genotype_dataset(small_study.codes[: 40 * autosome_count]), **options)
    np.testing.assert_allclose(actual["eigenvalue"], expected["eigenvalue"], rtol=1e-4)


def test_variants_without_information_are_dropped_and_counted(
    run_analysis, import_vcf, small_study
):
    codes = small_study.codes.copy()
    codes[:3] = [[0], [1], [3]]
    codes[0, -1] = 1  # in a sample that is not kept
    store, pheno = import_vcf(format_codes_as_vcf(codes)), small_study.table.assign(IID=IDS)[:-1]
    table, summary = run_analysis("gwas", store, pheno=pheno, trait="sbp")
    varying = np.ptp(codes[:, :-1], axis=1) > 0
    assert table["base_pair_location"].tolist() == (100 * (1 + np.flatnonzero(varying))).tolist()
    assert table["p_value"].between(1e-6, 1).all()
    dropped = [int(n) for line, n in summary.items() if line.startswith("variants dropped")]
    assert sum(dropped) == (~varying).sum()
    assert np.isfinite(
        ps.pca(store, n_pcs=3, maf_class="all", keep=pheno)["sample_eigenvector"]
    ).all()


def test_missing_calls_are_filtered_or_mean_imputed(run_regions, import_vcf, small_study):
    codes = np.zeros((2, 200), np.uint8)
    codes[:, ::3], codes[:, 1::7] = 1, 2
    codes[0, 20:30] = codes[1, 20:31] = 3  # 5% and 5.5%
    row = run_regions(
        import_vcf(format_codes_as_vcf(codes)), "1:1-999", maf_class="all", tests="sum"
    ).iloc[0]
    g = as_float(codes[0])
    r = np.corrcoef(np.nan_to_num(g, nan=np.nanmean(g)), small_study.table["sbp"])[0, 1]
    assert row["n_variants"] == 1
    assert row["p_value"] == pytest.approx(chi2.sf(199 * r**2, 1), rel=1e-6)


def test_variants_without_a_unique_id_are_listed_by_site(
    run_analysis, import_vcf, small_study, tmp_path
):
    common = small_study.codes[np.abs(small_study.codes.mean(1) - 1) < 0.8][:12]
    records = [
        ("1", j + 1, [".", "rs1"][j % 2], "A", "C", "PASS", CALLS[row])
        for j, row in enumerate(common)
    ]
    store = import_vcf(format_vcf(records, IDS))
    assert len(run_analysis("variants", store).table) == 12
    run_popstrat("prune", store, "--r2", 0.01, "--out", tmp_path / "p")
    kept = (tmp_path / "p.prune.in").read_text().split()
    table, _ = run_analysis("variants", store, extract=tmp_path / "p.prune.in")
    assert 0 < len(kept) < 12
    assert [f"1:{position}:A:C" for position in table["pos"]] == kept


def test_unsorted_files_without_contig_headers_yield_the_same_p_values(
    run_regions, import_vcf, small_study, tmp_path
):
    text = format_codes_as_vcf(small_study.codes, contigs=("2", "10"))
    header = [line for line in text.splitlines(True) if line[0] == "#" and "contig" not in line]
    for name, contig in (("first", "10"), ("second", "2")):
        lines = [line for line in text.splitlines(True) if line.startswith(f"{contig}\t")]
        (tmp_path / f"{name}.vcf.gz").write_bytes(
            gzip.compress("".join(header + lines[::-1]).encode())
        )
    run_popstrat("import", *sorted(tmp_path.glob("*.vcf.gz")), "--out", tmp_path / "unsorted.vcz")
    regions = "2:1-3000,10:9000-12000"
    pd.testing.assert_frame_equal(
        run_regions(tmp_path / "unsorted.vcz", regions), run_regions(import_vcf(text), regions)
    )


def test_sites_that_failed_their_filter(run_analysis, import_vcf):
    records = [
        ("1", j + 1, ".", "A", "C", status, create_calls(("0/1", 5)))
        for j, status in enumerate(["PASS", "bad", "."])
    ]
    store = import_vcf(format_vcf(records, IDS))
    table, summary = run_analysis("variants", store)
    assert table["pos"].tolist() == [1, 3]
    assert [n for line, n in summary.items() if "dropped" in line and "FILTER" in line] == ["1"]
    assert len(run_analysis("variants", store, keep_failed=True).table) == 3


def test_failed_import_leaves_no_store(small_study, tmp_path):
    text = format_codes_as_vcf(small_study.codes)
    (tmp_path / "cut.vcf.gz").write_bytes(gzip.compress(text.encode())[:-200])
    (tmp_path / "a.vcf").write_text(text)
    (tmp_path / "b.vcf").write_text(
        format_codes_as_vcf(small_study.codes, ["other", *IDS[1:]], ("2",))
    )
    bed = write_plink(small_study.codes, tmp_path / "short")
    bed.with_suffix(".bim").write_text("1 v0 0 100 C A\n")
    for files, cause in [
        (["cut.vcf.gz"], "truncated"),
        (["a.vcf", "b.vcf"], "other"),
        ([bed], ".bim"),
    ]:
        paths = [tmp_path / file for file in files]
        assert cause in run_popstrat("import", *paths, "--out", tmp_path / "a.vcz", status=2).output
        assert not (tmp_path / "a.vcz").exists()


@pytest.mark.parametrize(
    ("name", "line", "shift"),
    [
        ("a.bed", "1\t{0}\t{1}\tR{0}_{1}\n", 1),
        ("a.gtf", '1\tx\tgene\t{0}\t{1}\t.\t+\t.\tgene_id "R{0}_{1}";\n', 0),
        ("a.txt", "chr1:{0}-{1}\n", 0),
    ],
)
def test_region_includes_both_endpoints(name, line, shift, run_regions, import_vcf, tmp_path):
    counts = {99: 1, 100: 2, 200: 4, 201: 8}  # each sum identifies a subset of variants
    records = [
        ("1", position, ".", "A", "C", "PASS", create_calls(("0/1", n)))
        for position, n in counts.items()
    ]
    ends = [(100, 200), (101, 200), (100, 199), (99, 201)]
    (tmp_path / name).write_text("".join(line.format(start - shift, end) for start, end in ends))
    table = run_regions(import_vcf(format_vcf(records, IDS)), tmp_path / name, tests="ssu")
    assert table["mac"].tolist() == [6, 4, 2, 15]


def test_edge_case_regions_each_have_a_result_row(small_study):
    codes = np.zeros((20_004, 200), np.uint8)
    codes[0, :3] = codes[1:4, 5:9] = 1
    codes[np.arange(4, 20_004), np.random.default_rng(0).integers(200, size=20_000)] = 1
    regions = {"none": "1:1-5", "one": "1:100-100", "same": "1:200-400", "huge": "1:500-9999999"}
    model = {
        "pheno": small_study.table.assign(IID=IDS),
        "trait": "status",
        "tests": "ssu,skato,score",
    }
    table = ps.region_tests(build_genotype_dataset(codes), regions, **model).set_index("region")
    assert table["n_variants"].tolist() == np.repeat([0, 1, 3, 20_000], 3).tolist()
    assert table["status"].tolist() == np.repeat(["no_variants", "ok", "ok", "pooled"], 3).tolist()
    assert table.loc["none", "p_value"].isna().all()
    assert table.drop("none")["p_value"].between(0, 1, "right").all()


def test_a_region_named_as_a_formula_stays_text(small_study, tmp_path):
    (tmp_path / "a.bed").write_text("1\t0\t4000\t=SUM(A1)\n")
    small_study.table.to_csv(tmp_path / "a.csv", index=False)
    model = ("--pheno", tmp_path / "a.csv", "--trait", "sbp", "--p-value", "asymptotic")
    run_popstrat(
        "regions",
        small_study.store,
        "--regions",
        tmp_path / "a.bed",
        *model,
        "--out",
        tmp_path / "o",
    )
    assert set(pd.read_csv(tmp_path / "o", sep="\t")["region"]) == {"'=SUM(A1)"}
