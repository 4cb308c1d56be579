"""Says whose content a large frame carries.

Content is reused only within a scope. Otherwise one requester could guess at another's prompt,
and tell from the time that a request takes whether the guess was right.
"""

import hashlib
from typing import NamedTuple

from tokenroom_common.line.wire import NO_SCOPE
from tokenroom_protocol.frames import ROLES, Frame, Type
from tokenroom_protocol.limits import KIB

_RESUMABLE_BYTES = 256 * KIB
"""A smaller frame that is no request is not worth caching: it rarely comes again."""


class Origin(NamedTuple):
    client: str
    """The address of the peer that the content belongs to."""
    caller: str
    """On whose behalf that peer asks, if it says."""
    scope: bytes


def origin_of(frame: Frame, sender: str, size: int) -> Origin:
    """Return whose content a frame of `size` bytes carries."""
    payload = frame.payload
    held = payload.get("held") if frame.type is Type.RESPONSE else None
    job = held.get("job") if isinstance(held, dict) else payload.get("job")
    if frame.type is Type.CLUSTER_REQUEST:
        is_copy = "copyFor" in payload and frame.to is not None and frame.to not in ROLES
        return _shared(payload["copyFor"] if is_copy else sender, payload.get("requester"))
    if isinstance(job, dict) and (frame.type is Type.REQUEST or held):
        if "requester" in job:
            return _shared(job.get("replyTo"), job["requester"])
        # An older bridge does not name the caller, so its requests share nothing.
        client = _text(job.get("replyTo"))
        return Origin(client, "", _scope("job", client, _text(job.get("requestId"))))
    if frame.type is Type.REQUEST:
        return _shared(sender, payload.get("requester"))
    if size < _RESUMABLE_BYTES or frame.is_weights:
        return Origin(sender, "", NO_SCOPE)
    return Origin(sender, "", _scope("frame", sender, frame.to or "", frame.request_id))


def _shared(client: object, caller: object) -> Origin:
    """Return the origin that all requests of one requester share."""
    return Origin(_text(client), _text(caller), _scope("caller", _text(client), _text(caller)))


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _scope(kind: str, client: str, *names: str) -> bytes:
    if not client:  # programs that give no address cannot be told apart
        return NO_SCOPE
    name = ascii((kind, client, *names))
    return hashlib.blake2b(name.encode(), digest_size=len(NO_SCOPE)).digest()
