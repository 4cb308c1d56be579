"""Serves the library's files to the other boxes of the room."""

import asyncio
import contextlib
import hashlib
import hmac
import os
import queue
import secrets
import threading
from collections.abc import Callable

from tokenroom_boxagent.files.hashing import HashedFile, Stamp
from tokenroom_boxagent.weights.exchange import LONGEST_BLOCK, LONGEST_HASHED_RANGE
from tokenroom_protocol import messages
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.interfaces import Link
from tokenroom_protocol.limits import Limits

_WAITING_READS = 256
_BLOCKS_AHEAD = 4  # read but not yet sent; tokens wait while the event loop encodes them
_REQUEST_ID_CHARS = 64


class Sender:
    """Keeps no state for a receiver, so that one which vanishes leaves nothing behind."""

    def __init__(
        self, node: str, limits: Limits, offered: Callable[[str], HashedFile | None]
    ) -> None:
        """`offered` returns the library's file with a SHA-256, if the box holds it."""
        self._node = node
        self._limits = limits
        self._offered = offered
        self._secret = secrets.token_bytes(32)
        self._reads = queue.SimpleQueue[tuple[messages.ReadWeights, Link] | None]()
        self._may_read = threading.Semaphore(_BLOCKS_AHEAD)

    def take(self, message: messages.FindWeights | messages.ReadWeights, link: Link) -> None:
        if message.sender is None or len(message.request_id) > _REQUEST_ID_CHARS:
            return
        if isinstance(message, messages.FindWeights):
            self._offer(message, message.sender, link)
        elif message.to != link.address:
            pass
        elif not hmac.compare_digest(
            message.ticket.encode(), self._ticket_for(message.sender).encode()
        ):
            _refuse(message, "the ticket is not valid", link)
        elif message.length > (LONGEST_HASHED_RANGE if message.hash_only else LONGEST_BLOCK):
            _refuse(message, "the range is too long", link)
        elif self._reads.qsize() >= _WAITING_READS:
            _refuse(message, "it is busy with other copies", link)
        else:
            self._reads.put((message, link))

    async def run(self) -> None:
        """Read the files in one thread, until cancelled. Starting one for each block costs more."""
        loop = asyncio.get_running_loop()

        def read_blocks() -> None:
            while waiting := self._reads.get():
                self._may_read.acquire()
                file = self._offered(waiting[0].sha256)
                data = _read_range(file, waiting[0]) if file else None
                try:
                    loop.call_soon_threadsafe(self._answer, *waiting, data)
                except RuntimeError:  # the loop has closed
                    return

        threading.Thread(target=read_blocks, name="tokenroom-sender", daemon=True).start()
        try:
            await asyncio.Future()
        finally:
            self._reads.put(None)
            self._may_read.release(_WAITING_READS)

    def _answer(self, read: messages.ReadWeights, link: Link, data: bytes | None) -> None:
        self._may_read.release()
        if data is None:
            _refuse(read, "it does not hold that file of the library", link)
        elif link.unsent_bytes > self._limits.backlog_bytes // 2:
            _refuse(read, "its line is busy", link)
        else:
            block = messages.WeightsBlock(
                request_id=read.request_id, to=read.sender, offset=read.offset, data=data
            )
            try:
                link.send(block)
            except BadRequestError as error:
                _refuse(read, error.message, link)

    def _offer(self, find: messages.FindWeights, asker: str, link: Link) -> None:
        held = [sha256 for sha256 in find.files if self._offered(sha256)]
        if not held and find.to != link.address:
            return
        offer = messages.WeightsOffer(
            request_id=find.request_id, to=asker, node=self._node, files=held
        )
        if held and find.to == link.address:
            # Anyone can take a box's address, but only those who joined as boxes hear this one.
            offer.to, offer.ticket = Role.BOXES, self._ticket_for(asker)
        with contextlib.suppress(BadRequestError):  # a tiny frame_bytes
            link.send(offer)

    def _ticket_for(self, address: str) -> str:
        return hmac.new(self._secret, address.encode(), "sha256").hexdigest()


def _refuse(read: messages.ReadWeights, reason: str, link: Link) -> None:
    link.send(messages.RefuseWeights(request_id=read.request_id, to=read.sender, reason=reason))


def _read_range(file: HashedFile, read: messages.ReadWeights) -> bytes | None:
    """Return a range or its SHA-256, or None if the file is no longer the one that was verified."""
    try:
        # Without O_NONBLOCK, a pipe that has taken the file's name would never open.
        descriptor = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        data = os.pread(descriptor, read.length, read.offset)
        if Stamp.of(descriptor) != file.stamp:
            return None
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return hashlib.sha256(data).digest() if read.hash_only else data
