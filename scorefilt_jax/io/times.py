"""Times that are written as numbers."""

import numpy as np

from scorefilt_jax._host.dates import DATE_ORDERS as DATE_ORDERS

SECONDS_IN = {"ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0, "excel": 86400.0}


def from_numbers(numbers: np.ndarray, unit: str) -> np.ndarray:
    """Times from counts of ``unit`` since 1970, or from spreadsheet serial days."""
    if unit not in SECONDS_IN:
        raise ValueError(f"time_unit must be one of {', '.join(SECONDS_IN)}, but it is {unit!r}")
    seconds = (numbers - (25569 if unit == "excel" else 0)) * SECONDS_IN[unit]
    if np.any(np.abs(seconds) > 1e11):
        raise ValueError(f"with the time unit {unit!r}, some times lie thousands of years away")
    # A serial day holds about a microsecond, so equal times would otherwise come out unequal.
    return np.round(seconds * 1e6, -3 if unit == "excel" else 0).astype("datetime64[us]")
