import gzip

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.io import mmwrite
from scipy.sparse import coo_array

import popstrat_dask as ps
from tests.helpers import build_genotype_dataset, draw_random_codes
from tests.http_server import serve_directory, sign_url

IDS = ["007", "NA", "1e5"]
MATRIX = np.array([[1.0, 0.5, 0.0], [0.5, 1.25, -0.125], [0.0, -0.125, 0.75]])
FRAME = pd.DataFrame(MATRIX, IDS, IDS)
MATRIX_MARKET = (
    "%%MatrixMarket matrix coordinate real symmetric\n"
    "3 3 5\n1 1 1\n2 1 .5\n2 2 1.25\n3 2 -.125\n3 3 .75\n"
)
GENERAL_MATRIX_MARKET = MATRIX_MARKET.replace("symmetric\n3 3 5", "general\n3 3 6\n1 2 .5")


def write_saige_grm(path, content=MATRIX_MARKET):
    path.write_text(content)
    path.with_suffix(".mtx.sampleIDs.txt").write_text("\r\n".join(IDS) + "\r\n")
    return path


def write_ids(path):
    path.write_text("".join(f"f\t{name}\r\n" for name in IDS))


@pytest.fixture
def kinship_directory(tmp_path):
    """Write `MATRIX` in every supported format, and return the directory."""
    for name in ("dense.grm.id", "sparse.grm.id", "plink.rel.id"):
        write_ids(tmp_path / name)
    MATRIX[np.tril_indices(3)].astype("<f4").tofile(tmp_path / "dense.grm.bin")
    (tmp_path / "sparse.grm.sp").write_text("0 0 1\n1 0 .5\n0 1 .5\n1 1 1.25\n1 2 -.125\n2 2 .75\n")
    np.savetxt(tmp_path / "plink.rel", MATRIX, delimiter="\t")
    write_saige_grm(tmp_path / "saige.sparseGRM.mtx")
    write_saige_grm(tmp_path / "general.mtx", GENERAL_MATRIX_MARKET)
    write_saige_grm(tmp_path / "upper.mtx", MATRIX_MARKET.replace("3 2 -", "2 3 -"))
    (tmp_path / "saige.sparseGRM.mtx.gz").write_bytes(gzip.compress(MATRIX_MARKET.encode()))
    FRAME[IDS[::-1]].to_csv(tmp_path / "named.csv")
    FRAME.to_csv(tmp_path / "decimal_commas.csv", sep=";", decimal=",")
    FRAME.to_csv(tmp_path / "from_r.txt", sep=" ", index_label=False)
    FRAME.to_csv(tmp_path / "header.tsv", sep="\t", index=False)
    return tmp_path


@pytest.mark.parametrize(
    "name",
    [
        "dense",
        "dense.grm.bin",
        "sparse",
        "saige.sparseGRM.mtx",
        "saige.sparseGRM.mtx.gz",
        "saige.sparseGRM.mtx.sampleIDs.txt",
        "general.mtx",
        "upper.mtx",
        "plink.rel",
        "named.csv",
        "header.tsv",
        "decimal_commas.csv",
        "from_r.txt",
        None,
    ],
)
def test_every_format_yields_the_same_matrix(kinship_directory, name):
    kinship = ps.read_kinship(FRAME if name is None else kinship_directory / name)
    assert kinship.samples["iid"].tolist() == IDS
    submatrix = kinship.take(np.array([2, 0, 1]))
    assert_allclose(
        submatrix.toarray() if kinship.sparse else submatrix, FRAME.iloc[[2, 0, 1], [2, 0, 1]]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MATRIX_MARKET.replace("3 3 5", "4 4 5"), "each of the 3 IDs .* got 4 x 4"),
        (MATRIX_MARKET.removesuffix("3 3 .75\n"), "Cannot parse"),
        (MATRIX_MARKET.replace("3 2 -", "7 2 -"), "Cannot parse"),
        ("1 1 1\n", "Cannot parse"),
        ("%%MatrixMarket matrix coordinate pattern symmetric\n3 3 1\n1 1\n", "coordinate pattern"),
        (GENERAL_MATRIX_MARKET.replace("1 2 .5", "1 2 .25"), "must be symmetric"),
    ],
)
def test_invalid_saige_grm_is_rejected(content, message, tmp_path):
    with pytest.raises(ps.InputError, match=message):
        ps.read_kinship(write_saige_grm(tmp_path / "grm.mtx", content))


def test_saige_grm_requires_its_sample_ids(tmp_path):
    (tmp_path / "grm.mtx").write_text(MATRIX_MARKET)
    with pytest.raises(ps.InputError, match=r"grm\.mtx\.sampleIDs\.txt does not exist"):
        ps.read_kinship(tmp_path / "grm.mtx")


def test_scan_with_saige_grm_equals_scan_with_dense_matrix(tmp_path):
    rng = np.random.default_rng(0)
    ids = [f"s{i}" for i in rng.permutation(150)]
    matrix = np.kron(np.eye(50), (np.eye(3) + 1) / 2)
    mmwrite(tmp_path / "grm.mtx", coo_array(matrix), symmetry="symmetric")
    (tmp_path / "grm.mtx.sampleIDs.txt").write_text("\n".join(ids))
    trait = rng.normal(size=50).repeat(3) / 2 + rng.normal(size=150)
    model = {"pheno": pd.DataFrame({"iid": ids, "y": trait}), "trait": "y"}
    actual, expected = (
        ps.gwas(build_genotype_dataset(draw_random_codes(0)), **model, kinship=kinship)
        for kinship in (tmp_path / "grm.mtx", pd.DataFrame(matrix, ids, ids))
    )
    assert actual.attrs["account"]["pseudo-heritability"] > 0.1
    assert_allclose(actual["p_value"], expected["p_value"], rtol=1e-3)


def test_read_kinship_accepts_results_and_urls(tmp_path):
    result = ps.kinship(
        build_genotype_dataset(draw_random_codes(0)), out=f"memory://{tmp_path.name}/k"
    )
    ps.write_kinship(
        build_genotype_dataset(draw_random_codes(0)), store := f"memory://{tmp_path.name}/k.zarr/"
    )
    for source in (result, result.similarity, f"memory://{tmp_path.name}/k", store):
        assert_allclose(ps.read_kinship(source).take(np.arange(150)), result.similarity)


def test_king_matrix_is_rejected_with_or_without_its_record(tmp_path):
    result = ps.kinship(
        build_genotype_dataset(draw_random_codes(0)), matrix="king", out=tmp_path / "k"
    )
    for source in (result, tmp_path / "k"):
        with pytest.raises(ps.InputError, match="KING"):
            ps.read_kinship(source)
    (tmp_path / "k.grm.json").unlink()
    with pytest.raises(ps.InputError, match="KING"):
        ps.read_kinship(tmp_path / "k").take(np.arange(150))


def test_prefix_resolves_to_the_most_recent_matrix(tmp_path):
    cohort = build_genotype_dataset(draw_random_codes(0))
    ps.write_kinship(cohort, tmp_path / "k", n_variants=np.int64(40))
    dense_matrix = (tmp_path / "k.grm.bin").read_bytes()
    ps.write_gcta(ps.sparse_kinship(cohort), tmp_path / "k")
    (tmp_path / "k.grm.bin").write_bytes(dense_matrix)
    assert ps.read_kinship(tmp_path / "k").sparse
    with pytest.raises(ps.InputError, match="earlier matrix"):
        ps.read_kinship(tmp_path / "k.grm.bin")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("dense.grm.bin", "short", "truncated"),
        ("dense.grm.json", "{", "damaged"),
        ("dense.grm.json", '{"version": 99}', "Upgrade"),
        ("sparse.grm.sp", "1 1 1\n3 3 1\n", "from 0 to 2"),
        ("sparse.grm.sp", "0 0 1\n1 0 0.5\n", "no positive diagonal entry for 'NA'"),
        ("plink.rel", "1\n0 1\n0 0 1\n", "plink.rel"),
        ("plink.rel", "1 0 0\n1 1 0\n0 0 1\n", "not symmetric"),
        ("plink.rel", "1 0 nan\n0 1 0\nnan 0 1\n", "missing"),
        ("plink.rel", "1 0 0\n0 1 #REF!\n0 0 1\n", "found '#REF!'"),
        ("plink.rel", "0 1 1\n1 0 1\n1 1 0\n", "not distances"),
        ("header.tsv", "1 0 0\n0 1 0\n0 0 1\n", "ID"),
    ],
)
def test_invalid_file_error_names_the_cause(kinship_directory, file, content, message):
    (kinship_directory / file).write_text(content)
    with pytest.raises(ps.InputError, match=message):
        ps.read_kinship(kinship_directory / file).take(np.arange(3))


@pytest.mark.parametrize(("source", "message"), [("nowhere", "no kinship"), (MATRIX, "IDs")])
def test_missing_path_and_unlabelled_array_are_rejected(source, message):
    with pytest.raises(ps.InputError, match=message):
        ps.read_kinship(source)


@pytest.mark.parametrize(
    "name", ["named.csv", "dense", "sparse.grm.sp", "plink.rel", "saige.sparseGRM.mtx.gz"]
)
def test_url_query_does_not_affect_format_detection(kinship_directory, name):
    with serve_directory(kinship_directory) as server:
        kinship = ps.read_kinship(f"{server.url}/{name}?download=1")
    matrix = kinship.take(np.arange(3))
    assert_allclose(matrix.toarray() if kinship.sparse else matrix, MATRIX)


def test_signed_url_is_classified_by_its_path(kinship_directory):
    FRAME.to_csv(kinship_directory / "plink.king")
    with serve_directory(kinship_directory, secret="hunter2") as server:
        assert_allclose(ps.read_kinship(sign_url(server, "named.csv")).take(np.arange(3)), MATRIX)
        with pytest.raises(ps.InputError, match="KING"):
            ps.read_kinship(sign_url(server, "plink.king"))
        with pytest.raises(ps.InputError, match=r"dense\.grm\.id.*403"):
            ps.read_kinship(sign_url(server, "dense.grm.bin"))
