"""Decides which sleeping box to wake for the waiting jobs, and has its neighbours do it."""

import itertools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tokenroom_bridge.boxes.roster import Roster
from tokenroom_bridge.boxes.sleeping_box import SleepingBox
from tokenroom_bridge.events import Action, LogEntry
from tokenroom_bridge.jobs.dispatcher import Dispatcher
from tokenroom_bridge.jobs.job import Job
from tokenroom_bridge.jobs.states import JobState
from tokenroom_bridge.jobs.table import JobTable
from tokenroom_bridge.placement.eligibility import eligible_cards, sleepers_for
from tokenroom_bridge.sleep.registry import SleepRegistry, order
from tokenroom_protocol.cards import instance_id
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.sleep import SleeperAction
from tokenroom_protocol.work.count import CountRequest

_JOBS_PER_QUEUE = 64  # bounds the work for one tick
_SLOW_TO_WAKE = 1 / 3  # of `wake_s`; after that another box is woken too
_MOST_FAILURES = 3
_TIMER_SLACK = 0.9  # a tick may come a little early


@dataclass
class Waker:
    _jobs: JobTable
    _dispatcher: Dispatcher
    _roster: Roster
    _registry: SleepRegistry
    _limits: Limits
    _busy_at: float = -math.inf
    """When a box was last waking. A queue must last anew after that."""
    _ticked_at: float = math.inf

    def wake_by_hand(self, node: str, now: float) -> list[Action]:
        box = self._roster.sleeping.get(node)
        return self._wake(box, now) if box else []

    def wake_to_load(self, model: str, now: float) -> list[Action]:
        """Wake a box for a client that wishes a model loaded, without a request to it."""
        boxes = [
            b for b in self._roster.sleeping.values() if b.has(model) and b.rests_until is None
        ]
        return self._wake_one_of(boxes, model, now)

    def tick(self, unloadable: Collection[str], now: float) -> list[Action]:
        """Follow the boxes that are waking, and wake more if the queues need them."""
        actions: list[Action] = []
        was_away, self._ticked_at = now - self._ticked_at >= self._limits.box_silence_s, now
        for box in list(self._roster.sleeping.values()):
            if was_away and box.waking_since is not None:  # as a standby, or without a relay
                box.waking_since = now
            actions += self._follow(box, now)
        for job in self._jobs.running.values():
            own = job.attempt and self._roster.sleeping.get(job.attempt.card.box.report.node)
            if own and own.rests_until is None:  # it has fallen asleep after all, in mid-answer
                actions += self._wake(own, now)
        for queue in list(self._jobs.waiting.values()):
            actions += self.wake_for(itertools.islice(queue, _JOBS_PER_QUEUE), unloadable, now)
        return actions

    def wake_for(
        self, jobs: Iterable[Job], unloadable: Collection[str], now: float
    ) -> list[Action]:
        """`unloadable` are the library's models that no box can load as long as these sleep."""
        actions: list[Action] = []
        for job in jobs:
            if job.state is not JobState.WAITING or job.not_before > now:
                continue
            job.update_needs(model := self._roster.model(job.model))
            if not (boxes := sleepers_for(job, self._roster)):
                continue
            may_load = self._roster.may_load(job.model) and job.model not in unloadable
            has_awake = bool(eligible_cards(job, model)) or may_load
            waited_s = now - max(job.request.received_at, self._busy_at)
            if job.request.kind.request is CountRequest:
                actions += [] if has_awake else self._estimate(job, now)
            elif not has_awake or waited_s >= self._limits.wake_after_s:
                actions += self._wake_one_of(boxes, job.model, now)
        return actions

    def _estimate(self, job: Job, now: float) -> list[Action]:
        """A token count is not worth a machine's waking."""
        count = CountRequest.from_payload(job.request.work.fields | {"model": job.model})
        return self._dispatcher.end(job, count.estimate(), now)

    def _wake_one_of(self, boxes: list[SleepingBox], model: str, now: float) -> list[Action]:
        slow_s = self._limits.wake_s * _SLOW_TO_WAKE
        if any(b.waking_since is not None and now - b.waking_since < slow_s for b in boxes):
            return []
        best = min(
            (box for box in boxes if box.waking_since is None),
            key=lambda box: (
                not box.promises,
                box.failures,
                all(card.model != model for card in box.sleeper.cards),
                box.node,
            ),
            default=None,
        )
        return self._wake(best, now) if best else []

    def _wake(self, box: SleepingBox, now: float) -> list[Action]:
        if box.waking_since is not None:
            return []
        box.waking_since, box.rests_until = now, None
        self._roster.set_sleeping(self._roster.sleeping)
        return [LogEntry("box_waking", {"node": box.node}), *self._follow(box, now)]

    def _follow(self, box: SleepingBox, now: float) -> list[Action]:
        """Repeat the order to wake, since a packet may be lost or come before the box sleeps."""
        limits = self._limits
        if box.promises and box.fault == _no_neighbour(box):  # the box itself was not at fault
            box.fault, box.failures, box.rests_until = None, box.failures - 1, None
            self._roster.set_sleeping(self._roster.sleeping)
        if box.rests_until is not None and now >= box.rests_until:
            box.rests_until = None
            self._roster.set_sleeping(self._roster.sleeping)
        if box.waking_since is None:  # by now, the jobs that waited for it have had its fault
            return self._registry.give_up(box) if box.failures >= _MOST_FAILURES else []
        self._busy_at, waited_s = now, now - box.waking_since
        live = self._roster.live_box(instance_id(box.node))
        if waited_s >= limits.wake_s:
            return self._fail(box, _did_not_wake(box, limits), now)
        # A packet that has left may yet work, and a neighbour may be restarting.
        if box.ordered_at < box.waking_since and waited_s >= limits.box_grace_s and not live:
            return self._fail(box, _no_neighbour(box), now)
        if now - box.ordered_at < limits.wake_repeat_s * _TIMER_SLACK:
            return []
        box.ordered_at = now if box.promises else box.ordered_at
        orders = [order(SleeperAction.WAKE, p.sleep_id, to) for to, p in box.promises.items()]
        if live is not None and live.report.sleep_id:  # perhaps its machine has not slept at all
            orders.append(order(SleeperAction.WAKE, live.report.sleep_id, live.address))
        return orders

    def _fail(self, box: SleepingBox, fault: str, now: float) -> list[Action]:
        box.waking_since, box.fault, box.failures = None, fault, box.failures + 1
        box.rests_until = now + self._limits.wake_retry_s
        self._roster.set_sleeping(self._roster.sleeping)
        return [LogEntry("box_did_not_wake", {"node": box.node, "reason": fault}, warning=True)]


def _did_not_wake(box: SleepingBox, limits: Limits) -> str:
    return (
        f"The box {box.node!r} did not wake (limit wake_s: {limits.wake_s:g}). "
        "Switch it on, and run `tokenroom doctor` there."
    )


def _no_neighbour(box: SleepingBox) -> str:
    return (
        f"The box {box.node!r} is asleep, and no neighbour that could wake it is online. "
        "Switch it on, or start the box or the hub on its LAN again."
    )
