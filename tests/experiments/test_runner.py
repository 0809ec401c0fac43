import functools
import signal
import sqlite3
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scorefilt_jax as sf

run = functools.partial(sf.experiments.run, progress=False)


def walk(key, scale, n=37):
    path = jnp.cumsum(scale * jax.random.normal(key, (n,)))
    return {"wild": {"log": jnp.log(path[-1])}, "calm": {"spread": path.std(), "ends": path[:2]}}


def bits(keys, shift=0.0):
    return {"word": np.asarray(jax.random.key_data(keys))[:, 0] / 2**32 + shift}


def assert_same(first, second):
    assert first.rows().equals(second.rows())


def test_the_table_agrees_with_a_plain_loop():
    results = run(walk, {"scale": [1.0, 2.0]}, replications=21, seed=5, traced="scale")
    draw = jax.jit(lambda i: jax.random.normal(jax.random.fold_in(jax.random.key(5), i), (37,)))
    paths = np.cumsum(2 * np.array([draw(i) for i in range(21)]), axis=1)
    np.testing.assert_allclose(results.values("ends[1]", "calm", scale=2), paths[:, 1])
    table = results.table()
    assert table["measure"].tolist() == ["log", "spread", "ends[0]", "ends[1]"] * 2
    row, logs = table.iloc[4], np.log(paths[paths[:, -1] > 0, -1])
    assert (row["scale"], row["method"], row["replications"]) == (2, "wild", 21)
    assert row["failed"] == 21 - len(logs) > 0
    expected = [logs.mean(), logs.std(ddof=1) / np.sqrt(len(logs)), np.median(logs)]
    np.testing.assert_allclose(row[["mean", "std_error", "median"]].astype(float), expected)
    assert_same(
        results,
        run(walk, {"scale": [1.0, 2.0]}, replications=21, seed=5, traced="scale", chunk_size=5),
    )


def test_both_kinds_of_function_get_the_same_keys():
    pure = run(
        lambda key: {"word": jax.random.key_data(key)[0].astype(float) / 2**32}, replications=9
    )
    assert_same(pure, run(bits, replications=9, batched=True, chunk_size=4))
    assert len(set(pure.values("word"))) == 9


def test_a_replication_can_fit_and_does_not_depend_on_its_chunk():
    truth = sf.kalman.LocalLevel(0.5, 1.0)

    def estimate(key):
        fit = sf.fit(truth, sf.simulate(truth, 60, key=key).y)
        return {"noise": jnp.where(fit.converged, fit.model.observation_variance, jnp.nan)}

    results = run(estimate, replications=8)
    keys = [jax.random.fold_in(jax.random.key(0), i) for i in range(8)]
    np.testing.assert_allclose(results.values("noise"), [estimate(k)["noise"] for k in keys], 1e-6)
    # A GPU's programs for chunks of two sizes round differently.
    with jax.default_device("cpu"):
        assert_same(*(run(estimate, replications=8, chunk_size=size) for size in (None, 3)))


def test_traced_settings_share_a_trace_and_others_are_python_values():
    traces = []

    def note(key, size, rate):
        traces.append(size)
        return {"total": jnp.full(size, rate).sum()}

    grid = {"size": np.array([1, 2]), "rate": [0.5, 1.5, 2.5]}
    table = run(note, grid, replications=2, traced=["rate"]).table()
    assert sorted(traces) == [1, 2]
    assert table["mean"].tolist() == [0.5, 1.5, 2.5, 1.0, 3.0, 5.0]


def test_summaries_hold_at_any_scale_and_when_all_fail():
    def scaled(keys, unit):
        return {"x": np.array([1, 3, np.inf, np.nan]) * unit, "never": np.full(4, np.nan)}

    table = run(scaled, {"unit": [1e-200, 1e200]}, replications=4, batched=True).table()
    np.testing.assert_allclose(table["std_error"], [1e-200, np.nan, 1e200, np.nan])
    assert table["failed"].tolist() == [2, 4, 2, 4]


KILLED = """
import os, sys, jax, numpy as np, scorefilt_jax as sf
calls = []
def bits(keys, shift):
    calls.append(shift)
    if len(calls) == 5:
        os.kill(os.getpid(), 9)
    return {"word": np.asarray(jax.random.key_data(keys))[:, 0] / 2**32 + shift}
sf.experiments.run(
    bits, {"shift": [0, 1]}, replications=12, batched=True, chunk_size=4, path=sys.argv[1]
)
"""


def test_a_killed_run_resumes_with_identical_numbers(tmp_path):
    path, grid, sizes = tmp_path / "saved", {"shift": [0, 1]}, []
    child = subprocess.run([sys.executable, "-c", KILLED, path], capture_output=True, timeout=200)
    assert child.returncode == -signal.SIGKILL, child.stderr
    assert b"/24" in child.stderr  # the progress bar
    assert sf.experiments.load(path).table()["replications"].tolist() == [12, 4]

    def counted(keys, shift):
        sizes.append(len(keys))
        return bits(keys, shift)

    resume = functools.partial(run, counted, grid, batched=True, name="bits", path=path)
    whole = run(bits, grid, replications=12, batched=True, chunk_size=4)
    assert_same(resume(replications=12, chunk_size=9), whole)
    assert sizes == [4, 4, 8]  # a check of each setting, then only what was missing
    assert_same(sf.experiments.load(path), whole)
    np.testing.assert_array_equal(
        resume(replications=16).values("word", shift=1)[:12], whole.values("word", shift=1)
    )
    assert resume(replications=4).table()["replications"].tolist() == [4, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "another seed"),
        ({"name": "other"}, "another name"),
        ({"grid": {"shift": [0, 1, 3]}}, "another grid"),
        ({"function": lambda keys, shift: bits(keys, shift * (shift != 1))}, "word at shift=1"),
        ({"function": lambda keys, shift: bits(keys, shift) | {"new": np.ones(4)}}, "new at"),
    ],
)
def test_another_experiment_is_refused_and_the_file_is_untouched(tmp_path, change, message):
    path = tmp_path / "saved"
    given = {"function": bits, "grid": {"shift": [0, 1, 2]}, "name": "bits", "path": path}
    run(**given, replications=4, batched=True)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        run(**given | change, replications=8, batched=True)
    assert path.read_bytes() == before


def test_another_precision_is_refused(tmp_path):
    run(bits, replications=4, batched=True, path=tmp_path / "saved")
    with jax.enable_x64(False), pytest.raises(ValueError, match="another precision"):
        run(bits, replications=4, batched=True, path=tmp_path / "saved")


def test_a_changed_global_reaches_a_compiled_function(tmp_path):
    values = [1.0]

    def constant(key):
        return {"x": values[0]}

    run(constant, replications=2, path=tmp_path / "saved")
    values[0] = 2.0
    with pytest.raises(ValueError, match="different experiment"):
        run(constant, replications=2, path=tmp_path / "saved")


def test_other_files_are_left_alone(tmp_path):
    (tmp_path / "table").write_text("y\n1\n2\n" * 50)
    (tmp_path / "byte").write_text("1")
    database = sqlite3.connect(tmp_path / "database")
    database.execute("CREATE TABLE mine (x)")
    database.close()
    for path in list(tmp_path.iterdir()):
        before = path.read_bytes()
        with pytest.raises(ValueError, match=path.name):
            run(bits, replications=4, batched=True, path=path)
        assert path.read_bytes() == before
    with pytest.raises(ValueError, match="no file"):
        sf.experiments.load(tmp_path / "absent")
    with pytest.raises(ValueError, match="folder does not exist"):
        run(bits, replications=4, batched=True, path=tmp_path / "absent" / "saved")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"replications": 0}, "replications must"),
        ({"replications": 10**12}, "replications must"),
        ({"seed": -1}, "seed must"),
        ({"chunk_size": 0}, "chunk_size must"),
        ({"grid": {"shift": []}}, "no value for shift"),
        ({"grid": {"shift": [1, 1.0]}}, "twice"),
        ({"grid": {"shift": [sf.Implicit()]}}, "number, text or None"),
        ({"grid": {"mean": [1]}}, "cannot be named"),
        ({"grid": [{"shift": 1}, {"other": 1}]}, "different settings"),
        ({"grid": dict.fromkeys("abc", range(1000))}, "more than"),
        ({"traced": ["absent"], "batched": False}, "cannot be traced"),
        ({"function": lambda keys: np.ones(4)}, "must return a dict"),
        ({"function": lambda keys: {"x": 1.0}}, "each of the 4 keys"),
        ({"function": lambda keys: {}}, "no numbers"),
        ({"function": lambda keys: {len(keys): np.ones(len(keys))}, "chunk_size": 3}, "change"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        run(**{"function": bits, "replications": 4, "batched": True} | change)
