"""Results carry a typed summary, and nothing depends on the wording of their account."""

import json
import subprocess
import sys

import pytest

import popstrat_dask as ps
from popstrat_dask.report.methods import describe_methods
from popstrat_dask.results.run_summary import Exclusion
from tests.helpers import build_genotype_dataset, draw_random_codes

CODES = draw_random_codes(0, m=200, n=100)


@pytest.fixture(scope="module")
def pcs():
    keep = [f"s{i}" for i in range(90)]
    return ps.pca(build_genotype_dataset(CODES), n_pcs=3, keep=keep, prune=False)


def test_summary_has_the_figures_of_the_result(pcs):
    summary = pcs.popstrat.run_summary
    assert (summary.sample_count, summary.pc_count) == (90, 3)
    assert summary.variant_count == pcs.sizes["variants"]
    assert Exclusion("samples", "not in the list to keep", 10, "") in summary.exclusions
    dropped_count = sum(e.value for e in summary.exclusions if e.subject == "variants")
    assert dropped_count + summary.variant_count == len(CODES)


def test_summary_survives_json_and_saving(pcs, tmp_path):
    ps.save(pcs, tmp_path / "pcs.npz")
    assert ps.load(tmp_path / "pcs.npz").popstrat.run_summary == pcs.popstrat.run_summary
    assert ps.RunSummary.from_attrs(json.loads(json.dumps(pcs.attrs))) == pcs.popstrat.run_summary


def test_result_of_format_version_1_gets_the_same_summary(pcs):
    assert ps.RunSummary.from_attrs({"account": pcs.attrs["account"]}) == pcs.popstrat.run_summary


def test_methods_text_does_not_read_the_account(pcs):
    assert describe_methods([pcs.attrs | {"account": {}}]) == describe_methods([pcs.attrs])
    assert "in 90 samples" in describe_methods([pcs.attrs])


def test_too_little_data_has_its_own_exception():
    with pytest.raises(ps.InsufficientDataError):
        ps.variants(build_genotype_dataset(CODES), min_mac=10**6)


def test_type_checker_sees_the_public_signatures(tmp_path):
    script = tmp_path / "user.py"
    script.write_text("import popstrat_dask as ps\nps.Windows('large')\n")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", script]
    assert (
        'incompatible type "str"; expected "int"'
        in subprocess.run(command, capture_output=True, text=True).stdout
    )
