import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from popstrat_dask.storage.filesystems import strip_query, strip_signature
from popstrat_dask.storage.remote_file import open_remote
from tests.http_server import serve_directory

CONTENT = bytes(range(251)) * 4


@pytest.mark.parametrize(
    ("url", "without_query", "without_signature"),
    [
        ("https://h/a.bed?X-Amz-Date=1&X-Amz-Signature=2", "https://h/a.bed", "https://h/a.bed"),
        ("https://h/a.bed?sv=1&se=2&sp=r&sig=3", "https://h/a.bed", "https://h/a.bed"),
        ("https://h/get?id=7&Signature=2&set=b", "https://h/get", "https://h/get?id=7&set=b"),
        ("s3://bucket/chr?.vcf", "s3://bucket/chr?.vcf", "s3://bucket/chr?.vcf"),
        ("chr?.vcf", "chr?.vcf", "chr?.vcf"),
    ],
)
def test_query_and_signature_are_stripped(url, without_query, without_signature):
    assert strip_query(url) == without_query
    assert strip_signature(url) == without_signature


@pytest.fixture(scope="module", params=["supported", "ignored", "declined", "no length"])
def url(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("http")
    (directory / "file").write_bytes(CONTENT)
    with serve_directory(directory, ranges=request.param) as server:
        yield f"{server.url}/file"


@given(
    reads=st.lists(st.tuples(st.integers(0, 1100), st.integers(0, 1100)), max_size=3),
    sequential=st.booleans(),
)
def test_remote_file_reads_any_range(url, reads, sequential):
    with open_remote(url, sequential=sequential) as file:
        assert file.seek(0, os.SEEK_END) == len(CONTENT)
        for offset, byte_count in reads:
            file.seek(offset)
            assert file.read(byte_count) == CONTENT[offset : offset + byte_count]
