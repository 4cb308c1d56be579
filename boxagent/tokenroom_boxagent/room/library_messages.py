"""Answers the room's messages about the library: hands out its copy, and takes a newer one."""

import asyncio
import contextlib

import structlog

from tokenroom_boxagent.library.residents import Residents
from tokenroom_boxagent.library.stored import StoredLibrary
from tokenroom_protocol import messages
from tokenroom_protocol.commands import Receipt
from tokenroom_protocol.errors import BadRequestError, SetupError, TokenroomError
from tokenroom_protocol.interfaces import Link
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.payloads import RawOutcome

log = structlog.get_logger()

_MOST_OFFERS = 8


class LibraryMessages:
    def __init__(
        self, stored: StoredLibrary, residents: Residents, link: Link, limits: Limits
    ) -> None:
        self.residents = residents
        self._stored = stored
        self._link = link
        self._limits = limits
        self._offers = asyncio.Queue[messages.LibraryCopy](_MOST_OFFERS)

    def take(self, message: messages.AskLibrary | messages.LibraryCopy) -> None:
        if len(message.request_id) > self._limits.request_id_bytes:
            return
        if isinstance(message, messages.LibraryCopy):
            with contextlib.suppress(asyncio.QueueFull):  # it will be offered again
                self._offers.put_nowait(message)
        elif signed := self._stored.signed:
            self._reply(message, messages.LibraryCopy(library=signed))

    async def run(self) -> None:
        """Check and store the offered libraries, one at a time, until cancelled."""
        while True:
            offer = await self._offers.get()
            outcome: Receipt | TokenroomError = Receipt()
            try:
                await self._stored.accept(offer.library, is_edit=bool(offer.request_id))
            except TokenroomError as error:
                log.warning("library_refused", reason=error.message)
                outcome = BadRequestError(error.message) if isinstance(error, SetupError) else error
            if offer.request_id:
                self._reply(offer, messages.BoxResponse(outcome=RawOutcome.of(outcome)))

    def _reply(self, asked: messages.Message, reply: messages.Message) -> None:
        reply.request_id, reply.to = asked.request_id, asked.sender
        with contextlib.suppress(BadRequestError):  # it does not fit a frame
            self._link.send(reply)
