"""Login codes: proof that someone could read the operator's key a moment ago."""

import hmac
import secrets
import struct

from tokenroom_common import signing
from tokenroom_common.signing import OperatorKey

_PURPOSE = b"tokenroom console login 1\n"
_CLAIM = struct.Struct(">d6s")  # when it was made, and a nonce
_SEAL_BYTES = 16


def make(key: OperatorKey, now: float) -> str:
    claim = _CLAIM.pack(now, secrets.token_bytes(6))
    return signing.encode(claim + _seal(key, claim))


def made_at(key: OperatorKey, code: str) -> float | None:
    """None unless this key made exactly this code."""
    try:
        claim = signing.decode(code)[: _CLAIM.size]
    except ValueError:
        return None
    # Compared as text: base64 has several spellings of the same bytes, and a code works once.
    if not hmac.compare_digest(code, signing.encode(claim + _seal(key, claim))):
        return None
    return float(_CLAIM.unpack(claim)[0])


def _seal(key: OperatorKey, claim: bytes) -> bytes:
    """Both ends hold the key, and a keyed hash makes a link that fits on one line."""
    return hmac.digest(key.private.encode(), _PURPOSE + claim, "sha256")[:_SEAL_BYTES]
