"""A room without I/O: real bridge cores and real client requests, around simulated boxes.

Each message crosses the codec and waits in an inbox, where a test can lose or repeat it.
"""

import zlib
from collections import Counter, deque
from dataclasses import dataclass, replace

from tests.support.peers import user
from tokenroom._pending_request import PendingRequest
from tokenroom_bridge.core import Bridge
from tokenroom_bridge.events import RequestEnded, Tick
from tokenroom_protocol import errors, messages
from tokenroom_protocol.cards import AgentInfo, BoxReport, CardReport
from tokenroom_protocol.codec import to_frame, to_message
from tokenroom_protocol.interfaces import LinkDown, LinkUp
from tokenroom_protocol.payloads import Raw, RawOutcome
from tokenroom_protocol.work.base import Delta
from tokenroom_protocol.work.chat import ChatRequest, ChatResult, estimate_tokens

STEP_S = 0.25
ANSWER_TOKENS = 6


def token_after(text, writer):
    """No two runs write the same token, and each token names the text before it."""
    return f"{zlib.crc32(text.encode())}:{writer} "


class Peer:
    def __init__(self, room, address):
        self.room, self.address = room, address
        self.inbox = deque()
        self.frozen = False
        room.peers[address] = self

    def send(self, message):
        frame = to_frame(replace(message, sender=self.address))
        for peer in self.room.peers.values():
            if peer is not self and frame.to in (None, peer.address, peer.role):
                peer.inbox.append(frame)

    def receive(self):
        self.handle(to_message(self.inbox.popleft()))

    def reconnect(self):
        """Loses what was on the way, in both directions."""
        self.inbox.clear()
        for peer in self.room.peers.values():
            peer.inbox = deque(frame for frame in peer.inbox if frame.sender != self.address)
        self.handle(LinkDown("cut"))
        self.handle(LinkUp(extensions=True))

    def tick(self):
        pass


class BridgePeer(Peer):
    role = "bridges"

    def __init__(self, room, address):
        super().__init__(room, address)
        self.core = Bridge(address, room.limits, room.policy)
        self.ended = Counter()
        self.handle(LinkUp(extensions=True))

    def handle(self, event):
        for action in self.core.handle(event, self.room.now):
            if isinstance(action, messages.Message):
                self.send(action)
            elif isinstance(action, RequestEnded):
                self.ended[action.request_id] += 1

    def tick(self):
        self.handle(Tick())


@dataclass
class Attempt:
    message: messages.BoxRequest
    text: str
    chunks: list
    outcome: RawOutcome | None = None


class BoxPeer(Peer):
    """Follows docs/protocol.md, and writes one token of each answer at every tick."""

    role = "boxes"

    def __init__(self, room, address, node, **card):
        super().__init__(room, address)
        self.node, self.card = node, CardReport(model="m", **card)
        self.attempts = {}
        self.connection = self.term = 0
        self.handle(LinkUp(extensions=True))

    def heartbeat(self):
        agent, name = AgentInfo(connection=self.connection, term=self.term), f"llm@{self.node}"
        report = BoxReport(instance_id=name, node=self.node, models=[self.card], agent=agent)
        self.send(messages.CardsReply(to="bridges", instance_id=name, report=Raw.of(report)))

    def obeys(self, term):
        self.term = max(self.term, term)
        return term == self.term

    def handle(self, event):
        match event:
            case LinkUp() | messages.ListCards():
                self.connection += isinstance(event, LinkUp)
                self.heartbeat()
            case messages.BoxRequest() if self.obeys(event.dispatch.term):
                for attempt_id in event.dispatch.done or ():
                    self.attempts.pop(attempt_id, None)
                self.take_request(event)
            case messages.DropAttempt() if self.obeys(event.term):
                self.attempts.pop(event.request_id, None)
            case messages.ListJobs() if self.obeys(event.term):
                self.heartbeat()
                for attempt_id, attempt in self.attempts.items():
                    work, dispatch = attempt.message.work, attempt.message.dispatch
                    held = {"work": work, "job": dispatch.job, "gpu": dispatch.gpu}
                    self.send(messages.HeldJob(request_id=attempt_id, to=event.sender, **held))
                self.send(messages.EndOfJobs(to=event.sender))

    def take_request(self, message):
        job, seq = message.dispatch.job, message.resume_from or 0
        if attempt := self.attempts.get(message.request_id):
            attempt.message.sender = message.sender
            for chunk in attempt.chunks:
                if chunk.seq >= seq:
                    self.send(messages.BoxChunks(to=message.sender, chunks=[chunk]))
            if attempt.outcome:
                self.respond(message, attempt.outcome)
            return
        if seq > job.first_seq:
            self.respond(message, RawOutcome.of(errors.BoxOfflineError("No such job.")))
            return
        assert not job.continues or self.card.continues, "this card cannot continue an answer"
        attempt = Attempt(message, job.continues.content if job.continues else "", [])
        self.attempts[message.request_id] = attempt
        if (tokens := estimate_tokens(message.work.read())) > self.card.ctx:
            self.finish(attempt, errors.context_exceeded(tokens, self.card.ctx))

    def tick(self):
        for attempt_id, attempt in self.attempts.items():
            if attempt.outcome is None:
                token = token_after(attempt.text, attempt_id)
                seq, attempt.text = len(attempt.text.split()), attempt.text + token
                if attempt.message.work.fields["stream"]:
                    attempt.chunks.append(messages.Chunk(attempt_id, seq, Delta(token)))
                    to = attempt.message.sender
                    self.send(messages.BoxChunks(to=to, chunks=attempt.chunks[-1:]))
                if seq + 1 >= ANSWER_TOKENS:
                    self.finish(attempt, ChatResult(content=attempt.text))
        self.heartbeat()

    def finish(self, attempt, outcome):
        attempt.outcome = RawOutcome.of(outcome)
        self.respond(attempt.message, attempt.outcome)

    def respond(self, asked, outcome):
        reply = messages.BoxResponse(request_id=asked.request_id, to=asked.sender, outcome=outcome)
        self.send(reply)


class ClientPeer(Peer):
    role = "clients"

    def __init__(self, room, address):
        super().__init__(room, address)
        self.requests, self.deltas = {}, {}

    def ask(self, prompt, stream, model="m", **fields):
        request_id = f"r{len(self.requests)}"
        chat = ChatRequest(model=model, messages=user(prompt), stream=stream, **fields)
        deltas = self.deltas[request_id] = []
        request = PendingRequest(request_id, chat, deltas.append, self.room.limits)
        self.requests[request_id] = request
        self.send(request.message())
        return request.outcome

    @property
    def open(self):
        return {name: r for name, r in self.requests.items() if not r.outcome.done()}

    def handle(self, event):
        match event:
            case LinkUp() | messages.BridgeAnnouncement():
                for request in self.open.values():
                    self.send(request.message())
            case messages.ClusterChunks():
                for chunk in event.chunks:
                    request = self.open.get(chunk.request_id)
                    if request and (again := request.take_chunk(chunk)):
                        self.send(again)
            case messages.ClusterResponse() if event.request_id in self.open:
                if again := self.open[event.request_id].take_response(event.outcome):
                    self.send(again)


class SimulatedRoom:
    def __init__(self, limits, policy):
        self.limits, self.policy = limits, policy
        self.now = 0.0
        self.peers = {}

    def of(self, kind):
        return [peer for peer in self.peers.values() if isinstance(peer, kind)]

    def deliver_all(self):
        for _ in range(100_000):
            if not (
                peer := next((p for p in self.peers.values() if p.inbox and not p.frozen), None)
            ):
                return
            peer.receive()
        raise AssertionError("The messages never stop.")

    def tick(self):
        self.now += STEP_S
        for peer in self.peers.values():
            if not peer.frozen:
                peer.tick()

    def wait(self, seconds):
        for _ in range(round(seconds / STEP_S)):
            self.deliver_all()
            self.tick()

    def remove(self, peer):
        del self.peers[peer.address]
        for bridge in self.of(BridgePeer):
            bridge.inbox.append(to_frame(messages.PeerLeft(address=peer.address, to="bridges")))
