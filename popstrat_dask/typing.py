"""Names for the types that every layer shares."""

import os
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]
PathLike: TypeAlias = str | os.PathLike[str]

# What went in, what was dropped and why, in order. Results carry it as attrs["account"].
Account: TypeAlias = dict[str, int | float | str]
