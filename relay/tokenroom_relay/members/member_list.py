"""One room's member list: the operator's changes, and what the relays have added. No I/O."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from tokenroom_protocol.errors import BadRequestError, ForbiddenError
from tokenroom_protocol.members import (
    Change,
    Digest,
    Invitation,
    MemberUsage,
    Rights,
    SignedChange,
)
from tokenroom_protocol.wire import CamelWire, Name, Natural

_MOST_RELAYS = 64


@dataclass(frozen=True)
class Member:
    """Someone who has traded an invitation for a token."""

    id: str
    name: str
    rights: Rights
    token_digest: str


class Claim(CamelWire):
    """Says which token an invitation was traded for. If two relays disagree, the earlier wins."""

    at_ms: Natural
    token: Digest

    @property
    def rank(self) -> tuple[int, str]:
        return self.at_ms, self.token


class Activity(CamelWire):
    """What one relay has seen of one member."""

    seen_at: Natural = 0
    usage: MemberUsage = MemberUsage()


class Snapshot(CamelWire):
    """A member list as it is stored, and as joined relays send it to each other."""

    room: Digest
    changes: list[SignedChange]
    claims: dict[Digest, Claim]
    """By invitation."""
    activity: dict[Name, dict[Digest, Activity]]
    """By relay and invitation. Each relay counts only in its own part."""


def room_id(room_key: bytes) -> str:
    return hashlib.sha256(b"members" + room_key).hexdigest()


class MemberList:
    def __init__(self, room: str) -> None:
        self.room = room
        self.invitations: dict[str, Invitation] = {}
        self.revoked: set[str] = set()
        self.claims: dict[str, Claim] = {}
        self.shared_token_works = True
        self.edits = 0
        """Grows with everything that should be saved."""
        self._changes: dict[str, SignedChange] = {}
        self._id_by_token: dict[str, str] = {}
        self._activity: dict[str, dict[str, Activity]] = {}

    def __len__(self) -> int:
        return len(self._changes)

    def __contains__(self, signed: SignedChange) -> bool:
        return signed.document in self._changes

    def member_with(self, token_digest: str) -> Member | None:
        """Return the member who has a token. Raise ForbiddenError if they are revoked."""
        if (member_id := self._id_by_token.get(token_digest)) is None:
            return None
        invitation = self.invitations[member_id]
        if member_id in self.revoked:
            raise ForbiddenError(
                f"The operator has revoked the member {invitation.name!r}. "
                "Ask for a new invitation."
            )
        return Member(member_id, invitation.name, invitation.rights, token_digest)

    def admits(self, member: Member) -> bool:
        return member.id not in self.revoked and member.token_digest in self._id_by_token

    def read(self, signed: SignedChange) -> Change:
        if (change := signed.read()).room != self.room:
            raise BadRequestError("That change was signed for another room.")
        return change

    def add(self, signed: SignedChange) -> None:
        """Take a change whose signature has been checked."""
        change = self.read(signed)
        self._changes[signed.document] = signed
        if change.invite:
            self.invitations.setdefault(change.invite.id, change.invite)
        self.revoked.update(change.revoke)
        self.shared_token_works &= not change.ends_shared_token
        self.edits += 1

    def redeem(self, invitation_id: str, token_digest: str, now: float) -> None:
        """Trade an invitation for a token, or raise ForbiddenError. A repeat changes nothing."""
        invitation, claim = self.invitations[invitation_id], self.claims.get(invitation_id)
        if invitation_id in self.revoked:
            fault = "was revoked, or replaced by a newer one"
        elif claim is not None and claim.token == token_digest:
            return
        elif claim is not None or token_digest in self._id_by_token:
            fault = "has been used already, and works only once"
        elif now >= invitation.expires_at:
            fault = "has expired"
        else:
            self._take_claim(invitation_id, Claim(at_ms=int(now * 1000), token=token_digest))
            return
        raise ForbiddenError(
            f"The invitation for {invitation.name!r} {fault}. Ask the operator for a new one."
        )

    def note_activity(self, relay: str, member: Member, now: float, usage: MemberUsage) -> None:
        own = self._activity.setdefault(relay, {})
        before = own.get(member.id) or Activity()
        own[member.id] = Activity(seen_at=int(now), usage=before.usage + usage)
        self.edits += 1

    def activity_of(self, member_id: str) -> Activity:
        """Return what all relays together have seen of a member."""
        parts = [part[member_id] for part in self._activity.values() if member_id in part]
        return Activity(
            seen_at=max((part.seen_at for part in parts), default=0),
            usage=sum((part.usage for part in parts), MemberUsage()),
        )

    def snapshot(self) -> Snapshot:
        changes = list(self._changes.values())
        return Snapshot(
            room=self.room, changes=changes, claims=self.claims, activity=self._activity
        )

    def merge(self, other: Snapshot, is_trusted: Callable[[SignedChange], bool]) -> None:
        """Take whatever another copy of the list has that this one lacks."""
        for signed in other.changes:
            if signed not in self and is_trusted(signed):
                self.add(signed)
        for invitation_id, claim in other.claims.items():
            known = self.claims.get(invitation_id)
            if invitation_id in self.invitations and (known is None or claim.rank < known.rank):
                self._take_claim(invitation_id, claim)
        for relay, part in other.activity.items():
            if relay in self._activity or len(self._activity) < _MOST_RELAYS:
                self._merge_activity(self._activity.setdefault(relay, {}), part)

    def _merge_activity(self, known: dict[str, Activity], other: dict[str, Activity]) -> None:
        for member_id in other.keys() & self.invitations.keys():
            old, new = known.get(member_id) or Activity(), other[member_id]
            if (new.usage.requests, new.seen_at) > (old.usage.requests, old.seen_at):
                known[member_id] = new
                self.edits += 1

    def _take_claim(self, invitation_id: str, claim: Claim) -> None:
        if beaten := self.claims.get(invitation_id):
            self._id_by_token.pop(beaten.token, None)
        self.claims[invitation_id] = claim
        self._id_by_token[claim.token] = invitation_id
        self.edits += 1
