"""Rows that can be read in any order, whatever they came from."""

import hashlib
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from pydantic_core import from_json, to_json

from greenroom.errors import InputError
from greenroom.text import MIB

Row = dict[str, Any]
MAX_ROW_CHARACTERS = 16 * MIB


class Rows(Protocol):
    name: str
    columns: list[str]
    digest: bytes  # of the content alone

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...

    def where(self, index: int) -> str:
        """A row's place as its owner would look for it, to begin a message with."""


def as_row(item: Any) -> Row:
    """A row from what stands for one: a mapping, or a bare prompt as text or messages."""
    if isinstance(item, dict):
        return item
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, str) or (isinstance(item, list) and all(isinstance(part, dict) for part in item)):
        return {"prompt": item}
    raise ValueError(f"a row should be an object, a string or a list of messages, not {item!r:.60}")


class ListRows:
    """A Python list. Its values may be any objects, and reach rewards as they are."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.name = "the list"
        self._rows: list[Row] = []
        digest = hashlib.sha256()
        for index, item in enumerate(items):
            try:
                self._rows.append(as_row(item))
                digest.update(to_json(self._rows[-1], bytes_mode="hex", fallback=_stand_in))
            except ValueError as error:
                raise InputError(f"{self.where(index)}: {error}") from None
        self.columns = [name for name in {name: None for row in self._rows for name in row} if isinstance(name, str)]
        self.digest = digest.digest()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]

    def where(self, index: int) -> str:
        return f"{self.name}, row {index}"


def _stand_in(value: Any) -> Any:
    """What to hash for an object that JSON lacks. Its repr may hold an address, which differs in every run."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


class SpooledRows:
    """The rows of a text file, parsed once into a temporary file, at 16 bytes of memory a row.

    So a broken row shows before training starts, editing the file can't disturb a run, and the digest depends on
    neither encoding, line ends nor layout.
    """

    def __init__(self, name: str, numbered: Iterable[tuple[int, Any]], unit: str = "line") -> None:
        self.name, self._unit = name, unit
        self._spool = tempfile.SpooledTemporaryFile(8 * MIB)  # noqa: SIM115 (it lives as long as the rows)
        weakref.finalize(self, self._spool.close)
        self._lock = threading.Lock()
        self._numbers, self._offsets = array("q"), array("q", [0])
        digest, seen = hashlib.sha256(), {}
        for number, item in numbered:
            self._numbers.append(number)
            try:
                row = as_row(item)
                record = to_json(row)
            except ValueError as error:
                raise InputError(f"{self.where(-1)}: {error}") from None
            seen.update(row)
            digest.update(record)
            self._offsets.append(self._offsets[-1] + self._spool.write(record))
        self.columns, self.digest = list(seen), digest.digest()

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Row:
        with self._lock:
            self._spool.seek(self._offsets[index])
            return from_json(self._spool.read(self._offsets[index + 1] - self._offsets[index]))

    def where(self, index: int) -> str:
        return f"{self.name}, {self._unit} {self._numbers[index]}"
