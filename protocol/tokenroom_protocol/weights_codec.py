"""The part of `codec.py` for the messages with which boxes copy weights.

They all travel as `llm_response`, the one type that a box of an earlier release ignores.
"""

from typing import Annotated

from pydantic import ConfigDict, Field, TypeAdapter

from tokenroom_protocol import messages as m
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.frames import Payload
from tokenroom_protocol.text import shorten
from tokenroom_protocol.weights import MOST_PARTS, Sha256
from tokenroom_protocol.wire import CamelWire, Flag, Name, Natural

# pydantic decodes base64 five times as fast as the standard library.
_BASE64 = TypeAdapter(
    bytes, config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", defer_build=True)
)


class _Find(CamelWire):
    files: Annotated[list[Sha256], Field(max_length=MOST_PARTS + 1)]


class _Offer(_Find):
    node: Name
    ticket: Name | None = None


class _Read(CamelWire):
    ticket: Name
    sha256: Sha256
    offset: Natural
    length: Natural
    hash_only: Flag = False


def read(payload: Payload) -> m.WeightsMessage:
    match payload:
        case {"weights": "block", "offset": int(offset), "data": str(text)}:
            try:
                return m.WeightsBlock(offset=offset, data=_BASE64.validate_python(text))
            except ValueError:
                raise BadRequestError("`data` is not base64.") from None
        case {"weights": "read"}:
            return m.ReadWeights(**dict(_Read.from_payload(payload)))
        case {"weights": "find"}:
            return m.FindWeights(files=_Find.from_payload(payload).files)
        case {"weights": "offer"}:
            return m.WeightsOffer(**dict(_Offer.from_payload(payload)))
        case {"weights": "refuse", "reason": str(reason)}:
            return m.RefuseWeights(reason=shorten(reason))
    raise BadRequestError("`weights` names no known message.")


def write(message: m.WeightsMessage) -> Payload:
    match message:
        case m.WeightsBlock():
            text = _BASE64.dump_python(message.data, mode="json")
            return {"weights": "block", "offset": message.offset, "data": text}
        case m.ReadWeights():
            where = {"sha256": message.sha256, "offset": message.offset, "length": message.length}
            hash_only = {"hashOnly": True} if message.hash_only else {}
            return {"weights": "read", "ticket": message.ticket, **where, **hash_only}
        case m.FindWeights():
            return {"weights": "find", "files": message.files}
        case m.WeightsOffer():
            offer = _Offer(node=message.node, files=message.files, ticket=message.ticket)
            return {"weights": "offer", **offer.to_payload()}
        case m.RefuseWeights():
            return {"weights": "refuse", "reason": message.reason}
