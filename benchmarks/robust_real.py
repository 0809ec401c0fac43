"""The default robust fit on published series: what it flags, finds, forecasts and calls a break.

Usage: python -m benchmarks.robust_real [--marked FOLDER] [--plots FOLDER] [flags] [forecasts]

The marked folder holds fifteen series of the Turing Change Point Dataset as NAME.csv, with the rows
that people marked in breaks.json, and that study's scores in published_scores.csv.
"""

import argparse
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import scorefilt_jax as sf
from benchmarks import real_series
from benchmarks.harness import print_table

MODELS = {"level": sf.kalman.LocalLevel(), "trend": sf.kalman.LocalLinearTrend()}
HALVES = {"used for tuning": False, "held out": True}
# Forecasts need a fit for each row, so they use only so many of a series' last rows.
FORECAST_ROWS = 240


def _with_spikes(series: dict[str, np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    pairs = [real_series.spiked(y, np.random.default_rng(i)) for i, y in enumerate(series.values())]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def flags(marked: Path | None, plots: Path | None) -> None:
    rows = []
    for (half, held_out), (name, model) in itertools.product(HALVES.items(), MODELS.items()):
        series = real_series.clean(marked, held_out)
        (spiked, bad), fits = _with_spikes(series), sf.robust.fit_many(model, series)
        shares, again = [fit.outliers.mean() for fit in fits], sf.robust.fit_many(model, spiked)
        found, others = (
            np.mean([fit.outliers[b == wanted].mean() for fit, b in zip(again, bad, strict=True)])
            for wanted in (True, False)
        )
        failed = int(np.sum(~fits.converged) + np.sum(~again.converged))
        figures = [f"{share:.1%}" for share in (np.mean(shares), max(shares), found, others)]
        rows.append([f"{len(series)} {half}", name, *figures, failed])
        for title, fit in zip(series, fits, strict=True) if plots else ():
            sf.plots.save(sf.plots.robust_fit(fit, names=[title]), plots / f"{name} {title}.png")
    header = ["series", "model", "flagged", "most in one", "spikes found", "other rows flagged"]
    print_table("Flags", [*header, "failed"], rows)


def _forecast_error(model: sf.Model, given: np.ndarray, y: np.ndarray, robust: bool) -> float:
    first = len(y) - len(y) // 3
    rolled = sf.forecasting.rolling(model, given, window=first, expanding=True, robust=robust)
    return float(np.nanmean(np.abs(rolled.predictive.quantile(0.5) - y[first:])))


def forecasts(marked: Path | None) -> None:
    rows = []
    for (half, held_out), (name, model) in itertools.product(HALVES.items(), MODELS.items()):
        series = {k: y[-FORECAST_ROWS:] for k, y in real_series.clean(marked, held_out).items()}
        row: list[object] = [half, name]
        for given in (series.values(), _with_spikes(series)[0]):
            ratios = [
                _forecast_error(model, z, y, True) / _forecast_error(model, z, y, False)
                for z, y in zip(given, series.values(), strict=True)
            ]
            row += [f"{np.mean(ratios):.2f}", f"{max(ratios):.2f}"]
        rows.append(row)
    header = ["series", "model", "untouched, mean", "worst", "with spikes, mean", "worst"]
    print_table("One-step error over the last third, over the classical fit's", header, rows)


def breaks(marked: Path) -> None:
    scores = pd.read_csv(marked / "published_scores.csv", index_col=0)
    for name, (y, marks) in real_series.marked(marked).items():
        found = np.flatnonzero(sf.robust.fit(MODELS["level"], y).breaks)
        scores.loc[name, "f1"] = real_series.f1(found, marks)
        scores.loc[name, "cover"] = real_series.cover(found, marks, len(y))
    held_out = scores.index.isin([*real_series.CLEAN[1::2], "businv", "seatbelts"])
    columns = ["f1", "f1_binseg", "cover", "cover_binseg"]
    parts = {"all": scores, "used for tuning": scores[~held_out], "held out": scores[held_out]}
    rows = [[f"{len(part)} {name}", *part[columns].mean()] for name, part in parts.items()]
    print_table("Breaks", ["series", "F1", "binary segmentation", "cover", "the same"], rows)


def main(parts: Sequence[str] = (), marked: Path | None = None, plots: Path | None = None) -> None:
    warnings.simplefilter("ignore", sf.robust.DoubtWarning)
    if "flags" in parts or not parts:
        flags(marked, plots)
        if marked is not None:
            breaks(marked)
    if "forecasts" in parts or not parts:
        forecasts(marked)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--marked", type=Path)
    parser.add_argument("--plots", type=Path)
    main(**vars(parser.parse_args()))
