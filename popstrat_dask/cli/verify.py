"""`popstrat verify`."""

import click

from popstrat_dask.cli.options import CommandResult, register_command


@register_command("verify", example="popstrat verify cohort.vcz")
@click.argument("store")
def run_verify(store: str) -> CommandResult:
    """Check every file of a store against its checksum.

    The exit status is 2 if a file is missing, damaged or edited.
    """
    from popstrat_dask.genotypes.verification import verify_store

    return verify_store(store)
