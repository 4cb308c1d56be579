"""Cuts an encoded frame into blocks, so that the same content always gives the same blocks."""

import hashlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from pyfastcdc import FastCDC

from tokenroom_common.line.wire import BLOCK_BYTES, DIGEST_BYTES
from tokenroom_protocol.limits import KIB

_BEFORE_BASE64 = (re.compile(rb";base64,"), re.compile(rb'"transcribe": ?"'))
"""What precedes a picture and a recording. One pattern for both would search far more slowly."""
_LEAST_BASE64_BYTES = KIB
_BASE64_BLOCK_BYTES = 6 * KIB  # as bytes, it takes 37 ms at 1 Mbit/s
_PADDED_BYTES = 4


class Block(NamedTuple):
    """A range of a frame."""

    start: int
    end: int
    may_be_base64: bool = False


def cut_by_content(frame: bytes) -> Iterator[Block]:
    """Yield blocks whose borders follow the content, so an insertion changes only its own."""
    chunker, position = FastCDC(4 * KIB, max_size=BLOCK_BYTES), 0
    for start, end in [*_base64_ranges(frame), (len(frame), len(frame))]:
        for chunk in chunker.cut_buf(memoryview(frame)[position:start]):
            yield Block(position + chunk.offset, position + chunk.offset + chunk.length)
        for offset in range(start, end, _BASE64_BLOCK_BYTES):
            yield Block(offset, min(offset + _BASE64_BLOCK_BYTES, end), may_be_base64=True)
        position = end


def cut_evenly(frame: bytes) -> Iterator[Block]:
    for offset in range(0, len(frame), BLOCK_BYTES):
        yield Block(offset, min(offset + BLOCK_BYTES, len(frame)))


def most_blocks(frame_bytes: int) -> int:
    """Return how many blocks a frame of this size can have."""
    return 4 * (frame_bytes // _LEAST_BASE64_BYTES + 1)


def digest_of(content: bytes, scope: bytes) -> bytes:
    """Return a block's name. The same content has another name in each scope."""
    return hashlib.blake2b(content, digest_size=DIGEST_BYTES, salt=scope).digest()


def _base64_ranges(frame: bytes) -> Iterator[tuple[int, int]]:
    """Yield where pictures and recordings lie, without their last group, which may be padded."""
    starts = sorted(match.end() for mark in _BEFORE_BASE64 for match in mark.finditer(frame))
    quote = 0
    for start in starts:
        if start > quote:
            if (quote := frame.find(b'"', start)) < 0:
                return
            if (length := (quote - start - 1) // _PADDED_BYTES * 4) >= _LEAST_BASE64_BYTES:
                yield start, start + length
