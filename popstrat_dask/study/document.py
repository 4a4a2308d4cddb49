"""A study's YAML as lists, dicts and strings that carry their source location.

YAML's implicit typing is never used: it parses `no` as false, `007` as 7 and `1e-4` as a string.
Every value stays a string until it is converted to the type of its option.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from itertools import count
from pathlib import Path
from typing import Any, Self

import yaml

from popstrat_dask.exceptions import InputError, require_choice
from popstrat_dask.io.text import read_text

MAX_BYTES = 2**20
MAX_VALUES = 50_000  # with every alias expanded
MAX_DEPTH = 20
_NULL_LITERALS = ("", "~", "null", "Null", "NULL")


class SourceText(str):
    """A key or a value, with its `location` for messages and the `base_directory` of its paths."""

    location: str
    base_directory: Path

    def __new__(cls, text: str, location: str, base_directory: Path) -> Self:
        instance = super().__new__(cls, text)
        instance.location = location
        instance.base_directory = base_directory
        return instance

    def make_error(self, problem: object) -> InputError:
        """Return an error whose message starts with the location."""
        return InputError(f"{self.location}: {problem}")

    def validate_choice(self, description: str, choices: Collection[str]) -> Self:
        """Return the text if it is one of `choices`; else raise, suggesting the nearest."""
        try:
            require_choice(description, str(self), choices)
        except InputError as error:
            raise self.make_error(error) from None
        return self


def read_document(path: Path) -> Any:
    """Read a study file. Empty values are None."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, which is too large for a study file.")
    return _parse_yaml(read_text(path), f"{path}, line {{}}", path.resolve().parent)


def parse_setting(value: Any, location: str) -> Any:
    """Parse a setting from the command line or Python. ."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        return _parse_yaml(value, location, Path.cwd())
    return _add_locations(value, location)


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each key and scalar of nested dicts and lists."""
    if isinstance(value, dict):
        return {function(key): map_leaves(item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, function) for item in value]
    return function(value)


def strip_locations(value: Any) -> Any:
    """Convert each `SourceText` in a nested value to `str`."""
    return map_leaves(value, lambda leaf: str(leaf) if isinstance(leaf, SourceText) else leaf)


def _add_locations(value: Any, location: str) -> Any:
    if isinstance(value, Mapping):
        return {
            SourceText(str(k), location, Path.cwd()): _add_locations(v, location)
            for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return [_add_locations(item, location) for item in value]
    if value is not None and not isinstance(value, str | int | float | os.PathLike):
        raise InputError(
            f"{location}: expected text, a number or a path, got {type(value).__name__}."
        )
    return (
        None
        if value is None or value in _NULL_LITERALS
        else SourceText(str(value), location, Path.cwd())
    )


def _parse_yaml(text: str, location: str, base_directory: Path) -> Any:
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    text = re.sub(r"(?m)^[ \t]+(?=#|$)", "", text)
    if tab := re.search(r"(?m)^ *\t", text):
        line = text.count("\n", 0, tab.start()) + 1
        raise InputError(
            f"{location.replace('{}', str(line))}: YAML indents with spaces, not tabs."
        )
    node_counter = count()

    def format_location(mark: Any) -> str:
        return location.replace("{}", str(mark.line + 1))

    def convert_node(node: yaml.Node, depth: int) -> Any:
        node_location = format_location(node.start_mark)
        if depth > MAX_DEPTH or next(node_counter) > MAX_VALUES:
            raise InputError(
                f"{node_location}: this is nested too deeply, or an alias repeats too much."
            )
        if isinstance(node, yaml.ScalarNode):
            is_null = node.style is None and node.value in _NULL_LITERALS
            return None if is_null else SourceText(node.value, node_location, base_directory)
        if isinstance(node, yaml.SequenceNode):
            return [convert_node(item, depth + 1) for item in node.value]
        mapping: dict[SourceText, Any] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise InputError(
                    f"{format_location(name.start_mark)}: a key must be a single word or phrase."
                )
            key = SourceText(name.value, format_location(name.start_mark), base_directory)
            if key in mapping:
                first_key = next(other for other in mapping if other == key)
                raise key.make_error(
                    f"{str(key)!r} is given twice. The first is at {first_key.location}."
                )
            mapping[key] = convert_node(value, depth + 1)
        merged = mapping.pop(SourceText("<<", node_location, base_directory), {})
        if not isinstance(merged, dict):
            raise InputError(
                f"{node_location}: << takes one alias of a mapping, as in `<<: *model`."
            )
        return {key: value for key, value in merged.items() if key not in mapping} | mapping

    try:
        root = yaml.compose(text.replace("\t", " "), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        # YAML's own message quotes the line, which may hold a secret.
        problem = " ".join(filter(None, [error.context, error.problem]))
        raise InputError(
            f"{format_location(error.problem_mark)}: this is not valid YAML: {problem}."
        ) from None
    except yaml.YAMLError, RecursionError:
        raise InputError(f"{location.replace(', line {}', '')} is not valid YAML.") from None
    return None if root is None else convert_node(root, 0)
