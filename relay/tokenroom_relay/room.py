"""Keeps track of the peers in one room, and routes their frames without waiting for anyone."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Protocol

import structlog

from tokenroom_protocol import codec, frames, messages
from tokenroom_protocol.errors import BadRequestError, ForbiddenError, TokenroomError
from tokenroom_protocol.frames import Frame, JunkFrameError, Role, TooDeepError, Type
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.messages import Message, PeerHeard, PeerLeft
from tokenroom_protocol.payloads import RawOutcome
from tokenroom_protocol.wire import NAME_CHARS
from tokenroom_relay.members import rules
from tokenroom_relay.members.address_owners import SHARED
from tokenroom_relay.members.guard import Guard
from tokenroom_relay.peer import CloseCode, Identity, Peer

log = structlog.get_logger()

_RESPONSE_TO: dict[Type, type[messages.Response]] = {
    Type.CLUSTER_REQUEST: messages.ClusterResponse,
    Type.MEMBERS: messages.MembersReply,
    Type.REQUEST: messages.BoxResponse,
}
_REFUSED_LIKE_REQUESTS = rules.NEEDS_REPLY_ADDRESS - {
    Type.CLUSTER_MODELS_REQUEST,
    Type.CLUSTER_CANCEL,
}
_RELAYS_OWN = (Type.PEER_LEFT, Type.PEER_HEARD)
"""The types that no peer may send."""
_ADDRESSES_PER_PEER = 64


class Mesh(Protocol):
    """Reaches the other relays that serve the same rooms."""

    @property
    def is_connected(self) -> bool: ...

    def other_relay_ids(self) -> list[str]: ...

    def forward(self, room: bytes, data: bytes) -> None: ...

    def claim(self, room: bytes, address: str | None, owner: str = SHARED) -> None: ...

    def dispute(self, room: bytes, address: str, owner: str) -> None: ...

    def share_members(self, data: bytes) -> None: ...


class Room:
    def __init__(
        self,
        limits: Limits,
        key: bytes,
        mesh: Mesh | None,
        guard: Guard,
        on_ask_members: Callable[["Room", Peer, messages.AskMembers], None],
    ) -> None:
        self._key = key
        self._mesh = mesh
        self._guard = guard
        self._on_ask_members = on_ask_members
        self.announces_departures = True
        self._limits = limits
        self.peers: set[Peer] = set()
        self._by_role: dict[str, set[Peer]] = {role: set() for role in Role}
        self._by_address: dict[str, Peer] = {}

    def holder_of(self, address: str | None) -> Peer | None:
        return self._by_address.get(address or "")

    def join(self, peer: Peer) -> None:
        self.peers.add(peer)
        self._by_role[peer.role].add(peer)
        if self._mesh is not None:
            self._mesh.claim(self._key, peer.address, peer.identity.owner)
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
        self._guard.attendance.note_seen(peer)
        for address in peer.addresses.copy():
            self._release(address)

    def drop(self, peer: Peer, code: CloseCode, reason: str) -> None:
        if peer in self.peers:
            self.leave(peer)
            peer.close(code, reason)

    def receive(self, peer: Peer, data: bytes) -> None:
        """Route an encoded frame from a peer. Drop it if it is malformed or not the peer's due."""
        if peer not in self.peers:
            return
        try:
            frame = frames.decode(data, self._limits)
        except TooDeepError as error:
            self._refuse(peer, error.frame, error.refusal)
            return
        except JunkFrameError:
            return
        if frame.type in _RELAYS_OWN:
            return
        try:
            if frame.sender is not None and frame.sender != peer.address:
                self._check_address(peer.identity, frame.sender)
            data = self._guard.vouch(peer, frame, data)
        except (BadRequestError, ForbiddenError) as error:
            self._refuse(peer, frame, error)
        else:
            self.route(peer, frame, data)

    def route(self, peer: Peer, frame: Frame, data: bytes) -> None:
        if frame.type is Type.MEMBERS:
            self._ask_members(peer, frame)
            return
        if frame.type is Type.MODELS and isinstance(box := frame.payload.get("instanceId"), str):
            peer.instance_id = box[: 2 * NAME_CHARS]
        if frame.sender is not None and frame.sender != peer.address:
            self._learn_address(frame.sender, peer)
        self._deliver(frame, data, [p for p in self._recipients(frame.to) if p is not peer])
        if self._mesh is not None and frame.to not in self._by_address:
            self._mesh.forward(self._key, data)

    def reply(self, peer: Peer, message: Message) -> None:
        """Send one peer a message of the relay's own."""
        frame = codec.to_frame(message)
        if peer in self.peers:
            self._send(peer, frame, frames.encode(frame, None, self._limits))

    def deliver_forwarded(self, data: bytes) -> None:
        """Deliver a frame that another relay has forwarded."""
        with contextlib.suppress(JunkFrameError):
            frame = frames.decode(data, self._limits)
            notice = codec.to_message(frame) if frame.type is Type.PEER_LEFT else None
            # A peer that has moved here from that relay has not left the room.
            if not (isinstance(notice, PeerLeft) and self.holder_of(notice.address)):
                self._deliver(frame, data, list(self._recipients(frame.to)))

    def report_life(self, peer: Peer) -> None:
        """Tell the bridges that bytes are arriving from a peer."""
        if peer.address is not None and peer in self.peers:
            self._tell_bridges(PeerHeard(address=peer.address, to=Role.BRIDGES))

    def take_claim(self, address: str, owner: str) -> None:
        """Give up an address that a peer of another relay has taken, unless it had no right to."""
        holder = self.holder_of(address)
        if not self._guard.is_taken(address, owner, holder):
            self._guard.reserve(address, owner, is_elsewhere=True)
            if holder is not None:
                self._give_up(holder, address, "a newer connection has this address")
        elif self._mesh is not None:
            self._mesh.dispute(self._key, address, owner)

    def take_dispute(self, address: str, owner: str) -> None:
        """Give up an address that another relay knows not to be `owner`'s."""
        if (holder := self.holder_of(address)) and holder.identity.owner == owner:
            self._give_up(holder, address, "this address is in use with another token")

    def resynchronise(self) -> None:
        """Make every peer reconnect and resend, without announcing that it has left."""
        for peer in list(self.peers):
            if peer.address is not None:  # a program that never resends has nothing to gain
                for address in peer.addresses:
                    del self._by_address[address]
                    self._guard.reserve(address, peer.identity.owner)
                peer.addresses.clear()
                self.drop(peer, CloseCode.RESYNC, "frames between relays may have been lost")

    def _recipients(self, to: str | None) -> Iterable[Peer]:
        if to is None:
            return self.peers
        if peer := self._by_address.get(to):
            return [peer]
        return self._by_role.get(to, ())

    def _check_address(self, identity: Identity, address: str) -> None:
        self._guard.check_address(identity, address, self.holder_of(address))

    def _learn_address(self, address: str, peer: Peer) -> None:
        """Note the address in a frame's `from`, which a program need not have connected with."""
        holder = self._by_address.get(address)
        if holder is peer or (holder is not None and holder.address == address):
            return
        self._bind(address, peer)
        if self._mesh is not None:
            self._mesh.claim(self._key, address, peer.identity.owner)
        if len(peer.addresses) > _ADDRESSES_PER_PEER:
            self._release(next(a for a in peer.addresses if a != peer.address))

    def _bind(self, address: str, peer: Peer) -> None:
        if holder := self._by_address.get(address):
            holder.addresses.remove(address)
        self._by_address[address] = peer
        peer.addresses.append(address)

    def _release(self, address: str) -> None:
        holder = self._by_address.pop(address)
        holder.addresses.remove(address)
        self._guard.reserve(address, holder.identity.owner)
        if self.announces_departures:
            self._tell_bridges(PeerLeft(address=address, to=Role.BRIDGES))

    def _give_up(self, holder: Peer, address: str, reason: str) -> None:
        del self._by_address[address]
        holder.addresses.remove(address)
        if holder.address == address:
            self.drop(holder, CloseCode.REPLACED, reason)

    def _ask_members(self, peer: Peer, frame: Frame) -> None:
        with contextlib.suppress(JunkFrameError):
            asked = codec.to_message(frame)
            is_short = len(frame.request_id) <= self._limits.request_id_bytes
            if isinstance(asked, messages.AskMembers) and is_short:
                self._on_ask_members(self, peer, asked)

    def _tell_bridges(self, notice: Message) -> None:
        frame = codec.to_frame(notice)
        data = frames.encode(frame, None, self._limits)
        self._deliver(frame, data, list(self._by_role[Role.BRIDGES]))
        if self._mesh is not None:
            self._mesh.forward(self._key, data)

    def _refuse(self, peer: Peer, frame: Frame, error: TokenroomError) -> None:
        response = _RESPONSE_TO.get(frame.type)
        if isinstance(error, ForbiddenError):
            if frame.type in _REFUSED_LIKE_REQUESTS:
                response = response or messages.BoxResponse
            if not peer.was_refused:  # once for each connection
                peer.was_refused = True
                log.info("frame_refused", type=frame.type.value, reason=error.message)
        if response and len(frame.request_id) <= self._limits.request_id_bytes:
            outcome = RawOutcome.of(error)
            self.reply(
                peer, response(request_id=frame.request_id, to=frame.sender, outcome=outcome)
            )

    def _deliver(self, frame: Frame, data: bytes, recipients: list[Peer]) -> None:
        for peer in recipients:
            if (member := peer.member) is not None:
                if not rules.may_receive(member, peer.instance_id, frame):
                    continue
                if frame.type is Type.CLUSTER_RESPONSE and frame.to in peer.addresses:
                    self._guard.attendance.note_response(member, frame)
            self._send(peer, frame, data)

    def _send(self, peer: Peer, frame: Frame, data: bytes) -> None:
        if not peer.send(frame, data):
            reason = f"reads too slowly (limit backlog_bytes: {self._limits.backlog_bytes})"
            self.drop(peer, CloseCode.TOO_SLOW, reason)
