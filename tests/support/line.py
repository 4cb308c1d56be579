"""A loopback TCP proxy that stands for a slow or failing line."""

import asyncio
import contextlib
import socket

_BLOCK = 16 * 1024


class Line:
    def __init__(self, target_port, bytes_per_s=None):
        self.target_port = target_port
        self.bytes_per_s = bytes_per_s
        self.carried = 0
        self.open = asyncio.Event()
        """Cleared, the line swallows nothing but carries nothing, like a frozen peer."""
        self.open.set()
        self.accepting = True
        self._writers = set()

    async def start(self):
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * _BLOCK)
        self.url = f"ws://127.0.0.1:{listener.getsockname()[1]}"
        self._server = await asyncio.start_server(self._attend, sock=listener, limit=_BLOCK)
        return self

    def cut(self):
        for writer in list(self._writers):
            writer.transport.abort()

    async def stop(self):
        self._server.close()
        self.open.set()
        self.cut()
        await asyncio.sleep(0)

    async def _attend(self, reader, writer):
        far = socket.socket()
        far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * _BLOCK)
        if not self.accepting or far.connect_ex(("127.0.0.1", self.target_port)):
            far.close()
            writer.close()
            return
        far_reader, far_writer = await asyncio.open_connection(sock=far, limit=_BLOCK)
        for end in (writer.get_extra_info("socket"), far):  # or small writes would wait 40 ms
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._writers |= {writer, far_writer}
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))
        self._writers -= {writer, far_writer}

    async def _carry(self, reader, writer):
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(_BLOCK):
                await self.open.wait()
                writer.write(data)
                self.carried += len(data)
                await writer.drain()
                if self.bytes_per_s:
                    await asyncio.sleep(len(data) / self.bytes_per_s)
        await self.open.wait()
        writer.close()
