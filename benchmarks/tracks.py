"""Accuracy, start-up time and memory of the track command.

    python -m benchmarks.tracks [simulated] [held-out] [cold] [large] [--real FOLDER]

The real files are the polar bear of Auger-Méthé and Derocher (Dryad, doi:10.5061/dryad.4qrfj6q96)
and the bearded seal EB2011_3000 of NOAA's Alaska Fisheries Science Center (R package crawl).
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import scorefilt_jax as sf
from benchmarks import track_data
from benchmarks.harness import peak_megabytes, print_table
from scorefilt_jax.tracks.plane import kilometres

REAL = Path(__file__).resolve().parents[2] / "shared" / "reference" / "robust"
BEAR, SEAL = "raw_polar_bear_argos.csv", "bearded_seal_argos_ellipses.csv"
DESIGNS = {
    "Argos, 10% shifted 30-100 km": track_data.argos,
    "Argos, 10% shifted 10-30 km": partial(track_data.argos, shift_km=(10, 30)),
    "Argos, 25% shifted 30-100 km": partial(track_data.argos, share=0.25),
    "Argos, clean": partial(track_data.argos, share=0),
    "Argos without its classes": lambda seed: track_data.argos(seed).drop(columns="lc"),
    "GPS without its errors": lambda seed: track_data.gps(seed).drop(columns="error"),
    "GPS, 10% shifted 0.2-1 km": track_data.gps,
    "GPS in bouts, 3% shifted 1-5 km": partial(track_data.gps, share=0.03, movement="bouts"),
    "GPS on trips, 3% shifted 10-30 km": partial(track_data.gps, share=0.03, movement="trips"),
}
TOP_SPEED_KM_H = 18.0  # 5 m/s, aniMotum's default
FOLDS = 5


def _true_distance(animal: pd.DataFrame) -> float:
    return track_data.length(animal["true_lon"], animal["true_lat"])


def simulated(animals: int = 10) -> None:
    """The oracle is the classical fit that is told which fixes are bad."""
    rows = []
    for name, design in DESIGNS.items():
        table = pd.concat([design(seed).assign(id=seed) for seed in range(animals)])
        bad, ours = table["bad"].to_numpy(), sf.tracks.fit(table)
        oracle = sf.tracks.fit(table.assign(visible=~bad), robust=False)
        classical = sf.tracks.fit(table, robust=False)
        misses = [track_data.misses(fit.fixes, table) for fit in (ours, oracle, classical)]
        # The oracle gives no position before its first good fix or after its last.
        shared = ~np.isnan(misses[1][0])
        errors = [np.sqrt(np.mean(distances[shared] ** 2)) for distances, _ in misses]
        flags = ours.fixes["outlier"].to_numpy()
        shares = misses[0][1], flags[bad] if bad.any() else [np.nan], flags[~bad]
        travel, true = ours.travel(count=99), table.groupby("id").apply(_true_distance).to_numpy()
        held = (travel["distance_lower_km"] < true) & (true < travel["distance_upper_km"])
        rows.append(
            [name, errors[0], errors[0] / errors[1], errors[2] / errors[1]]
            + [f"{np.mean(share):.1%}".replace("nan%", "-") for share in (*shares, held)]
        )
    header = [
        "design",
        "error, km",
        "over the oracle's",
        "classical / oracle's",
        "95% regions cover",
    ]
    title = f"Simulated tracks: {animals} animals of 500 fixes for each design"
    print_table(title, [*header, "outliers found", "good fixes flagged", "distances held"], rows)


def too_fast(hours: np.ndarray, lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """McConnell's filter: drop the fastest fix until none is too fast for its four neighbours."""
    kept = np.arange(len(hours))
    while True:
        squares = np.zeros(len(kept))
        for lag in (1, 2):
            a, b = kept[:-lag], kept[lag:]
            speeds = kilometres(lon[a], lat[a], lon[b], lat[b]) / np.maximum(
                hours[b] - hours[a], 1 / 60
            )
            squares += np.pad(speeds**2, (lag, 0)) + np.pad(speeds**2, (0, lag))
        around = np.lib.stride_tricks.sliding_window_view(np.pad(squares, 2), 5).max(axis=1)
        worst = (squares == around) & (squares > 4 * TOP_SPEED_KM_H**2)
        if not worst.any():
            return ~np.isin(np.arange(len(hours)), kept)
        kept = kept[~worst]


def held_out(folder: Path) -> None:
    """Each fifth of the distinct times is hidden in turn, and predicted from the rest."""
    rows = []
    for name, file in (("polar bear", BEAR), ("bearded seal", SEAL)):
        table, whole = pd.read_csv(folder / file), sf.tracks.fit(folder / file)
        hours = (whole.times - whole.times[0]) / np.timedelta64(1, "h")
        lon, lat = whole.fixes[["observed_lon", "observed_lat"]].to_numpy().T
        fold = np.unique(hours, return_inverse=True)[1] % FOLDS
        good = table[whole.columns["quality"]].astype(str).isin(["1", "2", "3"]).to_numpy()
        for method in ("robust", "classical", "speed filter, then classical"):
            distances, dropped = np.full(len(table), np.nan), []
            for held in (fold == k for k in range(FOLDS)):
                visible = ~held
                if method.startswith("speed"):
                    visible[~held] = ~too_fast(hours[~held], lon[~held], lat[~held])
                fixes = sf.tracks.fit(
                    table.assign(visible=visible), robust=method == "robust"
                ).fixes
                distances[held] = fixes["shift_km"][held]
                dropped.append(np.mean((fixes["outlier"] | ~visible)[~held]))
            medians = np.nanmedian(distances), np.nanmedian(distances[good])
            rows.append([name, method, *map(float, medians), f"{np.mean(dropped):.1%}"])
    header = ["animal", "fit", "all fixes, km", "classes 1-3, km", "fixes dropped"]
    print_table("Median distance to held-out fixes", header, rows)


def process_seconds(arguments: Sequence[object], cache: str) -> list[float]:
    """The wall-clock and CPU seconds of a whole ``scorefilt`` process."""

    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    settings = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    start, used = time.perf_counter(), cpu()
    command = [sys.executable, "-m", "scorefilt_jax.cli", *map(str, arguments)]
    subprocess.run(
        command, env=settings | {"XDG_CACHE_HOME": cache}, check=True, stdout=subprocess.PIPE
    )
    return [time.perf_counter() - start, cpu() - used]


def cold(folder: Path) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        counts, track = Path(scratch, "counts.csv"), folder / BEAR
        rates = np.exp(1 + np.sin(np.arange(5000) / 40))
        sf.io.write_csv(counts, {"y": np.random.default_rng(0).poisson(rates)})
        if not track.exists():
            track = Path(scratch, "simulated.csv")
            sf.io.write_csv(track, track_data.argos(0, 1919))
        for name, arguments in {
            "fit, 5000 counts": ["fit", counts, "--column", "y", "--density", "poisson"],
            f"track, 1919 fixes ({track.name})": [
                "track",
                track,
                "--out",
                Path(scratch, "out.csv"),
            ],
        }.items():
            first, second = (process_seconds(arguments, scratch) for _ in range(2))
            rows.append([name, *first, *second])
    header = ["command", "first run, s", "its CPU s", "second run, s", "its CPU s"]
    print_table("Whole processes, from an empty compilation cache", header, rows)


def large(animals: int = 100, n: int = 10_000) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "animals.csv")
        table = pd.concat(track_data.argos(seed, n).assign(id=seed) for seed in range(animals))
        sf.io.write_csv(path, table)
        arguments = ["track", str(path), "--out", str(Path(scratch, "out.csv")), "--progress"]
        start = time.perf_counter()
        peak = peak_megabytes(f"from scorefilt_jax.cli import main\nassert main({arguments}) == 0")
        row = [animals, n, time.perf_counter() - start, round(peak)]
    print_table("Many animals, from file to file", ["animals", "fixes each", "s", "peak MB"], [row])


def main(parts: Sequence[str] = (), folder: Path = REAL) -> None:
    jobs = {"simulated": simulated, "held-out": partial(held_out, folder)}
    jobs |= {"cold": partial(cold, folder), "large": large}
    for part in parts or jobs:
        if part == "held-out" and not (folder / BEAR).exists():
            print(f"\nNo held-out table: {BEAR} and {SEAL} are not in {folder}")
        else:
            jobs[part]()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--real", type=Path, default=REAL)
    given = parser.parse_args()
    main(given.parts, given.real)
