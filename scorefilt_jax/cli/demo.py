"""``scorefilt demo``: both methods on the Nile's flow, simulated counts and a simulated track."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import scorefilt_jax as sf
from scorefilt_jax import densities, io, kalman, robust
from scorefilt_jax.cli import options
from scorefilt_jax.plots.figure import image_format, new_figure


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="PNG",
        help="where to draw the figure (default: scorefilt-demo.png, or the next free name)",
    )
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")


def _free_name() -> Path:
    path, number = Path("scorefilt-demo.png"), 1
    while path.exists():
        number += 1
        path = Path(f"scorefilt-demo-{number}.png")
    return path


def _counts(rng: np.random.Generator, n: int = 300) -> tuple[np.ndarray, np.ndarray]:
    """Poisson counts, and their mean: a slow wave with a sudden burst."""
    t = np.arange(n)
    mean = np.exp(1.5 + np.sin(t / 25) + 1.5 * (t >= 180) * np.exp(-np.abs(t - 180) / 20))
    return rng.poisson(mean), mean


def _track(rng: np.random.Generator, n: int = 200) -> tuple[np.ndarray, np.ndarray]:
    """A correlated random walk seen through noise, and the tenth of its rows that are shifted."""
    steps = np.zeros((n, 2))
    for t in range(1, n):
        steps[t] = 0.8 * steps[t - 1] + rng.normal(0, 0.1**0.5, 2)
    bad, angle = rng.permutation(n) < n // 10, rng.uniform(0, 2 * np.pi, n)
    shifts = 6 * bad[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    return steps.cumsum(axis=0) + rng.normal(0, 0.4**0.5, (n, 2)) + shifts, bad


def run(arguments: argparse.Namespace) -> None:
    path = arguments.plot or _free_name()
    io.check_outputs([path])
    image_format(path)
    rng = np.random.default_rng(1)
    (years, flow), (counts, mean), (track, bad) = io.nile(), _counts(rng), _track(rng)
    jobs: dict[str, tuple[Any, ...]] = {
        "Nile flow, score-driven": (sf.fit, sf.ScoreFilter(densities.BY_NAME["normal"]()), flow),
        "Simulated counts, score-driven": (
            sf.fit,
            sf.ScoreFilter(densities.BY_NAME["poisson"]()),
            counts,
        ),
        "Nile flow, robust": (robust.fit, kalman.LocalLevel(), flow),
        "Simulated track, robust": (robust.fit, kalman.DCRW(), track),
    }
    options.say("note", "the first run compiles four filters; later runs reuse them")
    fits = {}
    # Compiling takes nearly all of the time, and uses a core for each model.
    with ThreadPoolExecutor(len(jobs)) as pool:
        for title, job in [(title, pool.submit(*job)) for title, job in jobs.items()]:
            fits[title] = job.result()
            if not arguments.json:
                print(f"{title}\n\n{fits[title].summary()}\n", flush=True)
    level, rate, dam, walk = fits.values()

    figure, axes = new_figure(2, 2, size=(13, 8.5))
    sf.plots.filtered(level, years, "flow, 10⁸ m³", axes=[axes[0]])
    sf.plots.robust_fit(dam, times=years, names=["flow, 10⁸ m³"], axes=[axes[1]])
    axes[2].plot(mean, "--", color="black", linewidth=0.8, label="true mean")
    sf.plots.filtered(rate, label="count", axes=[axes[2]])
    sf.plots.robust_fit(walk, names=["east", "north"], axes=[axes[3]])
    for index, title in zip((0, 2, 1, 3), fits, strict=True):
        axes[index].title.set_text(title)
    sf.plots.save(figure, path)

    converged = all(fit.converged for fit in fits.values())
    if arguments.json:
        each = {
            t: {"log_likelihood": f.log_likelihood, "converged": f.converged}
            for t, f in fits.items()
        }
        total = sum(fit.log_likelihood for fit in fits.values())
        print(
            io.to_json(
                {"log_likelihood": total, "converged": converged, "fits": each, "plot": path}
            )
        )
    else:
        print(f"The Nile's level breaks in {', '.join(map(str, years[dam.breaks])) or 'no year'}.")
        found, false = np.sum(walk.outliers & bad), np.sum(walk.outliers & ~bad)
        print(f"Flagged: {found} of the track's {bad.sum()} shifted rows, and {false} of the rest.")
        print(f"The figure is in {path}")
    if not converged:
        raise ValueError("a fit did not converge")
