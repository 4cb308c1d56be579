"""Both ends of the compact encoding, joined by a line that has a rate, a delay and no real time."""

import base64
import heapq
import itertools
import random
import sysconfig
from functools import cache
from pathlib import Path

from tokenroom_common.line.cache import BlockCache
from tokenroom_common.line.receiver import Receiver
from tokenroom_common.line.sender import Sender
from tokenroom_protocol import frames
from tokenroom_protocol.frames import Frame, Role, Type
from tokenroom_protocol.limits import Limits

LIMITS = Limits()


@cache
def _source_code():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-p]*.py"))
    return "".join(file.read_text("utf-8") for file in files)


def text(size, start=0):
    """Real code and its comments. Different ranges have different text."""
    return _source_code()[start : start + size]


def picture(size, seed=1):
    data = base64.b64encode(random.Random(seed).randbytes(size)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def request(request_id, *contents, **fields):
    messages = [{"role": "user", "content": content} for content in contents]
    payload = {"messages": messages, "requestId": request_id, **fields}
    return Frame(Type.CLUSTER_REQUEST, payload, Role.BRIDGES)


class End:
    def __init__(self, line, address, limits):
        self.line, self.address, self.limits = line, address, limits
        self.cache = BlockCache(limits)
        self.arrived, self.arrived_at = [], []
        self.bytes_sent = 0
        self.connect()

    def connect(self):
        self.sender = Sender(1 << 30, self.cache, self.address, lambda: self.line.now)
        self.receiver = Receiver(self.limits, self.cache, self.sender, lambda: self.line.now)
        self.busy_until = self.line.now

    def send(self, frame):
        assert self.sender.put(frame, frames.encode(frame, frame.sender or self.address, LIMITS))

    def take(self, part):
        if data := self.receiver.add(*part):
            self.arrived.append(frames.decode(data, LIMITS))
            self.arrived_at.append(self.line.now)

    def payloads(self):
        return [frame.payload for frame in self.arrived]

    def time_of(self, request_id):
        ids = [frame.request_id for frame in self.arrived]
        return self.arrived_at[ids.index(request_id)]


class SimulatedLine:
    """Its buffer has no limit, like a router's at its worst."""

    def __init__(self, bytes_per_s=1e9, round_trip_s=0.0, limits=LIMITS):
        self.now = 0.0
        self.bytes_per_s, self.round_trip_s = bytes_per_s, round_trip_s
        self.peer, self.relay = End(self, "me", limits), End(self, None, limits)
        self.longest_queue_s = 0.0
        self._under_way, self._order = [], itertools.count()

    def reconnect(self):
        """Loses all that is queued or under way. The caches stay."""
        self._under_way.clear()
        self.peer.connect()
        self.relay.connect()

    def run(self, seconds=None):
        """Until nothing is left to send, or for so long."""
        end = self.now + seconds if seconds is not None else float("inf")
        self._send()
        while self._under_way and self._under_way[0][0] <= end:
            self.now, _, receiver, part = heapq.heappop(self._under_way)
            receiver.take(part)
            self._send()
        if seconds is not None:
            self.now = end

    def cost_of(self, frame):
        """Sends a frame from the peer, checks that it arrives, and returns the bytes it took."""
        before, self.relay.arrived = self.peer.bytes_sent, []
        self.peer.send(frame)
        self.run()
        assert self.relay.payloads() == [frame.payload]
        return self.peer.bytes_sent - before

    def _send(self):
        for end, other in ((self.peer, self.relay), (self.relay, self.peer)):
            while part := end.sender.pop():
                end.bytes_sent += len(part[1])
                self.longest_queue_s = max(self.longest_queue_s, end.busy_until - self.now)
                end.busy_until = max(end.busy_until, self.now) + len(part[1]) / self.bytes_per_s
                arrival = end.busy_until + self.round_trip_s / 2
                heapq.heappush(self._under_way, (arrival, next(self._order), other, part))
