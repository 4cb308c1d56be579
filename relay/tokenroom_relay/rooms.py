"""Holds a relay's rooms, and decides which room a token leads to."""

import hashlib
from collections.abc import Callable, Iterable

from tokenroom_protocol import frames, members
from tokenroom_protocol.errors import ForbiddenError, OverloadedError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.messages import AskMembers
from tokenroom_relay.members import rules
from tokenroom_relay.members.guard import Guard
from tokenroom_relay.members.member_list import MemberList, room_id
from tokenroom_relay.peer import Identity, Peer
from tokenroom_relay.room import Mesh, Room


class Rooms:
    """There is one room for each shared token. With `tokens=None` it admits any."""

    def __init__(self, tokens: Iterable[str] | None, limits: Limits) -> None:
        self.limits = limits
        self._is_open = tokens is None
        self.guards = {key: self._new_guard(key) for key in map(room_key, tokens or ())}
        """For the rooms that the settings name. Only those can have members."""
        self.by_key: dict[bytes, Room] = {}
        self._peer_count = 0
        self.relay_id = frames.new_id("relay")
        self.mesh: Mesh | None = None
        self.on_ask_members: Callable[[Room, Peer, AskMembers], None] = lambda *_: None
        self.on_members_shared: Callable[[str, bytes], None] = lambda *_: None
        self.on_resynchronised: Callable[[], None] = lambda: None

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
        self.on_resynchronised()

    def is_shared_token(self, token: str) -> bool:
        is_free = self._is_open and not token.startswith(members.TOKEN_PREFIX)
        return bool(token) and (is_free or room_key(token) in self.guards)

    def identify(self, token: str, hub_proof: str = "") -> Identity:
        """Return whose token it is, or raise ForbiddenError."""
        if self.is_shared_token(token):
            guard = self.guards.get(key := room_key(token))
            identity = Identity(key, is_hub=guard is not None and guard.is_hub(hub_proof))
            if guard is None or guard.admits(identity):
                return identity
            raise ForbiddenError(
                "The operator has ended this room's shared token. Ask for an invitation by name."
            )
        for key, guard in self.guards.items():
            if member := guard.members.member_with(members.digest(token)):
                return Identity(key, member)
        raise ForbiddenError(members.UNKNOWN_TOKEN)

    def check_admission(self, identity: Identity, address: str | None, role: Role) -> None:
        """Raise an error if the role or the address is not allowed, or there is no room."""
        room, guard = self.by_key.get(identity.room_key), self.guards.get(identity.room_key)
        holder = room.holder_of(address) if room else None
        if identity.member is not None:
            rules.check_role(identity.member, role)
        if guard is not None and address is not None:
            guard.check_address(identity, address, holder)
        if holder is not None:
            return
        share = self.limits.room_peers // 2
        crowd = room.peers if room and identity.member and len(room.peers) >= share else ()
        if crowd and sum(peer.member == identity.member for peer in crowd) >= share:
            raise OverloadedError(f"One member may have {share} peers (half of room_peers).")
        for name, count, most in (
            ("room_peers", len(room.peers) if room else 0, self.limits.room_peers),
            ("relay_peers", self._peer_count, self.limits.relay_peers),
        ):
            if count >= most:
                raise OverloadedError(f"No room for another peer (limit {name}: {most}).")

    def join(self, peer: Peer) -> Room:
        self.check_admission(peer.identity, peer.address, peer.role)
        if (room := self.by_key.get(key := peer.identity.room_key)) is None:
            guard = self.guards.get(key) or self._new_guard(key)
            room = self.by_key[key] = Room(self.limits, key, self.mesh, guard, self.on_ask_members)
        room.join(peer)
        self._peer_count += 1
        return room

    def leave(self, peer: Peer) -> None:
        self._peer_count -= 1
        if room := self.by_key.get(key := peer.identity.room_key):
            room.leave(peer)
            if not room.peers:
                del self.by_key[key]

    def _new_guard(self, key: bytes) -> Guard:
        return Guard(MemberList(room_id(key)), "", self.limits)


def room_key(shared_token: str) -> bytes:
    # The time to look up a digest does not reveal how much of a guessed token was right.
    return hashlib.sha256(shared_token.encode(errors="replace")).digest()
