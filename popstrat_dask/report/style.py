"""The style of all figures: print-ready, with a palette for color-blind readers."""

from io import BytesIO
from pathlib import Path
from typing import Any

from cycler import cycler
from matplotlib import rc_context
from matplotlib.figure import Figure

# Okabe and Ito's palette. Markers differ too, so that color is never the only cue.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000", "#999999")
MARKERS = "o^sDvP<X>*h"


class NotebookFigure(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        self.savefig(image := BytesIO(), format="png", dpi=160)
        return image.getvalue(), {"width": round(80 * self.get_figwidth())}


def create_figure(
    rows: int = 1, columns: int = 1, *, size: tuple[float, float] = (3.6, 3.2), **options: Any
) -> tuple[Figure, Any]:
    """Return a figure and its (rows, columns) array of axes, each of `size` inches."""
    figure = NotebookFigure(figsize=(size[0] * columns, size[1] * rows))
    figure.set_layout_engine("constrained", w_pad=0.08, h_pad=0.06)  # inches
    axes = figure.subplots(rows, columns, squeeze=False, **options)
    for ax in axes.flat:
        ax.set_prop_cycle(cycler(color=COLORS))
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save_figure(figure: Figure, png: Path, pdf: Path) -> None:
    """Save `figure` at 300 dpi, as a PNG and as a PDF with editable text."""
    figure.savefig(png, dpi=300)
    engine = figure.get_layout_engine()
    layout_params: Any = {"figure.autolayout": False, "figure.constrained_layout.use": False}
    with rc_context({"pdf.fonttype": 42, **layout_params}):
        figure.set_layout_engine(None)  # reuse the PNG's layout, which is slow to compute
        figure.savefig(pdf, dpi=300, metadata={"CreationDate": None})  # so reruns are identical
        figure.set_layout_engine(engine)


def get_series_style(index: int) -> dict[str, Any]:
    """Return the color and marker of the series at `index`."""
    return {"color": COLORS[index % len(COLORS)], "marker": MARKERS[index % len(MARKERS)]}


def escape_label(text: object) -> str:
    """Escape `text`, so that Matplotlib neither parses it as mathtext nor omits it."""
    label = str(text).replace("$", r"\$")
    # A legend omits labels that start with an underscore.
    return f"\u200b{label}" if label.startswith("_") else label


def add_legend(figure: Figure, ax: Any, **options: Any) -> None:
    """Add a legend of the labeled artists of `ax`, outside the axes."""
    handles, labels = ax.get_legend_handles_labels()
    if handles:
        plot_options = {
            "frameon": False,
            "fontsize": "small",
            "ncols": 1 + len(handles) // 15,
            **options,
        }
        figure.legend(handles, labels, loc="outside right upper", **plot_options)
