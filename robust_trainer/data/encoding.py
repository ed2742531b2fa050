"""Finds the encoding of a text file: UTF-8 where it reads as that, and otherwise what chardet is sure of."""

import codecs
import re
from collections.abc import Iterator

from ..compat.readers import detect_encoding
from .files import DataFile
from .rows import MOST_BYTES_A_CHARACTER, BadFile

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_WORD = re.compile(rb'[^\s",;]+')
_LEAST_CONFIDENCE = 0.03  # The scale is low: French in JSON gets 0.08, and a code page that chardet lacks 0.01.
_ASK = "Save it as UTF-8, or pass its encoding= (dataset_encoding in the command), such as 'cp1252'."
_UNSURE = f"it is not UTF-8 text, and its encoding can't be told for sure. {_ASK}"


def is_wide(head: bytes) -> bool:
    """Whether these bytes have the zeros of UTF-16 or UTF-32, which pass for ASCII."""
    return head.count(0) * 100 > len(head)


def find_encoding(file: DataFile, chunk: bytes, is_first: bool) -> str:
    """The file's encoding, from its first chunk that is more than ASCII. A byte-order mark overrides the user's."""
    is_marked = is_first and chunk.startswith(_MARKS)
    if file.given_encoding and not is_marked:
        return file.given_encoding
    if is_marked or (is_first and is_wide(chunk)):
        return _detected(chunk).removesuffix("-sig")
    return "utf-8" if _is_utf8(chunk) else _code_page(file, chunk)


def without_utf8_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The chunks of a file in a guessed code page. A line of UTF-8 among them would be garbled, so it raises."""
    for chunk in chunks:
        for line in chunk.splitlines():
            if not line.isascii() and (text := line.decode("utf-8", "ignore")).encode() == line:
                raise BadFile(f"{text[:80]!r} reads as UTF-8 and other lines don't, as in joined files. {_ASK}")
        yield chunk


def _is_utf8(chunk: bytes) -> bool:
    """Whether it is, but for some damage. chardet takes one bad byte as proof of another encoding."""
    text = chunk.decode("utf-8", "ignore")
    damaged = len(chunk) - len(text.encode())
    sound = len(text) - len(text.encode("ascii", "ignore"))
    return damaged <= sound + MOST_BYTES_A_CHARACTER if sound else not damaged


def _detected(sample: bytes) -> str:
    name, confidence = detect_encoding(sample)
    if name is None or confidence < _LEAST_CONFIDENCE:
        raise BadFile(_UNSURE)
    return codecs.lookup(name).name


def _code_page(file: DataFile, chunk: bytes) -> str:
    encoding = _detected(chunk)
    # Among English words, chardet is sure that even Russian ones are Windows-1252. So it is asked without them too.
    words = b" ".join(word for word in _WORD.findall(chunk) if not word.isascii())
    reading = words.decode(encoding, "replace")
    second_opinion, _ = detect_encoding(b" " + words + b" ")
    if second_opinion is None or words.decode(second_opinion, "replace") != reading:
        raise BadFile(_UNSURE)
    file.warnings.add(
        f"It is not UTF-8, and was read as {encoding}, which gives {reading[:80]!r}. "
        "If that is wrong, pass encoding= or save the file as UTF-8."
    )
    return encoding
