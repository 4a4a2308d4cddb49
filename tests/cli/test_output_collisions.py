"""No output replaces an input, another output or a genotype file."""

import gzip
import os
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest

import popstrat_dask as ps
from popstrat_dask.cli import load_commands
from popstrat_dask.cli.options import OutputOption
from tests.helpers import draw_random_codes, run_popstrat, write_plink

MODEL = "s.vcz --pheno t.tsv --trait y"
REGIONS = f"regions {MODEL} --window-variants 60 --p-value asymptotic"


def read_tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("collisions")
    bed = write_plink(draw_random_codes(1, m=120, n=100), directory / "s")
    cohort = ps.import_genotypes(bed, directory / "s.vcz")
    traits = {"IID": [f"s{i}" for i in range(100)], "y": np.random.default_rng(0).normal(size=100)}
    pd.DataFrame(traits).to_csv(directory / "t.tsv", sep="\t", index=False)
    ps.write_pca(ps.pca(cohort, n_pcs=2, prune=False, alleles=True), directory / "ref")
    ps.write_kinship(cohort, directory / "k1")
    (directory / "p.prune.in").write_text("v1\nv2\n")
    (directory / "calls.gz").write_bytes(gzip.compress(b"##fileformat=VCFv4.2\n"))
    return directory


@pytest.fixture(autouse=True)
def working_directory(template_directory, tmp_path, monkeypatch):
    directory = shutil.copytree(template_directory, tmp_path / "work")
    monkeypatch.chdir(directory)
    monkeypatch.setenv("HOME", str(directory))
    os.symlink("t.tsv", "symlink.tsv")
    os.link("t.tsv", "hardlink.tsv")
    os.symlink("s.vcz", "linked.vcz")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[
            (f"gwas {MODEL} --out {path}", "would replace t.tsv")
            for path in ("t.tsv", "./t.tsv", "~/t.tsv", "symlink.tsv", "hardlink.tsv")
        ],
        (f"gwas {MODEL} --out file://CWD/t.tsv", "would replace t.tsv"),
        (f"gwas {MODEL} --pcs ref --out ref.eigenvec", "would replace ref.eigenvec"),
        (f"gwas {MODEL} --kinship k1 --out k1.grm.id", "would replace k1.grm.id"),
        (f"gwas {MODEL} --kinship k{{chrom}} --out k1.grm.bin", "would replace k1.grm.bin"),
        (f"gwas {MODEL} --cluster p.prune.in --out p.prune.in", "would replace p.prune.in"),
        (f"compare {MODEL} --out t", "would replace t.tsv"),
        ("project s.vcz --loadings ref --out ref", "would replace ref.eigenvec"),
        ("project s.vcz --loadings ref.loadings.tsv --out ./ref", "would replace ref."),
        ("prune s.vcz --extract p.prune.in --out p", "would replace p.prune.in"),
        ("pca s.vcz --extract ref.loadings.tsv --out ref", "would replace ref.loadings.tsv"),
        ("kinship s.vcz --sparse --keep k1.grm.id --out k1", "would replace k1.grm.id"),
        ("import s.vcz/.zattrs --overwrite --out s.vcz", "would replace s.vcz/.zattrs"),
        *[
            (f"variants s.vcz --out {path}", "names a genotype file")
            for path in ("s.bed", "s.bim", "s.fam", "calls.gz")
        ],
        ("variants s.vcz --out s.vcz/.zattrs", "inside the store"),
        ("variants s.vcz/ --out linked.vcz/table.tsv", "inside the store"),
        ("kinship s.vcz --out s.vcz/k.zarr", "inside the store"),
        (f"calibrate {MODEL} --out s.vcz", "inside the store"),
        (f"{REGIONS} --plot a.png --out ./a.png", "are the same file"),
    ],
)
def test_command_rejects_colliding_output(arguments, message):
    expected = read_tree()
    argv = [argument.replace("CWD", os.getcwd()) for argument in arguments.split()]
    assert message in run_popstrat(*argv, status=2).output
    assert read_tree() == expected


@pytest.mark.parametrize(
    "arguments",
    [
        f"gwas {MODEL} --out y",
        f"gwas {MODEL} --kinship k1 --out k1",
        "kinship s.vcz --matrix ibs --out ibs",
        "variants s.vcz --out table.bed",
        "variants s.vcz --out s.vcz.tsv",
        "import s --overwrite --out s",
    ],
)
def test_command_replaces_its_own_output(arguments):
    for _ in range(2):
        run_popstrat(*arguments.split())


def test_object_url_collides_in_any_spelling():
    with fsspec.open("memory://collisions/t.tsv", "wb") as file:
        file.write(Path("t.tsv").read_bytes())
    with pytest.raises(ps.InputError, match="would replace memory://collisions"):
        ps.write_covariates("memory:///collisions/./t.tsv", covar="memory://collisions/t.tsv")


def test_api_rejects_colliding_output():
    expected, cohort = read_tree(), ps.open_cohort("s.vcz")
    with pytest.raises(ps.InputError, match=r"would replace t\.tsv"):
        ps.write_covariates(Path("t.tsv"), covar="t.tsv")
    with pytest.raises(ps.InputError, match=r"would replace p\.prune\.in"):
        ps.prune(cohort, extract="p.prune.in", out="p")
    with pytest.raises(ps.InputError, match="inside the store"):
        ps.prune(cohort, out="s.vcz/p")
    with pytest.raises(ps.InputError, match="names a genotype file"):
        ps.save(ps.variants(cohort), "s.bed")
    assert read_tree() == expected


def test_every_out_option_is_validated():
    commands = load_commands().commands.values()
    options = [option for command in commands for option in command.params if option.name == "out"]
    assert {type(option) for option in options} == {OutputOption}
