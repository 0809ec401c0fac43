import os
from pathlib import Path

import pytest

import scorefilt_jax  # noqa: F401  (turns on float64 before any test builds an array)

REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference"

# CI runs shard 0 on one version of JAX and shard 1 on another. These tests run in both: they lean
# on JAX's internals, or halve their own cases.
IN_BOTH_SHARDS = (
    "core/",
    "solvers/",
    "score/test_filter",
    "kalman/test_engine",
    "test_conformance",
)
ALTERNATING = ("test_docs", "test_notebooks")


def pytest_collection_modifyitems(config, items):
    shard = os.environ.get("SCOREFILT_TEST_SHARD")
    if shard is None:
        return
    # The tests of a file share compiled code, so they stay together.
    files = sorted({item.path for item in items})

    def belongs(item):
        name = item.path.as_posix()
        if any(part in name for part in IN_BOTH_SHARDS):
            return True
        turn = files.index(item.path)
        if item.path.stem in ALTERNATING:
            turn = [other for other in items if other.path == item.path].index(item)
        return turn % 2 == int(shard)

    kept = [item for item in items if belongs(item)]
    config.hook.pytest_deselected(items=[item for item in items if item not in set(kept)])
    items[:] = kept


@pytest.fixture(scope="session")
def reference():
    """The folder of fits made with the R packages, which is kept outside the repository."""
    if not REFERENCE.is_dir():
        pytest.skip("the reference fits of gasmodel and roams are not beside this checkout")
    return REFERENCE


@pytest.fixture(autouse=True)
def _no_user_cache(monkeypatch):
    """A command that a test runs in this process must not fill the user's compilation cache."""
    monkeypatch.setattr("scorefilt_jax.cli._keep_compiled_code", lambda: None)
