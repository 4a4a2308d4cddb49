"""`popstrat variants` and `popstrat prune`."""

from typing import Any

import click

from popstrat_dask.cli.options import (
    CommandResult,
    out_option,
    pruning_options,
    register_command,
    selection_options,
)
from popstrat_dask.io.suffixes import PRUNE_SUFFIXES


@register_command(
    "variants", example="popstrat variants cohort.vcz --maf-class rare --out rare.tsv"
)
@selection_options("all")
@click.option("--unfiltered", is_flag=True, help="List the variants that analyses drop, too.")
@out_option("TSV", "The table to write.")
def run_variants(store: str, out: str, **options: Any) -> CommandResult:
    """List variants with their minor allele frequency and class."""
    from popstrat_dask.structure.frequencies import write_variants

    return write_variants(store, out, **options)


@register_command("prune", example="popstrat prune cohort.vcz --maf-class common --out pruned")
@selection_options("all")
@pruning_options
@out_option("PREFIX", "Writes PREFIX.prune.in and PREFIX.prune.out.", PRUNE_SUFFIXES)
def run_prune(store: str, **options: Any) -> CommandResult:
    """Thin variants by LD, as PLINK 1.9's --indep-pairwise does."""
    from popstrat_dask.structure.pruning import prune

    return prune(store, **options)
