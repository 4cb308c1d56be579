"""Turns one large frame into pieces, leaving out the blocks that the other end already has."""

import binascii
import contextlib

from tokenroom_common.line import wire
from tokenroom_common.line.blocks import Block, cut_by_content, cut_evenly, digest_of
from tokenroom_common.line.cache import BlockCache
from tokenroom_common.line.wire import EncodingError, Flag, Kind, Record
from tokenroom_common.line.zstd import zstd

_LEAST_WINDOW_LOG = 12


class Packer:
    """Packs each piece only when its turn comes, and so can refer to all that left before it.

    The frame has a zstd stream of its own. With `level=None` its text is not compressed.
    """

    def __init__(
        self, number: int, frame: bytes, scope: bytes, cache: BlockCache, level: int | None
    ) -> None:
        self.number = number
        self.pieces_sent = 0
        self._frame = frame
        self._scope = scope
        self._cache = cache
        self._level = level
        self._compressor: zstd.ZstdCompressor | None = None
        self._referenced: dict[bytes, Block] = {}
        self._is_resending = False
        self._blocks = cut_evenly(frame) if scope == wire.NO_SCOPE else cut_by_content(frame)
        self._next_block = next(self._blocks, None)

    @property
    def is_sent(self) -> bool:
        return self._next_block is None

    @property
    def may_be_missed(self) -> bool:
        """Whether the other end may yet ask for blocks."""
        return bool(self._referenced)

    def next_piece(self, size: int, now: float) -> bytes:
        """Return a piece of about this size."""
        records = bytearray()
        while self._next_block is not None and len(records) < size:
            kind, body = self._pack(self._next_block, now)
            records += wire.RECORD.pack(kind, len(body))
            records += body
            self._next_block = next(self._blocks, None)
        flags, opening = Flag(0), b""
        if not self.pieces_sent:
            flags, opening = Flag.FIRST, wire.OPENING.pack(len(self._frame), self._scope)
        if self.is_sent:
            flags, self._compressor = flags | Flag.LAST, None
        head = wire.PIECE.pack(Kind.PIECE, self.number, self.pieces_sent, flags)
        self.pieces_sent += 1
        return b"".join((head, opening, records))

    def resend(self, digests: list[bytes]) -> None:
        """Have the next pieces carry the blocks that the other end lacks."""
        if not digests or not self._referenced.keys() >= set(digests):
            raise EncodingError("asked for a block that no piece referred to")
        missing = [self._referenced[digest] for digest in dict.fromkeys(digests)]
        self._referenced, self._is_resending = {}, True
        self._next_block, self._blocks = missing[0], iter(missing[1:])

    def _pack(self, block: Block, now: float) -> tuple[Record, bytes]:
        content = self._frame[block.start : block.end]
        if self._scope != wire.NO_SCOPE:
            digest = digest_of(content, self._scope)
            if not self._is_resending and self._cache.get(digest, now) is not None:
                self._referenced[digest] = block
                return Record.REFERENCE, digest
            self._cache.put(digest, content, now)
        # Without padding, base64 decodes and encodes again to exactly the same text.
        if block.may_be_base64 and not content.endswith(b"="):
            with contextlib.suppress(binascii.Error):
                return Record.BASE64, binascii.a2b_base64(content, strict_mode=True)
        if self._level is None:
            return Record.TEXT, content
        self._compressor = self._compressor or _compressor(self._level, len(self._frame))
        return Record.COMPRESSED, self._compressor.compress(content, self._compressor.FLUSH_BLOCK)


def _compressor(level: int, frame_bytes: int) -> zstd.ZstdCompressor:
    """Return a compressor whose tables suit the frame. zstd's own would suit an endless stream."""
    window_log = min(max(frame_bytes.bit_length(), _LEAST_WINDOW_LOG), wire.WINDOW_LOG)
    parameter = zstd.CompressionParameter
    options: dict[int, int] = {
        parameter.compression_level: level,
        parameter.window_log: window_log,
        parameter.hash_log: window_log - 2,
        parameter.chain_log: window_log - 3,
    }
    return zstd.ZstdCompressor(options=options)
