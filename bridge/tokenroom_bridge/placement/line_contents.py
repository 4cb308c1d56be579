"""Remembers what each box's line has carried, and so need not carry again. It keeps hashes only."""

from collections import OrderedDict
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tokenroom_bridge.boxes.card import Box
from tokenroom_bridge.jobs.request import Request
from tokenroom_bridge.placement.prefix_cache import worth_noting
from tokenroom_protocol.limits import KIB, Limits
from tokenroom_protocol.work.transcription import TranscriptionRequest

# What is left of a request on a line: text is compressed, and base64 travels as bytes.
_TEXT_SHARE, _BASE64_SHARE = 1 / 3.5, 0.75
_SMALL_REQUEST_BYTES = 8 * KIB  # not worth remembering
_MOST_ENTRIES = 16384
_BOXES_PER_ENTRY = 8


class Upload(NamedTuple):
    """The bytes that a request would put on a box's line."""

    plain: int
    """On a line that sends everything as it is."""
    packed: float
    """On a line that compresses, and has carried nothing of it."""
    carried: dict[Box, float]
    """The part of `packed` that a box's line has carried already."""

    def bytes_to(self, box: Box) -> float:
        return self.packed - self.carried.get(box, 0) if _sends_only_news(box) else self.plain


class _Carried(NamedTuple):
    at: float
    total_bytes: float
    """All that the line had carried before it."""


class LineContents:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._carriers: OrderedDict[int, dict[Box, _Carried]] = OrderedDict()
        """By the hash of a requester and a prefix or picture. Lines keep requesters apart."""
        self._total_bytes = WeakKeyDictionary[Box, float]()

    def __len__(self) -> int:
        return len(self._carriers)

    def upload(self, request: Request, now: float) -> Upload:
        """Return what each box's line would have to carry for this request."""
        size, prefixes, pictures = request.size, request.prefixes, _pictures(request)
        is_audio = request.kind.request is TranscriptionRequest
        base64_bytes = size if is_audio else sum(map(len, pictures))
        text_bytes = (size - base64_bytes) * _TEXT_SHARE
        carried: dict[Box, float] = {}
        if size > _SMALL_REQUEST_BYTES:
            for prefix, length in reversed(prefixes):
                for box in self._boxes_with(hash((request.requester, prefix)), now):
                    carried.setdefault(box, text_bytes * length / prefixes[-1][1])
            for picture in pictures:
                for box in self._boxes_with(hash((request.requester, picture)), now):
                    carried[box] = carried.get(box, 0) + len(picture) * _BASE64_SHARE
        return Upload(size, text_bytes + base64_bytes * _BASE64_SHARE, carried)

    def note(self, request: Request, box: Box, now: float) -> None:
        """Record that a request is sent to a box."""
        if request.size <= _SMALL_REQUEST_BYTES or not _sends_only_news(box):
            return
        carried = _Carried(now, self._total_bytes.get(box, 0))
        upload = self.upload(request, now)
        new_share = upload.bytes_to(box) / upload.packed  # a line keeps its content unpacked
        self._total_bytes[box] = carried.total_bytes + new_share * request.size
        for content in (*worth_noting(request.prefixes), *_pictures(request)):
            key = hash((request.requester, content))
            boxes = self._carriers.pop(key, {})
            boxes.pop(box, None)
            boxes[box] = carried
            if len(boxes) > _BOXES_PER_ENTRY:
                del boxes[next(iter(boxes))]
            self._carriers[key] = boxes
        while self._carriers and (
            len(self) > _MOST_ENTRIES or not self._boxes_with(next(iter(self._carriers)), now)
        ):
            self._carriers.popitem(last=False)

    def _boxes_with(self, key: int, now: float) -> list[Box]:
        if (boxes := self._carriers.get(key)) is None:
            return []
        return [
            box
            for box, carried in boxes.items()
            if now - carried.at < self._limits.line_cache_s
            and self._total_bytes[box] - carried.total_bytes <= self._limits.line_cache_bytes
        ]


def _sends_only_news(box: Box) -> bool:
    """Return whether its line compresses and remembers. An earlier release reports no line."""
    return box.line.round_trip_s is not None and not box.line.whole_frames


def _pictures(request: Request) -> list[str]:
    """Return the `data:` URLs in a chat."""
    if "vision" not in request.demand.capabilities:
        return []
    return [
        part["image_url"]["url"]
        for message in request.work.fields.get("messages", ())
        if isinstance(message.get("content"), list)
        for part in message["content"]
        if part["type"] != "text"
    ]
