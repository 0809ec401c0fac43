"""What an experiment returns, and its tables."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from scorefilt_jax.experiments.grid import Setting, describe

if TYPE_CHECKING:
    import pandas as pd

# The values of some replications, by method ("" if the experiment has none) and measure.
Columns = dict[tuple[str, str], np.ndarray]


class Chunk(NamedTuple):
    """Consecutive replications of the setting at one position of the grid."""

    position: int
    start: int
    columns: Columns

    @property
    def stop(self) -> int:
        return self.start + len(next(iter(self.columns.values())))

    def plain(self) -> list[Any]:
        """As lists for JSON, in which Python keeps every digit, NaN and the infinities."""
        columns = [[*label, values.tolist()] for label, values in self.columns.items()]
        return [self.position, self.start, columns]

    @classmethod
    def from_plain(cls, plain: list[Any]) -> Self:
        position, start, columns = plain
        return cls(position, start, {(a, b): np.array(values, float) for a, b, values in columns})


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """Every number of every replication. One that is NaN or infinite counts as a failure.

    Attributes:
        name: That of the experiment.
        seed: The seed of its random keys.
        settings: The grid, as a dict for each setting.
        columns: For each setting, an array of replications by (method, measure).
    """

    name: str
    seed: int
    settings: list[Setting]
    columns: list[Columns]

    @classmethod
    def join(
        cls,
        name: str,
        seed: int,
        settings: list[Setting],
        chunks: Iterable[Chunk],
        limit: int | None = None,
    ) -> Self:
        """The first ``limit`` replications of chunks that leave no gaps; they may overlap."""
        parts: list[list[Columns]] = [[] for _ in settings]
        done = [0] * len(settings)
        for chunk in sorted(chunks, key=lambda chunk: chunk.start):
            new = slice(done[chunk.position] - chunk.start, None)
            parts[chunk.position].append({label: v[new] for label, v in chunk.columns.items()})
            done[chunk.position] = max(done[chunk.position], chunk.stop)
        columns = [
            {label: np.concatenate([part[label] for part in own])[:limit] for label in own[0]}
            if own
            else {}
            for own in parts
        ]
        return cls(name, seed, settings, columns)

    def values(self, measure: str, method: str = "", /, **setting: Any) -> np.ndarray:
        """One number for each replication, at the setting that the keywords single out."""
        found = [
            columns
            for candidate, columns in zip(self.settings, self.columns, strict=True)
            if setting.items() <= candidate.items()
        ]
        if len(found) != 1:
            raise ValueError(f"{len(found)} settings match {setting}, and exactly one must")
        if (method, measure) not in found[0]:
            known = ", ".join(repr(label[::-1] if label[0] else label[1]) for label in found[0])
            raise ValueError(
                f"{describe(setting)} has no {(measure, method)}; it has {known or 'nothing yet'}"
            )
        return found[0][method, measure]

    def _labelled(self) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        has_methods = any(method for columns in self.columns for method, _ in columns)
        for setting, columns in zip(self.settings, self.columns, strict=True):
            for (method, measure), values in columns.items():
                labels = {"method": method} if has_methods else {}
                yield setting | labels | {"measure": measure}, values

    def table(self) -> "pd.DataFrame":
        """A row for each setting, method and measure.

        ``mean`` and ``median`` are over the k replications that did not fail, and ``std_error``
        is their standard deviation over √k. ``replications`` counts all, ``failed`` the others.
        """
        import pandas as pd

        return pd.DataFrame([labels | _summarise(values) for labels, values in self._labelled()])

    def rows(self) -> "pd.DataFrame":
        """A row for each setting, method, measure and ``replication``, with its ``value``."""
        import pandas as pd

        parts = [
            pd.DataFrame(labels | {"replication": np.arange(len(values)), "value": values})
            for labels, values in self._labelled()
        ]
        return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()

    def __repr__(self) -> str:
        total = sum(len(next(iter(columns.values()), ())) for columns in self.columns)
        return f"<Results of {self.name}: {len(self.settings)} settings, {total} replications>"


def _summarise(values: np.ndarray) -> dict[str, Any]:
    good = values[np.isfinite(values)]
    # Squares of very large or very small numbers would leave the range of a float.
    unit = np.ldexp(1.0, np.frexp(np.abs(good).max(initial=0.0))[1] - 1)
    scaled = good / unit
    return {
        "mean": scaled.mean() * unit if len(good) else np.nan,
        "std_error": scaled.std(ddof=1) / np.sqrt(len(good)) * unit if len(good) > 1 else np.nan,
        "median": np.median(scaled) * unit if len(good) else np.nan,
        "replications": len(values),
        "failed": len(values) - len(good),
    }
