from pathlib import Path

import pytest

import scorefilt_jax  # noqa: F401  (turns on float64 before any test builds an array)

REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference"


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
