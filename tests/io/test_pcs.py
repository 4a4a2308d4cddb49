import numpy as np
import pandas as pd
import pytest
import xarray as xr

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.covariate_table import write_covariates
from popstrat_dask.io.loadings import read_eigenvalues
from popstrat_dask.io.pcs import read_pcs, write_pcs
from tests.helpers import (
    draw_random_codes,
    render_account,
    run_external_program,
    run_popstrat,
    write_plink,
)
from tests.http_server import serve_directory

IDS = [f"s{i}" for i in range(80)]


@pytest.fixture
def pca_result():
    return xr.Dataset(
        {
            "sample_eigenvector": (
                ("samples", "components"),
                np.random.default_rng(0).normal(size=(80, 11)),
            ),
            "eigenvalue": ("components", np.arange(11, 0, -1) / 3),
        },
        coords={"sample_id": ("samples", IDS)},
    )


@pytest.fixture
def sample_table():
    rng = np.random.default_rng(1)
    return pd.DataFrame(
        {
            "IID": IDS,
            "status": rng.choice(["case", "control"], 80),
            "age (y)": rng.integers(20, 80, 80),
            "site": rng.choice(["Bern", "New York"], 80),
        }
    )


def test_plink_and_smartpca_files_yield_the_same_first_pc(program, tmp_path):
    codes = draw_random_codes(0, m=600, n=80)
    write_plink(codes[(codes.mean(1) > 0.2) & (codes.mean(1) < 1.8)], tmp_path / "a")
    (tmp_path / "a.fam").write_text("".join(f"f{i} s{i} 0 0 1 1\n" for i in range(80)))
    for name in ("plink1.9", "plink2"):
        run_external_program(
            program(name), "--bfile", "a", "--pca", 3, "--threads", 1, "--out", name, cwd=tmp_path
        )
    (tmp_path / "par").write_text(
        "genotypename: a.bed\nsnpname: a.bim\nindivname: a.fam\nevecoutname: a.evec\n"
        "evaloutname: a.eval\nnumoutevec: 3\nnumoutlieriter: 0\nnumthreads: 1\n"
    )
    run_external_program(program("/usr/lib/eigensoft/smartpca"), "-p", "par", cwd=tmp_path)
    tables = [read_pcs(tmp_path / name) for name in ("plink1.9.eigenvec", "plink2", "a.evec")]
    for pcs in tables:
        assert list(pcs.columns) == ["iid", "fid", "PC1", "PC2", "PC3"]
        assert pcs["iid"].tolist() == IDS
        assert pcs["fid"].tolist() == [f"f{i}" for i in range(80)]
        assert abs(pcs["PC1"] @ tables[0]["PC1"]) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("has_families", [False, True])
def test_write_pcs_round_trips_exactly(has_families, pca_result, tmp_path):
    pca_result = pca_result.assign_coords(sample_id=("samples", ["007", "NA", "-x", *IDS[3:]]))
    if has_families:
        pca_result = pca_result.assign_coords(sample_family_id=("samples", ["F"] * 80))
    write_pcs(pca_result, tmp_path / "v1.0")
    header = (tmp_path / "v1.0.eigenvec").read_text().partition("\tPC1")[0]
    assert header == ("#FID\tIID" if has_families else "#IID")
    pcs = read_pcs(tmp_path / "v1.0.eigenvec")
    assert pcs["iid"].tolist() == pca_result["sample_id"].values.tolist()
    np.testing.assert_array_equal(pcs.filter(like="PC"), pca_result["sample_eigenvector"])
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "v1.0.eigenval"), pca_result["eigenvalue"])


def test_prefix_may_be_a_url_or_start_with_a_tilde(pca_result, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for prefix in ("~/a", f"memory://{tmp_path.name}/a"):
        write_pcs(pca_result, prefix)
        pd.testing.assert_frame_equal(read_pcs(prefix), read_pcs(pca_result))


def test_smartpca_population_label_is_not_a_header(tmp_path):
    (tmp_path / "a.evec").write_text("  #eigvals: 2 1\n a .1 .2 Sample\n b .3 .4 Other\n")
    assert read_pcs(tmp_path / "a.evec").values.tolist() == [["a", 0.1, 0.2], ["b", 0.3, 0.4]]


def test_pcs_are_selected_by_number_not_column_order(pca_result):
    pcs = read_pcs(pca_result)
    pd.testing.assert_frame_equal(read_pcs(pcs[sorted(pcs)].assign(age=3), 2), pcs.iloc[:, :3])


def test_invalid_pcs_or_n_pcs_are_rejected(pca_result):
    for source, n_pcs, message in [
        (pca_result, 12, "n_pcs is 12, but the PCA result has 11"),
        (pca_result, -1, "0 or more"),
        (read_pcs(pca_result).drop(columns="PC2"), None, "Expected columns PC1, PC2"),
        (pca_result[["eigenvalue"]], None, "Expected the result of pca"),
    ]:
        with pytest.raises(InputError, match=message):
            read_pcs(source, n_pcs)


def test_covariate_table_has_plain_names_and_only_numbers(pca_result, sample_table, tmp_path):
    sample_table = sample_table.assign(FID="F")[:0:-1]
    model = {"pheno": sample_table, "trait": "status", "covariates": "age (y),site"}
    summary_entries = write_covariates(tmp_path / "a.tsv", pcs=pca_result, n_pcs=2, **model)
    written = pd.read_csv(tmp_path / "a.tsv", sep=r"\s+")
    assert list(written) == ["FID", "IID", "age_y_", "site_New_York", "PC1", "PC2", "status"]
    assert written["IID"].tolist() == IDS[1:]
    assert set(written["FID"]) == {"F"}
    assert written["status"].tolist() == (sample_table["status"] == "case").tolist()[::-1]
    assert written["site_New_York"].tolist() == (sample_table["site"] == "New York").tolist()[::-1]
    assert render_account(summary_entries)["samples dropped: not in the phenotype table"] == 1


def test_plink_accepts_the_covariate_table(pca_result, sample_table, program, tmp_path):
    write_plink(draw_random_codes(0, m=5, n=80), tmp_path / "a")
    write_pcs(pca_result, tmp_path / "a")
    sample_table.drop(columns="status").to_csv(tmp_path / "covar.csv", index=False)
    options = ("--pcs", tmp_path / "a.eigenvec", "--n-pcs", 2, "--covar", tmp_path / "covar.csv")
    run_popstrat("covariates", *options, "--out", tmp_path / "a.tsv")
    run_external_program(
        program("plink2"), "--bfile", "a", "--covar", "a.tsv", "--write-covar", cwd=tmp_path
    )
    plink_covariates = pd.read_csv(tmp_path / "plink2.cov", sep="\t")
    assert plink_covariates["age_y_"].tolist() == sample_table["age (y)"].tolist()
    np.testing.assert_allclose(
        plink_covariates["PC2"], pca_result["sample_eigenvector"][:, 1], rtol=1e-5
    )


def test_sidecar_suffix_precedes_the_url_query(pca_result, tmp_path):
    write_pcs(pca_result, tmp_path / "a")
    with serve_directory(tmp_path) as server:
        eigenvalues = read_eigenvalues(f"{server.url}/a.eigenvec?download=1", 3)
        pcs = read_pcs(f"{server.url}/a?download=1")
    np.testing.assert_array_equal(eigenvalues, pca_result["eigenvalue"][:3])
    pd.testing.assert_frame_equal(pcs, read_pcs(pca_result))
