"""Ploidy follows sex, the formats of one cohort agree, and autosomes are never guessed."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import popstrat_dask as ps
from tests.genotypes.records import FILL, MISSING, Record, make_traits, write_bed, write_vcf
from tests.helpers import (
    build_genotype_dataset,
    draw_random_codes,
    run_external_program,
    write_plink,
)

N = 120
SEX = np.where(np.arange(N) % 5 < 2, 1, 2)
IS_MALE = SEX == 1
TRAITS = make_traits(N).assign(is_male=IS_MALE * 1)
TRAITS["y"] += 2 * IS_MALE
GENES = {"auto": "1:1-9000000", "par": "X:1-2000000", "x": "chrX:1-9000000", "y": "Y:1-9000000"}
PLINK_CODES = {"X": "23", "Y": "24", "XY": "25", "MT": "26"}


def draw_records(seed, par_contig="X"):
    """Draw sites with up to three ALT alleles, any of which may be the major one."""
    rng, records = np.random.default_rng(seed), []
    for chrom, start in [("1", 10**6), ("PAR", 10**6), ("X", 5 * 10**6), ("Y", 10**6), ("MT", 1)]:
        for offset in range(8):
            allele_count = rng.integers(2, 5)
            frequencies = rng.permutation([0.8, *rng.dirichlet([2] * (allele_count - 1)) * 0.2])
            calls = rng.choice(allele_count, (N, 2), p=frequencies).astype(np.int8)
            calls[rng.random(N) < 0.01] = MISSING
            calls[IS_MALE & (chrom == "X") | (chrom in ("Y", "MT")), 1] = FILL
            calls[~IS_MALE & (chrom == "Y"), 0] = MISSING
            contig = par_contig if chrom == "PAR" else chrom
            records.append(
                Record(contig, start + offset, "A", list("CGT")[: allele_count - 1], calls)
            )
    return records


def analyse(cohort, keep):
    options = {"pheno": TRAITS, "keep": keep}
    tests = {"tests": "sum,skat", "p_value": "asymptotic", "maf_class": "all"}
    variants = ps.variants(cohort, keep=keep).drop(columns=["variant_id", "chrom"])
    scan = ps.gwas(cohort, trait="y", **options)
    order = ["base_pair_location", "chromosome", "effect_allele"]
    return [
        variants.sort_values(list(variants.columns), ignore_index=True),
        scan.astype({"chromosome": str}).sort_values(order, ignore_index=True),
        ps.region_tests(cohort, GENES, trait="status", **tests, **options).drop(columns="chrom"),
    ]


@settings(max_examples=4)
@given(seed=st.integers(0, 999), is_subset=st.booleans())
def test_every_format_of_a_cohort_gives_the_same_results(
    tmp_path_factory, program, seed, is_subset
):
    directory = tmp_path_factory.mktemp("formats")
    records, split_records = draw_records(seed), draw_records(seed, "XY")
    vcf = write_vcf(records, directory / "haploid.vcf")
    sex_table = pd.DataFrame({"#IID": TRAITS["IID"], "SEX": SEX})
    sex_table.to_csv(directory / "sex.txt", sep="\t", index=False)
    run_external_program(
        *[program("plink2"), "--vcf", vcf, "--update-sex", directory / "sex.txt"],
        *["--split-par", "b38", "--make-pgen", "--out", directory / "split"],
    )
    files = [
        write_bed(records, directory / "unsplit", SEX),
        write_bed(split_records, directory / "numbered", SEX, PLINK_CODES),
        directory / "split.pgen",
    ]
    keep = TRAITS["IID"][7 * is_subset :].tolist()
    expected = analyse(ps.import_genotypes(vcf, directory / "vcf.vcz"), keep)
    for file in files:
        actual = analyse(ps.import_genotypes(file, file.with_suffix(".vcz")), keep)
        for actual_table, expected_table in zip(actual, expected, strict=True):
            assert_frame_equal(actual_table, expected_table, rtol=1e-6, obj=file.name)


@pytest.fixture(scope="module")
def records():
    return draw_records(1, "XY")


@pytest.fixture(scope="module")
def cohort(records, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sex")
    return ps.import_genotypes(write_bed(records, directory / "a", SEX), directory / "a.vcz")


def count_reference_alleles(record, samples=slice(None)):
    """Count every allele but the major one, from the calls at their true ploidy."""
    major = np.bincount(record.calls[record.calls >= 0]).argmax()
    calls = record.calls[samples]
    return int(((calls >= 0) & (calls != major)).sum())


def test_mac_is_the_same_in_every_output(records, cohort):
    on_x = [record for record in records if record.chrom in ("X", "XY")]
    expected = sum(map(count_reference_alleles, on_x))
    expected_in_cases = sum(count_reference_alleles(r, TRAITS["status"] == 1) for r in on_x)
    options = {"pheno": TRAITS, "trait": "status", "chrom": "X", "maf_class": "all"}
    region = ps.region_tests(cohort, GENES["x"], tests="sum", p_value="asymptotic", **options)
    drivers = ps.region_variants(cohort, GENES["x"], test="sum", **options)
    for table in (ps.variants(cohort, chrom="X"), ps.gwas(cohort, **options), region, drivers):
        assert table["mac"].sum() == expected
    assert region["mac_cases"].sum() == drivers["mac_cases"].sum() == expected_in_cases
    assert region.loc[0, ["chrom", "start", "end"]].tolist() == ["X", 10**6, 5 * 10**6 + 7]


def test_pseudoautosomal_variants_belong_to_x_and_are_diploid(cohort):
    table = ps.variants(cohort, chrom="X")
    assert set(table["chrom"]) == {"X"}
    is_par = table["pos"] < 2 * 10**6
    assert table["allele_count"][is_par].max() == 2 * N
    assert table["allele_count"][~is_par].max() == 2 * N - IS_MALE.sum()
    assert len(ps.variants(cohort, chrom="XY")) == is_par.sum()


@pytest.mark.parametrize("female_call", [MISSING, 0])
def test_y_is_analysed_in_males_alone(records, tmp_path, female_call):
    calls = np.zeros((N, 2), np.int8)
    calls[~IS_MALE] = female_call
    calls[np.flatnonzero(IS_MALE)[:9]] = 1
    calls[np.flatnonzero(IS_MALE)[-1]] = MISSING
    bed = write_bed([Record("Y", 5, "A", ["C"], calls)], tmp_path / "y", SEX)
    cohort, called = ps.import_genotypes(bed, tmp_path / "y.vcz"), IS_MALE.sum() - 1
    row = ps.variants(cohort).iloc[0]
    assert row[["mac", "allele_count", "call_rate"]].tolist() == [9, called, called / (called + 1)]
    assert ps.gwas(cohort, pheno=TRAITS, trait="y")["n"].tolist() == [called]


def test_scan_adjusts_for_sex_on_x_alone(records, cohort):
    scan = ps.gwas(cohort, pheno=TRAITS, trait="y").astype({"chromosome": str})
    assert scan.attrs["account"]["tests on X"] == "adjusted for sex"
    checked = set()
    for record in records:
        if record.chrom in ("1", "X") and len(record.alts) == 1:
            calls = np.where(record.calls == FILL, record.calls[:, :1], record.calls)
            columns = [calls.sum(axis=1), np.ones(N), IS_MALE][: 2 + (record.chrom == "X")]
            is_called = calls[:, 0] != MISSING
            fit = sm.OLS(TRAITS["y"].to_numpy()[is_called], np.column_stack(columns)[is_called])
            chromosome = PLINK_CODES.get(record.chrom, "1")
            row = (
                scan.set_index(["chromosome", "base_pair_location"])
                .sort_index()
                .loc[[(chromosome, record.position)]]
            )
            assert_allclose(row["p_value"], fit.fit().pvalues[0], rtol=1e-4)
            checked.add(record.chrom)
    assert checked == {"1", "X"}


@pytest.mark.parametrize("with_kinship", [False, True])
def test_regions_adjust_for_sex_on_x_alone(cohort, with_kinship):
    options = {"pheno": TRAITS, "trait": "y", "tests": "skat", "p_value": "asymptotic"}
    if with_kinship:
        options["kinship"] = ps.kinship(build_genotype_dataset(draw_random_codes(0, 500, N)))
    default, adjusted = (
        ps.region_tests(cohort, GENES, maf_class="all", covariates=covariates, **options).set_index(
            "region"
        )["p_value"]
        for covariates in (None, "is_male")
    )
    assert_allclose(default[["par", "x"]], adjusted[["par", "x"]], rtol=1e-6)
    assert abs(np.log(default["auto"] / adjusted["auto"])) > 1e-3


def test_disease_of_one_sex_is_tested_on_x_within_that_sex(cohort):
    pheno = TRAITS.assign(status=TRAITS["status"] * IS_MALE)
    options = {"pheno": pheno, "trait": "status", "chrom": "X", "maf_class": "all"}
    tests = {"tests": "sum", "p_value": "asymptotic"}
    males = TRAITS["IID"][IS_MALE].tolist()
    actual = ps.region_tests(cohort, GENES["x"], **tests, **options)
    expected = ps.region_tests(cohort, GENES["x"], keep=males, max_missing=1, **tests, **options)
    assert_allclose(actual["p_value"], expected["p_value"], rtol=1e-6)
    key = ["base_pair_location", "effect_allele"]
    actual, expected = (ps.gwas(cohort, keep=keep, **options) for keep in (None, males))
    both = actual.merge(expected.query("mac >= 10"), on=key)
    assert len(both) > 3
    assert_allclose(both["p_value_x"], both["p_value_y"], rtol=1e-4)


def count_pca_variants(cohort, **options):
    pcs = ps.pca(cohort, n_pcs=2, prune=False, maf_class="all", **options)
    names = pcs["contig_id"].values[pcs["variant_contig"].values]
    return pd.Series(names).value_counts().to_dict()


SHEEP = [str(number) for number in range(1, 27)]
COMMON_CODES = np.random.default_rng(0).binomial(2, 0.3, (104, N)).astype(np.uint8)


@pytest.mark.parametrize(
    ("contigs", "autosomes"), [(SHEEP, "1-26"), (["1", "LG2"], "1,LG2"), (SHEEP, ["1-22"])]
)
def test_ambiguous_names_need_the_autosomes(contigs, autosomes):
    cohort = build_genotype_dataset(COMMON_CODES, contigs)
    for options in ({}, {"chrom": contigs}):
        with pytest.raises(ps.InputError, match="--autosomes"):
            count_pca_variants(cohort, **options)
    expected = contigs[:22] if autosomes == ["1-22"] else contigs
    assert set(count_pca_variants(cohort, autosomes=autosomes)) == set(expected)
    assert len(ps.variants(cohort)) == len(COMMON_CODES)


def test_ambiguous_contigs_that_are_not_selected_need_no_list():
    cohort = build_genotype_dataset(np.tile(COMMON_CODES, (4, 1)), SHEEP)
    assert set(count_pca_variants(cohort, chrom="1-22")) == set(SHEEP[:22])
    assert ps.pca(cohort, n_pcs=2, chrom="1-22").sizes["samples"] == N


def test_chromosome_23_beside_mt_is_no_autosome():
    assert set(
        count_pca_variants(build_genotype_dataset(COMMON_CODES, ["1", "22", "23", "MT"]))
    ) == {"1", "22"}


@pytest.mark.parametrize("is_human", [False, True])
def test_calls_of_males_show_whether_23_is_x(tmp_path, is_human):
    codes = COMMON_CODES.copy()
    if is_human:
        codes[88:92, IS_MALE] = codes[88:92, IS_MALE] // 2 * 2
    bed = write_plink(codes, tmp_path / "a", SHEEP)
    bed.with_suffix(".fam").write_text("".join(f"0 s{i} 0 0 {SEX[i]} -9\n" for i in range(N)))
    cohort = ps.import_genotypes(bed, tmp_path / "a.vcz")
    assert set(count_pca_variants(cohort)) == set(SHEEP[:22] if is_human else SHEEP)


def test_shared_cases(shared, tmp_path):
    def open_case(name, file):
        return ps.import_genotypes(shared / "inputs" / name / file, tmp_path / f"{name}.vcz")

    table = ps.variants(open_case("male-x-pgen", "xp.pgen")).query("pos > 10**6")
    assert table["alt_count"].tolist() == [19, 13, 18, 40]
    assert table["allele_count"].tolist() == [600, 600, 600, 200]
    pheno = shared / "inputs/chry-call-rate/pheno.tsv"
    assert (
        ps.gwas(open_case("chry-call-rate", "g.bed"), pheno=pheno, trait="y")["n"].iloc[-1] == 150
    )
    directory = shared / "inputs/par-genes"
    genes = ps.region_tests(
        open_case("par-genes", "g.pgen"),
        directory / "genes.bed",
        pheno=directory / "pheno.tsv",
        trait="y",
        tests="sum",
    )
    assert genes.loc[0, ["n_variants", "mac"]].tolist() == [2, 7]
