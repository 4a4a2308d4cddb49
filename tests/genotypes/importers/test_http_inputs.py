"""Imports from signed URLs, and from servers without range requests."""

import subprocess
import traceback

import dask
import pytest

import popstrat_dask as ps
from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.importers import inputs
from tests.genotypes.importers.support import build_vcf_records, read_store_files, write_vcf
from tests.helpers import draw_random_codes, run_popstrat, write_plink
from tests.http_server import serve_directory, sign_url

FILESET = ["a.bed", "a.bim", "a.fam"]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory, program):
    directory = tmp_path_factory.mktemp("inputs")
    codes = draw_random_codes(0, m=50, n=10, missing=0.1)
    write_plink(codes, directory / "a")
    subprocess.run(
        [program("bgzip"), write_vcf(directory / "b.vcf", *build_vcf_records(codes, ("2",)))],
        check=True,
    )
    write_vcf(directory / "c.vcf", *build_vcf_records(codes, ("3",)))
    ps.import_genotypes(directory / "*", directory / "expected")
    return directory


@pytest.mark.parametrize("ranges", ["supported", "ignored", "declined", "no length"])
def test_http_import_equals_local_import(input_directory, tmp_path, ranges):
    with serve_directory(input_directory, ranges=ranges) as server:
        urls = [f"{server.url}/{name}" for name in ("a", "b.vcf.gz", "c.vcf")]
        ps.import_genotypes(urls, tmp_path / "store")
    assert read_store_files(tmp_path / "store") == read_store_files(input_directory / "expected")


def test_large_bed_requires_range_requests(tmp_path):
    with open(write_plink(draw_random_codes(0), tmp_path / "a").with_suffix(".bed"), "r+b") as file:
        file.truncate(inputs.MAX_STREAMED_BED_BYTES + 1)
    with serve_directory(tmp_path, ranges="ignored") as server:
        result = run_popstrat("import", f"{server.url}/a.bed", "--out", tmp_path / "s", status=2)
    assert "does not support range requests" in result.output


def test_resigned_urls_resume_and_signature_is_not_disclosed(input_directory, tmp_path):
    names, store = [*FILESET, "b.vcf.gz", "c.vcf"], tmp_path / "store"
    with serve_directory(input_directory, secret="hunter1") as server:
        server.interrupted_files = {"c.vcf"}
        urls = [sign_url(server, name) for name in names]
        with dask.config.set(num_workers=1), pytest.raises(InputError, match="resumes") as caught:
            ps.import_genotypes(urls, store)
        assert "malformed" not in str(caught.value)
        assert "hunter" not in "".join(traceback.format_exception(caught.value))
        assert "hunter" not in repr(read_store_files(tmp_path))

        server.secret = "hunter2"
        output = run_popstrat("import", *urls, "--out", store, status=2).output
        assert "signature is invalid or has expired" in output
        server.interrupted_files = {"b.vcf.gz"}  # so the import succeeds only if it resumes
        output += run_popstrat(
            "import", *[sign_url(server, n) for n in names], "--out", store
        ).output
    assert "hunter" not in output
    assert read_store_files(store) == read_store_files(input_directory / "expected")


def test_signed_bed_without_signed_tables_is_explained(input_directory, tmp_path):
    with (
        serve_directory(input_directory, secret="hunter") as server,
        pytest.raises(InputError, match=r"a\.bim.*signed URL of each file"),
    ):
        ps.import_genotypes(sign_url(server, "a.bed"), tmp_path / "store")


def test_shared_token_applies_to_fileset_and_is_no_pattern(input_directory, tmp_path):
    with serve_directory(input_directory) as server:
        urls = [f"{server.url}/{name}?sig=a*[b]" for name in ("a", "b.vcf.gz", "c.vcf")]
        ps.import_genotypes(urls, tmp_path / "store")
    assert read_store_files(tmp_path / "store") == read_store_files(input_directory / "expected")
    with pytest.raises(InputError, match="Cannot reach"):
        ps.import_genotypes(urls, tmp_path / "server stopped")
