"""Tables with a row for each series and the times in the header, as the World Bank's have."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from scorefilt_jax._host.dates import Dates
from scorefilt_jax.io.table import Table, name_key


def time_places(names: Sequence[str]) -> list[int]:
    """Where the times stand, if the names are labels followed by at least three times in order."""
    import pandas as pd

    places = [j for j, name in enumerate(names) if j and name]
    if len(places) < 3 or not all(any(map(str.isdigit, names[j])) for j in places[-3:]):
        return []
    dates = Dates.of(pd.Series([names[0], *(names[j] for j in places)], dtype="str"))
    first = int(np.argmax(dates.units != ""))
    ranks = dates.times("dmy")[first:]
    steps = np.diff(ranks).astype(float)
    in_order = not np.isnat(ranks).any() and (np.all(steps > 0) or np.all(steps < 0))
    labelled = first > 0 and not names[0][:1].isdigit()
    timed = in_order or np.all(dates.forms[first:] == "?")
    return places[first - 1 :] if labelled and timed and len(ranks) >= 3 else []


def turned(table: Table, wanted: Sequence[str], places: list[int]) -> Table:
    """A column for each row that ``wanted`` names by one of its labels, or for the only row."""
    import pandas as pd

    values = pd.DataFrame({j: table.columns[j] for j in places})
    filled = (values.notna() & (values != "")).any(axis=1).to_numpy()
    table, values = table.take(filled), values[filled]
    table.raise_faults(table.names)
    labels = pd.DataFrame({j: table.strings(j) for j in range(places[0])})
    keys, best = labels.map(name_key), labels[labels.nunique().idxmax()].tolist()
    columns = {"time": [table.names[j] for j in places]}
    for name in wanted or [""]:
        rows = np.flatnonzero((keys == name_key(name)).any(axis=1)) if name else range(len(table))
        if len(rows) != 1:
            fault = f"{len(rows)} rows are named {name!r}" if name else f"there are {len(rows)}"
            shown = ", ".join(map(repr, ([best[row] for row in rows] or best)[:9]))
            raise ValueError(
                f"each row is a series, and {fault}; name one with --column, such as {shown}"
            )
        columns[name or best[0] or "value"] = values.iloc[rows[0]].tolist()
    turned = Table.from_frame(pd.DataFrame(columns))
    return replace(turned, lines=np.add(places, 1), row_word="field", separator=table.separator)
