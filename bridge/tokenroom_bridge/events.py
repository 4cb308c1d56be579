"""What goes into the bridge's core, and what comes out."""

from dataclasses import dataclass, field

from tokenroom_protocol.frames import Frame
from tokenroom_protocol.interfaces import LinkEvent


@dataclass(frozen=True, slots=True)
class Tick:
    hearing: bool = True
    """Whether the link could have heard anyone since the last tick."""


@dataclass(frozen=True, slots=True)
class Note:
    """A line for the log."""

    event: str
    fields: dict[str, object] = field(default_factory=dict)
    warning: bool = False


@dataclass(frozen=True, slots=True)
class RequestNote(Note):
    """Its event is `failover`, or how the request ended. The log bounds how many are written."""

    request_id: str = ""


Event = LinkEvent | Tick
Action = Frame | Note
