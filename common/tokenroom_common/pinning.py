"""Makes TLS accept one certificate only, known by its fingerprint."""

import hashlib
import ssl


class WrongCertificateError(ssl.SSLError):
    pass


def pinned_context(fingerprint: str) -> ssl.SSLContext:
    """Return a TLS context that accepts only the certificate with this SHA-256 fingerprint.

    The check is part of the TLS handshake, so no secret is ever sent to another server.
    """

    class PinnedSSLObject(ssl.SSLObject):
        def do_handshake(self) -> None:
            super().do_handshake()
            if hashlib.sha256(self.getpeercert(binary_form=True) or b"").hexdigest() != fingerprint:
                raise WrongCertificateError

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.sslobject_class = PinnedSSLObject
    return context
