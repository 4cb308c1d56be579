"""Opens a connection to a relay, or explains in plain words why that failed.

websockets dials, so it handles proxies, redirects and the opening handshake. Then a `Connection`
takes over the socket.
"""

import asyncio
import io
import secrets
import ssl
from collections.abc import Callable
from functools import cached_property, partial
from http import HTTPStatus
from typing import Any, NamedTuple, cast
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.client import ClientProtocol
from websockets.datastructures import Headers
from websockets.exceptions import InvalidMessage, InvalidStatus, WebSocketException
from websockets.protocol import State

from tokenroom_common import hub_key, ways
from tokenroom_common.connection import (
    COMPACT_HEADER,
    HUB_HEADER,
    INVITATION_HEADER,
    PIECES_HEADER,
    RELAY_HEADER,
    SILENT_LOGGER,
    Connection,
)
from tokenroom_common.hostnames import is_local
from tokenroom_common.inbox import Inbox
from tokenroom_common.line.cache import BlockCache
from tokenroom_common.line.receiver import Receiver
from tokenroom_common.line.sender import Sender
from tokenroom_common.os_errors import plain_reason
from tokenroom_common.outbox import Outbox
from tokenroom_common.pinning import WrongCertificateError, pinned_context
from tokenroom_common.settings import RoomSettings
from tokenroom_protocol.errors import ForbiddenError, SetupError, TokenroomError, UnreachableError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.members import UNKNOWN_TOKEN
from tokenroom_protocol.text import printable, shorten

_WRONG_NAME_CODES = (62, 64)  # OpenSSL's: made out to another host name, or IP address

_MakeEnds = Callable[[Headers], tuple[Outbox | Sender, Inbox]]


class OpenRelay(NamedTuple):
    """An open connection to a relay."""

    url: str
    connection: Connection
    has_extensions: bool


def display_url(url: str) -> str:
    """Return the URL without its query and user name, which may hold a token."""
    parts = urlsplit(url)
    path = "" if ways.is_far(url) else parts.path.rstrip("/")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"


class _ClientHandshake(ClientConnection):
    """Gives websockets the relay's HTTP response, and a `Connection` every byte after it."""

    def __init__(self, make_ends: _MakeEnds, protocol: ClientProtocol, **options: Any) -> None:
        super().__init__(protocol, **options)
        self._make_ends, self._client_protocol = make_ends, protocol
        self._socket: asyncio.Transport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._socket is not None:  # behind a proxy, a failed TLS handshake also ends here
            super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        stream = io.BytesIO(data)
        for line in stream:  # by lines, because the first frames may come in the same read
            super().data_received(line)
            if self.state is State.OPEN:
                assert self._socket is not None and self.response is not None
                outbox, inbox = self._make_ends(self.response.headers)
                self.opened = Connection(self._socket, self._client_protocol, outbox, inbox)
                self.opened.data_received(stream.read())


class Dialer:
    """Opens one peer's connections. They share a cache, so a reconnect resends little."""

    def __init__(self, settings: RoomSettings, address: str, role: Role) -> None:
        self._settings = settings
        self._query = {"token": settings.token, "address": address, "role": role}
        self._cache = BlockCache(settings.limits)
        self._headers = {PIECES_HEADER: "1", COMPACT_HEADER: secrets.token_hex(16)}

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return self._settings.tls_context()

    async def dial(self, url: str, invitation: str | None = None) -> tuple[Connection, Headers]:
        """Return a new connection, and the headers of the relay's response.

        Raises UnreachableError if trying again may help, and another TokenroomError if not.
        """
        parts, limits = urlsplit(url), self._settings.limits
        query = urlencode(dict(parse_qsl(parts.query)) | self._query, quote_via=quote)
        pin = parts.fragment.removeprefix("sha256=").lower()
        # Read each time, because the relay may start after us.
        proof = hub_key.proof(self._settings.home, self._query["token"])
        extra = {HUB_HEADER: proof, INVITATION_HEADER: invitation}
        try:
            handshake = await connect(
                parts._replace(path=parts.path or "/", query=query, fragment="").geturl(),
                ssl=None if parts.scheme == "ws" else pinned_context(pin) if pin else self._tls,
                proxy=None if is_local(parts.hostname or "") else True,
                additional_headers=self._headers | {n: v for n, v in extra.items() if v},
                user_agent_header="tokenroom",
                compression=None,
                max_size=limits.frame_bytes,
                open_timeout=limits.list_timeout_s,
                ping_interval=None,  # its keepalive takes a peer that is busy sending for dead
                logger=SILENT_LOGGER,
                create_connection=cast(Any, partial(_ClientHandshake, self._make_ends)),
            )
        except (OSError, WebSocketException, ImportError, ValueError) as error:
            explain = self._explain_far if ways.is_far(url) else self._explain
            raise explain(error, display_url(url)) from None
        assert isinstance(handshake, _ClientHandshake) and handshake.response is not None
        return handshake.opened, handshake.response.headers

    async def dial_in_turn(
        self, urls: list[str], timeout_s: float | None = None, invitation: str | None = None
    ) -> OpenRelay:
        """Return the first relay that admits us. If none does and one took `timeout_s`, raise
        TimeoutError."""
        likely, unlikely = await ways.sort_by_reach(urls)
        errors = []
        for url in [*likely, *unlikely]:
            short_s = self._settings.limits.link_reply_s / 2 if url in unlikely else None
            try:
                async with asyncio.timeout(timeout_s or short_s):
                    connection, headers = await self.dial(url, invitation)
                return OpenRelay(url, connection, RELAY_HEADER in headers)
            except TimeoutError:
                if timeout_s is None:
                    errors.append(self._explain(TimeoutError(), display_url(url)))
            except TokenroomError as error:
                if isinstance(error, ForbiddenError) and any(map(ways.is_far, urls)):
                    raise  # both ways lead to one hub
                errors.append(error)
        if len(errors) < len(urls):
            raise TimeoutError
        if any(isinstance(error, UnreachableError) for error in errors):
            raise UnreachableError(" ".join(error.message for error in errors))
        raise errors[0]

    def _make_ends(self, response: Headers) -> tuple[Outbox | Sender, Inbox]:
        """Return an outbox and an inbox for the best encoding that the relay speaks."""
        limits = self._settings.limits
        if COMPACT_HEADER not in response:
            pieces = RELAY_HEADER in response
            return Outbox(limits.outbox_bytes, pieces=pieces), Inbox(limits, pieces=pieces)
        if "known" not in response.get_all(COMPACT_HEADER):
            self._cache.shrink_to(0)
        sender = Sender(limits.outbox_bytes, self._cache, self._query["address"])
        return sender, Receiver(limits, self._cache, sender)

    def _explain_far(self, error: Exception, url: str) -> TokenroomError:
        """Say which hop is broken. A forwarder that has no hub accepts, and then closes."""
        if isinstance(error, WrongCertificateError):
            return SetupError(
                f"The forwarder at {url} does not lead to the hub's certificate, so it was sent "
                "nothing. If the hub has a new one, join again with a new invitation."
            )
        if isinstance(error, ConnectionResetError | BrokenPipeError | ssl.SSLEOFError):
            return UnreachableError(
                f"The forwarder at {url} answers, but passes nothing on to a hub. Check that the "
                "hub runs and has internet; `tokenroom doctor` there says more."
            )
        if isinstance(error, OSError) and not isinstance(error, ssl.SSLError):
            return UnreachableError(f"Cannot reach the forwarder at {url}: {plain_reason(error)}.")
        return self._explain(error, url)

    def _explain(self, error: Exception, url: str) -> TokenroomError:
        if isinstance(error, WrongCertificateError):
            return SetupError(
                f"The relay at {url} does not have the certificate that was pinned. "
                "If it has a new one, join again with a new invitation."
            )
        if isinstance(error, ssl.SSLCertVerificationError):
            fix = "Join with an invitation, or set RVS_CA_FILE to the certificate that signed it."
            if error.verify_code in _WRONG_NAME_CODES:
                fix = "Put a name that it was made out to into RVS_URL."
            return SetupError(
                f"The certificate of the relay at {url} is not trusted: "
                f"{error.verify_message.rstrip('.')}. {fix}"
            )
        if isinstance(error, InvalidStatus):
            status = error.response.status_code
            body = bytes(error.response.body).decode(errors="replace").strip()
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                if RELAY_HEADER in error.response.headers and body not in ("", UNKNOWN_TOKEN):
                    why = printable(shorten(body, 300))
                    return ForbiddenError(f"The relay at {url} refused us. {why}")
                return ForbiddenError(f"The relay at {url} refused the token. Check RVS_TOKEN.")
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
