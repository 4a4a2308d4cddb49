import pandas as pd
import pytest

import popstrat_dask as ps
from tests.helpers import draw_random_codes, run_popstrat, write_plink


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("regions")
    ps.import_genotypes(
        write_plink(draw_random_codes(1), directory / "cohort"), directory / "cohort.vcz"
    )
    rows = "".join(f"s{i},{int(i % 3 == 0)},{'ab'[i % 2]}\n" for i in range(150))
    (directory / "pheno.csv").write_text("iid,status,group\n" + rows)
    (directory / "genes.bed").write_text("1\t0\t5000\tfirst\n1\t5000\t9000\tsecond\n")
    (directory / "conditions.txt").write_text("v101\n")
    return directory


def build_arguments(input_directory, command, out, *options):
    model = ["--group", "group"] if command == "differentiated" else ["--trait", "status"]
    return (
        command,
        input_directory / "cohort.vcz",
        "--pheno",
        input_directory / "pheno.csv",
        *model,
        *options,
        "--out",
        out,
    )


def test_command_output_equals_api_result(input_directory, tmp_path):
    options = (
        "--regions",
        input_directory / "genes.bed",
        "--plot",
        tmp_path / "plot.svg",
        "--seed",
        3,
    )
    options += "--condition", "v100", "--condition-list", input_directory / "conditions.txt"
    result = run_popstrat(
        *build_arguments(input_directory, "regions", tmp_path / "out.tsv", *options)
    )
    actual = pd.read_csv(tmp_path / "out.tsv", sep="\t")
    expected = ps.region_tests(
        input_directory / "cohort.vcz",
        input_directory / "genes.bed",
        pheno=input_directory / "pheno.csv",
        trait="status",
        condition=["v100", "v101"],
        seed=3,
    )
    leading_columns = [
        "trait",
        "region",
        "n_variants",
        "test",
        "p_value",
        "neg_log_10_p_value",
        "method",
    ]
    assert list(actual)[:8] == [*leading_columns, "status"]
    assert actual["test"].tolist() == ["ssu", "burden", "skat"] * 2
    pd.testing.assert_frame_equal(
        actual[leading_columns], expected[leading_columns], check_dtype=False
    )
    assert "regions tested: 2" in result.output
    assert "<svg" in (tmp_path / "plot.svg").read_text()


def test_listing_variants_and_differentiated_windows(input_directory, tmp_path):
    run_popstrat(*build_arguments(input_directory, "differentiated", tmp_path / "windows.tsv"))
    top_window = pd.read_csv(tmp_path / "windows.tsv", sep="\t").iloc[0]
    run_popstrat(
        *build_arguments(
            input_directory,
            "region-variants",
            tmp_path / "out.tsv",
            "--regions",
            top_window["region"],
        )
    )
    actual = pd.read_csv(tmp_path / "out.tsv", sep="\t")
    assert (len(actual), actual["mac"].sum()) == (top_window["n_variants"], top_window["mac"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "Pass exactly one of"),
        (("--window-bp", 100, "--regions", "1:1-500"), "Pass exactly one of"),
        (("--regions", "1:1-500", "--window-step", 5), "--window-step requires"),
        (("--regions", "2:1-500"), "None of the 1 regions"),
        (("--window-bp", 100, "--tests", "skatt"), "Did you mean"),
        (("--window-bp", 100, "--max-maf", "1%"), "got '1%'"),
        (("--window-bp", 100, "--masks", "lof"), "not to windows"),
        (("--window-bp", 100, "--plot", "plot.doc"), "must end in .png"),
    ],
)
def test_invalid_option_exits_with_message_and_no_output(
    input_directory, tmp_path, options, message
):
    result = run_popstrat(
        *build_arguments(input_directory, "regions", tmp_path / "out.tsv", *options), status=2
    )
    assert message in result.output
    assert not list(tmp_path.iterdir())
