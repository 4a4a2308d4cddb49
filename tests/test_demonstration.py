"""The demo's results, and its handling of existing files."""

import re
import shlex
import shutil
from html import unescape
from pathlib import Path

import pandas as pd
import pytest

import popstrat_dask as ps
from popstrat_dask.demonstration import OUTPUTS
from tests.helpers import run_popstrat


@pytest.fixture(scope="module")
def initial_run(tmp_path_factory):
    demo_directory = tmp_path_factory.mktemp("demo") / "my demo"
    return demo_directory, run_popstrat("demo", "--out", demo_directory).stdout


@pytest.fixture
def demo_directory(initial_run, tmp_path):
    return shutil.copytree(initial_run[0], tmp_path / "demo")


def read_tree(demo_directory):
    return {
        p.relative_to(demo_directory): p.read_bytes()
        for p in demo_directory.rglob("*")
        if p.is_file()
    }


def test_pcs_control_type_i_error_and_keep_causal_gene(initial_run):
    demo_directory, stdout = initial_run
    rates = pd.read_table(demo_directory / "type_i_error.tsv")
    assert (rates.loc[rates["n_pcs"] == 0, "rate"] > 0.9).all()
    assert rates.loc[rates["n_pcs"] == 10, "rate"].between(0.02, 0.09).all()
    rows = [line.split()[2:] for line in stdout.splitlines() if re.match(r"\d+:", line)]
    assert [float(cell) for row in rows for cell in row] == rates["rate"].tolist()
    hits = pd.read_table(demo_directory / "hits.tsv")
    assert set(hits.loc[hits["p_value"] < 0.05 / len(hits), "region"]) == {"GENE1_1"}
    assert "With PCs it finds GENE1_1." in (demo_directory / "report.html").read_text()
    assert stdout.splitlines()[-2:] == [
        f"PC plot: {demo_directory / 'figures' / 'pcs.png'}",
        f"Report:  {demo_directory / 'report.html'}",
    ]


def test_report_command_runs_in_output_directory(demo_directory, monkeypatch):
    code = re.search("<code>(.*?)</code>", (demo_directory / "report.html").read_text(), re.S)[1]
    monkeypatch.chdir(demo_directory)
    command = shlex.split(unescape(code).replace("\\\n", "").splitlines()[0])
    run_popstrat(*command[1:], "--chrom", "2")
    assert pd.read_table("my_hits.tsv")["p_value"].count() == 90


def test_manual_examples_run_on_demo_output(demo_directory, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs" / "results.md").read_text()
    monkeypatch.chdir(demo_directory.parent)
    exec("\n".join(re.findall("```python\n(.*?)```", manual, re.S)), namespace := {})
    assert 0 < namespace["pruned"].sizes["variants"] < 20_000
    assert (demo_directory.parent / "blood_pressure" / "figures" / "hits.pdf").exists()


def test_rerun_replaces_only_demo_files(demo_directory):
    (demo_directory / "notes.txt").write_text("mine")
    (demo_directory / "figures" / "mine.png").write_text("mine")
    (demo_directory / "power.tsv").unlink()
    previous_samples = (demo_directory / "samples.tsv").read_text()
    result = ps.demo(demo_directory, seed=1)
    assert (demo_directory / "samples.tsv").read_text() != previous_samples
    files = {
        path.relative_to(demo_directory).as_posix() for path in demo_directory.glob("figures/*")
    }
    files |= {path.name for path in demo_directory.iterdir()}
    assert files == {*OUTPUTS.names, "demo.json", "figures", "notes.txt", "figures/mine.png"}
    assert ps.open_cohort(demo_directory / "cohort.vcz").n_samples == result.pcs.sizes["samples"]


@pytest.mark.parametrize("name", ["samples.tsv", "figures/pcs.png", "cohort.vcz/mine", "demo.json"])
@pytest.mark.parametrize("has_previous_demo", [False, True])
def test_user_files_are_never_replaced(demo_directory, name, has_previous_demo):
    if not has_previous_demo:
        shutil.rmtree(demo_directory)
    (demo_directory / name).parent.mkdir(parents=True, exist_ok=True)
    (demo_directory / name).write_text("mine")
    expected = read_tree(demo_directory)
    assert "Cannot replace" in run_popstrat("demo", "--out", demo_directory, status=2).stderr
    assert read_tree(demo_directory) == expected


def test_interrupted_run_changes_no_file(demo_directory, tmp_path):
    def interrupt_after_simulation(step_name):
        if step_name != "Simulating a cohort":
            raise KeyboardInterrupt

    expected = read_tree(tmp_path)
    for out in (demo_directory, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt):
            ps.demo(out, seed=1, on_step=interrupt_after_simulation)
    assert read_tree(tmp_path) == expected
    assert not (tmp_path / "new").exists()
