import os

import pytest

from popstrat_dask.exceptions import InputError
from popstrat_dask.storage.output_directory import OutputFileSet
from popstrat_dask.storage.staging import write_atomically

OUTPUTS = OutputFileSet("record.json", {"format": 1, "kind": "test"}, "format", ["a", "figures/b"])


def write_outputs(directory, contents, **metadata):
    with OUTPUTS.stage_files(directory, **metadata) as staging_directory:
        (staging_directory / "figures").mkdir()
        for name, text in contents.items():
            (staging_directory / name).write_text(text)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def test_rerun_replaces_all_previous_outputs_and_keeps_permissions(tmp_path):
    write_outputs(tmp_path, {"a": "old", "figures/b": "old"})
    (tmp_path / "a").chmod(0o600)
    (tmp_path / "notes").write_text("user")
    write_outputs(tmp_path, {"a": "new"})
    contents = read_files(tmp_path)
    del contents["record.json"]
    assert contents == {"a": "new", "notes": "user"}
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o600


def test_failure_to_write_the_record_restores_previous_outputs(tmp_path):
    write_outputs(tmp_path, {"a": "old", "figures/b": "old"})
    expected = read_files(tmp_path)
    with pytest.raises(TypeError, match="not JSON serializable"):
        write_outputs(tmp_path, {"a": "new"}, value=object())
    assert read_files(tmp_path) == expected


def test_concurrent_run_is_refused(tmp_path):
    with OUTPUTS.stage_files(tmp_path), pytest.raises(InputError, match="Another run is writing"):
        write_outputs(tmp_path, {"a": "new"})
    assert os.listdir(tmp_path) == ["record.json"]


@pytest.mark.parametrize("record", ["", "[]", '{"format": 1, "kind": "other", "files": {}}'])
def test_foreign_record_is_not_replaced(tmp_path, record):
    (tmp_path / "record.json").write_text(record)
    with pytest.raises(InputError, match=r"Cannot replace .*record\.json"):
        write_outputs(tmp_path, {"a": "new"})
    assert read_files(tmp_path) == {"record.json": record}


def test_atomic_write_removes_only_abandoned_staging_directories(tmp_path):
    (tmp_path / ".partial-00000000-a").mkdir()
    with write_atomically(tmp_path / "a") as outer_path:
        outer_path.write_text("outer")
        assert outer_path.parent.stat().st_mode & 0o777 == 0o700
        with write_atomically(tmp_path / "a") as inner_path:
            inner_path.write_text("inner")
    assert os.listdir(tmp_path) == ["a"]
    assert (tmp_path / "a").read_text() == "outer"
