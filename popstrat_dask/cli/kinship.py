"""`popstrat kinship` and `popstrat relatives`."""

from typing import Any

import click

from popstrat_dask.cli.options import (
    CommandResult,
    out_option,
    register_command,
    selection_options,
    write_result_table,
)
from popstrat_dask.exceptions import InputError
from popstrat_dask.io.suffixes import GCTA_SUFFIXES

subset_option = click.option(
    "--n-variants", type=int, help="Use a random subset of this many variants."
)
threshold_option = click.option(
    "--threshold",
    type=float,
    help="The minimum kinship of a related pair [default: 0.0442, third degree].",
)


@register_command("kinship", example="popstrat kinship cohort.vcz --matrix ibs --out ibs")
@selection_options("common")
@click.option(
    "--matrix",
    type=click.Choice(["grm", "cov", "ibs", "king"], case_sensitive=False),
    help="The measure of similarity [default: grm].",
)
@subset_option
@click.option("--sparse", is_flag=True, help="Keep only close relatives, for a large cohort.")
@threshold_option
@out_option(
    "PREFIX",
    "Writes GCTA's PREFIX.grm.* files, or a Zarr store if it ends in .zarr.",
    GCTA_SUFFIXES,
)
def run_kinship(
    store: str,
    out: str,
    matrix: str | None,
    sparse: bool,
    threshold: float | None,
    seed: int,
    **options: Any,
) -> CommandResult:
    """Compute a matrix of similarity between samples."""
    from popstrat_dask.structure.kinship import write_gcta, write_kinship
    from popstrat_dask.structure.relatives import sparse_kinship

    if not sparse:
        if threshold is not None:
            raise InputError(
                f"--threshold {threshold} requires --sparse. `popstrat relatives` lists pairs."
            )
        return write_kinship(store, out, matrix=matrix or "grm", seed=seed, **options)
    if matrix is not None:
        raise InputError(
            f"--matrix {matrix} conflicts with --sparse, which always writes twice the "
            "KING-robust kinship. Omit --matrix."
        )
    result = sparse_kinship(store, seed=seed, **_build_threshold_keywords(threshold), **options)
    write_gcta(result, out)
    return result


@register_command(
    "relatives", example="popstrat relatives cohort.vcz --threshold 0.177 --out pairs.tsv"
)
@selection_options("common")
@subset_option
@threshold_option
@out_option("TSV", "The table of pairs to write.")
def run_relatives(
    store: str, out: str, threshold: float | None, seed: int, **options: Any
) -> CommandResult:
    """List duplicates and close relatives, by KING-robust kinship."""
    from popstrat_dask.structure.relatives import related_pairs

    return write_result_table(
        related_pairs(store, seed=seed, **_build_threshold_keywords(threshold), **options), out
    )


def _build_threshold_keywords(threshold: float | None) -> dict[str, Any]:
    return {} if threshold is None else {"threshold": threshold}
