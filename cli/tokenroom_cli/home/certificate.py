"""Loads the relay's TLS certificate, or creates a self-signed one that peers pin."""

import contextlib
import datetime
import ipaddress
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tokenroom_common import storage
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import SetupError

_CERT_FILE, _KEY_FILE = "relay-cert.pem", "relay-key.pem"
_LIFETIME = datetime.timedelta(days=20 * 365)


@dataclass(frozen=True)
class Certificate:
    path: Path
    context: ssl.SSLContext
    fingerprint: str
    host_names: list[str]
    self_signed: bool

    @classmethod
    def load(cls, cert: Path, key: Path) -> "Certificate":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(cert, key, password="")  # never prompt for a passphrase
            leaf = x509.load_pem_x509_certificates(cert.read_bytes())[0]
        except (OSError, ValueError) as error:
            invalid = isinstance(error, ssl.SSLError | ValueError)
            raise SetupError(
                f"Cannot use the certificate {cert} with the key {key}: "
                f"{'they are invalid or do not match' if invalid else plain_reason(error)}. "
                "Give a PEM certificate and its unencrypted key."
            ) from None
        names: list[str] = []
        with contextlib.suppress(x509.ExtensionNotFound):
            alternatives = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName)
            names = [
                n for n in alternatives.value.get_values_for_type(x509.DNSName) if "*" not in n
            ]
        fingerprint = leaf.fingerprint(hashes.SHA256()).hex()
        return cls(cert, context, fingerprint, names, leaf.issuer == leaf.subject)

    @classmethod
    def load_or_create(cls, home: Path, names: list[str]) -> "Certificate":
        """Return the self-signed certificate. It is never renewed, because peers pin it."""
        if not (home / _CERT_FILE).exists():
            _create(home, ["localhost", "127.0.0.1", "::1", socket.gethostname(), *names])
        return cls.load(home / _CERT_FILE, home / _KEY_FILE)


def _create(home: Path, names: list[str]) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "tokenroom relay")])
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)
    alternatives = [name for text in dict.fromkeys(names) if (name := _alternative_name(text))]
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + _LIFETIME)
        # Not a CA: a program that trusts this file must not also trust us for other sites.
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName(alternatives), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    storage.write_atomically(home / _KEY_FILE, private)
    # The certificate goes last, because its presence means that both files are complete.
    storage.write_atomically(home / _CERT_FILE, certificate.public_bytes(pem))


def _alternative_name(name: str) -> x509.GeneralName | None:
    with contextlib.suppress(ValueError):
        return x509.IPAddress(ipaddress.ip_address(name))
    with contextlib.suppress(ValueError):
        return x509.DNSName(name.encode("idna").decode())
    return None
