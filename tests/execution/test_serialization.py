from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies

from popstrat_dask.execution.serialization import deserialize_result, serialize_result


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclass
class Wrapper:
    value: Any


def round_trip(value):
    return deserialize_result(serialize_result(value))


def build_containers(items):
    return (
        st.lists(items, max_size=3)
        | st.tuples(items)
        | st.builds(Pair, items, items)
        | st.builds(Wrapper, items)
        | st.dictionaries(st.builds(Pair, st.text(), st.integers()), items, max_size=2)
    )


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
LEAVES = SCALARS | st.floats(width=32).map(np.float32) | st.text(max_size=3).map(Counter)


@given(st.recursive(LEAVES, build_containers, max_leaves=6))
def test_nested_values_keep_types(value):
    assert repr(round_trip(value)) == repr(value)


@given(
    array_strategies.arrays(
        array_strategies.scalar_dtypes(), array_strategies.array_shapes(min_dims=0, min_side=0)
    )
)
def test_arrays_round_trip(array):
    np.testing.assert_array_equal(round_trip(array), array, strict=True)


@pytest.mark.parametrize("rows", [[], [(1, "é\n", 0.5), (2, None, np.inf), (3, np.str_("a"), 1)]])
def test_structured_array_with_text_round_trips(rows):
    array = np.array(rows, [("number", int), ("status", object), ("beta", float)])
    np.testing.assert_array_equal(round_trip(array), array, strict=True)


def test_frame_round_trips():
    frame = pd.DataFrame({"id": ["a", None], "p": [np.nan, 1e-300], "n": pd.array([1, None])})
    frame["method"] = pd.Categorical(["b", None], ["c", "b"])
    frame.index = [5, 3]
    pd.testing.assert_frame_equal(round_trip(frame), frame)


@pytest.mark.parametrize("value", [print, np.array([print])])
def test_type_that_needs_pickle_is_rejected(value):
    with pytest.raises(TypeError, match="cannot be serialized"):
        serialize_result(value)
