"""One result for one series or many, classical or robust."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import scorefilt_jax as sf
from tests.checks import compilations

LEVEL = sf.kalman.LocalLevel()
YEARS, NILE = sf.io.nile()
SERIES = {
    "nile": pd.Series(NILE, YEARS, name="flow"),
    "empty": np.full(20, np.nan),
    "late": list(NILE[10:] + 900 * (np.arange(90) == 50)),
}


@pytest.fixture(scope="module", params=[sf, sf.robust], ids=["classical", "robust"])
def verbs(request):
    return request.param


@pytest.fixture(scope="module")
def fit(verbs):
    return verbs.fit(LEVEL, SERIES["nile"])


@pytest.fixture(scope="module")
def fits(verbs):
    with pytest.warns(sf.ConvergenceWarning, match="only 2 of 3.*series 'empty'"):
        return verbs.fit_many(LEVEL, SERIES)


def assert_same(fit, other):
    def same(path, a, b):
        assert type(a) is type(b), path
        np.testing.assert_allclose(a, b, 1e-9, err_msg=str(path), strict=True)

    jax.tree.map_with_path(same, fit, other)
    assert fit.summary() == other.summary()


def test_a_member_of_a_batch_is_the_fit_of_that_series(verbs, fit, fits):
    assert_same(fits["nile"], fit)
    assert_same(fits["late"], verbs.fit(LEVEL, SERIES["late"]))
    assert fits[0].y.index.equals(SERIES["nile"].index)
    assert fits[0].status is sf.Status.CONVERGED


def test_a_batch_has_every_number_of_one_fit_with_a_leading_axis(fit, fits):
    assert type(fits) is type(fit)
    assert fits.labels == fit.labels
    fields = [field.name for field in dataclasses.fields(fit) if "aside" not in field.metadata]
    derived = ("converged", "covariance", "aic", "bic", "parameters")
    for name in {*fields, *derived, "std_errors", "sandwich_std_errors"} - {"y"}:
        leaves = (jax.tree.leaves(getattr(each, name)) for each in (fit, fits))
        for one, many in zip(*leaves, strict=True):
            assert many.shape == (3, *np.shape(one)), name
            np.testing.assert_allclose(many[0], one, 1e-9, err_msg=name)


def test_a_batch_is_indexed_by_position_or_name(fit, fits):
    for key in (2, -1, "late", np.int8(2), np.array(2), jnp.nanargmax(fits.log_likelihood)):
        assert fits[key].log_likelihood == fits.log_likelihood[2]
    assert [one.n_observations for one in fits] == [100, 0, 90]
    with pytest.raises(IndexError):
        fits[3]
    with pytest.raises(KeyError, match="no series is named 'niel'; the names are nile, empty"):
        fits["niel"]
    with pytest.raises(KeyError, match="several series are named 'a'"):
        dataclasses.replace(fits, names=("a", "b", "a"))["a"]
    for key in (slice(2), fits.converged, [0, 2]):
        with pytest.raises(TypeError, match="one position or name"):
            fits[key]
    with pytest.raises(TypeError, match="single fit"):
        fit[0]


def test_a_refused_series_says_why_wherever_it_is_shown(fits):
    refused = fits["empty"]
    assert refused.status is sf.Status.BAD_DATA
    assert refused.message == fits.message(1) == fits.message("empty") == fits.errors[1]
    assert f"NOT CONVERGED: {fits.errors[1][:20]}" in refused.summary()
    assert np.isnan([refused.log_likelihood, *refused.std_errors.values()]).all()
    assert "1 failed, first series 'empty'" in fits.summary()
    assert fits.errors[1][:20] in " ".join(fits.summary().split())


def test_both_summaries_have_one_title_and_a_row_for_each_parameter(fit, fits):
    one, many = fit.summary(), fits.summary()
    assert one.splitlines()[0] == many.splitlines()[0]
    assert "2 of 3 converged" in many
    for name, value in fit.parameters.items():
        rows = [next(r for r in s.splitlines() if r.startswith(name)).split() for s in (one, many)]
        assert float(rows[0][1]) == pytest.approx(value.item(), rel=1e-6)
        assert float(rows[1][2]) == pytest.approx(np.nanmedian(fits.parameters[name]), rel=1e-5)
        assert name in one._repr_html_() and name in many._repr_html_()


@pytest.mark.parametrize("which", ["fit", "fits"])
def test_a_result_survives_as_a_pytree_and_in_a_pickle(which, fit, fits):
    result = {"fit": fit, "fits": fits}[which]
    leaves, structure = jax.tree.flatten(result)
    assert all(np.asarray(leaf).dtype.kind in "bif" for leaf in leaves)
    assert_same(structure.unflatten(leaves), result)
    assert_same(pickle.loads(pickle.dumps(result)), result)
    assert jax.device_put(result).summary() == result.summary()
    assert type(result).__name__ in repr(jax.tree.map(np.shape, result))


def test_a_fit_is_an_argument_of_jit_and_a_batch_one_of_vmap(fit, fits):
    def criteria(fit):
        return fit.bic, fit.converged, fit.std_errors, fit.parameters

    def check(ours, theirs):
        jax.tree.map(np.testing.assert_allclose, ours, theirs)

    compiled = jax.jit(criteria)
    check(compiled(fit), criteria(fit))
    member = fits["nile"]
    with compilations() as events:
        compiled(member)
    assert not events
    check(jax.jit(jax.vmap(criteria))(dataclasses.replace(fits, y=None)), criteria(fits))
    check(jax.jit(lambda fits: criteria(fits["late"]))(fits), criteria(fits["late"]))


def test_stacked_fits_are_a_batch_at_any_depth(verbs):
    singles = [verbs.fit(LEVEL, y) for y in (NILE, NILE[::-1] * 2)]
    batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *singles)
    assert batch[1].summary() == singles[1].summary()
    grid = jax.tree.map(lambda leaf: np.stack([leaf] * 3), batch)
    assert grid[2][1].summary() == singles[1].summary()
    assert "6 of 6 converged" in grid.summary()
    for name, errors in grid.sandwich_std_errors.items():
        np.testing.assert_allclose(errors[2, 1], singles[1].sandwich_std_errors[name])
    failed = dataclasses.replace(grid, status=np.array([[0, 0], [0, 0], [0, 1]]))
    assert "1 failed, first series (2, 1)" in failed.summary()
    with pytest.warns(sf.ConvergenceWarning, match="only 5 of 6"):
        failed.warn()
