import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import popstrat_dask as ps
from popstrat_dask.exceptions import InputError
from popstrat_dask.io.design import read_design
from popstrat_dask.io.model_spec import (
    ModelSpec,
)
from tests.helpers import draw_random_codes, run_popstrat, write_plink

SAMPLE_COUNT = 400
SAMPLES = pd.DataFrame({"iid": [f"s{i}" for i in range(SAMPLE_COUNT)]})
RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=SAMPLE_COUNT)
STATUS = (np.arange(SAMPLE_COUNT) % 4 == 0).astype(float)
MEASUREMENTS = {
    "z_score": NORMAL,
    "rounded_z_score": NORMAL.round(1),
    "blood_pressure": (110 + 12 * NORMAL).round(),
    "change": (8 * NORMAL).round(),
    "small_change": (2 * NORMAL).round(),
    "score_with_negative_tail": (4 + 2 * NORMAL).round(),
    "age": RNG.integers(18, 100, SAMPLE_COUNT),
    "birth_weight": np.arange(SAMPLE_COUNT) + 800,
    "study_day": np.r_[-6, -5, np.arange(2, SAMPLE_COUNT)],
    "likert": RNG.integers(-3, 4, SAMPLE_COUNT),
    "contrast": RNG.integers(-1, 2, SAMPLE_COUNT),
    "count": RNG.poisson(0.6, SAMPLE_COUNT),
    "ordinal": RNG.integers(1, 4, SAMPLE_COUNT),
    "titre": 2 ** RNG.integers(0, 6, SAMPLE_COUNT),
    "dose": RNG.choice([11, 44, 77, 110], SAMPLE_COUNT),
    "zero_inflated": np.maximum(NORMAL - 1, 0).round(1),
}


def overwrite_first_rows(values, replacements):
    return np.r_[replacements, values[len(replacements) :]]


def read_column(values, role="trait", **options):
    table = SAMPLES.assign(x=values, y=NORMAL[::-1])
    model = {"trait": "x"} if role == "trait" else {"trait": "y", "covariates": "x"}
    return read_design(SAMPLES, ModelSpec(pheno=table, **model, **options))


@pytest.mark.parametrize("role", ["trait", "covariate"])
@pytest.mark.parametrize("name", MEASUREMENTS)
def test_measurements_that_equal_a_candidate_code_are_accepted(name, role):
    design = read_column(MEASUREMENTS[name], role)
    actual = design.y if role == "trait" else design.covariates[:, 1]
    np.testing.assert_array_equal(actual, MEASUREMENTS[name])


@pytest.mark.parametrize("role", ["trait", "covariate"])
@pytest.mark.parametrize(
    ("name", "code", "count"),
    [
        *[("blood_pressure", code, 1) for code in (-1, -3, -7, -99, -999, -818, 999, 9999)],
        ("z_score", -99, 1),
        ("z_score", -7, 1),
        ("z_score", -1, 20),
        ("change", -999, 1),
        ("age", 99, 60),
        ("count", -1, 5),
        ("likert", -7, 2),
    ],
)
def test_declaring_one_code_keeps_the_check_for_others(name, code, count, role):
    values = overwrite_first_rows(MEASUREMENTS[name], [-9] + [code] * count)
    total = (values == code).sum()
    with pytest.raises(InputError, match=rf": {code} \({total} row.*--missing-code=-9,{code}\."):
        read_column(values, role, missing_code=-9)
    design = read_column(values, role, missing_code=[-9, code])
    np.testing.assert_array_equal(design.rows, np.flatnonzero(~np.isin(values, [-9, code])))
    assert len(read_column(values, role, missing_code="-9,NA").rows) == (values != -9).sum()


def test_one_error_lists_the_codes_of_all_columns():
    table = SAMPLES.assign(
        y=overwrite_first_rows(NORMAL, [999, 9999]), smoker=overwrite_first_rows(STATUS, [-1, -3])
    )
    with pytest.raises(InputError, match=r"'y'.*'smoker'.*--missing-code=999,9999,-3,-1\."):
        read_design(SAMPLES, ModelSpec(pheno=table, trait="y", covariates="smoker"))


def test_two_level_contrast_is_accepted():
    assert len(read_column(np.where(NORMAL > 1.5, 1, -1), "covariate").rows) == SAMPLE_COUNT


@pytest.mark.parametrize(
    "missing_code", ["-9,-99,?", " -9.0, −99 ,?,", [-9, -99.0, "?"], ("-9", np.int64(-99), "?")]
)
def test_spellings_of_a_code_list_are_equivalent(missing_code):
    values = overwrite_first_rows(NORMAL.astype(str), ["-9", "-9.0", "-99", "?"])
    assert read_column(values, missing_code=missing_code).y.tolist() == NORMAL[4:].tolist()


@given(
    st.sampled_from([0, 1]),
    st.lists(st.sampled_from([-1, -3, -7, -818, 9, 11, 99, 0.5]), min_size=1, max_size=20),
)
def test_binary_trait_with_invalid_values_is_rejected_with_counts(control, invalid_values):
    values = overwrite_first_rows(STATUS + control, invalid_values)
    with pytest.raises(InputError, match="--trait-type quantitative") as error:
        read_column(values)
    for value in invalid_values:
        assert f" {value} ({invalid_values.count(value)} row" in str(error.value)
    design = read_column(values, missing_code=invalid_values)
    assert design.trait_type == "binary"
    np.testing.assert_array_equal(design.y, STATUS[len(invalid_values) :])
    np.testing.assert_array_equal(read_column(values, trait_type="quantitative").y, values)


def test_numeric_codes_among_status_words_are_named():
    values = overwrite_first_rows(np.where(STATUS, "yes", "no"), ["-1", "-1", "-3"])
    with pytest.raises(InputError, match=r"-3 \(1 row\), -1 \(2 rows\)"):
        read_column(values)
    np.testing.assert_array_equal(read_column(values, missing_code="-1,-3").y, STATUS[3:])


def test_command_accepts_a_code_list(tmp_path):
    genotypes = write_plink(draw_random_codes(0, 20, SAMPLE_COUNT), tmp_path / "cohort")
    ps.import_genotypes(genotypes, store := tmp_path / "cohort.vcz")
    table = SAMPLES.assign(y=overwrite_first_rows(STATUS, [-1, -1, -3]))
    table.to_csv(pheno := tmp_path / "pheno.csv", index=False)
    command = ["gwas", store, "--pheno", pheno, "--trait", "y", "--out", tmp_path / "scan.tsv"]
    assert "--missing-code=-3,-1" in run_popstrat(*command, status=2).output
    output = run_popstrat(*command, "--missing-code=-3,-1").output
    assert f"samples used: {SAMPLE_COUNT - 3}" in output
    assert "null model: logistic" in output


def test_uk_biobank_answer_codes(shared, tmp_path):
    directory = shared / "inputs/ukb-answer-codes"
    cohort = ps.import_genotypes(directory / "g.vcf", tmp_path / "cohort.vcz")
    model = {"pheno": directory / "pheno.tsv", "trait": "y"}
    with pytest.raises(InputError, match=r"-3 \(3 rows\), -1 \(6 rows\)"):
        ps.gwas(cohort, **model)
    scan = ps.gwas(cohort, **model, missing_code="-1,-3")
    assert scan.attrs["account"]["null model"] == "logistic"
    assert set(scan["n"]) == {291}
