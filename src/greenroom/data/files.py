"""One data file, in whichever format."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from greenroom.data.json_files import json_rows
from greenroom.data.rows import Rows, SpooledRows, lines_of
from greenroom.data.tables import HEADER_LINES, find_header, table_rows
from greenroom.errors import InputError
from greenroom.text import open_text

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".csv": "table",
    ".tsv": "table",
    ".txt": "text",
}


def format_of(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def open_file(path: Path, encoding: str | None, expected: set[str]) -> Rows:
    """`expected` holds the column names by which a table's header is recognised."""
    kind = format_of(path)
    if kind is None:
        raise InputError(f"Can't tell the format of {path}. Save it as one of {', '.join(FORMATS)}.")
    if kind == "parquet":
        from greenroom.data.arrow import ParquetRows

        return ParquetRows(path)
    with open_text(path, encoding) as file:
        return SpooledRows(str(path), _text_rows(file, str(path), kind, expected))


def _text_rows(file: IO[str], name: str, kind: str, expected: set[str]) -> Iterator[tuple[int, Any]]:
    start = file.read(4096).lstrip()
    file.seek(0)
    if start.startswith("version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    # Under the name .txt, JSON Lines or a table would otherwise have its answers read as part of the prompts.
    if not start or kind == "json" or start.startswith(('{"', '[{"')):
        return json_rows(file, name)
    header = find_header(file, name, expected)
    is_table = header and (header.known > 1 or (header.width > 1 and header.separator == "\t"))
    if kind == "text" and not is_table:
        file.seek(0)
        return ((number, line.rstrip()) for number, line in enumerate(lines_of(file, name), 1) if line.strip())
    if not header:
        first = start.partition("\n")[0]
        raise InputError(
            f"No header in the first {HEADER_LINES} lines of {name} names a prompt column. It begins {first!r:.100}. "
            "Add a header such as `prompt,answer`, or set data.prompt_column to one of its names."
        )
    return table_rows(file, name, header)
