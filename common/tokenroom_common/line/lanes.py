"""Keeps frames in order where it matters, while large ones travel in pieces beside each other.

The frames of one request form a lane. They wait behind a large frame in it, and for no other.
"""

from collections import deque
from typing import NamedTuple

from tokenroom_protocol.frames import WHOLE_FRAME_BYTES, Frame, Type
from tokenroom_protocol.limits import PIECE_BYTES


class Lane(NamedTuple):
    sender: str
    request_id: str | None
    """None for blocks of weights, which keep their order across requests."""


class Queued(NamedTuple):
    """A frame that waits to be sent, with its encoding."""

    frame: Frame
    data: bytes
    lane: Lane

    @classmethod
    def of(cls, frame: Frame, data: bytes, sender: str) -> "Queued":
        request_id = frame.request_id if frame.follows is None else frame.follows
        return cls(frame, data, Lane(sender, None if frame.is_weights else request_id))

    @property
    def is_large(self) -> bool:
        """Whether it travels in pieces. Tokens never wait for that, unless they come in bulk."""
        return len(self.data) > (PIECE_BYTES if self.frame.is_chunks else WHOLE_FRAME_BYTES)


class Lanes:
    """Takes frames in the order they were sent, and puts each into `ready` when it may leave."""

    def __init__(self) -> None:
        self.ready: deque[Queued] = deque()
        self._waiting: dict[Lane, deque[Queued]] = {}
        """For each lane with a large frame under way: the frames behind it."""
        self._last_words: list[tuple[Queued, set[Lane]]] = []
        """Frames that say that a peer has no more to send, and the lanes that they wait for."""

    @property
    def are_free(self) -> bool:
        """Whether no large frame is under way, so that a small one has nothing to wait for."""
        return not self._waiting

    def add(self, queued: Queued) -> None:
        # A small batch holds the tokens of many requests, so it waits in no lane.
        is_batch = queued.frame.is_chunks and not queued.lane.request_id and not queued.is_large
        if self._waiting and (lanes := self._lanes_ended_by(queued)):
            self._last_words.append((queued, lanes))
        elif queued.lane in self._waiting and not is_batch:
            self._waiting[queued.lane].append(queued)
        else:
            self.ready.append(queued)
            if queued.is_large:
                self._waiting[queued.lane] = deque()

    def advance(self, lane: Lane) -> None:
        """Note that the lane's large frame has left."""
        behind = self._waiting[lane]
        while behind:
            self.ready.append(queued := behind.popleft())
            if queued.is_large:
                return
        del self._waiting[lane]
        for queued, lanes in self._last_words:
            lanes.discard(lane)
            if not lanes:
                self.ready.append(queued)
        self._last_words = [(queued, lanes) for queued, lanes in self._last_words if lanes]

    def take_requests(self, lane: Lane, to: str | None) -> list[Queued]:
        """Remove and return the requests for one recipient that wait in a lane."""
        behind, taken = self._waiting[lane], []
        self._waiting[lane] = kept = deque[Queued]()
        for queued in behind:
            if queued.frame.is_request and queued.frame.to == to:
                taken.append(queued)
            else:
                kept.append(queued)
        return taken

    def _lanes_ended_by(self, queued: Queued) -> set[Lane]:
        """If the frame says that a peer has no more to send, return that peer's busy lanes."""
        frame = queued.frame
        if queued.is_large:
            return set()
        if frame.type is Type.PEER_LEFT:
            peer = frame.payload.get("address")
        elif frame.type is Type.RESPONSE and frame.payload.get("held", True) is None:
            peer = queued.lane.sender  # the end of a box's list of jobs
        else:
            return set()
        return {
            lane for lane in self._waiting if lane.sender == peer and lane.request_id is not None
        }
