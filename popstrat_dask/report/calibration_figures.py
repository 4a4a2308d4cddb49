"""The rates of `calibrate`, against the number of PCs."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, NullLocator, ScalarFormatter

from popstrat_dask.calibration.classification import MAX_ERROR_RATIO, POOLED_REGION_SETS
from popstrat_dask.calibration.trials import POWER, TYPE_I, UNCONFOUNDED
from popstrat_dask.report.methods import format_test_name
from popstrat_dask.report.style import create_figure, escape_label, get_series_style


def level_figure(rates: pd.DataFrame) -> Figure:
    """Plot type I error against the number of PCs, for each confounder and set of regions."""
    alpha = rates.attrs["settings"]["alpha"]
    selected = rates[(rates["measure"] == TYPE_I) & rates["regions"].isin(POOLED_REGION_SETS)]
    selected = selected[selected["scenario"] != UNCONFOUNDED].sort_values("rate")
    worst = selected.drop_duplicates(["candidate", "scenario", "regions"], keep="last").sort_index()
    figure, axes = _draw_rate_panels(worst)
    y_max = 1.1 * max(worst["ci_high"].max(), 2 * alpha)
    for ax in axes.flat:
        ax.axhspan(alpha / 4, MAX_ERROR_RATIO * alpha, color="0.93", zorder=0)
        ax.axhline(alpha, color="0.4", linewidth=0.8, zorder=1)
        ax.set(yscale="log", ylim=(alpha / 4, y_max))
        ax.set_yticks([tick for tick in alpha * np.array([0.5, 1, 2, 4, 10, 20]) if tick <= y_max])
        ax.yaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    figure.supylabel("Type I error", fontsize="medium")
    return figure


def power_figure(rates: pd.DataFrame) -> Figure:
    """Plot the first test's power against the number of PCs, without and with confounding."""
    test = rates["test"].iloc[0]
    selected = rates[(rates["measure"] == POWER) & (rates["test"] == test)]
    figure, axes = _draw_rate_panels(selected)
    axes[0, 0].set_ylim(0, 1)
    figure.supylabel(f"Power of {format_test_name(test)}", fontsize="medium")
    return figure


def _draw_rate_panels(rates: pd.DataFrame) -> tuple[Figure, Any]:
    """Draw one line per source of PCs. Each line starts at the unadjusted rate."""
    rows = rates["regions"].unique()
    columns = rates["scenario"].unique()
    figure, axes = create_figure(len(rows), len(columns), size=(3.1, 2.5), sharex=True, sharey=True)
    pc_counts = np.unique(rates["n_pcs"])
    series_names = rates["source"].mask(rates["mixed"], "mixed model")
    for (row, column), ax in np.ndenumerate(axes):
        in_panel = (rates["regions"] == rows[row]) & (rates["scenario"] == columns[column])
        for index, name in enumerate(series_names[series_names != ""].unique()):
            points = rates[
                in_panel
                & ((series_names == name) | ((series_names == "") & (name != "mixed model")))
            ]
            errors = (points[["ci_low", "ci_high"]].T - points["rate"]).abs()
            x = pc_counts.searchsorted(points["n_pcs"]) + 0.05 * (index - 3)
            plot_options = {
                "markersize": 3.5,
                "linewidth": 1,
                "elinewidth": 0.5,
                **get_series_style(index),
            }
            ax.errorbar(x, points["rate"], errors, label=name, **plot_options)
        regions = f"{rows[row]} regions" if rows[row] in POOLED_REGION_SETS else rows[row]
        ax.set_title(escape_label(f"{columns[column].capitalize()}\n{regions}"), fontsize="medium")
        ax.set_xticks(range(len(pc_counts)), pc_counts)
        ax.xaxis.set_minor_locator(NullLocator())
    figure.supxlabel("PCs", fontsize="medium")
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside right center", frameon=False
    )
    return figure, axes
