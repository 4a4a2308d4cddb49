"""Report progress: a bar in a terminal or notebook, and log records everywhere."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import dask
from tqdm import tqdm

logger = logging.getLogger("popstrat_dask")


def is_interactive() -> bool:
    """Return whether stderr is a terminal or a notebook."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Print the package's INFO records within the block, unless stderr shows progress bars."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    previous_level = logger.level
    logger.setLevel(logging.WARNING if is_interactive() else logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


class Progress:
    """A context manager that counts finished tasks. With no `description` it reports nothing.

    The bar appears after ``popstrat.progress-delay`` seconds. An INFO record is logged at most
    every ``popstrat.log-interval`` seconds, and the interval grows to a tenth of the elapsed time.
    """

    def __init__(self, description: str | None, total: int | None) -> None:
        self.description = description
        self.total = total
        self.count = 0
        self.start_time = self.log_time = time.monotonic()
        self.log_interval = dask.config.get("popstrat.log-interval", 10)
        self.bar = tqdm(
            desc=description,
            total=total,
            disable=description is None or not is_interactive(),
            delay=dask.config.get("popstrat.progress-delay", 0.3),
            unit="task",
        )

    def update(self) -> None:
        """Count one finished task."""
        self.count += 1
        self.bar.update()
        now = time.monotonic()
        elapsed = now - self.start_time
        is_due = now - self.log_time >= max(self.log_interval, elapsed / 10)
        is_last = self.count == self.total and self.log_time > self.start_time
        if self.description and (is_due or is_last):
            self.log_time = now
            count = f"{self.count:,}/{self.total:,}" if self.total else f"{self.count:,}"
            logger.info(
                "%s: %s tasks in %s", self.description, count, tqdm.format_interval(elapsed)
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.bar.close()
