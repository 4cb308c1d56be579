"""A forwarder's certificate and secret. They are kept, so that its line outlasts a restart.

A child process creates them, because the `cryptography` package would cost the forwarder 10 MB for
as long as it runs.
"""

import hashlib
import os
import re
import secrets
import ssl
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tokenroom_common import storage
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import SetupError
from tokenroom_relay.forwarding.via_line import SECRET_PATTERN

_CERT, _KEY, _SECRET = "forwarder-cert.pem", "forwarder-key.pem", "forwarder.toml"
_VERSION = 1
_NEW_LINE = "to get a new line, and give that to `tokenroom via` on the hub."


class Identity(NamedTuple):
    tls: ssl.SSLContext
    fingerprint: str
    secret: str


def load_or_create(home: Path) -> Identity:
    if not all(os.access(home / name, os.F_OK) for name in (_CERT, _SECRET)):
        command = [sys.executable, "-P", "-m", __name__, str(home)]
        if (child := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SetupError(child.stderr.strip() or f"Cannot create a certificate in {home}.")
    return Identity(*_load_certificate(home / _CERT, home / _KEY), _load_secret(home / _SECRET))


def _load_certificate(cert: Path, key: Path) -> tuple[ssl.SSLContext, str]:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        tls.load_cert_chain(cert, key, password="")  # never prompt for a passphrase
        return tls, hashlib.sha256(ssl.PEM_cert_to_DER_cert(cert.read_text())).hexdigest()
    except (OSError, ValueError) as error:
        is_damaged = isinstance(error, ssl.SSLError | ValueError)
        raise SetupError(
            f"Cannot use {cert} with {key}: "
            f"{'one is damaged' if is_damaged else plain_reason(error)}. Delete both {_NEW_LINE}"
        ) from None


def _load_secret(path: Path) -> str:
    if_lost = f"Delete it {_NEW_LINE}"
    secret = storage.read_toml(path, _VERSION, if_lost=if_lost).get("secret")
    if not (isinstance(secret, str) and re.fullmatch(SECRET_PATTERN, secret)):
        raise storage.DamagedFileError(f"{path} is damaged. {if_lost}")
    return secret


def _create(home: Path) -> None:
    from tokenroom_cli.home.certificate import Certificate
    from tokenroom_cli.home.hosted_room import locked_home

    with locked_home(home):
        Certificate.load_or_create(home, [], "forwarder")
        if not (home / _SECRET).exists():
            storage.write_toml(home / _SECRET, _VERSION, {"secret": secrets.token_urlsafe(24)})


if __name__ == "__main__":
    try:
        _create(Path(sys.argv[1]))
    except SetupError as error:
        sys.exit(error.message)
