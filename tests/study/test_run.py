"""Reuse, replacement and protection of the files in an output directory."""

import json
import os
import shutil

import fsspec
import pandas as pd
import pytest

import popstrat_dask as ps
from popstrat_dask.io.samples import read_sample_table
from popstrat_dask.storage.fingerprints import hash_values
from popstrat_dask.storage.output_directory import lock_output_directory
from popstrat_dask.study import run
from popstrat_dask.study.columns import SYNTHETIC_COLUMNS
from popstrat_dask.study.directory import StudyDirectory
from tests.helpers import run_popstrat, write_plink
from tests.http_server import serve_directory, sign_url

ALL_STEPS = ["cohort", "pcs", "hits"]
OUTPUT_STEMS = ("hits", "report")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_record(small_study):
    return json.loads((small_study.out / "study.json").read_text())


def test_step_result_equals_api_result(small_study):
    steps = ps.run_study(small_study.file, small_study.out, seed=7).set_index("step")
    cohort = ps.import_genotypes(small_study.data / "a.bed", small_study.data / "a.vcz")
    expected = ps.region_tests(
        cohort,
        small_study.data / "genes.bed",
        pheno=small_study.data / "samples.tsv",
        trait="sbp",
        pcs=ps.pca(cohort, n_pcs=2, prune=False, seed=7),
        p_value="asymptotic",
    )
    assert expected["p_value"].notna().all()
    pd.testing.assert_frame_equal(ps.load(steps["file"]["hits"]), expected)
    written = pd.read_csv(small_study.out / "tables/hits.tsv", sep="\t")
    assert written["p_value"].tolist() == pytest.approx(expected["p_value"].tolist())
    record = read_record(small_study)
    assert (record["format"], record["seed"], record["complete"]) == (1, 7, True)
    assert record["steps"]["pcs"]["options"] == {
        "seed": 7,
        "cohort": "$cohort",
        "n_pcs": 2,
        "prune": False,
    }
    assert record["versions"]["pandas"] == pd.__version__
    assert sorted(os.listdir(small_study.out)) == ["report.html", "steps", "study.json", "tables"]


def test_only_changed_steps_rerun(small_study, monkeypatch):
    assert small_study.run_study() == ALL_STEPS
    before = read_files(small_study.out)
    (small_study.data / "a.bed").touch()
    small_study.edit_file("", "# a remark\n")
    assert small_study.run_study() == []
    assert read_files(small_study.out) == before
    small_study.edit_file("The tests.", "<b>Other</b> words.")
    assert small_study.run_study() == []
    assert "&lt;b&gt;Other" in (small_study.out / "report.html").read_text()
    assert small_study.run_study(settings={"n_pcs": 3}) == ["pcs", "hits"]
    assert small_study.run_study() == ["pcs", "hits"]
    (small_study.out / "steps/hits.parquet").unlink()
    assert small_study.run_study() == ["hits"]
    monkeypatch.setattr(run, "fingerprint_program", lambda: "newer")
    assert small_study.run_study() == ["pcs", "hits"]


def test_content_change_with_same_size_and_time_reruns_steps(small_study):
    small_study.run_study()
    for name, old, new, expected_steps in [
        ("genes.bed", "\t6000\tA", "\t5000\tA", ["hits"]),
        ("a.bim", "v1 0 200", "v1 0 201", ALL_STEPS),
    ]:
        path = small_study.data / name
        status = path.stat()
        path.write_text(path.read_text().replace(old, new))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert small_study.run_study() == expected_steps


def test_input_store_is_read_in_place_and_fingerprinted(small_study):
    store = small_study.data / "a.vcz"
    ps.import_genotypes(small_study.data / "a.bed", store)
    small_study.edit_file("data/a.bed", "data/a.vcz")
    assert small_study.run_study() == ALL_STEPS
    assert small_study.run_study() == []
    assert not (small_study.out / "steps/cohort.vcz").exists()
    ps.import_genotypes(
        write_plink(small_study.codes[::-1], small_study.data / "b"), store, overwrite=True
    )
    assert small_study.run_study() == ALL_STEPS


def test_moved_study_keeps_its_results(small_study, tmp_path):
    small_study.run_study()
    moved = shutil.copytree(small_study.file.parent, tmp_path / "elsewhere")
    out = shutil.copytree(small_study.out, tmp_path / "copy", copy_function=shutil.copy)
    assert set(ps.run_study(moved / "study.yaml", out)["status"]) == {"kept"}


def test_failed_step_keeps_its_previous_result_and_the_next_run_resumes(small_study):
    small_study.run_study()
    expected = {
        path: data
        for path, data in read_files(small_study.out).items()
        if path.stem in OUTPUT_STEMS
    }
    small_study.edit_file("trait: sbp", "trait: sbp\n      n_pcs: 9")
    with pytest.raises(ps.InputError, match=r"line 11: step hits failed.*n_pcs is 9"):
        small_study.run_study(settings={"n_pcs": 3})
    assert len(expected) == 3
    assert expected.items() <= read_files(small_study.out).items()
    assert not read_record(small_study)["complete"]
    small_study.file.write_text(small_study.text)
    assert small_study.run_study(settings={"n_pcs": 3}) == ["hits"]


def test_failed_optional_step_keeps_its_previous_result_out_of_the_report(small_study):
    small_study.edit_file("", "    optional: true\n")
    small_study.run_study()
    expected = (small_study.out / "steps/hits.parquet").read_bytes()
    small_study.edit_file("trait: sbp", "trait: dbp")
    assert small_study.run_study() == []
    assert (small_study.out / "steps/hits.parquet").read_bytes() == expected
    assert read_record(small_study)["steps"]["hits"]["key"] is None
    assert not (small_study.out / "tables/hits.tsv").exists()


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("trait: sbp", "trait: spb"),
        ("trait: sbp", "trait: sbp,spb"),
        ("trait: sbp", "trait: sbp\n      covariates: [land, spb]"),
        ("", "  by_group:\n    anova: {pcs: $pcs, groups: $samples, column: spb}\n"),
        (
            "",
            "  top:\n    differentiated_regions: {cohort: $cohort, pheno: $samples, group: spb}\n",
        ),
    ],
)
def test_unknown_column_is_refused_before_any_work(small_study, old, new, check):
    small_study.edit_file(old, new)
    with pytest.raises(ps.InputError, match=r"line \d+: step \w+ cannot run.*'spb'"):
        small_study.run_study(check=check)
    assert not small_study.out.exists()


def test_columns_of_a_synthetic_cohort_are_checked(tmp_path):
    with pytest.raises(ps.InputError, match="Did you mean 'status'"):
        ps.run_study("association", tmp_path, settings={"trait": "staus"}, check=True)
    samples = ps.synthetic_cohort(tmp_path, n_samples=50, n_chromosomes=1).samples
    assert tuple(read_sample_table(samples).columns) == SYNTHETIC_COLUMNS


def test_import_key_that_covers_the_program_is_migrated(small_study):
    small_study.run_study()
    stored = read_record(small_study)
    stored |= {"code": "earlier", "versions": {"numpy": "1", "pandas": "2", "scipy": "3"}}
    file_digests = stored["steps"]["cohort"]["options"]["files"].values()
    options = {"files": ["a.bed", "a.bed", "a.bim", "a.fam", *file_digests]}
    key_parts = [["earlier", "1", "3", "2"], stored["versions"], "import_genotypes", options]
    stored["steps"]["cohort"]["key"] = hash_values(*key_parts)
    (small_study.out / "study.json").write_text(json.dumps(stored))
    assert small_study.run_study() == []


def test_later_record_format_is_refused(small_study):
    small_study.run_study()
    stored = read_record(small_study)
    (small_study.out / "study.json").write_text(json.dumps(stored | {"format": 0}))
    assert small_study.run_study() == []
    (small_study.out / "study.json").write_text(json.dumps(stored | {"format": 2}))
    with pytest.raises(ps.InputError, match="has format version 2"):
        small_study.run_study()


def test_replaced_results_keep_their_permissions(small_study):
    small_study.run_study()
    expected = {"steps/cohort.vcz": 0o700, "steps/pcs.npz": 0o600, "tables/hits.tsv": 0o640}
    for name, mode in expected.items():
        (small_study.out / name).chmod(mode)
    write_plink(small_study.codes[::-1], small_study.data / "a")
    assert small_study.run_study() == ALL_STEPS
    assert {name: (small_study.out / name).stat().st_mode & 0o777 for name in expected} == expected


@pytest.mark.parametrize("is_record_written", [False, True])
def test_run_interrupted_during_replacement_does_not_keep_the_previous_result(
    small_study, monkeypatch, is_record_written
):
    small_study.run_study()
    write_record = StudyDirectory.write_record

    def write_and_interrupt(directory):
        is_replacing = directory.entries["pcs"]["options"]["n_pcs"] == 3
        if is_record_written or not is_replacing:
            write_record(directory)
        if is_replacing:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(StudyDirectory, "write_record", write_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            small_study.run_study(settings={"n_pcs": 3})
    assert small_study.run_study(settings={"n_pcs": 3}) == ["pcs", "hits"]
    assert ps.load(small_study.out / "steps/pcs.npz").sizes["components"] == 3


def test_run_interrupted_before_publication_recovers(small_study, monkeypatch):
    write = StudyDirectory.write_record

    def write_and_stop(directory):
        write(directory)
        if "cohort" in directory.entries:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(StudyDirectory, "write_record", write_and_stop)
        with pytest.raises(KeyboardInterrupt):
            small_study.run_study()
    assert small_study.run_study() == ALL_STEPS


def test_removed_step_deletes_only_its_files(small_study):
    small_study.run_study()
    (small_study.out / "tables/notes.txt").write_text("mine")
    small_study.file.write_text(
        small_study.text.partition("  hits:")[0].replace("  samples: data/samples.tsv\n", "")
    )
    assert small_study.run_study() == []
    assert os.listdir(small_study.out / "tables") == ["notes.txt"]
    assert sorted(os.listdir(small_study.out / "steps")) == ["cohort.vcz", "pcs.npz"]


@pytest.mark.parametrize(
    "name", ["report.html", "study.json", "tables/hits.tsv", "steps/cohort.vcz"]
)
def test_foreign_file_is_never_replaced(small_study, name):
    (small_study.out / name).parent.mkdir(parents=True)
    (small_study.out / name).write_text("mine")
    with pytest.raises(ps.InputError, match=name):
        small_study.run_study()
    assert read_files(small_study.out) == {small_study.out / name: b"mine"}


def test_conflicting_output_directory_is_rejected(small_study):
    small_study.run_study()
    before = read_files(small_study.out)
    with pytest.raises(ps.InputError, match="is a result of this study"):
        small_study.run_study(settings={"genotypes": small_study.out / "steps/cohort.vcz"})
    with pytest.raises(ps.InputError, match="contains the study 'study'"):
        ps.run_study("association", small_study.out)
    with lock_output_directory(small_study.out), pytest.raises(ps.InputError, match="Another run"):
        small_study.run_study()
    assert read_files(small_study.out) == before
    (small_study.out / "tables/hits.tsv").write_text("mine")
    with pytest.raises(ps.InputError, match=r"hits\.tsv: it has been changed"):
        small_study.run_study(settings={"n_pcs": 3})
    assert read_files(small_study.out) == before | {small_study.out / "tables/hits.tsv": b"mine"}


def test_output_directory_inside_an_input_store_is_refused(small_study):
    store = small_study.data / "a.vcz"
    ps.import_genotypes(small_study.data / "a.bed", store)
    with pytest.raises(ps.InputError, match="inside the store"):
        ps.run_study(small_study.file, store / "out", settings={"genotypes": store})
    assert not (store / "out").exists()


def test_input_change_during_run_raises(small_study):
    def change_input(step):
        if step == "hits":
            (small_study.data / "genes.bed").write_text("1\t0\t9000\tC\n")

    with pytest.raises(ps.InputError, match="changed while the study ran"):
        small_study.run_study(on_step=change_input)
    assert "hits" not in read_record(small_study)["steps"]


def test_url_is_fingerprinted_and_credentials_are_not_recorded(small_study):
    url, text = (
        "memory://me:hunter2@host/samples.tsv",
        (small_study.data / "samples.tsv").read_text(),
    )
    for content, expected_steps in [
        (text, ALL_STEPS),
        (text, []),
        (text.replace("s9\t", "x9\t"), ["hits"]),
    ]:
        with fsspec.open(url, "w") as file:
            file.write(content)
        assert small_study.run_study(settings={"samples": url}) == expected_steps
    assert read_record(small_study)["settings"]["samples"] == "memory://***@host/samples.tsv"
    assert not any(b"hunter2" in content for content in read_files(small_study.out).values())


def test_grid_reuses_cells_and_labels_rows(small_study):
    small_study.edit_file("", "    grid: {n_pcs: [0, 1]}\n")
    assert small_study.run_study() == ["cohort", "pcs", "hits.0", "hits.1", "hits"]
    small_study.edit_file("[0, 1]", "[0, 2, 1]")
    assert small_study.run_study() == ["hits.2", "hits"]
    joined = ps.load(small_study.out / "steps/hits.parquet").query("n_pcs == '2'")
    cell = ps.load(small_study.out / "steps/hits-2.parquet")
    assert joined["p_value"].tolist() == cell["p_value"].tolist()


def test_failed_optional_step_is_reported_and_retried(small_study, monkeypatch):
    small_study.edit_file("", "    optional: true\n    grid: {n_pcs: [1, 2]}\n")
    call = run._StudyRunner._call_function

    def call_or_fail(self, step, root):
        if step.name == "hits.2":
            raise ps.InputError("Too little memory.")
        return call(self, step, root)

    with monkeypatch.context() as patch:
        patch.setattr(run._StudyRunner, "_call_function", call_or_fail)
        assert small_study.run_study() == ["cohort", "pcs", "hits.1", "hits"]
    assert "Too little memory." in (small_study.out / "report.html").read_text()
    assert small_study.run_study() == ["hits.2", "hits"]
    assert "Too little memory." not in (small_study.out / "report.html").read_text()
    assert set(pd.read_csv(small_study.out / "tables/hits.tsv", sep="\t")["n_pcs"]) == {1, 2}


def test_output_path_is_passed_to_dependent_step(small_study):
    small_study.edit_file("  hits:\n", "  matrix:\n    write_kinship: {cohort: $cohort}\n  hits:\n")
    small_study.edit_file("pcs: $pcs", "kinship: $matrix")
    small_study.run_study()
    assert (small_study.out / "steps/matrix.grm.bin").stat().st_size == 4 * 100 * 101 // 2
    assert ps.load(small_study.out / "steps/hits.parquet").attrs["settings"]["kinship"]


def test_run_command_applies_settings_seed_and_check(small_study):
    small_study.edit_file("title: Small", "seed: 5")
    assert (
        "steps checked: 3"
        in run_popstrat("run", small_study.file, "--check", "--out", small_study.out).output
    )
    assert not small_study.out.exists()
    run_popstrat("run", small_study.file, "--set", "n_pcs={common: 1}", "--out", small_study.out)
    assert read_record(small_study)["seed"] == 5
    assert read_record(small_study)["steps"]["pcs"]["options"]["n_pcs"] == {"common": 1}
    assert (
        "steps kept: 1"
        in run_popstrat("run", small_study.file, "--seed", 0, "--out", small_study.out).output
    )
    assert read_record(small_study)["seed"] == 0
    for arguments, message in [
        ([small_study.file, "--set", "npcs=1"], "Did you mean 'n_pcs'"),
        ([small_study.file, "--set", "n_pcs"], "NAME=VALUE"),
        (["asociation"], "Did you mean 'association'"),
    ]:
        assert message in run_popstrat("run", *arguments, "--out", small_study.out, status=2).output


def test_new_study_never_overwrites(tmp_path):
    copy = tmp_path / "mine.yaml"
    run_popstrat("new-study", "--out", copy)
    assert "gene_tests" in ps.run_study(copy, tmp_path / "out", check=True)["step"].tolist()
    copy.write_text("edited")
    run_popstrat("new-study", "relatedness-paper", "--out", copy, status=2)
    assert copy.read_text() == "edited"


@pytest.mark.parametrize("has_grid", [False, True])
def test_resigned_url_repeats_nothing_and_is_not_stored(small_study, has_grid):
    if has_grid:
        small_study.edit_file("      pheno: $samples\n", "")
        small_study.edit_file("", "    grid: {pheno: $samples}\n")
    snapshots = []
    with serve_directory(small_study.data) as server:
        for server.secret in ("secret1", "secret2"):
            url = sign_url(server, "samples.tsv")
            steps = small_study.run_study(settings={"samples": [url] if has_grid else url})
            snapshots.append(read_files(small_study.out))
    assert steps == []
    assert snapshots[0] == snapshots[1]
    assert not [path for path, content in snapshots[0].items() if b"secret1" in content]


def test_fileset_behind_a_shared_token_is_fingerprinted_whole(small_study):
    with serve_directory(small_study.data) as server:
        settings = {"genotypes": f"{server.url}/a.bed?sig=secret"}
        assert small_study.run_study(settings=settings) == ALL_STEPS
        bim = small_study.data / "a.bim"
        bim.write_text(bim.read_text().replace("v1 0 200", "v1 0 201"))
        assert small_study.run_study(settings=settings) == ALL_STEPS
