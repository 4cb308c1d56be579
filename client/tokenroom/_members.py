"""Lists, invites and revokes a room's members. The relay itself answers, so no bridge is needed."""

import math
import re
import secrets
import time

from tokenroom._operator import Operator
from tokenroom_protocol import members
from tokenroom_protocol.errors import (
    BadRequestError,
    ForbiddenError,
    TokenroomError,
    UnreachableError,
)
from tokenroom_protocol.members import (
    Change,
    Invitation,
    MemberListing,
    MemberState,
    Rights,
    SignedChange,
)
from tokenroom_protocol.messages import AskMembers, MembersReply
from tokenroom_protocol.payloads import Raw
from tokenroom_protocol.text import shorten


class Members:
    def __init__(self, operator: Operator) -> None:
        self._operator = operator

    async def listing(self) -> MemberListing:
        return await self._ask(AskMembers())

    async def invite(self, name: str, rights: Rights, valid_s: float) -> tuple[str, MemberListing]:
        """Return a new invitation's secret. It replaces an unused invitation of the same name."""
        if not re.fullmatch(members.NAME_PATTERN, name := name.strip()):
            raise BadRequestError(
                "A member's name has up to 64 letters, digits, spaces and . @ ' _ -, and begins "
                "with a letter or digit, such as anna-laptop."
            )
        listing, secret = await self.listing(), secrets.token_urlsafe(24)
        same = [m for m in listing.members if m.name.casefold() == name.casefold()]
        if any(m.state in (MemberState.ONLINE, MemberState.OFFLINE) for m in same):
            raise BadRequestError(
                f"{name!r} is a member already. Each machine needs a name of its own; "
                "to replace this one, revoke it first."
            )
        expires_at = math.ceil(time.time() + valid_s)
        invite = Invitation.from_payload(
            {"id": members.digest(secret), "name": name, "rights": rights, "expiresAt": expires_at}
        )
        change = Change(room=listing.room, invite=invite, revoke=[m.id for m in same])
        return secret, await self._change(change)

    async def revoke(self, name: str) -> MemberListing:
        """Remove a member, or withdraw an invitation."""
        listing = await self.listing()
        ids = [m.id for m in listing.members if m.name.casefold() == name.strip().casefold()]
        if not ids:
            names = shorten(", ".join(member.name for member in listing.members), 300)
            raise BadRequestError(
                f"No member is called {shorten(name, 80)!r}. "
                + (f"The members are: {names}." if names else "The room has none.")
            )
        return await self._change(Change(room=listing.room, revoke=ids))

    async def end_shared_token(self, listing: MemberListing) -> MemberListing:
        return await self._change(Change(room=listing.room, ends_shared_token=True))

    async def _change(self, change: Change) -> MemberListing:
        if (key := self._operator.key) is None:
            raise ForbiddenError(
                "Only the operator can invite and revoke. Do it on the hub, or on a machine that "
                "joined with `invite --operator`."
            )
        unsigned = SignedChange.unsigned(change)
        signed = unsigned.model_copy(update={"signature": key.sign(unsigned.signed_bytes)})
        return await self._ask(AskMembers(change=Raw.of(signed)))

    async def _ask(self, question: AskMembers) -> MemberListing:
        if self._operator.down:
            raise UnreachableError(self._operator.down.reason)
        reply = await self._operator.exchange(question)
        if not isinstance(reply, MembersReply):
            raise UnreachableError(
                "The relay did not answer. Members need tokenroom's own relay; if it is of an "
                "earlier release, upgrade it."
            )
        if isinstance(outcome := reply.outcome.read(MemberListing), TokenroomError):
            raise outcome
        return outcome
