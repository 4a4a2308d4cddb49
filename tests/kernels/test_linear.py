import numpy as np
import pytest
from scipy import integrate, stats

from popstrat_dask.kernels.linear import compute_student_log_p


@pytest.mark.parametrize("df", [1, 2, 7, 99, 100, 550, 4_000, 500_000])
def test_student_log_p_matches_scipy(df):
    t = np.concatenate([[0], np.geomspace(1e-4, 36, 300)])
    expected = np.log(2) + stats.t.logsf(t, df)
    np.testing.assert_allclose(
        compute_student_log_p(-t, np.full(len(t), float(df))), expected, atol=1e-9
    )


@pytest.mark.parametrize(("t", "df"), [(60, 4_000), (45, 500_000), (5_000, 300)])
def test_student_log_p_is_accurate_where_p_underflows(t, df):
    peak = stats.t.logpdf(t, df)
    area = integrate.quad(lambda x: np.exp(stats.t.logpdf(x, df) - peak), t, np.inf)[0]
    actual = compute_student_log_p(np.array([float(t), np.nan]), np.full(2, float(df)))
    assert actual[0] == pytest.approx(peak + np.log(2 * area), abs=1e-6)
    assert actual[0] < -745
    assert np.isnan(actual[1])
