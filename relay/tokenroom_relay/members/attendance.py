"""Notes who comes and goes in a room, and counts the answers that each member gets."""

import time
from collections import OrderedDict
from collections.abc import Iterable

from tokenroom_protocol.frames import Frame
from tokenroom_protocol.members import MemberUsage, SharedTokenUser
from tokenroom_protocol.wire import NAME_CHARS
from tokenroom_relay.members.member_list import Member, MemberList
from tokenroom_relay.peer import Peer

MOST_SHARED_TOKEN_USERS = 256
_REMEMBERED_ANSWERS = 4096
_MOST_TOKENS = 2**24  # for one answer; a box could report anything


class Attendance:
    def __init__(self, members: MemberList, relay_name: str) -> None:
        self._members = members
        self._relay_name = relay_name
        self._counted = OrderedDict[int, None]()
        """The latest answers. After a reconnect, one may be sent again."""
        self._past_users = OrderedDict[tuple[object, ...], SharedTokenUser]()

    def note_seen(self, peer: Peer) -> None:
        """Note that a peer is here now. It may be about to leave."""
        if peer.member is not None:
            self._members.note_activity(self._relay_name, peer.member, time.time(), MemberUsage())
        elif not peer.identity.is_hub:
            user = _describe(peer, online=False)
            self._past_users[_key(user)] = user
            self._past_users.move_to_end(_key(user))
            if len(self._past_users) > MOST_SHARED_TOKEN_USERS:
                self._past_users.popitem(last=False)

    def note_request(self, frame: Frame) -> None:
        if frame.payload.get("resumeFrom") is None:  # a program may use an id again
            self._counted.pop(hash((frame.sender, frame.request_id)), None)

    def note_response(self, member: Member, frame: Frame) -> None:
        if (key := hash((frame.to, frame.request_id))) in self._counted:
            return
        self._counted[key] = None
        if len(self._counted) > _REMEMBERED_ANSWERS:
            self._counted.popitem(last=False)
        payload = frame.payload
        usage = MemberUsage(
            requests=1,
            errors=int(payload.get("ok") is not True and payload.get("errorCode") != "cancelled"),
            prompt_tokens=_tokens(payload.get("usage"), "prompt_tokens"),
            completion_tokens=_tokens(payload.get("usage"), "completion_tokens"),
        )
        self._members.note_activity(self._relay_name, member, time.time(), usage)

    def shared_token_users(self, peers: Iterable[Peer]) -> list[SharedTokenUser]:
        """Return those among `peers`, and those who have left since the relay started."""
        here = [_describe(p, online=True) for p in peers if not (p.member or p.identity.is_hub)]
        users = self._past_users | {_key(user): user for user in here}
        return sorted(users.values(), key=lambda user: not user.online)[:MOST_SHARED_TOKEN_USERS]


def _describe(peer: Peer, *, online: bool) -> SharedTokenUser:
    node = peer.instance_id and peer.instance_id.removeprefix("llm@")[:NAME_CHARS]
    return SharedTokenUser(
        role=peer.role, host=peer.host, node=node, online=online, last_seen_at=int(time.time())
    )


def _key(user: SharedTokenUser) -> tuple[object, ...]:
    return user.role, user.host, user.node


def _tokens(usage: object, name: str) -> int:
    count = usage.get(name) if isinstance(usage, dict) else None
    return count if type(count) is int and 0 <= count <= _MOST_TOKENS else 0
