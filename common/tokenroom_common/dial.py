"""Opens one WebSocket to one relay, and says plainly why it could not."""

import contextlib
import hashlib
import ssl
import time
from functools import cached_property, partial
from http import HTTPStatus
from typing import Any, cast
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidMessage, InvalidStatus, WebSocketException

from tokenroom_common import transport
from tokenroom_common.hostnames import is_local
from tokenroom_common.os_errors import plain_reason
from tokenroom_common.settings import RoomSettings
from tokenroom_protocol.errors import ForbiddenError, SetupError, TokenroomError, UnreachableError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.text import printable, shorten

_CONTROL_FRAME_BYTES = 131


class _WrongCertificateError(ValueError):
    pass


class Connection(transport.Tap, ClientConnection):
    """Notes when bytes arrive, since a large frame may take minutes to complete."""

    bytes_at = 0.0
    mid_message = False

    def __init__(self, *arguments: Any, fingerprint: str = "", **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._fingerprint = fingerprint

    async def handshake(self, *arguments: Any, **options: Any) -> None:
        # Before the upgrade request, which holds the token.
        if self._fingerprint:
            certificate = self.transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
            if hashlib.sha256(certificate).hexdigest() != self._fingerprint:
                raise _WrongCertificateError
        await super().handshake(*arguments, **options)

    def data_received(self, data: bytes) -> None:
        self.bytes_at = time.monotonic()
        if len(data) > _CONTROL_FRAME_BYTES:
            self.mid_message = True
        super().data_received(data)


def display_url(url: str) -> str:
    """Without the query and the user name, where a token may stand."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def _unverified() -> ssl.SSLContext:
    """For a pinned certificate: its fingerprint says more than an authority or a name could."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class Dialer:
    def __init__(self, settings: RoomSettings, address: str, role: Role) -> None:
        self._settings = settings
        self._query = {"token": settings.token, "address": address, "role": role}

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return self._settings.tls_context()

    async def dial(self, url: str) -> Connection:
        """Raises UnreachableError where trying again may help, and another error where not."""
        parts = urlsplit(url)
        query = urlencode(dict(parse_qsl(parts.query)) | self._query, quote_via=quote)
        fingerprint = parts.fragment.removeprefix("sha256=").lower()
        tls = None if parts.scheme == "ws" else _unverified() if fingerprint else self._tls
        try:
            connection = await connect(
                parts._replace(path=parts.path or "/", query=query, fragment="").geturl(),
                ssl=tls,
                proxy=None if is_local(parts.hostname or "") else True,
                additional_headers={transport.PIECES_HEADER: "1"},
                user_agent_header="tokenroom",
                create_connection=cast(Any, partial(Connection, fingerprint=fingerprint)),
                **transport.websocket_options(self._settings.limits),
            )
        except (OSError, WebSocketException, ImportError, ValueError) as error:
            raise self._explain(error, display_url(url)) from None
        assert isinstance(connection, Connection)
        for option in transport.SOCKET_OPTIONS:
            with contextlib.suppress(OSError, AttributeError):
                connection.transport.get_extra_info("socket").setsockopt(*option)
        return connection

    def _explain(self, error: Exception, url: str) -> TokenroomError:
        if isinstance(error, _WrongCertificateError):
            return SetupError(
                f"The relay at {url} does not have the certificate that was pinned. "
                "If it has a new one, join again with a new invitation."
            )
        if isinstance(error, ssl.SSLCertVerificationError):
            fix = "Join with an invitation, or set RVS_CA_FILE to the certificate that signed it."
            if "mismatch" in error.verify_message:
                fix = "Put a name that it was made out to into RVS_URL."
            return SetupError(
                f"The certificate of the relay at {url} is not trusted: "
                f"{error.verify_message.rstrip('.')}. {fix}"
            )
        if isinstance(error, InvalidStatus):
            status = error.response.status_code
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                return ForbiddenError(f"The relay at {url} refused the token. Check RVS_TOKEN.")
            body = bytes(error.response.body).decode(errors="replace").strip()
            reason = f"HTTP {status} {shorten(body, 120)}".strip()
        elif isinstance(error, ssl.SSLError) or (
            url.startswith("wss") and type(error) is ConnectionResetError
        ):
            reason = "the TLS handshake failed; for a relay without a certificate use ws://"
        elif isinstance(error, InvalidMessage):
            reason = "no WebSocket handshake came back; for a relay with a certificate use wss://"
        else:
            reason = plain_reason(error)
        token = self._query["token"]
        if isinstance(error, WebSocketException):  # these may quote the URL or a server's echo
            reason = reason.replace(f"={quote(token, safe='')}", "=...")
        return UnreachableError(
            f"Cannot reach the relay at {url}: {printable(reason).rstrip('.')}."
        )
