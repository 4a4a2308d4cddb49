"""One small study, and fixtures that run each analysis through the Python API and the CLI."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import popstrat_dask as ps
from popstrat_dask.cli import load_commands
from tests.helpers import draw_random_codes
from tests.inputs.files import format_codes_as_vcf


class AnalysisOutput(NamedTuple):
    table: pd.DataFrame
    summary: dict[str, str]


@pytest.fixture(scope="session")
def small_study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    codes = draw_random_codes(1, m=120, n=200)
    rng = np.random.default_rng(1)
    ids = ["1e5", "NA", *(f"{i:03}" for i in range(2, 200))]
    (directory / "a.vcf").write_text(format_codes_as_vcf(codes, ids))
    ps.import_genotypes(directory / "a.vcf", directory / "a.vcz")
    (directory / "genes.bed").write_text("1\t0\t4000\tA\n1\t4000\t12000\tB\n")
    table = pd.DataFrame(
        {
            "IID": ids,
            "status": rng.integers(2, size=200),
            "sbp": rng.normal(120, 10, 200).round(1),
            "age": rng.integers(20, 80, 200),
            "site": rng.choice(["Bern", "Oslo", "Rome"], 200),
        }
    )
    return SimpleNamespace(
        codes=codes, store=directory / "a.vcz", bed=directory / "genes.bed", table=table
    )


def run_python_api(command, store, directory, options):
    result = getattr(ps, {"regions": "region_tests"}.get(command, command))(store, **options)
    summary = {label: str(value) for label, value in result.attrs["account"].items()}
    return AnalysisOutput(result, summary)


def run_cli(command, store, directory, options):
    output_path = directory / "out.tsv"
    arguments = []
    output_path.unlink(missing_ok=True)
    for name, value in options.items():
        if isinstance(value, pd.DataFrame):
            value.to_csv(directory / f"{name}.tsv", sep="\t", index=False)
            value = directory / f"{name}.tsv"
        arguments.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    result = CliRunner().invoke(
        load_commands(),
        [command, str(store), *arguments, f"--out={output_path}"],
        catch_exceptions=False,
    )
    if result.exit_code:
        assert result.exit_code == 2
        assert result.output.count("Error:") == 1
        assert not list(directory.glob("*out.tsv*"))
        raise ps.InputError(result.output)
    entries = (line.rpartition(": ") for line in result.stderr.splitlines())
    summary = {label: value for label, _, value in entries}
    return AnalysisOutput(pd.read_csv(output_path, sep="\t"), summary)


@pytest.fixture(params=[run_python_api, run_cli])
def run_analysis(request, tmp_path):
    """Return a function that runs a command on a store, and returns its `AnalysisOutput`."""
    return lambda command, store, **options: request.param(command, store, tmp_path, options)


@pytest.fixture
def import_vcf(tmp_path):
    """Return a function that imports VCF text, and returns the path of the store."""

    def import_text(text, name="a"):
        (tmp_path / f"{name}.vcf").write_text(text)
        ps.import_genotypes(tmp_path / f"{name}.vcf", tmp_path / f"{name}.vcz")
        return tmp_path / f"{name}.vcz"

    return import_text
