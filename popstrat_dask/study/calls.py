"""The functions that a step may call, whose signatures define its options and their types."""

import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from types import UnionType
from typing import Any, Union, Unpack, get_args, get_origin, get_type_hints

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from pydantic import ConfigDict, TypeAdapter, ValidationError

import popstrat_dask as ps
from popstrat_dask import exceptions
from popstrat_dask.association.statistics import parse_test_names
from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.cohort import Cohort
from popstrat_dask.genotypes.filters import parse_classes
from popstrat_dask.io.kinship import Kinship, KinshipLike
from popstrat_dask.report.kinds import KINDS
from popstrat_dask.results.run_summary import Account, Metric
from popstrat_dask.storage.filesystems import is_directory, resolve_location
from popstrat_dask.study.tables import add_result_attrs

EXCLUDED_NAMES = {"Cohort", "RunSummary", "connect", "checkpoint", "run_study", "demo"}
EXCLUDED_NAMES |= {"save", "load", "summary", "to_sgkit", "verify_store"}
_STUDY_FUNCTIONS = {
    "study.tables": "table best",
    "study.papers": "select select_groups group_sizes example_region ld_by_group group_score "
    "eigenvalues other_chromosomes",
    "report.paper_figures": "frequency_panels ld_panels pc_panels qq_panels scree_panels",
}
# The module of each call that is not a public name: those specific to studies, and the figures.
MODULES = {name: module for module, names in _STUDY_FUNCTIONS.items() for name in names.split()} | {
    f"{name}_figure": f"report.{kind.module}" for kind in KINDS.values() for name in kind.figures
}
# The suffix for each output parameter. The study sets these, so a step writes only in `steps/`.
OUTPUT_SUFFIXES = {"store": ".vcz", "folder": "", "out": "", "path": ".tsv", "prefix": ""}
# Functions that forward their `**options` to another.
FORWARDED_CALLS = {"write_gwas": "gwas"}
# Options that can be validated without data.
VALIDATORS: dict[str, Callable[[Any], Any]] = {
    "tests": parse_test_names,
    "maf_class": parse_classes,
}
# What the package's modules import for their annotations alone.
_ANNOTATION_NAMESPACE = {"xr": xr, "pd": pd, "Figure": Figure, "Cohort": Cohort}
_ANNOTATION_NAMESPACE |= {"Kinship": Kinship, "KinshipLike": KinshipLike}
_CONFIG = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Call:
    """A function as a kind of step.

    Attributes
    ----------
    options
        The type of each option that a study may pass.
    output_parameter
        The parameter that takes the output path, if the function needs one.
    result_type
        The class of the step's result. That of a function that only writes is the path written.
    """

    name: str
    function: Callable[..., Any]
    options: dict[str, Any]
    required: tuple[str, ...] = ()
    output_parameter: str | None = None
    result_type: Any = Any

    def takes_files(self, option: str) -> bool:
        """Whether text passed to `option` is a path."""
        return option in ("files", "keep", "extract") or os.PathLike in set(
            _list_classes(self.options[option])
        )

    def accepts_type(self, option: str, result_type: Any) -> bool:
        """Whether `option` takes a result of the class `result_type`."""
        return result_type is Any or any(
            expected is Any or issubclass(result_type, expected)
            for expected in _list_classes(self.options[option])
        )

    def convert_value(self, option: str, value: Any) -> Any:
        """Convert text, or lists and dicts of it, to the type of `option`."""
        try:
            value = TypeAdapter(self.options[option], config=_CONFIG).validate_python(value)
        except ValidationError as error:
            expected = (detail["msg"].removeprefix("Input should be ") for detail in error.errors())
            choices = " or ".join(dict.fromkeys(text.split(", unable")[0] for text in expected))
            raise InputError(f"{option} is {value!r}, but must be {choices}.") from None
        if option in VALIDATORS:
            VALIDATORS[option](value)
        return value


def list_call_names() -> list[str]:
    """List the kinds of step."""
    return sorted({*ps.__all__, *MODULES} - EXCLUDED_NAMES - vars(exceptions).keys())


@cache
def inspect_function(name: str) -> Call:
    """Read the signature of one of `list_call_names`."""
    function = _get_function(name)
    hints = get_type_hints(function, localns=_ANNOTATION_NAMESPACE)
    options: dict[str, Any] = {}
    required = []
    output_parameter = None
    for key, parameter in inspect.signature(function).parameters.items():
        is_required = parameter.default is parameter.empty
        if parameter.kind is parameter.VAR_KEYWORD:
            if get_origin(hints[key]) is Unpack:
                options |= get_type_hints(get_args(hints[key])[0], localns=_ANNOTATION_NAMESPACE)
            elif name in FORWARDED_CALLS:
                options |= inspect_function(FORWARDED_CALLS[name]).options
        elif key in OUTPUT_SUFFIXES:
            output_parameter = key if is_required else output_parameter
        elif key != "overwrite":
            options[key] = hints[key]
            if is_required:
                required.append(key)
    return_types = list(_list_classes(hints.get("return", function)))
    result_type = return_types[0] if len(return_types) == 1 else Any
    if output_parameter and result_type in (dict, Account, type(None)):
        result_type = Path
    elif function is _calibrate_as_table:
        result_type = pd.DataFrame
    return Call(name, function, options, tuple(required), output_parameter, result_type)


def _get_function(name: str) -> Callable[..., Any]:
    if name in MODULES:
        return getattr(import_module(f"popstrat_dask.{MODULES[name]}"), name)
    adapters: dict[str, Any] = {
        "import_genotypes": _import_or_open,
        "calibrate": _calibrate_as_table,
    }
    return adapters.get(name) or getattr(ps, name)


@wraps(ps.import_genotypes)
def _import_or_open(files: Any, store: Path, overwrite: bool, **options: Any) -> Cohort:
    """Import `files`, or open them if they are already a store or a cohort."""
    if not (
        isinstance(files, Cohort)
        or (isinstance(files, str) and is_directory(*resolve_location(files)))
    ):
        return ps.import_genotypes(files, store, overwrite=overwrite, **options)
    if options:
        raise InputError(f"These genotypes are already imported, so {[*options]} cannot apply.")
    return ps.open_cohort(files)


@wraps(ps.calibrate)
def _calibrate_as_table(**options: Any) -> pd.DataFrame:
    """Return a calibration as one table, which can be saved, with the advice in its summary."""
    calibration = ps.calibrate(**options)
    table = add_result_attrs(
        calibration.candidates, {Metric.ADVICE: calibration.advice, **calibration.attrs["account"]}
    )
    table.attrs["run_summary"] |= calibration.attrs["run_summary"]
    return table


def _list_classes(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    if origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from _list_classes(member)
    elif isinstance(origin or annotation, type):
        yield origin or annotation
