"""Text as people save it, and text that is safe to show."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from greenroom.errors import InputError

logger = logging.getLogger(__name__)

MIB = 2**20
MAX_TEXT_BYTES = 16 * MIB

_BYTE_ORDER_MARKS = {  # UTF-32's mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Control characters but tab and line feed, the marks that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with all that a terminal would obey shown as an escape, such as `\\x1b`. Tabs and line feeds stay."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def read_text(path: str | Path, limit: int = MAX_TEXT_BYTES) -> str:
    """The content of a small text file in any common encoding, with every line end as a line feed."""
    with open_text(path) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise InputError(f"{path} is over the limit of {limit / MIB:g} MiB for this kind of file. Is it the right one?")
    return text


@contextmanager
def open_text(path: str | Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """Open a text file of any size, gzipped or not, as `read_text` reads it."""
    try:
        with _open_bytes(Path(path)) as file:
            encoding = encoding or _find_encoding(file, path)
            file.seek(0)
            with io.TextIOWrapper(file, encoding) as text:
                yield text
    except FileNotFoundError:
        raise InputError(f"No such file: {path}") from None
    except UnicodeError as error:
        raise InputError(f"{path} isn't {encoding} text ({error}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}") from None


def _open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _find_encoding(file: IO[bytes], path: str | Path) -> str:
    head = file.read(4096)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    file.seek(0)
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        while chunk := file.read(MIB):
            decoder.decode(chunk)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        logger.warning("%s isn't UTF-8, and is read as Windows-1252.", path)
        return "cp1252"
    return "utf-8-sig"
