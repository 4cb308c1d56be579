"""Loads a relay's or a forwarder's TLS certificate, or creates a self-signed one that peers pin."""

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

from tokenroom_cli.settings import Settings
from tokenroom_common import storage
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import SetupError

_LIFETIME = datetime.timedelta(days=20 * 365)


@dataclass(frozen=True)
class Certificate:
    path: Path
    context: ssl.SSLContext
    fingerprint: str
    host_names: list[str]
    addresses: list[str]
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
        addresses: list[str] = []
        with contextlib.suppress(x509.ExtensionNotFound):
            alternatives = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName)
            names = [
                n for n in alternatives.value.get_values_for_type(x509.DNSName) if "*" not in n
            ]
            addresses = [str(a) for a in alternatives.value.get_values_for_type(x509.IPAddress)]
        fingerprint = leaf.fingerprint(hashes.SHA256()).hex()
        return cls(cert, context, fingerprint, names, addresses, leaf.issuer == leaf.subject)

    @classmethod
    def load_or_create(cls, home: Path, names: list[str], role: str = "relay") -> "Certificate":
        """Return the self-signed certificate. It is never renewed, because peers pin it."""
        cert, key = _paths(home, role)
        if not cert.exists():
            _create(home, role, ["localhost", "127.0.0.1", "::1", socket.gethostname(), *names])
        return cls.load(cert, key)

    def covers(self, host: str) -> bool:
        name = _alternative_name(host)
        known = {known.lower() for known in (*self.host_names, *self.addresses)}
        return name is not None and str(name.value).lower() in known

    def lacks(self, hosts: list[str]) -> str | None:
        """Return what follows if it is made out to none of a forwarder's names."""
        if any(map(self.covers, hosts)):
            return None
        return (
            f"{self.path} is not made out to {hosts[0]}. Members pin it, and do not mind. But a "
            "program that checks host names will refuse it through the forwarder. For those, "
            "renew the certificate and invite everyone again."
        )


def hub_certificate(settings: Settings) -> Certificate | None:
    """Return the certificate that the settings give the relay, or else the one that it has made."""
    paths = _paths(settings.home, "relay")
    return given_certificate(settings) or (Certificate.load(*paths) if paths[0].exists() else None)


def given_certificate(settings: Settings) -> Certificate | None:
    if settings.tls_cert and settings.tls_key:
        return Certificate.load(settings.tls_cert, settings.tls_key)
    if settings.tls_cert or settings.tls_key:
        raise SetupError("--tls-cert and --tls-key go together. Give both or neither.")
    return None


def _paths(home: Path, role: str) -> tuple[Path, Path]:
    return home / f"{role}-cert.pem", home / f"{role}-key.pem"


def _create(home: Path, role: str, names: list[str]) -> None:
    cert_path, key_path = _paths(home, role)
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"tokenroom {role}")])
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
    storage.write_atomically(key_path, private)
    # The certificate goes last, because its presence means that both files are complete.
    storage.write_atomically(cert_path, certificate.public_bytes(pem))


def _alternative_name(name: str) -> x509.GeneralName | None:
    with contextlib.suppress(ValueError):
        return x509.IPAddress(ipaddress.ip_address(name))
    with contextlib.suppress(ValueError):
        return x509.DNSName(name.encode("idna").decode())
    return None
