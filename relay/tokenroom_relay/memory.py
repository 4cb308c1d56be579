"""A link to a room of a relay in the same process. It has the limits of a WebSocket link."""

import asyncio
from collections.abc import Callable

import structlog

from tokenroom_common.inbox import Inbox
from tokenroom_common.outbox import Outbox
from tokenroom_protocol import codec, frames, members
from tokenroom_protocol.frames import Frame, JunkFrameError, Role
from tokenroom_protocol.interfaces import LineSpeed, LinkDown, LinkEvent, LinkUp
from tokenroom_protocol.messages import Message
from tokenroom_relay.peer import CloseCode, Identity, Peer
from tokenroom_relay.room import Room
from tokenroom_relay.rooms import Rooms, room_key

log = structlog.get_logger()

_REJOIN_PAUSE_S = 0.1


class MemoryLink:
    def __init__(self, rooms: Rooms, token: str, role: Role) -> None:
        self.address = members.new_address(role, token)
        self._rooms = rooms
        self._identity = Identity(room_key(token), is_hub=True)
        self._role = role
        self._membership: tuple[Room, Peer] | None = None
        self._has_input = asyncio.Event()
        self._drop_reason = ""

    @property
    def hearing(self) -> bool:
        return self._membership is not None

    @property
    def unsent_bytes(self) -> int:
        return 0  # `send` hands each frame straight to the room

    @property
    def line_speed(self) -> LineSpeed:
        return LineSpeed(round_trip_s=0)

    def send(self, message: Message) -> None:
        if self._membership is not None:
            frame = codec.to_frame(message)
            room, peer = self._membership
            room.route(peer, frame, frames.encode(frame, self.address, self._rooms.limits))

    def redial(self) -> None:
        pass  # the relay sleeps and wakes with us

    async def run(self, handle: Callable[[LinkEvent], None]) -> None:
        while True:
            await self._stay_in_room(handle)
            handle(LinkDown(self._drop_reason))
            await asyncio.sleep(_REJOIN_PAUSE_S)

    async def _stay_in_room(self, handle: Callable[[LinkEvent], None]) -> None:
        limits = self._rooms.limits
        outbox, inbox = Outbox(limits.backlog_bytes, pieces=False), Inbox(limits, pieces=False)

        def queue(frame: Frame, data: bytes) -> bool:
            self._has_input.set()
            return outbox.put(frame, data)

        peer = Peer(queue, self._on_dropped, self._identity, self.address, self._role)
        self._membership = (self._rooms.join(peer), peer)
        try:
            handle(LinkUp(extensions=True))
            while self._membership is not None:
                await self._has_input.wait()
                self._has_input.clear()
                while part := outbox.pop():
                    try:
                        if data := inbox.add(*part):
                            handle(codec.to_message(frames.decode(data, limits)))
                    except JunkFrameError:
                        pass
                    except Exception:  # one frame's bug must not end the other requests
                        log.exception("frame_failed")
        finally:
            self._membership = None
            self._rooms.leave(peer)

    def _on_dropped(self, _: CloseCode, reason: str) -> None:
        self._membership = None
        self._drop_reason = reason
        self._has_input.set()
