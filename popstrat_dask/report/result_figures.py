"""Figures of MAF classes, pruning, PC tests, sparse kinship and region variants."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, MaxNLocator, StrMethodFormatter

from popstrat_dask.genotypes.selection import MAF_CLASSES
from popstrat_dask.report import style
from popstrat_dask.report.tables import NEG_LOG10_P

if TYPE_CHECKING:
    import xarray as xr

MAX_CONTIG_LABELS = 40


def maf_figure(result: "pd.DataFrame | xr.Dataset") -> Figure:
    """Count the variants of `variants` or `maf_classes` by MAF, on a logarithmic axis."""
    if isinstance(result, pd.DataFrame):
        maf, classes = result["maf"].to_numpy(), result["maf_class"].cat.codes.to_numpy()
    else:
        maf, classes = result["variant_maf"].to_numpy(), result["variant_maf_class"].to_numpy()
    edges = np.outer(10.0 ** np.arange(-7, 0), [1, 2, 5]).ravel()  # 1% and 5% are among them
    edges = edges[edges.searchsorted(maf[maf > 0].min(initial=0.005), "right") - 1 :]
    figure, ((ax,),) = style.create_figure(size=(5.6, 3.2))
    for index, name in enumerate(MAF_CLASSES):
        # The factor keeps a MAF that is exactly on an edge in the bin above it.
        counts = np.histogram(np.minimum(maf[classes == index] * (1 + 1e-9), 0.5), edges)[0]
        plot_options = {
            "align": "edge",
            "edgecolor": "white",
            "label": f"{name} ({counts.sum():,})",
        }
        ax.bar(100 * edges[:-1], counts, 100 * np.diff(edges), **plot_options)
    ax.set(xscale="log", xlabel="Minor allele frequency (%)", ylabel="Variants")
    ax.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    ax.legend(frameon=False, fontsize="small")
    return figure


def pruning_figure(result: "xr.Dataset") -> Figure:
    """Count, on each chromosome, the variants that `prune` kept and dropped."""
    contigs, contig_index = np.unique(result["variant_contig"].to_numpy(), return_inverse=True)
    kept = np.bincount(contig_index, result["variant_kept"].to_numpy())
    total = np.bincount(contig_index)
    figure, ((ax,),) = style.create_figure(size=(7, 3))
    ax.bar(range(len(contigs)), kept, label="kept")
    ax.bar(range(len(contigs)), total - kept, bottom=kept, color="0.8", label="pruned")
    ticks = np.arange(0, len(contigs), -(-len(contigs) // MAX_CONTIG_LABELS))
    names = map(style.escape_label, result["contig_id"].to_numpy()[contigs[ticks]])
    ax.set_xticks(ticks, names, fontsize="small")
    ax.set(xlabel="Chromosome", ylabel="Variants")
    figure.legend(frameon=False, fontsize="small", loc="outside right upper")
    return figure


def pc_tests_figure(table: pd.DataFrame) -> Figure:
    """Plot each PC's p-value from `tracy_widom` or `anova`. The dashed line is the level."""
    figure, ((ax,),) = style.create_figure(size=(5, 3.2))
    ax.plot(table["pc"], table[NEG_LOG10_P], "o", ms=5, clip_on=False)
    alpha = table.attrs["settings"].get("alpha", 0.05)
    ax.axhline(-np.log10(alpha), color="0.4", ls="--", lw=0.8)
    ax.set_yscale("symlog", linthresh=1)
    ax.set(xlabel="PC", ylabel="−log₁₀ p", ylim=(0, None))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    return figure


def pairs_figure(result: "xr.Dataset") -> Figure:
    """Count the related pairs of `sparse_kinship` by their entry in the matrix."""
    is_off_diagonal = result["pair_row"].to_numpy() != result["pair_column"].to_numpy()
    figure, ((ax,),) = style.create_figure(size=(5, 3.2))
    ax.hist(result["pair_similarity"].to_numpy()[is_off_diagonal], np.linspace(0, 1.01, 51))
    ax.set(xlabel="Twice the kinship", ylabel="Pairs")
    return figure


def region_variants_figure(table: pd.DataFrame) -> Figure:
    """Plot the p-value of each variant of `region_variants` by its position."""
    figure, ((ax,),) = style.create_figure(size=(7, 2.8))
    ax.vlines(table["pos"], 0, table[NEG_LOG10_P], color="0.8", lw=0.8)
    ax.plot(table["pos"], table[NEG_LOG10_P], "o", ms=4)
    ax.set(xlabel="Position", ylabel="−log₁₀ p", ylim=(0, None))
    ax.set_title(style.escape_label(table.attrs["settings"]["region"]))
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return figure
