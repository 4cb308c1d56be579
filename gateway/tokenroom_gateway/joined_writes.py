"""Lets a response's head and body leave in one write. uvicorn writes each by itself.

The second write would cost a system call here, and another wake-up at the client.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send


class JoiningTransport:
    """Stands in for a transport, and keeps what is written between `hold` and `release`."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.write: Callable[[bytes], None] = transport.write  # no method, to keep tokens cheap
        self.is_closing = transport.is_closing
        self._transport = transport
        self._held: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def hold(self) -> None:
        self.write = self._held.append

    def release(self) -> None:
        self.write = self._transport.write
        if self._held and not self.is_closing():
            self.write(b"".join(self._held))
        self._held.clear()

    def close(self) -> None:
        self.release()
        self._transport.close()


class JoinedResponse(Response):
    """A response that leaves in one write, if the request's state has a `JoiningTransport`."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (transport := scope.get("state", {}).get("transport")) is None:
            return await super().__call__(scope, receive, send)
        transport.hold()
        try:
            return await super().__call__(scope, receive, send)
        finally:
            transport.release()
