"""The report of the demo."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from popstrat_dask.io.samples import build_sample_frame
from popstrat_dask.report import style
from popstrat_dask.report.association_figures import draw_qq
from popstrat_dask.report.methods import format_pc_count, format_test_name
from popstrat_dask.report.page import Block, Code, Plot, Section, write_report
from popstrat_dask.report.result_figures import maf_figure
from popstrat_dask.report.sections import (
    scan_blocks,
    scan_verdict,
    select_significant_rows,
    simulation_blocks,
    structure_blocks,
)
from popstrat_dask.report.simulation_figures import draw_rates
from popstrat_dask.report.structure_figures import build_plot_groups, draw_pcs
from popstrat_dask.report.tables import NEG_LOG10_P
from popstrat_dask.report.text import format_count, join_words

FIGURE_NAMES = ("overview", "pcs", "scree", "maf", "type_i_error", "power", "hits")
OVERVIEW_TEST = "burden"


def write_demo_report(
    output_directory: Path, results: Mapping[str, Any], samples: Path, causal_gene: str
) -> None:
    """Write the report from the demo's `results`, keyed by step name."""
    pcs = results["PCs"]
    rates = results["Type I error"]
    unadjusted = results["Region tests without PCs"]
    adjusted = results["Region tests with PCs"]
    pc_count = pcs.sizes["components"]
    alpha = rates.attrs["settings"]["alpha"]
    unadjusted_hits, adjusted_hits = (
        select_significant_rows(scan)[0]["region"].unique() for scan in (unadjusted, adjusted)
    )
    conclusion: list[Block] = [
        f"Where both a trait and a region follow ancestry, rare-variant tests at the {alpha:.0%} "
        f"level reject {_format_rate_range(rates, 0)} of true nulls. "
        f"With {format_pc_count(pc_count)} they reject {_format_rate_range(rates, pc_count)}.",
        f"The cohort is synthetic: {pcs.sizes['samples']:,} samples from two continents. Of its "
        f"{unadjusted['region'].nunique():,} genes, "
        f"one was given risk variants: {causal_gene}. "
        f"Without PCs the scan finds {format_count(len(unadjusted_hits), 'gene')}. "
        f"With PCs it finds {join_words(adjusted_hits) or 'none'}.",
        Plot(
            "overview",
            create_overview_figure(pcs, samples, unadjusted, adjusted, rates),
            f"Left: the four populations on PCs of pruned common variants. Middle: the genes' "
            f"p-values by the {format_test_name(OVERVIEW_TEST)} test. Right: type I error in the "
            "region that differs most between the continents; the dashed line is the level.",
        ),
    ]
    structure = [
        *structure_blocks(pcs, samples, "pop"),
        Plot("maf", maf_figure(results["MAF classes"]), "The variants, by frequency and class."),
    ]
    calibration = [
        "These two regions differ most between the continents, so they are the hardest cases. "
        "In the simulated traits the case fraction depends on the continent and on no variant, "
        "so every rejection is false.",
        *simulation_blocks(rates, "type_i_error"),
        "What does the adjustment cost? The next traits have causal variants in the region, and "
        "no stratification.",
        *simulation_blocks(results["Power"], "power"),
    ]
    hits = [
        f"Without PCs: {scan_verdict(unadjusted)}",
        f"With {format_pc_count(pc_count)}: {scan_verdict(adjusted)}",
    ]
    next_steps: list[Block] = [
        "The demo's directory has the cohort and its tables. There, these commands redo the scan, "
        "now with p-values that are refined where they are small, and ask which adjustment suits "
        "the cohort. They take your own data in the same way, after popstrat import.",
        Code(
            "popstrat regions cohort.vcz --regions genes.bed --pheno samples.tsv \\\n"
            "  --trait status --covariates age,sex --pcs pcs.eigenvec --out my_hits.tsv\n"
            "popstrat calibrate cohort.vcz --pheno samples.tsv --trait status --out advice"
        ),
    ]
    write_report(
        output_directory,
        title="Adjusting rare-variant tests for ancestry: a demo",
        conclusion=conclusion,
        sections=[
            Section("Structure", structure),
            Section("Calibration", calibration),
            Section("Hits", [*hits, *scan_blocks(adjusted, "hits")[1:]]),
            Section("Next steps", next_steps),
        ],
        results=results,
    )


def create_overview_figure(
    pcs: Any, samples: Path, unadjusted: pd.DataFrame, adjusted: pd.DataFrame, rates: pd.DataFrame
) -> Figure:
    """Plot the PCs beside their effect on a scan's p-values and on the type I error."""
    figure, ((left, middle, right),) = style.create_figure(1, 3, size=(3.6, 3.3))
    pc_count = pcs.sizes["components"]
    draw_pcs(left, pcs, build_plot_groups(build_sample_frame(pcs), samples, "pop"), 0, 1)
    left.set_title("Ancestry")
    left.legend(frameon=False, fontsize="small", handletextpad=0.1)

    scans = {format_pc_count(0): unadjusted, format_pc_count(pc_count): adjusted}
    draw_qq(
        middle,
        {
            name: scan.loc[scan["test"] == OVERVIEW_TEST, NEG_LOG10_P]
            for name, scan in scans.items()
        },
    )
    middle.set(title="A scan of genes", ylim=(0, 1.25 * middle.get_ylim()[1]))

    top_region_rates = rates[rates["region"] == rates["region"].iloc[0]]
    draw_rates(
        right, top_region_rates, [0, pc_count], rates.attrs["settings"]["alpha"], sqrt_scale=True
    )
    right.set(title="False positives", ylabel="Type I error")
    right.legend(frameon=False, fontsize="small", handletextpad=0.1, loc="center right")
    return figure


def _format_rate_range(rates: pd.DataFrame, n_pcs: int) -> str:
    subset = rates.loc[rates["n_pcs"] == n_pcs, "rate"]
    return " to ".join(dict.fromkeys([f"{subset.min():.0%}", f"{subset.max():.0%}"]))
