import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import popstrat_dask as ps
from popstrat_dask.structure import significance
from tests.helpers import build_genotype_dataset, run_external_program
from tests.structure.synthetic import make_sample_ids, simulate_populations

TWTABLE = "/usr/share/eigensoft/POPGEN/twtable"  # Debian's path


def test_tracy_widom_matches_published_quantiles():
    p_values = np.exp([significance.compute_log_p_value(x) for x in (-7, 0.9793, 2.0234, 3.2722)])
    assert_allclose(p_values, [1, 0.05, 0.01, 0.001], rtol=1e-4)


def test_asymptotic_tail_is_continuous_with_determinant():
    exact, asymptotic = (
        significance.compute_log_p_value(significance.ASYMPTOTIC_THRESHOLD + step)
        for step in (0, 1e-9)
    )
    assert asymptotic == pytest.approx(exact, abs=0.003)


def test_truncated_test_agrees_with_twstats_on_all_eigenvalues(kg, program, tmp_path):
    twstats = program("twstats")
    all_eigenvalues = ps.pca(kg, n_pcs=553, refit=False, alleles=False).eigenvalue.values
    np.savetxt(tmp_path / "values", all_eigenvalues)
    run_external_program(twstats, "-t", TWTABLE, "-i", "values", "-o", "out", cwd=tmp_path)
    expected = np.genfromtxt(tmp_path / "out", skip_header=1, max_rows=40)
    for actual in (
        ps.tracy_widom(ps.pca(kg, n_pcs=40, refit=False)),
        ps.tracy_widom(all_eigenvalues)[:40],
    ):
        assert_allclose(actual["statistic"], expected[:, 3], atol=1e-3)
        assert_allclose(actual["effective_markers"], expected[:, 5], rtol=1e-5)
        is_tabulated = expected[:, 3] < 8
        assert is_tabulated.sum() > 10
        assert_allclose(actual["p_value"][is_tabulated], expected[is_tabulated, 4], atol=1e-4)
    assert ps.tracy_widom(all_eigenvalues)["p_value"].isna().tolist() == [False] * 544 + [True] * 9


def test_tracy_widom_counts_populations_and_controls_type_i_error():
    tables = [
        ps.tracy_widom(
            ps.pca(
                build_genotype_dataset(simulate_populations(seed, 1000, 90, 0.05, 3)), prune=False
            )
        )
        for seed in range(30)
    ]
    counts = np.array([table.attrs["account"]["PCs significant"] for table in tables])
    assert counts.min() == 2
    assert (counts > 2).sum() <= 4


def test_tiled_sum_of_squares_matches_exact_result():
    codes = simulate_populations(0, 2000, 300)
    cohort = build_genotype_dataset(np.hstack([codes, codes[:, :3]]))
    expected = ps.tracy_widom(ps.pca(cohort, keep=make_sample_ids(range(1, 303))))
    config = {"exact-pca-max-samples": 0, "single-tile-max-samples": 64, "tile-size": 128}
    with dask.config.set({f"popstrat.{name}": value for name, value in config.items()}):
        pcs = ps.pca(cohort, keep=make_sample_ids(range(1, 303)))
        actual = ps.tracy_widom(pcs, cohort)
    assert_allclose(actual["statistic"], expected["statistic"], atol=0.01)
    with pytest.raises(ps.InputError, match="Pass their cohort"):
        ps.tracy_widom(pcs)
    with pytest.raises(ps.InputError, match="other genotypes"):
        ps.tracy_widom(pcs, build_genotype_dataset(simulate_populations(1, 2000, 303)))


def test_recommended_pc_count_is_capped_in_families(mouse):
    pcs = ps.pca(mouse.take_samples(np.arange(900)), n_pcs=60, prune=False)
    summary = ps.tracy_widom(pcs).attrs["account"]
    assert (summary["PCs significant"], summary["PCs advised"]) == (60, 25)
    assert "mixed model" in summary["warning"]


def make_pc_table(x):
    return pd.DataFrame(
        {"iid": make_sample_ids(range(len(x))), **{f"PC{c + 1}": v for c, v in enumerate(x.T)}}
    )


@given(st.integers(0, 999), st.integers(2, 6), st.integers(10, 80))
def test_anova_matches_scipy(seed, n_groups, n):
    rng = np.random.default_rng(seed)
    group = np.arange(n) % n_groups
    x = rng.normal(size=(n, 3)) + group[:, None] * [0, 0.3, 3]
    labels = pd.Series(group, make_sample_ids(range(n))).sample(n - 2, random_state=seed)
    actual = ps.anova(make_pc_table(x), labels)
    is_labelled = np.isin(make_sample_ids(range(n)), labels.index)
    expected = stats.f_oneway(
        *(x[is_labelled & (group == g)] for g in np.unique(group[is_labelled]))
    )
    assert_allclose(actual["f"], expected.statistic, rtol=1e-7)
    assert_allclose(actual["p_value"], expected.pvalue, rtol=1e-7)


def test_anova_p_value_does_not_underflow():
    group = np.arange(3000) % 3
    x = np.random.default_rng(0).normal(size=(3000, 1)) + 5 * group[:, None]
    row = ps.anova(make_pc_table(x), pd.Series(group, make_sample_ids(range(3000)))).iloc[0]
    # With two degrees of freedom between the groups, p = (1 - r²) ^ (df_within / 2).
    assert row["neg_log_10_p_value"] == pytest.approx(-2997 / 2 * np.log10(1 - row["r2"]))
    assert row["neg_log_10_p_value"] > 1000
    assert row["p_value"] > 0


def test_tracy_widom_p_value_does_not_underflow():
    row = ps.tracy_widom(np.r_[40, np.linspace(0.9, 1.1, 2000)]).iloc[0]
    assert row["neg_log_10_p_value"] > 400
    assert row["p_value"] > 0


def test_anova_needs_two_groups():
    with pytest.raises(ps.InsufficientDataError, match="two groups"):
        ps.anova(make_pc_table(np.arange(5.0)[:, None]), pd.Series("a", make_sample_ids(range(5))))
