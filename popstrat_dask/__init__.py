"""Adjust rare-variant association studies for ancestry and relatedness, on Dask.

`__init__.pyi` lists the public names, for type checkers and for this module. Each is imported on
first use, so that the command line starts quickly.
"""

from importlib import import_module

import lazy_loader

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    value = _import_name(name)
    import_module(f"{__name__}.report.accessor")  # registers `.popstrat` on every result
    return value
