"""The bridge without any I/O: `Bridge.handle(event, now)` returns the actions that follow."""

from collections import deque
from typing import Any

from tokenroom_bridge.boxes.roster import Roster
from tokenroom_bridge.events import Action, Clock, Event, LogEntry, RequestEnded, Tick
from tokenroom_bridge.failover import orphans
from tokenroom_bridge.failover.adoption import Adoption
from tokenroom_bridge.failover.box_monitor import BoxMonitor
from tokenroom_bridge.failover.election import Election
from tokenroom_bridge.failover.retries import Retries
from tokenroom_bridge.failover.standby import Standby
from tokenroom_bridge.jobs import responses
from tokenroom_bridge.jobs.dispatcher import Dispatcher
from tokenroom_bridge.jobs.intake import Intake
from tokenroom_bridge.jobs.job import milliseconds
from tokenroom_bridge.jobs.quarantine import Quarantine
from tokenroom_bridge.jobs.request import RequestKey
from tokenroom_bridge.jobs.table import JobTable
from tokenroom_bridge.library.manager import LibraryManager
from tokenroom_bridge.placement.placer import Placer
from tokenroom_bridge.placement.policies import POLICIES
from tokenroom_bridge.sleep.registry import SleepRegistry
from tokenroom_bridge.sleep.waker import Waker
from tokenroom_protocol import messages
from tokenroom_protocol.cards import VERSION, BoxReport
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.interfaces import LinkDown, LinkUp
from tokenroom_protocol.jobs import BridgeStatus
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import ModelListing, Overview
from tokenroom_protocol.payloads import Raw
from tokenroom_protocol.work.base import Result

_Reply = messages.ListModels | list[Action]
"""A reply that needs no job: a model list that is yet to be made, or a refusal."""
_TIMER_SLACK = 0.9  # a tick may come a little early
_LIBRARY_EVENTS = (Tick, messages.CardsReply, messages.LibraryCopy, messages.PeerLeft)
_SLEEP_EVENTS = (Tick, messages.CardsReply, messages.KeptSleepers, messages.PeerLeft)


class Bridge:
    """Passes each event to the part that handles it, and then places the waiting jobs."""

    def __init__(self, address: str, limits: Limits, policy: str = "least-in-flight") -> None:
        self.roster = roster = Roster()
        self.jobs = jobs = JobTable(limits)
        self.election = Election(address, limits)
        self._dispatcher = dispatcher = Dispatcher(address, jobs, roster, limits)
        quarantine = Quarantine(limits)
        self.intake = Intake(jobs, dispatcher, roster, quarantine, limits)
        self._placer = Placer(jobs, dispatcher, roster, POLICIES[policy], limits)
        self._retries = Retries(jobs, dispatcher, roster, quarantine, limits)
        self._adoption = Adoption(jobs, dispatcher, roster, limits)
        self._monitor = BoxMonitor(jobs, dispatcher, roster, self._retries, self._adoption, limits)
        self._standby = Standby(jobs, limits)
        self._library = LibraryManager(address, jobs, dispatcher, roster, limits)
        self._sleepers = SleepRegistry(roster, limits)
        self._waker = Waker(jobs, dispatcher, roster, self._sleepers, limits)
        self._address, self._policy, self._limits = address, policy, limits
        self._connected = False
        self._clock = Clock(0, 0)
        self._ticked_at: float | None = None
        self._heartbeat_at = self._jobs_listed_at = 0.0
        self._withheld: deque[_Reply] = deque(maxlen=limits.room_peers)
        """Lists and refusals that a standby sends if the active bridge turns out to be dead."""

    def handle(self, event: Event, now: float) -> list[Action]:
        actions = self._advance_clock(now)
        if not self.election.active and isinstance(event, messages.Message):
            self.election.hear_anyone(self._clock.listened)
        match event:
            # These two are the most frequent by far, and neither lets a waiting job start.
            case messages.BoxChunks():
                self._monitor.take_sign_of_life(event, self._clock)
                return actions + self._dispatcher.take_chunks(event, now)
            case messages.CardsReply() if self._monitor.take_unchanged_heartbeat(
                event, self._clock
            ):
                return actions
            case messages.Message():
                self.intake.heard_from(event.sender)
                self._monitor.take_sign_of_life(event, self._clock)
                try:
                    actions += self._take_message(event)
                except TokenroomError as error:  # other malformed messages are ignored
                    if isinstance(event, messages.ClusterRequest):
                        actions += self._reply_or_withhold(event, responses.refuse(event, error))
            case Tick():
                actions += self._tick(event)
            case LinkUp():
                actions += self._link_up(event)
            case LinkDown():
                self._connected = False
        actions += self._follow_election() + self._act_on_changes(event)
        return actions + self._tell_standbys(actions) if self.election.peers else actions

    def _act_on_changes(self, event: Event) -> list[Action]:
        """Bring what depends on the boxes up to date, and start the jobs that can start now."""
        actions, now = list[Action](), self._clock.now
        if isinstance(event, _SLEEP_EVENTS):
            actions += self._sleepers.update(self._clock.listened)
        is_wish = isinstance(event, messages.ListModels) and event.keep is not None
        concerns_library = is_wish or isinstance(event, _LIBRARY_EVENTS)
        if concerns_library:
            actions += self._library.follow_boxes(now)
        if self.election.active and self._connected and self._adoption.may_start_jobs(self._clock):
            actions += self._place(concerns_library=concerns_library)
            actions += self._wake_boxes(event) if self.roster.sleeping else []
        return actions

    def _advance_clock(self, now: float) -> list[Action]:
        """Note the time of an event, and step down if we have stood still for too long."""
        gap_s, self._clock = now - self._clock.now, Clock(now, self._clock.listened)
        if not self.election.outlasts_patience(gap_s):
            return []
        self.election.step_down_after_freeze(self._clock.listened)
        self._ticked_at = None
        return self._follow_election()

    def _place(self, *, concerns_library: bool) -> list[Action]:
        """Start the jobs that can start, and have models loaded for those that have no card."""
        library, (now, listened) = self._library, self._clock
        # After a restart of relay and bridge together, boxes may still be waiting to redial.
        is_new = listened < self._limits.box_silence_s
        has_heard_all = not is_new and self._adoption.is_complete(self._clock)
        expect_boxes = not has_heard_all or library.documents.is_spreading
        actions = orphans.settle(self.jobs, self.roster, now)
        actions += self._placer.place(now, expect_boxes=expect_boxes)
        if library.documents.digest:
            actions += library.answer_without_loading(now)
            if concerns_library or library.cannot_wait:
                actions += library.step(now, expect_boxes=expect_boxes)
        return actions

    def _wake_boxes(self, event: Event) -> list[Action]:
        unloadable, now = self._library.unloadable, self._clock.now
        if isinstance(event, messages.ClusterRequest):
            jobs = self.jobs.by_key.get(RequestKey(event.sender, event.request_id), [])
            return self._waker.wake_for(jobs.copy(), unloadable, now)
        return self._waker.tick(unloadable, now) if isinstance(event, Tick) else []

    def _take_message(self, message: messages.Message) -> list[Action]:  # noqa: C901 (one case each)
        clock, now = self._clock, self._clock.now
        match message:
            case messages.ClusterRequest():
                return self._take_request(message)
            case messages.BoxResponse():
                return self._take_response(message)
            case messages.BoxProgress():
                return self._dispatcher.take_progress(message, now)
            case messages.ClusterCancel():
                return self.intake.take_cancel(message, now)
            case messages.ListModels():
                return self._take_list_request(message)
            case messages.CardsReply():
                return self._take_report(message)
            case messages.HeldJob() if self.election.active:
                return self._adoption.take_held_job(message, now)
            case messages.EndOfJobs() if self.election.active:
                self._adoption.take_end_of_jobs(message)
            case messages.BridgeHeartbeat(sender=str(sender)):
                return self._take_heartbeat(sender, message.status)
            case messages.RequestCopy():
                return self.intake.take_copy(message, now)
            case messages.AskLibrary() if self.election.active:
                return self._library.documents.answer(message)
            case messages.LibraryCopy():
                self._library.documents.take_copy(message.library)
            case messages.AnnounceSleep():
                self._sleepers.take_announcement(message.sleeper, clock.listened)
            case messages.KeptSleepers():
                return self._sleepers.take_kept(message, clock.listened)
            case messages.PeerLeft():
                self._sleepers.peer_left(message.address)
                self.election.peer_left(message.address)
                self.intake.peer_left(message.address, clock)
                return self._monitor.peer_left(message.address, clock)
        return []

    def _take_list_request(self, message: messages.ListModels) -> list[Action]:
        actions, now = list[Action](), self._clock.now
        if wish := message.keep:
            self._library.note_wish(wish, now)
            is_asleep = any(m.asleep for m in self._library.listing(now) if m.model == wish.model)
            if is_asleep and wish.seconds != 0 and self.election.active:
                actions += self._waker.wake_to_load(wish.model, now)
        if message.wake and self.election.active:
            actions += self._waker.wake_by_hand(message.wake, now)
        return actions + self._reply_or_withhold(message, message)

    def _take_report(self, message: messages.CardsReply) -> list[Action]:
        report, election = message.report.read(BoxReport), self.election
        if report.agent and not election.hear_of_box(
            report.agent, message.member, self._clock.listened
        ):
            reason = "This box has obeyed a bridge that the active one does not know. Restart it."
            refusal = messages.RefuseBox(to=message.sender, reason=reason, resets_term=True)
            return [refusal] if election.active and message.sender else []
        return self._follow_election() + self._monitor.take_report(message, report, self._clock)

    def _take_request(self, request: messages.ClusterRequest) -> list[Action]:
        actions = self.intake.take_request(request, self._clock.now)
        self._library.note_request(request, self._clock.now)
        # A standby responds only by repeating an answer that it finished while it was active.
        if not self.election.active and any(
            isinstance(action, messages.ClusterResponse) for action in actions
        ):
            actions.append(self._done(RequestKey(request.sender, request.request_id)))
        return actions

    def _take_response(self, response: messages.BoxResponse) -> list[Action]:
        dispatcher, now = self._dispatcher, self._clock.now
        job = self.jobs.answered_by(response, response.request_id)
        if job is None or (attempt := job.attempt) is None:
            if dispatcher.active and response.sender and dispatcher.is_ours(response.request_id):
                return [dispatcher.drop(response.request_id, response.sender)]  # we have moved on
            return []
        outcome = dispatcher.read_outcome(job, attempt.card, response.outcome)
        if isinstance(outcome, Result):
            actions = dispatcher.succeed(job, attempt, outcome, now)
        else:
            actions = self._retries.take_error(job, attempt, outcome, now)
        # The box may forget the job only after its response has left for the client.
        return actions + dispatcher.acknowledge(job, attempt, now)

    def _tick(self, tick: Tick) -> list[Action]:
        (now, listened), heartbeat_s = self._clock, self._limits.heartbeat_s
        if tick.hearing and self._connected and self._ticked_at is not None:
            # A long gap means that we stood still ourselves, with heartbeats still unread.
            listened += min(now - self._ticked_at, heartbeat_s)
        self._ticked_at, self._clock = now, Clock(now, listened)
        if listened >= heartbeat_s:
            self.roster.note_all_heard()
        actions = self._heartbeat_if_due(now)
        actions += self._monitor.tick(self._clock) + self.intake.tick(self._clock)
        # Jobs inherited from another bridge have stale deadlines until the boxes have reported.
        if self.election.active and self._adoption.is_complete(self._clock):
            actions += self._library.expire(now) + self._dispatcher.expire(now)
        return actions

    def _heartbeat_if_due(self, now: float) -> list[Action]:
        """Beat once per `heartbeat_s` with the list of jobs, and in between for other bridges."""
        election = self.election
        if now - self._jobs_listed_at >= self._limits.heartbeat_s:
            self._heartbeat_at = self._jobs_listed_at = now
            has_standby = election.active and election.peers
            return [self._heartbeat(holds=list(self.jobs.by_digest) if has_standby else None)]
        if election.peers and now - self._heartbeat_at >= election.beat_s * _TIMER_SLACK:
            self._heartbeat_at = now
            return [self._heartbeat()]
        return []

    def _link_up(self, event: LinkUp) -> list[Action]:
        self._connected, self._dispatcher.relay_passes_chunks = True, event.extensions
        self.election.link_up(self._clock.listened)
        actions = [*self._monitor.link_up(self._clock), self._heartbeat()]
        if self.election.active:
            actions += self._announce() + self._dispatcher.send_again(self._clock.now)
        return actions

    def _follow_election(self) -> list[Action]:
        """Become a standby or take over, if the election says so."""
        election, dispatcher, actions = self.election, self._dispatcher, list[Action]()
        if dispatcher.active and not election.active:
            dispatcher.active = False
            self._standby.step_down(self._clock.now)
            actions.append(LogEntry("bridge_standby"))
        if self._connected and election.take_over_if_due(self._clock.listened):
            dispatcher.active, dispatcher.term = True, election.term
            self._adoption.begin_term()
            if election.term > 1:
                self._standby.take_over(self._clock.now)
            actions += [LogEntry("bridge_active", {"term": election.term}), self._heartbeat()]
            actions += self._announce()
            while self._withheld:
                actions += self._reply_now(self._withheld.popleft())
        return actions

    def _announce(self) -> list[Action]:
        """Ask the boxes for their jobs, and the clients to send their open requests again."""
        announcement = messages.BridgeAnnouncement(to=Role.CLIENTS, listing=self._listing())
        return [*self._adoption.ask_all(self._clock), announcement]

    def _take_heartbeat(self, sender: str, status: BridgeStatus) -> list[Action]:
        is_new = sender not in self.election.peers
        self.election.hear(sender, status, self._clock.listened)
        actions = self._follow_election()
        if self.election.active:
            actions += self._standby.copies_for(sender, status.lacks, self._clock.now)
            if not status.active:
                self._standby.drop_answered(status.done, self._clock.now)
        elif status.active and status.term == self.election.term:
            self._withheld.clear()
            lacks = self._standby.follow(status, self._clock.now)
            if status.holds is not None:
                actions.append(self._heartbeat(holds=[], lacks=lacks))
        if is_new and sender in self.election.peers:
            actions.append(self._heartbeat())
        return actions

    def _tell_standbys(self, actions: list[Action]) -> list[Action]:
        """Return a heartbeat for each request that has ended, so that standbys drop their copy."""
        return [
            self._done(RequestKey(a.client, a.request_id))
            for a in actions
            if isinstance(a, RequestEnded)
        ]

    def _done(self, key: RequestKey) -> Action:
        return self._heartbeat(key.request_id, done=[key.digest()])

    def _heartbeat(self, follows: str | None = None, **digests: Any) -> Action:
        election = self.election
        patience_ms = milliseconds(election.patience_s(self._clock.listened))
        status = BridgeStatus(
            active=election.active, term=election.term, patience_ms=patience_ms, **digests
        )
        return messages.BridgeHeartbeat(to=Role.BRIDGES, status=status, follows=follows)

    def _reply_or_withhold(self, asked: messages.Message, reply: _Reply) -> list[Action]:
        if self.election.active:
            return self._reply_now(reply)
        if len(asked.request_id) <= self._limits.request_id_bytes:
            self._withheld.append(reply)
        return []

    def _reply_now(self, reply: _Reply) -> list[Action]:
        if isinstance(reply, list):
            return reply
        listing = self._listing(with_overview=reply.with_overview)
        return [messages.ModelsReply(request_id=reply.request_id, to=reply.sender, listing=listing)]

    def _listing(self, *, with_overview: bool = False) -> Raw:
        models = self._library.listing(self._clock.now)
        deadline_ms = milliseconds(self._limits.deadline_s)
        overview = self._overview() if with_overview else None
        return Raw.of(
            ModelListing(models=models, deadline_ms=deadline_ms, overview=overview, version=VERSION)
        )

    def _overview(self) -> Overview:
        return Overview(
            bridge=self._address,
            term=self.election.term,
            policy=self._policy,
            standbys=len(self.election.peers),
            boxes=[box.describe() for box in self.roster.boxes.values()],
            gone=self._monitor.recently_gone(self._clock),
            asleep=[box.describe() for box in self.roster.sleeping.values()],
            waiting={model: len(queue) for model, queue in self.jobs.waiting.items()},
            outcomes=self._dispatcher.history.outcomes,
            failovers=self._retries.failovers,
            recent=self._dispatcher.history.recent(self._clock.now),
        )
