"""`popstrat covariates`."""

from typing import Any

import click

from popstrat_dask.cli.options import (
    CommandResult,
    covariate_options,
    out_option,
    register_command,
    trait_type_option,
)


@register_command(
    "covariates",
    example="popstrat covariates --pcs pcs.eigenvec --covar samples.csv --covariates age,sex \\\n"
    "  --out covariates.tsv",
)
@covariate_options
@click.option("--n-pcs", type=int, help="How many of the PCs to write [default: all].")
@click.option("--pheno", metavar="FILE", help="Table of traits.")
@click.option("--trait", metavar="NAME", help="Add this trait, as SAIGE needs.")
@trait_type_option
@out_option("TSV", "The table to write.")
def run_covariates(out: str, **model: Any) -> CommandResult:
    """Write PCs and covariates for regenie, SAIGE or PLINK 2."""
    from popstrat_dask.io.covariate_table import write_covariates

    return write_covariates(out, **model)
