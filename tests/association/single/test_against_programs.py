"""PLINK 2 and EMMAX on real genotypes, as they are and with 2% of calls and some traits masked."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import popstrat_dask as ps
from tests.helpers import run_external_program

# One variant in this many is tested. With 1 this file takes a few minutes.
THIN = {"kg": 15, "mouse": 25}


class Study(NamedTuple):
    cohort: ps.Cohort
    bfile: Path
    table: pd.DataFrame  # FID, IID, y, status (1 and 2), then covariates
    tested: list[str]

    @property
    def covariates(self):
        return list(self.table)[4:]


def mask_calls(bed, n, rng):
    rows = np.fromfile(bed, np.uint8, offset=3).reshape(-1, (n + 3) // 4)
    for shift in (0, 2, 4, 6):
        hide = rng.random(rows.shape) < 0.02
        hide[:, -1] = False
        rows[hide] = rows[hide] & ~np.uint8(3 << shift) | 1 << shift
    bed.write_bytes(b"\x6c\x1b\x01" + rows.tobytes())


@pytest.fixture(scope="module", params=["kg", "kg masked", "mouse", "mouse masked"])
def study(request, shared, tmp_path_factory):
    name, _, masked = request.param.partition(" ")
    bfile, data = tmp_path_factory.mktemp(name) / name, shared / "data" / name
    for ending in (".bed", ".bim", ".fam"):
        shutil.copyfile(data / f"{name}{ending}", bfile.with_suffix(ending))
    table = pd.read_csv(bfile.with_suffix(".fam"), sep=r"\s+", usecols=[0, 1], names=["FID", "IID"])
    if name == "kg":
        pcs = ps.read_pcs(shared / "reference/kg_pcs.eigenvec").filter(regex="iid|PC")
        known = pd.read_table(data / "samples.tsv").merge(pcs, left_on="IID", right_on="iid")
        known = known.assign(y=known["sbp"], male=known["sex"].eq("male") * 1)
        columns = ["age", "male", *pcs.columns[1:]]
    else:
        known = pd.read_table(data / "pheno_bglr.tsv").merge(pd.read_table(data / "pheno.tsv"))
        known = known.assign(y=known["p1"], status=known["albino"])
        known, columns = known.assign(male=known["GENDER"].eq("M") * 1), ["male"]
    table = table.merge(known[["IID", "y", "status", *columns]], how="left")
    table["status"] += 1
    if masked:
        rng = np.random.default_rng(0)
        mask_calls(bfile.with_suffix(".bed"), len(table), rng)
        table.loc[rng.random(len(table)) < 0.1, ["y", "status"]] = np.nan
    cohort = ps.import_genotypes(bfile.with_suffix(".bed"), bfile.with_suffix(".vcz"))
    tested = ps.variants(cohort)["variant_id"][:: THIN[name]].tolist()
    bfile.with_suffix(".ids").write_text("\n".join(tested))
    return Study(cohort, bfile, table, tested)


def assert_agree(rows, beta, p, tolerance):
    assert len(rows) > 0
    np.testing.assert_allclose(rows["neg_log_10_p_value"], -np.log10(p), atol=tolerance, rtol=0)
    np.testing.assert_allclose((rows["beta"] - beta) / rows["standard_error"], 0, atol=tolerance)


@pytest.mark.parametrize("trait", ["y", "status"])
def test_wald_tests_equal_plinks(study, trait, program, tmp_path):
    study.table.to_csv(pheno := tmp_path / "pheno.tsv", sep="\t", index=False, na_rep="NA")
    run_external_program(
        *(program("plink2"), "--bfile", study.bfile, "--extract", study.bfile.with_suffix(".ids")),
        *("--pheno", pheno, "--pheno-name", trait, "--covar", pheno, "--covar-name"),
        *(*study.covariates, "--covar-variance-standardize", "--glm", "omit-ref", "hide-covar"),
        *("cols=+beta,+err", "--vif", 1000, "--threads", 1, "--out", tmp_path / "plink"),
    )
    reference_table = pd.read_table(next(tmp_path.glob("plink.*.glm.*")))
    gwas_table = ps.gwas(
        study.cohort, pheno=pheno, trait=trait, covariates=study.covariates, extract=study.tested
    )
    merged = gwas_table.merge(
        reference_table[reference_table["ERRCODE"] == "."], left_on="source_id", right_on="ID"
    )
    assert len(merged) > 0.97 * len(gwas_table)
    assert (merged["effect_allele"] == merged["A1"]).all()
    assert (merged["n"] == merged["OBS_CT"]).all()
    firth = merged["FIRTH?"] == "Y" if trait == "status" else np.zeros(len(merged), bool)
    ordinary = merged[merged["method"].isin(["linear", "logistic"]) & ~firth]
    assert len(ordinary) > 0.35 * len(merged)
    assert_agree(ordinary, ordinary["BETA"], ordinary["P"], 2e-3)
    if trait == "status" and study.bfile.name == "kg":
        rows = merged[(merged["method"] == "firth") & firth]
        assert len(rows) > 0.95 * firth.sum() > 50
        # A few penalised likelihoods have two peaks, and the programs need not find the same one.
        gap = abs(rows["neg_log_10_p_value"] + np.log10(rows["P"]))
        gap = np.maximum(gap, abs(rows["beta"] - rows["BETA"]) / rows["standard_error"])
        assert np.quantile(gap, 0.99) < 1e-2


@pytest.mark.parametrize("trait", ["y", "status"])
def test_the_f_test_equals_emmaxs(study, trait, program, tmp_path):
    table = study.table.dropna(subset=[trait, *study.covariates])
    if study.bfile.name == "mouse":
        table = table[:: 1 if THIN["mouse"] == 1 else 3]  # emmax takes long over all of them
    kinship = ps.kinship(study.cohort, matrix="ibs")
    matrix = kinship["similarity"].to_numpy()[np.ix_(table.index, table.index)]
    np.savetxt(tmp_path / "kinf", matrix, "%.9g")
    files = {"keep": [], "pheno": [trait], "covar": ["one", *study.covariates]}
    for name, columns in files.items():
        selected = table.assign(one=1)[["FID", "IID", *columns]]
        selected.to_csv(tmp_path / name, sep=" ", index=False, header=False)
    run_external_program(
        *(program("plink1.9"), "--bfile", study.bfile, "--keep", "keep", "--keep-allele-order"),
        *("--extract", study.bfile.with_suffix(".ids"), "--recode", 12, "transpose", "--out", "t"),
        cwd=tmp_path,
    )
    flags = ["-t", "t", "-p", "pheno", "-c", "covar", "-k", "kinf", "-d", 10, "-o", "emmax"]
    run_external_program(program("emmax"), *flags, cwd=tmp_path)
    options = {"covariates": study.covariates, "kinship": kinship, "extract": study.tested}
    gwas_table = ps.gwas(study.cohort, pheno=table, trait=trait, linear=True, **options)

    reference_table = pd.read_table(tmp_path / "emmax.ps", names=["source_id", "other_beta", "P"])
    merged = gwas_table.merge(reference_table)
    assert len(merged) == len(gwas_table)
    assert_agree(merged, -merged["other_beta"], merged["P"], 2e-3)
    lines = ("genetic variance", "residual variance", "pseudo-heritability")
    actual = [gwas_table.attrs["account"][line] for line in lines]
    assert actual == pytest.approx(np.loadtxt(tmp_path / "emmax.reml")[3:], rel=1e-3, abs=1e-6)


def test_the_default_kinship_removes_the_mices_inflation(mouse, shared):
    options = {"pheno": shared / "data/mouse/pheno.tsv", "trait": "p1"}
    assert ps.gwas(mouse, **options).attrs["account"]["lambda"] > 5
    adjusted = ps.gwas(mouse, kinship=ps.kinship(mouse), **options)
    assert 0.75 < adjusted.attrs["account"]["lambda"] < 1.15
