"""Sends messages to the operator's channels, such as a chat or a webhook, through apprise."""

import asyncio
import contextlib
import logging
import threading
from collections import deque
from typing import Literal

import structlog

from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits

log = structlog.get_logger()

MessageType = Literal["info", "failure", "success"]
_TITLES = {"info": "tokenroom", "failure": "tokenroom alert", "success": "tokenroom recovered"}


class Channel:
    def __init__(self, name: str, url: str, limits: Limits) -> None:
        try:
            import apprise
        except ImportError:
            raise SetupError(
                "TOKENROOM_CHANNELS needs an extra: pip install '.[alerts]' in the clone."
            ) from None
        for library in ("apprise", "urllib3.connection", "urllib3.connectionpool"):
            logging.getLogger(library).disabled = True  # they log URLs, which hold secrets
        service = apprise.Apprise.instantiate(url)
        if service is None or not service.enabled:
            raise SetupError(
                f"apprise cannot use the URL of the channel {name!r}. Check its scheme and parts "
                "with `apprise --dry-run -vv -b test URL`."
            )
        self.name = name
        self.connected = True
        """Whether the latest attempt succeeded."""
        self._apprise = apprise.Apprise(service)
        self._limits = limits
        self._sending = asyncio.Lock()
        self._backlog: deque[tuple[str, MessageType]] = deque(maxlen=limits.alert_backlog)
        self._posted = asyncio.Event()

    async def send(self, text: str, kind: MessageType = "info") -> bool:
        """Try once to send a message, and return whether the receiver took it."""
        try:
            async with asyncio.timeout(self._limits.channel_send_s):
                await self._sending.acquire()
                self.connected = await asyncio.shield(self._start_sending(text, kind))
        except TimeoutError:
            self.connected = False
        return self.connected

    def post(self, text: str, kind: MessageType) -> None:
        """Queue a message for `run`, which delivers in order and with retries."""
        self._backlog.append((text, kind))
        self._posted.set()

    async def run(self) -> None:
        while await self._posted.wait():
            self._posted.clear()
            while self._backlog:
                await self._deliver(*self._backlog.popleft())

    async def _deliver(self, text: str, kind: MessageType) -> None:
        limits = self._limits
        for number in range(limits.alert_tries):
            if number:
                await asyncio.sleep(limits.alert_retry_s * 2 ** (number - 1))
            if await self.send(text, kind):
                return
        log.warning("alert_not_delivered", channel=self.name, tries=limits.alert_tries)

    def _start_sending(self, text: str, kind: MessageType) -> asyncio.Future[bool]:
        """Send in a thread that holds the lock, so that a hanging receiver ties up only one."""
        loop, delivered = asyncio.get_running_loop(), asyncio.Future[bool]()
        delivered.add_done_callback(lambda _: self._sending.release())

        def notify() -> None:
            outcome = False
            with contextlib.suppress(Exception):  # a plugin's traceback could quote the URL
                outcome = bool(self._apprise.notify(text, _TITLES[kind], kind, body_format="text"))
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(delivered.set_result, outcome)

        threading.Thread(target=notify, daemon=True).start()  # an exit must not wait for it
        return delivered
