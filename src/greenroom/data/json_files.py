"""JSON Lines and JSON, told apart by content, and read a row at a time."""

import io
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
# Strings are matched, also one that the end of the buffer cuts, only so that what is inside them is passed over.
_SLACK = re.compile(r""""(?:[^"\\]|\\[\s\S]?)*+"?|(?P<slack>//.*(?=\n)|,(?=\s*[}\]]))|(?://|#|```).*""")
_NEAR_END = re.compile(r",?\s*+(?://.*+|[\s\S]{0,16})\Z")
_DECODER = json.JSONDecoder(strict=False)


def json_rows(file: IO[str], name: str) -> Iterator[tuple[int, Any]]:
    """Each row, with the number of the line on which it starts."""
    is_lines = _is_json_lines(file)
    file.seek(0)
    return _read_lines(file, name) if is_lines else _read_document(file, name)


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
            yield from _Cursor(io.StringIO(line.rstrip()), name, number).values()
        else:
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
    values = cursor.values()
    first = list(islice(values, 2))
    if len(first) == 1 and _may_hold_rows(first[0][1], name):
        yield from ((first[0][0], row) for row in rows_of(first[0][1]))
    else:
        yield from chain(first, values)


def _may_hold_rows(value: Any, name: str) -> bool:
    """The only row of a JSON Lines file may have a list of objects in it, such as a question's choices."""
    if not isinstance(value, dict):
        return False
    return name.lower().endswith((".json", ".json.gz")) or not any(isinstance(part, str) for part in value.values())


class _Cursor:
    """A place in a JSON file, of which only a stretch is in memory."""

    def __init__(self, file: IO[str], name: str, line: int = 1) -> None:
        self._file, self._name = file, name
        self._text, self._at, self.line = "", 0, line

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

    def values(self) -> Iterator[tuple[int, Any]]:
        while not self.at_end():
            yield self.value()

    def value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or _NEAR_END.match(self._text, error.pos)
                if (may_be_cut and self._read_more()) or self._blank_slack():
                    continue
                below = self._text.count("\n", self._at, error.pos)
                place = f"line {self.line + below}" if below else f"its character {error.pos - self._at + 1}"
                raise _broken(self._name, self.line, error, place) from None
            except (ValueError, RecursionError) as error:
                raise _broken(self._name, self.line, error, "") from None
            line = self.line
            self._move_to(end)
            return line, value

    def _blank_slack(self) -> bool:
        """Put spaces for the comments and closing commas that people type, and say if there were any."""
        rest = self._text[self._at :]
        mended = _SLACK.sub(lambda found: " " * len(found[0]) if found["slack"] else found[0], rest)
        if mended != rest:
            self._text, self._at = mended, 0
        return mended != rest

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
