"""Finds the encoding of a text file: UTF-8 where it reads as that, and otherwise what chardet says."""

import codecs
import re
from collections.abc import Iterator
from itertools import islice

from ..compat.readers import detect_encoding, knows_code_pages
from .files import DataFile
from .rows import BadFile

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_WORD = re.compile(rb'[^\s",;]{1,200}')
_SAMPLED_WORDS = 5000
_LONGEST_LINE = 1 << 16
_LEAST_CONFIDENCE = 0.1
_ASK = "Save it as UTF-8, or pass its encoding= (dataset_encoding in the command), such as 'cp1252'."


def is_wide(head: bytes) -> bool:
    """Whether these bytes have the zeros of UTF-16 or UTF-32, which pass for ASCII."""
    return head.count(0) * 100 > len(head)


def find_encoding(file: DataFile, chunk: bytes, is_first: bool) -> str:
    """``chunk`` is the first that is more than plain ASCII. A byte-order mark overrides the user's encoding."""
    is_marked = is_first and chunk.startswith(_MARKS)
    if file.given_encoding and not is_marked:
        return file.given_encoding
    if is_marked or (is_first and is_wide(chunk)):
        return _detected(file, chunk)
    return "utf-8" if _is_utf8(chunk) else _detected(file, _sample(file))


def _is_utf8(chunk: bytes) -> bool:
    """Whether it is, but for some damage. A detector would take one bad byte as proof of another encoding."""
    text = chunk.decode("utf-8", "ignore")
    damaged = len(chunk) - len(text.encode())
    sound = len(text) - len(text.encode("ascii", "ignore"))
    return not damaged or sound > damaged


def _detected(file: DataFile, sample: bytes) -> str:
    name, confidence = detect_encoding(sample)
    if name is None:
        raise BadFile(f"it can't be decoded, since it has zero bytes or others that fit no encoding. {_ASK}")
    encoding = codecs.lookup(name).name.removesuffix("-sig")
    if encoding.startswith(("utf-8", "utf-16", "utf-32")):
        return encoding
    if not knows_code_pages():
        raise BadFile(f"it is not UTF-8, and only chardet 7.8 or later can tell its encoding. {_ASK}")
    text = sample.decode(encoding, "replace")
    if confidence < _LEAST_CONFIDENCE:
        # A few quotation marks or accents, as Excel leaves in English, give little to go by.
        if text != sample.decode("cp1252", "replace"):
            raise BadFile(f"it is not UTF-8, and has too little to show its encoding; it may be {name}. {_ASK}")
        encoding = "cp1252"
    file.warnings.add(
        f"It is not UTF-8, and was read as {encoding}, which gives {text[:80]!r}. "
        "If that is wrong, pass encoding= or save the file as UTF-8."
    )
    return encoding


def _sample(file: DataFile) -> bytes:
    """The words that are not ASCII, from anywhere in the file. English and JSON around them would drown them out."""
    words: list[bytes] = []
    for number, line in _lines_beyond_ascii(file):
        if line.decode("utf-8", "ignore").encode() == line:
            raise BadFile(f"this line reads as UTF-8 and others don't, as if two files were joined. {_ASK}", number)
        if len(words) < _SAMPLED_WORDS:
            found = (word[0] for word in _WORD.finditer(line) if not word[0].isascii())
            words += islice(found, _SAMPLED_WORDS)
    return b" ".join(words) + b" "


def _lines_beyond_ascii(file: DataFile) -> Iterator[tuple[int, bytes]]:
    number = 1
    unfinished = b""
    for chunk in file.chunks():
        *lines, unfinished = (unfinished + chunk).splitlines(keepends=True)
        yield from ((at, line) for at, line in enumerate(lines, number) if not line.isascii())
        number += len(lines)
        if len(unfinished) > _LONGEST_LINE:
            start, _, unfinished = unfinished.rpartition(b" ")
            unfinished = unfinished[-_LONGEST_LINE:]
            if not start.isascii():
                yield number, start
    if not unfinished.isascii():
        yield number, unfinished
