"""Summaries of results, for terminals and notebooks."""

from dataclasses import dataclass

import pandas as pd

from popstrat_dask.report.kinds import Result, get_kind
from popstrat_dask.report.text import align_table, format_cells, format_setting

MAX_ROWS = 20


@dataclass(frozen=True, repr=False)
class Summary:
    """A result's title, leading rows and rendered run summary."""

    title: str
    table: pd.DataFrame | None
    account: dict[str, int | float | str]

    def __repr__(self) -> str:
        parts = [self.title]
        if self.table is not None:
            text = align_table(format_cells(self.table.head(MAX_ROWS)))
            if len(self.table) > MAX_ROWS:
                text += f"\n... {len(self.table) - MAX_ROWS:,} more rows"
            parts.append(text)
        parts.append(
            "\n".join(f"{label}: {format_setting(value)}" for label, value in self.account.items())
        )
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        from popstrat_dask.report.page import Table, build_block_context, get_template_environment

        table = (
            None if self.table is None else build_block_context(Table(self.table, rows=MAX_ROWS))
        )
        template = get_template_environment().get_template("summary.html")
        return template.render(title=self.title, table=table, account=self.account)


def summary(result: Result) -> Summary:
    """Summarize `result` from its in-memory values. No genotype or lazy array is read."""
    kind = get_kind(result)
    table = result if isinstance(result, pd.DataFrame) else None
    if kind.build_table:
        table = kind.build_table(result)
    return Summary(kind.title, table, result.attrs["account"])
