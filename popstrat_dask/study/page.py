"""A study's report: the steps that have a caption, as tables and figures."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

import popstrat_dask as ps
from popstrat_dask.io.output import write_table
from popstrat_dask.report.page import Block, Caution, Facts, Plot, Section, Table, write_report
from popstrat_dask.results.run_summary import RunSummary
from popstrat_dask.study.directory import TABLE_DIRECTORY, redact_values
from popstrat_dask.study.plan import Step, Study

MAX_FULL_TABLE_ROWS = 60
PREVIEW_ROW_COUNT = 20  # of a longer table


def write_page(
    directory: Path,
    study: Study,
    load_result: Callable[[str], Any],
    entries: Mapping[str, Mapping[str, Any]],
    failures: Mapping[str, str],
) -> None:
    """Write the page, its figures and its tables, from the `entries` of the study's record."""
    (directory / TABLE_DIRECTORY).mkdir()
    sections = []
    for name, step in study.steps.items():
        if step.caption and name in failures:
            blocks: list[Block] = [step.caption, Caution(f"Not made. {failures[name]}")]
            sections.append(Section(_format_title(name), blocks))
        elif step.caption:
            sections.append(
                Section(_format_title(name), _build_blocks(directory, step, load_result(name)))
            )
    settings = Facts(redact_values(study.settings) | {"seed": study.seed})
    sections.append(Section("Settings", [settings]))
    if failures:
        sections.append(Section("Steps that could not be made", [Facts(failures)]))
    introduction: list[Block] = [*filter(None, study.description.split("\n"))] or [study.title]
    if any(step.call.name == "synthetic_cohort" for step in study.steps.values()):
        introduction.append(Caution("These results are from a synthetic cohort."))
    attrs = {name: entries[name]["attrs"] for name in study.steps if name in entries}
    results = {
        name: SimpleNamespace(attrs=step_attrs)
        for name, step_attrs in attrs.items()
        if step_attrs.get("account")
    }
    write_report(
        directory, title=study.title, conclusion=introduction, sections=sections, results=results
    )


def _build_blocks(directory: Path, step: Step, result: Any) -> list[Block]:
    caption = step.caption or ""
    if not isinstance(result, pd.DataFrame):
        return [Plot(step.stem, result if isinstance(result, Figure) else ps.plot(result), caption)]
    write_table(result, directory / TABLE_DIRECTORY / f"{step.stem}.tsv")
    row_count = len(result) if len(result) <= MAX_FULL_TABLE_ROWS else PREVIEW_ROW_COUNT
    if "neg_log_10_p_value" in result and row_count < len(result):
        result = result.nlargest(row_count, "neg_log_10_p_value")
        caption += (
            f" These are the {len(result)} smallest p-values in {TABLE_DIRECTORY}/{step.stem}.tsv."
        )
    advice = RunSummary.from_attrs(result.attrs).advice if result.attrs else None
    return [*filter(None, [advice]), Table(result, caption, row_count)]


def _format_title(name: str) -> str:
    words = [{"pc": "PC", "pcs": "PCs"}.get(word, word) for word in name.split("_")]
    return " ".join([words[0][0].upper() + words[0][1:], *words[1:]])
