from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import scorefilt_jax as sf

RANDOM = np.random.default_rng(0)
Y = RANDOM.normal(size=40)


def drawn(model, y, x=None):
    return sf.plots.filtered(SimpleNamespace(model=model, y=y, x=x)).axes


def legend(panel):
    return [text.get_text() for text in panel.get_legend().get_texts()]


@pytest.mark.parametrize("slope", [None, 0.5])
@pytest.mark.parametrize("family", [sf.volatility.GARCH, sf.volatility.EGARCH])
def test_garch_shows_its_conditional_variance_about_its_conditional_mean(family, slope):
    model = family(mean=0.2, autoregression=slope and [slope], alpha=0.3, beta=0.6)
    top, below = drawn(model, pd.DataFrame({"returns": Y}))
    variance = np.asarray(sf.filter(model, Y).predicted)
    variance = np.exp(variance) if family is sf.volatility.EGARCH else variance
    np.testing.assert_allclose(below.lines[0].get_ydata(), variance)
    mean = 0.2 + (slope or 0) * np.append(0, Y[:-1] - 0.2)
    corners = top.collections[0].get_paths()[0].vertices
    upper = [corners[corners[:, 0] == row, 1].max() for row in np.unique(corners[:, 0])]
    np.testing.assert_allclose(upper, mean + 2 * np.sqrt(variance))


def test_moving_coefficients_get_a_panel_with_the_names_of_their_regressors():
    x = pd.DataFrame(RANDOM.normal(size=(40, 2)), columns=["market", "size"])
    model = sf.ScoreFilter(sf.densities.Normal(), regressors="moving")
    panel = drawn(model, Y, x)[-1]
    assert legend(panel) == ["market", "size"]
    np.testing.assert_allclose(panel.lines[1].get_ydata(), sf.filter(model, Y, x).filtered[:, 1])
    assert legend(drawn(model, np.tile(Y, (3, 1)).T, RANDOM.normal(size=(40, 3, 2)))[-1]) == [*"01"]


def test_correlations_are_drawn_once_for_each_pair_of_named_columns():
    y = pd.DataFrame(RANDOM.normal(size=(40, 3)), columns=["oil", "gold", "tin"])
    density = sf.densities.MultivariateStudentT(3, varying="correlation")
    model = sf.ScoreFilter(density, sf.Explicit())
    panel, states = drawn(model, y)[1], sf.filter(model, y).filtered
    assert legend(panel) == ["oil & gold", "oil & tin", "gold & tin"]
    matrices = model.density.moving(states)["correlation"]
    np.testing.assert_allclose(panel.lines[1].get_ydata(), matrices[:, 0, 2])
