"""A link to a room in the same process, under the limits of a WebSocket."""

import asyncio
from collections.abc import Callable

import structlog

from tokenroom_common.transport import Outbox
from tokenroom_protocol import codec, frames
from tokenroom_protocol.frames import JunkFrameError, Role
from tokenroom_protocol.interfaces import LinkDown, LinkEvent, LinkUp
from tokenroom_protocol.messages import Message
from tokenroom_relay.rooms import CloseCode, Peer, Room, Rooms

log = structlog.get_logger()

_REJOIN_PAUSE_S = 0.1


class MemoryLink:
    def __init__(self, rooms: Rooms, token: str, role: Role) -> None:
        self.address = frames.new_id(role)
        self._rooms = rooms
        self._token = token
        self._role = role
        self._seat: tuple[Room, Peer] | None = None
        self._has_input = asyncio.Event()
        self._dropped_for = ""

    @property
    def hearing(self) -> bool:
        return self._seat is not None

    def send(self, message: Message) -> None:
        if self._seat is not None:
            frame = codec.to_frame(message)
            room, peer = self._seat
            room.route(peer, frame, frames.encode(frame, self.address, self._rooms.limits))

    async def run(self, handle: Callable[[LinkEvent], None]) -> None:
        while True:
            await self._attend(handle)
            handle(LinkDown(self._dropped_for))
            await asyncio.sleep(_REJOIN_PAUSE_S)

    async def _attend(self, handle: Callable[[LinkEvent], None]) -> None:
        limits = self._rooms.limits
        outbox = Outbox(limits.backlog_bytes, pieces=False)
        peer = Peer(outbox, self._has_input.set, self._dropped, self.address, self._role)
        self._seat = (self._rooms.join(self._token, peer), peer)
        try:
            handle(LinkUp(extensions=True))
            while self._seat is not None:
                await self._has_input.wait()
                self._has_input.clear()
                for message, _ in outbox.drain():
                    data = message if isinstance(message, bytes) else b"".join(message)
                    try:
                        handle(codec.to_message(frames.decode(data, limits)))
                    except JunkFrameError:
                        pass
                    except Exception:  # one frame's bug must not end the other requests
                        log.exception("frame_failed")
        finally:
            self._seat = None
            self._rooms.leave(self._token, peer)

    def _dropped(self, _: CloseCode, reason: str) -> None:
        self._seat = None
        self._dropped_for = reason
        self._has_input.set()
