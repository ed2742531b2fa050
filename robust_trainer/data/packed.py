"""Unpacks a compressed file a piece at a time, through all of the streams that were joined in it."""

import bz2
import lzma
from collections.abc import Iterator
from functools import partial
from typing import IO

import pyarrow as pa

_DECOMPRESSORS = {"xz": lzma.LZMADecompressor, "bz2": bz2.BZ2Decompressor}


def unpacked(packed: IO[bytes], codec: str, size: int) -> Iterator[bytes]:
    """Pieces of ``size`` bytes, but for the last."""
    if codec not in _DECOMPRESSORS:
        with pa.CompressedInputStream(packed, codec) as file:
            yield from iter(partial(file.read, size), b"")
        return
    gathered = bytearray()
    for piece in _streams(packed, codec, size):
        gathered += piece
        if len(gathered) >= size:
            yield bytes(gathered[:size])
            del gathered[:size]
    if gathered:
        yield bytes(gathered)


def _streams(packed: IO[bytes], codec: str, size: int) -> Iterator[bytes]:
    """``lzma.open`` and ``bz2.open`` end in silence at padding, or at a later stream whose start is damaged."""
    waiting = b""
    while waiting := waiting or packed.read(size):
        if not (waiting := waiting.lstrip(b"\0")):
            continue
        stream = _DECOMPRESSORS[codec]()
        yield stream.decompress(waiting, size)
        while not stream.eof:
            more = b""
            if stream.needs_input and not (more := packed.read(size)):
                raise EOFError("it is cut short")
            yield stream.decompress(more, size)
        waiting = stream.unused_data
