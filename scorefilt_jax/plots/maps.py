"""Maps of cleaned tracks. They have a graticule and a scale, and need no map tiles."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from scorefilt_jax.plots.figure import COLOURS, DATA, OUTLIER, Figure, literal, new_figure

if TYPE_CHECKING:
    from scorefilt_jax.tracks import Tracks

MOST_PANELS = 9
# Wild fixes would shrink the track to a dot, so the frame reaches only this far beyond it.
MARGIN = 0.35
FURTHEST_KM = 13_000


def track_map(tracks: "Tracks", animals: Sequence[str] | None = None) -> Figure:
    """Draw the fixes, the outliers and the smoothed tracks.

    Up to nine animals get a panel each; more share one.

    Args:
        tracks: The result of ``tracks.fit``.
        animals: The ids to draw; by default, all that have a fit.
    """
    names = list(tracks.fits if animals is None else animals)
    if not names or not set(names) <= set(tracks.fits):
        raise ValueError(f"animals must be some of the fitted ids: {list(tracks.fits)}")
    fixes = tracks.fixes.iloc[np.argsort(tracks.times, kind="stable")]
    groups = dict(iter(fixes[fixes["unused"] == ""].groupby("id", sort=False)))
    panels = [[name] for name in names] if len(names) <= MOST_PANELS else [names]
    columns = math.ceil(math.sqrt(len(panels)))
    rows, side = math.ceil(len(panels) / columns), 7.5 if columns == 1 else 5.0
    figure, axes = new_figure(rows, columns, size=(side * columns + 0.5, side * rows + 0.5))
    for panel, members in zip(axes, panels, strict=False):
        _draw(panel, {name: groups[name] for name in members})
    for panel in axes[len(panels) :]:
        panel.remove()
    handles = dict(zip(*axes[0].get_legend_handles_labels()[::-1], strict=True))
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _draw(panel: Axes, animals: dict[str, Any]) -> None:
    # Other figures should not wait for pandas and pyproj.
    from scorefilt_jax.tracks.plane import Plane

    def joined(*names: str) -> np.ndarray:
        return np.concatenate([fixes[list(names)].to_numpy() for fixes in animals.values()]).T

    plane = Plane.around(*joined("lon", "lat"))
    smoothed = plane.project(*joined("lon", "lat"))
    observed = plane.project(*joined("observed_lon", "observed_lat"))
    flagged = joined("outlier")[0]
    dense: dict[str, Any] = {"rasterized": len(flagged) > 20_000, "linestyle": ""}
    panel.plot(*observed[~flagged].T, ".", color=DATA, markersize=3, label="fix", **dense)
    ties = np.stack([observed, smoothed, np.full_like(smoothed, np.nan)], axis=1)[flagged]
    panel.plot(*ties.reshape(-1, 2).T, color=OUTLIER, linewidth=0.4, alpha=0.4)
    panel.plot(*observed[flagged].T, "x", color=OUTLIER, markersize=4, label="outlier", **dense)
    ends = np.cumsum([len(fixes) for fixes in animals.values()])
    for number, track in enumerate(np.split(smoothed, ends[:-1])):
        panel.plot(*track.T, color=COLOURS[number % len(COLOURS)], linewidth=0.9, label="track")
        panel.plot(*track[0], "o", color="black", markerfacecolor="white", label="start", zorder=3)
        panel.plot(*track[-1], "s", color="black", markersize=5, label="end", zorder=3)

    low, high = smoothed.min(axis=0), smoothed.max(axis=0)
    reach = MARGIN * max(np.max(high - low), 1e-3)
    near = observed[np.all((observed > low - reach) & (observed < high + reach), axis=1)]
    low, high = (extreme(np.vstack([smoothed, near]), axis=0) for extreme in (np.min, np.max))
    centre, half = (low + high) / 2, 0.53 * max(np.max(high - low), 1e-3)
    low, high = centre - half, centre + half
    panel.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    _graticule(panel, plane, low, high)
    _scale_bar(panel, low, 2 * half)

    beyond = np.sum(np.any(np.abs(observed - centre) > half, axis=1))
    name = literal(next(iter(animals)))[:40] if len(animals) == 1 else f"{len(animals)} animals"
    counts = f"{len(flagged)} fixes, {flagged.sum()} outliers"
    counts += f", {beyond} beyond the frame" if beyond else ""
    panel.set_title(f"{name}\n{counts}".strip(), fontsize="medium")


def _graticule(panel: Axes, plane: Any, low: np.ndarray, high: np.ndarray) -> None:
    grid = np.linspace(np.maximum(low, -FURTHEST_KM), np.minimum(high, FURTHEST_KM), 41)
    lon, lat = plane.degrees(np.stack(np.meshgrid(*grid.T), axis=-1).reshape(-1, 2))
    lon = plane.lon + (lon - plane.lon + 180) % 360 - 180
    lons, lats = (np.linspace(np.nanmin(values), np.nanmax(values), 361) for values in (lon, lat))
    # These steps divide 360, so the meridians are round numbers on both sides of the dateline.
    locator = MaxNLocator(6, steps=[1, 2, 3, 5, 6, 10])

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
    x, y = low + 0.04 * width
    panel.plot([x, x + length], [y, y], color="black", linewidth=2, solid_capstyle="butt")
    label = f"{length:g} km" if length >= 1 else f"{1000 * length:g} m"
    panel.text(x + length / 2, y + 0.01 * width, label, ha="center", va="bottom", fontsize="small")
