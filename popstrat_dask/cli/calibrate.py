"""`popstrat calibrate`."""

from typing import Any

import click

from popstrat_dask.cli.options import (
    CommandResult,
    model_options,
    out_option,
    register_command,
    selection_options,
)

EXAMPLE = "popstrat calibrate cohort.vcz --pheno samples.tsv --trait status --out calibration"


@register_command("calibrate", example=EXAMPLE)
@selection_options("low,rare, for the tested regions")
@model_options
@click.option("--kinship", metavar="PREFIX", help="Your own matrix for the mixed model.")
@click.option("--group", metavar="NAME", help="A column of known groups, to confound by.")
@click.option("--regions", metavar="FILE", help="Up to ten to follow, or more to draw from.")
@click.option("--tests", default="ssu,burden", metavar="LIST", help="Region tests.")
@click.option(
    "--strength", type=float, help="The confounder's variance fraction [default: 0.2 or more]."
)
@click.option("--replicates", default=1000, help="Simulated traits in each scenario.")
@click.option("--alpha", default=0.05, help="The significance level.")
@out_option("DIR", "The directory for the report and the recommended PCs.")
def run_calibrate(store: str, seed: int, **options: Any) -> CommandResult:
    """Find which adjustment suits your cohort. PCs given with --pcs are candidates too."""
    from popstrat_dask.advice import calibrate

    result = calibrate(store, seed=seed, **options)
    click.echo(f"{result!r}\n\nReport: {options['out']}/report.html\n")
    return result
