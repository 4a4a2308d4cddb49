"""Report sections: each function converts a result to paragraphs, tables and figures."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from popstrat_dask.report import association_figures, simulation_figures, structure_figures
from popstrat_dask.report.methods import get_rate_name
from popstrat_dask.report.page import Block, Caution, Plot, Table
from popstrat_dask.report.tables import NEG_LOG10_P, build_rate_table, select_top_rows
from popstrat_dask.report.text import format_count, format_p_value, format_value, join_words
from popstrat_dask.results.run_summary import RunSummary

if TYPE_CHECKING:
    import xarray as xr

ALPHA = 0.05
MAX_NAMED_HITS = 5


def structure_blocks(
    pcs: "xr.Dataset", groups: Any = None, column: str | None = None
) -> list[Block]:
    """Return the blocks of a PCA: the samples by `groups`, as in `pc_figure`, and a scree plot."""
    explained = pcs["variance_explained"].to_numpy()
    paragraph = (
        f"PCs of {pcs.sizes['samples']:,} samples came from {pcs.sizes['variants']:,} variants. "
        f"PC1 explains {explained[0]:.1%} of their variance"
    )
    if len(explained) > 1:
        paragraph += f", and all {len(explained)} PCs {explained.sum():.1%}"
    blocks: list[Block] = [f"{paragraph}."]
    blocks += map(Caution, RunSummary.from_attrs(pcs.attrs).cautions)
    if len(explained) > 1:
        caption = f"The samples on the leading PCs{f', by {column}' if column else ''}."
        blocks.append(Plot("pcs", structure_figures.pc_figure(pcs, groups, column), caption))
    caption = "Eigenvalues, and the variance that the PCs explain."
    return [*blocks, Plot("scree", structure_figures.scree_figure(pcs), caption)]


def select_significant_rows(scan: pd.DataFrame) -> tuple[pd.DataFrame, float]:
    """Return the rows of `scan` that pass the Bonferroni threshold, and that threshold."""
    threshold = ALPHA / max(1, scan[NEG_LOG10_P].count())
    hits = scan[scan[NEG_LOG10_P] > -np.log10(threshold)]
    return hits.sort_values(NEG_LOG10_P, ascending=False, kind="stable"), threshold


def scan_verdict(scan: pd.DataFrame) -> str:
    """Return one sentence on the significant hits of a scan from `region_tests` or `gwas`."""
    unit = "region" if "region" in scan else "variant"
    if not scan[NEG_LOG10_P].count():
        return f"No {unit} could be tested."
    hits, threshold = select_significant_rows(scan)
    test_count = format_count(scan[NEG_LOG10_P].count(), "test")
    criterion = f"p < {format_value(threshold)} ({ALPHA:g} over {test_count})"
    if hits.empty:
        (top_hit,) = _format_hits(select_top_rows(scan, 1))
        return f"No {unit} reaches {criterion}; the best is {top_hit}."
    if unit == "region":
        hits = hits.drop_duplicates("region")
    names = _format_hits(hits.head(MAX_NAMED_HITS))
    if len(hits) > MAX_NAMED_HITS:
        names.append(f"{len(hits) - MAX_NAMED_HITS:,} more")
    verb = "reaches" if len(hits) == 1 else "reach"
    return f"{format_count(len(hits), unit)} {verb} {criterion}: {join_words(names)}."


def scan_blocks(scan: pd.DataFrame, name: str) -> list[Block]:
    """Return the blocks of a scan from `region_tests` or `gwas`. `name` names the figure files."""
    if not scan[NEG_LOG10_P].count():
        return [scan_verdict(scan)]
    caption = (
        f"P-values along the genome, and against those expected by chance. The dashed line is "
        f"{ALPHA:g} over the panel's number of tests. The band contains 95% of null p-values, "
        "and λ is near 1 for a calibrated test."
    )
    return [
        scan_verdict(scan),
        Table(select_top_rows(scan), "The smallest p-values."),
        Plot(name, association_figures.association_figure(scan), caption),
    ]


def simulation_blocks(rates: pd.DataFrame, name: str) -> list[Block]:
    """Return the blocks of the rates from `simulate`. `name` names the figure files."""
    settings = rates.attrs["settings"]
    description = (
        f"{get_rate_name(settings)} at level {settings['alpha']:g} in {settings['replicates']:,} "
        "simulated traits, with 95% intervals."
    )
    caption = f"{description} The dashed line is the level."
    if not settings["causal"]:
        caption += " The axis is on a square-root scale."
    blocks: list[Block] = [
        Plot(name, simulation_figures.rates_figure(rates), caption),
        Table(build_rate_table(rates, intervals=True), description, rows=60),
    ]
    if failure_count := int(rates.loc[rates["rate"].notna(), "failed"].to_numpy().max(initial=0)):
        blocks.append(
            Caution(f"Up to {failure_count:,} traits gave no p-value, and are not in the rate.")
        )
    return blocks


def _format_hits(rows: pd.DataFrame) -> list[str]:
    """Return the region or variant name of each of `rows`, with its p-value."""
    return [
        f"{_get_hit_name(row)} (p {'≤' if row.get('status') == 'upper_bound' else '='} "
        f"{format_p_value(row[NEG_LOG10_P])})"
        for _, row in rows.iterrows()
    ]


def _get_hit_name(row: pd.Series) -> str:
    if "region" in row:
        return row["region"]
    name = row.get("source_id", row["variant_id"])
    is_unnamed = pd.isna(name) or name == "."
    return f"{row['chromosome']}:{row['base_pair_location']}" if is_unnamed else name
