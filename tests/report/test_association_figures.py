import io

import numpy as np
import pandas as pd
import pytest

from popstrat_dask import inflation
from popstrat_dask.report.association_figures import association_figure, manhattan_figure, qq_figure


def get_points(ax):
    return np.concatenate([line.get_xydata() for line in ax.lines if line.get_marker() != "None"])


def test_thinning_keeps_smallest_p_values():
    rng = np.random.default_rng(0)
    variant_count = 1_000_000
    chromosome = pd.Categorical.from_codes(
        np.arange(variant_count) * 3 // variant_count, ["X", "10", "2"]
    )
    table = pd.DataFrame({"chromosome": chromosome, "base_pair_location": np.arange(variant_count)})
    table["p_value"] = np.r_[1e-30, np.nan, rng.random(variant_count - 2)]
    (ax,) = qq_figure(table).axes
    assert len(get_points(ax)) <= 2000
    np.testing.assert_allclose(get_points(ax)[:100, 1], -np.log10(np.sort(table["p_value"])[:100]))
    assert get_points(ax)[0, 0] == pytest.approx(6)
    assert ax.get_legend().texts[0].get_text() == f"λ = {inflation(table['p_value']):.2f}"
    (ax,) = manhattan_figure(table).axes
    assert [label.get_text() for label in ax.get_xticklabels()] == ["2", "10", "X"]
    x, y = get_points(ax).T
    assert len(x) < 50_000
    assert (y.max(), x[y.argmax()] / x.max()) == pytest.approx((30, 2 / 3), abs=0.01)


def test_region_scan_has_panel_per_test_and_escaped_labels():
    table = pd.DataFrame(
        {
            "trait": "y",
            "test": ["ssu", "t1"] * 3,
            "region": np.repeat(["$\\x$", "b", "empty"], 2),
            "chrom": ["1"] * 4 + [None] * 2,
            "start": pd.array([5, 5, 9, 9, None, None], "Int64"),
            "neg_log_10_p_value": [900, np.nan, 0.2, np.nan, np.nan, np.nan],
        }
    )
    figure = association_figure(table)
    assert [ax.get_title() for ax in figure.axes[::2]] == ["y, ssu", "y, t1"]
    assert [text.get_text() for text in figure.axes[0].texts] == ["\\$\\x\\$"]
    assert get_points(figure.axes[0])[:, 1].max() == 900
    figure.savefig(io.BytesIO(), dpi=30)
