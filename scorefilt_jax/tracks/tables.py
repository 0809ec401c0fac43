"""Fits in the plane, as tables in degrees."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtri

from scorefilt_jax.io.table import TEXT
from scorefilt_jax.kalman import CTCRW
from scorefilt_jax.robust import RobustFit
from scorefilt_jax.tracks.analysis import Posterior, regular_times
from scorefilt_jax.tracks.animal import Animal
from scorefilt_jax.tracks.between import Positions
from scorefilt_jax.tracks.fixes import Fixes
from scorefilt_jax.tracks.plane import kilometres, wrap
from scorefilt_jax.tracks.result import Tracks
from scorefilt_jax.tracks.smoothing import Smoothed

POSITION = ["lon", "lat", "sd_east_km", "sd_north_km", "correlation", "radius95_km"]
EVIDENCE = ["residual_east_km", "residual_north_km", "residual_sd", "suspicion", "activity"]


def tabulate(
    fixes: Fixes,
    fitted: dict[str, tuple[Animal, Smoothed]],
    failures: dict[str, str],
    step: np.timedelta64 | None,
    roles: dict[str, str],
    index: Any,
) -> Tracks:
    """Gather the results: a row per input row, a row per animal, and the regular positions."""
    n = len(fixes.time)
    usable = fixes.lon[fixes.unused == ""]
    west = 0.0 if usable.max() > 180 and usable.min() >= 0 else -180.0
    positions, outlier = np.full((n, len(POSITION)), np.nan), np.zeros(n, dtype=bool)
    unused, evidence = fixes.unused.copy(), np.full((n, len(EVIDENCE)), np.nan)
    groups = fixes.rows_by_animal()
    for name, why in failures.items():
        unused[groups[name][unused[groups[name]] == ""]] = f"animal not fitted: {why}"
    for name, (animal, smoothed) in fitted.items():
        fit, held = smoothed.fit, smoothed.places >= 0
        rows, places = animal.rows[held], smoothed.places[held]
        unused[animal.rows[~held]] = "another fix stands for its time step"
        outlier[rows] = fit.outliers[places]
        positions[rows] = _on_the_globe(animal, smoothed.course.at_rows, west)[places]
        evidence[rows] = _evidence(animal, fit, held, places)
        others = np.setdiff1d(groups[name], rows)
        others = others[
            (fixes.time[others] >= animal.time[0]) & (fixes.time[others] <= animal.time[-1])
        ]
        if len(others):
            positions[others] = _on_the_globe(animal, smoothed.course.at(fixes.time[others]), west)

    given = fixes.given_time
    table = pd.DataFrame(positions, columns=POSITION, index=index)
    table.insert(0, "id", fixes.animal)
    table.insert(
        1, "time", given.astype(object) if getattr(given, "dtype", None) == TEXT else given
    )
    table.insert(4, "outlier", outlier)
    table.insert(5, "shift_km", kilometres(fixes.lon, fixes.lat, *positions[:, :2].T))
    table = table.assign(observed_lon=fixes.lon, observed_lat=fixes.lat, unused=unused)
    table[EVIDENCE] = evidence
    summaries = [
        {"id": name, "fixes": len(rows), "used": int(np.sum(unused[rows] == ""))}
        | {"outliers": int(outlier[rows].sum()), "converged": name in fitted}
        | {"status": failures.get(name, "converged"), "doubt": "", "at_bounds": ""}
        | (_facts(*fitted[name], table.iloc[fitted[name][0].rows]) if name in fitted else {})
        for name, rows in groups.items()
        if name in fitted or name in failures
    ]
    regular = None
    if step is not None:
        pieces = [_regular(name, *pair, step, west) for name, pair in fitted.items()]
        regular = pd.concat(pieces, ignore_index=True)
    fits = {name: smoothed.fit for name, (_, smoothed) in fitted.items()}
    return Tracks(
        fixes.beside(table),
        pd.DataFrame(summaries),
        regular,
        fits,
        roles,
        fixes.time,
        Posterior(fitted, step, west),
    )


def _evidence(animal: Animal, fit: RobustFit, held: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The ``EVIDENCE`` columns of the fixes that are ``held`` at these places of the fit."""
    back = np.linalg.inv(animal.plane.compass(*animal.plane.degrees(fit.fitted[places])))
    residuals = np.einsum("nij,nj->ni", back, animal.y[held] - fit.fitted[places])
    activity = fit.state_scale if fit.x is None else np.sqrt(fit.x["mobility"])
    return np.column_stack(
        [residuals, *(rows[places] for rows in (fit.distances, fit.suspicion, activity))]
    )


def _on_the_globe(animal: Animal, found: Positions, west: float) -> np.ndarray:
    """The ``POSITION`` columns, with the uncertainty turned to the local east and north."""
    lon, lat = animal.plane.degrees(found[0])
    back = np.linalg.inv(animal.plane.compass(lon, lat))
    covariance = back @ found[1] @ back.swapaxes(1, 2)
    east, north, both = covariance[:, 0, 0], covariance[:, 1, 1], covariance[:, 0, 1]
    largest = (east + north) / 2 + np.hypot((east - north) / 2, both)
    spreads = np.sqrt(east), np.sqrt(north), both / np.sqrt(east * north)
    return np.column_stack([wrap(lon, west), lat, *spreads, np.sqrt(chdtri(2, 0.05) * largest)])


def _regular(
    name: str, animal: Animal, smoothed: Smoothed, step: np.timedelta64, west: float
) -> pd.DataFrame:
    times = regular_times(animal, step)
    table = pd.DataFrame(_on_the_globe(animal, smoothed.course.at(times), west), columns=POSITION)
    table.insert(0, "id", name)
    table.insert(1, "time", pd.to_datetime(times, utc=True))
    return table


def _facts(animal: Animal, smoothed: Smoothed, rows: pd.DataFrame) -> dict[str, Any]:
    fit, lon, lat = smoothed.fit, rows["lon"].to_numpy(), rows["lat"].to_numpy()
    facts = {
        "first": pd.Timestamp(animal.time[0], tz="UTC"),
        "last": pd.Timestamp(animal.time[-1], tz="UTC"),
        "distance_km": np.nansum(kilometres(lon[:-1], lat[:-1], lon[1:], lat[1:])),
        "median_radius95_km": rows["radius95_km"].median(),
        "log_likelihood": fit.log_likelihood,
        "doubt": smoothed.doubt,
        "at_bounds": ", ".join(smoothed.at_bounds),
    }
    if not isinstance(fit.model, CTCRW):
        return facts | {"persistence": float(fit.model.persistence)}
    factors = np.sqrt(np.asarray(fit.model.observation_variance))
    return (
        facts
        | {"movement": "steady" if np.all(fit.x["mobility"] == 1) else "bouts"}
        | {"timescale_h": float(fit.model.timescale)}
        | {
            f"error_factor_{name.replace(' ', '_')}": factor
            for name, factor in zip(sorted(animal.parts), factors, strict=True)
        }
    )
