"""Formatting of numbers, tables and the methods paragraph."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from popstrat_dask.report.methods import describe_methods
from popstrat_dask.report.sections import scan_verdict
from popstrat_dask.report.tables import build_rate_table
from popstrat_dask.report.text import (
    align_table,
    format_cells,
    format_p_value,
    format_setting,
    format_value,
)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1234567, "1,234,567"),
        (0.05, "0.0500"),
        (99.97, "100"),
        (-0.0, "0"),
        (3.21e-9, "3.2e-09"),
        (np.nan, "–"),
        (pd.NA, "–"),
        (np.True_, "yes"),
        ("007", "007"),
    ],
)
def test_format_value(value, text):
    assert format_value(value) == text


@given(st.floats(-1e12, 1e12, allow_subnormal=False))
def test_formatted_number_parses_within_tolerance(number):
    assert float(format_value(number).replace(",", "")) == pytest.approx(number, rel=0.05, abs=0)


def test_settings_keep_their_digits():
    assert (
        format_setting({"alpha": 0.05, "effects": [0.0, 1.0986]})
        == "alpha = 0.05, effects = 0, 1.0986"
    )


def test_p_values_that_underflow_are_formatted():
    assert [format_p_value(x) for x in (2.0, 400.0, 400.5)] == ["0.0100", "1.0e-400", "3.2e-401"]


def test_tables_right_align_numbers_and_omit_position_separators():
    table = pd.DataFrame({"id": ["a", "bcd"], "pos": [1234567, 5], "n": [1234, 5]})
    assert align_table(format_cells(table)).splitlines() == [
        "id       pos      n",
        "a    1234567  1,234",
        "bcd        5      5",
    ]


def test_rate_table_has_column_per_pc_count(get_result):
    rates = get_result("simulation")
    table = build_rate_table(rates)
    assert list(table) == ["region", "test", "no PCs", "1 PC", "3 PCs"]
    actual = table.iloc[:, 2:].astype(float).to_numpy().ravel()
    np.testing.assert_allclose(actual, rates["rate"], atol=5e-4)


def test_verdict_counts_regions_over_all_tests():
    scan = pd.DataFrame({"region": list("AABBC"), "neg_log_10_p_value": [3, 9, 1.8, 1, np.nan]})
    assert scan_verdict(scan) == "1 region reaches p < 0.0125 (0.05 over 4 tests): A (p = 1.0e-09)."
    assert scan_verdict(scan[2:]).startswith("1 region reaches p < 0.0250")
    assert scan_verdict(scan[3:]).endswith("the best is B (p = 0.100).")
    assert scan_verdict(scan[4:]) == "No region could be tested."


def test_methods_follow_the_settings(get_result):
    text = describe_methods(get_result(kind).attrs for kind in ("pca", "regions", "simulation"))
    for phrase in (
        "3 principal components",
        "r² ≤ 0.3 ",
        "by SKAT and Sum, adjusting for age and 3 PCs.",
        "Power at level 0.05",
        "bootstrap (40 resamples)",
    ):
        assert phrase in text
    assert "relatives" not in text


def test_methods_stay_short_for_many_analyses(get_result):
    attrs = get_result("prune").attrs
    text = describe_methods(
        attrs | {"settings": attrs["settings"] | {"step": s}} for s in range(1, 30)
    )
    assert text.count("pruned") == 3
    assert "all 29 such analyses" in text
