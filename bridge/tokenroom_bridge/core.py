"""The bridge as a pure function of events: `handle(event, now) -> actions`."""

import contextlib
from collections import deque

from tokenroom_bridge import handover
from tokenroom_bridge.boxwatch import BoxWatch
from tokenroom_bridge.election import Election
from tokenroom_bridge.events import Action, Event, Note, Tick
from tokenroom_bridge.history import load_of
from tokenroom_bridge.intake import Intake
from tokenroom_bridge.jobs import digest, milliseconds
from tokenroom_bridge.placer import Placer
from tokenroom_bridge.policies import POLICIES
from tokenroom_bridge.roster import Roster
from tokenroom_bridge.scheduler import Scheduler
from tokenroom_protocol.cards import BoxReport, ModelList
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.frames import Frame, Role, Type
from tokenroom_protocol.interfaces import LinkDown, LinkUp
from tokenroom_protocol.jobs import BridgeBeat
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import Overview


class Bridge:
    def __init__(self, address: str, limits: Limits, policy: str = "least-in-flight") -> None:
        self.roster = Roster()
        self.scheduler = Scheduler(self.roster, limits, address)
        self._address = address
        self._policy = policy
        self._placer = Placer(self.scheduler, self.roster, POLICIES[policy], limits)
        self.election = Election(address, limits)
        self.intake = Intake(self.scheduler, self.roster, limits)
        self._boxes = BoxWatch(address, self.scheduler, self.roster, limits)
        self._limits = limits
        self._connected = False
        # Liveness runs on this clock, which stands still while nobody could have been heard.
        self._listened_s = 0.0
        self._ticked_at: float | None = None
        self._beaten_s = 0.0
        self._unanswered: deque[Frame] = deque(maxlen=limits.room_peers)
        """List requests and refusals that a standby owes if the active bridge turns out dead."""

    def handle(self, event: Event, now: float) -> list[Action]:
        scheduler = self.scheduler
        stood_still, scheduler.now = now - scheduler.now >= self._limits.bridge_silence_s, now
        if stood_still and self.election.peers:  # a standby has taken over by now
            self.election.step_down(self._listened_s)
            self.election.reconnected(self._listened_s)
            self._ticked_at = None
            self._follow_election()
        match event:
            case Frame(type=Type.CHUNK):  # one for every token, and it frees no slot
                scheduler.take_chunks(event)
                return self._take_actions()
            case Frame(type=Type.MODELS) if self._boxes.is_repeat(event, self._listened_s):
                return self._take_actions()
            case Frame():
                with contextlib.suppress(BadRequestError):  # a malformed report or beat
                    self._take(event)
            case Tick():
                self._tick(event, now)
            case LinkUp():
                self._link_up(event)
            case LinkDown():
                self._connected = False
        self._follow_election()
        if scheduler.active and self._connected and self._boxes.have_told_jobs(self._listened_s):
            # After a restart of relay and bridge together, boxes may still be waiting to redial.
            self._placer.place(expect_boxes=self._listened_s < self._limits.box_silence_s)
        for key in scheduler.ended if self.election.peers else ():
            self._beat(key[1], done=[digest(key)])
        scheduler.ended = []
        return self._take_actions()

    def _take_actions(self) -> list[Action]:
        actions, self.scheduler.actions = self.scheduler.actions, []
        return actions

    def _emit(self, *actions: Action) -> None:
        self.scheduler.actions += actions

    def _link_up(self, event: LinkUp) -> None:
        self._connected = True
        self.scheduler.can_stream = event.extensions
        self.election.reconnected(self._listened_s)
        self._boxes.reconnected(self._listened_s)
        self._beat()
        if self.scheduler.active:
            self._announce()
            self.scheduler.send_again()

    def _announce(self) -> None:
        """Boxes tell their jobs, and our clients send their open requests again."""
        self._boxes.ask_for_jobs(self._listened_s)
        self._emit(Frame(Type.CLUSTER_MODELS, self._model_list() | {"requestId": ""}, Role.CLIENTS))

    def _follow_election(self) -> None:
        election, scheduler = self.election, self.scheduler
        if scheduler.active and not election.active:
            self._emit(Note("bridge_standby"))
            scheduler.stand_by()
        if self._connected and election.take_over_if_due(self._listened_s):
            self._emit(Note("bridge_active", {"term": election.term}))
            scheduler.take_over(election.term, from_another=election.term > 1)
            self._beat()
            self._announce()
            while self._unanswered:
                self._answer(self._unanswered.popleft())

    def _take(self, frame: Frame) -> None:
        self.intake.heard_from(frame.sender)
        match frame.type:
            case Type.RESPONSE if self.scheduler.active and "held" in frame.payload:
                self._boxes.take_held_job(frame)
            case Type.RESPONSE:
                self.scheduler.take_response(frame)
            case Type.MODELS:
                report = BoxReport.from_payload(frame.payload)
                self.election.hear_of_term(
                    report.agent.term if report.agent else 0, self._listened_s
                )
                self._follow_election()
                self._boxes.take_report(frame, report, self._listened_s)
            case Type.CLUSTER_MODELS if frame.to == Role.BRIDGES and frame.sender:
                self._take_beat(
                    frame.sender, BridgeBeat.from_payload(frame.payload.get("bridge", {}))
                )
            case Type.CLUSTER_REQUEST:
                if refusal := self.intake.take_request(frame):
                    self._answer(refusal)
            case Type.CLUSTER_MODELS_REQUEST:
                asked = frame.without_payload()
                asked.payload["detail"] = frame.sender and frame.payload.get("detail") is True
                self._answer(asked)
            case Type.CLUSTER_CANCEL:
                self.intake.cancel(frame)
            case Type.PEER_LEFT if isinstance(address := frame.payload.get("address"), str):
                self.election.peers.pop(address, None)
                self._boxes.peer_left(address, self._listened_s)
                self.intake.peer_left(address, self._listened_s)

    def _answer(self, owed: Frame) -> None:
        """`owed` is a list request, or a refusal that is ready to send."""
        if not self.scheduler.active:
            if len(owed.request_id) <= self._limits.request_id_bytes:
                self._unanswered.append(owed)
        elif owed.type is Type.CLUSTER_MODELS_REQUEST:
            detail = {"overview": self._overview().to_payload()} if owed.payload["detail"] else {}
            self._emit(owed.reply(Type.CLUSTER_MODELS, self._model_list() | detail))
        else:
            self.scheduler.respond(owed)

    def _model_list(self) -> dict[str, object]:
        deadline_ms = milliseconds(self._limits.deadline_s)
        return ModelList(models=self.roster.listing(), deadline_ms=deadline_ms).to_payload()

    def _overview(self) -> Overview:
        scheduler, history = self.scheduler, self.scheduler.history
        return Overview(
            bridge=self._address,
            term=self.election.term,
            policy=self._policy,
            standbys=len(self.election.peers),
            boxes=[load_of(box) for box in self.roster.boxes.values()],
            gone=self._boxes.gone(self._listened_s),
            waiting={model: len(queue) for model, queue in scheduler.waiting.items()},
            outcomes=history.outcomes,
            failovers=history.failovers,
            recent=history.recent(scheduler.now),
        )

    def _beat(self, follows: str | None = None, **fields: list[str]) -> None:
        beat = BridgeBeat(active=self.election.active, term=self.election.term, **fields)
        payload = {"requestId": "", "models": [], "bridge": beat.to_payload()}
        self._emit(Frame(Type.CLUSTER_MODELS, payload, to=Role.BRIDGES, follows=follows))

    def _take_beat(self, sender: str, beat: BridgeBeat) -> None:
        is_new = sender not in self.election.peers
        self.election.hear(sender, beat, self._listened_s)
        self._follow_election()
        if self.scheduler.active:
            if beat.holds is not None and not beat.active and sender in self.election.peers:
                self.election.peers[sender].has_all_requests = not beat.lacks
            self._emit(*handover.copies(self.scheduler, beat.lacks, sender, self._limits))
        elif beat.active and beat.term == self.election.term:
            self._unanswered.clear()
            lacks = handover.follow(self.scheduler, beat, self._limits)
            if beat.holds is not None:
                self._beat(holds=[], lacks=lacks)  # `holds` marks it as the reply to the list
        if is_new and sender in self.election.peers:
            self._beat()

    def _tick(self, tick: Tick, now: float) -> None:
        if tick.hearing and self._connected and self._ticked_at is not None:
            # After a long gap it was we who stood still, and their reports are yet to be read.
            self._listened_s += min(now - self._ticked_at, self._limits.heartbeat_s)
        self._ticked_at = now
        self.roster.has_heard_boxes = self._listened_s >= self._limits.heartbeat_s
        if now - self._beaten_s >= self._limits.heartbeat_s:
            self._beaten_s = now
            has_standby = self.scheduler.active and self.election.peers
            self._beat(None, **({"holds": list(self.scheduler.by_digest)} if has_standby else {}))
        self._boxes.tick(self._listened_s)
        self.intake.tick(self._listened_s)
        # A copy's deadline knows of no chunks, so it counts only once the boxes have spoken.
        if self.scheduler.active and self._boxes.have_told_jobs(self._listened_s):
            self.scheduler.expire()
