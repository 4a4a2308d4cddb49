"""End-to-end tests of sample tables, from the input file to the p-values."""

import gzip

import numpy as np
import pandas as pd
import pytest

import popstrat_dask as ps
from tests.helpers import run_popstrat, write_plink

MODEL = {"trait": "status", "covariates": "age,site", "p_value": "asymptotic"}


@pytest.fixture
def run_regions(run_analysis, small_study):
    def run_tests(pheno, store=small_study.store, **options):
        return run_analysis(
            "regions", store, regions=small_study.bed, pheno=pheno, **MODEL | options
        )

    return run_tests


@pytest.fixture(scope="module")
def compute_expected(small_study):
    """Return a function that computes p-values from a clean frame in the store's order."""

    def run_tests(**options):
        options = {"pheno": small_study.table} | MODEL | options
        p_values = ps.region_tests(small_study.store, small_study.bed, **options)["p_value"]
        assert p_values.notna().all()
        return pytest.approx(p_values.tolist(), rel=1e-6)

    return run_tests


def get_p_values(result):
    return result.table["p_value"].tolist()


def test_shuffled_subset_with_extra_samples_is_joined_on_id(
    run_regions, small_study, compute_expected
):
    pcs = ps.pca(small_study.store, n_pcs=2, prune=False)
    extra_samples = small_study.table.head(3).assign(IID=["x", "y", "z"])
    pheno = pd.concat([small_study.table[:150], extra_samples]).sample(frac=1, random_state=0)
    result = run_regions(pheno, pcs=ps.read_pcs(pcs).sample(frac=1, random_state=1))
    assert get_p_values(result) == compute_expected(pcs=pcs, keep=small_study.table["IID"][:150])
    assert get_p_values(result) != compute_expected(pcs=pcs)
    assert result.summary["samples matched in the phenotype table"] == "150"
    assert result.summary["rows of the phenotype table with no sample in the cohort"] == "3"


def test_kinship_is_joined_on_id(run_regions, small_study, compute_expected, tmp_path):
    order = np.random.default_rng(0).permutation(200)
    bed = write_plink(small_study.codes[:, order], tmp_path / "other")
    bed.with_suffix(".fam").write_text(
        "".join(f"0 {i} 0 0 0 -9\n" for i in small_study.table["IID"][order])
    )
    ps.import_genotypes(bed, tmp_path / "other.vcz")
    run_popstrat("kinship", tmp_path / "other.vcz", "--matrix", "grm", "--out", tmp_path / "k")
    heritable = small_study.table.assign(
        sbp=small_study.table["sbp"] + 3.0 * small_study.codes.sum(0)
    )
    actual = get_p_values(run_regions(heritable, trait="sbp", kinship=tmp_path / "k"))
    ordered_kinship = ps.kinship(small_study.store, matrix="grm")
    reference = compute_expected(pheno=heritable, trait="sbp", kinship=ordered_kinship).expected
    assert actual == pytest.approx(reference, rel=1e-3)  # the file holds float32
    assert actual != pytest.approx(compute_expected(pheno=heritable, trait="sbp").expected, rel=0.1)


def test_ids_that_look_like_numbers_or_missing_values(run_regions, small_study, tmp_path):
    small_study.table.to_csv(tmp_path / "a.csv", index=False)
    assert run_regions(tmp_path / "a.csv").summary["samples used"] == "200"


@pytest.mark.parametrize(
    ("alter_ids", "message"),
    [
        (
            lambda ids: ids.str.lstrip("0"),
            r"Only 102 of the cohort's 200.*'002'.*'2'.*leading zeros",
        ),
        (lambda ids: "F_" + ids, "0 of the cohort's 200.*FID_IID"),
        (lambda ids: ids.where(ids.index < 5, "x" + ids), "Only 5 of the cohort's 200"),
        (lambda ids: ids.replace("003", "002"), "more than one row.*'002'"),
    ],
)
def test_unmatched_ids_are_rejected(alter_ids, message, run_regions, small_study):
    with pytest.raises(ps.InputError, match=message):
        run_regions(small_study.table.assign(IID=alter_ids(small_study.table["IID"])))


def test_the_same_iid_in_two_families(run_regions, small_study, compute_expected, tmp_path):
    pheno = small_study.table.assign(FID=[f"F{i // 2}" for i in range(200)], IID=["1", "2"] * 100)
    bed = write_plink(small_study.codes, tmp_path / "a")
    bed.with_suffix(".fam").write_text("".join(pheno["FID"] + " " + pheno["IID"] + " 0 0 0 -9\n"))
    ps.import_genotypes(bed, tmp_path / "a.vcz")
    assert get_p_values(run_regions(pheno[::-1], tmp_path / "a.vcz")) == compute_expected()
    with pytest.raises(ps.InputError, match=r"'1', '2'.*FID"):
        run_regions(pheno.drop(columns="FID"), tmp_path / "a.vcz")


def write_european_csv(table, path):
    text = table.rename(columns={"IID": "sample"}).to_csv(sep=";", decimal=",", index=False)
    path.write_text(f"Blood pressure;;;;\n\n{text};;;;\n", "utf-8-sig", newline="\r\n")


def write_aligned_gzip(table, path):
    table = pd.concat([pd.DataFrame({"#FID": ["0"] * len(table)}), table], axis=1)
    path.write_bytes(gzip.compress(table.to_string(index=False).encode()))


@pytest.mark.parametrize(
    ("name", "write_table"),
    [
        ("a.csv", write_european_csv),
        ("a.txt.gz", write_aligned_gzip),
        ("a.xlsx", lambda table, path: table.to_excel(path, index=False)),
    ],
)
def test_file_format_does_not_change_p_values(
    name, write_table, run_regions, small_study, compute_expected, tmp_path
):
    write_table(small_study.table, tmp_path / name)
    assert get_p_values(run_regions(tmp_path / name, trait="sbp")) == compute_expected(trait="sbp")


@pytest.mark.parametrize("coding", [(1, 2), ("false", "true"), ("control", "case")])
def test_codings_of_cases(coding, run_regions, small_study, compute_expected):
    case = small_study.table["status"]
    result = run_regions(small_study.table.assign(status=np.array(coding)[case]))
    assert get_p_values(result) == compute_expected()
    assert (result.summary["cases"], result.summary["controls"]) == (
        str(case.sum()),
        str(200 - case.sum()),
    )


def test_ambiguous_trait_requires_an_option(run_regions, small_study, compute_expected):
    unknown, known = small_study.table.index < 10, small_study.table["IID"][10:]
    pheno = small_study.table.assign(
        status=(small_study.table["status"] + 1).mask(unknown, 0),
        sbp=small_study.table["sbp"].mask(unknown, -9),
    )
    with pytest.raises(ps.InputError, match=r"--trait-type.*--missing-code 0"):
        run_regions(pheno)
    with pytest.raises(ps.InputError, match="--missing-code=-9"):
        run_regions(pheno, trait="sbp")
    assert get_p_values(run_regions(pheno, missing_code=0)) == compute_expected(keep=known)
    assert get_p_values(run_regions(pheno, trait="sbp", missing_code=-9)) == compute_expected(
        trait="sbp", keep=known
    )
    assert run_regions(pheno, trait_type="quantitative").summary["samples used"] == "200"


def test_alleles_are_counted_among_samples_with_the_trait(run_analysis, small_study):
    j = np.flatnonzero((small_study.codes.sum(1) >= 21) & (small_study.codes.sum(1) < 50))[0]
    carriers = np.flatnonzero(small_study.codes[j] == 1)
    lacks_trait = (small_study.codes[j] > 0) & ~np.isin(np.arange(200), carriers[:2])
    pheno = small_study.table.assign(sbp=small_study.table["sbp"].mask(lacks_trait))
    span = f"1:{100 * (j + 1)}-{100 * (j + 1)}"
    rows, summary = run_analysis(
        "regions", small_study.store, regions=span, pheno=pheno, trait="sbp", maf_class="rare"
    )
    assert set(rows["mac"]) == {2}
    assert summary["samples dropped: no trait"] == str(lacks_trait.sum())


def test_text_covariates_are_indicators(run_regions, small_study, compute_expected):
    indicator_table = small_study.table.assign(
        a=small_study.table["site"] == "Bern", b=small_study.table["site"] == "Oslo"
    )
    assert get_p_values(run_regions(small_study.table)) == compute_expected(
        pheno=indicator_table, covariates="age,a,b"
    )
    with pytest.raises(ps.InputError, match=r"'age'.*'refused'"):
        run_regions(small_study.table.assign(age=["refused", *small_study.table["age"][1:]]))


def test_redundant_covariates_are_named_and_dropped(run_regions, small_study, compute_expected):
    pheno = small_study.table.assign(wave=1, born=2024 - small_study.table["age"])
    result = run_regions(pheno, covariates="wave,age,site,born")
    assert get_p_values(result) == compute_expected()
    assert result.summary["covariates dropped: constant"] == "wave"
    assert result.summary["covariates dropped: collinear with earlier ones"] == "born"


@pytest.mark.parametrize("command", ["regions", "gwas"])
@pytest.mark.parametrize("covariates", ["treated", "age,dose"])
def test_separation_is_rejected(command, covariates, run_analysis, small_study):
    status = small_study.table["status"]
    pheno = small_study.table.assign(
        treated=status * (status.index % 2), dose=small_study.table["age"] + 3 * status
    )
    options = {"regions": small_study.bed} if command == "regions" else {}
    with pytest.raises(ps.InputError, match="separate") as error:
        run_analysis(
            command,
            small_study.store,
            pheno=pheno,
            trait="status",
            covariates=covariates,
            **options,
        )
    assert all(name in str(error.value) for name in covariates.split(","))
