"""What a relay knows about one connection."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from tokenroom_protocol import frames, members
from tokenroom_protocol.frames import Frame, Role
from tokenroom_relay.members.address_owners import SHARED
from tokenroom_relay.members.member_list import Member


class CloseCode(IntEnum):
    GOING_AWAY = 1001
    TOO_LARGE = 1009
    RESYNC = 1012
    REPLACED = 4000
    TOO_SLOW = 4001
    REVOKED = 4003


@dataclass(frozen=True)
class Identity:
    """Who a token belongs to."""

    room_key: bytes
    member: Member | None = None
    """None for the shared token."""
    is_hub: bool = False
    """Whether it is one of the roles that share a home folder with a relay of the room."""

    @property
    def owner(self) -> str:
        return self.member.id if self.member else SHARED


@dataclass(eq=False)
class Peer:
    send: Callable[[Frame, bytes], bool]
    """Queues a frame and its encoding. Returns False if the peer's outbox is full."""
    close: Callable[[CloseCode, str], None]
    identity: Identity
    address: str | None = None
    role: Role = Role.LEGACY
    host: str = ""
    """Its IP address."""
    addresses: list[str] = field(default_factory=list)
    """The address that it connected with, and those in its frames' `from`, oldest first."""
    instance_id: str | None = None
    """Set once it has described itself as a box."""
    was_refused: bool = False

    @cached_property
    def member(self) -> Member | None:
        return self.identity.member

    @cached_property
    def reply_address(self) -> str:
        """Where the replies to a member's frames go if those have no `from`."""
        assert self.member is not None
        mark = members.mark_of(self.member.token_digest)
        return self.address or f"{frames.new_id('program')}~{mark}"
