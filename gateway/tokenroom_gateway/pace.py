"""Watches one HTTP answer for silence and for a client that does not read, with one timer."""

import asyncio
from collections.abc import Callable

from starlette.types import Message, Send

from tokenroom_protocol.limits import Limits


class Pace:
    """A timeout around each wait and each send would cost more than the token between them."""

    def __init__(
        self, send: Send, limits: Limits, on_quiet: Callable[[], None], cutoff: asyncio.Timeout
    ) -> None:
        self._send = send
        self._limits = limits
        self._on_quiet = on_quiet
        self._cutoff = cutoff
        self._loop = asyncio.get_running_loop()
        self._sending = False
        self._since = self._loop.time()
        self._timer = self._look_in(limits.http_quiet_s)

    async def send(self, message: Message) -> None:
        self._sending, self._since = True, self._loop.time()
        await self._send(message)
        self._sending = False

    def stop(self) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        now, limits = self._loop.time(), self._limits
        left = self._since + (limits.http_stall_s if self._sending else limits.http_quiet_s) - now
        if left > 0:
            self._timer = self._look_in(left)
        elif self._sending:
            self._cutoff.reschedule(now)
        else:
            self._timer = self._look_in(limits.http_quiet_s)
            self._on_quiet()

    def _look_in(self, seconds: float) -> asyncio.TimerHandle:
        # Which of the two limits applies may change before then.
        soonest = min(seconds, self._limits.http_quiet_s, self._limits.http_stall_s)
        return self._loop.call_later(soonest, self._look)
