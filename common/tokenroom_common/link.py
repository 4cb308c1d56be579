"""The link to a room over a WebSocket. It owns reconnecting."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial

from websockets.exceptions import ConnectionClosed
from websockets.protocol import State

from tokenroom_common import transport
from tokenroom_common.backoff import Backoff
from tokenroom_common.dial import Connection, Dialer, display_url
from tokenroom_common.relay_check import unjoined_relays
from tokenroom_common.settings import RoomSettings
from tokenroom_common.transport import FrameTooLargeError, Inbox, Outbox
from tokenroom_protocol import codec, frames
from tokenroom_protocol.errors import TokenroomError, UnreachableError
from tokenroom_protocol.frames import Frame, JunkFrameError, Role
from tokenroom_protocol.interfaces import LinkDown, LinkEvent, LinkUp
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.messages import Message
from tokenroom_protocol.text import printable

# Not structlog: inside someone's program, the program decides what is printed.
log = logging.getLogger("tokenroom.link")

_CHECK_EVERY_S = 600
_WATCH_STEPS = 6
_SILENT = "silent for too long"


class WebSocketLink:
    def __init__(self, settings: RoomSettings, role: Role) -> None:
        self.address = frames.new_id(role)
        self._role = role
        self._settings = settings
        self._urls = settings.relay_urls
        self._fell_silent: str | None = None
        self._limits = settings.limits
        self._dialer = Dialer(settings, self.address, role)
        self._session: _Session | None = None

    @property
    def hearing(self) -> bool:
        return self._session is not None and self._session.hearing

    def send(self, message: Message) -> None:
        if self._session is not None:
            frame = codec.to_frame(message)
            self._session.send(frame, frames.encode(frame, self.address, self._limits))

    async def run(self, handle: Callable[[LinkEvent], None]) -> None:
        """Raises only if every relay refuses the token or the certificate before one admits us."""
        checking = asyncio.create_task(self._check_relays())
        try:
            await self._stay_connected(handle)
        finally:
            checking.cancel()

    async def _check_relays(self) -> None:
        """Twice in a row, because relays that have only just started have not met yet."""
        faults = 0
        while len(self._urls) > 1 and faults < 2:
            await asyncio.sleep(2 * self._limits.heartbeat_s)
            if fault := await unjoined_relays(self._settings):
                faults += 1
                if faults == 2:
                    log.warning("relays_not_joined", extra={"reason": fault})
            else:
                faults = 0
                await asyncio.sleep(_CHECK_EVERY_S)

    async def _stay_connected(self, handle: Callable[[LinkEvent], None]) -> None:
        backoff = Backoff(first_s=0.1, longest_s=2, healthy_s=5)
        was_admitted = False
        last_reason = ""
        while True:
            lasted_s = 0.0
            try:
                url, connection = await self._dial_in_turn()
            except TokenroomError as error:
                if not was_admitted and not isinstance(error, UnreachableError):
                    raise
                reason = error.message
            else:
                was_admitted, last_reason, since = True, "", time.monotonic()
                log.info("relay_connected", extra={"relay": url})
                cause = await self._attend(connection, handle)
                reason = f"Lost the relay at {url}: {printable(cause)}."
                lasted_s = time.monotonic() - since
                self._fell_silent = url if cause.startswith(_SILENT) else None
            if reason != last_reason:
                log.warning("relay_unreachable", extra={"reason": reason})
                handle(LinkDown(reason))
                last_reason = reason
            await asyncio.sleep(backoff.next_delay(lasted_s))

    async def _dial_in_turn(self) -> tuple[str, Connection]:
        errors = []
        # Dialling a frozen relay would take the whole timeout, so it goes last.
        for url in sorted(self._urls, key=lambda url: display_url(url) == self._fell_silent):
            try:
                return display_url(url), await self._dialer.dial(url)
            except TokenroomError as error:
                errors.append(error)
        if any(isinstance(error, UnreachableError) for error in errors):
            raise UnreachableError(" ".join(error.message for error in errors))
        raise errors[0]

    async def _attend(self, connection: Connection, handle: Callable[[LinkEvent], None]) -> str:
        def deliver(frame: Frame) -> None:
            # A plain relay broadcasts everything.
            if frame.to is None or frame.to in (self.address, self._role):
                handle(codec.to_message(frame))

        self._session = _Session(connection, self._limits)
        try:
            handle(LinkUp(self._session.extensions))
            return await self._session.run(deliver)
        finally:
            self._session = None


class _Session:
    """One connection: a listener, a writer for what cannot go at once, and a watch for silence."""

    def __init__(self, connection: Connection, limits: Limits) -> None:
        assert connection.response is not None
        self.extensions = transport.RELAY_HEADER in connection.response.headers
        self._connection = connection
        self._limits = limits
        self._outbox = Outbox(limits.outbox_bytes, pieces=self.extensions)
        self._inbox = Inbox(limits, pieces=self.extensions)
        self._loop = asyncio.get_running_loop()
        self._flush_is_due = False
        self._pinged_at = 0.0
        self._has_output = asyncio.Event()
        self._wants_ping = False
        self._leaving = False
        self._in_doubt = False
        self._ending: asyncio.Future[str] = asyncio.Future()

    @property
    def hearing(self) -> bool:
        if self._in_doubt or self.extensions:
            return not self._in_doubt
        return not (self._connection.mid_message or self._outbox.fragmenting)

    def send(self, frame: Frame, data: bytes) -> None:
        if not self._outbox.put(frame, data):
            # Dropping one frame would garble an answer; after a reconnect all is sent again.
            self._end("too much is waiting to be sent")
        elif not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_is_due, now = False, time.monotonic()
        # The ping that the watch would soon send costs the relay less if it comes along now.
        quiet_s = now - max(self._connection.bytes_at, self._pinged_at)
        ping = quiet_s > self._limits.link_reply_s / _WATCH_STEPS
        if not self._outbox.write_at_once(self._connection, ping=ping):
            self._has_output.set()
        elif ping:
            self._pinged_at = now

    async def run(self, deliver: Callable[[Frame], None]) -> str:
        """Returns why the connection ended."""
        writer = asyncio.create_task(self._write())
        tasks = [writer, *map(asyncio.create_task, (self._until_closed(), self._watch()))]
        self._connection.listen(partial(self._take, deliver))
        try:
            return await asyncio.shield(self._ending)
        except asyncio.CancelledError:
            # Last words, such as cancels, should still reach the room.
            self._leaving = True
            self._has_output.set()
            await asyncio.wait([writer], timeout=transport.CLOSE_TIMEOUT_S)
            raise
        finally:
            self._end("the link was closed")
            if self._connection.state is not State.CLOSED:  # asyncio trips over a second close
                self._connection.transport.abort()
            for task in tasks:
                task.cancel()

    def _end(self, reason: str) -> None:
        if not self._ending.done():
            self._ending.set_result(reason)

    def _take(self, deliver: Callable[[Frame], None], message: bytes, is_text: bool) -> None:
        self._connection.mid_message = False
        try:
            if not self._ending.done() and (data := self._inbox.take(message, is_text)):
                deliver(frames.decode(data, self._limits))
        except JunkFrameError:
            pass
        except FrameTooLargeError as error:
            self._end(str(error))
        except Exception:  # one frame's bug must not end the other requests
            log.exception("frame_failed")

    async def _until_closed(self) -> None:
        try:
            await self._connection.recv()  # it gets no message: the listener takes them all
        except ConnectionClosed as closed:
            farewell = closed.rcvd or closed.sent
            self._end((farewell and farewell.reason) or "the connection closed")

    async def _write(self) -> None:
        with contextlib.suppress(ConnectionClosed):
            while not self._leaving or self._outbox.size:
                await self._has_output.wait()
                self._has_output.clear()
                for message, text in self._outbox.drain():
                    await self._connection.send(message, text=text)
                if self._wants_ping:
                    self._wants_ping = False
                    await self._connection.ping()
            await self._connection.close()

    async def _watch(self) -> None:
        """A link that is sending must hear from the relay soon. An idle one may wait longer."""
        limits, outbox = self._limits, self._outbox
        step_s = min(limits.link_reply_s, limits.link_silence_s) / _WATCH_STEPS
        silent_s, unanswered_s, bytes_at, writes = 0.0, 0.0, self._connection.bytes_at, 0
        pinged = False
        while unanswered_s < limits.link_reply_s and silent_s < limits.link_silence_s:
            await asyncio.sleep(step_s)
            wrote = outbox.writes != writes
            uploading = wrote and outbox.size > 0
            if uploading or self._connection.bytes_at != bytes_at:
                silent_s, unanswered_s, pinged = 0.0, 0.0, False
            else:
                silent_s += step_s
                unanswered_s += step_s if wrote or unanswered_s else 0
            bytes_at, writes = self._connection.bytes_at, outbox.writes
            self._in_doubt = unanswered_s > limits.link_reply_s / 2
            if not pinged and (unanswered_s or silent_s >= limits.link_silence_s * 2 / 3):
                pinged = self._wants_ping = True
                self._has_output.set()
        limit = "link_silence_s" if silent_s >= limits.link_silence_s else "link_reply_s"
        self._end(f"{_SILENT} (limit {limit})")
