"""Chunks of many streams in one frame, so that they cost one wake-up and one write at each hop."""

from tokenroom_protocol.frames import Frame, Payload


def pack(chunks: list[Frame]) -> Frame:
    """They have one type and one receiver, which has said that it takes `batches`."""
    first = chunks[0]
    if len(chunks) == 1:
        return first
    return Frame(first.type, {"batch": [chunk.payload for chunk in chunks]}, first.to)


def unpack(frame: Frame) -> list[Payload]:
    """The frame's payloads, each with a `requestId`."""
    if "requestId" in frame.payload:
        return [frame.payload]
    batch = frame.payload.get("batch")
    if not isinstance(batch, list):
        return []
    return [p for p in batch if isinstance(p, dict) and isinstance(p.get("requestId"), str)]
