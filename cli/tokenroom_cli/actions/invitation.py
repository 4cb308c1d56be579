"""Prints invitations, for `tokenroom invite`."""

import asyncio

from pydantic import ValidationError

from tokenroom._members import Members
from tokenroom._operator import connect_operator
from tokenroom_cli.actions.members import span_text, warn_of_unconfirmed_relays
from tokenroom_cli.home import hosted_room
from tokenroom_cli.output.terminal import command_name, tell
from tokenroom_cli.settings import Settings
from tokenroom_common.invitation_line import (
    InvitationLine,
    keys_for_others,
    urls_for_others,
    where_it_leads,
    with_addresses,
)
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
        print(InvitationLine.for_member(line.urls, line.keys, secret, rights, line.operator).text)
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
    urls = with_addresses(urls_for_others(settings), addresses)
    keys = keys_for_others(settings.operator_keys, key)
    private = key.private if key and operator else None
    try:
        return InvitationLine(urls=urls, token=token, keys=keys, operator=private)
    except ValidationError:
        raise SetupError(
            "The room's token has a character that an invitation cannot hold."
        ) from None


def _tell_where(urls: list[str], *, is_chosen: bool) -> None:
    for sentence in where_it_leads(urls, is_chosen=is_chosen):
        tell(sentence)
