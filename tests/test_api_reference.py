"""The API reference is the one that the docstrings give today."""

import runpy
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def test_the_reference_is_current():
    built = runpy.run_path(str(DOCS / "build_api.py"))["page"]()

    assert "### `sf.robust.simulators.track`" in built
    assert "fit(model, y, x=None, *, fixed=()" in built
    is_current = (DOCS / "api.md").read_text(encoding="utf-8") == built
    assert is_current, "run: python docs/build_api.py"
