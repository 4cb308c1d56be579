"""A simulated room on two joined relays, in which every part can be killed, frozen or cut off."""

import itertools
import random
from collections import defaultdict
from dataclasses import replace

from tests.support.simulated_room import STEP_S, BoxPeer, BridgePeer, ClientPeer, SimulatedRoom
from tokenroom_bridge.events import Tick
from tokenroom_protocol import messages
from tokenroom_protocol.codec import to_frame
from tokenroom_protocol.errors import BoxOfflineError
from tokenroom_protocol.interfaces import LinkDown, LinkUp
from tokenroom_protocol.payloads import RawWork

# What links and the mesh take to notice silence. These are inputs of the simulation.
STOPS_HEARING_S = 0.5
MOVES_ON_S = 1


class OnRelay:
    """Gives a peer a connection that can end or stall."""

    relay = None
    silent_s = 0
    can_dial = True
    stalled = False

    def send(self, message):
        if self.relay is not None:
            self.room.carry(self, to_frame(replace(message, sender=self.address)))


class Bridge(OnRelay, BridgePeer):
    def tick(self):
        self.handle(Tick(hearing=self.silent_s <= STOPS_HEARING_S))


class Box(OnRelay, BoxPeer):
    """Also keeps its finished streams, and has an engine that can hang or die."""

    hangs = False

    def __init__(self, *arguments, **card):
        self.finished = {}
        super().__init__(*arguments, **card)

    def handle(self, event):
        match event:
            case messages.RecallJob():
                for attempt_id, attempt in self.finished.items():
                    dispatch = attempt.message.dispatch
                    if dispatch.job.request_id == event.request_id:
                        work = RawWork({"model": "m", "stream": True})
                        held = {"work": work, "gpu": "0", "job": dispatch.job, "recalled": True}
                        self.send(messages.HeldJob(request_id=attempt_id, to=event.sender, **held))
                return
            case messages.BoxRequest() if event.request_id in self.finished:
                self.attempts[event.request_id] = self.finished[event.request_id]
        super().handle(event)

    def finish(self, attempt, outcome):
        super().finish(attempt, outcome)
        if attempt.chunks and attempt.outcome.ok:
            self.finished[attempt.message.request_id] = attempt

    def tick(self):
        if self.card.state != "ready":
            for attempt in self.attempts.values():
                if attempt.outcome is None:
                    self.finish(attempt, BoxOfflineError("The engine is down."))
        self.heartbeat() if self.hangs else super().tick()

    def set_state(self, state):
        self.hangs, self.card = False, self.card.model_copy(update={"state": state})
        self.heartbeat()


class Client(OnRelay, ClientPeer):
    pass


class FaultyRoom(SimulatedRoom):
    def __init__(self, limits, seed=0, bridges=2, boxes=4, continues=("text",)):
        super().__init__(limits, "least-in-flight")
        self.random = random.Random(seed)
        self.relays = ["up", "up"]
        self.mesh_is_up = True
        self._card = {"ctx": 4000, "slots": 4, "continues": list(continues)}
        self._numbers = itertools.count()
        self._later = defaultdict(list)
        self._held = defaultdict(list)
        """What waits in a frozen relay or on a stalled line, as calls to make when it goes on."""
        self.client = Client(self, "client")
        for _ in range(bridges):
            self.start_bridge()
        for number in range(boxes):
            self.start_box(f"node{number}")
        self.wait(2)

    def start_bridge(self):
        bridge = Bridge(self, f"bridge{self.random.randrange(10**6)}")
        bridge.handle(LinkDown("not yet"))

    def start_box(self, node):
        Box(self, f"box{next(self._numbers)}", node, **self._card)

    @property
    def active(self):
        bridges = self.of(Bridge)
        return max(bridges, key=lambda b: (not b.frozen, b.core.election.active), default=None)

    def after(self, seconds, call, *arguments):
        self._later[self.now + seconds].append((call, arguments))

    def carry(self, sender, frame):
        if sender.stalled:
            self._held[sender].append((self._route, (sender.relay, frame)))
        else:
            self._route(sender.relay, frame)

    def _route(self, relay, frame):
        if self.relays[relay] == "frozen":
            self._held[relay].append((self._route, (relay, frame)))
            return
        for peer in self.peers.values():
            is_for_it = peer.address != frame.sender and frame.to in (None, peer.address, peer.role)
            if is_for_it and peer.relay is not None and (peer.relay == relay or self.mesh_is_up):
                self._deliver(peer, peer.relay, frame)

    def _deliver(self, peer, relay, frame):
        if peer.relay != relay:
            return
        if self.relays[relay] == "frozen" or peer.stalled:
            self._held[peer if peer.stalled else relay].append(
                (self._deliver, (peer, relay, frame))
            )
        else:
            peer.inbox.append(frame)

    def _release(self, holder):
        for call, arguments in self._held.pop(holder, ()):
            call(*arguments)

    def deliver_some(self, count):
        for _ in range(count):
            if readers := [peer for peer in self.peers.values() if peer.inbox and not peer.frozen]:
                self.random.choice(readers).receive()

    def tick(self):
        for call, arguments in self._later.pop(self.now + STEP_S, ()):
            call(*arguments)
        for peer in list(self.peers.values()):
            if not peer.frozen:
                self._keep_connected(peer)
        super().tick()

    def _keep_connected(self, peer):
        spares = [number for number, state in enumerate(self.relays) if state == "up"]
        if peer.relay is not None:
            is_silent = peer.stalled or peer.relay not in spares
            peer.silent_s = peer.silent_s + STEP_S if is_silent else 0
            if peer.silent_s >= MOVES_ON_S and spares and not peer.stalled:
                self.disconnect(peer)
        elif spares and peer.can_dial:
            peer.relay, peer.silent_s = self.random.choice(spares), 0
            peer.handle(LinkUp(extensions=True))

    def disconnect(self, peer, *, announce=False):
        relay, peer.relay = peer.relay, None
        if relay is None:
            return
        peer.inbox.clear()
        self._held.pop(peer, None)
        peer.handle(LinkDown("lost"))
        if announce:
            self._route(relay, to_frame(messages.PeerLeft(address=peer.address, to="bridges")))

    # Faults

    def kill(self, peer):
        self.disconnect(peer, announce=True)
        del self.peers[peer.address]

    def freeze(self, peer, seconds):
        peer.frozen = True
        self.after(seconds, setattr, peer, "frozen", False)

    def cut(self, peer, seconds):
        peer.can_dial = False
        self.disconnect(peer, announce=True)
        self.after(seconds, setattr, peer, "can_dial", True)

    def stall(self, peer, seconds):
        peer.stalled = True
        self.after(seconds, setattr, peer, "stalled", False)
        self.after(seconds, self._release, peer)

    def kill_relay(self, relay, seconds):
        self.relays[relay] = "dead"
        self._held.pop(relay, None)
        for peer in self.peers.values():
            if peer.relay == relay:
                self.disconnect(peer)
        self.after(seconds, self._revive, relay)

    def freeze_relay(self, relay, seconds):
        self.relays[relay] = "frozen"
        self.after(seconds, self._revive, relay)

    def _revive(self, relay):
        self.relays[relay] = "up"
        self._release(relay)

    def break_mesh(self, seconds):
        """Lose all frames between the relays. Then both make their peers reconnect."""
        self.mesh_is_up = False
        self.after(seconds, self._mend_mesh)

    def _mend_mesh(self):
        self.mesh_is_up = True
        for peer in self.peers.values():
            self.disconnect(peer)

    def kill_engine(self, box, seconds):
        box.set_state("restarting")
        self.after(seconds, box.set_state, "ready")

    def freeze_engine(self, box, seconds):
        box.hangs = True
        self.after(5, self.kill_engine, box, seconds)
