"""Rebuilds one large frame from its pieces. It trusts nothing in them."""

import binascii
from collections.abc import Iterator

from tokenroom_common.line import wire
from tokenroom_common.line.blocks import digest_of, most_blocks
from tokenroom_common.line.cache import BlockCache
from tokenroom_common.line.wire import EncodingError, Record
from tokenroom_common.line.zstd import zstd


class Unpacker:
    """Caches each block as it arrives, so a frame that breaks off need not start over."""

    def __init__(self, size: int, scope: bytes, cache: BlockCache) -> None:
        self.size = size
        self._scope = scope
        self._cache = cache
        self._decompressor: zstd.ZstdDecompressor | None = None
        self._pieces = self._unpacked_bytes = 0
        self._blocks: list[bytes] = []
        self._gaps: dict[bytes, list[int]] = {}
        """For each block that was referred to but is not in the cache: its places in the frame."""
        self._has_asked = False

    def add_piece(self, place: int, records: memoryview, now: float) -> None:
        if place != self._pieces:
            raise EncodingError("a piece is lost, repeated or out of order")
        self._pieces += 1
        for kind, body in _split(records):
            if kind == Record.REFERENCE:
                self._add_reference(bytes(body), now)
            else:
                self._add_content(self._unpack(kind, body), now)
            if len(self._blocks) > most_blocks(self.size):
                raise EncodingError("a frame has too many blocks")

    def ask_for_missing(self) -> list[bytes]:
        """After the last piece, return the digests of the blocks that must still be sent."""
        if self._gaps and self._has_asked:
            raise EncodingError("a block that was asked for did not come")
        self._has_asked, self._decompressor = True, None
        return list(self._gaps)

    def frame(self) -> bytes:
        if self._unpacked_bytes != self.size:
            raise EncodingError("a frame is shorter than announced")
        return b"".join(self._blocks)

    def _add_reference(self, digest: bytes, now: float) -> None:
        if self._has_asked or self._scope == wire.NO_SCOPE or len(digest) != wire.DIGEST_BYTES:
            raise EncodingError("a reference is not allowed here")
        if (content := self._cache.get(digest, now)) is None:
            self._gaps.setdefault(digest, []).append(len(self._blocks))
        self._count(len(content or b""))
        self._blocks.append(content or b"")

    def _add_content(self, content: bytes, now: float) -> None:
        if not 0 < len(content) <= wire.BLOCK_BYTES:
            raise EncodingError("a block is empty or unpacks past its limit")
        digest = b""
        if self._scope != wire.NO_SCOPE:
            digest = digest_of(content, self._scope)
            self._cache.put(digest, content, now)
        if not self._has_asked:
            self._count(len(content))
            self._blocks.append(content)
        elif places := self._gaps.pop(digest, None):
            self._count(len(content) * len(places))
            for place in places:
                self._blocks[place] = content
        else:
            raise EncodingError("a block is not the one that was asked for")

    def _unpack(self, kind: int, body: memoryview) -> bytes:
        match kind:
            case Record.TEXT:
                return bytes(body)
            case Record.BASE64:
                return binascii.b2a_base64(body, newline=False)
            case Record.COMPRESSED:
                self._decompressor = self._decompressor or zstd.ZstdDecompressor(
                    options={zstd.DecompressionParameter.window_log_max: wire.WINDOW_LOG}
                )
                try:
                    return self._decompressor.decompress(body, wire.BLOCK_BYTES + 1)
                except (zstd.ZstdError, EOFError):
                    raise EncodingError("a block cannot be decompressed") from None
        raise EncodingError("a record is of an unknown kind")

    def _count(self, size: int) -> None:
        self._unpacked_bytes += size
        if self._unpacked_bytes > self.size:
            raise EncodingError("a frame unpacks past its announced size")


def _split(records: memoryview) -> Iterator[tuple[int, memoryview]]:
    end = 0
    while end < len(records):
        kind, length = wire.RECORD.unpack_from(records, end)
        start = end + wire.RECORD.size
        if (end := start + length) > len(records):
            raise EncodingError("a record is cut short")
        yield kind, records[start:end]
