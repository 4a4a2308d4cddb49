"""The figures of the two papers. Each compares several labeled results."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.pcs import read_pcs
from popstrat_dask.io.tables import TableLike
from popstrat_dask.report.association_figures import draw_qq
from popstrat_dask.report.structure_figures import (
    REGION_AXIS_LABEL,
    build_plot_groups,
    draw_frequencies,
    draw_ld,
    draw_pcs,
)
from popstrat_dask.report.style import add_legend, create_figure, escape_label, get_series_style


def frequency_panels(of: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot each group's allele frequencies, with a panel for each of `group_frequencies`."""
    figure, (axes,) = create_figure(1, len(of))
    for ax, (label, table) in zip(axes, of.items(), strict=True):
        draw_frequencies(ax, table, label)
    add_legend(figure, axes[0])
    return figure


def ld_panels(of: Mapping[str, xr.Dataset]) -> Figure:
    """Show r² with a row for each group and a column for each result of `ld_by_group`.

    A variant that does not vary in a group is grey there.
    """
    groups = next(iter(of.values()))["groups"].to_numpy()
    figure, axes = create_figure(len(groups), len(of), size=(3.1, 2.9))
    for column, (label, result) in zip(axes.T, of.items(), strict=True):
        for ax, name, r2 in zip(column, groups, result["group_r2"].to_numpy(), strict=True):
            image = draw_ld(ax, r2, f"{label}, {name}")
    figure.colorbar(image, ax=axes, label="r²", shrink=0.6)
    figure.supxlabel(REGION_AXIS_LABEL, fontsize="medium")
    return figure


def pc_panels(
    of: Mapping[str, xr.Dataset], *, pheno: TableLike, group: str, n_pcs: int = 2
) -> Figure:
    """Plot every pair of the top `n_pcs` PCs of each result of `pca`, by a column of groups."""
    if not 2 <= n_pcs <= 4:
        raise InputError(f"n_pcs must be between 2 and 4, got {n_pcs}.")
    pairs = list(combinations(range(n_pcs), 2))
    shape = (1, len(of)) if len(pairs) == 1 else (len(of), len(pairs))
    figure, axes = create_figure(*shape)
    for row, (label, pcs) in zip(axes.reshape(len(of), -1), of.items(), strict=True):
        groups = build_plot_groups(read_pcs(pcs, n_pcs), pheno, group)
        for ax, pair in zip(row, pairs, strict=True):
            draw_pcs(ax, pcs, groups, *pair)
            ax.set_title(escape_label(label))
    add_legend(figure, axes[0, 0], markerscale=1.4)
    return figure


def qq_panels(of: Mapping[str, xr.Dataset]) -> Figure:
    """Draw the QQ plot without adjustment of each result of `compare_adjustments`."""
    figure, (axes,) = create_figure(1, len(of), size=(3.7, 3.7))
    for ax, result in zip(axes, of.values(), strict=True):
        draw_qq(ax, {"": result["neg_log_10_p_value"].sel(adjustments="none").to_numpy()})
        ax.set_title(escape_label(result.attrs["settings"]["trait"]))
    return figure


def scree_panels(of: pd.DataFrame, *, panels: str, lines: str, n_pcs: int = 400) -> Figure:
    """Plot the top `n_pcs` of a grid of `eigenvalues`, by the axes `panels` and `lines`.

    The upper row has the eigenvalues, and the lower the cumulative variance explained.
    """
    if missing_columns := {panels, lines, "cumulative_variance"} - set(of):
        raise InputError(
            f"of must be a grid of eigenvalues with the column {min(missing_columns)!r}, "
            f"got the columns {list(of)}."
        )
    top = of[of["pc"] <= n_pcs].groupby(panels, sort=False)
    figure, axes = create_figure(2, top.ngroups, size=(4, 2.7), sharex="col")
    for (upper, lower), (title, table) in zip(axes.T, top, strict=True):
        for index, (name, subset) in enumerate(table.groupby(lines, sort=False)):
            plot_options = get_series_style(index) | {
                "markevery": np.arange(0, len(subset), 50),
                "markersize": 4,
            }
            upper.plot(subset["pc"], subset["eigenvalue"], label=escape_label(name), **plot_options)
            lower.plot(subset["pc"], subset["cumulative_variance"], **plot_options)
        upper.set(title=escape_label(title), ylabel="Eigenvalue", yscale="log")
        lower.set(xlabel="PC", ylabel="Variance explained", ylim=(0, None))
        lower.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(figure, axes[0, 0])
    return figure
