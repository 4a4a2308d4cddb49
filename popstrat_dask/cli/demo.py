"""`popstrat demo`."""

import click

from popstrat_dask.cli.options import CommandResult, out_option, register_command


@register_command("demo", example="popstrat demo --out demo")
@out_option("DIR", "A directory for the cohort, the results and the report.")
def run_demo(out: str, seed: int) -> CommandResult:
    """Run the whole analysis on a synthetic cohort, and write a report."""
    from popstrat_dask.demonstration import demo

    result = demo(out, seed=seed, on_step=lambda name: click.echo(f"{name} ...", err=True))
    click.echo(f"\n{result!r}")
    return {}  # the report contains each step's run summary
