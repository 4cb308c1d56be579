"""The console's own link to the room, so that its large replies never delay a token."""

import asyncio

from tokenroom._operator import Operator
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.interfaces import Link, LinkDown, LinkEvent, LinkUp
from tokenroom_protocol.limits import Limits


class OperatorLink:
    """It connects only when a page first needs it."""

    def __init__(self, link: Link, limits: Limits) -> None:
        self.operator = Operator(link, None, limits)
        self.has_plain_relay = False
        self._link = link
        self._limits = limits
        self._is_wanted = asyncio.Event()

    async def run(self) -> None:
        """Keep the link connected from the first viewer on, until cancelled."""
        await self._is_wanted.wait()
        while True:
            try:
                await self._link.run(self._handle)
            except TokenroomError as refusal:  # only the main link may end the gateway
                self._handle(LinkDown(refusal.message))
            await asyncio.sleep(self._limits.heartbeat_s)

    async def connect(self) -> Operator:
        """Return the operator, once the first attempt to connect has ended or taken too long."""
        self._is_wanted.set()
        await asyncio.wait([self.operator.first_contact], timeout=self._limits.list_timeout_s)
        return self.operator

    def _handle(self, event: LinkEvent) -> None:
        if isinstance(event, LinkUp):
            self.has_plain_relay = not event.extensions
        self.operator.handle(event)
