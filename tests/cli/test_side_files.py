"""A rerun on a prefix removes its stale side files, and no file of the user's."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import popstrat_dask as ps
from tests.helpers import draw_random_codes, run_popstrat, write_plink

PCA = "pca s.vcz --n-pcs 2 --no-prune"
COMPARE = "compare s.vcz --pheno t.tsv --trait y --n-pcs 2"
PCA_SIDE_FILES = {".loadings.tsv", ".tracy_widom.tsv"}
# The first command, the second, and the suffixes that only the first writes.
RERUNS = [
    (f"{PCA} --loadings --tracy-widom", PCA, PCA_SIDE_FILES),
    (
        f"{PCA} --loadings --tracy-widom",
        "project s.vcz --loadings ref",
        {".pca.json", *PCA_SIDE_FILES},
    ),
    (
        "groups ref --max-clusters 2 --pheno t.tsv --group population",
        "groups ref --max-clusters 2",
        {".cross_table.tsv", ".anova.tsv"},
    ),
    ("kinship s.vcz", "kinship s.vcz --sparse", {".grm.bin", ".grm.N.bin"}),
    ("kinship s.vcz --sparse", "kinship s.vcz", {".grm.sp"}),
    (COMPARE, f"{COMPARE} --min-mac 20", {".rare.png"}),
]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("side_files")
    bed = write_plink(draw_random_codes(1, m=600, n=150), directory / "s")
    cohort = ps.import_genotypes(bed, directory / "s.vcz")
    table = pd.DataFrame({"IID": [f"s{i}" for i in range(150)], "population": ["a", "b"] * 75})
    table["y"] = np.random.default_rng(0).normal(size=150)
    table.to_csv(directory / "t.tsv", sep="\t", index=False)
    ps.write_pca(ps.pca(cohort, n_pcs=2, prune=False, alleles=True), directory / "ref")
    return directory


@pytest.fixture
def run_command(input_directory, tmp_path, monkeypatch):
    """Return a function that runs a command on one prefix and returns the suffixes there."""
    monkeypatch.chdir(input_directory)

    def run_on_prefix(arguments):
        run_popstrat(*arguments.split(), "--out", tmp_path / "p")
        return {path.name.removeprefix("p") for path in tmp_path.iterdir()}

    return run_on_prefix


@pytest.mark.parametrize(("first", "second", "stale_suffixes"), RERUNS)
def test_rerun_removes_stale_side_files_only(first, second, stale_suffixes, run_command, tmp_path):
    assert run_command(first) - run_command(second) == stale_suffixes
    for suffix in stale_suffixes:
        (tmp_path / f"p{suffix}").write_text("the user's")
    assert stale_suffixes <= run_command(second)


def test_rerun_keeps_permissions(run_command, tmp_path):
    run_command(f"{PCA} --loadings --tracy-widom")
    expected = dict(zip(tmp_path.iterdir(), [0o600, 0o640, 0o664, 0o666, 0o604], strict=True))
    for path, mode in expected.items():
        path.chmod(mode)
    run_command(f"{PCA} --loadings --tracy-widom")
    assert {path: path.stat().st_mode & 0o777 for path in expected} == expected


def test_private_matrix_stays_private_in_its_other_form(run_command, tmp_path):
    run_command("kinship s.vcz")
    (tmp_path / "p.grm.bin").chmod(0o600)
    run_command("kinship s.vcz --sparse")
    assert (tmp_path / "p.grm.sp").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("first", "suffixes", "reader"),
    [
        (f"{PCA} --loadings", [".pca.json", ".loadings.tsv"], "project s.vcz --loadings"),
        (PCA, [".eigenvec"], "gwas s.vcz --pheno t.tsv --trait y --pcs"),
        (
            "kinship s.vcz",
            [".grm.bin", ".grm.id", ".grm.json"],
            "gwas s.vcz --pheno t.tsv --trait y --kinship",
        ),
        ("kinship s.vcz --sparse", [".grm.sp"], "gwas s.vcz --pheno t.tsv --trait y --kinship"),
    ],
)
def test_truncated_file_is_reported(first, suffixes, reader, run_command, tmp_path):
    run_command(first)
    for suffix in suffixes:
        path = Path(f"{tmp_path}/p{suffix}")
        content = path.read_bytes()
        for size in (0, 3, 41):
            path.write_bytes(content[:size])
            run_popstrat(*reader.split(), tmp_path / "p", "--out", tmp_path / "result", status=2)
        path.write_bytes(content)
