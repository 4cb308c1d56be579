"""A peer's link to its room over a WebSocket. It reconnects whenever the connection is lost."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from tokenroom_common.backoff import Backoff
from tokenroom_common.connection import RELAY_HEADER, Connection
from tokenroom_common.dial import Dialer, display_url
from tokenroom_common.relay_check import unjoined_relays
from tokenroom_common.settings import RoomSettings
from tokenroom_protocol import codec, frames
from tokenroom_protocol.errors import TokenroomError, UnreachableError
from tokenroom_protocol.frames import JunkFrameError, Role
from tokenroom_protocol.interfaces import LineSpeed, LinkDown, LinkEvent, LinkUp
from tokenroom_protocol.messages import Message
from tokenroom_protocol.text import printable

# Not structlog: inside someone's program, the program decides what is printed.
log = logging.getLogger("tokenroom.link")

_RELAY_CHECK_EVERY_S = 600
_WATCH_STEPS = 6
_SILENT = "silent for too long"


class WebSocketLink:
    """Implements `Link`, through the first of the configured relays that answers."""

    def __init__(self, settings: RoomSettings, role: Role) -> None:
        self.address = frames.new_id(role)
        self._role = role
        self._settings = settings
        self._urls = settings.relay_urls
        self._limits = settings.limits
        self._dialer = Dialer(settings, self.address, role)
        self._connection: Connection | None = None
        self._silent_relay: str | None = None
        self._has_extensions = self._reply_is_late = False
        self._pinged_at = 0.0

    @property
    def hearing(self) -> bool:
        if self._connection is None or self._reply_is_late:
            return False
        # Through a plain relay, one large frame holds up all the others.
        is_held_up = self._connection.is_mid_message or self._connection.outbox.fragmenting
        return self._has_extensions or not is_held_up

    @property
    def unsent_bytes(self) -> int:
        return self._connection.outbox.size if self._connection else 0

    @property
    def line_speed(self) -> LineSpeed:
        return self._connection.line_speed if self._connection else LineSpeed()

    def send(self, message: Message) -> None:
        if (connection := self._connection) is None:
            return
        frame = codec.to_frame(message)
        data = frames.encode(frame, self.address, self._limits)
        if not connection.outbox.size:
            self._ping_if_quiet(connection)
        if not connection.send(frame, data):
            # Dropping one frame would garble an answer; after a reconnect all is sent again.
            connection.abort("too much is waiting to be sent")

    async def run(self, handle: Callable[[LinkEvent], None]) -> None:
        """Stay connected until cancelled.

        Raises only if every relay refuses the token or the certificate before one has admitted us.
        """
        checking = asyncio.create_task(self._check_relays())
        try:
            await self._stay_connected(handle)
        finally:
            checking.cancel()

    async def _check_relays(self) -> None:
        """Warn if the relays are not joined. It takes two checks: new relays have yet to meet."""
        faults = 0
        while len(self._urls) > 1 and faults < 2:
            await asyncio.sleep(2 * self._limits.heartbeat_s)
            if fault := await unjoined_relays(self._settings):
                faults += 1
                if faults == 2:
                    log.warning("relays_not_joined", extra={"reason": fault})
            else:
                faults = 0
                await asyncio.sleep(_RELAY_CHECK_EVERY_S)

    async def _stay_connected(self, handle: Callable[[LinkEvent], None]) -> None:
        backoff = Backoff(first_s=0.1, longest_s=2, healthy_s=5)
        was_admitted = False
        last_reason = ""
        while True:
            lasted_s = 0.0
            try:
                url, connection, self._has_extensions = await self._dial_in_turn()
            except TokenroomError as error:
                if not was_admitted and not isinstance(error, UnreachableError):
                    raise
                reason = error.message
            else:
                was_admitted, last_reason, since = True, "", time.monotonic()
                log.info("relay_connected", extra={"relay": url})
                cause = await self._use_connection(connection, handle)
                reason = f"Lost the relay at {url}: {printable(cause)}."
                lasted_s = time.monotonic() - since
                self._silent_relay = url if cause.startswith(_SILENT) else None
            if reason != last_reason:
                log.warning("relay_unreachable", extra={"reason": reason})
                handle(LinkDown(reason))
                last_reason = reason
            await asyncio.sleep(backoff.next_delay(lasted_s))

    async def _dial_in_turn(self) -> tuple[str, Connection, bool]:
        """Return the first relay that answers, the connection, and whether it has extensions."""
        errors = []
        # Dialling a frozen relay would take the whole timeout, so it goes last.
        for url in sorted(self._urls, key=lambda url: display_url(url) == self._silent_relay):
            try:
                connection, headers = await self._dialer.dial(url)
                return display_url(url), connection, RELAY_HEADER in headers
            except TokenroomError as error:
                errors.append(error)
        if any(isinstance(error, UnreachableError) for error in errors):
            raise UnreachableError(" ".join(error.message for error in errors))
        raise errors[0]

    async def _use_connection(
        self, connection: Connection, handle: Callable[[LinkEvent], None]
    ) -> str:
        """Carry messages until the connection ends, and return why it did."""
        self._connection, self._reply_is_late = connection, False
        watching = asyncio.create_task(self._watch_for_silence(connection))
        try:
            handle(LinkUp(self._has_extensions))
            connection.listen(partial(self._receive, handle), on_too_large=connection.abort)
            return await asyncio.shield(connection.closed)
        except asyncio.CancelledError:
            await connection.finish()  # the last messages, such as cancels, should still arrive
            raise
        finally:
            self._connection = None
            watching.cancel()
            connection.abort()

    def _receive(self, handle: Callable[[LinkEvent], None], data: bytes) -> None:
        try:
            frame = frames.decode(data, self._limits)
            if frame.to in (None, self.address, self._role):  # a plain relay broadcasts everything
                handle(codec.to_message(frame))
        except JunkFrameError:
            pass
        except Exception:  # one frame's bug must not end the other requests
            log.exception("frame_failed")

    def _ping_if_quiet(self, connection: Connection) -> None:
        """Send the ping that is soon due. It costs the relay less in one write with a frame."""
        now, quiet_since = time.monotonic(), max(connection.received_at, self._pinged_at)
        if now - quiet_since > self._limits.link_reply_s / _WATCH_STEPS:
            self._pinged_at = now
            connection.ping()

    async def _watch_for_silence(self, connection: Connection) -> None:
        """Abort the connection if the relay stays silent, even after a ping.

        A link that is sending must hear from it within `link_reply_s`, an idle one within
        `link_silence_s`.
        """
        limits = self._limits
        step_s = min(limits.link_reply_s, limits.link_silence_s) / _WATCH_STEPS
        silent_s, unanswered_s, pinged = 0.0, 0.0, False
        received_at, parts_sent = connection.received_at, 0
        while unanswered_s < limits.link_reply_s and silent_s < limits.link_silence_s:
            await asyncio.sleep(step_s)
            has_sent = connection.parts_sent != parts_sent
            is_uploading = has_sent and connection.has_backlog
            if is_uploading or connection.received_at != received_at:
                silent_s, unanswered_s, pinged = 0.0, 0.0, False
            else:
                silent_s += step_s
                unanswered_s += step_s if has_sent or unanswered_s else 0
            received_at, parts_sent = connection.received_at, connection.parts_sent
            self._reply_is_late = unanswered_s > limits.link_reply_s / 2
            if not pinged and (unanswered_s or silent_s >= limits.link_silence_s * 2 / 3):
                pinged = True
                connection.ping()
        limit = "link_silence_s" if silent_s >= limits.link_silence_s else "link_reply_s"
        connection.abort(f"{_SILENT} (limit {limit})")
