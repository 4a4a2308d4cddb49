"""Serialize task results without pickle: an npz archive of arrays, and a JSON tree over them."""

import io
import json
import sys
from collections import Counter
from dataclasses import fields, is_dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

_JSON_TYPES = {type(None), bool, int, float, str}
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict, "Counter": Counter}


def serialize_result(result: Any) -> bytes:
    """Encode scalars, bytes, arrays and frames, nested in containers, NamedTuples or dataclasses.

    Raises
    ------
    TypeError
        If `result` contains any other type.
    """
    arrays: list[np.ndarray] = []
    tree = json.dumps(_encode_value(result, arrays))
    archive = io.BytesIO()
    np.savez(archive, *arrays, tree=np.frombuffer(tree.encode(), np.uint8), allow_pickle=False)
    return archive.getvalue()


def deserialize_result(content: bytes) -> Any:
    """Return the result that `serialize_result` encoded as `content`."""
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        return _decode_value(json.loads(archive["tree"].tobytes()), archive)


def _encode_items(items: list[Any], arrays: list[np.ndarray]) -> list[Any]:
    if set(map(type, items)) <= _JSON_TYPES:
        return items
    return [_encode_value(item, arrays) for item in items]


def _encode_value(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return a JSON scalar, or a list that starts with a type tag. Append to `arrays`."""
    cls = type(value)
    if cls in _JSON_TYPES:
        return value
    if cls in _CONTAINERS.values():
        items = list(value.items() if isinstance(value, dict) else value)
        return ["container", cls.__name__, _encode_items(items, arrays)]
    if _is_record_class(cls):
        names = [field.name for field in fields(cls)] if is_dataclass(cls) else cls._fields
        members = {name: getattr(value, name) for name in names}
        return ["record", cls.__module__, cls.__qualname__, _encode_value(members, arrays)]
    if cls is pd.DataFrame:
        return ["frame", _encode_value(pa.ipc.serialize_pandas(value).to_pybytes(), arrays)]
    if cls is bytes:
        return ["bytes", _encode_value(np.frombuffer(value, np.uint8), arrays)]
    if isinstance(value, np.generic):
        return ["scalar", _encode_value(np.asarray(value), arrays)]
    if cls is not np.ndarray:
        raise TypeError(f"a result of type {cls.__qualname__} cannot be serialized")
    if not value.dtype.hasobject:
        arrays.append(value)
        return ["array", len(arrays) - 1]
    if value.dtype.names:
        columns = {name: value[name] for name in value.dtype.names}
        return ["structured", value.shape, _encode_value(columns, arrays)]
    return ["objects", value.shape, _encode_items(value.ravel().tolist(), arrays)]


def _decode_value(node: Any, archive: Any) -> Any:
    match node:
        case ["container", name, items]:
            values = [_decode_value(item, archive) for item in items]
            cls = _CONTAINERS[name]
            return cls(dict(values) if issubclass(cls, dict) else values)
        case ["record", module, name, members]:
            cls = attrgetter(name)(sys.modules[module])
            if not _is_record_class(cls):
                raise TypeError(f"{module}.{name} is not a NamedTuple or a dataclass")
            return cls(**_decode_value(members, archive))
        case ["frame", content]:
            return pa.ipc.deserialize_pandas(_decode_value(content, archive), use_threads=False)
        case ["bytes", array]:
            return _decode_value(array, archive).tobytes()
        case ["scalar", array]:
            return _decode_value(array, archive)[()]
        case ["array", index]:
            return archive[f"arr_{index}"]
        case ["structured", shape, members]:
            columns = _decode_value(members, archive)
            dtype = [(name, c.dtype, c.shape[len(shape) :]) for name, c in columns.items()]
            rows = np.empty(shape, dtype)
            for name, column in columns.items():
                rows[name] = column
            return rows
        case ["objects", shape, items]:
            if list in set(map(type, items)):
                items = [_decode_value(item, archive) for item in items]
            return np.fromiter(items, object, len(items)).reshape(shape)
    return node


def _is_record_class(cls: Any) -> bool:
    return isinstance(cls, type) and (is_dataclass(cls) or hasattr(cls, "_make"))
