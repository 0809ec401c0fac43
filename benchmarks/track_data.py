"""Simulated tracking exports with known true positions, made without the package's own model."""

import numpy as np
import pandas as pd
import pyproj

GLOBE = pyproj.Geod(ellps="WGS84")
CLASSES = np.array(list("3210AB"))
CLASS_SHARES = [0.08, 0.10, 0.14, 0.08, 0.25, 0.35]
# Deliberately not the ratios that the fit starts from.
CLASS_KM = np.array([0.25, 0.45, 1.0, 3.0, 2.5, 6.0])


def walk(
    rng: np.random.Generator, hours: np.ndarray, timescale: float, variance: np.ndarray
) -> np.ndarray:
    """Positions (n, 2) of a CTCRW with the given gaps and a velocity variance for each."""
    u = np.maximum(hours / timescale, 1e-3)
    kept = np.exp(-u)
    own = variance * (1 - kept**2)
    shared = variance * timescale * (1 - kept) ** 2
    whole = variance * timescale**2 * (2 * u - 3 + 4 * kept - kept**2)
    kicks = np.sqrt(own)[:, None] * rng.normal(size=(len(u), 2))
    rest = np.sqrt(whole - shared**2 / own)[:, None] * rng.normal(size=(len(u), 2))
    velocity, before = np.sqrt(variance[0]) * rng.normal(size=2), np.empty_like(kicks)
    for t, kick in enumerate(kicks):
        before[t], velocity = velocity, kept[t] * velocity + kick
    moves = (timescale * (1 - kept))[:, None] * before + (shared / own)[:, None] * kicks + rest
    return np.cumsum((hours > 0)[:, None] * moves, axis=0)


def export(
    rng: np.random.Generator,
    hours: np.ndarray,
    truth: np.ndarray,
    spread: np.ndarray,
    shifts: np.ndarray,
    origin: tuple[float, float],
) -> pd.DataFrame:
    """A table of fixes round ``origin``, with the columns true_lon, true_lat and bad."""
    n = len(hours)

    def moved(lon: np.ndarray, lat: np.ndarray, km: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return GLOBE.fwd(lon, lat, np.degrees(np.arctan2(*km.T)), 1000 * np.hypot(*km.T))[:2]

    true_lon, true_lat = moved(np.full(n, origin[0]), np.full(n, origin[1]), truth)
    angle = rng.uniform(0, 2 * np.pi, n)
    errors = spread[:, None] * rng.normal(size=(n, 2))
    lon, lat = moved(true_lon, true_lat, errors + (shifts * [np.cos(angle), np.sin(angle)]).T)
    time = pd.Timestamp("2024-01-13") + pd.to_timedelta(np.round(3600 * hours).cumsum(), "s")
    return pd.DataFrame({"time": time, "lon": lon, "lat": lat}).assign(
        true_lon=true_lon, true_lat=true_lat, bad=shifts > 0
    )


def argos(
    seed: int,
    n: int = 500,
    share: float = 0.1,
    shift_km: tuple[float, float] = (30.0, 100.0),
    origin: tuple[float, float] = (-150.0, 60.0),
) -> pd.DataFrame:
    """A seal-like track: irregular times, errors by Argos class, and a ``share`` of outliers."""
    rng = np.random.default_rng(seed)
    hours = np.round(3600 * rng.exponential(np.where(rng.random(n) < 0.1, 10.0, 1.2))) / 3600
    classes = rng.choice(6, n, p=CLASS_SHARES)
    shifts = (rng.random(n) < share) * rng.uniform(*shift_km, n)
    truth = walk(rng, hours, 6.0, np.ones(n))
    return export(rng, hours, truth, CLASS_KM[classes], shifts, origin).assign(lc=CLASSES[classes])


def gps(seed: int, n: int = 500, share: float = 0.1, movement: str = "steady") -> pd.DataFrame:
    """A bird-like track with a stated error for each fix.

    It moves in a ``"steady"`` way, in ``"bouts"`` of rest, foraging and flight, or on ``"trips"``
    from a nest where it spends most of its time.
    """
    rng = np.random.default_rng(seed)
    hours = np.round(rng.uniform(200, 400, n)) / 3600
    truth = walk(rng, hours, 0.3, np.full(n, 0.5))
    if movement == "bouts":
        states = rng.choice(3, n)
        lengths = rng.geometric(np.array([0.04, 0.08, 0.4])[states])
        truth = walk(rng, hours, 0.06, np.repeat(np.array([0.005, 0.25, 10])[states], lengths)[:n])
    elif movement == "trips":
        truth = np.zeros((n, 2))
        for start in range(40, n - 25, 80):
            away = walk(rng, hours[start : start + 25], 0.5, np.full(25, 25.0))
            truth[start : start + 25] = away - np.linspace(0, 1, 25)[:, None] * away[-1]
    spread = np.exp(rng.normal(-4.3, 0.5, n))
    sizes = {"steady": (0.2, 1.0), "bouts": (1.0, 5.0), "trips": (10.0, 30.0)}[movement]
    shifts = (rng.random(n) < share) * rng.uniform(*sizes, n)
    return export(rng, hours, truth, spread, shifts, (6.6, 53.0)).assign(error=1000 * spread)


def misses(fixes: pd.DataFrame, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """How far each smoothed position is from the true one, and whether its 95% region holds it."""
    ends = fixes["lon"], fixes["lat"], table["true_lon"], table["true_lat"]
    bearing, _, metres = GLOBE.inv(*(column.to_numpy() for column in ends))
    east = metres / 1000 * np.sin(np.radians(bearing)) / fixes["sd_east_km"].to_numpy()
    north = metres / 1000 * np.cos(np.radians(bearing)) / fixes["sd_north_km"].to_numpy()
    rho = fixes["correlation"].to_numpy()
    return metres / 1000, (east**2 - 2 * rho * east * north + north**2) / (1 - rho**2) < 5.991


def length(lon: pd.Series, lat: pd.Series) -> float:
    """In kilometres, along straight lines."""
    return GLOBE.line_length(lon, lat) / 1000
