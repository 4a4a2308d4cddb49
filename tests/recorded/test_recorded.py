"""Analyses of the real cohorts return the figures in results.json, to rounding."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.recorded.record import ANALYSES, RESULTS_PATH, Inputs, summarize_analysis

RECORDED = json.loads(RESULTS_PATH.read_text())
RELATIVE_TOLERANCE = 1e-5  # kinship and the products of PCA are float32


@pytest.fixture(scope="module")
def inputs(shared, kg, mouse, trios):
    return Inputs(shared / "data", kg, mouse, trios)


def assert_summary_close(actual, expected, name):
    assert actual.keys() == expected.keys(), name
    assert actual["shape"] == expected["shape"], name
    if "sha256" in expected:
        assert actual == expected, name
        return
    assert actual["non_finite_count"] == expected["non_finite_count"], name
    # A value near zero has the rounding error of a typical value.
    sum_tolerance = RELATIVE_TOLERANCE * expected["absolute_sum"]
    value_tolerance = sum_tolerance / np.prod(expected["shape"])
    assert_allclose(
        actual["sample"], expected["sample"], RELATIVE_TOLERANCE, value_tolerance, err_msg=name
    )
    for key in ("absolute_sum", "weighted_sum"):
        assert actual[key] == pytest.approx(expected[key], abs=sum_tolerance), f"{name}: {key}"


@pytest.mark.parametrize("analysis", ANALYSES)
def test_analysis_matches_recorded_result(inputs, analysis):
    actual = {f"{analysis}/{k}": v for k, v in summarize_analysis(analysis, inputs).items()}
    assert list(actual) == [name for name in RECORDED if name.startswith(f"{analysis}/")]
    for name, summary in actual.items():
        assert_summary_close(summary, RECORDED[name], name)
