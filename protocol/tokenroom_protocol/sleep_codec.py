"""The part of `codec.py` for the messages about sleeping boxes.

They all travel as `llm_response`, the one type that a box of an earlier release ignores.
"""

from typing import Annotated

from pydantic import Field

from tokenroom_protocol import messages as m
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.frames import Payload
from tokenroom_protocol.sleep import MOST_SLEEPERS, Sleeper, SleeperAction, SleepId
from tokenroom_protocol.wire import CamelWire, Flag, Name


class _Announcement(CamelWire):
    sleeper: Sleeper


class _Offer(CamelWire):
    keeps: Annotated[list[Name], Field(max_length=MOST_SLEEPERS)] = []
    is_same_machine: Flag = False


class _Kept(CamelWire):
    ids: Annotated[dict[Name, SleepId], Field(max_length=MOST_SLEEPERS)] = {}
    described: Sleeper | None = None


def read(payload: Payload) -> m.SleepMessage:
    match payload["sleep"]:
        case "announce":
            return m.AnnounceSleep(**dict(_Announcement.from_payload(payload)))
        case "offer":
            return m.WakeOffer(**dict(_Offer.from_payload(payload)))
        case "kept":
            return m.KeptSleepers(**dict(_Kept.from_payload(payload)))
        case str(action) if action in list(SleeperAction):
            return m.SleeperOrder(action=SleeperAction(action))
    raise BadRequestError("`sleep` names no known message.")


def write(message: m.SleepMessage) -> Payload:
    match message:
        case m.AnnounceSleep():
            return {"sleep": "announce", "sleeper": message.sleeper.to_payload()}
        case m.WakeOffer():
            offer = _Offer(keeps=message.keeps, is_same_machine=message.is_same_machine)
            return {"sleep": "offer", **offer.to_payload()}
        case m.KeptSleepers():
            kept = _Kept(ids=message.ids, described=message.described)
            return {"sleep": "kept", **kept.to_payload()}
        case m.SleeperOrder():
            return {"sleep": message.action.value}
