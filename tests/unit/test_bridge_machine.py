"""Whatever happens in whatever order, each request ends exactly once and nothing stays counted."""

import math
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.support.peers import user
from tests.support.rig import Rig
from tokenroom_bridge.placement.policies import POLICIES
from tokenroom_protocol.frames import Type
from tokenroom_protocol.interfaces import LinkDown, LinkUp
from tokenroom_protocol.work.base import Usage

LIMITS = {"deadline_s": 12, "waiting_per_model": 3, "box_grace_s": 3, "resume_s": 5}
boxes = st.sampled_from(["a", "b", "c", "twin of a"])
senders = st.sampled_from(["x", "y", None])
request_ids = st.sampled_from(["1", "2", "3", "4", "5", "6"])
recent = st.integers(1, 4)
figures = st.sampled_from([0, 1, 900, 2**53 - 1])
WORK = {
    "short": {},
    "long": {"messages": user("x" * 3000)},
    "tools": {"tools": [{"function": {"name": "f"}}]},
    "count": {"messages": None, "count": {"messages": user("hi")}},
    "embed": {"messages": None, "embed": ["hi there"]},
}


class BridgeMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.asked = Counter()
        self.cards = set()
        self.chunks_sent = Counter()
        self.connections = Counter()

    @initialize(settle=st.booleans(), policy=st.sampled_from(list(POLICIES)))
    def start(self, settle, policy):
        self.rig = Rig(settle=settle, policy=policy, **LIMITS)
        self.jobs = self.rig.bridge.jobs
        self.rig.box("a", slots=2)
        self.rig.box("b", slots=2, continues=["text"])

    def dispatch(self, back):
        dispatches = self.rig.of(Type.REQUEST)
        return dispatches[-min(back, len(dispatches))]

    @rule(
        address=boxes,
        models=st.sampled_from([["m"], ["m"], ["m", "m"], ["m", "n"], ["n"], []]),
        state=st.sampled_from(["ready", "ready", "ready", "loading", "restarting", "failed"]),
        reconnects=st.booleans(),
        pool=st.sampled_from([None, 0, 1000]),
        direct=st.just(0) | figures,
        capabilities=st.sampled_from([None, [], ["tools"]]),
    )
    def box_reports(self, address, models, state, reconnects, **card):
        self.connections[address] += reconnects
        agent = {"connection": self.connections[address]}
        self.rig.box(
            address,
            models,
            node=address[-1],
            agent=agent,
            state=state,
            slots=2,
            continues=["text"] * reconnects,
            **card,
        )

    @rule(address=boxes | st.sampled_from(["x", "y"]), noticed=st.booleans())
    def peer_goes(self, address, noticed):
        (self.rig.kill if noticed else self.rig.freeze)(address)

    @rule(
        sender=senders,
        ids=st.lists(request_ids, min_size=1, max_size=4),
        model=st.sampled_from(["m", "m", "m", "n", None, "unknown", 5]),
        stream=st.booleans(),
        batches=st.booleans(),
        work=st.sampled_from(["short", "short", *WORK]),
    )
    def requests_arrive(self, sender, ids, work, **fields):
        for request_id in ids:
            self.asked[sender, request_id] += 1
            self.rig.ask(request_id, sender, **fields, **WORK[work])

    @rule(sender=senders, request_id=request_ids)
    def cancel(self, sender, request_id):
        self.rig.cancel(request_id, sender)
        assert not self.rig.bridge.election.active or (sender, request_id) not in self.jobs.by_key

    @precondition(lambda self: self.jobs.by_key)
    @rule(seq=st.integers(0, 2))
    def resuming_only_repeats(self, seq):
        sender, request_id = next(iter(self.jobs.by_key))
        earlier, job = list(self.rig.sent), self.jobs.by_key[sender, request_id][-1]
        seq = seq if job.attempts.count else 0  # or it would claim another bridge's chunks
        assert all(frame in earlier for frame in self.rig.ask(request_id, sender, resumeFrom=seq))
        self.rig.sent = earlier

    @precondition(lambda self: self.rig.of(Type.REQUEST))
    @rule(back=recent, skew=st.sampled_from([0, 0, 0, -1, 1]))
    def box_streams(self, back, skew):
        dispatch = self.dispatch(back)
        seq = dispatch.payload["job"]["firstSeq"] + self.chunks_sent[dispatch.request_id] + skew
        self.chunks_sent[dispatch.request_id] += skew == 0
        self.rig.chunk(dispatch, seq, content=f"{dispatch.request_id}/{seq}")

    @precondition(lambda self: self.rig.of(Type.REQUEST))
    @rule(
        back=recent,
        code=st.sampled_from([None, "box_offline", "model_not_loaded", "model_error", "novel"]),
        told=st.dictionaries(st.sampled_from(["elapsedMs", "firstTokenMs"]), figures),
        usage=st.dictionaries(st.sampled_from(list(Usage.model_fields)), figures),
        pool_full=st.booleans(),
    )
    def box_answers(self, back, code, told, usage, pool_full):
        fields = {"errorCode": code, "poolFull": pool_full} if code else told | {"usage": usage}
        self.rig.answer(self.dispatch(back), **fields, embeddings=[""])

    @rule(seconds=st.sampled_from([0.25, 1, 4]), hearing=st.booleans())
    def time_passes(self, seconds, hearing):
        self.rig.wait(seconds, hearing)

    @rule(event=st.sampled_from([LinkDown("gone"), LinkUp(True), LinkUp(True), LinkUp(False)]))
    def link_changes(self, event):
        self.rig.feed(event)

    def answered(self):
        return Counter((f.to, f.request_id) for f in self.rig.of(Type.CLUSTER_RESPONSE))

    @invariant()
    def each_request_is_held_or_was_answered_once(self):
        owed = Counter((m.to, m.request_id) for m, _ in self.rig.bridge._withheld)
        held = Counter(job.request.key for job in self.jobs.all())
        assert self.answered() + held + owed == self.asked

    @invariant()
    def each_job_is_waiting_or_running_and_counted_once(self):
        jobs, running = self.jobs.all(), list(self.jobs.running.values())
        waiting = [job for queue in self.jobs.waiting.values() for job in queue]
        assert Counter(jobs) == Counter(running + waiting)
        assert self.jobs.held_bytes == sum(job.request.size for job in jobs)
        self.cards |= {job.attempt.card for job in running}
        seated = [job for job in running if job.takes_slot]
        for card in self.cards:
            ours = card.load - (card.report.direct or 0)
            assert (
                ours == len(card.slot_uses) == sum(job.attempt.card is card for job in seated) <= 2
            )
            assert 0 <= card.usual_s < math.inf
        assert sum(shares.total() for shares in self.jobs.slots_used.values()) == len(seated)

    @invariant()
    def a_reader_follows_one_chain_without_gaps(self):
        for job in self.jobs.all():
            pieces = [chunk.delta.content.split("/") for chunk in job.text.transcript.chunks()]
            assert [int(seq) for _, seq in pieces] == list(range(len(pieces)))
            if job.attempt and job.attempt.first_seq:
                before = job.text.transcript.chunks()[: job.attempt.first_seq]
                assert job.attempt.continues.content == "".join(c.delta.content for c in before)
            else:
                assert not job.attempt or {attempt for attempt, _ in pieces} <= {job.attempt.id}
            assert job.attempts.count <= 3

    def teardown(self):
        if not hasattr(self, "rig"):
            return
        self.rig.feed(LinkUp(True))
        self.rig.wait(LIMITS["deadline_s"] + 1)
        assert self.answered() == self.asked
        assert not any(c.slot_uses or c.box.in_flight_bytes for c in self.cards)
        assert not self.rig.bridge._dispatcher._unacknowledged
        assert not (self.jobs.held_bytes or self.jobs.by_key or self.jobs.waiting)


TestBridgeMachine = BridgeMachine.TestCase
TestBridgeMachine.settings = settings(max_examples=150, stateful_step_count=40)
