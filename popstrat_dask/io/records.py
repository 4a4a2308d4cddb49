"""The JSON file that accompanies a result, with its format version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.text import read_text
from popstrat_dask.storage.versions import validate_version


def write_record(path: Path, record: Mapping[str, Any], version: int) -> None:
    """Write a record, whose numbers may be NumPy's."""
    text = json.dumps({"version": version, **record}, indent=2, default=np.generic.item)
    path.write_text(text + "\n")


def read_record(name: str, version: int) -> dict[str, Any]:
    """Read a record. Raise `InputError` if it is damaged or its format is after `version`."""
    try:
        record = json.loads(read_text(name))
        validate_version(name, record["version"], version)
    except json.JSONDecodeError, KeyError, TypeError:
        raise InputError(f"{name} is damaged. Compute the result again.") from None
    return record
