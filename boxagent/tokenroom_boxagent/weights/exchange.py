"""Carries messages between the box's link, on the event loop, and the threads that copy."""

import asyncio
import contextlib
import queue
import time
from collections.abc import Iterator

from tokenroom_protocol import frames, messages
from tokenroom_protocol.interfaces import Link, LinkDown, LinkEvent, LinkUp
from tokenroom_protocol.limits import MIB

LONGEST_BLOCK = MIB
"""The most bytes that one `ReadWeights` may ask for."""
LONGEST_HASHED_RANGE = 16 * MIB

_MAILBOX_ITEMS = 256

Reply = messages.WeightsOffer | messages.WeightsBlock | messages.RefuseWeights | LinkDown


class Mailbox:
    """Holds the replies to one request id, each with the time at which it arrived."""

    def __init__(self) -> None:
        self.request_id = frames.new_id("copy")
        self._replies = queue.Queue[tuple[Reply, float]](_MAILBOX_ITEMS)

    def put(self, reply: Reply) -> None:
        with contextlib.suppress(queue.Full):  # the reader notices the gap, and asks again
            self._replies.put_nowait((reply, time.monotonic()))

    def take(self, timeout_s: float) -> tuple[Reply, float] | None:
        try:
            return self._replies.get(timeout=timeout_s)
        except queue.Empty:
            return None


class Exchange:
    """`handle` runs on the event loop. `send` and `mailbox` may be used in any thread."""

    def __init__(self) -> None:
        self._route: tuple[Link, asyncio.AbstractEventLoop] | None = None
        self._mailboxes: dict[str, Mailbox] = {}
        self.is_up = False
        self.has_plain_relay = False
        """A plain relay would hand every block to every peer, so nothing is copied through one."""

    def connect(self, link: Link) -> None:
        self._route = link, asyncio.get_running_loop()

    def handle(self, event: LinkEvent) -> None:
        match event:
            case messages.WeightsBlock() if len(event.data) > LONGEST_BLOCK:
                pass
            case messages.WeightsBlock() | messages.WeightsOffer() | messages.RefuseWeights():
                if mailbox := self._mailboxes.get(event.request_id):
                    mailbox.put(event)
            case LinkUp():
                self.is_up, self.has_plain_relay = True, not event.extensions
            case LinkDown():
                self.is_up = False
                for mailbox in list(self._mailboxes.values()):
                    mailbox.put(event)

    def send(self, message: messages.Message) -> None:
        if self._route and not self.has_plain_relay:
            link, loop = self._route
            with contextlib.suppress(RuntimeError):  # the loop has closed, as the box is stopping
                loop.call_soon_threadsafe(link.send, message)

    @contextlib.contextmanager
    def mailbox(self) -> Iterator[Mailbox]:
        mailbox = Mailbox()
        self._mailboxes[mailbox.request_id] = mailbox
        try:
            yield mailbox
        finally:
            del self._mailboxes[mailbox.request_id]
