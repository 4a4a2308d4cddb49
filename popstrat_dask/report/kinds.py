"""The registry of result kinds, each with its title, figures and summary table."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import pandas as pd
import xarray as xr

from popstrat_dask.exceptions import InputError, require_choice
from popstrat_dask.report.tables import build_pc_table, build_rate_table, select_top_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Result: TypeAlias = pd.DataFrame | xr.Dataset


class ResultKind(NamedTuple):
    """How to display one kind of result."""

    title: str
    module: str = ""  # of this package, with the figures
    figures: tuple[str, ...] = ()  # each is the function NAME_figure; the first is the default
    build_table: Callable[[Any], pd.DataFrame] | None = None


def _build_comparison_table(result: xr.Dataset) -> pd.DataFrame:
    from popstrat_dask.association.comparison import comparison_table

    return comparison_table(result)[["method", "source", "n_tested", "share_below_0.05", "lambda"]]


def _build_cluster_table(result: xr.Dataset) -> pd.DataFrame:
    if "cross_table" in result:
        return result["cross_table"].to_dataframe()["cross_table"].unstack().add_prefix("cluster ")
    sizes = pd.Series(result["sample_cluster"].to_numpy(), name="cluster").value_counts()
    return sizes.sort_index().to_frame("samples")


_RESULT, _STRUCTURE, _ASSOCIATION = "result_figures", "structure_figures", "association_figures"
_SCAN = ("association", "qq", "manhattan")
KINDS = {
    "maf_classes": ResultKind("MAF classes", _RESULT, ("maf",)),
    "variants": ResultKind("Variants", _RESULT, ("maf",)),
    "prune": ResultKind("LD pruning", _RESULT, ("pruning",)),
    "pca": ResultKind(
        "Principal components", _STRUCTURE, ("pc", "scree", "loadings"), build_pc_table
    ),
    "projection": ResultKind("Projected samples", _STRUCTURE, ("pc",), build_pc_table),
    "tracy_widom": ResultKind("Tracy–Widom tests", _RESULT, ("pc_tests",)),
    "anova": ResultKind("PCs by group", _RESULT, ("pc_tests",)),
    "clusters": ResultKind("Clusters", _STRUCTURE, ("bic",), _build_cluster_table),
    "kinship": ResultKind("Similarity matrix", _STRUCTURE, ("kinship",)),
    "sparse_kinship": ResultKind("Sparse kinship matrix", _RESULT, ("pairs",)),
    "related_pairs": ResultKind("Related pairs", _STRUCTURE, ("relatives",)),
    "maf_spectrum": ResultKind("MAF spectrum", _STRUCTURE, ("spectrum",)),
    "group_frequencies": ResultKind("Frequencies by group", _STRUCTURE, ("frequencies",)),
    "ld_matrix": ResultKind("LD matrix", _STRUCTURE, ("ld",)),
    "regions": ResultKind("Region tests", _ASSOCIATION, _SCAN, select_top_rows),
    "differentiated_regions": ResultKind(
        "Differentiated regions", _ASSOCIATION, ("manhattan", "qq"), select_top_rows
    ),
    "region_variants": ResultKind("Variants of regions", _RESULT, ("region_variants",)),
    "gwas": ResultKind("Single-variant tests", _ASSOCIATION, _SCAN, select_top_rows),
    "comparison": ResultKind(
        "Adjustments",
        "relatedness_figures",
        ("comparison_qq", "agreement"),
        _build_comparison_table,
    ),
    "simulation": ResultKind("Simulation", "simulation_figures", ("rates",), build_rate_table),
    "calibration": ResultKind("Calibration", "calibration_figures", ("level", "power")),
}


def get_kind(result: object) -> ResultKind:
    """Return the kind of `result`, or raise `InputError` if it is not a result."""
    if not isinstance(result, Result):
        raise InputError(
            f"result must be a DataFrame or a Dataset, got {type(result).__name__}. For a "
            "calibration or a demo, pass one of its attributes, such as rates."
        )
    if not {"kind", "account"} <= result.attrs.keys():
        raise InputError(
            f"This {type(result).__name__} is not a result of popstrat, or it has lost its attrs, "
            "as in a merge. Copy them from the original: new.attrs = old.attrs."
        )
    name = result.attrs["kind"]
    return KINDS.get(name) or ResultKind(name.replace("_", " ").capitalize())


def plot(result: Result, figure: str | None = None, **options: Any) -> "Figure":
    """Plot `result` and return the Matplotlib figure, which a notebook displays.

    Parameters
    ----------
    figure
        The name of the figure: "pc", "scree" or "loadings" of a PCA;
        "association", "qq" or "manhattan" of a scan; "comparison_qq" or "agreement" of a
        comparison; "level" or "power" of a calibration's rates.
    **options
        Passed to the figure's function. PC plots take ``groups`` and ``column``, to color by.
    """
    kind = get_kind(result)
    if not kind.figures:
        raise InputError(f"result is of kind {result.attrs['kind']!r}, which has no figure.")
    name = require_choice("figure", figure or kind.figures[0], kind.figures)
    module = import_module(f"popstrat_dask.report.{kind.module}")
    return getattr(module, f"{name}_figure")(result, **options)
