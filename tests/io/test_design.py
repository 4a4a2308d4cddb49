import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from popstrat_dask.exceptions import InputError
from popstrat_dask.io import covariates
from popstrat_dask.io.design import read_design, read_groups
from popstrat_dask.io.model_spec import (
    ModelSpec,
)
from tests.helpers import render_account

N = 60
SAMPLES = pd.DataFrame({"iid": [f"s{i}" for i in range(N)]})
CASE = np.arange(N) % 4 == 0


@pytest.fixture
def sample_table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "IID": SAMPLES["iid"],
            "status": CASE.astype(int),
            "sbp": rng.normal(120, 10, N).round(1),
            "age": rng.integers(20, 80, N),
            "site": np.array(["Oslo", "Bern", "Rome"])[np.arange(N) % 3],
            "PC1": rng.normal(size=N),
            "PC2": rng.normal(size=N),
        }
    )


@pytest.fixture(params=["frame", "file"])
def load_design(request, tmp_path):
    """Read a design from a frame, and from the same frame saved as text."""

    def read_table_design(sample_table, trait="status", **options):
        if request.param == "file":
            sample_table.to_csv(tmp_path / "pheno.csv", index=False)
            sample_table = tmp_path / "pheno.csv"
        return read_design(SAMPLES, ModelSpec(pheno=sample_table, trait=trait, **options))

    return read_table_design


def replace_values(column, rows, value):
    result = np.array(column, dtype=object)
    result[rows] = value
    return result


def test_tables_in_any_order_are_joined_on_id(sample_table, load_design):
    extra = sample_table.head(2).assign(IID=["x", "y"])
    result = load_design(
        pd.concat([sample_table[3:], extra]).sample(frac=1, random_state=1)[["IID", "sbp"]],
        "sbp",
        covar=sample_table[["IID", "age", "site"]].assign(
            age=replace_values(sample_table["age"], 5, None)
        )[::-1],
        pcs=sample_table[:-1].sample(frac=1, random_state=2),
        n_pcs=1,
    )
    used_rows = sample_table.drop([0, 1, 2, 5, N - 1])
    assert result.rows.tolist() == used_rows.index.tolist()
    assert result.y.tolist() == used_rows["sbp"].tolist()
    assert result.names == ["intercept", "age", "site=Oslo", "site=Rome", "PC1"]
    columns = [
        [1] * 55,
        used_rows["age"],
        used_rows["site"] == "Oslo",
        used_rows["site"] == "Rome",
        used_rows["PC1"],
    ]
    np.testing.assert_array_equal(result.covariates, np.column_stack(columns))
    assert (result.trait_type, result.n_pcs) == ("quantitative", 1)
    assert {
        key: n for key, n in render_account(result.account).items() if key.startswith("samples ")
    } == {
        "samples matched in the phenotype table": 57,
        "samples dropped: not in the phenotype table": 3,
        "samples matched in the covariate table": 60,
        "samples dropped: no value for age": 1,
        "samples matched in the PCs": 59,
        "samples dropped: not in the PCs": 1,
        "samples used": 55,
    }


@pytest.mark.parametrize(
    "coding",
    [
        (0, 1),
        (1, 2),
        (1.0, 2.0),
        (False, True),
        ("FALSE", "TRUE"),
        ("Control", "case"),
        ("no", "yes"),
    ],
)
def test_case_codings_are_parsed(coding, sample_table, load_design):
    result = load_design(sample_table.assign(status=np.where(CASE, coding[1], coding[0])))
    assert result.trait_type == "binary"
    assert result.y.tolist() == CASE.tolist()
    assert (
        render_account(result.account)["cases"],
        render_account(result.account)["controls"],
    ) == (
        15,
        45,
    )


@pytest.mark.parametrize("missing", [None, "NA", ".", "#N/A", -9])
def test_a_missing_status_is_dropped_not_imputed(missing, sample_table, load_design):
    result = load_design(sample_table.assign(status=replace_values(CASE + 1, [0, 1], missing)))
    assert result.rows.tolist() == list(range(2, N))
    assert result.y.tolist() == CASE[2:].tolist()
    assert render_account(result.account)["samples dropped: no trait"] == 2


def test_zero_one_two_coding_requires_trait_type_or_missing_code(sample_table, load_design):
    sample_table = sample_table.assign(
        status=replace_values(CASE + 1, [1], 0), smoker=np.arange(N) % 3 // 2
    )
    with pytest.raises(InputError, match=r"trait type.*missing code"):
        load_design(sample_table)
    count_design = load_design(sample_table, trait_type="quantitative")
    assert count_design.trait_type == "quantitative"
    assert count_design.y.tolist() == sample_table["status"].tolist()
    for options in ({"missing_code": "0"}, {"missing_code": 0}, {"trait_type": "binary"}):
        status = load_design(sample_table, covariates="smoker", **options)
        assert status.y.tolist() == np.delete(CASE, 1).tolist()


def test_a_missing_code_of_zero_does_not_make_minus_nine_a_measurement(sample_table, load_design):
    result = load_design(
        sample_table.assign(status=replace_values(CASE + 1, [0, 1], [0, -9])), missing_code="0"
    )
    assert result.trait_type == "binary"
    assert result.y.tolist() == CASE[2:].tolist()
    with pytest.raises(InputError, match=r"-9 \(1 row\)"):
        load_design(
            sample_table.assign(sbp=replace_values(sample_table["sbp"], [7], -9)),
            "sbp",
            missing_code="0",
        )


@pytest.mark.parametrize("code", [-9, "-9"])
def test_missing_code_is_not_a_level(code, sample_table):
    sample_table["batch"] = pd.Categorical(replace_values(np.arange(N) % 2, [7], -9).tolist())
    result = read_design(
        SAMPLES, ModelSpec(pheno=sample_table, trait="sbp", covariates="batch", missing_code=code)
    )
    assert result.rows.tolist() == np.delete(np.arange(N), 7).tolist()
    assert result.names == ["intercept", "batch=1"]


def test_coding_is_inferred_before_samples_are_selected(sample_table):
    sample_table["status"] = replace_values(CASE + 1, [N - 1], 0)
    with pytest.raises(InputError, match="0, 1 and 2"):
        read_design(SAMPLES[:30], ModelSpec(pheno=sample_table, trait="status"))


@pytest.mark.parametrize(("column", "code"), [("sbp", -9), ("age", -9), ("sbp", -999)])
def test_conventional_missing_code_must_be_declared(column, code, sample_table, load_design):
    sample_table[column] = replace_values(sample_table[column], [7], code)
    with pytest.raises(InputError, match=rf"{code} \(1 row\) in column '{column}'"):
        load_design(sample_table, "sbp", covariates="age")
    assert 7 not in load_design(sample_table, "sbp", covariates="age", missing_code=code).rows
    assert 7 in load_design(sample_table, "sbp", covariates="age", missing_code="NA").rows


def test_plink_files_define_their_missing_codes(tmp_path):
    status = replace_values(CASE + 1, [0, 1], [0, -9])
    sex = replace_values(np.arange(N) % 3 // 2 + 1, [2], 0)
    (tmp_path / "a.fam").write_text("".join(f"0 s{i} 0 0 {sex[i]} {status[i]}\n" for i in range(N)))
    (tmp_path / "a.psam").write_text(
        "#IID\tSEX\tPHENO1\n" + "".join(f"s{i}\t{sex[i]}\t{status[i]}\n" for i in range(N))
    )
    for name in ("a.fam", "a.psam"):
        result = read_design(
            SAMPLES, ModelSpec(pheno=tmp_path / name, trait="PHENO1", covariates="sex")
        )
        assert result.rows.tolist() == list(range(3, N))
        assert result.y.tolist() == CASE[3:].tolist()


def test_plink_tables_without_a_header(sample_table, tmp_path):
    sample_table.insert(0, "FID", "0")
    for name, column in (("pheno", "sbp"), ("covar", "age")):
        sample_table[["FID", "IID", column]].to_csv(
            tmp_path / name, sep=" ", header=False, index=False
        )
    result = read_design(
        SAMPLES, ModelSpec(pheno=tmp_path / "pheno", trait="PHENO1", covar=tmp_path / "covar")
    )
    assert result.y.tolist() == sample_table["sbp"].tolist()
    assert result.names == ["intercept", "COVAR1"]


@pytest.mark.parametrize(
    ("status", "options", "message"),
    [
        (np.where(CASE, "M", "W"), {}, "Cannot read 'M', 'W'"),
        (np.where(CASE, 3, 5), {}, "Cannot tell cases from controls"),
        (np.arange(N), {"trait_type": "binary"}, "Cannot tell cases from controls"),
        (replace_values(CASE * 1, [3], "dunno"), {}, "found 'dunno'"),
        (np.ones(N), {}, "does not vary"),
        (np.full(N, np.nan), {}, "Every value is missing"),
        (CASE, {"trait_type": "binray"}, "Did you mean 'binary'"),
        (CASE, {"trait": "staus"}, "Did you mean 'status'"),
        (CASE, {"covariates": "age,status"}, "is the trait"),
        (CASE, {"covariates": "agee"}, "Did you mean 'age'"),
        (CASE, {"n_pcs": 2}, "n_pcs is 2, but pcs is not set"),
    ],
)
def test_invalid_model_raises_input_error(status, options, message, sample_table, load_design):
    with pytest.raises(InputError, match=message):
        load_design(sample_table.assign(status=status), **options)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (replace_values(np.arange(N), [9], "unknown"), r"found 'unknown' \(first in row 10"),
        (replace_values(np.arange(N) % 5, slice(40), "refused"), "found 'refused'"),
        ([f"{i % 15} kg" for i in range(N)], "without units"),
        ([f"2020-01-{i % 15 + 1:02}" for i in range(N)], "dates"),
        ([f"name{i}" for i in range(N)], "60 different texts"),
        (replace_values(["male", "female"] * 30, [0], "Male"), "Both 'Male' and 'male'"),
    ],
)
def test_malformed_covariate_is_not_parsed_as_categorical(
    values, message, sample_table, load_design
):
    with pytest.raises(InputError, match=message):
        load_design(sample_table.assign(x=values), "sbp", covariates="x")


def test_non_numeric_token_can_be_declared_missing(sample_table, load_design):
    sample_table = sample_table.assign(
        age=replace_values(sample_table["age"], [9], "?"),
        site=replace_values(sample_table["site"], [3], "?"),
    )
    result = load_design(sample_table, covariates=["age", "site"], missing_code="?")
    assert set(range(N)) - set(result.rows) == {3, 9}


def test_categorical_covariates_become_indicators(sample_table):
    sample_table["batch"] = pd.Categorical(np.arange(N) % 3 + 1, categories=[3, 9, 1, 2])
    sample_table["smoking"] = ["None", "l\u00e9ger", "le\u0301ger", "None"] * 15
    sample_table["cage"] = ["12", "13C", "14C", "19F", "19F"] * 12
    result = read_design(
        SAMPLES, ModelSpec(pheno=sample_table, trait="sbp", covariates="batch, smoking,cage")
    )
    assert result.names[1:] == [
        *("batch=1", "batch=2", "smoking=léger", "cage=13C", "cage=14C", "cage=19F")
    ]


def test_redundant_columns_are_named_and_dropped(sample_table, load_design):
    sample_table = sample_table.assign(
        one=0.1, land="CH", born=2024 - sample_table["age"], PC2=sample_table["PC1"].round(6)
    )
    result = load_design(sample_table, covariates="one,age,land,born", pcs=sample_table)
    assert (result.names, result.n_pcs) == (["intercept", "age", "PC1"], 1)
    assert render_account(result.account)["covariates dropped: constant"] == "one, land"
    assert (
        render_account(result.account)["covariates dropped: collinear with earlier ones"]
        == "born, PC2"
    )


@given(st.integers(0, 1000))
def test_kept_columns_are_those_that_raise_the_rank(seed):
    rng = np.random.default_rng(seed)
    columns = rng.normal(size=(30, 4)) @ rng.integers(-1, 2, (4, 7))
    columns = np.column_stack([np.ones(30), columns])
    ranks = [0] + [np.linalg.matrix_rank(columns[:, : j + 1]) for j in range(8)]
    is_independent, _ = covariates.find_independent_columns(
        columns * 10.0 ** rng.integers(-6, 7, 8), list("abcdefgh")
    )
    assert is_independent.tolist() == (np.diff(ranks) > 0).tolist()


@pytest.mark.parametrize(
    ("values", "named"),
    [
        (CASE * 10 + np.arange(N) % 7, "'x'"),
        (replace_values(np.zeros(N), [0, 4], 1), "'x'"),
        (replace_values(["b"] * N, [1, 2], "a"), "'x=a'"),
    ],
)
def test_separation_error_names_the_column(values, named, sample_table, load_design):
    with pytest.raises(InputError, match=f"separate cases from controls: {named}\\."):
        load_design(sample_table.assign(x=values), covariates="age,x")
    assert len(load_design(sample_table.assign(x=values), "sbp", covariates="x").names) == 2


def test_too_few_samples_or_too_many_columns_raise(sample_table, monkeypatch):
    with pytest.raises(InputError, match="4 samples are too few for 3 covariates"):
        read_design(
            SAMPLES[:4],
            ModelSpec(pheno=sample_table, trait="sbp", covariates="age", pcs=sample_table),
        )
    monkeypatch.setattr(covariates, "MAX_COVARIATES", 3)
    with pytest.raises(InputError, match="4 columns, 2 of them for 'site'; the limit is 3"):
        read_design(SAMPLES, ModelSpec(pheno=sample_table, trait="sbp", covariates="age,site"))


def test_design_without_trait_has_no_y(sample_table):
    result = read_design(
        SAMPLES, ModelSpec(pheno=sample_table, covariates="age", pcs=sample_table, n_pcs=0)
    )
    assert (result.y, result.names) == (None, ["intercept", "age"])
    assert read_design(SAMPLES, {}).covariates.tolist() == [[1]] * N


def test_read_groups_drops_samples_without_label(sample_table):
    sample_table["site"] = replace_values(sample_table["site"], [1], None)
    rows, labels, account = read_groups(SAMPLES, sample_table[::-1], "site")
    assert rows.tolist() == [0, *range(2, N)]
    assert labels.tolist() == sample_table["site"].dropna().tolist()
    assert render_account(account)["samples dropped: no value for site"] == 1
