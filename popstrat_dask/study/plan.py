"""Parse a study file into ordered steps, with all validation that needs no data."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import pandas as pd
from matplotlib.figure import Figure
from pydantic import NonNegativeInt
from xarray import Dataset

from popstrat_dask.exceptions import InputError, require_choice
from popstrat_dask.storage.filesystems import strip_signature
from popstrat_dask.study.calls import Call, inspect_function, list_call_names
from popstrat_dask.study.document import (
    SourceText,
    map_leaves,
    parse_setting,
    read_document,
    strip_locations,
)
from popstrat_dask.study.inputs import resolve_input
from popstrat_dask.study.tables import gather_cells
from popstrat_dask.typing import PathLike

MAX_STEPS = 5_000  # with every cell of every grid
BUILT_IN_DIRECTORY = Path(__file__).parents[1] / "conf"
_STUDY = Call("study", dict, {"title": str, "description": str, "seed": NonNegativeInt})
_STEP = Call("step", dict, {"caption": str, "optional": bool, "on_demand": bool})


@dataclass(frozen=True)
class Reference:
    """An earlier step's result, or one named `attribute` of it."""

    step: str
    attribute: str = ""
    text: Any = field(default=None, compare=False)


@dataclass(frozen=True)
class Step:
    """One call. Its `options` hold plain values, `InputFile`s and `Reference`s."""

    name: str
    call: Call
    options: dict[str, Any]
    location: str
    caption: str | None = None
    optional: bool = False
    on_demand: bool = False

    @property
    def stem(self) -> str:
        """The prefix of its file names."""
        return re.sub(r"\W+", "-", self.name.lower(), flags=re.ASCII)

    def find_values(self, value_type: type) -> list[Any]:
        """List the references or the files among the options."""
        return [value for value in _iterate_leaves(self.options) if isinstance(value, value_type)]

    @property
    def dependencies(self) -> set[str]:
        return {reference.step for reference in self.find_values(Reference)}


@dataclass(frozen=True)
class Study:
    """A study as it will run."""

    name: str
    title: str
    description: str
    seed: int
    settings: dict[str, Any]
    steps: dict[str, Step]


def find_study(source: PathLike) -> Path:
    """Return the path of a study file, or of the built-in study of that name."""
    path = Path(source).expanduser()
    if path.is_file():
        return path
    built_in_files = {file.stem: file for file in sorted(BUILT_IN_DIRECTORY.glob("*.yaml"))}
    try:
        return built_in_files[
            require_choice("built-in study", str(source).removesuffix(".yaml"), built_in_files)
        ]
    except InputError as error:
        raise InputError(f"There is no study file {source}. {error}") from None


def read_study(source: PathLike, changes: Mapping[str, Any], seed: int | None) -> Study:
    """Read and validate a study, with `changes` to its settings and an optional `seed`."""
    path = find_study(source)
    document = read_document(path)
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a study: expected keys such as title, settings and steps.")
    for key in document:
        key.validate_choice("key", [*_STUDY.options, "settings", "steps"])
    settings, steps = (_get_mapping(document, key) for key in ("settings", "steps"))
    if not steps:
        raise InputError(f"{path} has no steps. List them under a line `steps:`.")
    for name, value in changes.items():
        settings[require_choice("setting", name, settings)] = parse_setting(
            value, f"Setting {name}"
        )
    planner = _Planner(settings, steps)
    header = planner.parse_options(
        _STUDY, {k: v for k, v in document.items() if k in _STUDY.options}
    )
    planner.seed = header.get("seed", 0) if seed is None else _STUDY.convert_value("seed", seed)
    for name in steps:
        planner.add_step(name, _get_mapping(steps, name))
    for name in settings:
        name.validate_choice("setting, which no step uses:", sorted(planner.used))
    title = header.get("title", path.stem)
    description = header.get("description", "")
    required_steps = _prune_steps(planner.steps)
    # These are stored and hashed, so they must not change when a URL is signed again.
    recorded_settings = map_leaves(
        strip_locations(settings), lambda text: text and strip_signature(text)
    )
    return Study(path.stem, title, description, planner.seed, recorded_settings, required_steps)


class _Level(NamedTuple):
    """One value along an axis of a grid."""

    label: str
    options: dict[SourceText, Any]


class _Planner:
    """The steps so far, and the settings that they have used."""

    def __init__(
        self, settings: dict[SourceText, Any], step_definitions: dict[SourceText, Any]
    ) -> None:
        self.settings = settings
        self.step_definitions = step_definitions
        self.seed = 0
        self.steps: dict[str, Step] = {}
        self.stems: set[str] = set()
        self.used: set[str] = set()

    def add_step(self, name: SourceText, body: dict[SourceText, Any]) -> None:
        """Plan a step: one call, or one for each cell of its grid and one that gathers them."""
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,49}", name):
            raise name.make_error(
                f"Name the step {str(name)!r} in lower-case letters, digits and _."
            )
        if name in self.settings:
            raise name.make_error(f"{str(name)!r} is the name of both a step and a setting.")
        keys = [*_STEP.options, "grid"]
        call_keys = [
            key.validate_choice("key", keys + list_call_names()) for key in body if key not in keys
        ]
        if len(call_keys) != 1:
            raise name.make_error(
                f"A step makes one call, such as pca, but {name} makes {len(call_keys)}."
            )
        call = inspect_function(str(call_keys[0]))
        options = _get_mapping(body, call_keys[0])
        flags = self.parse_options(_STEP, {k: v for k, v in body.items() if k in _STEP.options})
        step = Step(str(name), call, {}, name.location, **flags)
        if axes := _get_mapping(body, "grid"):
            step = self._expand_grid(step, name, options, axes)
        else:
            step = replace(step, options=self._complete_options(name, call, options))
        if step.caption and step.call.result_type not in (pd.DataFrame, Dataset, Figure, Any):
            raise name.make_error(
                f"{name} gives no single table or figure, so it takes no caption."
            )
        self._register_step(step, name)

    def parse_options(self, call: Call, raw_options: dict[SourceText, Any]) -> dict[str, Any]:
        """Validate and convert options. An empty one keeps the function's default."""
        options = {}
        for key, raw in raw_options.items():
            option = str(key.validate_choice(f"option of {call.name}", call.options))
            if (value := self._substitute_variables(raw)) is not None:
                options[option] = self._parse_option(call, key, value)
        return options

    def _expand_grid(
        self, step: Step, name: SourceText, options: dict[SourceText, Any], axes: dict
    ) -> Step:
        levels = [self._list_levels(axis, values) for axis, values in axes.items()]
        if math.prod(map(len, levels)) > MAX_STEPS:
            raise name.make_error(f"A study has up to {MAX_STEPS:,} steps and cells of grids.")
        labels, cells = [], []
        for choice in product(*levels):
            merged = dict(options)
            for key, value in (item for level in choice for item in level.options.items()):
                if key in merged:
                    raise key.make_error(f"{key} is set twice for one cell of the grid of {name}.")
                merged[key] = value
            labels.append([level.label for level in choice])
            cell = replace(step, name=".".join([name, *labels[-1]]), caption=None, on_demand=True)
            self._register_step(
                replace(cell, options=self._complete_options(name, step.call, merged)), name
            )
            cells.append(Reference(cell.name))
        result_type = pd.DataFrame if step.call.result_type is pd.DataFrame else dict
        gather_options = {"cells": cells, "axes": strip_locations([*axes]), "labels": labels}
        return replace(
            step,
            call=Call("grid", gather_cells, {}, result_type=result_type),
            options=gather_options,
        )

    def _list_levels(self, axis: SourceText, values: Any) -> list[_Level]:
        """Return the label and the options of each level along one axis of a grid."""
        values = self._substitute_variables(values) if isinstance(values, SourceText) else values
        if values and isinstance(values, dict):
            return [_Level(str(label), _get_mapping(values, label)) for label in values]
        if values and isinstance(values, list) and all(isinstance(v, SourceText) for v in values):
            return [
                _Level(strip_signature(value.removeprefix("$")), {axis: value}) for value in values
            ]
        raise axis.make_error(f"{axis} must be a list of values, or labels with their options.")

    def _register_step(self, step: Step, name: SourceText) -> None:
        if step.stem in self.stems or len(step.stem) > 200:
            raise name.make_error(
                f"The labels of {step.name!r} are too long, or too like another's."
            )
        if len(self.steps) == MAX_STEPS:
            raise name.make_error(f"A study has up to {MAX_STEPS:,} steps and cells of grids.")
        self.stems.add(step.stem)
        self.steps[step.name] = step

    def _complete_options(
        self, name: SourceText, call: Call, raw_options: dict[SourceText, Any]
    ) -> dict[str, Any]:
        options = self.parse_options(call, raw_options)
        if missing := [option for option in call.required if option not in options]:
            raise name.make_error(f"{name} lacks {', '.join(missing)}, which {call.name} needs.")
        return {"seed": self.seed} | options if "seed" in call.options else options

    def _substitute_variables(self, value: Any, enclosing_settings: tuple[str, ...] = ()) -> Any:
        """Replace each `$name` by the setting's value, or by a reference to the step."""
        if isinstance(value, list):
            return [self._substitute_variables(item, enclosing_settings) for item in value]
        if isinstance(value, dict):
            return {
                key: self._substitute_variables(item, enclosing_settings)
                for key, item in value.items()
            }
        if not (isinstance(value, SourceText) and value.startswith("$")):
            return value
        name = SourceText(value[1:], value.location, value.base_directory)
        if name.startswith("$"):
            return name
        if name not in self.settings:
            return self._parse_reference(name)
        if enclosing_settings:
            raise value.make_error(
                f"The setting {enclosing_settings[0]} may name a step, not another setting."
            )
        self.used.add(name)
        return self._substitute_variables(self.settings[name], (name,))

    def _parse_reference(self, name: SourceText) -> Reference:
        step_name = name.partition(".")[0]
        if name in self.steps:
            return Reference(str(name), "", name)
        if step_name in self.step_definitions and step_name not in self.steps:
            raise name.make_error(f"The step {step_name} must come before the steps that use it.")
        attributes = (
            getattr(self.steps[step_name].call.result_type, "_fields", ())
            if step_name in self.steps
            else ()
        )
        known_names = [
            *self.settings,
            *self.steps,
            *(f"{step_name}.{attribute}" for attribute in attributes),
        ]
        return Reference(
            step_name,
            name.validate_choice("setting or step", known_names)[len(step_name) + 1 :],
            name,
        )

    def _parse_option(self, call: Call, key: SourceText, value: Any) -> Any:
        option = str(key)
        if any(isinstance(leaf, Reference) for leaf in _iterate_leaves(value)):
            result_type = (
                self._get_result_type(value) if isinstance(value, Reference) else type(value)
            )
            if not call.accepts_type(option, result_type):
                raise key.make_error(
                    f"{key} cannot take a {result_type.__name__}. Check the step named."
                )
            return strip_locations(value)
        if not call.takes_files(option):
            try:
                return call.convert_value(option, strip_locations(value))
            except InputError as error:
                raise (value if isinstance(value, SourceText) else key).make_error(error) from None
        if isinstance(value, SourceText):
            return resolve_input(option, value)
        if not call.accepts_type(option, type(value)):
            raise key.make_error(f"{key} takes one path.")
        if option != "files":
            return strip_locations(value)
        if not all(
            isinstance(v, SourceText)
            for v in (value.values() if isinstance(value, dict) else value)
        ):
            raise key.make_error("files takes a path, a pattern or a list of these.")
        if isinstance(value, dict):
            return {str(contig): resolve_input(option, path) for contig, path in value.items()}
        return [resolve_input(option, path) for path in value]

    def _get_result_type(self, reference: Reference) -> Any:
        result_type = self.steps[reference.step].call.result_type
        return (
            get_type_hints(result_type)[reference.attribute] if reference.attribute else result_type
        )


def _get_mapping(parent: dict[Any, Any], key: str) -> dict[Any, Any]:
    value = parent.get(key)
    if value is not None and not isinstance(value, dict):
        source_key = next(name for name in parent if name == key)
        raise source_key.make_error(f"Expected lines of `name: value` under {key}.")
    return value or {}


def _iterate_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_leaves(item)
    else:
        yield value


def _prune_steps(steps: dict[str, Step]) -> dict[str, Step]:
    """Drop the on-demand steps that no other step uses."""
    used: dict[str, list[Reference]] = {}
    for step in reversed(steps.values()):
        if step.name in used or not step.on_demand:
            used.setdefault(step.name, [])
            for reference in step.find_values(Reference):
                used.setdefault(reference.step, []).append(reference)
    for name, references in used.items():
        attributes = {reference.attribute for reference in references}
        if (
            steps[name].call.name == "synthetic_cohort"
            and attributes
            and "cohort" not in attributes
        ):
            text = references[0].text
            raise text.make_error(
                f"${text} belongs to the synthetic cohort, but the genotypes are other ones. "
                "Pass a file of your own instead."
            )
    return {name: step for name, step in steps.items() if name in used}
