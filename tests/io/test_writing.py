import csv
import json

import numpy as np
import pandas as pd
import pytest
from statsmodels.datasets import nile

from scorefilt_jax import io


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(RuntimeError), io.atomic(path) as file:
        file.write("half")
        raise RuntimeError
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_replaced_file_keeps_its_permissions_and_links(tmp_path):
    path, link = tmp_path / "private.json", tmp_path / "link.json"
    path.touch(mode=0o600)
    link.symlink_to(path)
    io.write_json(link, [1])
    assert link.is_symlink()
    assert path.read_text() == "[1]\n"
    assert path.stat().st_mode & 0o777 == 0o600


def test_outputs_that_would_lose_a_file_are_refused(tmp_path):
    source = tmp_path / "data.csv"
    source.touch()
    (tmp_path / "alias.csv").symlink_to(source)
    for outputs, message in [
        ([tmp_path / "alias.csv"], "is the input file"),
        ([tmp_path / "a", None, tmp_path / "a"], "two outputs"),
        ([tmp_path / "nowhere" / "a"], "does not exist"),
        ([tmp_path], "is a folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            io.check_outputs(outputs, [source])


def test_text_stays_text_and_numbers_keep_every_digit(tmp_path):
    frame = pd.DataFrame(
        {
            "=name": ["=1+1", "-12", "007", None],
            "x": [0.1 + 0.2, -1.0, np.nan, 1e-300],
            "flag": pd.array([True, False, None, True], dtype="boolean"),
        }
    )
    io.write_csv(tmp_path / "out.csv", frame)
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == [
        ["'=name", "x", "flag"],
        ["'=1+1", "0.30000000000000004", "true"],
        ["-12", "-1.0", "false"],
        ["007", "", ""],
        ["", "1e-300", "true"],
    ]


def test_json_is_strict():
    text = io.to_json({"a": np.array([1.5, np.nan, np.inf]), "b": np.True_, "c": pd.NA})
    assert json.loads(text) == {"a": [1.5, None, None], "b": True, "c": None}


def test_the_nile_series_is_the_published_one():
    np.testing.assert_array_equal(np.column_stack(io.nile()), nile.load_pandas().data)
