"""Maps of cleaned tracks. They have a graticule and a scale, and need no map tiles."""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.ticker import MaxNLocator

from scorefilt_jax.plots.figure import DATA, ESTIMATE, OUTLIER, Figure, literal, new_figure

if TYPE_CHECKING:
    import pandas as pd

    from scorefilt_jax.tracks import Tracks
    from scorefilt_jax.tracks.plane import Plane

MOST_PANELS = 64
# A track that wild fixes shrink to less than this share of the frame gets a close-up as well.
CLOSE_UP_BELOW = 0.4
NARROWEST_KM = 0.05
FURTHEST_KM = 13_000
# Of the widest letters, in a title or a legend.
LETTERS_PER_INCH = 7
# The room for latitudes to the left of a panel, and for longitudes below and beside it.
LABELS_INCHES, EDGE_INCHES = 0.95, 0.4

_MARKS: dict[str, dict[str, Any]] = {
    "fix": {"marker": ".", "color": DATA, "markersize": 3},
    "outlier": {"marker": "x", "color": OUTLIER, "markersize": 4, "zorder": 2.5},
    "left out": {"marker": "o", "color": DATA, "markersize": 4, "markerfacecolor": "none"},
}
_KEY = (*_MARKS, "track", "start", "end")


@dataclass(frozen=True, eq=False)
class _View:
    """What a panel shows, in km on a plane. ``kind`` is each fix's key in ``_MARKS``."""

    name: str
    caption: str
    plane: "Plane"
    animal: np.ndarray
    kind: np.ndarray
    observed: np.ndarray
    smoothed: np.ndarray
    centre: np.ndarray
    half_width: float


def track_map(tracks: "Tracks", animals: Sequence[str] | None = None) -> Figure:
    """Draw every fix, the outliers and the smoothed tracks.

    Up to 64 animals get a panel each; more share one. Where distant fixes make a track small, a
    close-up follows.

    Args:
        tracks: The result of ``tracks.fit``.
        animals: The ids to draw; by default, all.
    """
    fixes = tracks.fixes.iloc[np.argsort(tracks.times, kind="stable")].reset_index(drop=True)
    lon, lat = fixes["observed_lon"], fixes["observed_lat"]
    fixes = fixes[(lon.abs() <= 360) & (lat.abs() <= 90) & ((lon != 0) | (lat != 0))]
    groups = dict(iter(fixes.groupby("id")))
    known = [name for name in tracks.fixes["id"].unique() if name in groups]
    names = list(known if animals is None else animals)
    if not names or not set(names) <= set(known):
        raise ValueError(f"animals must be some of the ids that have fixes: {known}")
    if len(names) > MOST_PANELS:
        views = _views(f"{len(names)} animals", fixes[fixes["id"].isin(names)])
    else:
        views = [view for name in names for view in _views(name, groups[name])]
    shades = colormaps["turbo"](np.linspace(0, 1, len(names)))
    colours = dict(zip(names, shades, strict=True)) if len(names) > MOST_PANELS else {}

    columns = math.ceil(math.sqrt(len(views)))
    rows, side = math.ceil(len(views) / columns), {1: 6.5, 2: 4.8, 3: 4.2}.get(columns, 3.3)
    width = columns * (LABELS_INCHES + side) + EDGE_INCHES
    figure, axes = new_figure(rows, columns, size=(width, rows * side))
    for panel, view in zip(axes, views, strict=False):
        _draw(panel, view, colours)
        panel.set_title(f"{_wrapped(view.name, side)}\n{view.caption}".strip(), fontsize="medium")
    for panel in axes[len(views) :]:
        panel.remove()
    _make_room(figure, _legend(figure), rows, columns, side)
    return figure


def _views(name: str, fixes: "pd.DataFrame") -> list[_View]:
    """A view that holds every fix, and a close-up if the track needs one."""
    # Other figures should not wait for pandas and pyproj.
    from scorefilt_jax.tracks.plane import Plane

    kind = np.select([fixes["unused"] != "", fixes["outlier"]], ["left out", "outlier"], "fix")
    given = fixes[["observed_lon", "observed_lat"]].to_numpy()
    found = fixes[["lon", "lat"]].to_numpy()
    on_track = (kind != "left out") & ~np.isnan(found[:, 0])
    plane = Plane.around(*(found[on_track] if on_track.any() else given).T)
    observed = plane.project(*given.T)
    smoothed = np.where(on_track[:, None], plane.project(*found.T), np.nan)

    def view(caption: str, points: np.ndarray) -> _View:
        low, high = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
        # The margin leaves room for the scale bar.
        frame = (low + high) / 2, 0.59 * max(np.max(high - low), NARROWEST_KM)
        return _View(name, caption, plane, fixes["id"].to_numpy(), kind, observed, smoothed, *frame)

    counts = f"{np.sum(kind != 'left out')} fixes, {np.sum(kind == 'outlier')} flagged"
    if not on_track.any():
        return [view(f"{len(kind)} fixes, not fitted", observed)]
    if left_out := np.sum(kind == "left out"):
        counts += f", {left_out} left out"
    whole = view(counts, np.vstack([observed, smoothed]))
    near = view("close-up of the track", smoothed)
    return [whole, near] if near.half_width < CLOSE_UP_BELOW * whole.half_width else [whole]


def _draw(panel: Axes, view: _View, colours: dict[str, np.ndarray]) -> None:
    """Draw a view. Animals that share it have ``colours``, and their names go to the legend."""
    low, high = view.centre - view.half_width, view.centre + view.half_width
    inside = np.all((view.observed >= low) & (view.observed <= high), axis=1)
    dense: dict[str, Any] = {"rasterized": len(inside) > 20_000, "linestyle": ""}
    for kind, style in _MARKS.items():
        if (chosen := inside & (view.kind == kind)).any():
            panel.plot(*view.observed[chosen].T, label=kind, **style, **dense)
    ties = np.stack([view.observed, view.smoothed, np.full_like(view.smoothed, np.nan)], axis=1)
    ties = ties[view.kind == "outlier"].reshape(-1, 2)
    panel.plot(*ties.T, color=OUTLIER, linewidth=0.4, alpha=0.4)
    on_track = ~np.isnan(view.smoothed[:, 0])
    for name in dict.fromkeys(view.animal[on_track]):
        track = view.smoothed[on_track & (view.animal == name)]
        # The space tells a name from the marks' own labels, and from those that matplotlib hides.
        label = f" {name}" if colours else "track"
        width = 0.9 if len(track) < 2000 else 0.4  # or a dense track would cover its fixes
        panel.plot(*track.T, color=colours.get(name, ESTIMATE), linewidth=width, label=label)
        panel.plot(*track[0], "o", color="black", markerfacecolor="white", label="start", zorder=3)
        panel.plot(*track[-1], "s", color="black", markersize=5, label="end", zorder=3)
    panel.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    _graticule(panel, view.plane, low, high)
    _scale_bar(panel, low, 2 * view.half_width)


def _wrapped(text: str, inches: float) -> str:
    return "\n".join(map(literal, textwrap.wrap(text, int(LETTERS_PER_INCH * inches))))


def _legend(figure: Figure) -> Legend:
    """One legend for all panels, in as many columns as the figure has room for."""
    handles = {
        label: handle
        for panel in figure.axes
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    order = [key for key in _KEY if key in handles] + [name for name in handles if name not in _KEY]
    labels = [_wrapped(label.strip(), 4) for label in order]
    letters = max(len(line) for label in labels for line in label.splitlines() or [""])
    columns = max(1, int(figure.get_figwidth() / (0.7 + letters / LETTERS_PER_INCH)))
    return figure.legend(
        [handles[label] for label in order],
        labels,
        loc="lower center",
        ncols=columns if len(labels) > len(_KEY) else len(labels),
        frameon=False,
    )


def _make_room(figure: Figure, legend: Legend, rows: int, columns: int, side: float) -> None:
    """Place the panels, in a figure as high as their titles and the legend need.

    Matplotlib's layout engines clip the titles of panels that must stay square.
    """
    title = max(panel.title.get_window_extent().height for panel in figure.axes) / figure.dpi
    above, below = title + 0.2, legend.get_window_extent().height / figure.dpi + 0.1
    width, height = figure.get_figwidth(), rows * (above + side + EDGE_INCHES) + below
    figure.set_layout_engine("none")
    figure.set_figheight(height)
    for place, panel in enumerate(figure.axes):
        row, column = divmod(place, columns)
        left = LABELS_INCHES + column * (LABELS_INCHES + side)
        bottom = height - above - side - row * (above + side + EDGE_INCHES)
        panel.set_position((left / width, bottom / height, side / width, side / height))


def _graticule(panel: Axes, plane: "Plane", low: np.ndarray, high: np.ndarray) -> None:
    grid = np.linspace(np.maximum(low, -FURTHEST_KM), np.minimum(high, FURTHEST_KM), 41)
    lon, lat = plane.degrees(np.stack(np.meshgrid(*grid.T), axis=-1).reshape(-1, 2))
    lon = plane.lon + (lon - plane.lon + 180) % 360 - 180
    lons, lats = (np.linspace(np.nanmin(values), np.nanmax(values), 361) for values in (lon, lat))
    # These steps divide 360, so the meridians are round numbers on both sides of the dateline.
    # Labels grow long as the frame grows small.
    locator = MaxNLocator(6 if np.ptp(lons) > 0.1 else 3, steps=[1, 2, 3, 5, 6, 10])

    def lines(axis: int, values: np.ndarray, points: Callable[[Any], Any], signs: str) -> None:
        ticks = {}
        for value in locator.tick_values(values[0], values[-1]):
            if not values[0] <= value <= values[-1]:
                continue
            line = points(np.full(len(values), value))
            panel.plot(*line.T, color="#DDDDDD", linewidth=0.6, zorder=0)
            across, along = line[:, 1 - axis] - low[1 - axis], line[:, axis]
            for i in np.flatnonzero(across[:-1] * across[1:] <= 0):
                place = along[i] + (along[i + 1] - along[i]) * across[i] / (
                    across[i] - across[i + 1]
                )
                if low[axis] <= place <= high[axis]:
                    ticks[place] = _in_degrees(value, signs)
        (panel.xaxis, panel.yaxis)[axis].set_ticks(list(ticks), list(ticks.values()))

    def widened(values: np.ndarray, limit: float) -> np.ndarray:
        extra = (values[-1] - values[0]) / 20
        return np.clip(
            np.linspace(values[0] - extra, values[-1] + extra, len(values)), -limit, limit
        )

    lines(0, lons, lambda meridian: plane.project(meridian, widened(lats, 90)), "EW")
    lines(1, lats, lambda parallel: plane.project(widened(lons, np.inf), parallel), "NS")
    panel.spines[:].set_visible(True)
    panel.tick_params(labelsize="small")


def _in_degrees(value: float, signs: str) -> str:
    value = round((value + 180) % 360 - 180, 9)
    return f"{abs(value):.9g}°{'' if abs(value) in (0, 180) else signs[int(value < 0)]}"


def _scale_bar(panel: Axes, low: np.ndarray, width: float) -> None:
    length = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(0, width)[1]
    x, y = low + 0.02 * width
    panel.plot([x, x + length], [y, y], color="black", linewidth=2, solid_capstyle="butt")
    label = f"{length:g} km" if length >= 1 else f"{1000 * length:g} m"
    panel.text(x + length / 2, y + 0.005 * width, label, ha="center", va="bottom", fontsize="small")
