"""Ends the HTTP connections that uvicorn would keep for ever, from beside the request path.

It waits without limit for a request's head, and closes a connection only once the client has read
all that was written. Either would hold one of `http_connections` until a restart.
"""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any

_LOOKS = 4

# A stream is left unfinished on purpose when its client stops reading. Crashes have their own line.
logging.getLogger("uvicorn.error").addFilter(
    lambda record: record.msg != "ASGI callable returned without completing response."
)


async def drop_stalled(connections: Iterable[Any], stall_s: float) -> None:
    """`connections` is uvicorn's live set of protocols."""
    stuck: dict[Any, tuple[tuple[int, int], int]] = {}
    while True:
        await asyncio.sleep(stall_s / _LOOKS)
        earlier, stuck = stuck, {}
        for connection in list(connections):
            unread = connection.transport.get_write_buffer_size()
            if unread or _awaits_head(connection):
                progress = (id(connection.cycle), unread)
                before, looks = earlier.get(connection, (None, 0))
                looks = looks + 1 if progress == before else 0
                stuck[connection] = (progress, looks)
                if looks >= _LOOKS:
                    connection.transport.abort()


def _awaits_head(connection: Any) -> bool:
    """An idle connection has the keep-alive timer, until the first byte of its next request."""
    is_answering = connection.cycle is not None and not connection.cycle.response_complete
    return not is_answering and connection.timeout_keep_alive_task is None
