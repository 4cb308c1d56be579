"""Chooses between the two ways to a hub: near, over the LAN, and far, through its forwarder."""

import asyncio
from urllib.parse import urlsplit

FAR_PATH = "/far"
"""Marks the address of a forwarder. A relay ignores the path."""
_NEAR_REPLY_S = 0.3


def is_far(url: str) -> bool:
    return urlsplit(url).path == FAR_PATH


async def sort_by_reach(urls: list[str]) -> tuple[list[str], list[str]]:
    """Return the URLs to dial first, in order, and the near ones that do not answer at once.

    Away from home, a near address usually leads nowhere, and dialling it would take long to fail.
    """
    if not (far := [url for url in urls if is_far(url)]):
        return urls, []
    near = [url for url in urls if url not in far]
    answering = await those_that_answer(near)
    return answering + far, [url for url in near if url not in answering]


async def those_that_answer(near_urls: list[str]) -> list[str]:
    answers = await asyncio.gather(*map(_answers, near_urls))
    return [url for url, answer in zip(near_urls, answers, strict=True) if answer]


async def _answers(url: str) -> bool:
    """Return whether something accepts a TCP connection there. Nothing is sent to it."""
    parts, loop = urlsplit(url), asyncio.get_running_loop()
    host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "wss" else 80)
    try:
        async with asyncio.timeout(_NEAR_REPLY_S):
            transport, _ = await loop.create_connection(asyncio.Protocol, host, port)
    except (OSError, UnicodeError):  # the latter for a name such as `a..b`
        return False
    transport.close()
    return True
