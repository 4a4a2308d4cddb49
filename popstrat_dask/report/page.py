"""The HTML report: one self-contained file, with its figures also saved as separate files."""

import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jinja2
import pandas as pd

from popstrat_dask.report.methods import describe_methods
from popstrat_dask.report.text import format_cells, format_setting, is_numeric
from popstrat_dask.results.run_summary import Account, RunSummary
from popstrat_dask.storage.staging import write_atomically
from popstrat_dask.typing import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT_FILE_NAME = "report.html"
FIGURES_DIRECTORY = "figures"
PIXELS_PER_INCH = 84  # on the page, so that a figure's labels are as large as a caption


class Table(NamedTuple):
    """A table, of which the first `rows` are shown."""

    frame: pd.DataFrame
    caption: str = ""
    rows: int = 25


class Plot(NamedTuple):
    """A figure with its caption. Its file names derive from `name`."""

    name: str
    figure: "Figure"
    caption: str


class Facts(NamedTuple):
    """Named values, such as a run summary."""

    lines: Mapping[str, Any]


class Caution(NamedTuple):
    """A paragraph highlighted as a warning."""

    text: str


class Code(NamedTuple):
    """A command to copy."""

    text: str


Block: TypeAlias = str | Table | Plot | Facts | Caution | Code


class Section(NamedTuple):
    """A heading and its blocks. A string is a paragraph, and is always escaped."""

    title: str
    blocks: Sequence[Block]


def write_report(
    folder: PathLike,
    *,
    title: str,
    conclusion: Sequence[Block],
    sections: Iterable[Section],
    results: Mapping[str, Any],
    more_methods: Sequence[Block] = (),
) -> Path:
    """Write ``report.html`` and ``figures/NAME.{png,pdf}`` in `folder`; return the page's path.

    Parameters
    ----------
    conclusion
        The opening blocks. The first paragraph is the headline.
    results
        The results, by step name. The page ends with their run summaries and with a methods
        paragraph generated from their settings. For a step without a result, such as an import,
        pass its summary dict.
    more_methods
        Blocks to append to the generated methods paragraph.
    """
    folder = Path(folder).expanduser()
    (folder / FIGURES_DIRECTORY).mkdir(parents=True, exist_ok=True)
    steps = {name: _get_attrs(result) for name, result in results.items()}
    with ExitStack() as exit_stack:  # nothing is replaced until everything has been drawn
        page_path = exit_stack.enter_context(write_atomically(folder / REPORT_FILE_NAME))
        used_names = set[str]()

        def build_contexts(blocks: Sequence[Block]) -> list[dict[str, Any]]:
            return [
                _save_plot(block, folder, used_names, exit_stack)
                if isinstance(block, Plot)
                else build_block_context(block)
                for block in blocks
            ]

        text = (
            get_template_environment()
            .get_template(REPORT_FILE_NAME)
            .render(
                title=title,
                conclusion=build_contexts(conclusion),
                sections=[(section.title, build_contexts(section.blocks)) for section in sections],
                steps=steps,
                methods=build_contexts([describe_methods(steps.values()), *more_methods]),
                version=version("popstrat-dask"),
            )
        )
        page_path.write_text(text, encoding="utf-8")
    return folder / REPORT_FILE_NAME


def _get_attrs(result: Any) -> Mapping[str, Any]:
    if hasattr(result, "attrs"):
        return result.attrs
    return (result if isinstance(result, Account) else Account.from_entries(result)).to_attrs()


def list_figure_files(*names: str) -> list[str]:
    """Return the relative paths that `write_report` writes for the plots with these `names`."""
    return [f"{FIGURES_DIRECTORY}/{name}.{suffix}" for name in names for suffix in ("png", "pdf")]


@cache
def get_template_environment() -> jinja2.Environment:
    """Return the Jinja environment of the package's templates, with autoescaping."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("popstrat_dask.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_setting"] = format_setting
    environment.filters["run_summary"] = RunSummary.from_attrs
    return environment


def build_block_context(block: str | Table | Facts | Caution | Code) -> dict[str, Any]:
    """Return the template variables that render `block`."""
    if isinstance(block, str):
        return {"type": "Paragraph", "text": block}
    if not isinstance(block, Table):
        return {"type": type(block).__name__, **block._asdict()}
    text = format_cells(block.frame.head(block.rows))
    return {
        "type": "Table",
        "caption": block.caption,
        "columns": [(name, is_numeric(column)) for name, column in text.items()],
        "rows": text.to_numpy().tolist(),
        "n_rows": len(block.frame),
    }


def _save_plot(
    plot: Plot, output_directory: Path, used_names: set[str], exit_stack: ExitStack
) -> dict[str, Any]:
    from popstrat_dask.report.style import save_figure

    # Names can come from traits: they may contain any character, or differ only in case.
    name = stem = re.sub(r"\W+", "_", plot.name.lower()).strip("_")[:50] or "figure"
    while name in used_names:
        name = f"{stem}_{len(used_names) + 1}" if name == stem else f"{name}_"
    used_names.add(name)
    png, pdf = (
        exit_stack.enter_context(write_atomically(output_directory / file))
        for file in list_figure_files(name)
    )
    save_figure(plot.figure, png, pdf)
    return {
        "type": "Plot",
        "number": len(used_names),
        "caption": plot.caption,
        "file": f"{FIGURES_DIRECTORY}/{name}",
        "png": base64.b64encode(png.read_bytes()).decode(),
        "width": round(plot.figure.get_figwidth() * PIXELS_PER_INCH),
    }
