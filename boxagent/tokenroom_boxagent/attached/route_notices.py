"""Tells the operator which of LiteLLM's routes cannot be pinned or loaded, and why."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.engines.litellm import LiteLLM
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.text import shorten


@dataclass
class RouteNotices:
    box: Box
    engine: LiteLLM
    _told: set[str] = field(default_factory=set)

    def update(self, pinned: Iterable[str]) -> dict[str, str]:
        """Give one notice for each new problem, and return the faults of the pinned routes."""
        engine = self.engine
        faults = {route: why for route in pinned if (why := self._fault_of(route))}
        problems = {outage.reason: "LM Studio" for outage in engine.outages.values()}
        obstacles = engine.routes.obstacles if engine.routes else {}
        for route, why in (obstacles | faults).items():
            problems.setdefault(why, route)  # many routes may share one cause
        for why, subject in problems.items():
            if why not in self._told:
                self.box.notify(NoticeKind.PIN, shorten(subject), why)
        self._told = set(problems)
        return faults

    def _fault_of(self, route: str) -> str:
        location = self.engine.locate(route)
        outage = self.engine.outages.get(location.address) if location else None
        # As on a direct pin, a short outage counts as a restart, for which requests wait.
        if outage and time.monotonic() - outage.since >= self.box.limits.box_grace_s:
            return outage.reason
        return self.engine.why_no_pin(route)
