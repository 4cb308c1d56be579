"""Makes and checks login codes, which prove that someone just read the operator's key."""

import hmac
import secrets
import struct

from tokenroom_common import signing
from tokenroom_common.signing import OperatorKey

_PURPOSE = b"tokenroom console login 1\n"
_CLAIM = struct.Struct(">d6s")  # when it was made, and a nonce
_MAC_BYTES = 16


def make(key: OperatorKey, now: float) -> str:
    claim = _CLAIM.pack(now, secrets.token_bytes(6))
    return signing.encode(claim + _mac(key, claim))


def made_at(key: OperatorKey, code: str) -> float | None:
    """Return when a code was made, or None unless this key made exactly this code."""
    try:
        claim = signing.decode(code)[: _CLAIM.size]
    except ValueError:
        return None
    # Compared as text: base64 has several spellings of the same bytes, and a code works once.
    if not hmac.compare_digest(code, signing.encode(claim + _mac(key, claim))):
        return None
    return float(_CLAIM.unpack(claim)[0])


def _mac(key: OperatorKey, claim: bytes) -> bytes:
    """Return a keyed hash. Unlike a signature, it makes a link that fits on one line."""
    return hmac.digest(key.private.encode(), _PURPOSE + claim, "sha256")[:_MAC_BYTES]
