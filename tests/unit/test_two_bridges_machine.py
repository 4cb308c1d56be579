"""Two bridges, unequal cards and a bad network: each request ends once, with an unbroken text."""

import asyncio
import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.support.simulated_room import (
    ANSWER_TOKENS,
    BoxPeer,
    BridgePeer,
    ClientPeer,
    SimulatedRoom,
    token_after,
)
from tokenroom_bridge.jobs.states import JobState
from tokenroom_bridge.placement.policies import POLICIES
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.frames import Type
from tokenroom_protocol.limits import Limits

LIMITS = Limits(deadline_s=60, resume_s=600, box_silence_s=2, bridge_silence_s=2, box_grace_s=3)
CARDS = {
    "large": {"ctx": 4000, "slots": 1, "continues": ["text"]},
    "pooled": {"ctx": 4000, "slots": 3, "pool": 4000, "continues": ["text"]},
    "small": {"ctx": 500, "slots": 2, "continues": ["text"]},
    "plain": {"ctx": 500, "slots": 1},
}
PROMPTS = ["hi", "hi", "x" * 6000]
choice = st.integers(0, 100)


def pick(options, number):
    return options[number % len(options)] if options else None


class TwoBridges(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()  # only to own the requests' futures
        self.numbers = itertools.count()
        self.room = None
        self.cards = set()
        self.peers_failed = False

    @initialize(policy=st.sampled_from(list(POLICIES)))
    def start(self, policy):
        self.room = room = SimulatedRoom(LIMITS, policy)
        self.client = ClientPeer(room, "client")
        for _ in range(2):
            BridgePeer(room, f"bridge{next(self.numbers)}")
        for node, card in CARDS.items():
            BoxPeer(room, f"box{next(self.numbers)}", node, **card)
        room.wait(3)

    @rule(
        asked=st.lists(
            st.tuples(st.sampled_from(PROMPTS), st.sampled_from([True, True, False])),
            min_size=1,
            max_size=4,
        ),
        seconds=st.sampled_from([0, 0.25, 0.75]),
    )
    def ask(self, asked, seconds):
        async def ask_all():
            for prompt, stream in asked:
                self.client.ask(prompt, stream)

        self.loop.run_until_complete(ask_all())
        self.room.wait(seconds)

    @rule(seconds=st.sampled_from([0.25, 0.5, 2.5]))
    def time_passes(self, seconds):
        self.room.wait(seconds)

    @rule(number=choice, count=st.integers(1, 8))
    def one_peer_reads_ahead(self, number, count):
        peer = pick([p for p in self.room.peers.values() if p.inbox and not p.frozen], number)
        for _ in range(min(count, len(peer.inbox)) if peer else 0):
            peer.receive()

    @rule(number=choice, position=choice)
    def a_message_is_repeated(self, number, position):
        if peer := pick([p for p in self.room.peers.values() if p.inbox], number):
            frame = pick(peer.inbox, position)
            if frame.type in (Type.CHUNK, Type.CLUSTER_CHUNK) or frame.request_id:
                peer.inbox.append(frame)

    @rule(number=choice)
    def a_chunk_is_lost(self, number):
        waiting = [(peer, frame) for peer in self.room.peers.values() for frame in peer.inbox]
        chunks = [pair for pair in waiting if pair[1].type in (Type.CHUNK, Type.CLUSTER_CHUNK)]
        if chunks:
            peer, frame = pick(chunks, number)
            peer.inbox.remove(frame)

    @rule(number=choice)
    def a_link_breaks_and_loses_its_messages(self, number):
        pick([peer for peer in self.room.peers.values() if not peer.frozen], number).reconnect()

    @rule(seconds=st.sampled_from([0.5, 2.5]))
    def the_client_misses_everything_for_a_while(self, seconds):
        self.client.frozen = True
        self.room.wait(seconds)
        self.client.frozen = False
        self.client.reconnect()

    @rule(number=choice)
    def a_box_restarts(self, number):
        box, self.peers_failed = pick(self.room.of(BoxPeer), number), True
        self.room.remove(box)
        BoxPeer(self.room, f"box{next(self.numbers)}", box.node, **CARDS[box.node])

    @rule()
    def the_active_bridge_restarts(self):
        self.peers_failed = True
        self.room.remove(max(self.room.of(BridgePeer), key=lambda peer: peer.core.election.active))
        BridgePeer(self.room, f"bridge{next(self.numbers)}")

    @rule(number=choice, seconds=st.sampled_from([1, 2.5, 6]))
    def a_bridge_or_box_freezes(self, number, seconds):
        peer = pick(self.room.of(BridgePeer) * 2 + self.room.of(BoxPeer), number)
        peer.frozen = self.peers_failed = True
        self.room.wait(seconds)
        peer.frozen = False

    @invariant()
    def no_text_is_repeated_skipped_or_mixed(self):
        for deltas in self.client.deltas.values():
            text = ""
            for token in "".join(delta.content for delta in deltas).split():
                assert f"{token} " == token_after(text, token.partition(":")[2])
                text += f"{token} "

    @invariant()
    def no_bridge_ends_a_request_twice(self):
        assert all(max(b.ended.values(), default=0) <= 1 for b in self.room.of(BridgePeer))

    @invariant()
    def each_slot_in_use_belongs_to_a_running_job(self):
        jobs = [job for bridge in self.room.of(BridgePeer) for job in bridge.core.jobs.all()]
        running = [job for job in jobs if job.state is JobState.RUNNING]
        assert running == [job for job in jobs if job.attempt]
        assert JobState.ENDED not in {job.state for job in jobs}
        bridges = [bridge.core for bridge in self.room.of(BridgePeer)]
        boxes = [box for core in bridges for box in core.roster.boxes.values()]
        cards = {card for box in boxes for card in box.cards.values()}
        cards |= {job.attempt.card for job in running}
        assert {use for card in cards for use in card.slot_uses} == {
            j.attempt.slot for j in running
        }

    def teardown(self):
        try:
            if self.room is not None:
                self.check_that_everything_ends()
        finally:
            self.loop.close()

    def check_that_everything_ends(self):
        room, bridges = self.room, [bridge.core for bridge in self.room.of(BridgePeer)]
        give_up_at = room.now + 3 * LIMITS.deadline_s
        while self.client.open or any(core.jobs.all() for core in bridges):
            assert room.now < give_up_at, f"never ended: {[*self.client.open]}"
            room.wait(1)
        self.no_text_is_repeated_skipped_or_mixed()
        self.no_bridge_ends_a_request_twice()
        self.each_slot_in_use_belongs_to_a_running_job()
        assert not any(core.jobs.held_bytes or core.jobs.slots_used for core in bridges)
        for name, request in self.client.requests.items():
            outcome = request.outcome.result()
            if isinstance(outcome, TokenroomError):
                # Lost and repeated messages alone cost no answer, and a prompt always fits a card.
                assert self.peers_failed and outcome.code == "box_offline", outcome
                continue
            assert len(outcome.content.split()) == ANSWER_TOKENS
            assert "".join(d.content for d in self.client.deltas[name]) in ("", outcome.content)


TestTwoBridges = TwoBridges.TestCase
TestTwoBridges.settings = settings(max_examples=120, stateful_step_count=25)
