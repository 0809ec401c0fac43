"""A pandas index as plain values, and back."""

from typing import Any

import pandas as pd


def describe(index: pd.Index) -> dict[str, Any]:
    """Times and periods as whole numbers, other numbers as they are, and the rest as text."""
    name = None if index.name is None else str(index.name)
    if isinstance(index, pd.DatetimeIndex):
        zone = None if index.tz is None else str(index.tz)
        details = {"kind": "times", "unit": index.unit, "zone": zone, "step": index.freqstr}
    elif isinstance(index, pd.PeriodIndex):
        details = {"kind": "periods", "step": index.freqstr}
    elif index.dtype.kind in "if" and not index.hasnans:
        return {"kind": "plain", "name": name, "labels": index.tolist()}
    else:
        return {"kind": "plain", "name": name, "labels": list(map(str, index))}
    return details | {"name": name, "labels": index.array.view("int64").tolist()}


def rebuild(saved: dict[str, Any]) -> pd.Index:
    """The inverse of ``describe``."""
    labels, name = saved["labels"], saved["name"]
    if saved["kind"] == "periods":
        return pd.PeriodIndex.from_ordinals(labels, freq=saved["step"], name=name)
    if saved["kind"] != "times":
        return pd.Index(labels, name=name)
    times = pd.DatetimeIndex(pd.Index(labels).to_numpy().view(f"datetime64[{saved['unit']}]"))
    if saved["zone"] is not None:
        times = times.tz_localize("UTC").tz_convert(saved["zone"])
    return pd.DatetimeIndex(times, freq=saved["step"], name=name)
