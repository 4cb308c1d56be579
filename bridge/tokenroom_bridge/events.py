"""The events that go into the bridge's core, and the actions that come out of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tokenroom_protocol.interfaces import LinkEvent
from tokenroom_protocol.messages import Message


class Clock(NamedTuple):
    """The time of an event, in seconds, on the bridge's two clocks."""

    now: float
    """Deadlines use this one."""
    listened: float
    """Silence is measured on this one. It stops while the bridge could not have heard anyone."""


@dataclass(frozen=True, slots=True)
class Tick:
    """Comes several times per heartbeat, so that the bridge can check its timeouts."""

    hearing: bool = True
    """Whether the link could have heard anyone since the last tick."""


@dataclass(slots=True)
class LogEntry:
    event: str
    fields: dict[str, object] = field(default_factory=dict)
    warning: bool = False


@dataclass(slots=True)
class FailedOver:
    """Reports that a request is leaving a box that failed it."""

    request_id: str
    node: str


@dataclass(slots=True)
class RequestEnded:
    """Reports a request's response, for the log and for the standby bridges."""

    client: str | None
    request_id: str
    outcome: str
    """`ok`, or an error code."""
    model: str | None = None
    node: str | None = None
    elapsed_ms: int | None = None


Event = LinkEvent | Tick
Action = Message | LogEntry | FailedOver | RequestEnded
