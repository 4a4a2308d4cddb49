import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2

from popstrat_dask import inflation


@given(st.lists(st.floats(1e-200, 1), min_size=2, max_size=50))
def test_lambda_is_the_ratio_of_medians(p):
    expected = np.median(chi2.isf(p, 1)) / np.median(chi2.isf(np.arange(1, len(p) + 1) / len(p), 1))
    given_values = np.array([*p, np.nan])
    assert inflation(given_values) == pytest.approx(expected, rel=1e-6, abs=1e-12)
    assert given_values[:-1].tolist() == p


def test_too_few_p_values_have_no_lambda():
    assert np.isnan(inflation([0.2, np.nan]))
