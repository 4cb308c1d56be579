"""The binary messages of the compact encoding, and the limits that both ends agree on."""

import struct
from enum import IntEnum, IntFlag

from tokenroom_protocol.limits import KIB, MIB


class Kind(IntEnum):
    """The first byte of a message."""

    CHUNKS = 2  # 0 and 1 begin the pieces of the older encoding
    HEARTBEAT = 3
    PIECE = 4
    ABORT = 5
    MISSING = 6
    ACK = 7
    RATE = 8
    LOCAL = 9


class Flag(IntFlag):
    FIRST = 1
    LAST = 2


class Record(IntEnum):
    """What a record in a piece holds."""

    TEXT = 0
    COMPRESSED = 1
    BASE64 = 2
    """The bytes that a block of base64 stands for."""
    REFERENCE = 3
    """The digest of a block that has crossed the line before."""


NUMBERED = struct.Struct("!BI")
"""A kind, and the number of a transfer, a count of pieces or a rate."""
PIECE = struct.Struct("!BIIB")
"""The kind, the number of the transfer, the piece's place in it, and flags."""
OPENING = struct.Struct("!Q16s")
"""Follows in a transfer's first piece: the size of the frame, and its scope."""
RECORD = struct.Struct("!BH")
"""What a record holds, and its length."""

NUMBERS = 2**32
"""Numbers and counts wrap around at this."""
DIGEST_BYTES = 12
NO_SCOPE = bytes(16)
"""The scope of a frame whose blocks are not cached."""
BLOCK_BYTES = 16 * KIB
"""The size of the largest block, unpacked."""
WINDOW_LOG = 20
"""zstd may look back this far, as a power of two."""
OPEN_TRANSFERS = 256
OPEN_BYTES = 64 * MIB
"""No transfer opens while the open ones add up to this."""
HEARTBEAT_BYTES = 64 * KIB
SHORT_BYTES = 256 * KIB
"""The size of the largest message of chunks or of a heartbeat's changes."""
PEER_HEARTBEATS, RELAY_HEARTBEATS = 2, 4096
"""How many senders' heartbeats the receiver remembers from a peer, and from the relay."""


class EncodingError(ValueError):
    """The other end broke the rules of the encoding, so the connection cannot go on."""
