"""The boxes' side of the bridge: their reports, their silence and the jobs that they hold."""

from tokenroom_bridge import handover
from tokenroom_bridge.events import Note
from tokenroom_bridge.history import load_of
from tokenroom_bridge.jobs import milliseconds
from tokenroom_bridge.roster import Box, Roster
from tokenroom_bridge.scheduler import Scheduler
from tokenroom_protocol import cards
from tokenroom_protocol.cards import BoxReport
from tokenroom_protocol.frames import Frame, Role, Type
from tokenroom_protocol.jobs import HeldJob
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import MOST_GONE_BOXES, REMEMBER_GONE_S, BoxLoad, GoneBox


class BoxWatch:
    """All times are on the bridge's listening clock."""

    def __init__(self, address: str, scheduler: Scheduler, roster: Roster, limits: Limits) -> None:
        self._address = address
        self._scheduler = scheduler
        self._roster = roster
        self._limits = limits
        self._polled_at = 0.0
        self._yet_to_tell: set[str] = set()
        self._awaited: set[str] = set()
        self._asked_at = 0.0
        self._gone: dict[str, tuple[BoxLoad, float]] = {}

    def gone(self, now: float) -> list[GoneBox]:
        """For whoever looks only after the roster has forgotten them."""
        return [
            GoneBox(**dict(load), gone_ms=milliseconds(now - at))
            for load, at in self._gone.values()
            if now - at < REMEMBER_GONE_S
        ]

    def reconnected(self, now: float) -> None:
        for box in self._roster.boxes.values():
            box.heard_at = now  # after a relay restart they need time to redial too
        self._poll(Role.BOXES)
        self._poll(Role.LEGACY)

    def ask_for_jobs(self, now: float) -> None:
        # A box that has only just gone may be on its way to another relay, jobs and all.
        recently = now - self._limits.box_silence_s
        boxes = [b for b in self._roster.boxes.values() if b.heard_at > recently and not b.legacy]
        self._yet_to_tell, self._asked_at = {box.address for box in boxes}, now
        self._awaited = set(self._yet_to_tell)
        self._poll(Role.BOXES, term=self._scheduler.term)

    def have_told_jobs(self, now: float) -> bool:
        """Until then, a waiting request may be one that a box is already running."""
        return not self._yet_to_tell or now - self._asked_at >= self._limits.box_silence_s

    def take_held_job(self, frame: Frame) -> None:
        box = next((b for b in self._roster.boxes.values() if b.address == frame.sender), None)
        if frame.payload["held"] is None:  # that was all
            self._yet_to_tell.discard(frame.sender or "")
            self._awaited.discard(frame.sender or "")
        elif box is not None:
            held = HeldJob.from_payload(frame.payload["held"])
            handover.adopt(self._scheduler, self._roster, box, frame.request_id, held, self._limits)

    def is_repeat(self, frame: Frame, now: float) -> bool:
        """Takes a heartbeat that says nothing new."""
        box = self._roster.boxes.get((frame.sender or "", str(frame.payload.get("instanceId"))))
        if box is None or box.lost_at is not None or box.heartbeat != frame.payload:
            return False
        box.heard_at = now
        return True

    def take_report(self, frame: Frame, report: BoxReport, now: float) -> None:
        scheduler, box = self._scheduler, self._roster.find(frame.sender, report)
        if box is not None and box.lost_at is None and box.take_load(report):
            box.heard_at, box.heartbeat = now, frame.payload
        elif refusal := self._refusal(box, report):
            if frame.sender is not None and scheduler.active:
                self._poll(frame.sender, refusal=refusal)
        else:
            was_away = box is None or box.lost_at is not None
            reconnected = box is not None and _connection(box.report) != _connection(report)
            box = self._roster.update(frame.sender, report, now)
            box.heartbeat = None
            if was_away:
                self._gone.pop(report.node, None)
                scheduler.actions.append(Note("box_online", {"node": report.node}))
            if (was_away or reconnected) and scheduler.active:
                scheduler.send_again(box)
                if not box.legacy:
                    if self.have_told_jobs(now):
                        self._yet_to_tell.clear()
                    self._yet_to_tell.add(box.address)
                    self._asked_at = now
                    self._poll(box.address, term=scheduler.term)
            scheduler.rescue()

    def peer_left(self, address: str, now: float) -> None:
        for box in list(self._roster.boxes.values()):
            if box.address == address and box.lost_at is None:
                self._lose(box, "disconnected", now)

    def tick(self, now: float) -> None:
        limits = self._limits
        for box in list(self._roster.boxes.values()):
            if box.lost_at is None:
                if now - box.heard_at >= limits.box_silence_s:
                    self._lose(box, "silent", now)
            elif now - box.lost_at >= limits.box_grace_s:
                self._roster.forget(box)
                self._scheduler.rescue()
        any_legacy = any(box.legacy for box in self._roster.boxes.values())
        if now - self._polled_at >= (limits.heartbeat_s if any_legacy else limits.legacy_poll_s):
            self._polled_at = now
            self._poll(Role.LEGACY)

    def _poll(self, to: str, **fields: object) -> None:
        payload = {"requestId": self._address, **fields}
        self._scheduler.actions.append(Frame(Type.MODELS_REQUEST, payload, to=to))

    def _refusal(self, box: Box | None, report: BoxReport) -> str | None:
        if report.agent is not None and (mismatch := cards.version_mismatch(report.agent)):
            return mismatch
        if self._roster.holder_of(report.instance_id) not in (None, box):
            return (
                f"Another box in this room is already called {report.node!r}. "
                "This one waits until it is gone; give it a name of its own with --node."
            )
        if box is None and len(self._roster.boxes) >= self._limits.room_peers:
            return f"The room has too many boxes (limit room_peers: {self._limits.room_peers})."
        return None

    def _lose(self, box: Box, why: str, now: float) -> None:
        note = Note("box_offline", {"node": box.report.node, "why": why}, warning=True)
        self._scheduler.actions.append(note)
        self._roster.lose(box, now)
        self._gone[box.report.node] = (load_of(box), now)
        if len(self._gone) > MOST_GONE_BOXES:
            del self._gone[next(iter(self._gone))]
        if why == "silent" or box.address not in self._awaited:
            self._yet_to_tell.discard(box.address)
        for card in box.report.models:
            for job in self._scheduler.waiting.get(card.model, ()):
                job.lost_a_box = True
        self._scheduler.rescue()


def _connection(report: BoxReport) -> int:
    return report.agent.connection if report.agent else 0
