"""Copies bytes both ways between two sockets, and holds at most one block for each way."""

import asyncio
import contextlib
import socket
import time

from tokenroom_protocol.limits import PIECE_BYTES, Limits


async def copy_both_ways(one: socket.socket, other: socket.socket, limits: Limits) -> None:
    """Copy until an end closes, or until no byte has passed for `forward_idle_s`."""
    there, back = _Copier(one, other), _Copier(other, one)
    ends = (there.ended, back.ended)
    try:
        while not (there.ended.done() or back.ended.done()):
            idle_s = time.monotonic() - max(there.used_at, back.used_at)
            if (left_s := limits.forward_idle_s - idle_s) <= 0:
                return
            await asyncio.wait(ends, timeout=left_s, return_when=asyncio.FIRST_COMPLETED)
        # Closing at once could destroy the last bytes of the end that has closed.
        await asyncio.wait(ends, timeout=limits.list_timeout_s)
    finally:
        there.stop()
        back.stop()


class _Copier:
    """Copies one way. It uses the loop's callbacks, which take less memory than a task."""

    def __init__(self, source: socket.socket, target: socket.socket) -> None:
        self._source, self._target = source, target
        self._loop = asyncio.get_running_loop()
        self._unsent = b""
        """While there is any, we wait for the target and read nothing."""
        self.used_at = time.monotonic()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._loop.add_reader(source, self._read)

    def stop(self) -> None:
        self._loop.remove_reader(self._source)
        self._loop.remove_writer(self._target)

    def _read(self) -> None:
        try:
            self._unsent = self._source.recv(PIECE_BYTES)
        except BlockingIOError:
            return
        except OSError:
            pass
        if not (self._unsent and self._send()):
            self._end()
        elif self._unsent:
            self._loop.remove_reader(self._source)
            self._loop.add_writer(self._target, self._send_the_rest)

    def _send_the_rest(self) -> None:
        if not self._send():
            self._end()
        elif not self._unsent:
            self._loop.remove_writer(self._target)
            self._loop.add_reader(self._source, self._read)

    def _send(self) -> bool:
        """Send as much as the target takes now. Return whether it is still open."""
        try:
            self._unsent = self._unsent[self._target.send(self._unsent) :]
        except OSError as error:
            return isinstance(error, BlockingIOError)
        self.used_at = time.monotonic()
        return True

    def _end(self) -> None:
        self.stop()
        with contextlib.suppress(OSError):
            self._target.shutdown(socket.SHUT_WR)
        self.ended.set_result(None)
