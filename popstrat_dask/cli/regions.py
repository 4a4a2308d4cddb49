"""`popstrat regions`, `popstrat region-variants` and `popstrat differentiated`."""

from typing import Any

import click

from popstrat_dask.cli.options import (
    CommandResult,
    OutputOption,
    combine_options,
    kinship_option,
    model_options,
    out_option,
    register_command,
    selection_options,
    write_result_table,
)
from popstrat_dask.exceptions import InputError

region_options = combine_options(
    click.option(
        "--regions",
        metavar="FILE",
        help="BED, GTF, GFF, regenie's set list, SAIGE's group file, or chr:start-end.",
    ),
    click.option("--window-bp", type=int, help="Test sliding windows of this many base pairs."),
    click.option("--window-variants", type=int, help="Or of this many consecutive variants."),
    click.option("--window-step", type=int, help="How far windows move [default: their size]."),
)

variant_set_options = combine_options(
    click.option("--annotations", metavar="FILE", help="regenie's annotation file."),
    click.option(
        "--masks", metavar="FILE|TEXT", help="regenie's mask file, or 'lof,lof;missense'."
    ),
    click.option("--max-maf", metavar="LIST", help="MAF cut-offs, such as 0.001,0.01."),
    click.option("--weights", metavar="FILE", help="Weights by variant, in place of Beta(1, 25)."),
    click.option("--condition", metavar="LIST", help="Variants to adjust for."),
    click.option("--condition-list", metavar="FILE", help="A file of such variants."),
)


@register_command(
    "regions",
    example="popstrat regions cohort.vcz --regions genes.bed --pheno traits.tsv --trait status \\\n"
    "  --covariates age,sex --pcs pcs.eigenvec --out hits.tsv",
)
@selection_options("low,rare")
@model_options
@kinship_option
@region_options
@variant_set_options
@click.option(
    "--tests",
    default="ssu,burden,skat",
    metavar="LIST",
    help="Any of score ssu ssuw sum uminp t1 t5 fp vt erec skat burden skato acatv acato aspu, "
    "or all.",
)
@click.option(
    "--p-value",
    default="auto",
    metavar="METHOD",
    help="auto, asymptotic, pan, saddlepoint, bootstrap or refit.",
)
@click.option(
    "--bootstrap",
    type=float,
    metavar="B",
    help="Resamples for bootstrap and refit [default: 10000], or the maximum for auto.",
)
@click.option(
    "--plot",
    cls=OutputOption,
    metavar="FILE",
    help="Also draw QQ and Manhattan plots: .png, .pdf or .svg.",
)
@out_option("TSV", "One row for each trait, region and test.")
def run_regions(store: str, out: str, plot: str | None, seed: int, **options: Any) -> CommandResult:
    """Test genes, sets or windows for association.

    --trait takes a comma list too.
    """
    from popstrat_dask.association.regions import region_tests
    from popstrat_dask.io.output import write_table
    from popstrat_dask.storage.staging import write_atomically

    if plot is not None and not plot.lower().endswith((".png", ".pdf", ".svg")):
        raise InputError(f"--plot must end in .png, .pdf or .svg, got {plot}.")
    result = region_tests(store, seed=seed, **_build_api_keywords(options))
    write_table(result, out)
    if plot is not None:
        from popstrat_dask.report.association_figures import association_figure

        with write_atomically(plot) as temporary_path:
            association_figure(result).savefig(temporary_path, dpi=200)
    return result


@register_command(
    "region-variants",
    example="popstrat region-variants cohort.vcz --regions genes.bed --region LDLR \\\n"
    "  --pheno traits.tsv --trait ldl --pcs pcs.eigenvec --out ldlr.tsv",
)
@selection_options("low,rare")
@model_options
@kinship_option
@region_options
@variant_set_options
@click.option("--region", metavar="NAME", help="The region to list.")
@click.option("--test", default="skat", help="The test to explain.")
@out_option("TSV", "One row for each variant, the strongest first.")
def run_region_variants(store: str, out: str, **options: Any) -> CommandResult:
    """List the variants that drive a region's signal."""
    from popstrat_dask.association.region_variants import region_variants

    return write_result_table(region_variants(store, **_build_api_keywords(options)), out)


@register_command(
    "differentiated",
    example="popstrat differentiated cohort.vcz --pheno samples.tsv --group super_pop \\\n"
    "  --maf-class low --out windows.tsv",
)
@selection_options("low,rare")
@click.option("--pheno", required=True, metavar="FILE", help="Table of samples.")
@click.option("--group", required=True, metavar="NAME", help="Its column of ancestry groups.")
@region_options
@click.option("--tests", default="ssu", metavar="LIST", help="As for `regions`.")
@out_option("TSV", "One row for each group, region and test, the most differentiated first.")
def run_differentiated(store: str, out: str, seed: int, **options: Any) -> CommandResult:
    """Find the regions that differ most between groups.

    By default the regions are runs of 40 variants.
    """
    from popstrat_dask.association.regions import PAPER_WINDOWS, differentiated_regions

    if all(options[name] is None for name in ("regions", "window_bp", "window_variants")):
        options["window_variants"] = PAPER_WINDOWS.size
    return write_result_table(
        differentiated_regions(store, seed=seed, **_build_api_keywords(options)), out
    )


def _build_api_keywords(options: dict[str, Any]) -> dict[str, Any]:
    """Convert the region and condition options to the keywords of the Python API."""
    from popstrat_dask.association.membership import Windows
    from popstrat_dask.genotypes.filters import split_list
    from popstrat_dask.io.variant_lists import read_variant_list

    if "condition" in options:
        options["condition"] = split_list(options["condition"] or ())
        if path := options.pop("condition_list"):
            options["condition"] += read_variant_list(path)
    window_bp, window_variants, step = (
        options.pop(f"window_{name}") for name in ("bp", "variants", "step")
    )
    if sum(value is not None for value in (options["regions"], window_bp, window_variants)) != 1:
        raise InputError("Pass exactly one of --regions, --window-bp and --window-variants.")
    if window_bp is not None:
        options["regions"] = Windows(window_bp, step)
    elif window_variants is not None:
        options["regions"] = Windows(window_variants, step, "variants")
    elif step is not None:
        raise InputError("--window-step requires --window-bp or --window-variants, not --regions.")
    return options
