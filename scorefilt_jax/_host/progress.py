"""A progress bar that costs short work nothing."""

import sys
import time
from typing import Any, Self

# Seconds of work, not counting the first piece and its compilation, before a bar shows unasked.
PATIENCE = 2.0


class Progress:
    """With ``shown=None`` the bar appears once the work proves long, if someone is watching."""

    def __init__(self, shown: bool | None, unit: str, total: int | None = None) -> None:
        self._shown, self._unit, self._total = shown, unit, total
        self._bar: Any = None
        self._done, self._due = 0, None if shown is None else 0.0

    def __enter__(self) -> Self:
        if self._shown:
            self.update(0)
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def update(self, done: int) -> None:
        self._done += done
        if self._bar is not None:
            self._bar.update(done)
        elif self._due is None:
            self._due = time.monotonic() + PATIENCE
        elif time.monotonic() > self._due and (self._shown or (self._shown is None and _watched())):
            from tqdm import tqdm  # slow to import

            self._bar = tqdm(
                total=self._total, initial=self._done, unit=self._unit, leave=bool(self._shown)
            )


def _watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
