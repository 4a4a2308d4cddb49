"""The rates of `simulate`, with their intervals."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from popstrat_dask.report import style
from popstrat_dask.report.methods import format_pc_count, format_test_name, get_rate_name

MAX_PANELS = 12


def rates_figure(rates: pd.DataFrame) -> Figure:
    """Plot each test's type I error or power, by number of PCs: a panel for each region and method.

    Bars are 95% intervals, and the dashed line is the nominal level. Type I error is on a
    square-root axis, which shows both a rate near that level and one near 1.
    """
    settings = rates.attrs["settings"]
    panels = list(rates.dropna(subset="rate").groupby(["region", "method"], sort=False))
    panels = panels[:MAX_PANELS]
    pc_counts = list(dict.fromkeys(rates["n_pcs"]))
    width = max(3.8, 1 + 0.62 * rates["test"].nunique())
    column_count = max(1, min(len(panels), int(11.5 // width)))
    figure, axes = style.create_figure(
        max(1, -(-len(panels) // column_count)), column_count, size=(width, 3.3)
    )
    for ax, ((region, method), table) in zip(axes.flat, panels, strict=False):
        draw_rates(ax, table, pc_counts, settings["alpha"], sqrt_scale=not settings["causal"])
        title = f"{region}, {method}" if rates["method"].nunique() > 1 else region
        ax.set_title(style.escape_label(title), fontsize="medium")
    for ax in axes[:, 0]:
        ax.set_ylabel(get_rate_name(settings))
    for ax in axes.flat[max(1, len(panels)) :]:
        ax.remove()
    plot_options = {
        "frameon": False,
        "fontsize": "small",
        "ncols": 4 * column_count,
        "columnspacing": 0.6,
    }
    plot_options |= {"handletextpad": 0.1, "loc": "outside lower center"}
    figure.legend(*axes[0, 0].get_legend_handles_labels(), **plot_options)
    return figure


def draw_rates(
    ax: Axes, table: pd.DataFrame, pc_counts: list[int], alpha: float, sqrt_scale: bool
) -> None:
    """Draw the rows of one region and method, with one series for each of `pc_counts`."""
    tests = pd.Index(table["test"].unique())
    for index, pc_count in enumerate(pc_counts):
        rows = table[table["n_pcs"] == pc_count]
        x = tests.get_indexer(rows["test"]) + 0.6 * ((index + 0.5) / len(pc_counts) - 0.5)
        errors = [rows["rate"] - rows["ci_low"], rows["ci_high"] - rows["rate"]]
        plot_options = {
            "ls": "",
            "ms": 4.5,
            "lw": 1,
            "clip_on": False,
            **style.get_series_style(index),
        }
        ax.errorbar(x, rows["rate"], errors, label=format_pc_count(pc_count), **plot_options)
    ax.axhline(alpha, color="0.4", ls="--", lw=0.8, zorder=0)
    ax.set_xticks(range(len(tests)), map(format_test_name, tests))
    ax.set(xlim=(-0.5, len(tests) - 0.5), ylim=(0, 1.03))
    if sqrt_scale:
        ax.set_yscale("function", functions=(lambda y: np.sqrt(np.maximum(y, 0)), np.square))
        ax.set_yticks([alpha, *(y for y in (0, 0.2, 0.5, 1) if abs(y**0.5 - alpha**0.5) > 0.06)])
        ax.yaxis.set_major_formatter(FormatStrFormatter("%g"))
