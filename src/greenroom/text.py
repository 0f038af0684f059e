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
_LATIN_PAGES = ("cp1252", "cp1250", "cp1254", "mac_roman")
_OTHER_PAGES = ("cp1251", "koi8-r", "cp1253", "cp1255", "cp1256", "cp874", "gb18030", "big5", "cp932", "cp949")
# Control characters but tab and line feed, the marks that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with all that a terminal would obey shown as an escape, such as `\\x1b`. Tabs and line feeds stay."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def read_text(path: str | Path, limit: int = MAX_TEXT_BYTES) -> str:
    """The content of a file of up to `limit` bytes, in any common encoding, with every line end as a line feed."""
    with _explaining(path), Path(path).open("rb") as file:
        content = file.read(limit + 1)
        if len(content) > limit:
            raise InputError(f"{path} is over the limit of {limit / MIB:g} MiB. Is it the right file?")
        return io.TextIOWrapper(io.BytesIO(content), _find_encoding(io.BytesIO(content), path)).read()


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """Open a file of any size, gzipped or not, to be read as `read_text` would read it."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with _explaining(path), opener(path, "rb") as file:
        encoding = encoding or _find_encoding(file, path)
        file.seek(0)
        with io.TextIOWrapper(file, "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding) as text:
            yield text


@contextmanager
def _explaining(path: str | Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"No such file: {path}") from None
    except UnicodeError as error:
        raise InputError(f"Can't read {path} as text: {error}. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}") from None


def _find_encoding(file: IO[bytes], path: str | Path) -> str:
    head = file.read(4096)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark: ASCII characters have a zero on one side.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if min(even, odd) * 10 < max(even, odd) > len(head) / 20 + 1:
        return "utf-16-be" if even > odd else "utf-16-le"
    if head.startswith((b"PK\x03\x04", b"\x1f\x8b")) or even + odd > len(head) / 10 + 1:
        raise InputError(f"{path} is a binary file, not text. Unpack it, or export it as text.")
    file.seek(0)
    place = _first_fault_as_utf8(file)
    return "utf-8-sig" if place is None else _guess_code_page(file, place, path)


def _first_fault_as_utf8(file: IO[bytes]) -> int | None:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        while chunk := file.read(MIB):
            decoder.decode(chunk)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return file.tell() - len(error.object) + error.start
    return None


def _guess_code_page(file: IO[bytes], fault: int, path: str | Path) -> str:
    """The likeliest legacy encoding. Nothing in a file names it, so a warning shows how the guess reads."""
    file.seek(max(0, fault - MIB))
    lines = [line for line in (file.read(2 * MIB) + file.readline(MIB)).splitlines() if not line.isascii()]
    sample = b"\n".join(dict.fromkeys(lines))
    # A line of legacy text is seldom valid UTF-8 by chance. Many such lines mean UTF-8 with damage in it.
    mixed = sum("\ufffd" not in line.decode(errors="replace") for line in lines) * 4 >= len(lines)
    if mixed or not (encoding := _likeliest_page(sample)):
        file.seek(0)
        line = 1 + sum(file.read(min(MIB, fault - start)).count(b"\n") for start in range(0, fault, MIB))
        cause = "other lines are" if mixed else "no other encoding fits"
        raise InputError(f"{path}, line {line} isn't UTF-8, and {cause}. Mend the line, or save the file as UTF-8.")
    text = sample.decode(encoding, errors="replace")
    start = next((place for place, character in enumerate(text) if not character.isascii()), 0)
    logger.warning(
        "%s isn't UTF-8. Read as %s, it has %r. If that is garbled, save it as UTF-8.",
        path,
        encoding,
        text[max(0, start - 20) : start + 40],
    )
    return encoding


def _likeliest_page(sample: bytes) -> str | None:
    import chardet

    # In Latin alphabets, letters outside ASCII stand alone or in pairs.
    runs = re.search(rb"[\x80-\xff]{3}|[\x81-\x9f].[\x81-\x9f].", sample)
    pages = _LATIN_PAGES + _OTHER_PAGES if runs else _LATIN_PAGES
    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=pages)
    scores = {codecs.lookup(guess["encoding"]).name: guess["confidence"] for guess in guesses if guess["encoding"]}
    # A few symbols, such as a curly quote, tell nothing, so the commonest page gets a head start.
    return max(scores, key=lambda page: scores[page] + 0.02 * (page == "cp1252"), default=None)
