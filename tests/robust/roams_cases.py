"""The stored fits of the R package roams."""

import json

import numpy as np
import pandas as pd

from scorefilt_jax.kalman import DCRW

NAMES = ["cluster_n100", "fixed_n200", "gaps_partial_n150", "polar_bear_daily"]


def load(reference, name):
    """The stored results, the rows to fit and the test rows."""
    table = pd.read_csv(reference / "robust" / f"{name}.csv")
    train, test = (
        table[table.split == part][["y1", "y2"]].to_numpy() for part in ("train", "test")
    )
    return json.loads((reference / "robust" / f"{name}.json").read_text()), train, test


def padded(y, n):
    """Missing rows at the end change no fit, and let series share compiled code."""
    return np.pad(y, ((0, n - len(y)), (0, 0)), constant_values=np.nan)


def walk(values, mean, spread=0.0):
    variances = [[values[f"{letter}{axis}"] for axis in "12"] for letter in "qr"]
    return DCRW(values["phi"], *variances, mean, spread * np.eye(4))


def flat(model):
    return np.hstack(list(model.parameters().values()))
