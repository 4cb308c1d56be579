"""Learns from boxes and their neighbours who is asleep, and tells the roster."""

from dataclasses import dataclass, field

from tokenroom_bridge.boxes.roster import Roster
from tokenroom_bridge.boxes.sleeping_box import Promise, SleepingBox
from tokenroom_bridge.events import Action, LogEntry
from tokenroom_protocol import messages
from tokenroom_protocol.cards import Rest, instance_id
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import REMEMBER_GONE_S, BoxLoad
from tokenroom_protocol.sleep import Sleeper, SleeperAction

_MOST_NEIGHBOURS = 16


@dataclass
class SleepRegistry:
    """Its times are on `Clock.listened`."""

    _roster: Roster
    _limits: Limits
    _known: dict[str, SleepingBox] = field(default_factory=dict)
    """By node. Some of these are awake: they are yet to fall asleep, or have just woken."""

    def take_announcement(self, sleeper: Sleeper, listened: float) -> None:
        earlier = self._known.get(sleeper.node)
        if earlier or len(self._known) < self._limits.room_peers:
            promises = earlier.promises if earlier else {}
            self._known[sleeper.node] = SleepingBox(sleeper, listened, promises)

    def take_kept(self, message: messages.KeptSleepers, listened: float) -> list[Action]:
        neighbour, actions = message.sender or "", list[Action]()
        if message.described and message.described.node not in self._known:
            self.take_announcement(message.described, listened)
        for node in self._known.keys() - message.ids.keys():
            self._known[node].promises.pop(neighbour, None)
        for node, sleep_id in message.ids.items():
            if (box := self._known.get(node)) is None:
                actions.append(order(SleeperAction.DESCRIBE, sleep_id, neighbour))
            elif (earlier := box.promises.get(neighbour)) or len(box.promises) < _MOST_NEIGHBOURS:
                is_same = earlier is not None and earlier.sleep_id == sleep_id
                since = earlier.first_heard_at if earlier and is_same else listened
                box.promises[neighbour] = Promise(sleep_id, since, listened)
                box.confirmed_at = listened
        return actions

    def peer_left(self, address: str) -> None:
        for box in self._known.values():
            box.promises.pop(address, None)

    def give_up(self, box: SleepingBox) -> list[Action]:
        """Have the neighbours forget a box that does not wake. It then counts as lost."""
        self._known.pop(box.node, None)
        lost = box.describe()
        cards = [card.model_copy(update={"rest": None}) for card in lost.cards]
        self._roster.note_gone(BoxLoad(node=box.node, online=False, cards=cards), box.confirmed_at)
        promises = box.promises.items()
        return [order(SleeperAction.FORGET, p.sleep_id, to) for to, p in promises]

    def update(self, listened: float) -> list[Action]:
        """Decide anew who is asleep, after anything that may have changed it."""
        if not (self._known or self._roster.sleeping):
            return []
        actions, sleeping = list[Action](), dict[str, SleepingBox]()
        for node, box in list(self._known.items()):
            actions += self._drop_void_promises(box, listened)
            unconfirmed_s = listened - box.confirmed_at
            if self._is_asleep(box) and unconfirmed_s < REMEMBER_GONE_S:
                sleeping[node] = box
                self._roster.gone.pop(node, None)
            elif node in self._roster.sleeping:
                self._known[node] = SleepingBox(box.sleeper, box.confirmed_at, box.promises)
            elif unconfirmed_s >= self._limits.sleep_announce_s + self._limits.box_silence_s:
                del self._known[node]
        for node in sleeping.keys() - self._roster.sleeping.keys():
            actions.append(LogEntry("box_asleep", {"node": node}))
        if sleeping != self._roster.sleeping:
            self._roster.set_sleeping(sleeping)
        return actions

    def _is_asleep(self, box: SleepingBox) -> bool:
        live = self._roster.live_box(instance_id(box.node))
        if live is None:
            return bool(box.promises) or box.node in self._roster.sleeping
        # Its last report may have been lost, or it may not have known that it would still sleep.
        is_silent = live.suspected_at is not None and bool(box.promises)
        return live.report.rest == Rest.ASLEEP or is_silent

    def _drop_void_promises(self, box: SleepingBox, listened: float) -> list[Action]:
        """Drop those of silent neighbours, and those about a sleep that is over."""
        live, silence_s = self._roster.live_box(instance_id(box.node)), self._limits.box_silence_s
        actions = list[Action]()
        for neighbour, promise in list(box.promises.items()):
            is_over = (
                live is not None
                and live.report.sleep_id != promise.sleep_id
                and live.heard_at - promise.first_heard_at >= silence_s
            )
            if is_over:  # the neighbour has missed the box's own word
                actions.append(order(SleeperAction.FORGET, promise.sleep_id, neighbour))
            if is_over or listened - promise.heard_at >= silence_s:
                del box.promises[neighbour]
        return actions


def order(action: SleeperAction, sleep_id: str, to: str) -> Action:
    return messages.SleeperOrder(request_id=sleep_id, to=to, action=action)
