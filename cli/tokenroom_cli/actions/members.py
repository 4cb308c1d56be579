"""Shows and removes the room's members, for `tokenroom members` and `tokenroom revoke`."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import typer

from tokenroom._members import Members
from tokenroom._operator import connect_operator
from tokenroom_cli.output.terminal import at_terminal, command_name, print_json, print_table, tell
from tokenroom_cli.settings import Settings
from tokenroom_protocol.frames import Role
from tokenroom_protocol.members import MemberInfo, MemberListing, MemberState, Rights

_RIGHTS = {Rights.ASK: "ask", Rights.SERVE: "ask, serve", Rights.BRIDGE: "ask, serve, bridge"}
_ROLES: dict[str, str] = {Role.BOXES: "box", Role.BRIDGES: "bridge"}
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))


def show(settings: Settings, *, as_json: bool) -> None:
    listing = _ask(settings, Members.listing)
    if as_json:
        print_json(listing.to_payload())
        return
    if listing.members:
        header = ["NAME", "MAY", "STATE", "LAST SEEN", "REQUESTS", "TOKENS IN", "TOKENS OUT"]
        print_table(header, map(_row, listing.members))
    else:
        print(f"Nobody has a token of their own. Invite someone: {command_name()} invite NAME")
    print()
    _print_shared_token(listing)
    warn_of_unconfirmed_relays(listing)


def revoke(settings: Settings, name: str) -> None:
    listing = _ask(settings, lambda members: members.revoke(name))
    print(f"{name.strip()!r} is revoked.")
    if listing.shared_token_works:
        tell("Whoever has the shared token can still enter. `revoke --shared-token` ends that.")
    warn_of_unconfirmed_relays(listing)


def end_shared_token(settings: Settings) -> None:
    before = _ask(settings, Members.listing)
    _print_shared_token(before)
    if not before.shared_token_works:
        return
    if before.shared_token_users and at_terminal():
        typer.confirm("Lock them out, for good?", abort=True)
    listing = _ask(settings, lambda members: members.end_shared_token(before))
    print("The shared token is ended. The hub's own roles and the members stay.")
    if before.shared_token_users:
        tell(f"To bring a machine back: {command_name()} invite NAME")
    warn_of_unconfirmed_relays(listing)


def warn_of_unconfirmed_relays(listing: MemberListing) -> None:
    if count := listing.unconfirmed_relays:
        tell(
            f"Warning: {count} of the joined relays did not confirm this member list. One that is "
            "away gets it on its return. Each needs this release, and the operator's public key "
            "in TOKENROOM_OPERATOR_KEYS."
        )


def span_text(seconds: float) -> str:
    """Return a time span in rough words, such as `24 hours`."""
    unit, size = next((u for u in _UNITS if seconds >= 2 * u[1]), _UNITS[-1])
    count = max(round(seconds / size), 1)
    return f"{count} {unit}{'s' if count > 1 else ''}"


def _ask(
    settings: Settings, question: Callable[[Members], Awaitable[MemberListing]]
) -> MemberListing:
    async def ask() -> MemberListing:
        async with connect_operator(settings) as room:
            return await question(Members(room))

    return asyncio.run(ask())


def _print_shared_token(listing: MemberListing) -> None:
    if not listing.shared_token_works:
        print("The shared token was ended.")
    elif users := listing.shared_token_users:
        print("The shared token works. Beside the hub's own roles, these use it:")
        rows = [
            [_role(u.role), u.node, u.host, "now" if u.online else _ago(u.last_seen_at)]
            for u in users
        ]
        print_table(["ROLE", "BOX", "FROM", "LAST SEEN"], rows)
    else:
        print("The shared token works. Since the relay started, only the hub's own roles used it.")


def _row(member: MemberInfo) -> list[object]:
    state, seen, usage = str(member.state), None, member.usage
    if member.state is MemberState.INVITED:
        state = f"invited, {span_text(member.expires_at - time.time())} left"
    elif member.state is MemberState.ONLINE:
        state, seen = f"online as {', '.join(dict.fromkeys(map(_role, member.roles)))}", "now"
    elif member.last_seen_at:
        seen = _ago(member.last_seen_at)
    counts = (usage.requests, usage.prompt_tokens, usage.completion_tokens)
    return [member.name, _RIGHTS[member.rights], state, seen, *(f"{count:,}" for count in counts)]


def _role(role: str) -> str:
    return _ROLES.get(role, "client")


def _ago(moment: float) -> str:
    return f"{span_text(time.time() - moment)} ago"
