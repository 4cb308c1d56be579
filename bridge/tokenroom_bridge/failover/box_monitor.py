"""Follows the boxes' signs of life, and notices when one joins, falls silent or is lost."""

from dataclasses import dataclass, field

from tokenroom_bridge.boxes.card import Box
from tokenroom_bridge.boxes.roster import Roster
from tokenroom_bridge.events import Action, Clock, LogEntry
from tokenroom_bridge.failover.adoption import Adoption
from tokenroom_bridge.failover.retries import Retries
from tokenroom_bridge.failover.silence import Silence
from tokenroom_bridge.jobs.dispatcher import Dispatcher
from tokenroom_bridge.jobs.job import milliseconds
from tokenroom_bridge.jobs.table import JobTable
from tokenroom_protocol import cards, messages
from tokenroom_protocol.cards import BoxReport, Rest
from tokenroom_protocol.frames import Role
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import REMEMBER_GONE_S, GoneBox


@dataclass
class BoxMonitor:
    _jobs: JobTable
    _dispatcher: Dispatcher
    _roster: Roster
    _retries: Retries
    _adoption: Adoption
    _limits: Limits
    _polled_at: float = 0.0
    _silence: Silence = field(init=False)

    def __post_init__(self) -> None:
        self._silence = Silence(self._limits)

    def recently_gone(self, clock: Clock) -> list[GoneBox]:
        """Return the lost boxes for the overview, also those that the roster has forgotten."""
        return [
            GoneBox(**dict(load), gone_ms=milliseconds(clock.listened - lost_at))
            for load, lost_at in self._roster.gone.values()
        ]

    def link_up(self, clock: Clock) -> list[Action]:
        for box in self._roster.boxes.values():
            self._silence.restart(box, clock.listened)
        return [_poll(Role.BOXES), _poll(Role.LEGACY)]

    def take_sign_of_life(self, message: messages.Message, clock: Clock) -> None:
        """Note that a message has come from a box, or that the relay is receiving one."""
        address = message.address if isinstance(message, messages.PeerHeard) else message.sender
        # A report is noted once it has been read, since it may show a reconnect.
        if not isinstance(message, messages.CardsReply) and (
            box := self._roster.live_box_at(address)
        ):
            self._silence.end(box, clock.listened)

    def take_unchanged_heartbeat(self, message: messages.CardsReply, clock: Clock) -> bool:
        """Take a heartbeat if it says nothing new, and return whether it did so."""
        box = self._roster.boxes.get((message.sender or "", message.instance_id))
        if box is None or box.lost_at is not None or box.last_heartbeat != message.report:
            return False
        self._silence.end(box, clock.listened)
        return True

    def take_report(
        self, message: messages.CardsReply, report: BoxReport, clock: Clock
    ) -> list[Action]:
        box, is_active = self._roster.find(message.sender, report), self._dispatcher.active
        if box is not None and box.lost_at is None and box.take_load(report):
            self._silence.end(box, clock.listened)
            box.last_heartbeat = message.report
            return []
        actions = self._make_way_for(box, report, clock)
        if reason := self._reason_to_refuse(box, report):
            refusal = messages.RefuseBox(to=message.sender, reason=reason)
            return [*actions, refusal] if is_active and message.sender else actions
        was_away = box is None or box.lost_at is not None
        reconnected = box is not None and _connection(box.report) != _connection(report)
        if box is not None:
            self._silence.end(box, clock.listened, reconnected=reconnected)
        box = self._roster.update(message.sender, report, clock.listened)
        box.member = message.member
        if was_away:
            self._roster.gone.pop(report.node, None)
            actions.append(LogEntry("box_online", {"node": report.node}))
        if is_active and (was_away or reconnected):
            actions += self._dispatcher.send_again(clock.now, box) + self._adoption.ask(box, clock)
        actions += self._retries.move_off_resting_cards(clock.now)
        return actions + self._retries.move_off_lost_boxes(clock.now)

    def peer_left(self, address: str, clock: Clock) -> list[Action]:
        left = [
            b for b in self._roster.boxes.values() if b.address == address and b.lost_at is None
        ]
        return [action for box in left for action in self._lose(box, "disconnected", clock)]

    def tick(self, clock: Clock) -> list[Action]:
        limits, actions = self._limits, []
        for box in list(self._roster.boxes.values()):
            actions += self._check(box, clock)
        to_probe = self._quiet_writers(clock)
        moves, to_confirm = self._retries.move_off_silent_boxes(clock)
        actions += moves + self._retries.move_off_resting_cards(clock.now)
        for box in [*to_probe, *to_confirm]:
            actions += self._silence.probe(box, clock.listened)
        for node, (_, lost_at) in list(self._roster.gone.items()):
            if clock.listened - lost_at >= REMEMBER_GONE_S:
                del self._roster.gone[node]
        # Boxes of the base protocol send no heartbeats, so they are polled.
        any_legacy = any(box.legacy for box in self._roster.boxes.values())
        interval_s = limits.heartbeat_s if any_legacy else limits.legacy_poll_s
        if clock.listened - self._polled_at >= interval_s:
            self._polled_at = clock.listened
            actions.append(_poll(Role.LEGACY))
        return actions

    def _check(self, box: Box, clock: Clock) -> list[Action]:
        silence, listened, actions = self._silence, clock.listened, list[Action]()
        if box.suspected_at is None and silence.is_suspicious(box, listened):
            box.suspect(listened)
        if box.suspected_at is not None and box.report.rest == Rest.ASLEEP:
            return self._lose(box, "silent", clock)
        if box.suspected_at is not None and box.lost_at is None and silence.is_lost(box, listened):
            actions += self._lose(box, "silent", clock)
        if box.lost_at is None:
            return actions
        has_stayed_away = listened >= min(box.lost_at + self._limits.box_silence_s, box.forget_at)
        if box.may_be_redialling and has_stayed_away:
            box.may_be_redialling = False
            if self._roster.live_box(box.report.instance_id) is None:  # or it has restarted
                actions.append(_offline(box, "disconnected"))
            actions += self._retries.move_off_lost_boxes(clock.now)
        if listened >= box.forget_at:
            self._roster.forget(box)
            actions += self._retries.move_off_lost_boxes(clock.now)
        return actions

    def _quiet_writers(self, clock: Clock) -> list[Box]:
        """Return the quiet boxes with streams that could move, which cannot wait for heartbeats."""
        return [
            attempt.card.box
            for job in self._jobs.running.values()
            if (attempt := job.attempt)
            and attempt.streamed
            and attempt.card.box.suspected_at is None
            and self._silence.is_quiet(attempt.card.box, clock.listened)
            and len(self._roster.model(job.model).cards) > 1
        ]

    def _make_way_for(self, box: Box | None, report: BoxReport, clock: Clock) -> list[Action]:
        """Give up a silent box whose name another has. Its machine has probably restarted."""
        holder = self._roster.live_box(report.instance_id)
        if holder is None or holder is box:
            return []
        is_silent = clock.listened - holder.heard_at >= self._limits.box_silence_s
        return self._lose(holder, "silent", clock) if is_silent else []

    def _lose(self, box: Box, why: str, clock: Clock) -> list[Action]:
        box.suspect(clock.listened)
        if box.report.rest == Rest.ASLEEP:  # it has said that it would leave
            self._roster.lose(box, clock.listened)
            self._roster.forget(box)
            self._adoption.box_lost(box, may_be_redialling=False)
            return self._retries.move_off_lost_boxes(clock.now)
        box.may_be_redialling = why == "disconnected"
        overdue_at = box.heard_at + self._limits.box_silence_s
        grace_from = clock.listened if box.may_be_redialling else overdue_at
        box.forget_at = grace_from + self._limits.box_grace_s
        self._roster.lose(box, clock.listened)
        self._roster.note_gone(box.describe(), clock.listened)
        self._adoption.box_lost(box, may_be_redialling=box.may_be_redialling)
        for card in box.report.models:
            for job in self._jobs.waiting.get(card.model, ()):
                job.attempts.lost_a_box = True
        disconnected = LogEntry("box_disconnected", {"node": box.report.node})
        entry = disconnected if box.may_be_redialling else _offline(box, why)
        return [entry, *self._retries.move_off_lost_boxes(clock.now)]

    def _reason_to_refuse(self, box: Box | None, report: BoxReport) -> str | None:
        if report.agent is not None and (mismatch := cards.version_mismatch(report.agent)):
            return mismatch
        if self._roster.live_box(report.instance_id) not in (None, box):
            return (
                f"Another box in this room is already called {report.node!r}. "
                "This one waits until it is gone; give it a name of its own with --node."
            )
        if box is None and len(self._roster.boxes) >= self._limits.room_peers:
            return f"The room has too many boxes (limit room_peers: {self._limits.room_peers})."
        return None


def _offline(box: Box, why: str) -> Action:
    return LogEntry("box_offline", {"node": box.report.node, "why": why}, warning=True)


def _poll(boxes: Role) -> Action:
    return messages.ListCards(request_id="poll", to=boxes)


def _connection(report: BoxReport) -> int:
    return report.agent.connection if report.agent else 0
