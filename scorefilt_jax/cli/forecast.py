"""``scorefilt forecast``: the rows after the data of a saved fit."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import scorefilt_jax as sf
from scorefilt_jax import io
from scorefilt_jax.cli import data, options, reports
from scorefilt_jax.fitting.correlations import CorrelationFit
from scorefilt_jax.io import chronology


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FIT", help="a fit written by --save or sf.save")
    parser.add_argument("--horizon", type=int, help="steps ahead (default: 1, or all of --future)")
    parser.add_argument("--level", type=float, default=0.9, help="of the interval (default: 0.9)")
    parser.add_argument(
        "--risk",
        type=float,
        metavar="LEVEL",
        help="add the value at risk and expected shortfall at this level, such as 0.01",
    )
    parser.add_argument("--tail", choices=["lower", "upper"], help="of --risk (default: lower)")
    parser.add_argument(
        "--cumulative", action="store_true", help="forecast the sum of the rows up to each step"
    )
    parser.add_argument("--parameter", metavar="NAME", help="forecast this moving parameter")
    parser.add_argument("--future", type=Path, metavar="FILE", help="a table of future regressors")
    parser.add_argument(
        "--regressors",
        type=options.names,
        metavar="NAMES",
        help="its columns, in the order of the fit's (default: the names that were saved)",
    )
    parser.add_argument(
        "--at-estimates", action="store_true", help="leave out the uncertainty of the parameters"
    )
    parser.add_argument("--paths", type=int, default=10_000, help="futures to simulate")
    parser.add_argument("--seed", type=int, default=0, help="of the simulation (default: 0)")
    options.add_outputs(parser, "the table", "a fan chart")
    options.add_reading(parser)
    data.add_times(parser)


def run(arguments: argparse.Namespace) -> None:
    reports.check_outputs(arguments)
    if arguments.future:
        io.check_outputs([arguments.out, arguments.plot], [arguments.future])
    loaded = sf.load(arguments.file)
    if isinstance(loaded, sf.Model):
        raise ValueError(f"{arguments.file} holds a model without its data; save a fit instead")
    if arguments.tail and arguments.risk is None:
        raise ValueError("--tail is for --risk")
    is_several = isinstance(loaded, dict)
    if arguments.id and not is_several:
        raise ValueError(f"--id is for fits that were made with it, but {arguments.file} holds one")
    if is_several and arguments.future and not arguments.id:
        raise ValueError("name the column of --future that tells the series apart, with --id")
    fits: dict[data.Id, Any]
    fits = {(str(name),): fit for name, fit in loaded.items()} if is_several else {(): loaded}
    columns = _future_columns(arguments, next(iter(fits.values())).x)
    wanted = [name for names in columns.values() for name in names]
    groups = data.read_groups(arguments, arguments.future, wanted) if columns else {}
    futures = {data.name_of(key): series for key, series in groups.items()}

    def report(key: data.Id, fit: Any) -> reports.Report:
        if not fit.converged:
            raise ValueError(f"the saved fit did not converge: {fit.message}")
        if not columns:
            return _report(arguments, fit, 1 if arguments.horizon is None else arguments.horizon)
        if (series := futures.get(data.name_of(key))) is None:
            raise ValueError(f"{arguments.future} has no rows for it")
        return _report(arguments, fit, *_future(arguments, series, columns, fit.x))

    reports.publish(arguments, reports.of_each(fits, report))


def _report(
    arguments: argparse.Namespace, fit: Any, horizon: int, future_x: Any = None
) -> reports.Report:
    forecast = sf.forecast(
        fit,
        horizon,
        future_x=future_x,
        level=arguments.level,
        paths=arguments.paths,
        parameter_uncertainty=not arguments.at_estimates,
        key=arguments.seed,
    )
    forecast = forecast.parameter(arguments.parameter) if arguments.parameter else forecast
    forecast = forecast.cumulative() if arguments.cumulative else forecast
    risk = arguments.risk, arguments.tail or "lower"
    table = forecast.table(*risk)
    labels = {table.index.name or "time": table.index.astype(str).to_numpy()}
    record = {
        "model": forecast.name,
        "log_likelihood": fit.log_likelihood,
        "converged": fit.converged,
        "level": forecast.level,
        "index": table.index if table.index.dtype.kind in "iuf" else table.index.astype(str),
        **{n: np.asarray(getattr(forecast, n)) for n in ("mean", "median", "lower", "upper")},
        "notes": forecast.notes,
    }
    record |= {name: table[name].to_numpy() for name in ("quantile", "expectile") if name in table}
    if isinstance(fit, CorrelationFit) and arguments.json:
        count, matrices = len(fit.assets), fit.forecast_covariances(horizon).to_numpy()
        matrices = matrices.cumsum(axis=0) if arguments.cumulative else matrices
        record |= {"assets": fit.assets, "covariances": matrices.reshape(-1, count, count)}
    if arguments.risk is not None:
        record |= dict(zip(("risk", "tail"), risk, strict=True))
        for name in ("value_at_risk", "expected_shortfall"):
            record[name] = np.asarray(getattr(forecast, name)(*risk))
    return reports.Report(
        record,
        lambda: forecast.summary(*risk),
        lambda: labels | dict(table),
        lambda: sf.plots.fan(forecast),
    )


def _future_columns(arguments: argparse.Namespace, past: Any) -> dict[str, list[str]]:
    """The columns of ``--future`` that continue each part of the fit's inputs."""
    if past is None:
        if arguments.future or arguments.regressors:
            raise ValueError("the fit has no regressors, so it takes no --future or --regressors")
        return {}
    parts = past if isinstance(past, dict) else {"regressors": past}
    columns = {key: _columns(key, rows, arguments.regressors) for key, rows in parts.items()}
    if not arguments.future:
        wanted = [name for names in columns.values() for name in names]
        listing = f" ({', '.join(wanted)})" if wanted else ""
        raise ValueError(f"the fit has regressors{listing}; give their future values with --future")
    if not all(columns.values()):
        raise ValueError("the fit's regressors were saved without names; list them in --regressors")
    return columns


def _future(
    arguments: argparse.Namespace, series: io.Series, columns: dict[str, list[str]], past: Any
) -> tuple[int, Any]:
    """The horizon and the future inputs, with the dates of their file if it has any."""
    parts = past if isinstance(past, dict) else {"regressors": past}
    if (order := chronology.order_of(series)) is not None:
        series = chronology.taken(series, order)
    horizon = len(series.values) if arguments.horizon is None else arguments.horizon
    if horizon > len(series.values):
        raise ValueError(
            f"{arguments.future} has {len(series.values)} rows, but --horizon is {horizon}"
        )
    used = np.arange(len(series.values)) < horizon
    for name, rows in zip(series.names, series.values.T, strict=True):
        series.table.refuse(np.isnan(rows) & used, name, "is missing; a forecast needs every input")
    index = None
    if series.times.dtype.kind == "M":
        index = pd.Index(series.times[used], name=next(iter(series.labels)))
    values = np.hsplit(series.values[used], np.cumsum(list(map(len, columns.values())))[:-1])
    # The names have been matched here, so each part takes those of the fit.
    inputs = {
        key: _labelled(rows, index, parts[key]) for key, rows in zip(columns, values, strict=True)
    }
    return horizon, inputs if isinstance(past, dict) else inputs["regressors"]


def _labelled(rows: np.ndarray, index: Any, past: Any) -> pd.DataFrame:
    names = getattr(past, "columns", ())
    return pd.DataFrame(rows, index, names if len(names) == rows.shape[1] else None)


def _columns(key: str, past: Any, given: list[str] | None) -> list[str]:
    """The names for one part; none if they were not saved."""
    if key == "regressors" and given:
        return given
    if isinstance(past, pd.DataFrame):
        return list(map(str, past.columns))
    if getattr(past, "name", None) is not None:
        return [str(past.name)]
    return [] if key == "regressors" else [key]
