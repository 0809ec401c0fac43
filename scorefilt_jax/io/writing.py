"""Output files that are either complete or untouched."""

import contextlib
import csv
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

PathLike = str | os.PathLike[str]

_ROWS_AT_A_TIME = 50_000
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[+-][\d.,]+(?:[eE][+-]?\d+)?")


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike] = ()) -> None:
    """Refuse, before any work is done, outputs that cannot be written or would destroy a file.

    Args:
        outputs: The files about to be written; ``None`` entries are passed over.
        inputs: Files that must survive, under whatever name or link they are reached.
    """
    sources = [Path(path) for path in inputs if Path(path).exists()]
    seen = set()
    for output in (Path(path) for path in outputs if path is not None):
        target = output.resolve()
        if output.is_dir():
            raise ValueError(f"cannot write {output}: it is a folder")
        if not target.parent.is_dir():
            raise ValueError(f"cannot write {output}: the folder {output.parent} does not exist")
        if output.exists() and any(output.samefile(source) for source in sources):
            raise ValueError(f"{output} is the input file; choose another name for the output")
        if target in seen:
            raise ValueError(f"two outputs are both named {output}")
        seen.add(target)


@contextlib.contextmanager
def atomic(path: PathLike, binary: bool = False) -> Iterator[IO[Any]]:
    """Open a file that takes the place of ``path`` only once the block has ended without error.

    Text is UTF-8, with line ends written as given.
    """
    check_outputs([path])
    options: dict[str, Any] = {"mode": "wb"}
    if not binary:
        options = {"mode": "w", "encoding": "utf-8", "newline": ""}
    if Path(path).exists() and not Path(path).is_file():
        # A pipe or a device has no contents to keep, and must not be replaced.
        with open(path, **options) as file:
            yield file
        return
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with open(draft, **options) as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _as_text(text: str) -> str:
    """Text that no spreadsheet will run as a formula."""
    risky = text.startswith(_FORMULA_STARTS) and not _SIGNED_NUMBER.fullmatch(text)
    return f"'{text}" if risky else text


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return _as_text(value)
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    return "" if _is_missing(value) else value


def _is_missing(value: Any) -> bool:
    # NaN and NaT differ from themselves, and pandas.NA answers a comparison with itself.
    same = value == value
    return not isinstance(same, bool | np.bool_) or not same


def write_csv(path: PathLike, columns: Mapping[str, Any] | Any) -> None:
    """Write a DataFrame (without its index) or a dict of equal columns, atomically.

    Numbers keep every digit, missing values are empty and booleans are ``true`` and ``false``.
    Text that a spreadsheet would run as a formula gets an apostrophe in front.
    """
    names = list(columns)
    arrays = [np.asarray(columns[name]) for name in names]
    with atomic(path) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(_as_text(str(name)) for name in names)
        for start in range(0, max(map(len, arrays), default=0), _ROWS_AT_A_TIME):
            block = [_cells(array[start : start + _ROWS_AT_A_TIME]) for array in arrays]
            writer.writerows(zip(*block, strict=True))


def _cells(array: np.ndarray) -> list[Any]:
    if array.dtype.kind == "f":
        return np.where(np.isnan(array), "", array.astype(object)).tolist()
    if array.dtype.kind == "M":
        array = array.astype("datetime64[us]")
    return [_cell(value) for value in array.tolist()]


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, float) and not np.isfinite(value):
        return None
    return None if _is_missing(value) else value


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: arrays become lists, NaN and infinities ``null``, and times text."""
    return json.dumps(_plain(value), allow_nan=False, indent=indent, default=str)


def write_json(path: PathLike, value: Any, indent: int | None = None) -> None:
    """Write ``to_json(value)`` atomically."""
    with atomic(path) as file:
        file.write(to_json(value, indent) + "\n")
