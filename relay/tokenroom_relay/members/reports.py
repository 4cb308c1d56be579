"""What a relay tells joined relays about a room's members, and the listing made of such reports."""

from collections.abc import Sequence

from tokenroom_protocol.members import (
    Digest,
    Invitation,
    MemberInfo,
    MemberListing,
    MemberState,
    SharedTokenUser,
)
from tokenroom_protocol.wire import CamelWire, Flag, Name
from tokenroom_relay.members.attendance import MOST_SHARED_TOKEN_USERS
from tokenroom_relay.members.member_list import MemberList, Snapshot

_SHOW_EXPIRED_S = 7 * 24 * 3600


class Report(CamelWire):
    exchange: Name
    """Names the question. Every other relay answers it with a report of its own."""
    is_answer: Flag
    room: Digest
    snapshot: Snapshot | None = None
    """None from a relay that does not serve the room."""
    hub: Digest | None = None
    online: dict[Digest, list[Name]] = {}
    """The roles of each member that is connected there."""
    shared_token_users: list[SharedTokenUser] = []


def listing(
    members: MemberList, reports: Sequence[Report], unconfirmed_relays: int, now: float
) -> MemberListing:
    """Describe the members as all relays together see them. The revoked ones are left out."""
    described = [
        _describe(members, invitation, reports, now)
        for invitation in members.invitations.values()
        if invitation.id not in members.revoked
        and (invitation.id in members.claims or now < invitation.expires_at + _SHOW_EXPIRED_S)
    ]
    users = [user for report in reports for user in report.shared_token_users]
    users.sort(key=lambda user: (not user.online, user.role, user.node or "", user.host))
    return MemberListing(
        room=members.room,
        members=sorted(described, key=lambda member: member.name.casefold()),
        shared_token_works=members.shared_token_works,
        shared_token_users=users[:MOST_SHARED_TOKEN_USERS] if members.shared_token_works else [],
        unconfirmed_relays=unconfirmed_relays,
    )


def _describe(
    members: MemberList, invitation: Invitation, reports: Sequence[Report], now: float
) -> MemberInfo:
    roles = sorted({role for report in reports for role in report.online.get(invitation.id, ())})
    activity, claim = members.activity_of(invitation.id), members.claims.get(invitation.id)
    if claim is None:
        state = MemberState.INVITED if now < invitation.expires_at else MemberState.EXPIRED
        return MemberInfo(**dict(invitation), state=state)
    return MemberInfo(
        **dict(invitation),
        state=MemberState.ONLINE if roles else MemberState.OFFLINE,
        last_seen_at=int(now) if roles else max(activity.seen_at, claim.at_ms // 1000),
        roles=roles,
        usage=activity.usage,
    )
