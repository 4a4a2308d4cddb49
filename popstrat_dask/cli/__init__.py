"""The `popstrat` command: a thin wrapper around the Python API, with one module per feature."""

import gc
from importlib import import_module
from pkgutil import iter_modules

import click

from popstrat_dask.cli.options import command_group


def load_commands() -> click.Group:
    """Import every module of this package, which registers its commands."""
    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return command_group


def main() -> None:
    """Run the command line."""
    # Full collections over the libraries' objects, as they load and at exit, would take a third
    # of a short command's time.
    gc.set_threshold(20_000)
    try:
        load_commands()()
    finally:
        gc.freeze()
