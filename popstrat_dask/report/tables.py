"""Compact tables of results, for summaries and reports."""

from typing import TYPE_CHECKING

import pandas as pd

from popstrat_dask.report.methods import format_pc_count, format_test_name

if TYPE_CHECKING:
    import xarray as xr

NEG_LOG10_P = "neg_log_10_p_value"
_GROUPING_COLUMNS = ("trait", "mask", "max_maf")  # shown only if they vary
_SCAN_COLUMNS = (
    *("trait", "region", "mask", "max_maf", "variant_id", "source_id"),
    *("chromosome", "base_pair_location"),
    *("effect_allele", "test", "n_variants", "n_carriers", "mac", "mean_r2", "beta"),
    *("standard_error", "p_value", NEG_LOG10_P, "method", "status"),
)


def select_top_rows(scan: pd.DataFrame, row_count: int = 10) -> pd.DataFrame:
    """Return the `row_count` rows of a region or variant scan with the smallest p-values."""
    top_rows = scan.nlargest(row_count, NEG_LOG10_P).dropna(subset=NEG_LOG10_P)
    constant_columns = [
        name for name in _GROUPING_COLUMNS if name in scan and scan[name].nunique() < 2
    ]
    if "status" in top_rows and (top_rows["status"] == "ok").all():
        constant_columns.append("status")
    return top_rows[
        [name for name in _SCAN_COLUMNS if name in top_rows and name not in constant_columns]
    ]


def build_rate_table(rates: pd.DataFrame, *, intervals: bool = False) -> pd.DataFrame:
    """Pivot the rates of `simulate` to one column per number of PCs."""
    digits = max(3, len(str(rates["replicates"].max() - 1)))
    template = "{:.{d}f} ({:.{d}f}–{:.{d}f})" if intervals else "{:.{d}f}"
    numbers = rates[["rate", "ci_low", "ci_high"]].to_numpy()
    text = [None if pd.isna(row[0]) else template.format(*row, d=digits) for row in numbers]
    keys = ["region", "test"]
    if rates["method"].nunique() > 1:
        keys.append("method")
    labeled = rates.assign(rate=text, test=rates["test"].map(format_test_name))
    # One name may stand for several regions, which differ in their masks.
    labeled["copy"] = labeled.groupby([*keys, "n_pcs"]).cumcount()
    wide = labeled.set_index([*keys, "copy", "n_pcs"])["rate"].unstack()
    wide = wide.reindex(pd.MultiIndex.from_frame(labeled[[*keys, "copy"]].drop_duplicates()))
    return (
        wide.rename(columns=format_pc_count)
        .droplevel("copy")
        .rename_axis(columns=None)
        .reset_index()
    )


def build_pc_table(pcs: "xr.Dataset") -> pd.DataFrame:
    """Return each PC's eigenvalue, fraction of variance explained and diagnostic flag."""
    table = pd.DataFrame(
        {
            "PC": pcs["components"].to_numpy(),
            "eigenvalue": pcs["eigenvalue"].to_numpy(),
            "variance explained": [f"{x:.2%}" for x in pcs["variance_explained"].to_numpy()],
        }
    )
    for name, title in (("component_maf_class", "MAF class"), ("component_flag", "flag")):
        if name in pcs and any(pcs[name].to_numpy()):
            table[title] = pcs[name].to_numpy()
    return table
