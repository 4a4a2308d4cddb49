import errno
import os
import signal
import stat
import subprocess
import sys
from fnmatch import fnmatch

import dask
import fsspec
import pytest
import xarray as xr

import popstrat_dask as ps
from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.importers import partition, staging
from popstrat_dask.genotypes.importers.vcf import Vcf
from popstrat_dask.genotypes.importers.workspace import Workspace
from tests.genotypes.importers.support import (
    assert_arrays_equal,
    build_vcf_records,
    read_arrays,
    read_store_files,
    write_vcf,
)
from tests.helpers import draw_random_codes, run_popstrat, write_plink

# Imports on one thread, and kills itself on reaching a chunk of the third partition.
KILLED_IMPORT_SCRIPT = """
import os, signal, sys, dask, popstrat_dask as ps
from popstrat_dask.genotypes.importers.workspace import Workspace
write = Workspace.write_file
def write_or_kill(self, name, data):
    if name == "store/call_genotype/70.0.0":
        os.kill(os.getpid(), signal.SIGKILL)
    write(self, name, data)
Workspace.write_file = write_or_kill
dask.config.set(num_workers=1)
ps.import_genotypes(sys.argv[1], sys.argv[2], chunk_size=1)
"""


@pytest.fixture
def vcf_path(tmp_path):
    """A file that makes four partitions at a chunk size of 1."""
    return write_vcf(
        tmp_path / "a.vcf", *build_vcf_records(draw_random_codes(0, m=100, n=10, missing=0.1))
    )


@pytest.fixture
def executed_tasks(monkeypatch):
    """Record the scans and the partitions that run."""
    done = []
    scan, write = staging._scan_partition, partition.PartitionWriter.write
    monkeypatch.setattr(
        staging, "_scan_partition", lambda *args: done.append("scan") or scan(*args)
    )
    monkeypatch.setattr(
        partition.PartitionWriter, "write", lambda *args: done.append(args[1]) or write(*args)
    )
    return done


def import_until_disk_full(name, *args, **options):
    """Import until the file `name` is file_name, with one thread."""
    write = Workspace.write_file

    def write_or_fail(self, file_name, data):
        if fnmatch(file_name, name):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, file_name, data)

    with pytest.MonkeyPatch.context() as patch, dask.config.set(num_workers=1):
        patch.setattr(Workspace, "write_file", write_or_fail)
        with pytest.raises(InputError, match=r"disk or its quota is full.*resumes"):
            ps.import_genotypes(*args, **options)


def assert_nothing_opens(store):
    for path in [store, *store.parent.glob(f"{store.name}.importing/*/store")]:
        with pytest.raises(InputError):
            ps.open_cohort(path)
        with pytest.raises((OSError, ValueError)):
            xr.open_zarr(path, consolidated=False)


def test_killed_import_resumes_to_identical_store(vcf_path, tmp_path, executed_tasks):
    store = tmp_path / "s"
    assert (
        subprocess.run([sys.executable, "-c", KILLED_IMPORT_SCRIPT, vcf_path, store]).returncode
        == -signal.SIGKILL
    )
    assert_nothing_opens(store)
    ps.import_genotypes(vcf_path, store, chunk_size=1)
    assert sorted(executed_tasks) == [2, 3]
    ps.import_genotypes(vcf_path, tmp_path / "expected", chunk_size=1)
    assert read_store_files(store) == read_store_files(tmp_path / "expected")
    assert {path.name for path in tmp_path.iterdir()} == {"a.vcf", "s", "expected"}


@pytest.mark.parametrize("name", ["scan/*of1", "done/0", "store/sample_id/0", "store/.zmetadata"])
def test_full_disk_at_any_step_preserves_old_store(vcf_path, tmp_path, name):
    store = tmp_path / "s"
    ps.import_genotypes(write_plink(draw_random_codes(1), tmp_path / "old"), store)
    old = read_store_files(store)
    import_until_disk_full(name, vcf_path, store, overwrite=True)
    assert read_store_files(store) == old
    ps.import_genotypes(vcf_path, store, overwrite=True)
    ps.import_genotypes(vcf_path, tmp_path / "expected")
    assert read_store_files(store) == read_store_files(tmp_path / "expected")


@pytest.mark.parametrize("change", ["input", "settings"])
def test_work_from_other_inputs_or_settings_is_not_used(vcf_path, tmp_path, executed_tasks, change):
    import_until_disk_full("done/3", vcf_path, tmp_path / "s", chunk_size=1)
    chunk_size = 2 if change == "settings" else 1
    if change == "input":  # in place, with the same size and modification time
        before = vcf_path.stat()
        vcf_path.write_text(vcf_path.read_text().replace("0/1", "1/1"))
        os.utime(vcf_path, ns=(before.st_atime_ns, before.st_mtime_ns))
    executed_tasks.clear()
    ps.import_genotypes(vcf_path, tmp_path / "s", chunk_size=chunk_size)
    assert 0 in executed_tasks
    assert ("scan" in executed_tasks) == (change == "input")  # a scan is valid for any chunk size
    ps.import_genotypes(vcf_path, tmp_path / "expected", chunk_size=chunk_size)
    assert read_store_files(tmp_path / "s") == read_store_files(tmp_path / "expected")


@pytest.mark.parametrize(
    ("deleted_pattern", "expected_tasks"),
    [
        ("*.calls", ["scan", 3]),
        ("store/variant_id/40", [1, 3]),
        ("store/popstrat/blocks/0", [0, 3]),
    ],
)
def test_deleted_working_files_are_recomputed(
    vcf_path, tmp_path, executed_tasks, deleted_pattern, expected_tasks
):
    import_until_disk_full("done/3", vcf_path, tmp_path / "s", chunk_size=1)
    next(tmp_path.glob(f"s.importing/*/{deleted_pattern}")).unlink()
    executed_tasks.clear()
    ps.import_genotypes(vcf_path, tmp_path / "s", chunk_size=1)
    assert set(executed_tasks) == set(expected_tasks)


def test_sex_table_is_stored_and_is_part_of_the_fingerprint(vcf_path, tmp_path):
    sex, store = tmp_path / "sex.tsv", tmp_path / "s"
    sex.write_text("IID\tsex\ns0\tM\ns1\tM\n")
    with pytest.MonkeyPatch.context() as patch:  # leaves the marker of a published import
        patch.setattr(Workspace, "discard_work", lambda self: None)
        ps.import_genotypes(vcf_path, store, sex=sex)
    sex.write_text("IID\tsex\ns2\tF\ns0\tM\n")
    output = run_popstrat("import", vcf_path, "--sex", sex, "--out", store, "--overwrite").output
    assert read_arrays(store)["sample_sex"].tolist() == [1, -1, 2] + [-1] * 7
    assert "samples of unknown sex: 8" in output


@pytest.mark.parametrize("fault", ["malformed", "unreadable"])
def test_finished_scans_survive_an_error_in_another_input(
    vcf_path, tmp_path, executed_tasks, fault
):
    records, samples = build_vcf_records(draw_random_codes(1, m=200, n=10), ("2",))
    other_vcf = write_vcf(tmp_path / "b.vcf", [*records, "2 99999 . A"], samples)
    scan = Vcf.read_batches

    def scan_or_fail(self, part):
        if fault == "unreadable" and self.name == str(other_vcf):
            raise OSError(errno.EIO, "Input/output error")
        return scan(self, part)

    with pytest.MonkeyPatch.context() as patch, dask.config.set(num_workers=1):
        patch.setattr(Vcf, "read_batches", scan_or_fail)
        with pytest.raises(InputError) as caught:
            ps.import_genotypes([vcf_path, other_vcf], tmp_path / "s")
    assert ("Input/output error" in str(caught.value)) == (fault == "unreadable")
    assert ("malformed" in str(caught.value).replace(str(tmp_path), "")) == (fault == "malformed")
    assert_nothing_opens(tmp_path / "s")

    other_vcf = write_vcf(tmp_path / "0.vcf", records, samples)  # changes the index of `vcf_path`
    executed_tasks.clear()
    ps.import_genotypes([vcf_path, other_vcf], tmp_path / "s")
    assert executed_tasks.count("scan") == 1
    ps.import_genotypes([vcf_path, other_vcf], tmp_path / "expected")
    assert read_store_files(tmp_path / "s") == read_store_files(tmp_path / "expected")


@pytest.mark.parametrize(
    ("directory_mode", "file_mode", "working_mode"),
    [(0o700, 0o644, 0o700), (0o2750, 0o640, 0o2750), (0o755, 0o600, 0o700)],
)
def test_overwrite_preserves_mode_and_group(
    vcf_path, tmp_path, directory_mode, file_mode, working_mode
):
    def get_access(path):
        return stat.S_IMODE(path.stat().st_mode), path.stat().st_gid

    store = tmp_path / "s"
    group = 12345 if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()])
    ps.import_genotypes(vcf_path, store)
    for path in [store, *store.rglob("*")]:
        os.chown(path, -1, group)
        path.chmod(directory_mode if path.is_dir() else file_mode)
    import_until_disk_full("done/0", vcf_path, store, overwrite=True)
    assert get_access(tmp_path / "s.importing") == (working_mode, group)
    ps.import_genotypes(vcf_path, store, overwrite=True)
    for path in [store, *store.rglob("*")]:
        assert get_access(path) == (directory_mode if path.is_dir() else file_mode, group)


def test_import_interrupted_during_cleanup_repeats_only_cleanup(vcf_path, tmp_path, executed_tasks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Workspace, "discard_work", lambda self: None)
        ps.import_genotypes(vcf_path, tmp_path / "s")
    executed_tasks.clear()
    assert ps.import_genotypes(vcf_path, tmp_path / "s").n_samples == 10
    assert not executed_tasks
    assert {path.name for path in tmp_path.iterdir()} == {"a.vcf", "s"}


def test_replacement_requires_overwrite_and_complete_store(vcf_path, tmp_path):
    store = tmp_path / "s"
    store.mkdir()  # an empty directory is nothing to lose
    ps.import_genotypes(vcf_path, store)
    old = read_store_files(store)
    assert "--overwrite" in run_popstrat("import", vcf_path, "--out", store, status=2).output
    vcf_path.write_text(vcf_path.read_text()[:-9])
    assert (
        "truncated"
        in run_popstrat("import", vcf_path, "--out", store, "--overwrite", status=2).output
    )
    assert read_store_files(store) == old
    assert {path.name for path in tmp_path.iterdir()} == {"a.vcf", "s"}


def test_store_is_restored_after_interrupt_between_renames(vcf_path, tmp_path):
    store = tmp_path / "s"
    ps.import_genotypes(vcf_path, store)
    old = read_store_files(store)
    import_until_disk_full("store/.zgroup", vcf_path, store, overwrite=True, chunk_size=9)
    store.rename(next(tmp_path.glob("s.importing/[0-9a-f]*")) / "old")
    with pytest.raises(InputError, match="exists already"):
        ps.import_genotypes(vcf_path, store)
    assert read_store_files(store) == old


@pytest.mark.parametrize("path", ["s", "s/thesis.tex", "s/.zgroup", "s.importing/notes.txt"])
def test_other_files_are_never_overwritten(vcf_path, tmp_path, path):
    (tmp_path / path).parent.mkdir(exist_ok=True)
    (tmp_path / path).write_text("mine")
    before = read_store_files(tmp_path)
    with pytest.raises(InputError, match=r"never overwritten|contains other files"):
        ps.import_genotypes(vcf_path, tmp_path / "s", overwrite=True)
    assert read_store_files(tmp_path) == before


def test_overwrite_preserves_symlink_to_store(vcf_path, tmp_path):
    ps.import_genotypes(vcf_path, tmp_path / "deep/down/s")
    (tmp_path / "link").symlink_to(tmp_path / "deep/down/s")
    ps.import_genotypes(vcf_path, f"{tmp_path}/link/", overwrite=True, chunk_size=50)
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "deep/down/s/variant_id/1").exists()


def test_object_storage(vcf_path, tmp_path, executed_tasks, monkeypatch):
    fs, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/s.vcz"
    ps.import_genotypes(vcf_path, url, chunk_size=1)
    with pytest.raises(InputError, match="exists already"):
        ps.import_genotypes(vcf_path, url)

    copy = type(fs).copy

    def copy_half(self, paths, targets):
        copy(self, paths[::2], targets[::2])
        raise ConnectionError("the network is down")

    with monkeypatch.context() as patch:
        patch.setattr(type(fs), "copy", copy_half)
        with pytest.raises(InputError, match="network is down"):
            ps.import_genotypes(vcf_path, url, overwrite=True, chunk_size=30)
    with pytest.raises(InputError, match="did not finish"):
        ps.open_cohort(url)
    assert not fs.exists(f"{url}/.zgroup")
    executed_tasks.clear()
    cohort = ps.import_genotypes(vcf_path, url, overwrite=True, chunk_size=30)
    assert not executed_tasks
    assert cohort.store.infos  # read through its compute layout

    ps.import_genotypes(vcf_path, tmp_path / "local", chunk_size=30)
    fs.get(url, str(tmp_path / "fetched"), recursive=True)
    assert read_store_files(tmp_path / "fetched") == read_store_files(tmp_path / "local")
    assert_arrays_equal(read_arrays(url), read_arrays(tmp_path / "local"))
    assert not fs.find(f"{url}.importing")
    fs.rm(f"memory://{tmp_path.name}", recursive=True)
