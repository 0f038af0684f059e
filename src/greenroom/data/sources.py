"""From what the user names to its rows."""

from pathlib import Path
from typing import Any

from pydantic_core import from_json

from greenroom.data.rows import ListRows, Rows, SpooledRows
from greenroom.text import open_text


def open_rows(source: Any, splits: tuple[str, ...]) -> list[Rows]:
    if isinstance(source, str | Path):
        with open_text(source) as file:
            lines = enumerate(file, 1)
            return [SpooledRows(str(source), ((number, from_json(line)) for number, line in lines if line.strip()))]
    return [ListRows(source)]
