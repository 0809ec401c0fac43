"""Checking the series of an array together."""

import numpy as np
import pandas as pd
import pytest

import scorefilt_jax as sf
from scorefilt_jax._host import verbs
from scorefilt_jax._host.batch import Batch
from scorefilt_jax.fitting.preparation import Preparer

POISSON = sf.ScoreFilter(sf.densities.Poisson())
COUNTS = np.random.default_rng(0).poisson(3, (700, 100))


@pytest.mark.parametrize("fault", [None, -1, 0.5, np.inf, "constant", "missing"])
def test_an_array_is_checked_as_a_list_of_its_series_is(fault):
    ys = COUNTS.copy() if fault is None else COUNTS.astype(float)
    if isinstance(fault, str):
        ys[-1] = {"constant": 2, "missing": np.nan}[fault]
    elif fault:
        ys[-1, 7] = fault
    (together, record), (apart, _) = (Preparer(()).batch(POISSON, y, None) for y in (ys, list(ys)))
    assert together.errors == apart.errors
    assert list(together.errors) == ([699] if fault else [])
    np.testing.assert_array_equal(together.series[5].y, apart.series[5].y, strict=True)
    np.testing.assert_array_equal(record["y"], ys, strict=True)
    assert not np.shares_memory(record["y"][0], ys)


def test_a_users_own_check_sees_each_series():
    class FromZero(sf.densities.Poisson):
        def check_values(self, y):
            if y[0]:
                raise ValueError("y must start from zero")

    assert verbs.for_batch(POISSON, COUNTS, None)[0] is not verbs.prepare
    ys = np.array([[0, 1, 2, 3, 4], [1, 1, 2, 3, 4]])
    assert list(Preparer(()).batch(sf.ScoreFilter(FromZero()), ys, None)[0].errors) == [1]


def test_names_may_be_of_mixed_types():
    record = Preparer(()).batch(POISSON, {7203: COUNTS[0], "AAPL": COUNTS[1]}, None)[1]
    assert list(record["names"]) == [7203, "AAPL"]


def test_the_tables_of_a_batch_take_the_first_ones_order_of_columns():
    x = pd.DataFrame({"price": [1.0, 2.0], "tax": [3.0, 5.0]})
    batch = Batch.of(
        verbs.prepare, sf.kalman.Regression(), np.ones((2, 2)), [x, x[["tax", "price"]]]
    )
    np.testing.assert_array_equal(batch.series[1].x, x)
