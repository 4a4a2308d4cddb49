"""`popstrat pca`, `popstrat project` and `popstrat groups`."""

from typing import Any

import click

from popstrat_dask.cli.options import (
    CommandResult,
    out_option,
    pruning_options,
    register_command,
    selection_options,
)
from popstrat_dask.exceptions import InputError
from popstrat_dask.io.suffixes import PCA_SUFFIXES

# The files that `groups` writes only with --pheno, by their first bytes.
_GROUP_FILE_HEADERS = {
    ".cross_table.tsv": rb"group(\tcluster_\d+)+\n",
    ".anova.tsv": rb"pc\tf\tdf_between\tdf_within\tr2\t",
}


def parse_n_pcs(text: str) -> int | dict[str, int]:
    """Parse `--n-pcs`: a count such as "10", or counts by class such as "common=10,rare=5"."""
    try:
        if "=" not in text:
            return int(text)
        items = (item.split("=") for item in text.split(","))
        return {name.strip().lower(): int(count) for name, count in items}
    except ValueError:
        raise InputError(
            f"--n-pcs must be an integer or counts by class, such as common=10,rare=5, "
            f"got {text!r}."
        ) from None


@register_command(
    "pca", example="popstrat pca cohort.vcz --maf-class rare --n-variants 10000 --out pcs"
)
@selection_options("common")
@click.option(
    "--n-pcs", default="10", metavar="N", help="Components, or counts by class: common=10,rare=5."
)
@click.option(
    "--matrix",
    type=click.Choice(["grm", "cov", "ibs"], case_sensitive=False),
    default="grm",
    help="The similarity to decompose.",
)
@click.option("--centre/--no-centre", default=True, help="Centre the IBS matrix.")
@click.option("--n-variants", type=int, help="Use a random subset of this many variants.")
@click.option(
    "--prune/--no-prune",
    default=True,
    help="Thin the variants by LD. Without it, exactly those selected are used, with no refit.",
)
@pruning_options
@click.option(
    "--refit/--no-refit",
    default=True,
    help="Exclude singletons and long-range LD that dominate a PC; project close relatives.",
)
@click.option("--loadings", is_flag=True, help="Write PREFIX.loadings.tsv, for `project`.")
@click.option("--tracy-widom", is_flag=True, help="Test the PCs, into PREFIX.tracy_widom.tsv.")
@out_option("PREFIX", "Writes PREFIX.eigenvec, PREFIX.eigenval and PREFIX.pca.json.", PCA_SUFFIXES)
def run_pca(
    store: str, out: str, n_pcs: str, loadings: bool, tracy_widom: bool, seed: int, **options: Any
) -> CommandResult:
    """Compute principal components."""
    import popstrat_dask as ps

    if tracy_widom and ("=" in n_pcs or not options["centre"]):
        raise InputError(
            "--tracy-widom requires one centred matrix. Omit --no-centre, and pass a single "
            "integer as --n-pcs."
        )
    result = ps.pca(store, n_pcs=parse_n_pcs(n_pcs), alleles=loadings, seed=seed, **options)
    tests = ps.tracy_widom(result, store) if tracy_widom else None
    ps.write_pca(result, out, tracy_widom=tests)
    if tests is None:
        return result
    return result.attrs["account"] | tests.attrs["account"]


@register_command(
    "project", example="popstrat project new.vcz --loadings reference_pcs --out new_pcs"
)
@selection_options("those of the loadings")
@click.option("--loadings", required=True, metavar="PREFIX", help="From `pca --loadings`.")
@click.option(
    "--unshrink/--no-unshrink",
    default=True,
    help="Correct the shrinkage of samples that were not in the reference.",
)
@out_option("PREFIX", "Writes PREFIX.eigenvec and PREFIX.eigenval.", PCA_SUFFIXES)
def run_project(store: str, loadings: str, out: str, **options: Any) -> CommandResult:
    """Project a cohort's samples onto the PCs of a reference."""
    import popstrat_dask as ps
    from popstrat_dask.io.pcs import write_pcs

    result = ps.project(store, loadings, **options)
    write_pcs(result, out)
    return result


@register_command(
    "groups", example="popstrat groups pcs.eigenvec --pheno samples.tsv --group pop --out groups"
)
@click.argument("pcs")
@click.option("--n-pcs", type=int, help="PCs to cluster on [default: up to 10].")
@click.option("--max-clusters", default=20, help="The maximum number of clusters.")
@click.option("--pheno", metavar="FILE", help="A table of known groups to compare with.")
@click.option("--group", metavar="NAME", help="Its column of labels.")
@out_option(
    "PREFIX",
    "Writes PREFIX.clusters.tsv; with --pheno also .cross_table.tsv and .anova.tsv.",
    suffixes=(".clusters.tsv", *_GROUP_FILE_HEADERS),
)
def run_groups(
    pcs: str, pheno: str | None, group: str | None, out: str, seed: int, **options: Any
) -> CommandResult:
    """Find clusters in the PCs, and compare clusters and PCs with known groups."""
    import popstrat_dask as ps
    from popstrat_dask.io.output import remove_stale_files, write_table
    from popstrat_dask.io.samples import build_sample_frame

    if group is not None and pheno is None:
        raise InputError(f"--group {group} requires --pheno, the table with that column.")
    tests = None if pheno is None else ps.anova(pcs, pheno, group)
    result = ps.cluster_samples(pcs, pheno, group, seed=seed, **options)
    assignments = build_sample_frame(result).assign(
        cluster=result["sample_cluster"].to_numpy(),
        probability=result["sample_probability"].to_numpy(),
    )
    write_table(assignments, f"{out}.clusters.tsv")
    if tests is not None:
        table = result["cross_table"].to_pandas().add_prefix("cluster_")
        write_table(table.reset_index(names="group"), f"{out}.cross_table.tsv")
        write_table(tests, f"{out}.anova.tsv")
    else:
        remove_stale_files(out, _GROUP_FILE_HEADERS)
    return result
