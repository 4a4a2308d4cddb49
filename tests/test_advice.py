"""The output directory of a calibration: which files a run replaces, preserves and rejects."""

import json
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

import popstrat_dask as ps
from popstrat_dask import advice
from popstrat_dask.calibration import candidates
from popstrat_dask.calibration.candidates import Candidate
from popstrat_dask.report import calibration_page
from popstrat_dask.structure import relatives
from tests.helpers import run_popstrat


@pytest.fixture(scope="module")
def initial_calibration(tmp_path_factory):
    """Run one calibration, and return its options, result and output directory."""
    directory = tmp_path_factory.mktemp("advice")
    results = []
    evaluate_candidates = advice.evaluate_candidates
    synthetic = ps.synthetic_cohort(directory, n_samples=200)
    options = {"cohort": directory / "cohort.vcz", "pheno": synthetic.samples, "trait": "sbp"}
    options |= {"regions": synthetic.genes, "replicates": 50, "alpha": 0.2}

    def record_result(*arguments):
        results.append(evaluate_candidates(*arguments))
        return results[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(advice, "evaluate_candidates", record_result)
        ps.calibrate(**options, out=directory / "out")
    return SimpleNamespace(options=options, result=results[0], path=directory / "out")


@pytest.fixture
def output_directory(initial_calibration, tmp_path):
    return shutil.copytree(initial_calibration.path, tmp_path / "out")


@pytest.fixture
def rerun_calibration(initial_calibration, output_directory, monkeypatch):
    """Return a function that reruns with a fixed `choice`, without simulation or figures."""

    def run_calibration(choice, **options):
        monkeypatch.setattr(
            advice,
            "evaluate_candidates",
            lambda *_: replace(initial_calibration.result, choice=choice),
        )
        monkeypatch.setattr(calibration_page, "write_calibration_report", lambda *_: None)
        return ps.calibrate(**initial_calibration.options, **options, out=output_directory)

    return run_calibration


def read_files(directory):
    return {p.relative_to(directory).as_posix(): p.read_bytes() for p in directory.rglob("*.*")}


def test_the_record_lists_every_file(output_directory):
    recorded_files = set(json.loads((output_directory / "calibration.json").read_text())["files"])
    assert recorded_files == set(read_files(output_directory)) - {"calibration.json"}
    assert {"report.html", "figures/pcs_rare.pdf", "recommended.eigenvec"} <= recorded_files


@pytest.mark.parametrize("name", ["advice.txt", "recommended.eigenvec", "figures/power.pdf"])
def test_an_edited_file_is_never_replaced(output_directory, rerun_calibration, name):
    (output_directory / name).write_text("user data")
    expected = read_files(output_directory)
    with pytest.raises(ps.InputError, match=f"{name}: it has been changed"):
        rerun_calibration(Candidate("", 0))
    assert read_files(output_directory) == expected


def test_a_second_run_removes_what_is_stale_and_keeps_the_users_files(
    output_directory, rerun_calibration
):
    user_files = {"recommended.docx", "figures/pcs_user.png"}
    for name in user_files:
        (output_directory / name).write_text("user data")
    (output_directory / "rates.tsv").chmod(0o600)
    rerun_calibration(Candidate("", 0))
    output_files = {"calibration.json", "advice.txt", "candidates.tsv", "rates.tsv"}
    assert set(read_files(output_directory)) == user_files | output_files
    assert (output_directory / "rates.tsv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"files": None}, "it is damaged"), ({"format_version": 2}, "has format version 2")],
)
def test_unreadable_record_is_refused(output_directory, rerun_calibration, changes, message):
    record = json.loads((output_directory / "calibration.json").read_text())
    (output_directory / "calibration.json").write_text(json.dumps(record | changes))
    expected = read_files(output_directory)
    with pytest.raises(ps.InputError, match=message):
        rerun_calibration(Candidate("", 0))
    assert read_files(output_directory) == expected


def test_earlier_recommendation_is_refused_as_input_of_its_own_directory(
    output_directory, rerun_calibration, monkeypatch
):
    monkeypatch.chdir(output_directory.parent)
    result = rerun_calibration(Candidate("common", 2, True))
    expected = read_files(output_directory)
    for inputs in [{"pcs": "out/recommended.eigenvec"}, {"kinship": "out/recommended"}]:
        with pytest.raises(ps.InputError, match=r"out would replace out/recommended\."):
            rerun_calibration(Candidate("", 0), **inputs)
    assert read_files(output_directory) == expected
    run_popstrat(*shlex.split(result.command)[1:], "--chrom", "1", "--p-value", "asymptotic")


def test_too_many_related_pairs_error_names_the_kinship_option(initial_calibration, monkeypatch):
    close_pairs = relatives.find_related_pairs
    monkeypatch.setattr(
        relatives, "find_related_pairs", lambda s, _, seed: close_pairs(s, 1e-3, seed, 1)
    )
    monkeypatch.setattr(candidates, "MAX_DENSE_SAMPLES", 100)
    with pytest.raises(ps.InputError, match="pass it as --kinship"):
        candidates.compute_kinship(ps.open_cohort(initial_calibration.options["cohort"]), seed=0)
