"""Checks the addresses and frames of one room's peers, and vouches for the members among them."""

import time

from tokenroom_protocol import frames, members
from tokenroom_protocol.errors import ForbiddenError
from tokenroom_protocol.frames import Frame, Type
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.members import Rights
from tokenroom_protocol.text import shorten
from tokenroom_relay.members import rules
from tokenroom_relay.members.address_owners import AddressOwners
from tokenroom_relay.members.attendance import Attendance
from tokenroom_relay.members.member_list import MemberList
from tokenroom_relay.peer import Identity, Peer

_RESERVED_FOR_RESUMES = 3  # a job runs on for `resume_s`, and its answer is kept as long again
_MOST_HUBS = 64


class Guard:
    """It lasts as long as the relay, while a `Room` lasts only as long as it has peers."""

    def __init__(self, member_list: MemberList, relay_name: str, limits: Limits) -> None:
        self.members = member_list
        self.attendance = Attendance(member_list, relay_name)
        self.own_hub: str | None = None
        """The hash of the proof that the roles in this relay's home folder show."""
        self._other_hubs: dict[str, None] = {}
        self._owners = AddressOwners(limits.room_peers)
        self._limits = limits

    def add_hub(self, proof_digest: str) -> None:
        """Admit the roles of a joined relay's home folder too."""
        self._other_hubs[proof_digest] = None
        if len(self._other_hubs) > _MOST_HUBS:
            del self._other_hubs[next(iter(self._other_hubs))]

    def is_hub(self, proof: str) -> bool:
        proof_digest = members.digest(proof)
        return proof_digest == self.own_hub or proof_digest in self._other_hubs

    def admits(self, identity: Identity) -> bool:
        if identity.member is not None:
            return self.members.admits(identity.member)
        return identity.is_hub or self.members.shared_token_works

    def is_taken(self, address: str, owner: str, holder: Peer | None) -> bool:
        """Return whether an address is not `owner`'s to use. `holder` is connected with it."""
        known = (
            holder.identity.owner if holder else self._owners.owner_of(address, time.monotonic())
        )
        return known not in (None, owner) and known not in self.members.revoked

    def check_address(self, identity: Identity, address: str, holder: Peer | None) -> None:
        member, mark = identity.member, members.mark_in(address)
        has_wrong_mark = member and mark not in (None, members.mark_of(member.token_digest))
        if has_wrong_mark or self.is_taken(address, identity.owner, holder):
            raise ForbiddenError(
                f"The address {shorten(address, 80)!r} is in use with another token. "
                "Choose a random one."
            )
        if member is not None:
            rules.check_role(member, address.partition("-")[0])  # as our own roles name theirs

    def reserve(self, address: str, owner: str, *, is_elsewhere: bool = False) -> None:
        """Keep an address for an owner who has left, or who is on a joined relay."""
        now, limits = time.monotonic(), self._limits
        seconds = limits.deadline_s if is_elsewhere else _RESERVED_FOR_RESUMES * limits.resume_s
        self._owners.reserve(address, owner, now + seconds, now)

    def vouch(self, peer: Peer, frame: Frame, data: bytes) -> bytes:
        """Return a frame's encoding with its true `fromMember`. Raise if it must not pass."""
        if (member := peer.member) is not None:
            rules.check_frame(member, frame)
            if frame.sender is None and frame.type in rules.NEEDS_REPLY_ADDRESS:
                frame.sender = peer.reply_address
            if frame.type is Type.CLUSTER_REQUEST:
                self.attendance.note_request(frame)
            elif frame.type is Type.CLUSTER_MODELS_REQUEST and member.rights is Rights.ASK:
                frame.payload.pop("detail", None)  # the overview tells of others' requests
                frame.payload.pop("wake", None)
        elif frame.member is None:
            return data
        frame.member = member.name if member else None
        return frames.encode(frame, frame.sender, self._limits)
