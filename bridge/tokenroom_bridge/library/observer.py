"""Follows the requests and the boxes' reports over time, and makes the planner's facts of them."""

import math
from collections import Counter
from dataclasses import dataclass, field

from tokenroom_bridge.boxes.card import Box, Card
from tokenroom_bridge.boxes.roster import Roster
from tokenroom_bridge.jobs.table import JobTable
from tokenroom_bridge.library.facts import Facts, ModelFacts, PlaceFacts, Resident
from tokenroom_protocol.cards import CardReport, CardState
from tokenroom_protocol.library import Entry, Failure, LibraryReport, Place
from tokenroom_protocol.limits import MIB
from tokenroom_protocol.work.kinds import CHAT


@dataclass(slots=True)
class Use:
    """How one model has been used. Times are on the clock of the events."""

    asked_at: float = -math.inf
    wanted_until: float = -math.inf
    """Until then it counts as having a request, because a client wishes it loaded."""
    keep_alive_s: float | None = None
    queued_since: float | None = None
    waiting_since: float | None = None
    crowded_at: float = -math.inf
    load_s: float = 0
    last_report: CardReport | None = None
    """What a card said about it, for listing it while it is not loaded."""
    failures: dict[tuple[str, str | None], Failure] = field(default_factory=dict)
    """By node and card. They count for as long as requests wait, so that those get an end."""


@dataclass(slots=True)
class _Stay:
    loading_since: float | None
    ready_at: float | None = None


class Observer:
    def __init__(self, jobs: JobTable, roster: Roster) -> None:
        self.entries: dict[str, Entry] = {}
        self.uses: dict[str, Use] = {}
        self._jobs = jobs
        self._roster = roster
        self._stays: dict[Card, _Stay] = {}
        self._speeds: dict[tuple[str, str], float] = {}

    def set_entries(self, entries: dict[str, Entry]) -> None:
        self.uses = {
            name: self.uses[name] if entry.loads_like(self.entries.get(name)) else Use()
            for name, entry in entries.items()
        }
        self.entries = entries
        for use in self.uses.values():  # the boxes report again those that still count
            use.failures.clear()

    def observe(self, digest: str, now: float) -> Facts:
        """Bring the clocks up to date, and return the facts about the boxes with this library."""
        boxes = list(self._roster.boxes.values())
        reports = {
            box: report
            for box in boxes
            if box.lost_at is None and (report := box.report.library) and report.digest == digest
        }
        self._follow_cards(boxes, now)
        stranded = Counter(
            job.model
            for job in self._jobs.running.values()
            if job.attempt
            and (job.attempt.card.box.lost_at is not None or job.attempt.card.report.rest)
        )
        lost = Counter(
            card.model for box in boxes if box.lost_at is not None for card in box.report.models
        )
        on_disk = {name for report in reports.values() for name in report.on_disk}
        models = {
            name: self._model(entry, stranded[name], lost[name], name in on_disk, now)
            for name, entry in self.entries.items()
        }
        failures: dict[str, dict[tuple[str, str | None], Failure]] = {}
        for box, report in reports.items():
            for failure in report.failures:
                if use := self.uses.get(failure.model):
                    use.failures[box.report.node, failure.gpu] = failure
        for name, use in self.uses.items():
            for (node, gpu), failure in use.failures.items():
                failures.setdefault(node, {})[name, gpu] = failure
        places = [
            self._place(box, report, place, failures.get(box.report.node, {}), now)
            for box, report in reports.items()
            for place in report.places
        ]
        return Facts(places, models)

    def _follow_cards(self, boxes: list[Box], now: float) -> None:
        earlier, self._stays = self._stays, {}
        nodes = {box.report.node for box in boxes}
        self._speeds = {key: speed for key, speed in self._speeds.items() if key[0] in nodes}
        for card in (card for box in boxes for card in box.cards.values()):
            report = card.report
            if report.unpinned_mib is None:
                continue
            is_loading, use = report.state == CardState.LOADING, self.uses.get(report.model, Use())
            stay = earlier.get(card)
            if stay is None or (is_loading and stay.ready_at is not None):
                stay = _Stay(now if is_loading else None)
            self._stays[card] = stay
            if report.state == CardState.READY:
                use.last_report = report
                if stay.ready_at is None:
                    stay.ready_at = now
                    use.load_s = now - stay.loading_since if stay.loading_since else use.load_s
            if report.direct:
                use.asked_at = now
            if (tokens_per_s := card.speed.writing.tokens_per_s) and report.size:
                self._speeds[card.box.report.node, report.gpu] = tokens_per_s * report.size

    def _model(
        self, entry: Entry, stranded: int, lost_copies: int, on_disk: bool, now: float
    ) -> ModelFacts:
        name, use = entry.model, self.uses[entry.model]
        cards = self._roster.model(name).serving_cards
        queued = len(self._jobs.waiting.get(name, ())) + stranded
        # A wish is no queue once a card is ready. Before that, it keeps the new card its turn.
        is_wanted = bool(queued) or use.wanted_until > now
        use.queued_since = _since(use.queued_since, is_wanted, now)
        use.waiting_since = _since(use.waiting_since, is_wanted and not cards, now)
        if use.waiting_since is None and not any(
            c.report.state == CardState.LOADING for c in cards
        ):
            use.failures.clear()
        if not is_wanted and not cards:
            use.keep_alive_s = None
        slots = sorted(card.report.slots or 1 for card in cards)
        if queued + sum(card.load for card in cards) > sum(slots[1:]):
            use.crowded_at = now
        return ModelFacts(
            name,
            entry.copies,
            idle_limit_s=self.idle_limit_s(name),
            chats=CHAT.suits(entry.traits.capabilities),
            least_memory=entry.traits.least_bytes // MIB,
            has_source=on_disk or all(w.can_be_downloaded for w in entry.all_weights),
            pinned_on=tuple(c.box.report.node for c in cards if c.report.unpinned_mib is None),
            lost_copies=lost_copies,
            waiting_s=None if use.waiting_since is None else now - use.waiting_since,
            queued_s=None if use.queued_since is None else now - use.queued_since,
            calm_s=now - use.crowded_at,
            load_s=use.load_s,
        )

    def idle_limit_s(self, name: str) -> float | None:
        """A client's `keep_alive` comes before the operator's `--idle`, as in Ollama."""
        wish = self.uses[name].keep_alive_s
        return self.entries[name].idle_s if wish is None else wish if wish >= 0 else None

    def _place(
        self,
        box: Box,
        report: LibraryReport,
        place: Place,
        failures: dict[tuple[str, str | None], Failure],
        now: float,
    ) -> PlaceFacts:
        node, gpu = box.report.node, place.gpu
        cards = [c for c in box.cards.values() if c.report.gpu == gpu and c in self._stays]
        return PlaceFacts(
            node,
            gpu,
            place.capacity_mib,
            place.needs_mib,
            place.most_models,
            place.is_cpu,
            residents=tuple(self._resident(card, now) for card in cards),
            on_disk=report.on_disk,
            fetching=report.fetching,
            failures={name: f.cause for (name, at), f in failures.items() if at in (None, gpu)},
            speed=self._speeds.get((node, gpu)),
            is_claimed=place.is_claimed,
        )

    def _resident(self, card: Card, now: float) -> Resident:
        report, ready_at = card.report, self._stays[card].ready_at
        ready_at = now if ready_at is None else ready_at
        asked_at = use.asked_at if (use := self.uses.get(report.model)) else ready_at
        return Resident(
            report.model,
            report.unpinned_mib or 0,
            loading=report.state == CardState.LOADING,
            leaving=not card.is_serving,
            running=card.load,
            held=card.held,
            loaded_s=now - ready_at,
            idle_s=0 if card.load else now - max(ready_at, asked_at, card.freed_at),
        )


def _since(began_at: float | None, holds: bool, now: float) -> float | None:
    """Return since when a condition has held without a break."""
    if not holds:
        return None
    return now if began_at is None else began_at
