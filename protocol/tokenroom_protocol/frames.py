"""A frame is the JSON envelope in which a message travels: a type, a payload and addresses."""

import secrets
import time
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import orjson

from tokenroom_protocol import json_text
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.limits import Limits

Payload = dict[str, Any]

WHOLE_FRAME_BYTES = 1024
"""An encoded frame up to this size travels whole, so no later frame of its line overtakes it."""


class Type(StrEnum):
    """The frame types. Some carry several kinds of message, which `codec.py` tells apart."""

    # The base protocol: all that a plain relay passes on.
    CLUSTER_MODELS_REQUEST = "llm_cluster_models_request"
    CLUSTER_MODELS = "llm_cluster_models"
    CLUSTER_REQUEST = "llm_cluster_request"
    CLUSTER_RESPONSE = "llm_cluster_response"
    MODELS_REQUEST = "llm_models_request"
    MODELS = "llm_models"
    REQUEST = "llm_request"
    RESPONSE = "llm_response"
    PROVISION_MODEL = "llm_provision_model"
    UNLOAD_MODEL = "llm_unload_model"
    REMOVE_MODEL = "llm_remove_model"
    # Extensions, which need our relay.
    CLUSTER_CHUNK = "llm_cluster_chunk"
    CLUSTER_CANCEL = "llm_cluster_cancel"
    CHUNK = "llm_chunk"
    PEER_LEFT = "llm_peer_left"
    PEER_HEARD = "llm_peer_heard"
    MEMBERS = "llm_members"


class Role(StrEnum):
    """Addresses that many peers share."""

    BRIDGES = "bridges"
    BOXES = "boxes"
    CLIENTS = "clients"
    LEGACY = "legacy"  # peers that name no address, such as boxes of the base protocol


ROLES = frozenset(Role)
_TYPES = {kind.value: kind for kind in Type}
_ADDRESS_CHARS = 256


@dataclass(slots=True)
class Frame:
    type: Type
    payload: Payload
    to: str | None = None
    sender: str | None = None
    follows: str | None = None
    """The id of a request whose frames this one must not overtake. It is not sent."""
    member: str | None = None
    """The name of the member who sent it. Only the relay can set it."""

    @property
    def request_id(self) -> str:
        """Empty when the payload has none."""
        request_id: str = self.payload.get("requestId", "")
        return request_id

    @property
    def is_heartbeat(self) -> bool:
        return self.type is Type.MODELS and self.to == Role.BRIDGES

    @property
    def is_request(self) -> bool:
        return self.type is Type.CLUSTER_REQUEST or self.type is Type.REQUEST

    @property
    def is_chunks(self) -> bool:
        return self.type is Type.CHUNK or self.type is Type.CLUSTER_CHUNK

    @property
    def is_weights(self) -> bool:
        return self.type is Type.RESPONSE and "weights" in self.payload

    @property
    def is_about_sleep(self) -> bool:
        return self.type is Type.RESPONSE and "sleep" in self.payload


class JunkFrameError(ValueError):
    """The data is not a frame of this protocol. Receivers drop it."""


class TooDeepError(JunkFrameError):
    """The frame is valid except that it nests too deeply, so its sender can be told."""

    def __init__(self, frame: Frame, refusal: BadRequestError) -> None:
        super().__init__(refusal.message)
        self.frame = frame
        self.refusal = refusal


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(8)}"


def is_address(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= _ADDRESS_CHARS


def check_request_id(request_id: str, limits: Limits) -> None:
    if len(orjson.dumps(request_id)) > limits.request_id_bytes:
        raise BadRequestError(
            f"`requestId` is too long (limit request_id_bytes: {limits.request_id_bytes}).",
            {"param": "requestId"},
        )


def encode(frame: Frame, sender: str | None, limits: Limits) -> bytes:
    envelope: Payload = {
        "type": frame.type,
        "payload": frame.payload,
        "timestamp": time.time_ns() // 1_000_000,
    }
    if sender is not None:
        envelope["from"] = sender
    if frame.to is not None:
        envelope["to"] = frame.to
    if frame.member is not None:
        envelope["fromMember"] = frame.member
    data = orjson.dumps(envelope)
    if len(data) > limits.frame_bytes:
        raise BadRequestError(f"The frame is too large (limit frame_bytes: {limits.frame_bytes}).")
    return data


def decode(data: bytes, limits: Limits) -> Frame:
    try:
        envelope = json_text.parse(data)
    except ValueError as error:
        raise JunkFrameError("not JSON") from error
    if not isinstance(envelope, dict):
        raise JunkFrameError("not an object")
    name, payload = envelope.get("type"), envelope.get("payload")
    if not isinstance(name, str) or name not in _TYPES:
        raise JunkFrameError("unknown type")
    if not isinstance(payload, dict) or not isinstance(payload.get("requestId", ""), str):
        raise JunkFrameError("the payload must be an object and its requestId a string")
    to, sender = envelope.get("to"), envelope.get("from")
    if to is not None and not is_address(to):
        raise JunkFrameError("`to` is not an address")
    if sender is not None and (not is_address(sender) or sender in ROLES):
        raise JunkFrameError("`from` is not one peer's address")
    frame = Frame(_TYPES[name], payload, to, sender)
    if (member := envelope.get("fromMember")) is not None:
        if not is_address(member):
            raise JunkFrameError("`fromMember` is not a name")
        frame.member = member
    try:
        json_text.check_depth(envelope, data, limits.json_depth)
    except BadRequestError as refusal:
        raise TooDeepError(frame, refusal) from None
    return frame
