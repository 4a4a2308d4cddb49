"""QQ and Manhattan plots. Overlapping points are drawn once."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from popstrat_dask.association.inflation import inflation
from popstrat_dask.io.contigs import argsort_contigs
from popstrat_dask.report import style
from popstrat_dask.typing import Floats, Ints

MAX_PANELS = 24
MAX_REGION_LABELS = 5  # per Manhattan plot
# The grid for thinning points. Each cell is smaller than a marker.
_GRID_COLUMNS = 1200
_GRID_ROWS = 250
_AXIS_LABEL = "−log₁₀ p"


def qq_figure(result: pd.DataFrame) -> Figure:
    """Plot a scan's p-values against those of the null, with lambda: a panel for each trait.

    Parameters
    ----------
    result
        From `region_tests`, with a curve for each test, or from `gwas`.
    """
    traits = _split_by_column(result, "trait")
    column_count = min(len(traits), 3)
    figure, axes = style.create_figure(
        -(-len(traits) // column_count), column_count, size=(4.0, 3.8)
    )
    for ax, (trait, table) in zip(axes.flat, traits.items(), strict=False):
        draw_qq(
            ax,
            {
                test: _get_neg_log10_p(rows)
                for test, rows in _split_by_column(table, "test").items()
            },
        )
        ax.set_title(style.escape_label(trait))
    for ax in axes.flat[len(traits) :]:
        ax.remove()
    return figure


def manhattan_figure(result: pd.DataFrame) -> Figure:
    """Plot a scan's p-values along the genome: a panel for each trait and test.

    The dashed line is 0.05 over the number of p-values, and the best regions above it are named.
    """
    panels = _split_into_panels(result)
    figure, axes = style.create_figure(len(panels), size=(9.0, 2.6))
    for ax, (title, table) in zip(axes.flat, panels.items(), strict=True):
        draw_manhattan(ax, table)
        ax.set_title(style.escape_label(title))
    return figure


def association_figure(result: pd.DataFrame) -> Figure:
    """Plot each panel of `manhattan_figure` beside its QQ plot."""
    panels = _split_into_panels(result)
    figure, axes = style.create_figure(len(panels), 2, size=(5.5, 2.9), width_ratios=(3, 1))
    for (left, right), (title, table) in zip(axes, panels.items(), strict=True):
        draw_manhattan(left, table)
        draw_qq(right, {"": _get_neg_log10_p(table)})
        left.set_title(style.escape_label(title))
    return figure


def draw_qq(ax: Axes, curves: Mapping[str, ArrayLike]) -> None:
    """Draw named sets of −log10 p against their null quantiles, over a 95% band."""
    max_count = 0
    for index, (name, values) in enumerate(curves.items()):
        neg_log10_p = np.asarray(values, float)
        neg_log10_p = np.sort(neg_log10_p[~np.isnan(neg_log10_p)])[::-1]
        ranks = _select_ranks(len(neg_log10_p))
        max_count = max(max_count, len(neg_log10_p))
        label = f"{style.escape_label(name)}  λ = {inflation(10.0**-neg_log10_p):.2f}".strip()
        expected = -np.log10(ranks / (len(neg_log10_p) + 1))
        ax.plot(
            expected,
            neg_log10_p[ranks - 1],
            ls="",
            ms=2.5,
            label=label,
            **style.get_series_style(index),
        )
    ranks = _select_ranks(max_count)
    expected = -np.log10(ranks / (max_count + 1))
    band = (-np.log10(betaincinv(ranks, max_count + 1 - ranks, level)) for level in (0.025, 0.975))
    ax.fill_between(expected, *band, color="0.9", lw=0, zorder=0)
    ax.plot(expected, expected, color="0.4", lw=0.8, zorder=1)
    ax.set(
        xlabel=f"Expected {_AXIS_LABEL}",
        ylabel=f"Observed {_AXIS_LABEL}",
        xlim=(0, None),
        ylim=(0, None),
    )
    ax.legend(frameon=False, fontsize="small", loc="upper left", ncols=1 + len(curves) // 9)


def draw_manhattan(ax: Axes, table: pd.DataFrame) -> None:
    """Draw the rows of one trait and test, from `region_tests` or `gwas`."""
    neg_log10_p = _get_neg_log10_p(table)
    tested = np.flatnonzero(~np.isnan(neg_log10_p))
    ax.set(xlabel="Chromosome", ylabel=_AXIS_LABEL)
    if len(tested) == 0:
        return
    chrom_column, position_column = (
        ("chrom", "start") if "start" in table else ("chromosome", "base_pair_location")
    )
    neg_log10_p = neg_log10_p[tested]
    position = table[position_column].to_numpy(float, na_value=0)[tested]
    codes, contigs = pd.factorize(table[chrom_column].iloc[tested])
    order = argsort_contigs([str(name) for name in contigs])
    names = [str(contigs[i]) for i in order]
    contig = np.argsort(order)[codes]

    low = np.full(len(names), np.inf)
    high = np.full(len(names), -np.inf)
    np.minimum.at(low, contig, position)
    np.maximum.at(high, contig, position)
    widths = high - low + max((high - low).sum() / 200, 1)
    left = np.cumsum(widths) - widths
    x = position + (left - low)[contig]
    visible = _thin_points(x, neg_log10_p)
    colors = np.array([style.COLORS[0], style.COLORS[5]])[contig[visible] % 2]
    for color in np.unique(colors):
        indices = visible[colors == color]
        ax.plot(x[indices], neg_log10_p[indices], "o", ms=2.5, mew=0, color=color, rasterized=True)

    threshold = np.log10(len(neg_log10_p) / 0.05)
    ax.axhline(threshold, color=style.COLORS[1], ls="--", lw=0.8)
    ax.set_ylim(0, 1.15 * float(max(threshold, neg_log10_p.max())))
    ticks = _thin_points(left + (high - low) / 2, np.zeros(len(names)), column_count=40)
    ax.set_xticks((left + (high - low) / 2)[ticks], [style.escape_label(names[i]) for i in ticks])
    ax.tick_params("x", labelsize="small", length=0)
    if "region" in table:
        label_positions: list[float] = []
        hits = visible[neg_log10_p[visible] > threshold]
        for hit in hits[np.argsort(-neg_log10_p[hits])]:
            if len(label_positions) < MAX_REGION_LABELS and all(
                abs(x[hit] - other) > widths.sum() / 6 for other in label_positions
            ):
                label_positions.append(x[hit])
                text = style.escape_label(table["region"].iloc[tested[hit]])
                plot_options: dict[str, Any] = {"fontsize": "x-small", "ha": "center"}
                ax.annotate(
                    text,
                    (x[hit], neg_log10_p[hit]),
                    (0, 3),
                    textcoords="offset points",
                    **plot_options,
                )


def _get_neg_log10_p(table: pd.DataFrame) -> Floats:
    if "neg_log_10_p_value" in table:
        return table["neg_log_10_p_value"].to_numpy(float)
    return -np.log10(np.maximum(table["p_value"].to_numpy(float), np.finfo(float).tiny))


def _split_by_column(table: pd.DataFrame, column: str) -> dict[str, pd.DataFrame]:
    if column not in table or table.empty:
        return {"": table}
    groups = table.groupby(column, sort=False, observed=True)
    return {str(name): rows for _, (name, rows) in zip(range(MAX_PANELS), groups, strict=False)}


def _split_into_panels(result: pd.DataFrame) -> dict[str, pd.DataFrame]:
    panels = [
        (", ".join(filter(None, (trait, test))), rows)
        for trait, table in _split_by_column(result, "trait").items()
        for test, rows in _split_by_column(table, "test").items()
    ]
    return dict(panels[:MAX_PANELS])


def _select_ranks(count: int) -> Ints:
    """Return the first 1,000 of `count` ranks, then up to 1,000 logarithmically spaced ones."""
    if count <= 2000:
        return np.arange(1, count + 1)
    return np.unique(np.r_[1:1000, np.geomspace(1000, count, 1000).round().astype(int)])


def _thin_points(x: Floats, y: Floats, column_count: int = _GRID_COLUMNS) -> Ints:
    """Return the index of one point per occupied grid cell, including that of the largest `y`."""
    cell = (x * (column_count / (x.max() or 1))).astype(np.int32) * (_GRID_ROWS + 1)
    cell += (y * (_GRID_ROWS / (y.max() or 1))).astype(np.int32)
    point_by_cell = np.full((column_count + 1) * (_GRID_ROWS + 1), -1)
    point_by_cell[cell] = np.arange(len(x))
    point_by_cell[cell[y.argmax()]] = y.argmax()
    return point_by_cell[point_by_cell >= 0]
