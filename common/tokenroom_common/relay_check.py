"""Notices relay addresses that lead to different rooms, in which peers would not meet."""

import asyncio

from tokenroom_common import transport
from tokenroom_common.dial import Dialer, display_url
from tokenroom_common.settings import RoomSettings
from tokenroom_protocol import frames
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.frames import Role


async def unjoined_relays(settings: RoomSettings) -> str | None:
    """The fault and its fix. Relays that do not answer, or are not ours, cannot be judged."""

    async def family_of(url: str) -> list[str]:
        try:
            connection = await Dialer(settings, frames.new_id("check"), Role.CLIENTS).dial(url)
        except TokenroomError:
            return []
        async with connection:
            assert connection.response is not None
            return " ".join(connection.response.headers.get_all(transport.FAMILY_HEADER)).split()

    urls = settings.relay_urls
    families = zip(urls, await asyncio.gather(*map(family_of, urls)), strict=True)
    known = [(url, family) for url, family in families if family]
    for url, family in known[1:]:
        if family[0] not in known[0][1]:
            return (
                f"{display_url(known[0][0])} and {display_url(url)} are separate relays, so peers "
                "on one will not meet peers on the other. Start both with the same --nats."
            )
    return None
