"""Drives the bridge's pure core with events and a made-up clock."""

from tests.support.peers import user
from tokenroom_bridge.core import Bridge
from tokenroom_bridge.events import Tick
from tokenroom_protocol.codec import to_frame, to_message
from tokenroom_protocol.frames import Frame, Type
from tokenroom_protocol.interfaces import LinkUp
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.messages import Message

STEP_S = 0.25


class Rig:
    def __init__(self, settle=True, address="bridge", policy="least-in-flight", **limits):
        self.bridge = Bridge(address, Limits(**limits), policy)
        self.now = 0.0
        self.sent = []
        self.beating = {}
        self.held = {}
        self.feed(LinkUp(extensions=True))
        self.feed(Tick())
        if settle:
            self.wait(limits.get("box_silence_s", 4))

    def feed(self, event):
        event = to_message(event) if isinstance(event, Frame) else event
        actions = self.bridge.handle(event, self.now)
        frames = [to_frame(action) for action in actions if isinstance(action, Message)]
        self.sent += frames
        for poll in [f for f in frames if f.type is Type.MODELS_REQUEST and "term" in f.payload]:
            for box in [address for address in self.beating if poll.to in (address, "boxes")]:
                for attempt_id, held in [*self.held.get(box, {}).items(), ("", None)]:
                    payload = {"requestId": attempt_id, "held": held}
                    frames = frames + self.feed(Frame(Type.RESPONSE, payload, "bridge", box))
        return frames

    def wait(self, seconds, hearing=True):
        for _ in range(round(seconds / STEP_S)):
            self.now += STEP_S
            for heartbeat in self.beating.values() if hearing else ():
                self.feed(heartbeat)
            self.feed(Tick(hearing))

    def box(self, address, models=("m",), node=None, agent=None, **card):
        """Reports now, and at every step until it is frozen or killed."""
        node = node or address
        cards = [{"model": m, "gpu": str(n), "ctx": 100, **card} for n, m in enumerate(models)]
        report = {"instanceId": f"llm@{node}", "node": node, "models": cards, "agent": agent or {}}
        self.beating[address] = Frame(Type.MODELS, report, "bridges", address)
        sent = self.feed(self.beating[address])
        return [f for f in sent if f.type is Type.REQUEST or "refusal" in f.payload]

    def freeze(self, address):
        self.beating.pop(address, None)

    def kill(self, address):
        self.freeze(address)
        self.feed(Frame(Type.PEER_LEFT, {"address": address}, "bridges"))

    def ask(self, request_id, sender="client", **fields):
        payload = {"requestId": request_id, "messages": user("hi"), **fields}
        return self.feed(Frame(Type.CLUSTER_REQUEST, payload, sender=sender))

    def cancel(self, request_id, sender="client"):
        self.feed(Frame(Type.CLUSTER_CANCEL, {"requestId": request_id}, sender=sender))

    def models(self):
        (answer,) = self.feed(Frame(Type.CLUSTER_MODELS_REQUEST, {"requestId": "list"}))
        return answer.payload["models"]

    def dispatches(self, request_id):
        return [f for f in self.of(Type.REQUEST) if f.payload["job"]["requestId"] == request_id]

    def answer(self, dispatch, **fields):
        payload = {"requestId": dispatch.request_id, "ok": "errorCode" not in fields, **fields}
        sent = self.feed(Frame(Type.RESPONSE, payload, "bridge", dispatch.to))
        return [frame for frame in sent if frame.type is not Type.RESPONSE]

    def chunk(self, dispatch, seq, content="x"):
        payload = {"requestId": dispatch.request_id, "seq": seq, "content": content}
        return self.feed(Frame(Type.CHUNK, payload, "bridge", dispatch.to))

    def cancels(self):
        return [frame.request_id for frame in self.of(Type.RESPONSE) if frame.payload["cancel"]]

    def of(self, kind):
        return [frame for frame in self.sent if frame.type is kind]

    def responses(self, request_id):
        return [f.payload for f in self.of(Type.CLUSTER_RESPONSE) if f.request_id == request_id]

    def response(self, request_id):
        (only,) = self.responses(request_id)
        return only
