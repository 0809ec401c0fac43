import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """These tests compile far more than they run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
