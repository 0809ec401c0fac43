"""The usable fixes in order, for checks that a table has been understood."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from scorefilt_jax.tracks.plane import kilometres


@dataclass(frozen=True, eq=False)
class InOrder:
    """Fixes by animal and then by time; ``rows`` says where each stands in the table."""

    rows: np.ndarray
    animal: np.ndarray
    time: np.ndarray
    lon: np.ndarray
    lat: np.ndarray

    @classmethod
    def of(
        cls, usable: np.ndarray, ids: np.ndarray, time: np.ndarray, lon: np.ndarray, lat: np.ndarray
    ) -> "InOrder":
        animal = pd.factorize(ids)[0]
        rows = np.lexsort((time, animal))
        rows = rows[usable[rows]]
        return cls(rows, animal[rows], time[rows], lon[rows], lat[rows])

    def steps(self) -> tuple[np.ndarray, np.ndarray]:
        """The places of the fixes at which each step of an animal starts and ends."""
        starts = np.flatnonzero(self.animal[1:] == self.animal[:-1])
        return starts, starts + 1

    def hours(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return (self.time[ends] - self.time[starts]) / np.timedelta64(1, "h")

    def km(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return kilometres(self.lon[starts], self.lat[starts], self.lon[ends], self.lat[ends])
