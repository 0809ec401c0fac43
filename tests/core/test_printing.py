"""Models, densities and constraints print their values."""

import equinox as eqx
import jax
import numpy as np
import pytest

import scorefilt_jax as sf
from scorefilt_jax import constraints, densities

COUNTS = """ScoreFilter(
    density=NegativeBinomial(varying='mean', size=2.5),
    update=Implicit(scaling=0),
    mean=1.23457,
    persistence=[0.5, 0.25],
    learning_rate=0.1,
    lags=(1, 12),
)"""


def test_a_model_prints_its_numbers_and_only_the_options_that_were_set():
    density = densities.NegativeBinomial(size=2.5)
    assert repr(sf.ScoreFilter(density, None, 1.2345678, [0.5, 0.25], lags=(1, 12))) == COUNTS


@pytest.mark.parametrize(
    "text",
    [
        "LocalLevel(state_variance=0.5, observation_variance=2e-09)",
        "Interval(lower=-1, upper=0.5, closed=True)",
        "Normal(varying='variance', link='identity', mean=3)",
        "StudentT(varying=('location', 'scale'), link={'scale': 'softplus'}, df=4)",
    ],
)
def test_a_small_module_prints_as_the_call_that_built_it(text):
    assert repr(eval(text, vars(sf.kalman) | vars(constraints) | vars(densities))) == text


def test_stacked_traced_and_large_values_are_abbreviated():
    model, texts = sf.kalman.LocalLevel(1.0, 2.0), []
    few, many = (jax.tree.map(lambda a, n=n: np.arange(n) * np.asarray(a), model) for n in (3, 50))
    assert repr(few) == "LocalLevel(state_variance=[0, 1, 2], observation_variance=[0, 2, 4])"
    assert "observation_variance=<50: 0, 2, ..., 98>" in repr(many)
    jax.eval_shape(lambda model: texts.append(repr(model)), few)
    assert "state_variance=<traced float64[3]>" in texts[0]

    network = eqx.nn.MLP(3, "scalar", 6, 1, key=jax.random.key(0))
    adaptive = sf.ScoreFilter(densities.Normal(), learning_rate=network)
    assert "learning_rate=NetworkRate(module=<MLP of 31 weights>, base=0.1)" in repr(adaptive)


def test_every_family_prints_its_static_values():
    for name, family in densities.BY_NAME.items():
        needs_size = isinstance(family, type) and issubclass(family, densities.VectorDensity)
        density = family(3) if needs_size else family()
        assert all(f"{value}=" in repr(density) for value in density.values), name
