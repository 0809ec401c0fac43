"""Published series with no known wrong value, spikes to plant in them, and scores for breaks.

Every second series of each source is held out, and reported apart.
"""

import importlib
import json
from pathlib import Path

import numpy as np
import pandas as pd

# Of the Turing Change Point Dataset. The others have real outliers, pay days or seasons.
CLEAN = [
    *("brent_spot", "co2_canada", "children_per_woman", "gdp_iran", "global_co2", "nile"),
    *("homeruns", "ozone", "unemployment_nl", "shanghai_license", "usd_isk"),
]
LONGEST = 1000


def _statsmodels() -> dict[str, pd.Series]:
    def table(name: str) -> pd.DataFrame:
        return importlib.import_module(f"statsmodels.datasets.{name}").load_pandas().data

    macro, danish, fertility = table("macrodata"), table("danish_data"), table("fertility")
    births = fertility.set_index("Country Name").loc[:, "1960":"2011"]
    return {
        **{name: macro[name] for name in macro.columns[2:]},
        **{f"danish {name}": danish[name] for name in danish.columns},
        "German rate": table("interest_inflation")["R"],
        "sunspots": table("sunspots")["SUNACTIVITY"],
        "El Niño": table("elnino").iloc[:, 1:].stack(),
        "weekly CO2": table("co2")["co2"],
        **{f"births, {name}": births.loc[name] for name in ("Sweden", "China", "Japan", "Iceland")},
    }


def _arch() -> dict[str, pd.Series]:
    def table(name: str) -> pd.DataFrame:
        return importlib.import_module(f"arch.data.{name}").load()

    return {
        "core CPI": table("core_cpi")["CPILFESL"],
        "monthly Brent": table("crude")["Brent"],
        "monthly WTI": table("crude")["WTI"],
        "AAA yield": table("default")["AAA"],
        "BAA yield": table("default")["BAA"],
        "risk-free rate": table("frenchdata")["RF"],
        "market return": table("frenchdata")["Mkt-RF"],
        "S&P 500": table("sp500")["Close"],
        "NASDAQ": table("nasdaq")["Close"],
        "VIX": table("vix")["vix"],
        "S&P 500 volume": table("sp500")["Volume"],
        "daily WTI": table("wti")["DCOILWTICO"],
    }


def marked(folder: Path) -> dict[str, tuple[np.ndarray, list[list[int]]]]:
    """Each ``NAME.csv`` with a column ``y``, and the rows that ``breaks.json`` lists for it."""
    marks = json.loads((folder / "breaks.json").read_text())
    return {
        name: (pd.read_csv(folder / f"{name}.csv")["y"].to_numpy(float), rows)
        for name, rows in marks.items()
    }


def clean(folder: Path | None, held_out: bool) -> dict[str, np.ndarray]:
    """One half of the series, each cut to its last 1000 rows."""
    sources = [_statsmodels(), _arch()]
    if folder is not None:
        sources.insert(0, {name: marked(folder)[name][0] for name in CLEAN})
    return {
        name: np.asarray(y, float)[-LONGEST:]
        for source in sources
        for name, y in list(source.items())[held_out::2]
    }


def spiked(y: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """With 5% of rows moved by 8 to 16 times the root mean square step of the 21 rows around."""
    steps = pd.Series(y).diff() ** 2
    local = np.sqrt(steps.rolling(21, center=True, min_periods=5).mean()).to_numpy()
    places = 2 + np.flatnonzero((np.isfinite(y) & (local > 0))[2:-2])
    bad = np.isin(np.arange(len(y)), rng.choice(places, max(len(y) // 20, 1), replace=False))
    shifts = rng.choice([-1, 1], len(y)) * rng.uniform(8, 16, len(y)) * local
    return np.where(bad, y + shifts, y), bad


def _matched(marks: set[int], found: set[int]) -> int:
    left = set(found)
    for mark in sorted(marks):
        left -= set(
            sorted((r for r in left if abs(r - mark) <= 5), key=lambda r: abs(r - mark))[:1]
        )
    return len(found) - len(left)


def f1(found: np.ndarray, marks: list[list[int]]) -> float:
    """That of van den Burg and Williams: within 5 rows, with row 0 marked by everyone."""
    ours, theirs = {0, *found.tolist()}, [{0, *rows} for rows in marks]
    precision = _matched(set.union(*theirs), ours) / len(ours)
    recall = np.mean([_matched(rows, ours) / len(rows) for rows in theirs])
    return float(2 * precision * recall / (precision + recall))


def cover(found: np.ndarray, marks: list[list[int]], n: int) -> float:
    """How well the found segments overlap each person's, weighted by length."""

    def segments(rows: list[int]) -> tuple[np.ndarray, np.ndarray]:
        edges = np.unique([0, *rows, n])
        return edges[:-1], edges[1:]

    starts, ends = segments(found.tolist())
    scores = []
    for first, last in (tuple(edge[:, None] for edge in segments(rows)) for rows in marks):
        shared = np.maximum(np.minimum(last, ends) - np.maximum(first, starts), 0)
        overlap = shared / (last - first + ends - starts - shared)
        scores.append(np.sum((last - first)[:, 0] * overlap.max(axis=1)) / n)
    return float(np.mean(scores))
