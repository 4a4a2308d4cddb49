import json
import tempfile
from pathlib import Path

import dask
import fsspec
import numpy as np
import pytest
import xarray as xr
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st

import popstrat_dask as ps
from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.importers import plan
from popstrat_dask.kernels.blocks import to_codes
from tests.genotypes.importers.support import (
    ALLELES,
    assert_import_fails,
    build_vcf_records,
    import_arrays,
    read_arrays,
    read_store_files,
    write_vcf,
)
from tests.helpers import draw_random_codes, run_popstrat, write_plink


@given(
    seed=st.integers(0, 1000),
    variant_count=st.integers(1, 60),
    sample_count=st.integers(1, 70),
    chunk_size=st.none() | st.integers(1, 70),
    buffer_bytes=st.integers(1, 2**16),
)
def test_any_split_and_order_of_a_cohort_stores_its_calls(
    seed, variant_count, sample_count, chunk_size, buffer_bytes
):
    """Distribute shuffled variants to a PLINK fileset and two VCFs, with permuted samples."""
    rng = np.random.default_rng(seed)
    codes = draw_random_codes(seed, variant_count, sample_count, missing=0.1)
    contigs = "2", "11"
    file_rows = np.array_split(rng.permutation(variant_count), 3)
    settings = {"popstrat.import.buffer-bytes": buffer_bytes}
    with tempfile.TemporaryDirectory() as name, dask.config.set(settings):
        directory = Path(name)
        bim = (
            write_plink(codes, directory / "all", contigs)
            .with_suffix(".bim")
            .read_text()
            .splitlines()
        )
        files = [write_plink(codes[file_rows[0]], directory / "a")]
        (directory / "a.bim").write_text("".join(f"{bim[j]}\n" for j in file_rows[0]))
        for name, rows in zip("bc", file_rows[1:], strict=True):
            order = rng.permutation(sample_count)
            records, samples = build_vcf_records(codes[:, order], contigs)
            text = [records[j] for j in rows], [samples[i] for i in order]
            files.append(write_vcf(directory / f"{name}.vcf", *text))
        cohort = ps.import_genotypes(files[::-1], directory / "s", chunk_size=chunk_size)
        actual = read_arrays(directory / "s")
        minor_counts = to_codes(cohort.count_all_variants().read_calls())
    assert actual["variant_id"].tolist() == [f"v{j}" for j in range(variant_count)]
    assert (actual["call_genotype"] == ALLELES[codes]).all()
    assert (actual["call_genotype_mask"] == (codes == 3)[..., None]).all()
    assert actual["region_index"][:, 5].sum() == variant_count
    is_called = codes < 3
    is_flipped = (codes * is_called).sum(axis=1) > is_called.sum(axis=1)
    assert (minor_counts == np.where(is_flipped[:, None] & is_called, 2 - codes, codes)).all()


@pytest.fixture
def bed_path(tmp_path):
    return write_plink(draw_random_codes(0, m=200, n=30), tmp_path / "a")


def test_every_chunk_is_written_in_zarr_format_2(bed_path, tmp_path):
    """Zarr 2 would read an absent chunk, here of an all-false mask, as uninitialised memory."""
    ps.import_genotypes(bed_path, tmp_path / "s", chunk_size=30)
    for directory in (tmp_path / "s").glob("[cv]a[lr]*"):
        assert json.loads((directory / ".zarray").read_text())["zarr_format"] == 2
        assert sorted(path.name.split(".")[0] for path in directory.glob("[0-9]*")) == list(
            "0123456"
        )
    dataset = xr.open_zarr(tmp_path / "s", consolidated=True)
    assert dataset.call_genotype.dtype == np.int8
    assert not dataset.call_genotype_mask.values.any()


def test_sgkit_reads_the_same_calls(tmp_path):
    import sgkit

    codes = draw_random_codes(0, m=50, n=30, missing=0.1)
    ps.import_genotypes(write_plink(codes, tmp_path / "a"), tmp_path / "s", chunk_size=7)
    dataset = sgkit.load_dataset(tmp_path / "s")
    assert (dataset.call_genotype.values == ALLELES[codes]).all()
    assert dataset.sample_id.values.tolist() == [f"s{i}" for i in range(30)]
    assert (sgkit.variant_stats(dataset).variant_n_called.values == (codes < 3).sum(axis=1)).all()


def test_a_cluster_writes_the_same_bytes(tmp_path, two_workers, monkeypatch):
    codes = draw_random_codes(0, m=200, n=30, missing=0.1)
    write_plink(codes, tmp_path / "a")
    write_vcf(tmp_path / "b.vcf", *build_vcf_records(codes, ("2",)))
    monkeypatch.chdir(tmp_path)  # not the workers' directory
    ps.import_genotypes(["a", "b.vcf"], "threads", chunk_size=2)
    with Client(two_workers):
        ps.import_genotypes(["a", "b.vcf"], "cluster", chunk_size=2)
        (tmp_path / "a.bim").write_text("1 v 0 5 A C\n")
        assert_import_fails("a", tmp_path, "1 variants of its .bim")
    assert read_store_files(tmp_path / "cluster") == read_store_files(tmp_path / "threads")


def test_inputs_may_be_urls(tmp_path):
    codes = draw_random_codes(0, m=50, n=10, missing=0.1)
    (tmp_path / "in").mkdir()
    write_plink(codes, tmp_path / "in/a")
    write_vcf(tmp_path / "in/b.vcf", *build_vcf_records(codes, ("2",)))
    fs, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    fs.put(str(tmp_path / "in"), url, recursive=True)
    ps.import_genotypes(tmp_path / "in/*", tmp_path / "local")
    assert len(import_arrays(f"{url}/*", tmp_path / "remote")["variant_id"]) == 100
    assert read_store_files(tmp_path / "remote") == read_store_files(tmp_path / "local")
    assert_import_fails(f"{url}/c", tmp_path, "No file matches")
    fs.rm(url, recursive=True)


def test_aliases_of_a_contig_are_one_contig(tmp_path):
    records = {"a": ["chr1 9", "chrX 1"], "b": ["1 5", "2 1"]}
    for name, loci in records.items():
        write_vcf(tmp_path / f"{name}.vcf", [f"{locus} . A C . . . GT 0/1 0/0" for locus in loci])
    actual = import_arrays(tmp_path / "*.vcf", tmp_path / "s")
    assert actual["contig_id"].tolist() == ["1", "2", "chrX"]
    assert actual["variant_contig"].tolist() == [0, 0, 1, 2]


def test_files_must_have_the_same_samples_and_disjoint_variants(tmp_path):
    a = write_vcf(tmp_path / "a.vcf", ["1 5 . A C . . . GT 0/1 0/0"])
    b = write_vcf(tmp_path / "b.vcf", ["2 5 . A C . . . GT 0/1 0/0"], samples=["a", "c"])
    assert_import_fails([a, b], tmp_path, "different samples.*first: 'b'.*second: 'c'")
    write_vcf(b, ["1 5 . A G . . . GT 0/1 0/0", "1 5 . A C . . . GT 0/1 0/0"])
    with pytest.raises(InputError, match="1:5:A:C is both in"):
        ps.import_genotypes([a, b], tmp_path / "s")
    assert not (tmp_path / "s").exists()
    write_vcf(b, ["1 5 . A G . . . GT 0/1 0/0"])
    assert import_arrays([b, a, a], tmp_path / "s")["variant_allele"][:, 1].tolist() == ["C", "G"]


def test_invalid_arguments_are_rejected(bed_path, tmp_path):
    assert_import_fails(tmp_path / "chr*.vcf", tmp_path, "No file matches")
    assert_import_fails(tmp_path, tmp_path, "is a directory")
    assert_import_fails([], tmp_path, "No files")
    assert_import_fails(bed_path, tmp_path, "chunk_size must be .* got 0", chunk_size=0)
    assert_import_fails(bed_path, tmp_path, "min_dp must be non-negative, got -1", min_dp=-1)
    assert_import_fails(bed_path, tmp_path, "tree sequences only", sample_names=["a"])
    assert "nosuch" in run_popstrat("import", bed_path, "--out", "nosuch://a/b", status=2).output
    result = run_popstrat("import", tmp_path / "none.vcf", "--out", tmp_path / "s", status=2)
    assert "No file matches" in result.output


@pytest.mark.parametrize(
    ("sample_count", "site_count", "max_file_count"),
    [(500, 80e6, 30e3), (40_000, 2e6, 30e3), (200_000, 1e5, 15e3), (40_000, 100e6, 200e3)],
)
def test_default_chunks_bound_files_and_memory(sample_count, site_count, max_file_count):
    size = plan.choose_chunk_size(int(site_count), 2 * sample_count)
    assert 12 * site_count / size < max_file_count  # eleven arrays and the layout
    assert 2 * sample_count * size <= 2**29
