"""Checks that the configured relays share their rooms through NATS."""

import asyncio

from tokenroom_common.connection import RELAY_IDS_HEADER
from tokenroom_common.dial import Dialer, display_url
from tokenroom_common.settings import RoomSettings
from tokenroom_protocol import frames
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.frames import Role


async def unjoined_relays(settings: RoomSettings) -> str | None:
    """Return what is wrong and how to fix it, if anything. Skip silent and plain relays."""

    async def relay_ids(url: str) -> list[str]:
        try:
            dialer = Dialer(settings, frames.new_id("check"), Role.CLIENTS)
            connection, headers = await dialer.dial(url)
        except TokenroomError:
            return []
        await connection.finish()
        return " ".join(headers.get_all(RELAY_IDS_HEADER)).split()

    urls = settings.relay_urls
    answers = zip(urls, await asyncio.gather(*map(relay_ids, urls)), strict=True)
    known = [(url, ids) for url, ids in answers if ids]
    for url, ids in known[1:]:
        if ids[0] not in known[0][1]:
            return (
                f"{display_url(known[0][0])} and {display_url(url)} are separate relays, so peers "
                "on one will not meet peers on the other. Start both with the same --nats."
            )
    return None
