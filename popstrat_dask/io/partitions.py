"""Write one table from partitions that the workers format and compress."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from popstrat_dask.io.output import write_rows


class TablePartition(NamedTuple):
    """Consecutive rows of an output file. In a ``.gz`` file, `content` is one gzip member."""

    content: bytes
    columns: list[str]


def encode_partition(frame: pd.DataFrame, suffix: str) -> TablePartition:
    """Format the rows of `frame` as `write_table` does for a file with `suffix`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"partition{suffix}")
        write_rows(frame, path, header=False)
        return TablePartition(path.read_bytes(), list(map(str, frame.columns)))


def concatenate_partitions(partitions: Iterable[TablePartition], temporary_path: Path) -> None:
    """Write a header and `partitions`, which have the same columns, to a path from `atomic`."""
    with open(temporary_path, "wb") as file:
        for index, partition in enumerate(partitions):
            if index == 0:
                header = pd.DataFrame([partition.columns])
                file.write(encode_partition(header, temporary_path.suffix).content)
            file.write(partition.content)
