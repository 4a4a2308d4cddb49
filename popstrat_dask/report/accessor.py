"""`result.popstrat`, on tables and on Datasets. Importing this module registers it."""

from typing import TYPE_CHECKING, Any

import pandas as pd
import xarray as xr

from popstrat_dask.report import kinds, storage
from popstrat_dask.report.summary import Summary, summary
from popstrat_dask.results.run_summary import RunSummary
from popstrat_dask.typing import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@pd.api.extensions.register_dataframe_accessor("popstrat")
@xr.register_dataset_accessor("popstrat")
class ResultAccessor:
    """The methods that all results share."""

    def __init__(self, result: kinds.Result) -> None:
        self._result = result

    @property
    def run_summary(self) -> RunSummary:
        """The typed summary of the run that produced the result."""
        kinds.get_kind(self._result)
        return RunSummary.from_attrs(self._result.attrs)

    def plot(self, figure: str | None = None, **options: Any) -> "Figure":
        """Draw the result, as `popstrat_dask.plot` does."""
        return kinds.plot(self._result, figure, **options)

    def save(self, path: PathLike) -> None:
        """Save the result with its run summary, as `popstrat_dask.save` does."""
        storage.save(self._result, path)

    def summary(self) -> Summary:
        """Return the result's leading rows and its run summary, for display."""
        return summary(self._result)
