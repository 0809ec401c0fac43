import gc
import os
from pathlib import Path

import jax
import pytest

import scorefilt_jax  # noqa: F401  (turns on float64 before any test builds an array)
from tests import shards

REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference"
# Test workers and notebooks share a GPU, of which JAX would give the first three quarters.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tracing makes many short-lived objects, and the default collects after every 700.
gc.set_threshold(20_000)


def pytest_collection_modifyitems(config, items):
    kept = shards.chosen(items)
    config.hook.pytest_deselected(items=[item for item in items if item not in set(kept)])
    items[:] = kept


@pytest.fixture(scope="session")
def reference():
    """The folder of fits made with the R packages, which is kept outside the repository."""
    if not REFERENCE.is_dir():
        pytest.skip("the reference fits of gasmodel and roams are not beside this checkout")
    return REFERENCE


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Tests, and the processes that they start, share programs without filling the user's cache."""
    if not jax.config.jax_compilation_cache_dir:
        base = tmp_path_factory.getbasetemp()
        folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
        jax.config.update("jax_compilation_cache_dir", folder)


@pytest.fixture(autouse=True)
def _quick_compilation(request, monkeypatch):
    """Outside the numerical core, tests compile far more than they run."""
    quick = jax.default_backend() == "cpu" and not shards.is_core(request.node)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(quick))
    jax.config.update("jax_disable_most_optimizations", quick)
