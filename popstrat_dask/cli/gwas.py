"""`popstrat gwas` and `popstrat compare`."""

from typing import Any

import click

from popstrat_dask.cli.options import (
    CommandResult,
    kinship_option,
    model_options,
    out_option,
    pruning_options,
    register_command,
    selection_options,
    trait_options,
)


@register_command(
    "gwas",
    example="popstrat gwas cohort.vcz --pheno traits.tsv --trait sbp --covariates age,sex \\\n"
    "    --kinship kin --loco --out sbp.tsv.gz",
)
@selection_options("all")
@model_options
@kinship_option
@click.option("--loco", is_flag=True, help="Leave the tested chromosome out of --kinship.")
@click.option("--linear", is_flag=True, help="Treat a binary trait as the numbers 0 and 1.")
@out_option("TSV", "Summary statistics in GWAS-SSF.")
def run_gwas(store: str, out: str, **options: Any) -> CommandResult:
    """Test each variant for association with a trait.

    By linear or logistic regression, or with --kinship under a mixed model.
    """
    from popstrat_dask.association.single.gwas import write_gwas

    return write_gwas(store, out, **options)


@register_command(
    "compare", example="popstrat compare cohort.vcz --pheno traits.tsv --trait sbp --out sbp"
)
@selection_options("common")
@trait_options
@click.option("--n-pcs", default=25, help="PCs of each matrix to adjust for.")
@click.option("--n-variants", default=10_837, help="Pruned variants in each matrix, at most.")
@click.option("--n-null", default=6_228, help="Pruned variants to test, at most.")
@pruning_options
@out_option(
    "PREFIX",
    "Writes PREFIX.tsv, PREFIX.qq.png, PREFIX.common.png and PREFIX.rare.png.",
    suffixes=(".tsv", ".qq.png", ".common.png", ".rare.png"),
)
def run_compare(store: str, out: str, seed: int, **options: Any) -> CommandResult:
    """Compare PCs with the mixed model on variants taken as null.

    Each is made from common and from rare variants. --maf-class chooses the variants to test.
    """
    from popstrat_dask.association.comparison import compare_adjustments, comparison_table
    from popstrat_dask.io.output import read_header, remove_stale_files, write_table
    from popstrat_dask.report.relatedness_figures import agreement_figure, comparison_qq_figure
    from popstrat_dask.storage.staging import write_atomically

    result = compare_adjustments(store, seed=seed, **options)
    table = comparison_table(result)
    figures = {"qq": comparison_qq_figure(result)}
    for source in ("common", "rare"):
        if (table["source"] == source).sum() > 1:
            figures[source] = agreement_figure(result, source)
    # Only beside an earlier comparison's table is a Matplotlib figure known to be that run's.
    is_rerun = read_header(f"{out}.tsv").startswith(b"method\tsource\tn_source_variants\t")
    for name, figure in figures.items():
        with write_atomically(f"{out}.{name}.png") as path:
            figure.savefig(path, dpi=200)
    write_table(table, f"{out}.tsv")
    if is_rerun:
        stale_names = {"common", "rare"} - figures.keys()
        remove_stale_files(out, {f".{name}.png": rb"\x89PNG.*Matplotlib" for name in stale_names})
    return result
