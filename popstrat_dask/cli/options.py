"""Code shared by all commands: options, cluster setup, error handling and the run summary."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import click

from popstrat_dask.exceptions import InputError, redact_credentials

Decorator = Callable[[Callable[..., Any]], Any]


class HasAttrs(Protocol):
    """A result, whose `attrs` contain its run summary."""

    @property
    def attrs(self) -> Mapping[Any, Any]: ...


CommandResult = HasAttrs | Mapping[str, Any]


@click.group(
    "popstrat", context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="popstrat-dask")
def command_group() -> None:
    """Adjust rare-variant association studies for ancestry and relatedness.

    Start with `popstrat demo --out demo`.
    """


class UsageError(click.ClickException):
    """An error that is printed as one message, without a traceback."""

    exit_code = 2


class OutputOption(click.Option):
    """An option that names an output, which is validated against all other arguments.

    `suffixes` complete the value to every file that a run may write or remove. They are empty
    for a directory.
    """

    def __init__(self, *declarations: Any, suffixes: Sequence[str] = ("",), **options: Any) -> None:
        super().__init__(*declarations, **options)
        self.suffixes = suffixes


def validate_outputs(context: click.Context) -> None:
    """Raise `InputError` if an output of the command is unwritable or collides with an input."""
    from popstrat_dask.io import collisions

    inputs = dict(context.params)
    files, directories = {}, {}
    for option in context.command.params:
        if isinstance(option, OutputOption) and (path := inputs.pop(str(option.name))) is not None:
            if option.suffixes:
                files[option.opts[0]] = collisions.add_suffixes(path, option.suffixes)
            else:
                directories[option.opts[0]] = path
    collisions.validate_output_files(files, inputs)
    for flag, path in directories.items():
        collisions.validate_output_directory(flag, path, inputs)


def combine_options(*decorators: Decorator) -> Decorator:
    """Compose `decorators` into one. The help lists their options in this order."""
    return lambda function: functools.reduce(lambda f, d: d(f), reversed(decorators), function)


def register_command(name: str, *, example: str) -> Decorator:
    """Register a command, and add `--seed`, `--threads` and `--cluster` to it.

    The function receives `seed` if it declares that parameter. It returns a result, whose run
    summary is printed, or the summary entries themselves.
    Every `OutputOption` is validated before the function is called.
    """

    def register_function(function: Callable[..., CommandResult]) -> click.Command:
        @functools.wraps(function)
        def run_command(
            seed: int, threads: int | None, cluster: str | None, **options: Any
        ) -> None:
            from popstrat_dask.cluster.connection import connect
            from popstrat_dask.execution.checkpoints import checkpoint
            from popstrat_dask.execution.progress import log_to_stderr

            if "seed" in inspect.signature(function).parameters:
                options["seed"] = seed
            run_name = options.get("out") or options["store"]
            try:
                validate_outputs(click.get_current_context())
                with (
                    log_to_stderr(),
                    connect(cluster, threads=threads),
                    checkpoint(run_name) as run_checkpoint,
                ):
                    result = function(**options)
                    entries = result.attrs["account"] if hasattr(result, "attrs") else result
                    summary = dict(entries) | run_checkpoint.summary_entries
            except MemoryError as error:
                advice = "Select fewer samples or variants, or use fewer --threads."
                raise UsageError(" ".join(f"Out of memory. {error} {advice}".split())) from error
            except (InputError, OSError) as error:
                raise UsageError(redact_credentials(str(error))) from error
            for label, value in summary.items():
                text = f"{value:,}" if isinstance(value, int) else value
                click.echo(f"{label}: {text}", err=True)

        lines = "\n".join(f"  {label}" for label in example.splitlines())
        return _add_runtime_options(
            command_group.command(name, epilog=f"\b\nExample:\n{lines}")(run_command)
        )

    return register_function


def write_result_table(table: Any, path: str) -> CommandResult:
    """Write `table` to `path` as TSV, and return it."""
    from popstrat_dask.io.output import write_table

    write_table(table, path)
    return table


def _add_runtime_options(command: click.Command) -> click.Command:
    """Append the options that every command has."""
    command.params += [
        click.Option(["--seed"], type=click.IntRange(0), default=0, help="Random seed."),
        click.Option(["--threads"], type=click.IntRange(1), help="Local threads [default: all]."),
        click.Option(
            ["--cluster"],
            metavar="FILE|ADDRESS",
            help="A scheduler's address, a YAML file, or local, slurm, pbs, sge, lsf or gateway.",
        ),
    ]
    return command


def out_option(metavar: str, description: str, suffixes: Sequence[str] = ()) -> Decorator:
    """Return the required `--out`: a DIR or STORE, a PREFIX with `suffixes`, or else a file."""
    if (metavar == "PREFIX") != bool(suffixes):
        raise TypeError(f"suffixes are required for a PREFIX only, got {suffixes} for {metavar}.")
    if metavar not in ("PREFIX", "DIR", "STORE"):
        suffixes = ("",)
    return click.option(
        "--out",
        cls=OutputOption,
        suffixes=suffixes,
        required=True,
        metavar=metavar,
        help=description,
    )


def selection_options(default_class: str) -> Decorator:
    """Return the argument `store` and the options of `Cohort.select`, with the same names."""
    return combine_options(
        click.argument("store"),
        click.option(
            "--maf-class",
            metavar="LIST",
            help=f"common, low, rare or all, or a comma list [default: {default_class}].",
        ),
        click.option("--chrom", metavar="LIST", help="Chromosomes, such as 1-22 or 5,X."),
        click.option(
            "--autosomes", metavar="LIST", help="The autosomes, such as 1-26, if names are unclear."
        ),
        click.option("--keep", metavar="FILE", help="Use only these samples."),
        click.option("--extract", metavar="FILE", help="Use only these variants."),
        click.option(
            "--max-missing",
            type=float,
            help="Drop variants missing in over this fraction of samples [default: 0.05].",
        ),
        click.option(
            "--max-sample-missing",
            type=float,
            help="Drop samples missing at over this fraction of variants.",
        ),
        click.option("--min-mac", type=int, help="Drop variants with fewer minor alleles."),
        click.option(
            "--keep-failed", is_flag=True, default=None, help="Keep sites that failed FILTER."
        ),
    )


pruning_options = combine_options(
    click.option("--window", default=50, help="Variants in a pruning window."),
    click.option("--step", default=5, help="Variants by which the window moves."),
    click.option("--r2", default=0.05, help="The highest r² that pruning leaves."),
)

_pcs_option = click.option("--pcs", metavar="FILE", help="PCs, such as PREFIX.eigenvec from `pca`.")
_column_options = combine_options(
    click.option("--covar", metavar="FILE", help="Table of covariates, if not in --pheno."),
    click.option("--covariates", metavar="LIST", help="Columns to adjust for, such as age,sex."),
    click.option("--missing-code", metavar="LIST", help="Values that mean missing: -9,-99."),
)
covariate_options = combine_options(_column_options, _pcs_option)

kinship_option = click.option(
    "--kinship", metavar="PREFIX", help="Fit a mixed model with this matrix from `kinship`."
)

trait_type_option = click.option(
    "--trait-type",
    type=click.Choice(["binary", "quantitative"]),
    help="Required only if the values are ambiguous.",
)

trait_options = combine_options(
    click.option("--pheno", required=True, metavar="FILE", help="Table of traits."),
    click.option("--trait", required=True, metavar="NAME", help="The trait's column."),
    trait_type_option,
    _column_options,
)

# The keywords of the model of an association test.
model_options = combine_options(
    trait_options,
    _pcs_option,
    click.option("--n-pcs", type=int, help="How many of the PCs to use [default: all]."),
)
