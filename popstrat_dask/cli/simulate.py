"""`popstrat simulate`."""

from typing import Any

import click

from popstrat_dask.cli.options import (
    CommandResult,
    covariate_options,
    kinship_option,
    out_option,
    register_command,
    selection_options,
    write_result_table,
)

EXAMPLE = """\
popstrat simulate cohort.vcz --regions genes.bed --pcs pcs.eigenvec --n-pcs 0,1,10 \\
  --pheno samples.tsv --group super_pop --case-fraction EUR=0.9,AFR=0.1 --out null.tsv
popstrat simulate cohort.vcz --regions genes.bed --causal 8 --effects=0,1.1 --out power.tsv"""


@register_command("simulate", example=EXAMPLE)
@selection_options("low,rare")
@click.option("--regions", required=True, metavar="FILE", help="The regions to test.")
@click.option("--tests", default="score,ssu,ssuw,sum,uminp", metavar="LIST", help="Region tests.")
@click.option("--pheno", metavar="FILE", help="Table with the groups, and perhaps covariates.")
@click.option("--group", metavar="NAME", help="The column of groups that stratify the trait.")
@click.option("--case-fraction", metavar="GROUP=FRACTION,...", help="The cases in each group.")
@click.option("--group-mean", metavar="GROUP=MEAN,...", help="A quantitative trait's means.")
@click.option("--causal", type=int, help="Causal variants in the region, for power.")
@click.option("--effects", metavar="LOW,HIGH", help="The range of their log odds ratios or betas.")
@click.option("--heritability", type=float, help="The polygenic fraction of the liability.")
@click.option("--trait-type", type=click.Choice(["binary", "quantitative"]), help="What to draw.")
@covariate_options
@click.option("--n-pcs", metavar="LIST", help="Numbers of PCs to compare [default: 0, 1 and all].")
@kinship_option
@click.option(
    "--p-value",
    metavar="LIST",
    help="Methods, as in `regions` [default: bootstrap; with --kinship, asymptotic].",
)
@click.option("--replicates", default=1000, help="Simulated traits.")
@click.option("--bootstrap", default=200, help="Resamples in each replicate.")
@click.option("--alpha", default=0.05, help="The level at which tests reject.")
@out_option("TSV", "The table of rejection rates.")
def run_simulate(store: str, regions: str, out: str, seed: int, **options: Any) -> CommandResult:
    """Estimate type I error or power by simulating traits on your genotypes."""
    from popstrat_dask.simulation.simulate import simulate

    return write_result_table(simulate(store, regions, seed=seed, **options), out)
