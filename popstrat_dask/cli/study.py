"""`popstrat run` and `popstrat new-study`."""

from pathlib import Path

import click
from click.core import ParameterSource

from popstrat_dask.cli.options import (
    CommandResult,
    out_option,
    register_command,
)
from popstrat_dask.exceptions import InputError

EXAMPLE = """\
popstrat run study.yaml --out results
popstrat run rare-variant-paper --set genotypes=kg.vcf.gz --set samples=kg.tsv --out paper"""


@register_command("run", example=EXAMPLE)
@click.argument("study", metavar="STUDY.yaml")
@click.option("--set", "overrides", multiple=True, metavar="NAME=VALUE", help="Override a setting.")
@click.option("--check", is_flag=True, help="Only check the file and its inputs.")
@out_option("DIR", "The directory for the report, tables, figures and results.")
def run_study_file(
    study: str, overrides: tuple[str, ...], check: bool, out: str, seed: int
) -> CommandResult:
    """Run a whole study from one file, redoing only what has changed.

    The studies association, rare-variant-paper and relatedness-paper need no path. Without --seed,
    the file's seed applies.
    """
    from popstrat_dask.study.run import run_study

    settings = {}
    for override in overrides:
        name, separator, value = (part.strip() for part in override.partition("="))
        if not separator or name in settings:
            raise InputError(f"--set must be NAME=VALUE, once per NAME, got {override!r}.")
        settings[name] = value
    source = click.get_current_context().get_parameter_source("seed")
    steps = run_study(
        study,
        out,
        settings=settings,
        seed=None if source is ParameterSource.DEFAULT else seed,
        check=check,
        on_step=lambda name: click.echo(f"Step {name}", err=True),
    )
    return steps.attrs["account"] | ({} if check else {"report": str(Path(out, "report.html"))})


@register_command("new-study", example="popstrat new-study association --out study.yaml")
@click.argument("name", default="association")
@out_option("FILE", "The copy, which must not exist yet.")
def run_new_study(name: str, out: str) -> CommandResult:
    """Copy a built-in study to edit: association, rare-variant-paper or relatedness-paper."""
    from popstrat_dask.study.plan import find_study

    content = find_study(name).read_bytes()
    with open(Path(out).expanduser(), "xb") as file:
        file.write(content)
    return {"written": out}
