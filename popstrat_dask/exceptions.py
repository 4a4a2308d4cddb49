"""The exceptions that a user can act on, and helpers for their messages."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice


class InputError(ValueError):
    """Invalid input. The message names the value found, the value expected and what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_credentials(message))


class InsufficientDataError(InputError):
    """The input is valid, but too few samples or variants remain for the analysis."""


class ConvergenceError(InputError):
    """An iterative fit did not converge."""


class InsufficientMemoryError(InputError):
    """An allocation would exceed a memory limit."""


class StoreError(InputError):
    """A store is damaged, as `fault` describes, or was replaced while in use."""

    def __init__(self, message: str, fault: str | None = None) -> None:
        super().__init__(message)
        self.fault = fault


def redact_credentials(text: str) -> str:
    """Mask the userinfo and the query of each URL in `text`, which may hold credentials."""
    text = re.sub(r"(?<=://)(?:[^\s/]*|[^\s/@:]+:(?!\d+/)\S*)@", "***@", text)
    return re.sub(r"""(://[^\s?]*\?)[^\s=]+=[^\s'"]*[^\s'".,:;)]""", r"\1***", text)


def quote_values(values: Iterable[object], limit: int = 5) -> str:
    """Quote the first `limit` of `values` for a message."""
    quoted = [repr(str(value)) for value in islice(values, limit + 1)]
    if len(quoted) > limit:
        quoted[limit] = "..."
    return ", ".join(quoted)


def require_choice(name: str, value: str, choices: Collection[str]) -> str:
    """Return `value` if it is in `choices`. Otherwise raise, suggesting the closest match."""
    if value in choices:
        return value
    matches = get_close_matches(str(value), list(choices), n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    raise InputError(f"Unknown {name} {value!r}.{hint} Choose from {quote_values(choices, 30)}.")


def require_fraction(name: str, value: float) -> float:
    """Return `value` if it is a fraction in [0, 1]. Otherwise raise, naming `name`."""
    if not 0 <= value <= 1:
        raise InputError(
            f"{name} must be a fraction between 0 and 1, got {value}. For 5%, pass 0.05."
        )
    return value
