"""One-day forecasts of implicit filters against GARCH, GJR and EGARCH, over rolling windows."""

import numpy as np

import scorefilt_jax as sf
from benchmarks.harness import print_table
from benchmarks.series import index_returns

BENCHMARK, LEVEL, REFIT_EVERY = "GJR, t", 0.01, 50
MODELS = {
    "GARCH, normal": sf.volatility.GARCH(),
    "GARCH, t": sf.volatility.GARCH("t"),
    BENCHMARK: sf.volatility.GARCH("t", leverage=True),
    "GJR, skewed t": sf.volatility.GARCH("skew-t", leverage=True),
    "EGARCH, t, leverage": sf.volatility.EGARCH("t", leverage=True),
    "implicit t": sf.ScoreFilter(sf.densities.StudentT()),
    "implicit t, leverage": sf.ScoreFilter(sf.densities.StudentT(), leverage=True),
    "implicit skewed t, leverage": sf.ScoreFilter(sf.densities.HansenSkewT(), leverage=True),
}


def markets() -> dict[str, np.ndarray]:
    from arch.data import wti

    oil = 100 * np.diff(np.log(wti.load()["DCOILWTICO"].dropna().to_numpy()))
    return dict(zip(("S&P 500", "NASDAQ", "oil"), [*index_returns(), oil[-5000:]], strict=True))


def against(losses: np.ndarray, others: np.ndarray, figure: str) -> str:
    return figure + "*" * bool(sf.forecasting.diebold_mariano(losses, others).p_value < 0.05)


def cells(y: np.ndarray, window: int) -> list[str]:
    losses = {}
    for name, model in MODELS.items():
        rows = sf.forecasting.rolling(model, y, window=window, refit_every=REFIT_EVERY).predictive
        losses[name] = np.asarray(rows.quantile_loss(LEVEL)), np.asarray(rows.log_score())
    tail, whole = losses[BENCHMARK]
    return [
        f"{tail.mean():.4f}, {whole.mean():.3f}"
        if name == BENCHMARK
        else against(quantile, tail, f"{quantile.mean() / tail.mean():.2f}")
        + against(score, whole, f", {100 * (score.mean() - whole.mean()):+.1f}")
        for name, (quantile, score) in losses.items()
    ]


def main() -> None:
    cases = {f"{name}, {n}": (y, n) for name, y in markets().items() for n in (250, 1000)}
    columns = [cells(*case) for case in cases.values()]
    title = f"1% quantile loss over that of {BENCHMARK}, and excess log score per 100 days"
    print_table(title, ["model", *cases], list(zip(MODELS, *columns, strict=True)))


if __name__ == "__main__":
    main()
