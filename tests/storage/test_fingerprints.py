import os

import numpy as np
import pytest

from popstrat_dask.exceptions import InputError
from popstrat_dask.storage.fingerprints import (
    DigestCache,
    compute_digest,
    fingerprint_metadata,
    get_file_version,
    hash_values,
)


@pytest.fixture
def data_file(tmp_path):
    (tmp_path / "a").write_text("one")
    return tmp_path / "a"


def rewrite_with_same_size_and_time(path):
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the kernel's clock is coarse
        path.write_text("two")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_digests_equal_those_of_release_0_1_0(tmp_path, data_file):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/b").write_text("two")
    assert [compute_digest(data_file), compute_digest(tmp_path)] == [
        "fe8d7a873dc48961a6af334c996b2cb3ce37149d5ce9c9253952a54c6a92c1ad",
        "2b705203014214f8336ebf9dbb4472f84c426274619d99c037f280ca34e5accf",
    ]


@pytest.mark.parametrize("max_uncached_bytes", [0, 100])
def test_digest_detects_rewrite_with_same_size_and_time(data_file, max_uncached_bytes):
    cache = DigestCache({}, max_uncached_bytes)
    old_digest = cache.compute_digest(data_file)
    rewrite_with_same_size_and_time(data_file)
    assert old_digest != cache.compute_digest(data_file) == compute_digest(data_file)


def test_cached_digest_is_reused_and_unused_entries_are_dropped(data_file):
    cache = DigestCache({}, max_uncached_bytes=0)
    cache.compute_digest(data_file)
    entries = dict.fromkeys(cache.used_entries, "cached")
    cache = DigestCache(entries | {"unused": "digest"}, max_uncached_bytes=0)
    assert cache.compute_digest(data_file) == "cached"
    assert cache.used_entries == entries


def test_only_metadata_fingerprint_covers_change_time(data_file):
    version, fingerprint = get_file_version(data_file), fingerprint_metadata(data_file)
    rewrite_with_same_size_and_time(data_file)
    assert get_file_version(data_file) == version
    assert fingerprint_metadata(data_file) != fingerprint
    data_file.write_text("three")
    assert get_file_version(data_file) != version


def test_missing_file_has_no_version_or_fingerprint(tmp_path):
    assert get_file_version(tmp_path / "a") is None
    with pytest.raises(InputError, match="no longer exists"):
        fingerprint_metadata(tmp_path / "a")


def test_hash_covers_every_element_of_a_long_array():
    values = np.zeros(10_000)
    expected = hash_values("name", values.copy())
    assert hash_values("name", values) == expected
    values[5_000] = 1
    assert hash_values("name", values) != expected
