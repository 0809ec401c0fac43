"""GARCH, GJR and EGARCH in their usual terms, run by the score filter."""

from scorefilt_jax.volatility.dcc import DCC
from scorefilt_jax.volatility.egarch import EGARCH
from scorefilt_jax.volatility.garch import GARCH

__all__ = ["DCC", "EGARCH", "GARCH"]
