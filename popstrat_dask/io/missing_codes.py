"""Missing codes: those that the user declares, and those that a column appears to contain."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError
from popstrat_dask.typing import Floats

MissingCodeLike: TypeAlias = str | float | Sequence[str | float] | None
ValueCounts: TypeAlias = dict[float, int]

# Codes by convention: read as a measurement only if an adjacent integer occurs too.
_CONVENTIONAL_CODES = frozenset({-9, -99, -999, -9999})
# Codes of biobanks and surveys: read as a measurement unless the distribution contradicts it.
_CANDIDATE_CODES = _CONVENTIONAL_CODES | {
    *range(-10, 0),
    *(-11, -13, -17, -21, -23, -27, -121, -313, -818),
    *(-77, -88, -666, -777, -888, -7777, -8888, -99999),
    *(77, 88, 98, 99, 777, 888, 997, 998, 999, 7777, 8888, 9998, 9999, 99999, 999999),
}
_SECONDARY_CODES = (-4, -5, -6)  # used only together with other codes
_NEIGHBOURHOOD_RADIUS = 2  # includes adjacent integers, on which rounded measurements accumulate
_MAX_COUNT_RATIO = 4  # between neighbouring values of a measurement
_COUNT_TOLERANCE = 3  # sampling noise in small counts
_MAX_INTEGER_FRACTION = 0.005  # of the distinct values of an unrounded measurement
_MAX_INVALID_LEVELS = 8
_MAX_INVALID_FRACTION = 0.25
_MAX_THIRD_LEVEL_FRACTION = 0.05  # above this, 1/2/3 is an ordinal scale


@dataclass(frozen=True)
class MissingCodes:
    """The parsed option `missing_code`: each code as text, in the order passed."""

    tokens: tuple[str, ...] = ()

    @classmethod
    def parse(cls, missing_code: MissingCodeLike) -> Self:
        """Parse one code, a comma-separated list of codes, or a sequence of codes."""
        if missing_code is None:
            return cls()
        if isinstance(missing_code, str):
            missing_code = missing_code.split(",")
        codes = missing_code if isinstance(missing_code, Iterable) else [missing_code]
        tokens = (str(code).strip().replace("\N{MINUS SIGN}", "-") for code in codes)
        return cls(tuple(filter(None, tokens)))

    @property
    def numeric_codes(self) -> list[float]:
        """The codes that are numbers, so that ``-9`` also matches ``-9.0``."""
        return [number for number in map(_parse_number, self.tokens) if not np.isnan(number)]

    @property
    def is_exhaustive(self) -> bool:
        """Whether the code ``NA`` declares that every undeclared number is a measurement."""
        return "NA" in map(str.upper, self.tokens)

    def exclude_zero(self) -> Self:
        """Return the codes without 0, PLINK's unknown status, which applies only to traits."""
        return type(self)(tuple(token for token in self.tokens if _parse_number(token) != 0))

    def format_option(self, additional_codes: Iterable[float]) -> str:
        """Format the command-line option that declares these codes and `additional_codes`."""
        tokens = dict.fromkeys([*self.tokens, *(f"{code:.12g}" for code in additional_codes)])
        return f"--missing-code={','.join(tokens)}"


def find_undeclared_codes(values: Floats, *, is_trait: bool = False) -> ValueCounts:
    """Count the values of a numeric column that appear to be missing codes.

    A candidate code is reported if it is negative on a non-negative scale, lies far outside the
    range of the measurements, or is much more frequent than its neighbours.
    """
    counts = _count_values(values)
    candidates = counts[counts.index.isin(_CANDIDATE_CODES)]
    if candidates.empty:
        return {}
    # Two levels, such as -1/1, fit any coding. A trait with invalid statuses is checked here only
    # under trait_type="quantitative", which declares them measurements.
    check_distribution = len(counts) > 2 and not (is_trait and find_invalid_statuses(values))
    return {
        code: int(count)
        for code, count in candidates.to_dict().items()
        if (code in _CONVENTIONAL_CODES and not counts.index.isin([code - 1, code + 1]).any())
        or (check_distribution and _is_anomalous(code, counts))
    }


def check_undeclared_codes(codes_by_column: Mapping[str, ValueCounts], codes: MissingCodes) -> None:
    """Raise one error for the undeclared codes of all columns, since ``NA`` accepts them all."""
    undeclared = {description: counts for description, counts in codes_by_column.items() if counts}
    if not undeclared or codes.is_exhaustive:
        return
    details = "; ".join(
        f"{format_counts(counts)} in {description}" for description, counts in undeclared.items()
    )
    option = codes.format_option(code for counts in undeclared.values() for code in counts)
    raise InputError(
        f"Expected measurements, but found probable missing codes: {details}. If they mark missing "
        f"values, pass {option}. If any is a measurement, replace it in that list with NA."
    )


def find_invalid_statuses(values: Floats) -> ValueCounts:
    """Count the other values in a trait that is otherwise coded 0/1 or 1/2.

    The result is empty for any other trait, such as a count or an ordinal scale.
    """
    counts = _count_values(values).drop(-9, errors="ignore")  # missing in a binary trait
    is_status = counts.index.isin([0, 1, 2])
    statuses, invalid_counts = set(counts.index[is_status]), counts[~is_status]
    if len(invalid_counts) > _MAX_INVALID_LEVELS or 1 not in statuses or len(statuses) < 2:
        return {}
    if len(statuses) == 3 and invalid_counts.index.isin([3, 4, 5]).any():
        return {}
    max_fraction = _MAX_INVALID_FRACTION
    if 2 in statuses and 3 in invalid_counts.index:
        max_fraction = 0 if 4 in invalid_counts.index else _MAX_THIRD_LEVEL_FRACTION
    is_survey_code = invalid_counts.index.isin([7, 8, 9]).all()
    if is_survey_code or invalid_counts.sum() <= max_fraction * counts.sum():
        return invalid_counts.to_dict()
    return {}


def format_counts(counts: ValueCounts) -> str:
    """Format values with their row counts: ``-3 (1 row), -1 (6 rows)``."""
    return ", ".join(
        f"{value:.12g} ({count:,} {'row' if count == 1 else 'rows'})"
        for value, count in counts.items()
    )


def _parse_number(token: str) -> float:
    return float(pd.to_numeric(token, errors="coerce"))


def _count_values(values: Floats) -> pd.Series:
    """Return the row count of each distinct value, indexed by ascending value."""
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    return pd.Series(counts, levels)


def _is_anomalous(code: float, counts: pd.Series) -> bool:
    """Return whether the distribution `counts` makes `code` implausible as a measurement."""
    if code < 0 and not _is_signed_scale(counts):
        return True
    levels = counts.index.to_numpy()
    # Single digits are part of a signed scale. Larger codes must not mask each other.
    is_large_code = counts.index.isin(_CANDIDATE_CODES) & (np.abs(levels) >= 7)
    measurements = levels[~is_large_code]
    if len(measurements):
        gap = max(measurements[0] - code, code - measurements[-1])
        # The extreme of an unrounded measurement is almost never an integer.
        is_unrounded = np.mean(measurements % 1 == 0) < _MAX_INTEGER_FRACTION
        if gap > (0 if is_unrounded else max(np.ptp(measurements) / 2, 1)):
            return True
    distances = np.abs(levels - code)
    neighbour_counts = counts.to_numpy()[(distances > 0) & (distances <= _NEIGHBOURHOOD_RADIUS)]
    # On a coarse scale, such as doses of 11, 44, 77 and 110, no value has neighbours.
    if not len(neighbour_counts):
        neighbour_counts = counts.to_numpy()[np.argsort(distances)[1:3]]
    return counts.loc[code] > _MAX_COUNT_RATIO * neighbour_counts.max() + _COUNT_TOLERANCE


def _is_signed_scale(counts: pd.Series) -> bool:
    """Return whether the measurements extend below zero."""
    negatives = counts.index[counts.index < 0]
    if not negatives.isin(_CANDIDATE_CODES).all() or negatives.isin(_SECONDARY_CODES).all():
        return True
    # Only candidate codes are negative, so they must continue an integer scale through zero.
    minus_two, minus_one, zero, one, two = counts.reindex(np.arange(-2.0, 3), fill_value=0)
    if (counts.index % 1 != 0).any() or not minus_one or not zero:
        return False
    if -3 in negatives and not minus_two:
        return False
    return _MAX_COUNT_RATIO * minus_one >= zero or zero < one < two
