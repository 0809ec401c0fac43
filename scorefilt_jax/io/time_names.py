"""Names that suggest times, or parts of them."""

import re
from collections.abc import Sequence

from scorefilt_jax.io.table import name_key

# Patterns for ``name_key``, by what the column holds.
_NAMES = {
    "date": r"datetime|datum|fecha|.*date",
    "stamp": r"timestamp|timeperiod|ds",
    "time": r"time|t|zeit|temps",
    "period": r"period|p[eé]riode",
    "year": r"year|yr|yyyy|jahr|ann[eé]e|año|ano|anno|jaar",
    "quarter": r"quarter|qtr|q|quartal|trimestre|kwartaal",
    "month": r"month|mon|mo|mm|monat|mois|mes|mês|mese|maand",
    "week": r"week|wk|kw|woche|semaine|semana|isoweek",
    "day": r"day|dd|dy|tag|jour|d[ií]a|giorno|dag",
    "day of year": r"doy|yday|dayofyear|jday|julianday",
    "hour": r"hour|hr|hh|stunde|heure|hora",
    "minute": r"minute|min",
    "second": r"second|sec",
}
# Unlike months or hours, these never go round.
RUNNING = ("date", "stamp", "time", "period", "year")


def is_named(name: str, *kinds: str) -> bool:
    """Whether a name is one of those for these kinds of column."""
    key = name_key(re.sub(r"(?i)[(\[]?(?<![a-z])(utc|gmt|cet)\b.*", "", name))
    return any(re.fullmatch(_NAMES[kind], key) for kind in kinds)


def is_time_name(name: str) -> bool:
    """Whether a name suggests times by itself, as "mm" and "q" do only beside a year."""
    parts = ("quarter", "month", "week", "day", "hour")
    return is_named(name, *RUNNING) or (is_named(name, *parts) and len(name_key(name)) > 2)


def place_of(kind: str, names: Sequence[str]) -> int | None:
    """Where the first column of a kind stands."""
    return next((j for j, name in enumerate(names) if is_named(name, kind)), None)
