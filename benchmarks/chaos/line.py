"""A loopback proxy that gives connections a home line's rate and delay, and can stall or be cut."""

import asyncio
import contextlib
import time
from functools import partial

_BLOCK = 4096
_MOST_BLOCKS_UNDER_WAY = 256


class _Direction:
    """The rate that all connections share in one direction."""

    def __init__(self, mbit):
        self._bytes_per_s = mbit * 1e6 / 8
        self._free_at = 0.0

    def sent_at(self, size):
        self._free_at = max(self._free_at, time.monotonic()) + size / self._bytes_per_s
        return self._free_at


class ProxyLine:
    """Leads from a port of its own to each of some loopback ports."""

    def __init__(self, name, ports, up_mbit, down_mbit, round_trip_s):
        self.name = name
        self.ports = ports
        """The port that it leads to, by the port that it listens on."""
        self._up, self._down = _Direction(up_mbit), _Direction(down_mbit)
        self._delay_s = round_trip_s / 2
        self._flowing = asyncio.Event()
        self._is_cut = False
        self._connections = set()

    @contextlib.asynccontextmanager
    async def running(self):
        self.mend()
        with contextlib.ExitStack() as stack:
            stack.callback(self.cut)
            for port, target in self.ports.items():
                connect = partial(self._connect, target)
                stack.callback((await asyncio.start_server(connect, "127.0.0.1", port)).close)
            yield self

    def stall(self):
        """Hold every byte, and tell neither end."""
        self._flowing.clear()

    def cut(self):
        """End every connection, drop what is under way, and refuse new ones."""
        self._is_cut = True
        for connection in self._connections:
            connection.cancel()

    def mend(self):
        self._is_cut = False
        self._flowing.set()

    async def _connect(self, target, reader, writer):
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, asyncio.CancelledError):
            stack.callback(writer.close)
            if self._is_cut:
                return
            self._connections.add(task := asyncio.current_task())
            stack.callback(self._connections.remove, task)
            await self._flowing.wait()
            await asyncio.sleep(2 * self._delay_s)  # TCP's handshake
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target)
            stack.callback(far_writer.close)
            await asyncio.gather(
                self._carry(reader, far_writer, self._up),
                self._carry(far_reader, writer, self._down),
            )

    async def _carry(self, reader, writer, direction):
        under_way = asyncio.Queue(_MOST_BLOCKS_UNDER_WAY)
        sending = asyncio.create_task(self._send(reader, under_way, direction))
        with contextlib.closing(writer), contextlib.suppress(OSError):
            try:
                while True:
                    arrives_at, block = await under_way.get()
                    await asyncio.sleep(arrives_at - time.monotonic())
                    await self._flowing.wait()
                    if not block:
                        return
                    writer.write(block)
                    await writer.drain()
            finally:
                sending.cancel()

    async def _send(self, reader, under_way, direction):
        block = None
        while block != b"":
            try:
                block = await reader.read(_BLOCK)
            except OSError:
                block = b""
            await self._flowing.wait()
            await under_way.put((direction.sent_at(len(block)) + self._delay_s, block))
