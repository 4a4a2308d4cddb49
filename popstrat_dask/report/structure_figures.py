"""Figures of population structure. Each takes a result and returns a figure."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import LogFormatter, LogLocator, MaxNLocator, PercentFormatter

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.pcs import PcsLike, read_pcs
from popstrat_dask.io.samples import build_sample_frame
from popstrat_dask.report.style import (
    COLORS,
    add_legend,
    create_figure,
    escape_label,
    get_series_style,
)
from popstrat_dask.structure.groups import GroupsLike, read_group_labels
from popstrat_dask.structure.relatives import DEGREES

if TYPE_CHECKING:
    import xarray as xr

GREY = "#999999"
REGION_AXIS_LABEL = "Variant, in order of position"
MAX_GROUPS = 30  # in a legend; smaller ones are drawn together
MAX_POINTS = 6_000  # in a panel of loadings
MAX_CELLS = 1_000  # on a side of a heat map


class PlotGroup(NamedTuple):
    """Samples that are drawn as one series. `members` is a boolean mask."""

    label: str
    members: np.ndarray
    style: dict[str, Any]


def pc_figure(
    pcs: PcsLike,
    groups: "GroupsLike | xr.Dataset | None" = None,
    column: str | None = None,
    *,
    n_pcs: int = 6,
) -> Figure:
    """Plot PC1 against PC2, PC3 against PC4 and so on, by known groups or by clusters.

    `groups` is a sample table with its `column`, a Series indexed by sample ID, or the result of
    `cluster_samples`. Samples that were projected, not fitted, are hollow.
    """
    table = read_pcs(pcs)
    scores = table.filter(regex="^PC").to_numpy()[:, :n_pcs]
    if scores.shape[1] < 2:
        raise InputError(
            f"pcs and n_pcs must provide at least 2 PCs for a scatter plot, got {scores.shape[1]}."
        )
    result: Any = pcs if hasattr(pcs, "data_vars") else {}
    fitted = np.asarray(result.get("sample_fitted", np.ones(len(scores), bool)))
    x_components = np.minimum(np.arange(0, scores.shape[1], 2), scores.shape[1] - 2)
    figure, axes = create_figure(1, len(x_components))
    size = float(np.clip(8_000 / len(scores), 1, 16))
    for name, members, style in build_plot_groups(table, groups, column):
        for ax, component in zip(axes.flat, x_components, strict=True):
            plot_options = {"s": size, "alpha": 0.8, "rasterized": True, **style}
            ax.scatter(
                *scores[members & fitted, component : component + 2].T,
                linewidths=0,
                label=name,
                **plot_options,
            )
            ax.scatter(
                *scores[members & ~fitted, component : component + 2].T,
                facecolors="none",
                linewidths=0.7,
                **plot_options,
            )
    for ax, component in zip(axes.flat, x_components, strict=True):
        ax.set(
            xlabel=format_pc_label(result, component), ylabel=format_pc_label(result, component + 1)
        )
        ax.locator_params(nbins=4)
    if not fitted.all():
        axes[0, 0].scatter([], [], size, facecolors="none", edgecolors="black", label="projected")
    add_legend(figure, axes[0, 0], markerscale=(25 / size) ** 0.5)
    return figure


def scree_figure(results: "xr.Dataset | Mapping[str, xr.Dataset]") -> Figure:
    """Plot eigenvalues and the cumulative variance explained, of one PCA or of several by name."""
    results_by_name: Any = {"": results} if hasattr(results, "data_vars") else results
    figure, ((left, right),) = create_figure(1, 2)
    for index, (name, result) in enumerate(results_by_name.items()):
        pcs, values = result["components"].to_numpy(), result["eigenvalue"].to_numpy()
        plot_options = get_series_style(index) | {"markersize": 4 if len(pcs) <= 50 else 0}
        left.plot(pcs, values, label=escape_label(name), **plot_options)
        right.plot(pcs, result["variance_explained"].to_numpy().cumsum(), **plot_options)
        flagged = result["component_flag"].to_numpy() != ""
        left.scatter(pcs[flagged], values[flagged], 70, facecolors="none", edgecolors="black")
    if any((result["component_flag"] != "").any() for result in results_by_name.values()):
        left.scatter([], [], 70, facecolors="none", edgecolors="black", label="flagged")
    left.set(xlabel="PC", ylabel="Eigenvalue", yscale="log")
    left.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    left.yaxis.set_major_formatter("{x:g}")
    left.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(0.5, 0.5)))
    right.set(xlabel="PCs", ylabel="Variance explained", ylim=(0, None))
    right.yaxis.set_major_formatter(PercentFormatter(1))
    for ax in (left, right):
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    add_legend(figure, left)
    return figure


def loadings_figure(result: "xr.Dataset", *, n_pcs: int = 6) -> Figure:
    """Plot each PC's absolute loadings along the genome. A long-range LD region shows as a peak."""
    contig, loadings = result["variant_contig"].to_numpy(), result["variant_loading"].to_numpy()
    pc_count = min(n_pcs, loadings.shape[1])
    variant_count = len(contig)
    figure, axes = create_figure(pc_count, 1, size=(8.5, 1.15 + 0.5 / pc_count), sharex=True)
    starts = np.flatnonzero(np.diff(contig, prepend=-1))
    ends = np.append(starts[1:], variant_count)
    # Each point is the largest of its neighbours, so that no peak is lost.
    points = np.union1d(np.arange(0, variant_count, -(-variant_count // MAX_POINTS)), starts)
    colors = np.array([COLORS[0], GREY])[(starts.searchsorted(points, "right") - 1) % 2]
    for component, ax in enumerate(axes.flat):
        max_loadings = np.maximum.reduceat(np.abs(loadings[:, component]), points)
        ax.scatter(points, max_loadings, 3, colors, linewidths=0, rasterized=True)
        ax.set(ylabel=f"PC{component + 1}", ylim=(0, None), xlim=(-0.5, variant_count))
        if flag := result["component_flag"].values[component]:
            note = f"{flag} {result['component_stretch'].values[component]}"
            ax.set_title(escape_label(note), loc="right", fontsize="small", color=COLORS[1], pad=2)
    is_labeled = ends - starts > variant_count / 50
    names = [
        escape_label(name) for name in result["contig_id"].to_numpy()[contig[starts[is_labeled]]]
    ]
    axes[-1, 0].set_xticks((starts + ends)[is_labeled] / 2, names, fontsize="small")
    axes[-1, 0].set_xlabel("Variants, by chromosome")
    figure.supylabel("Absolute loading", fontsize="medium")
    return figure


def bic_figure(clusters: "xr.Dataset") -> Figure:
    """Plot the BIC of each mixture that `cluster_samples` fitted. The highest was selected."""
    figure, ((ax,),) = create_figure(size=(5.2, 3.2))
    for index, (model, bic) in enumerate(clusters["bic"].to_pandas().iterrows()):
        ax.plot(bic, label=model, markersize=4, **get_series_style(index))
    ax.set(xlabel="Clusters", ylabel="BIC")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(figure, ax, title="Covariance")
    return figure


def kinship_figure(result: "xr.Dataset") -> Figure:
    """Plot a similarity matrix and a histogram of its pairs. A large cohort is subsampled."""
    step = -(-result.sizes["samples"] // MAX_CELLS)
    matrix = result["similarity"][::step, ::step].to_numpy()
    pairs = matrix[np.tril_indices(len(matrix), -1)]
    pairs = pairs[np.isfinite(pairs)]
    name = {"cov": "Covariance", "king": "KING kinship"}.get(result.matrix, result.matrix.upper())
    figure, ((left, right),) = create_figure(1, 2, size=(4, 3.2))
    low, high = np.quantile(pairs, [0.001, 0.999])
    image = left.imshow(
        matrix, vmin=low, vmax=high, extent=(0, step * len(matrix)) * 2, origin="lower"
    )
    figure.colorbar(image, ax=left, label=name, extend="both")
    left.set(xlabel="Samples", ylabel="Samples")
    right.hist(pairs, 80, log=True)
    right.set(xlabel=name, ylabel="Pairs")
    return figure


def relatives_figure(pairs: pd.DataFrame) -> Figure:
    """Plot kinship against opposite homozygotes, which separates parents from siblings."""
    figure, ((ax,),) = create_figure(size=(5.2, 3.4))
    for index, (degree, subset) in enumerate(pairs.groupby("degree", observed=False)):
        if len(subset):
            plot_options = {
                "label": f"{degree} ({len(subset):,})",
                "rasterized": True,
                **get_series_style(index),
            }
            ax.scatter(subset["ibs0"], subset["kinship"], 12, linewidths=0, **plot_options)
    for threshold in DEGREES.values():
        ax.axhline(threshold, color=GREY, linewidth=0.5, linestyle=":")
    ax.set(xlabel="Fraction of opposite homozygotes", ylabel="Kinship", ylim=(0, 0.52))
    ax.locator_params(axis="x", nbins=5)
    add_legend(figure, ax, title="Degree")
    return figure


def spectrum_figure(spectrum: pd.DataFrame) -> Figure:
    """Plot, for each group of `maf_spectrum`, the fraction of variants in each MAF bin."""
    figure, ((ax,),) = create_figure(size=(7.5, 3.4))
    is_nonempty = spectrum.groupby("maf_to")["n_variants"].transform("sum") > 0
    groups = spectrum[is_nonempty].groupby("group", sort=False)
    for index, (name, subset) in enumerate(groups):
        label = f"{escape_label(name)} ({subset['n_samples'].iloc[0]:,})"
        ax.plot(
            subset["share"].to_numpy(),
            label=label,
            markersize=5,
            linewidth=1,
            **get_series_style(index),
        )
    edges = spectrum.loc[is_nonempty, ["maf_from", "maf_to"]].drop_duplicates().to_numpy()
    bins = [f"{100 * low:g}–{100 * high:g}" if high else "0" for low, high in edges]
    ax.set_xticks(range(len(bins)), bins, fontsize="small")
    ax.set(xlabel="MAF within the group (%)", ylabel="Fraction of variants", ylim=(0, None))
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    add_legend(figure, ax)
    return figure


def frequencies_figure(table: pd.DataFrame) -> Figure:
    """Plot the frequency of each minor allele of a region in each group of `group_frequencies`."""
    figure, ((ax,),) = create_figure(size=(7.5, 3.2))
    draw_frequencies(ax, table, table.attrs["settings"]["region"])
    add_legend(figure, ax)
    return figure


def ld_figure(result: "xr.Dataset") -> Figure:
    """Show the r² between the variants of `ld_matrix`."""
    figure, ((ax,),) = create_figure(size=(4.4, 3.7))
    image = draw_ld(ax, result["r2"].to_numpy(), result.attrs["settings"]["region"])
    figure.colorbar(image, ax=ax, label="r²")
    ax.set(xlabel=REGION_AXIS_LABEL, ylabel="Variant")
    return figure


def draw_frequencies(ax: Axes, table: pd.DataFrame, title: str) -> None:
    """Draw a result of `group_frequencies`, with a line for each group."""
    for index, (name, subset) in enumerate(table.groupby("group", sort=False)):
        plot_options = {
            "label": escape_label(name),
            "markersize": 4,
            "linewidth": 0.6,
            **get_series_style(index),
        }
        ax.plot(subset["variant"] + 1, subset["frequency"], **plot_options)
    ax.set(
        title=escape_label(title), xlabel=REGION_AXIS_LABEL, ylabel="Frequency of the minor allele"
    )
    ax.locator_params(axis="x", integer=True)


def draw_ld(ax: Axes, r2: np.ndarray, title: str) -> AxesImage:
    """Draw a matrix of r², in which NaN is grey."""
    colormap = colormaps["Blues"].with_extremes(bad="0.85")
    extent = (0.5, len(r2) + 0.5, 0.5, len(r2) + 0.5)
    ax.set_title(escape_label(title))
    ax.locator_params(nbins=5, integer=True)
    return ax.imshow(r2, colormap, vmin=0, vmax=1, origin="lower", extent=extent)


def draw_pcs(
    ax: Axes, pcs: "xr.Dataset", groups: list[PlotGroup], x_component: int, y_component: int
) -> None:
    """Draw `groups` on two zero-based components of a PCA."""
    scores = pcs["sample_eigenvector"].to_numpy()
    for name, members, style in groups:
        plot_options = {"s": 14, "alpha": 0.8, "linewidths": 0, "rasterized": True, **style}
        ax.scatter(
            scores[members, x_component], scores[members, y_component], label=name, **plot_options
        )
    ax.set(xlabel=format_pc_label(pcs, x_component), ylabel=format_pc_label(pcs, y_component))
    ax.locator_params(nbins=4)


def build_plot_groups(samples: pd.DataFrame, groups: Any, column: str | None) -> list[PlotGroup]:
    """Return the groups to draw. Samples outside the `MAX_GROUPS` largest form one more group."""
    if groups is None:
        return [PlotGroup("", np.ones(len(samples), bool), get_series_style(0))]
    if hasattr(groups, "data_vars"):
        names = [f"cluster {index:2}" for index in groups["sample_cluster"].to_numpy()]
        groups, column = build_sample_frame(groups).assign(cluster=names), "cluster"
    rows, values, _ = read_group_labels(samples, groups, column)
    labels = pd.Series(values, rows).reindex(range(len(samples)))
    largest_groups = sorted(labels.value_counts().index[:MAX_GROUPS])
    styled = [
        PlotGroup(escape_label(name), (labels == name).to_numpy(), get_series_style(i))
        for i, name in enumerate(largest_groups)
    ]
    is_other = ~labels.isin(largest_groups).to_numpy()
    if is_other.any():
        styled.insert(0, PlotGroup("other or none", is_other, {"color": "#CCCCCC", "marker": "."}))
    return styled


def format_pc_label(result: Any, component: int) -> str:
    """Return the axis label of the zero-based `component`, with its variance and flags."""
    notes = []
    if "variance_explained" in result:
        notes.append(f"{result['variance_explained'].values[component]:.2%}")
    for name in ("component_maf_class", "component_flag"):
        if name in result and result[name].values[component]:
            notes.append(result[name].values[component])
    label = f"PC{component + 1}"
    return f"{label} ({', '.join(notes)})" if notes else label
