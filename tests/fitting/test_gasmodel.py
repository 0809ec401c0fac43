"""Fits of real series against the optima and standard errors of the R package gasmodel."""

import json

import numpy as np
import pandas as pd
import pytest

import scorefilt_jax as sf
from scorefilt_jax import densities

# For each case: the model, the fixed parameters, and how many of gasmodel's state units make one
# of ours (its Student-t state is the log of the squared scale).
CASES = {
    "coal_gaps_exponential": ({"density": densities.Exponential()}, {"persistence": 1.0}, 1),
    "coal_poisson": ({"density": densities.Poisson()}, (), 1),
    "nile_normal_location": ({"density": densities.Normal("mean")}, (), 1),
    "ozone_gamma_missing": ({"density": densities.Gamma()}, (), 1),
    "seatbelts_negbin_offset": ({"density": densities.NegativeBinomial()}, (), 1),
    "seatbelts_negbin_regressors": (
        {"density": densities.NegativeBinomial(), "regressors": "inside"},
        (),
        1,
    ),
    "sp500_normal_volatility": ({"density": densities.Normal("variance", link="identity")}, (), 1),
    "sp500_t_volatility": ({"density": densities.StudentT("scale")}, (), 2),
}
STATIC = {"sigma2": "variance", "k": "shape", "nu": "df"}


def in_gasmodel_terms(values, spec, units):
    persistence = values.get("persistence", 1.0)
    factor = 1 if spec["regression"] == "separate" else 1 - persistence
    mapped = {
        "omega": units * values.get("mean", 0.0) * factor,
        "alpha": units**2 * persistence * values["learning_rate"],
        "phi": persistence,
        "mu": values.get("density.mean", values.get("density.location")),
        "delta": 1 / values.get("density.size", 1.0),
    }
    mapped |= {theirs: values.get(f"density.{ours}") for theirs, ours in STATIC.items()}
    for name in spec["regressors"]:
        mapped[f"beta_{name}"] = values[f"coefficients[{name}]"]
    return mapped


@pytest.mark.parametrize("name", CASES)
def test_reaches_the_optimum_with_no_starting_values(reference, name):
    case = json.loads((reference / "score-driven" / f"{name}.json").read_text())
    table = pd.read_csv(reference / "score-driven" / case["data_file"])
    spec, (arguments, fixed, units) = case["model"], CASES[name]
    initial = "long-run" if spec["f0"] is None else spec["f0"]
    model = sf.ScoreFilter(update=sf.Explicit(spec["scaling_power"]), initial=initial, **arguments)

    fit = sf.fit(
        model, table["y"], table[spec["regressors"]] if spec["regressors"] else None, fixed=fixed
    )

    best = (case["carry_forward"] or {}).get("best_log_likelihood", case["log_likelihood"])
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(best, abs=1e-4)
    if case["carry_forward"]:
        return
    estimates = np.concatenate([np.ravel(fit.parameters[n]) for n in sorted(fit.std_errors)])
    for key, expected in case["check"]["std_errors_exact_hessian"].items():
        if expected is not None:

            def mapped(vector, key=key):
                return in_gasmodel_terms(dict(zip(fit.labels, vector, strict=True)), spec, units)[
                    key
                ]

            steps = 1e-20j * np.eye(len(estimates))
            slope = np.array([mapped(estimates + step).imag for step in steps]) / 1e-20
            assert np.sqrt(slope @ fit.covariance @ slope) == pytest.approx(expected, rel=0.01), key
