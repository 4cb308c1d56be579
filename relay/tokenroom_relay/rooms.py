"""Who is in which room, and who gets which frame. Delivery never waits for a receiver."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from tokenroom_common.transport import Outbox
from tokenroom_protocol import codec, frames
from tokenroom_protocol.errors import ForbiddenError, OverloadedError
from tokenroom_protocol.frames import Frame, JunkFrameError, Role, TooDeepError, Type
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.messages import PeerLeft

_RESPONSE_TO = {Type.CLUSTER_REQUEST: Type.CLUSTER_RESPONSE, Type.REQUEST: Type.RESPONSE}
_ADDRESSES_PER_PEER = 64


class CloseCode(IntEnum):
    TOO_LARGE = 1009
    RESYNC = 1012
    TRY_LATER = 1013
    REPLACED = 4000
    TOO_SLOW = 4001


@dataclass(eq=False)
class Peer:
    outbox: Outbox
    wake: Callable[[], None]
    """Called when the outbox has something new."""
    close: Callable[[CloseCode, str], None]
    address: str | None = None
    role: Role = Role.LEGACY
    addresses: list[str] = field(default_factory=list)
    """Its named address and the ones seen in its frames' `from`, oldest first."""


class Mesh(Protocol):
    """The other relays of the same rooms."""

    def siblings(self) -> list[str]: ...

    def forward(self, room: bytes, data: bytes) -> None: ...

    def claim(self, room: bytes, address: str | None) -> None: ...


class Room:
    def __init__(self, limits: Limits, key: bytes, mesh: Mesh | None) -> None:
        self._key = key
        self._mesh = mesh
        self.tells_departures = True
        self._limits = limits
        self.peers: set[Peer] = set()
        self._by_role: dict[str, set[Peer]] = {role: set() for role in Role}
        self._by_address: dict[str, Peer] = {}

    def holds(self, address: str | None) -> bool:
        return address in self._by_address

    def join(self, peer: Peer) -> None:
        self.peers.add(peer)
        self._by_role[peer.role].add(peer)
        if self._mesh is not None:
            self._mesh.claim(self._key, peer.address)
        if peer.address is not None:
            earlier = self._by_address.get(peer.address)
            self._bind(peer.address, peer)
            if earlier is not None and earlier.address == peer.address:
                self.drop(earlier, CloseCode.REPLACED, "a newer connection has this address")

    def leave(self, peer: Peer) -> None:
        if peer not in self.peers:
            return
        self.peers.remove(peer)
        self._by_role[peer.role].remove(peer)
        for address in peer.addresses.copy():
            self._release(address)

    def drop(self, peer: Peer, code: CloseCode, reason: str) -> None:
        if peer in self.peers:
            self.leave(peer)
            peer.close(code, reason)

    def receive(self, peer: Peer, data: bytes) -> None:
        if peer not in self.peers:
            return
        try:
            frame = frames.decode(data, self._limits)
        except TooDeepError as error:
            if kind := _RESPONSE_TO.get(error.frame.type):
                self._say(error.frame.reply(kind, error.refusal.to_payload()), [peer])
            return
        except JunkFrameError:
            return
        if frame.type is not Type.PEER_LEFT:  # only the relay may say so
            self.route(peer, frame, data)

    def route(self, peer: Peer, frame: Frame, data: bytes) -> None:
        if frame.sender is not None and frame.sender != peer.address:
            self._learn(frame.sender, peer)
        self._deliver(frame, data, [p for p in self._listeners(frame.to) if p is not peer])
        if self._mesh is not None and frame.to not in self._by_address:
            self._mesh.forward(self._key, data)

    def deliver_forwarded(self, data: bytes) -> None:
        with contextlib.suppress(JunkFrameError):
            frame = frames.decode(data, self._limits)
            # A peer that has come here from that relay has not left.
            if frame.type is not Type.PEER_LEFT or not self.holds(
                str(frame.payload.get("address"))
            ):
                self._deliver(frame, data, list(self._listeners(frame.to)))

    def moved_away(self, address: str) -> None:
        if peer := self._by_address.pop(address, None):
            peer.addresses.remove(address)
            if peer.address == address:
                self.drop(peer, CloseCode.REPLACED, "a newer connection has this address")

    def resynchronise(self) -> None:
        """Makes every peer reconnect and resend, without telling anyone that they left."""
        for peer in list(self.peers):
            if peer.address is not None:  # a program that never resends has nothing to gain
                for address in peer.addresses:
                    del self._by_address[address]
                peer.addresses.clear()
                self.drop(peer, CloseCode.RESYNC, "frames between relays may have been lost")

    def _listeners(self, to: str | None) -> Iterable[Peer]:
        if to is None:
            return self.peers
        if listener := self._by_address.get(to):
            return [listener]
        return self._by_role.get(to, ())

    def _learn(self, address: str, peer: Peer) -> None:
        """A program may use `from` without having named it when it connected."""
        holder = self._by_address.get(address)
        if holder is peer or (holder is not None and holder.address == address):
            return
        self._bind(address, peer)
        if self._mesh is not None:
            self._mesh.claim(self._key, address)
        if len(peer.addresses) > _ADDRESSES_PER_PEER:
            self._release(next(a for a in peer.addresses if a != peer.address))

    def _bind(self, address: str, peer: Peer) -> None:
        if holder := self._by_address.get(address):
            holder.addresses.remove(address)
        self._by_address[address] = peer
        peer.addresses.append(address)

    def _release(self, address: str) -> None:
        self._by_address.pop(address).addresses.remove(address)
        if not self.tells_departures:
            return
        notice = codec.to_frame(PeerLeft(address=address, to=Role.BRIDGES))
        self._say(notice, list(self._by_role[Role.BRIDGES]))
        if self._mesh is not None:
            self._mesh.forward(self._key, frames.encode(notice, None, self._limits))

    def _say(self, frame: Frame, listeners: list[Peer]) -> None:
        if len(frame.request_id) <= self._limits.request_id_bytes:
            self._deliver(frame, frames.encode(frame, None, self._limits), listeners)

    def _deliver(self, frame: Frame, data: bytes, listeners: list[Peer]) -> None:
        for listener in listeners:
            if listener.outbox.put(frame, data):
                listener.wake()
            else:
                reason = f"reads too slowly (limit backlog_bytes: {self._limits.backlog_bytes})"
                self.drop(listener, CloseCode.TOO_SLOW, reason)


class Rooms:
    """A token is a room. `tokens=None` admits any token."""

    def __init__(self, tokens: Iterable[str] | None, limits: Limits) -> None:
        self.limits = limits
        self._admitted = None if tokens is None else {_digest(token) for token in tokens}
        self._rooms: dict[bytes, Room] = {}
        self._peer_count = 0
        self.relay_id = frames.new_id("relay")
        self.mesh: Mesh | None = None

    def fall_silent(self) -> None:
        """When the relay stops, it is not its peers that leave: they only move."""
        for room in self._rooms.values():
            room.tells_departures = False

    def family(self) -> list[str]:
        return [self.relay_id, *(self.mesh.siblings() if self.mesh else ())]

    def has(self, key: bytes) -> bool:
        return key in self._rooms

    def deliver_forwarded(self, key: bytes, data: bytes) -> None:
        if room := self._rooms.get(key):
            room.deliver_forwarded(data)

    def moved_away(self, key: bytes, address: str) -> None:
        if room := self._rooms.get(key):
            room.moved_away(address)

    def resynchronise(self) -> None:
        for key, room in self._rooms.items():
            room.resynchronise()
            if self.mesh is not None:
                self.mesh.claim(key, None)

    def admits(self, token: str) -> bool:
        return bool(token) and (self._admitted is None or _digest(token) in self._admitted)

    def check(self, token: str, address: str | None) -> None:
        """Raises if a peer with this token would be turned away."""
        if not self.admits(token):
            raise ForbiddenError("This relay does not admit that token. Check RVS_TOKEN.")
        room = self._rooms.get(_digest(token))
        if room and room.holds(address):
            return
        for name, count, most in (
            ("room_peers", len(room.peers) if room else 0, self.limits.room_peers),
            ("relay_peers", self._peer_count, self.limits.relay_peers),
        ):
            if count >= most:
                raise OverloadedError(f"No room for another peer (limit {name}: {most}).")

    def join(self, token: str, peer: Peer) -> Room:
        self.check(token, peer.address)
        key = _digest(token)
        room = self._rooms.get(key) or self._rooms.setdefault(
            key, Room(self.limits, key, self.mesh)
        )
        room.join(peer)
        self._peer_count += 1
        return room

    def leave(self, token: str, peer: Peer) -> None:
        self._peer_count -= 1
        key = _digest(token)
        if room := self._rooms.get(key):
            room.leave(peer)
            if not room.peers:
                del self._rooms[key]


def _digest(token: str) -> bytes:
    # Looking up a digest takes no time that depends on how much of a guess was right.
    return hashlib.sha256(token.encode(errors="replace")).digest()
