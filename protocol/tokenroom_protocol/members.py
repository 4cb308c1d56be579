"""The members of a room: who has a token of their own, and what each may do.

The member list is a set of changes, each signed by the operator. A change never undoes a
revocation, so lists are merged by taking the changes of both, and an old list does no harm.
"""

import hashlib
import re
from enum import StrEnum
from typing import Annotated, Self

import orjson
from pydantic import Field

from tokenroom_protocol import frames, json_text
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.wire import CamelWire, Flag, Name, Natural, Text

TOKEN_PREFIX = "tokenroom-member-"
"""Begins every member's own token."""
NAME_PATTERN = r"\w[\w.@' -]{0,63}"
UNKNOWN_TOKEN = "This relay does not admit that token. Check RVS_TOKEN."

_SHARED_MARK = "0"
_MARK_CHARS = 12
_MARKED_ADDRESS = re.compile(rf".*~({_SHARED_MARK}|[0-9a-f]{{{_MARK_CHARS}}})", re.DOTALL)

Digest = Annotated[Text, Field(pattern="^[0-9a-f]{64}$")]


def digest(secret: str) -> str:
    """Return the hash under which a relay knows a token or an invitation."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def new_address(kind: str, token: str) -> str:
    """Return a random address with a mark that keeps other members from using it."""
    mark = mark_of(digest(token)) if token.startswith(TOKEN_PREFIX) else _SHARED_MARK
    return f"{frames.new_id(kind)}~{mark}"


def mark_of(token_digest: str) -> str:
    return token_digest[:_MARK_CHARS]


def mark_in(address: str) -> str | None:
    return match[1] if (match := _MARKED_ADDRESS.fullmatch(address)) else None


class Rights(StrEnum):
    """What a member may do. Each includes those before it."""

    ASK = "ask-only"
    SERVE = "serve"
    BRIDGE = "bridge"


class Invitation(CamelWire):
    id: Digest
    """The hash of the invitation's secret. It names the member from then on."""
    name: Annotated[Text, Field(pattern=f"^{NAME_PATTERN}$")]
    rights: Rights
    expires_at: Natural
    """In seconds since 1970, like the other times here."""


class Change(CamelWire):
    """One decision of the operator."""

    room: Digest
    invite: Invitation | None = None
    revoke: Annotated[list[Digest], Field(fail_fast=True)] = []
    ends_shared_token: Flag = False


class SignedChange(CamelWire):
    document: Annotated[Text, Field(max_length=8192)]
    """A `Change` as JSON text, so that nobody can reorder what was signed."""
    signature: Name | None = None

    @classmethod
    def unsigned(cls, change: Change) -> Self:
        return cls(document=orjson.dumps(change.to_payload()).decode())

    @property
    def signed_bytes(self) -> bytes:
        return b"tokenroom members 1\n" + self.document.encode()

    def read(self) -> Change:
        """Return the change, or raise BadRequestError. This does not check the signature."""
        try:
            return Change.from_payload(json_text.parse(self.document.encode()))
        except ValueError:
            raise BadRequestError("The change should be JSON text.") from None


class MemberUsage(CamelWire):
    """What the bridge has answered to a member since it joined."""

    requests: Natural = 0
    errors: Natural = 0
    prompt_tokens: Natural = 0
    completion_tokens: Natural = 0

    def __add__(self, other: "MemberUsage") -> "MemberUsage":
        sums = {name: count + getattr(other, name) for name, count in self}
        return MemberUsage.model_construct(None, **sums)


class MemberState(StrEnum):
    INVITED = "invited"
    EXPIRED = "expired"
    ONLINE = "online"
    OFFLINE = "offline"


class MemberInfo(Invitation):
    state: MemberState
    last_seen_at: Natural | None = None
    roles: list[Name] = []
    """Those with which it is connected now."""
    usage: MemberUsage = MemberUsage()


class SharedTokenUser(CamelWire):
    """A peer that uses the shared token, or did so lately, and is not one of the hub's roles."""

    role: Name
    host: Text
    """Its IP address, as the relay or the forwarder sees it."""
    node: Text | None = None
    online: Flag
    last_seen_at: Natural


class MemberListing(CamelWire):
    """A relay's answer to `AskMembers`."""

    room: Digest
    members: list[MemberInfo]
    shared_token_works: Flag
    shared_token_users: list[SharedTokenUser]
    unconfirmed_relays: Natural = 0
    """How many joined relays did not show that they have the whole list."""
