"""Prints invitations, for `tokenroom invite`."""

import asyncio
import re
from urllib.parse import urlsplit

from pydantic import ValidationError

from tokenroom._members import Members
from tokenroom._operator import connect_operator
from tokenroom_cli.actions.members import span_text, warn_of_unconfirmed_relays
from tokenroom_cli.home import hosted_room
from tokenroom_cli.output.terminal import command_name, tell
from tokenroom_cli.settings import Settings
from tokenroom_common import ways
from tokenroom_common.dial import display_url
from tokenroom_common.hostnames import is_local, is_loopback
from tokenroom_common.invitation_line import InvitationLine, urls_for_others
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.members import TOKEN_PREFIX, Rights
from tokenroom_relay.members.list_file import ListFile
from tokenroom_relay.members.member_list import room_id
from tokenroom_relay.rooms import room_key

_HOW = "On the other machine, run `tokenroom join` and paste that line."


def invite_with_shared_token(settings: Settings, addresses: list[str], *, operator: bool) -> None:
    by_name = f"Invite by name: {command_name()} invite NAME"
    if settings.token.startswith(TOKEN_PREFIX):
        raise SetupError(f"This machine's token is its own, and not to be passed on. {by_name}")
    if not ListFile(settings.home, room_id(room_key(settings.token))).load().shared_token_works:
        raise SetupError(f"This room's shared token was ended. {by_name}")
    line = _line(settings, addresses, operator=operator)
    print(line.text)
    rights = " and the right to load and remove models" if operator else ""
    tell(f"\n{_HOW} It holds the room's token{rights}.")
    _tell_where(line.urls, is_chosen=bool(addresses))


def invite_member(
    settings: Settings, name: str, rights: Rights, addresses: list[str], *, operator: bool
) -> None:
    line, valid_s = _line(settings, addresses, operator=operator), settings.limits.invitation_s

    async def register() -> None:
        async with connect_operator(settings) as room:
            secret, listing = await Members(room).invite(name, rights, valid_s)
        fields = {"token": None, "secret": secret, "ask_only": rights is Rights.ASK or None}
        print(line.model_copy(update=fields).text)
        warn_of_unconfirmed_relays(listing)

    asyncio.run(register())
    tell(f"\n{_HOW} It works once, within {span_text(valid_s)}.")
    if operator:
        tell("It also holds the operator's key, which never expires and cannot be revoked.")
    _tell_where(line.urls, is_chosen=bool(addresses))


def _line(settings: Settings, addresses: list[str], *, operator: bool) -> InvitationLine:
    token, key = settings.token, hosted_room.operator_key(settings)
    if operator and key is None:
        raise SetupError("This machine has no operator's key. Invite from one that has.")
    urls = urls_for_others(settings)
    if addresses:
        far = [url for url in urls if ways.is_far(url)]
        urls = [*(_with_address(address, urls[0]) for address in addresses), *far]
    try:
        return InvitationLine(
            urls=urls,
            token=token,
            keys=settings.operator_keys or ([key.public] if key else []),
            operator=key.private if key and operator else None,
        )
    except ValidationError:
        raise SetupError("An --address is a host, HOST:PORT or wss://HOST:PORT.") from None


def _with_address(address: str, url: str) -> str:
    """Return the relay's URL with another host. It keeps its pin, and by default its port."""
    if "://" in address:
        return address
    parts = urlsplit(url)._replace(path="") if ways.is_far(url) else urlsplit(url)
    host = f"[{address}]" if address.count(":") > 1 and "[" not in address else address
    has_port = re.search(r":\d+$", host) or parts.port is None
    return parts._replace(netloc=host if has_port else f"{host}:{parts.port}").geturl()


def _tell_where(urls: list[str], *, is_chosen: bool) -> None:
    near = ", ".join(display_url(url) for url in urls if not ways.is_far(url))
    if far := ", ".join(display_url(url) for url in urls if ways.is_far(url)):
        if near:
            tell(f"It leads to {near} at home, and from elsewhere to the forwarder at {far}.")
        else:
            tell(f"It leads only to the forwarder at {far}.")
            tell("To keep traffic at home on the LAN, start the hub with --relay-host 0.0.0.0.")
        return
    tell(f"It leads to {near}; --address changes that.")
    hosts = [urlsplit(url).hostname or "" for url in urls]
    if all(map(is_loopback, hosts)):
        tell("Only this machine can reach that. For others, start with --relay-host 0.0.0.0.")
    elif not is_chosen and all(map(is_local, hosts)):
        # Containers and many rented servers do not know their public address.
        tell("That is private. For a machine on another network, give the public --address.")
