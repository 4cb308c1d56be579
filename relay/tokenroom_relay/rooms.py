"""Keeps track of the peers in each room, and routes their frames without waiting for anyone."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from tokenroom_protocol import codec, frames
from tokenroom_protocol.errors import ForbiddenError, OverloadedError
from tokenroom_protocol.frames import Frame, JunkFrameError, Role, TooDeepError, Type
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.messages import BoxResponse, ClusterResponse, Message, PeerHeard, PeerLeft
from tokenroom_protocol.payloads import RawOutcome

_RESPONSE_TO = {Type.CLUSTER_REQUEST: ClusterResponse, Type.REQUEST: BoxResponse}
_RELAYS_OWN = (Type.PEER_LEFT, Type.PEER_HEARD)
"""The types that no peer may send."""
_ADDRESSES_PER_PEER = 64


class CloseCode(IntEnum):
    GOING_AWAY = 1001
    TOO_LARGE = 1009
    RESYNC = 1012
    REPLACED = 4000
    TOO_SLOW = 4001


@dataclass(eq=False)
class Peer:
    send: Callable[[Frame, bytes], bool]
    """Queues a frame and its encoding. Returns False if the peer's outbox is full."""
    close: Callable[[CloseCode, str], None]
    address: str | None = None
    role: Role = Role.LEGACY
    addresses: list[str] = field(default_factory=list)
    """The address that it connected with, and those in its frames' `from`, oldest first."""


class Mesh(Protocol):
    """Reaches the other relays that serve the same rooms."""

    def other_relay_ids(self) -> list[str]: ...

    def forward(self, room: bytes, data: bytes) -> None: ...

    def claim(self, room: bytes, address: str | None) -> None: ...


class Room:
    def __init__(self, limits: Limits, key: bytes, mesh: Mesh | None) -> None:
        self._key = key
        self._mesh = mesh
        self.announces_departures = True
        self._limits = limits
        self.peers: set[Peer] = set()
        self._by_role: dict[str, set[Peer]] = {role: set() for role in Role}
        self._by_address: dict[str, Peer] = {}

    def has_address(self, address: str | None) -> bool:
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
        """Route an encoded frame from a peer. Drop it if it is malformed."""
        if peer not in self.peers:
            return
        try:
            frame = frames.decode(data, self._limits)
        except TooDeepError as error:
            self._refuse(peer, error)
            return
        except JunkFrameError:
            return
        if frame.type not in _RELAYS_OWN:
            self.route(peer, frame, data)

    def route(self, peer: Peer, frame: Frame, data: bytes) -> None:
        if frame.sender is not None and frame.sender != peer.address:
            self._learn_address(frame.sender, peer)
        self._deliver(frame, data, [p for p in self._recipients(frame.to) if p is not peer])
        if self._mesh is not None and frame.to not in self._by_address:
            self._mesh.forward(self._key, data)

    def deliver_forwarded(self, data: bytes) -> None:
        """Deliver a frame that another relay has forwarded."""
        with contextlib.suppress(JunkFrameError):
            frame = frames.decode(data, self._limits)
            notice = codec.to_message(frame) if frame.type is Type.PEER_LEFT else None
            # A peer that has moved here from that relay has not left the room.
            if not (isinstance(notice, PeerLeft) and self.has_address(notice.address)):
                self._deliver(frame, data, list(self._recipients(frame.to)))

    def report_life(self, peer: Peer) -> None:
        """Tell the bridges that bytes are arriving from a peer."""
        if peer.address is not None and peer in self.peers:
            self._tell_bridges(PeerHeard(address=peer.address, to=Role.BRIDGES))

    def give_up(self, address: str) -> None:
        """Forget an address that a peer of another relay has claimed."""
        if peer := self._by_address.pop(address, None):
            peer.addresses.remove(address)
            if peer.address == address:
                self.drop(peer, CloseCode.REPLACED, "a newer connection has this address")

    def resynchronise(self) -> None:
        """Make every peer reconnect and resend, without announcing that it has left."""
        for peer in list(self.peers):
            if peer.address is not None:  # a program that never resends has nothing to gain
                for address in peer.addresses:
                    del self._by_address[address]
                peer.addresses.clear()
                self.drop(peer, CloseCode.RESYNC, "frames between relays may have been lost")

    def _recipients(self, to: str | None) -> Iterable[Peer]:
        if to is None:
            return self.peers
        if peer := self._by_address.get(to):
            return [peer]
        return self._by_role.get(to, ())

    def _learn_address(self, address: str, peer: Peer) -> None:
        """Note the address in a frame's `from`, which a program need not have connected with."""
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
        if self.announces_departures:
            self._tell_bridges(PeerLeft(address=address, to=Role.BRIDGES))

    def _tell_bridges(self, notice: Message) -> None:
        data = self._send(notice, list(self._by_role[Role.BRIDGES]))
        if self._mesh is not None:
            self._mesh.forward(self._key, data)

    def _refuse(self, peer: Peer, error: TooDeepError) -> None:
        request_id, response = error.frame.request_id, _RESPONSE_TO.get(error.frame.type)
        if response and len(request_id) <= self._limits.request_id_bytes:
            outcome = RawOutcome.of(error.refusal)
            refusal = response(request_id=request_id, to=error.frame.sender, outcome=outcome)
            self._send(refusal, [peer])

    def _send(self, message: Message, recipients: list[Peer]) -> bytes:
        """Deliver a message of the relay's own, and return its encoding."""
        frame = codec.to_frame(message)
        data = frames.encode(frame, None, self._limits)
        self._deliver(frame, data, recipients)
        return data

    def _deliver(self, frame: Frame, data: bytes, recipients: list[Peer]) -> None:
        for peer in recipients:
            if not peer.send(frame, data):
                reason = f"reads too slowly (limit backlog_bytes: {self._limits.backlog_bytes})"
                self.drop(peer, CloseCode.TOO_SLOW, reason)


class Rooms:
    """Holds a relay's rooms, one for each token. With `tokens=None` it admits any token."""

    def __init__(self, tokens: Iterable[str] | None, limits: Limits) -> None:
        self.limits = limits
        self._admitted = None if tokens is None else {_digest(token) for token in tokens}
        self.by_key: dict[bytes, Room] = {}
        self._peer_count = 0
        self.relay_id = frames.new_id("relay")
        self.mesh: Mesh | None = None

    def stop_announcing_departures(self) -> None:
        """Prepare for a stop. The peers will move to another relay, not leave their rooms."""
        for room in self.by_key.values():
            room.announces_departures = False

    def relay_ids(self) -> list[str]:
        return [self.relay_id, *(self.mesh.other_relay_ids() if self.mesh else ())]

    def resynchronise(self) -> None:
        for key, room in self.by_key.items():
            room.resynchronise()
            if self.mesh is not None:
                self.mesh.claim(key, None)

    def admits(self, token: str) -> bool:
        return bool(token) and (self._admitted is None or _digest(token) in self._admitted)

    def check_admission(self, token: str, address: str | None) -> None:
        """Raise an error if the token is not admitted, or the room or the relay is full."""
        if not self.admits(token):
            raise ForbiddenError("This relay does not admit that token. Check RVS_TOKEN.")
        room = self.by_key.get(_digest(token))
        if room and room.has_address(address):
            return
        for name, count, most in (
            ("room_peers", len(room.peers) if room else 0, self.limits.room_peers),
            ("relay_peers", self._peer_count, self.limits.relay_peers),
        ):
            if count >= most:
                raise OverloadedError(f"No room for another peer (limit {name}: {most}).")

    def join(self, token: str, peer: Peer) -> Room:
        self.check_admission(token, peer.address)
        key = _digest(token)
        room = self.by_key.setdefault(key, Room(self.limits, key, self.mesh))
        room.join(peer)
        self._peer_count += 1
        return room

    def leave(self, token: str, peer: Peer) -> None:
        self._peer_count -= 1
        key = _digest(token)
        if room := self.by_key.get(key):
            room.leave(peer)
            if not room.peers:
                del self.by_key[key]


def _digest(token: str) -> bytes:
    # The time to look up a digest does not reveal how much of a guessed token was right.
    return hashlib.sha256(token.encode(errors="replace")).digest()
