"""Figures of `compare_adjustments`: QQ plots, and the methods against each other."""

from itertools import combinations

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from popstrat_dask.exceptions import InputError, require_choice
from popstrat_dask.report import style
from popstrat_dask.report.association_figures import draw_qq
from popstrat_dask.typing import Floats

_MEASURES = {"neg_log_10_p_value": "−log₁₀ p", "beta": "Effect"}


def comparison_qq_figure(result: xr.Dataset) -> Figure:
    """Draw a QQ plot without adjustment, and one for each source of variants, with lambda."""
    panels = _list_sources(result)
    figure, axes = style.create_figure(1, len(panels), size=(3.7, 3.7))
    for ax, source in zip(axes.flat, panels, strict=True):
        draw_qq(ax, _get_values_by_method(result, source, "neg_log_10_p_value"))
        ax.set_title(f"From {source} variants" if source else "No adjustment")
    return figure


def agreement_figure(result: xr.Dataset, source: str = "common") -> Figure:
    """Plot each pair of methods against each other: p-values above, effects below.

    Parameters
    ----------
    source
        The variants that the adjustments were made from: "common" or "rare".
    """
    require_choice("source", source, [name for name in _list_sources(result) if name])
    pairs = list(combinations(_get_values_by_method(result, source, "beta"), 2))
    if not pairs:
        raise InputError(f"source must have at least two methods to compare; {source!r} has one.")
    figure, axes = style.create_figure(len(_MEASURES), len(pairs), size=(3.3, 3.2))
    for row, (measure, label) in zip(axes, _MEASURES.items(), strict=True):
        values = _get_values_by_method(result, source, measure)
        for ax, (x_method, y_method) in zip(row, pairs, strict=True):
            _draw_pair(ax, values[x_method], values[y_method])
            ax.set(xlabel=f"{label}, {x_method}", ylabel=f"{label}, {y_method}")
    figure.suptitle(
        f"{style.escape_label(result.attrs['settings']['trait'])}: from {source} variants"
    )
    return figure


def _list_sources(result: xr.Dataset) -> list[str]:
    """Return the variant sources of a comparison. The unadjusted model has the source ""."""
    return list(dict.fromkeys(result["source"].to_numpy().tolist()))


def _get_values_by_method(result: xr.Dataset, source: str, measure: str) -> dict[str, Floats]:
    rows = result.isel(adjustments=np.flatnonzero(result["source"] == source))
    return dict(zip(rows["method"].to_numpy().tolist(), rows[measure].to_numpy(), strict=True))


def _draw_pair(ax: Axes, x: Floats, y: Floats) -> None:
    is_finite = np.isfinite(x + y)
    ax.axline((0, 0), slope=1, color="0.4", lw=0.8)
    ax.plot(x[is_finite], y[is_finite], "o", ms=2.5, mew=0, alpha=0.6, rasterized=True)
    if is_finite.sum() > 2:
        correlation = np.corrcoef(x[is_finite], y[is_finite])[0, 1]
        ax.set_title(f"r = {correlation:.2f}", fontsize="medium")
