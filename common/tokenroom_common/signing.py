"""Makes and stores the operator's Ed25519 key, signs with it, and checks signatures."""

import base64
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from tokenroom_common import storage

KEY_FILE, _KEY_VERSION = "operator.toml", 1
_KEY_BYTES = 32
_IF_LOST = (
    "Restore it from a backup, or from a machine that joined with `invite --operator`. "
    "Or delete it to get a new key; every box then needs a new invitation."
)


def encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def decode(text: str) -> bytes:
    return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)


@dataclass(frozen=True)
class OperatorKey:
    private: str = field(repr=False)

    @classmethod
    def load(cls, home: Path) -> Self | None:
        path = home / KEY_FILE
        private = storage.read_toml(path, _KEY_VERSION, if_lost=_IF_LOST).get("private_key")
        if private is None and not path.is_file():
            return None
        try:
            key = cls(str(private or ""))
            key._key()
        except ValueError:
            raise storage.DamagedFileError(f"{path} holds no usable key. {_IF_LOST}") from None
        return key

    @classmethod
    def make(cls) -> Self:
        return cls(encode(secrets.token_bytes(_KEY_BYTES)))

    def save(self, home: Path) -> None:
        storage.write_toml(home / KEY_FILE, _KEY_VERSION, {"private_key": self.private})

    @property
    def public(self) -> str:
        return encode(self._key().public_key().public_bytes_raw())

    def sign(self, data: bytes) -> str:
        return encode(self._key().sign(data))

    def _key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(decode(self.private))


def is_signed_by(public_key: str, signature: str, data: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(decode(public_key)).verify(decode(signature), data)
    except (InvalidSignature, ValueError):
        return False
    return True
