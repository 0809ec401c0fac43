"""The file that holds an experiment's finished chunks. SQLite makes each write all or nothing."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scorefilt_jax.experiments.results import Chunk

PathLike = str | os.PathLike[str]

_APPLICATION = int.from_bytes(b"sfx1")  # marks the file as ours, and this layout of it
_PATIENCE = 60.0  # seconds to wait for another writer


class Store:
    """An experiment's identity and chunks. The first chunk claims an empty or absent file."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()

    @contextlib.contextmanager
    def _transaction(self, writing: bool) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self.path, _PATIENCE)) as file, file:
                file.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                yield file
        except sqlite3.Error as error:
            raise ValueError(f"cannot use {self.path} for an experiment: {error}") from None

    def _identity(self, file: sqlite3.Connection) -> dict[str, Any] | None:
        if file.execute("PRAGMA application_id").fetchone()[0] == _APPLICATION:
            return json.loads(file.execute("SELECT identity FROM experiment").fetchone()[0])
        # SQLite takes a file of one byte for an empty database.
        if self.path.stat().st_size:
            raise ValueError(f"{self.path} is not the file of an experiment; choose another name")
        return None

    def _is_claimed(self, file: sqlite3.Connection, identity: dict[str, Any]) -> bool:
        saved = self._identity(file)
        for name, value in (saved or {}).items():
            if value != identity[name]:
                values = "" if name == "grid" else f" ({value!r}, not {identity[name]!r})"
                raise ValueError(
                    f"{self.path} holds an experiment with another {name}{values}; "
                    "choose another place for this one, or delete that file"
                )
        return saved is not None

    @staticmethod
    def _chunks(file: sqlite3.Connection) -> list[Chunk]:
        rows = file.execute("SELECT chunk FROM chunks ORDER BY rowid")
        return [Chunk.from_plain(json.loads(text)) for (text,) in rows]

    def read(self) -> tuple[dict[str, Any], list[Chunk]]:
        """Whatever experiment the file holds."""
        if not self.path.is_file():
            raise ValueError(f"there is no file {self.path}")
        with self._transaction(writing=False) as file:
            if (identity := self._identity(file)) is None:
                raise ValueError(f"{self.path} holds no results yet")
            return identity, self._chunks(file)

    def resume(self, identity: dict[str, Any]) -> list[Chunk]:
        """The chunks so far, provided that they belong to this experiment."""
        if not self.path.parent.is_dir():
            raise ValueError(f"cannot write {self.path}: its folder does not exist")
        with self._transaction(writing=False) as file:
            return self._chunks(file) if self._is_claimed(file, identity) else []

    def add(self, identity: dict[str, Any], chunk: Chunk) -> None:
        with self._transaction(writing=True) as file:
            if not self._is_claimed(file, identity):
                file.execute(f"PRAGMA application_id = {_APPLICATION}")
                file.execute("CREATE TABLE experiment (identity TEXT)")
                file.execute("CREATE TABLE chunks (chunk TEXT)")
                file.execute("INSERT INTO experiment VALUES (?)", [json.dumps(identity)])
            file.execute("INSERT INTO chunks VALUES (?)", [json.dumps(chunk.plain())])
