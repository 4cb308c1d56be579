"""A neighbour that tells the bridge of sleeping boxes which do not exist. It sends no packet."""

import asyncio
import secrets

from tests.support.waiting import until
from tokenroom_common.link import WebSocketLink
from tokenroom_protocol import messages
from tokenroom_protocol.cards import CardReport
from tokenroom_protocol.frames import Role
from tokenroom_protocol.sleep import Sleeper, SleeperAction


class ScriptedNeighbour:
    def __init__(self, cluster):
        self.orders = []
        self._cluster, self._sleepers = cluster, {}
        self._link = WebSocketLink(cluster.settings(), Role.BOXES)
        cluster.run(self._link.run(self._take))
        cluster.run(self._tell())

    async def keep(self, node, *models, **fields):
        """Returns once the bridge lists the box as asleep."""
        cards = [CardReport(model=name, gpu_name="RTX 4090", ctx=8192, **fields) for name in models]
        self._sleepers[node] = Sleeper(id=secrets.token_hex(16), node=node, cards=cards)

        async def is_listed():
            overview = await self._cluster.ask._room().overview()
            return node in [box.node for box in overview.asleep]

        await until(is_listed)

    def _take(self, event):
        if isinstance(event, messages.SleeperOrder):
            self.orders.append(event.action)
            if event.action is SleeperAction.FORGET:
                self._sleepers = {
                    n: s for n, s in self._sleepers.items() if s.id != event.request_id
                }

    async def _tell(self):
        while True:
            ids = {node: sleeper.id for node, sleeper in self._sleepers.items()}
            for sleeper in self._sleepers.values():
                self._link.send(messages.KeptSleepers(to=Role.BRIDGES, ids=ids, described=sleeper))
            await asyncio.sleep(self._cluster.limits.heartbeat_s)
