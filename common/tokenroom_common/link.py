"""A peer's link to its room over a WebSocket. It reconnects whenever the connection is lost.

A silent connection is kept until another is open, because the silence may be only a stall.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from functools import partial

from tokenroom_common import ways
from tokenroom_common.backoff import Backoff
from tokenroom_common.connection import Connection
from tokenroom_common.delays import Delays
from tokenroom_common.dial import Dialer, OpenRelay, display_url
from tokenroom_common.relay_check import unjoined_relays
from tokenroom_common.relay_watch import RelayWatch
from tokenroom_common.settings import RoomSettings
from tokenroom_protocol import codec, frames, members
from tokenroom_protocol.errors import TokenroomError, UnreachableError
from tokenroom_protocol.frames import JunkFrameError, Role
from tokenroom_protocol.interfaces import LineSpeed, LinkDown, LinkEvent, LinkUp
from tokenroom_protocol.messages import Message
from tokenroom_protocol.text import printable

# Not structlog: inside someone's program, the program decides what is printed.
log = logging.getLogger("tokenroom.link")

_RELAY_CHECK_EVERY_S = 600
_SILENT = "silent for too long"
_MOVED_NEAR = "the near way works again"
_WOKEN = "this machine has slept"
_HURRY_S, _HURRIED_PAUSE_S = 30, 0.1  # after a suspend, the network takes seconds to come up
_FIRST_NEAR_RETRY_S = 0.5
_ROUND_TRIPS_TO_DIAL = 4
_IN_USE_FOR_HEARTBEATS = 2.5  # a client that waits for an answer sends or hears something sooner


class WebSocketLink:
    """Implements `Link`, through the first of the configured relays that answers."""

    def __init__(self, settings: RoomSettings, role: Role) -> None:
        self.address = members.new_address(role, settings.token)
        self._role = role
        self._settings = settings
        self._urls = settings.relay_urls
        self._limits = settings.limits
        self._dialer = Dialer(settings, self.address, role)
        self._connection: Connection | None = None
        self._silent_relay: str | None = None
        self._has_extensions = False
        self._delays = Delays()
        self._watch = self._new_watch()
        self._round_trip_s = 0.0
        self._used_at = self._woken_at = -math.inf
        self._has_received = False
        self._replacement: asyncio.Future[OpenRelay | None] | None = None
        """The next connection. It is dialled while the present one is silent, or far."""

    @property
    def hearing(self) -> bool:
        if self._connection is None or self._watch.is_late:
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
        self._used_at = now = time.monotonic()
        if self._watch.ping_is_due(now, connection.received_at):
            connection.ping()  # it costs less in one write with a frame
        if not connection.send(frame, data):
            # Dropping one frame would garble an answer; after a reconnect all is sent again.
            connection.abort("too much is waiting to be sent")

    def redial(self) -> None:
        self._woken_at = time.monotonic()
        if self._connection is not None:
            self._connection.abort(_WOKEN)

    async def run(self, handle: Callable[[LinkEvent], None]) -> None:
        """Stay connected until cancelled.

        Raises only if every relay refuses the token or the certificate before one has admitted us.
        """
        checking = asyncio.create_task(self._check_relays())
        try:
            await self._stay_connected(handle)
        finally:
            checking.cancel()
            self._drop_replacement()

    async def _check_relays(self) -> None:
        """Warn if the relays are not joined. It takes two checks: new relays have yet to meet."""
        faults = 0
        is_one_hub = len(self._urls) == 1 or any(map(ways.is_far, self._urls))
        while not is_one_hub and faults < 2:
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
                relay = await self._next_relay(was_admitted=was_admitted)
            except TokenroomError as error:
                if not was_admitted and not isinstance(error, UnreachableError):
                    raise
                reason = error.message
            else:
                was_admitted, last_reason, since = True, "", time.monotonic()
                url = display_url(relay.url)
                log.info("relay_connected", extra={"relay": url, **self._way(relay.url)})
                cause = await self._use_connection(relay, handle)
                if cause in (_MOVED_NEAR, _WOKEN):
                    continue
                reason = f"Lost the relay at {url}: {printable(cause)}."
                lasted_s = time.monotonic() - since
                self._silent_relay = relay.url if cause.startswith(_SILENT) else None
            if reason != last_reason:
                log.warning("relay_unreachable", extra={"reason": reason})
                handle(LinkDown(reason))
                last_reason = reason
            if self._replacement is None:
                is_hurried = time.monotonic() - self._woken_at < _HURRY_S
                await asyncio.sleep(
                    _HURRIED_PAUSE_S if is_hurried else backoff.next_delay(lasted_s)
                )

    def _way(self, url: str) -> dict[str, str]:
        if not any(map(ways.is_far, self._urls)):
            return {}
        return {"way": "far" if ways.is_far(url) else "near"}

    async def _next_relay(self, *, was_admitted: bool) -> OpenRelay:
        if self._replacement is not None:
            replacement, self._replacement = await self._replacement, None
            if replacement is not None:
                return replacement
        # Dialling a frozen relay would take the whole timeout, so it goes last.
        urls = sorted(self._urls, key=lambda url: url == self._silent_relay)
        if was_admitted and len(urls) > 1:  # another may be frozen without our knowing
            with contextlib.suppress(TimeoutError):
                return await self._dialer.dial_in_turn(urls, self._quick_dial_s)
        return await self._dialer.dial_in_turn(urls)

    @property
    def _quick_dial_s(self) -> float:
        """How long a dial may take if both the line and the relay work."""
        return self._limits.link_reply_s / 2 + _ROUND_TRIPS_TO_DIAL * self._round_trip_s

    async def _use_connection(self, relay: OpenRelay, handle: Callable[[LinkEvent], None]) -> str:
        """Carry messages until the connection ends, and return why it did."""
        self._connection = connection = relay.connection
        self._has_extensions, self._watch = relay.has_extensions, self._new_watch()
        returning = (
            asyncio.create_task(self._return_near(relay)) if ways.is_far(relay.url) else None
        )
        try:
            connection.ping()  # placement and the encoding need the round trip
            handle(LinkUp(relay.has_extensions))
            connection.listen(partial(self._receive, handle), on_too_large=connection.abort)
            await self._watch_until_closed(relay)
            return connection.closed.result()
        except asyncio.CancelledError:
            await connection.finish()  # the last messages, such as cancels, should still arrive
            raise
        finally:
            self._connection = None
            connection.abort()
            if returning is not None:
                returning.cancel()

    async def _return_near(self, far: OpenRelay) -> None:
        """Leave the forwarder as soon as the hub answers on the LAN."""
        near = [url for url in self._urls if not ways.is_far(url)]
        pause_s = _FIRST_NEAR_RETRY_S  # at home, one lost packet is enough to send us far
        while near:
            await asyncio.sleep(pause_s := min(pause_s, self._limits.near_retry_s))
            pause_s *= 2
            answering = await ways.those_that_answer(near)
            if not answering or self._replacement is not None:
                continue
            with contextlib.suppress(TimeoutError, TokenroomError):  # another LAN, another machine
                relay = await self._dialer.dial_in_turn(answering, self._quick_dial_s)
                self._drop_replacement()
                self._replacement = asyncio.Future()
                self._replacement.set_result(relay)
                far.connection.abort(_MOVED_NEAR)
                return

    def _receive(self, handle: Callable[[LinkEvent], None], data: bytes) -> None:
        try:
            frame = frames.decode(data, self._limits)
            if frame.to in (None, self.address, self._role):  # a plain relay broadcasts everything
                self._has_received = True
                handle(codec.to_message(frame))
        except JunkFrameError:
            pass
        except Exception:  # one frame's bug must not end the other requests
            log.exception("frame_failed")

    def _new_watch(self) -> RelayWatch:
        # A bridge must know at once when it cannot hear, or it would blame the others.
        quick = len(self._urls) > 1 or self._role is Role.BRIDGES
        return RelayWatch(self._limits, self._delays, time.monotonic(), quick=quick)

    async def _watch_until_closed(self, relay: OpenRelay) -> None:
        """Ping the relay when it is quiet, and replace the connection if it stays silent."""
        connection, watch = relay.connection, self._watch
        parts_sent, suspected_at = connection.parts_sent, 0.0
        while True:
            awaited = filter(None, [connection.closed, self._replacement])
            await asyncio.wait(awaited, timeout=watch.step_s, return_when=asyncio.FIRST_COMPLETED)
            if connection.closed.done():
                return
            # Pieces of the compact encoding are acknowledged, which is better evidence. Small
            # frames pass them, and vanish into the socket's buffer even if the relay is frozen.
            is_writing = connection.parts_sent != parts_sent and connection.has_backlog
            is_uploading = is_writing and connection.line_speed.whole_frames
            now, parts_sent = time.monotonic(), connection.parts_sent
            self._step(connection, now, is_uploading=is_uploading)
            suspected_at = now if watch.is_suspect else suspected_at
            if self._replacement is not None and self._replacement.done():
                connection.abort(f"{_SILENT} (limit link_reply_s)")
            elif watch.is_dead:
                self._drop_replacement()
                connection.abort(f"{_SILENT} (limit link_silence_s)")
            elif watch.is_suspect or watch.is_overdue:
                self._replacement = self._replacement or asyncio.create_task(self._replace(relay))
            # What has ended the silence may be the relay closing this connection for the new one.
            elif now - suspected_at > 2 * (watch.step_s + self._round_trip_s):
                self._drop_replacement()

    def _step(self, connection: Connection, now: float, *, is_uploading: bool) -> None:
        watch, received_at = self._watch, connection.received_at
        self._round_trip_s = connection.line_speed.round_trip_s or self._round_trip_s
        if self._has_received:
            self._has_received, self._used_at = False, now
        # Boxes and bridges ping with their heartbeats, but a client that waits sends nothing.
        is_in_use = now - self._used_at < _IN_USE_FOR_HEARTBEATS * self._limits.heartbeat_s
        may_be_waiting = is_in_use and self._role is Role.CLIENTS and len(self._urls) > 1
        if watch.step(now, received_at, self._round_trip_s, is_uploading=is_uploading) or (
            may_be_waiting and watch.ping_is_due(now, received_at)
        ):
            connection.ping()

    async def _replace(self, silent: OpenRelay) -> OpenRelay | None:
        """Dial until a relay admits us. Return None once the silent connection has ended."""
        watch, others = self._watch, [url for url in self._urls if url != silent.url]
        backoff = Backoff(first_s=0.2, longest_s=2, healthy_s=math.inf)
        line_works = True
        while not silent.connection.closed.done():
            try:
                if watch.is_overdue:
                    return await self._dialer.dial_in_turn([*others, silent.url])
                if watch.is_suspect and others and line_works:
                    return await self._dialer.dial_in_turn(others, self._quick_dial_s)
                pause_s = watch.step_s
            except TimeoutError:
                line_works, pause_s = False, 0  # our own line stalls, so a move would gain nothing
            except TokenroomError:
                pause_s = backoff.next_delay(0)
            await asyncio.wait([silent.connection.closed], timeout=pause_s)
        return None

    def _drop_replacement(self) -> None:
        task, self._replacement = self._replacement, None
        if task and not task.cancel() and not task.cancelled() and (relay := task.result()):
            relay.connection.abort()
