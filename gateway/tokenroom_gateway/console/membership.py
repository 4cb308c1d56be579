"""Lists, invites and revokes the room's members for the members page."""

import asyncio
import time
from collections.abc import Callable, Sequence

from tokenroom._members import Members
from tokenroom_common.invitation_line import (
    InvitationLine,
    keys_for_others,
    where_it_leads,
    with_addresses,
)
from tokenroom_common.signing import OperatorKey
from tokenroom_gateway.console.cached_query import CachedQuery
from tokenroom_gateway.console.forms import InvitationForm
from tokenroom_gateway.console.operator_link import OperatorLink
from tokenroom_gateway.json_fields import Json
from tokenroom_protocol.errors import (
    BadRequestError,
    ForbiddenError,
    SetupError,
    TokenroomError,
    UnreachableError,
)
from tokenroom_protocol.limits import Limits

_PLAIN_RELAY = (
    "It is a plain relay, or one of an earlier release, so everyone shares one token. "
    "For members, run this release's `tokenroom relay` or `tokenroom up`."
)


class Membership:
    def __init__(
        self,
        link: OperatorLink,
        find_urls: Callable[[], list[str]],
        operator_keys: Sequence[str],
        limits: Limits,
    ) -> None:
        """`find_urls` returns the relay's addresses for other machines. It may read a file."""
        self._link = link
        self._find_urls = find_urls
        self._operator_keys = operator_keys
        self._limits = limits
        self._changing = asyncio.Lock()
        """Held from reading the list to changing it, so that no name is given out twice."""
        self.state = CachedQuery(self._build_state, limits.heartbeat_s)

    async def invite(self, key: OperatorKey, form: InvitationForm) -> Json:
        """Return a new invitation. Its line is a secret, of which the gateway keeps no copy."""
        addresses, valid_s = [form.address] if form.address else [], self._limits.invitation_s
        try:
            urls = with_addresses(await asyncio.to_thread(self._find_urls), addresses)
        except SetupError:
            reason = "should be a host, HOST:PORT or wss://HOST:PORT."
            raise BadRequestError(reason, {"param": "address"}) from None
        async with self._changing:
            members = await self._members(key)
            secret, listing = await members.invite(form.name, form.rights, valid_s)
        self.state.forget()
        keys = keys_for_others(self._operator_keys, key)
        return {
            "line": InvitationLine.for_member(urls, keys, secret, form.rights).text,
            "validS": valid_s,
            "where": where_it_leads(urls, is_chosen=bool(addresses)),
            "unconfirmedRelays": listing.unconfirmed_relays,
        }

    async def revoke(self, key: OperatorKey, name: str) -> Json:
        async with self._changing:
            listing = await (await self._members(key)).revoke(name)
        self.state.forget()
        return {"unconfirmedRelays": listing.unconfirmed_relays}

    async def _members(self, key: OperatorKey | None) -> Members:
        operator = await self._link.connect()
        if operator.down is None and self._link.has_plain_relay:
            raise BadRequestError(_PLAIN_RELAY)
        return Members(operator.with_key(key))

    async def _build_state(self) -> Json:
        try:
            listing = await (await self._members(None)).listing()
        except TokenroomError as error:
            return {"listing": None, "fault": error.message, "cause": self._cause_of(error)}
        # The page counts from `now`, since a phone's clock may be off.
        return {"listing": listing.model_dump(by_alias=True), "now": time.time()}

    def _cause_of(self, error: TokenroomError) -> str:
        if isinstance(error, ForbiddenError):
            return "ask_only"
        if isinstance(error, BadRequestError):
            return "unsupported"
        is_down = isinstance(error, UnreachableError) and self._link.operator.down is not None
        return "unreachable" if is_down else "unanswered"
