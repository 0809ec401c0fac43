"""What all figures share: no pyplot state, no display, one palette, and a safe way to save."""

import io
from pathlib import Path
from typing import Any

import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase

from scorefilt_jax._host.labels import Labels
from scorefilt_jax.io.writing import PathLike, atomic

# From the palette of Okabe and Ito, which readers with any kind of colour vision tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#000000")
DATA = "#9A9A9A"
ESTIMATE = COLOURS[0]
OUTLIER = "#D55E00"


class Figure(matplotlib.figure.Figure):
    """A matplotlib figure that shows in a notebook although pyplot has never seen it."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def new_figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] | None = None, **options: Any
) -> tuple[Figure, list[Axes]]:
    """A figure and a flat list of its axes. ``options`` go to ``Figure.subplots``."""
    figure = Figure(figsize=size or (4 + 4 * columns, 1 + 2.6 * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for panel in axes:
        panel.set_prop_cycle(color=COLOURS)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def row_labels(data: Any) -> Any:
    """The dates or numbers that label the rows, or ``None`` if they have neither."""
    index = Labels.of(data).index
    index = index.to_timestamp() if hasattr(index, "to_timestamp") else index
    return index if index is not None and index.dtype.kind in "iufM" else None


def time_axis(y: Any, times: Any = None) -> np.ndarray:
    """The horizontal axis: ``times``, or else the pandas index of ``y``, or the row numbers."""
    times = row_labels(y) if times is None else times
    if times is None:
        return np.arange(len(y))
    if len(times) != len(y):
        raise ValueError(f"times has {len(times)} entries, but the data have {len(y)} rows")
    return np.asarray(times.to_timestamp() if hasattr(times, "to_timestamp") else times)


def literal(text: Any) -> str:
    """A user's text, safe from matplotlib's reading of dollar signs as mathematics."""
    return "".join(c if c.isprintable() else " " for c in str(text)).replace("$", r"\$")


def image_format(path: PathLike) -> str:
    """The format that a file name asks for; PNG if it has no extension."""
    kind = Path(path).suffix.lower().removeprefix(".") or "png"
    if kind not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot draw {path}: name it .png, .pdf or .svg")
    return kind


def save(figure: matplotlib.figure.Figure, path: PathLike) -> None:
    """Write a figure atomically, in the format of the file's extension."""
    kind = image_format(path)
    with atomic(path, binary=True) as file:
        figure.savefig(file, format=kind, dpi=130)
