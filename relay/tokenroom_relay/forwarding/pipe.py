"""Copies bytes both ways between two sockets, and holds at most one block for each way."""

import asyncio
import contextlib
import socket
import time

from tokenroom_protocol.limits import PIECE_BYTES, Limits


class Pipe:
    def __init__(self, one: socket.socket, other: socket.socket, limits: Limits) -> None:
        self._ways = ((one, other), (other, one))
        self._limits = limits
        self._used_at = time.monotonic()

    async def run(self) -> None:
        """Copy until an end closes, or until no byte has passed for `forward_idle_s`."""
        copies = [asyncio.create_task(self._copy(*way)) for way in self._ways]
        try:
            while (left_s := self._used_at + self._limits.forward_idle_s - time.monotonic()) > 0:
                ended, _ = await asyncio.wait(
                    copies, timeout=left_s, return_when=asyncio.FIRST_COMPLETED
                )
                if ended:  # closing at once could destroy its last bytes
                    await asyncio.wait(copies, timeout=self._limits.list_timeout_s)
                    return
        finally:
            for copy in copies:
                copy.cancel()
            await asyncio.wait(copies)

    async def _copy(self, source: socket.socket, target: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):
            while data := await loop.sock_recv(source, PIECE_BYTES):
                await loop.sock_sendall(target, data)
                self._used_at = time.monotonic()
                del data  # an idle pipe holds nothing
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)
