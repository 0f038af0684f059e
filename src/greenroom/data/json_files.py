"""JSON Lines and JSON, told apart by content, and read a row at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from pydantic_core import from_json

from greenroom.data.rows import MAX_LINE, lines_of, rows_of
from greenroom.errors import InputError
from greenroom.text import MIB

MAX_VALUE = 256 * MIB  # an object that wraps the rows is parsed whole

_ASIDES = ("//", "#", "```")  # comments, and the fence that comes along from a chat or a README
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```).*)*+")
_DECODER = json.JSONDecoder(strict=False)


def json_rows(file: IO[str], name: str) -> Iterator[tuple[int, Any]]:
    """Each row, with the number of the line on which it starts."""
    reader = _read_lines if _is_json_lines(file) else _read_document
    file.seek(0)
    return reader(file, name)


def _is_json_lines(file: IO[str]) -> bool:
    lines = (line.strip() for line in iter(lambda: file.readline(MAX_LINE), ""))
    first = list(islice((line for line in lines if line and not line.startswith(_ASIDES)), 2))
    try:
        return len(first) == 2 and _DECODER.decode(first[0].removesuffix(",")) is not None
    except (ValueError, RecursionError):
        return False


def _read_lines(file: IO[str], name: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines_of(file, name), 1):
        try:
            value = from_json(line)
        except ValueError:  # the standard parser is slower, but more lenient, and explains itself better
            if not line.strip() or line.lstrip().startswith(_ASIDES):
                continue
            try:
                value = _DECODER.decode(line.rstrip().removesuffix(","))
            except (ValueError, RecursionError) as error:
                raise _broken(name, number, error, f"column {getattr(error, 'colno', 1)}") from None
        yield number, value


def _read_document(file: IO[str], name: str) -> Iterator[tuple[int, Any]]:
    """An array, a run of objects over several lines each, or one object that holds the rows."""
    cursor = _Cursor(file, name)
    if cursor.take("["):
        while not cursor.take("]"):
            if cursor.at_end():
                raise InputError(f"{name}, line {cursor.line}: the file ends inside its array. Was it cut short?")
            yield cursor.value()
        if not cursor.at_end():
            raise InputError(f"{name}, line {cursor.line}: more follows the end of the array. Keep all rows in one.")
        return
    values = iter(lambda: None if cursor.at_end() else cursor.value(), None)
    first = list(islice(values, 2))
    if len(first) == 1 and isinstance(first[0][1], dict):
        yield from ((first[0][0], row) for row in rows_of(first[0][1]))
    else:
        yield from chain(first, values)


class _Cursor:
    """A place in a JSON file, of which only a stretch is in memory."""

    def __init__(self, file: IO[str], name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self.line = "", 0, 1

    def at_end(self) -> bool:
        """Move to the next value or bracket, and say if there is none."""
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._at)
            end = gap.end() if gap else self._at
            if end < len(self._text) or not self._read_more():
                self._move_to(end)
                return end == len(self._text)

    def take(self, bracket: str) -> bool:
        found = not self.at_end() and self._text[self._at] == bracket
        self._at += found
        return found

    def value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if may_be_cut and self._read_more():
                    continue
                line = self.line + self._text.count("\n", self._at, error.pos)
                raise _broken(self._name, self.line, error, f"line {line}") from None
            except (ValueError, RecursionError) as error:
                raise _broken(self._name, self.line, error, "") from None
            line = self.line
            self._move_to(end)
            return line, value

    def _move_to(self, place: int) -> None:
        self.line += self._text.count("\n", self._at, place)
        self._at = place

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_VALUE:
            raise InputError(f"{self._name}, line {self.line}: a value of over {MAX_VALUE // MIB} MiB. Use JSON Lines.")
        if more := self._file.read(max(MIB, held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _broken(name: str, line: int, error: Exception, place: str) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        fault = f"isn't valid JSON ({error.msg.removesuffix(' at')}, at {place})"
    else:
        fault = "is nested too deeply" if isinstance(error, RecursionError) else "holds a number with too many digits"
    return InputError(f"{name}, line {line}: the row {fault}. Mend or remove it.")
