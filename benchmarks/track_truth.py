"""Real tracks against what is known of them: GPS truth, hidden fixes, and raw distances.

Usage: python -m benchmarks.track_truth FOLDER [--maps FOLDER]

The folder holds two seals with Argos fixes and Fastloc truth (NOAA's Alaska Fisheries Science
Center, from wcUtils), masked boobies (track2KBA) and white-fronted geese (ExMove).
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import scorefilt_jax as sf
from benchmarks import track_data
from benchmarks.harness import print_table

SEALS = {"164825": "used for tuning", "164834": "held out"}
# Spikes are this share of fixes, and need these speeds in km/h.
SPIKE_SHARE, SPIKE_SPEEDS = 0.03, (160, 320)


def _first_of_every(table: pd.DataFrame, minutes: int) -> pd.Series:
    slots = pd.to_datetime(table["time"]).dt.floor(f"{minutes}min")
    return ~table[["id"]].assign(slot=slots).duplicated()


def _raw_km(animal: pd.DataFrame) -> float:
    return track_data.length(animal["lon"], animal["lat"])


def seals(folder: Path) -> None:
    rows = []
    for name, use in SEALS.items():
        table = pd.read_csv(folder / f"seal_{name}_with_truth.csv")
        row: list[object] = [f"{name}, {use}"]
        for robust in (True, False):
            fixes = sf.tracks.fit(table, robust=robust).fixes
            known = table["true_lon"].notna() & fixes["lon"].notna()
            distances, covered = track_data.misses(fixes[known], table[known])
            row += [float(np.sqrt(np.mean(distances**2))), f"{covered.mean():.0%}"]
        rows.append(row)
    header = ["seal", "error, km", "95% regions cover", "classical error", "classical cover"]
    print_table("Root mean square distance from the GPS truth", header, rows)


def boobies(folder: Path) -> None:
    whole, rows = pd.read_csv(folder / "boobies_15min.csv", dtype={"id": str}), []
    for minutes in (15, 30, 60, 120):
        table, rng = whole[_first_of_every(whole, minutes)], np.random.default_rng(minutes + 1)
        tracks, n = sf.tracks.fit(table), len(table)
        raw = table.groupby("id").apply(_raw_km)
        # One bird never leaves its nest, so its raw distance is all GPS error.
        kept = tracks.animals.set_index("id")["distance_km"] / raw[raw > 1]
        bad = rng.random(n) < SPIKE_SHARE
        metres = bad * rng.uniform(*SPIKE_SPEEDS, n) * minutes / 60 * 1000
        lon, lat, _ = track_data.GLOBE.fwd(
            table["lon"], table["lat"], rng.uniform(0, 360, n), metres
        )
        spiked = sf.tracks.fit(table.assign(lon=lon, lat=lat)).fixes
        found = spiked["outlier"][bad & (spiked["unused"] == "")].mean()
        shares = tracks.fixes["outlier"].mean(), kept.min(), found
        rows.append([minutes, len(tracks.fits), *(f"{share:.1%}" for share in shares)])
    header = ["minutes", "birds fitted", "flagged", "least distance kept", "spikes found"]
    print_table("Boobies", header, rows)


def geese(folder: Path) -> None:
    table = pd.read_csv(folder / "geese_hourly.csv", dtype={"id": str})
    seen = _first_of_every(table, 240)
    fixes = sf.tracks.fit(table.assign(visible=seen)).fixes
    hidden, truth = ~seen & fixes["lon"].notna(), table.add_prefix("true_")
    covered = track_data.misses(fixes[hidden], truth[hidden])[1].mean()
    moved = 1000 * fixes["shift_km"][seen & ~fixes["outlier"]].max()
    row = [int(fixes["outlier"].sum()), moved, f"{covered:.1%}"]
    print_table(
        "Geese, every 4 hours", ["flagged", "furthest move, m", "hidden fixes covered"], [row]
    )


def main(folder: Path, maps: Path | None = None) -> None:
    warnings.simplefilter("ignore", sf.robust.DoubtWarning)
    for part in (seals, boobies, geese):
        part(folder)
    for path in sorted(folder.glob("*.csv")) if maps else ():
        sf.plots.save(sf.plots.track_map(sf.tracks.fit(path)), maps / f"{path.stem}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--maps", type=Path)
    main(**vars(parser.parse_args()))
