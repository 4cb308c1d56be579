"""A gateway's monitoring as one piece: the meter, the routes and the background work."""

from pathlib import Path

from tokenroom.room import RoomBackend
from tokenroom_gateway.monitoring.meter import Meter
from tokenroom_gateway.monitoring.usage import UsageBook
from tokenroom_gateway.monitoring.usage_routes import usage_routes
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.prices import Prices


class Monitor:
    def __init__(self, room: RoomBackend, home: Path, prices: Prices, limits: Limits) -> None:
        self.meter = Meter(limits)
        self._book = UsageBook(home, self.meter, limits)
        self.routes = usage_routes(self._book, prices, limits)

    async def run(self) -> None:
        """Cancel it after the last request has ended: it then saves what is left."""
        await self._book.run()
