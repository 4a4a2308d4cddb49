"""Every stored format of release 0.1.0 opens with all its values."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from zarr.storage import LocalStore

import popstrat_dask as ps
from tests.compatibility.generate import (
    CALIBRATION_OPTIONS,
    MODEL,
    SAMPLE_IDS,
    serialize_array,
    serialize_result,
)

STORES = ["vcf.vcz", "bed.vcz"]
SAVED_RESULTS = [
    "gwas.parquet",
    "kinship.npz",
    "pca.npz",
    "projection.npz",
    "prune.npz",
    "regions.parquet",
    "relatives.parquet",
    "simulation.parquet",
    "sparse_kinship.npz",
    "variants.parquet",
]


def get_values(serialized_result, name):
    return np.array(serialized_result["variables"][name]["values"])


def assert_result_equal(result, expected_result):
    """Compare every variable and attribute that was saved. A reader may add attributes."""
    actual = serialize_result(result)
    assert_equal(actual["variables"], expected_result["variables"])
    for name, value in expected_result["attrs"].items():
        assert_equal(actual["attrs"][name], value)


def read_vcf_calls():
    """Parse the source VCF into (sites, samples, 2) alleles; -1 is missing and -2 is padding."""
    lines = Path("sources/cohort.vcf").read_text().splitlines()
    records = [line.split("\t")[9:] for line in lines if not line.startswith("#")]
    calls = np.full((len(records), len(SAMPLE_IDS), 2), -2)
    for site, record in enumerate(records):
        for sample, call in enumerate(record):
            alleles = call.replace(".", "-1").replace("|", "/").split("/")
            calls[site, sample, : len(alleles)] = [int(allele) for allele in alleles]
    return calls


def read_bed_dosages():
    """Decode the source .bed into (variants, samples) ALT counts, with NaN for a missing call."""
    packed = np.fromfile("sources/cohort.bed", np.uint8, offset=3)
    bit_pairs = packed[:, None] >> np.arange(0, 8, 2) & 3
    padded_count = -(-len(SAMPLE_IDS) // 4) * 4
    return np.array([2, np.nan, 1, 0])[bit_pairs.reshape(-1, padded_count)[:, : len(SAMPLE_IDS)]]


def list_files(directory):
    return {str(path) for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("store", STORES)
def test_store_has_every_recorded_array(expected, store):
    cohort = ps.open_cohort(store)
    dataset = cohort.to_xarray()
    for name, array in expected[store]["arrays"].items():
        actual = serialize_array(dataset[name])
        assert actual["dtype"] == array["dtype"], name
        assert_array_equal(actual["values"], array["values"], err_msg=name)
    assert cohort.samples["iid"].tolist() == SAMPLE_IDS
    import_counts = {n for n in expected[store]["account"].values() if isinstance(n, int)}
    assert import_counts <= set(cohort.account.values())


def test_vcf_store_has_the_calls_of_its_source(released_files):
    assert_array_equal(ps.open_cohort("vcf.vcz").to_xarray()["call_genotype"], read_vcf_calls())


def test_bed_store_has_the_calls_and_sexes_of_its_source(released_files):
    dataset = ps.open_cohort("bed.vcz").to_xarray()
    calls = dataset["call_genotype"].to_numpy()
    assert_array_equal(np.where(calls < 0, np.nan, calls).sum(axis=2), read_bed_dosages())
    sexes = pd.read_csv("sources/cohort.fam", sep=" ", header=None)[4]
    assert_array_equal(dataset["sample_sex"], sexes.replace(0, -1))


@pytest.mark.parametrize("store", STORES)
def test_store_is_read_through_its_compute_layout(expected, store, monkeypatch):
    chunk_reads = []
    read_key = LocalStore.get

    async def record_read(self, key, *args, **kwargs):
        path = self.root / key
        if "call_genotype" in path.parts and path.name[0].isdigit():
            chunk_reads.append(path)
        return await read_key(self, key, *args, **kwargs)

    def check_scan():
        scan = ps.gwas(store, **MODEL, trait="height", chrom="1")
        for name in expected[store]["scan"]["variables"]:
            assert_allclose(scan[name], get_values(expected[store]["scan"], name), rtol=1e-6)

    monkeypatch.setattr(LocalStore, "get", record_read)
    check_scan()
    assert chunk_reads == []

    # Without the layout the same scan reads chunks, which shows that reads are recorded.
    shutil.rmtree(f"{store}/popstrat")
    Path(store, ".zmetadata").unlink(missing_ok=True)
    check_scan()
    assert chunk_reads


@pytest.mark.parametrize("store", STORES)
def test_every_block_of_the_layout_matches_the_standard_arrays(released_files, store):
    assert len(list(Path(store, "popstrat/blocks").glob("[0-9]*"))) > 1
    cohort = ps.open_cohort(store)
    # A sample subset is counted from the packed calls, and all samples from the stored counts.
    for filters in ({}, {"keep": SAMPLE_IDS[5:]}):
        actual = ps.variants(cohort, unfiltered=True, **filters)
        unpacked = ps.variants(cohort.to_xarray(), unfiltered=True, **filters)
        pd.testing.assert_frame_equal(actual, unpacked)


@pytest.mark.parametrize("name", SAVED_RESULTS)
def test_saved_result_loads_with_its_values_and_attributes(expected, name):
    result = ps.load(f"results/{name}")
    assert_result_equal(result, expected[f"results/{name}"])
    assert str(ps.summary(result))


def test_pc_files_have_the_recorded_eigenvectors(expected):
    pcs = ps.read_pcs("pcs.eigenvec")
    assert pcs["iid"].tolist() == SAMPLE_IDS
    eigenvectors = get_values(expected["results/pca.npz"], "sample_eigenvector")
    assert_allclose(pcs[["PC1", "PC2"]], eigenvectors, rtol=1e-12)


@pytest.mark.parametrize("open_reference", [lambda: "pcs", lambda: ps.load("results/pca.npz")])
def test_loadings_project_samples_as_recorded(expected, open_reference):
    projection = ps.project("bed.vcz", open_reference())
    eigenvectors = get_values(expected["results/projection.npz"], "sample_eigenvector")
    assert_allclose(projection["sample_eigenvector"], eigenvectors, atol=1e-6)


@pytest.mark.parametrize("name", ["kinship.zarr", "dense"])
def test_dense_kinship_has_the_recorded_matrix(expected, name):
    kinship = ps.read_kinship(name)
    assert kinship.samples["iid"].tolist() == SAMPLE_IDS
    matrix = kinship.take(np.arange(len(SAMPLE_IDS)))
    assert_array_equal(matrix, get_values(expected["grm"], "similarity"))


def test_sparse_kinship_files_match_the_saved_result(released_files):
    rows = np.arange(len(SAMPLE_IDS))
    matrix = ps.read_kinship("sparse").take(rows).toarray()
    saved = ps.read_kinship(ps.load("results/sparse_kinship.npz")).take(rows).toarray()
    assert_allclose(matrix, saved, rtol=1e-6)
    assert matrix[0, 2] > 0.3  # parent and child


@pytest.mark.parametrize("name", ["kinship.zarr", "dense", "sparse"])
def test_kinship_fits_the_recorded_mixed_model(expected, name):
    options = {"trait": "height", "kinship": name, "p_value": "asymptotic"}
    scan = ps.region_tests("bed.vcz", "sources/genes.bed", **MODEL, **options)
    assert_allclose(scan["p_value"], expected[name]["p_value"], rtol=1e-5)


def test_study_reruns_in_its_directory(expected):
    step_paths = ["study/steps/pcs.npz", "study/steps/hits.parquet"]
    for path in step_paths:
        assert_result_equal(ps.load(path), expected[path])
    Path("study/notes.txt").write_text("user notes")
    files_before = list_files("study")

    steps = ps.run_study("sources/study.yaml", "study")

    assert set(steps["status"]) <= {"made", "kept"}
    assert json.loads(Path("study/study.json").read_text())["complete"]
    assert {path for path in files_before - list_files("study") if ".vcz/" not in path} == set()
    assert Path("study/notes.txt").read_text() == "user notes"
    p_values = get_values(expected["study/steps/hits.parquet"], "p_value")
    assert_allclose(ps.load("study/steps/hits.parquet")["p_value"], p_values, rtol=1e-4)
    calls = ps.open_cohort("study/steps/cohort.vcz").to_xarray()["call_genotype"]
    assert_array_equal(calls[:900], expected["bed.vcz"]["arrays"]["call_genotype"]["values"][:900])


def test_calibration_reruns_in_its_directory(released_files):
    Path("calibration/notes.txt").write_text("user notes")
    files_before = list_files("calibration")
    mtime_before = Path("calibration/rates.tsv").stat().st_mtime

    calibration = ps.calibrate("bed.vcz", **MODEL, **CALIBRATION_OPTIONS, out="calibration")

    assert list_files("calibration") >= files_before
    assert Path("calibration/notes.txt").read_text() == "user notes"
    assert Path("calibration/rates.tsv").stat().st_mtime != mtime_before
    assert calibration.advice in Path("calibration/advice.txt").read_text()


def test_edited_outputs_of_the_release_are_not_overwritten(released_files):
    for path in ("study/tables/hits.tsv", "calibration/rates.tsv"):
        Path(path).write_text("edited")
    with pytest.raises(ps.InputError, match=r"hits\.tsv"):
        ps.run_study("sources/study.yaml", "study")
    with pytest.raises(ps.InputError, match=r"rates\.tsv"):
        ps.calibrate("bed.vcz", **MODEL, trait="height", out="calibration")
