"""Turns frames into typed messages and back: `to_message` and `to_frame`.

Plain relays pass only eleven frame types, so some types carry several different messages, which
only their fields tell apart. No other module needs to know that.
"""

from typing import Any

from pydantic import Field

from tokenroom_protocol import messages as m
from tokenroom_protocol import sleep_codec, weights_codec
from tokenroom_protocol.commands import CommandType
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.frames import ROLES, Frame, JunkFrameError, Payload, Role, Type, is_address
from tokenroom_protocol.jobs import BridgeStatus, Dispatch, JobInfo, ReceivedText
from tokenroom_protocol.library import KeepLoaded, SignedLibrary, Step
from tokenroom_protocol.payloads import Raw, RawOutcome, RawWork
from tokenroom_protocol.wire import CamelWire, Flag, Natural, Text
from tokenroom_protocol.work.base import Delta

_NO_TERM = -1  # lower than any bridge's, so no box obeys it


class _Resume(CamelWire):
    seq: Natural | None = Field(default=None, alias="resumeFrom")


class _Received(CamelWire):
    received: ReceivedText | None = None


class _HeldJob(CamelWire):
    request: dict[str, Any]
    gpu: Text
    job: JobInfo
    recalled: Flag | None = None


def to_message(frame: Frame) -> m.Message:
    """Return the message in a frame. Raise JunkFrameError if it holds none."""
    try:
        message = _read(frame, frame.payload)
    except BadRequestError as error:
        raise JunkFrameError(error.message) from None
    message.request_id, message.to, message.sender = frame.request_id, frame.to, frame.sender
    message.member = frame.member
    return message


def to_frame(message: m.Message) -> Frame:
    """Return the frame for a message."""
    if isinstance(message, m.Chunks):
        return _write_chunks(message)
    if isinstance(message, m.PeerLeft | m.PeerHeard):
        notice = Type.PEER_LEFT if isinstance(message, m.PeerLeft) else Type.PEER_HEARD
        return Frame(notice, {"address": message.address}, message.to)
    kind, payload = _write(message)
    follows = message.follows if isinstance(message, m.DropAttempt | m.BridgeHeartbeat) else None
    payload = payload | {"requestId": message.request_id}
    return Frame(kind, payload, message.to, message.sender, follows)


def _read(frame: Frame, payload: Payload) -> m.Message:  # noqa: C901 (one case for each message)
    match frame.type:
        case Type.CHUNK | Type.CLUSTER_CHUNK if "progress" in payload:
            return m.BoxProgress() if frame.type is Type.CHUNK else m.ClusterProgress()
        case Type.CHUNK:
            return m.BoxChunks(chunks=_read_chunks(payload))
        case Type.CLUSTER_CHUNK:
            return m.ClusterChunks(chunks=_read_chunks(payload))

        case Type.CLUSTER_REQUEST if "copyFor" in payload and frame.to not in (None, *ROLES):
            client = payload["copyFor"] if is_address(payload["copyFor"]) else None
            member = payload["forMember"] if is_address(payload.get("forMember")) else None
            return m.RequestCopy(client=client, work=RawWork(payload), for_member=member)
        case Type.CLUSTER_REQUEST:
            return _read_request(frame, m.ClusterRequest(work=RawWork(payload)))
        case Type.REQUEST:
            request = m.BoxRequest(work=RawWork(payload), target=_read_target(payload))
            return _read_request(frame, request)
        case Type.CLUSTER_CANCEL:
            return m.ClusterCancel()

        case Type.CLUSTER_RESPONSE:
            return m.ClusterResponse(outcome=RawOutcome(payload))
        case Type.RESPONSE if "weights" in payload and frame.to and frame.sender:
            return weights_codec.read(payload)
        case Type.RESPONSE if "sleep" in payload and frame.to and frame.sender:
            return sleep_codec.read(payload)
        case Type.RESPONSE if "cancel" in payload and frame.to is not None:
            return m.DropAttempt(term=_read_term(payload))
        case Type.RESPONSE if "held" in payload and frame.sender is not None:
            if payload["held"] is None:
                return m.EndOfJobs()
            held = _HeldJob.from_payload(payload["held"])
            work, recalled = RawWork(held.request), bool(held.recalled)
            return m.HeldJob(work=work, gpu=held.gpu, job=held.job, recalled=recalled)
        case Type.RESPONSE:
            return m.BoxResponse(outcome=RawOutcome(payload))

        case Type.CLUSTER_MODELS_REQUEST:
            own = payload if frame.sender else {}
            keep = KeepLoaded.from_payload(own["keepLoaded"]) if "keepLoaded" in own else None
            wake = own["wake"] if isinstance(own.get("wake"), str) else None
            return m.ListModels(with_overview=own.get("detail") is True, keep=keep, wake=wake)
        case Type.CLUSTER_MODELS if frame.to == Role.BRIDGES and frame.sender is not None:
            return m.BridgeHeartbeat(status=BridgeStatus.from_payload(payload.get("bridge", {})))
        case Type.CLUSTER_MODELS if frame.to == Role.CLIENTS:
            return m.BridgeAnnouncement(listing=Raw(payload))
        case Type.CLUSTER_MODELS:
            return m.ModelsReply(listing=Raw(payload))

        case Type.MODELS_REQUEST if isinstance(payload.get("refusal"), str) and frame.to:
            return m.RefuseBox(reason=payload["refusal"], resets_term="resetTerm" in payload)
        case Type.MODELS_REQUEST if "library" in payload and frame.to and frame.sender:
            if payload["library"] is None:
                return m.AskLibrary()
            return m.LibraryCopy(library=SignedLibrary.from_payload(payload["library"]))
        case Type.MODELS_REQUEST if "step" in payload and frame.to and frame.sender:
            return m.LibraryStep(step=Step.from_payload(payload["step"]))
        case Type.MODELS_REQUEST if is_address(payload.get("recallFor")) and frame.sender:
            return m.RecallJob(client=payload["recallFor"])
        case Type.MODELS_REQUEST if "term" in payload and frame.sender is not None:
            return m.ListJobs(term=_read_term(payload))
        case Type.MODELS_REQUEST:
            return m.ListCards(with_detail=payload.get("detail") is True)
        case Type.MODELS:
            return m.CardsReply(instance_id=str(payload.get("instanceId")), report=Raw(payload))

        case Type.MEMBERS if "ok" in payload:
            return m.MembersReply(outcome=RawOutcome(payload))
        case Type.MEMBERS:
            return m.AskMembers(change=Raw(payload["change"]) if "change" in payload else None)
        case Type.PEER_LEFT:
            return m.PeerLeft(address=str(payload.get("address")))
        case Type.PEER_HEARD:
            return m.PeerHeard(address=str(payload.get("address")))
        case Type.PROVISION_MODEL | Type.UNLOAD_MODEL | Type.REMOVE_MODEL:
            kind, target = CommandType(frame.type), _read_target(payload)
            return m.OperatorCommand(type=kind, target=target, signed=Raw(payload))


def _write(message: m.Message) -> tuple[Type, Payload]:  # noqa: C901 (one case for each message)
    match message:
        case m.ClusterRequest():
            payload = _write_request(message, requester=message.requester)
            if message.received:
                payload["received"] = message.received.to_payload()
            return Type.CLUSTER_REQUEST, payload
        case m.BoxRequest():
            payload = _write_request(message, targetInstance=message.target)
            return Type.REQUEST, payload | message.dispatch.to_payload()
        case m.RequestCopy():
            origin = {"copyFor": message.client or "", "requester": message.requester or ""}
            origin |= {"forMember": message.for_member} if message.for_member else {}
            return Type.CLUSTER_REQUEST, message.work.fields | origin
        case m.ClusterCancel():
            return Type.CLUSTER_CANCEL, {}
        case m.BoxProgress():
            return Type.CHUNK, {"progress": True}
        case m.ClusterProgress():
            return Type.CLUSTER_CHUNK, {"progress": True}

        case m.ClusterResponse():
            # In the base protocol, an answer without tool calls lacks the field.
            payload = message.outcome.fields.copy()
            if payload.get("tool_calls") == []:
                del payload["tool_calls"]
            return Type.CLUSTER_RESPONSE, payload
        case m.BoxResponse():
            return Type.RESPONSE, message.outcome.fields
        case m.DropAttempt():
            return Type.RESPONSE, {"cancel": True, "term": message.term}
        case m.HeldJob():
            work, recalled = message.work.fields, message.recalled or None
            held = _HeldJob(request=work, gpu=message.gpu, job=message.job, recalled=recalled)
            return Type.RESPONSE, {"held": held.to_payload()}
        case m.EndOfJobs():
            return Type.RESPONSE, {"held": None}

        case m.ListModels():
            keep = {"keepLoaded": message.keep.to_payload()} if message.keep else {}
            wake = {"wake": message.wake} if message.wake else {}
            return Type.CLUSTER_MODELS_REQUEST, {"detail": message.with_overview, **keep, **wake}
        case m.ModelsReply():
            return Type.CLUSTER_MODELS, message.listing.fields
        case m.BridgeHeartbeat():
            return Type.CLUSTER_MODELS, {"models": [], "bridge": message.status.to_payload()}

        case m.RefuseBox():
            reset = {"resetTerm": True} if message.resets_term else {}
            return Type.MODELS_REQUEST, {"refusal": message.reason, **reset}
        case m.AskLibrary():
            return Type.MODELS_REQUEST, {"library": None}
        case m.LibraryCopy():
            return Type.MODELS_REQUEST, {"library": message.library.to_payload()}
        case m.LibraryStep():
            return Type.MODELS_REQUEST, {"step": message.step.to_payload()}
        case m.ListJobs():
            return Type.MODELS_REQUEST, {"term": message.term}
        case m.RecallJob():
            return Type.MODELS_REQUEST, {"recallFor": message.client}
        case m.ListCards():
            return Type.MODELS_REQUEST, {"detail": True} if message.with_detail else {}
        case m.CardsReply():
            return Type.MODELS, message.report.fields

        case m.AskMembers():
            return Type.MEMBERS, {"change": message.change.fields} if message.change else {}
        case m.MembersReply():
            return Type.MEMBERS, message.outcome.fields
        case m.OperatorCommand():
            return Type(message.type), message.signed.fields | {"targetInstance": message.target}
    if isinstance(message, m.WeightsMessage):
        return Type.RESPONSE, weights_codec.write(message)
    if isinstance(message, m.SleepMessage):
        return Type.RESPONSE, sleep_codec.write(message)
    raise TypeError(f"{type(message).__name__} is only a base class of messages.")


def _read_request(frame: Frame, request: m.Request) -> m.Request:
    payload = frame.payload
    try:
        if isinstance(request, m.ClusterRequest) and "requestId" not in payload:
            raise BadRequestError("`requestId` is missing.", {"param": "requestId"})
        # A program of the base protocol has no address, and may use our field names differently.
        if frame.sender is not None:
            request.takes_batches = payload.get("batches") is True
            request.takes_progress = payload.get("progress") is True
            if isinstance(request, m.BoxRequest):
                request.dispatch = Dispatch.from_payload(payload)
        request.resume_from = seq = payload.get("resumeFrom")
        if seq is not None and (type(seq) is not int or seq):  # 0 is usual, and plainly valid
            request.resume_from = _Resume.from_payload(payload).seq
            if isinstance(request, m.ClusterRequest) and frame.sender is not None:
                request.received = _Received.from_payload(payload).received
    except BadRequestError as error:
        request.error = error
    return request


def _write_request(request: m.Request, **more: str | None) -> Payload:
    fields = {
        "resumeFrom": request.resume_from,
        "batches": request.takes_batches or None,
        "progress": request.takes_progress or None,
        **more,
    }
    return request.work.fields | {
        name: value for name, value in fields.items() if value is not None
    }


def _read_chunks(payload: Payload) -> list[m.Chunk]:
    entries = [payload] if "requestId" in payload else payload.get("batch")
    return [
        m.Chunk(
            request_id,
            seq,
            Delta.from_payload(entry),
            entry.get("attempt"),
            entry.get("after"),
            entry.get("writtenBy"),
        )
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict)
        and isinstance(request_id := entry.get("requestId"), str)
        and isinstance(seq := entry.get("seq"), int)
    ]


def _write_chunks(message: m.Chunks) -> Frame:
    entries = []
    for chunk in message.chunks:
        entry = chunk.delta.to_payload()
        entry["requestId"], entry["seq"] = chunk.request_id, chunk.seq
        if chunk.checksum_before is not None:
            entry["attempt"], entry["after"] = chunk.attempt, chunk.checksum_before
            if chunk.written_by:
                entry["writtenBy"] = chunk.written_by
        entries.append(entry)
    kind = Type.CHUNK if isinstance(message, m.BoxChunks) else Type.CLUSTER_CHUNK
    payload = entries[0] if len(entries) == 1 else {"batch": entries}
    return Frame(kind, payload, message.to, message.sender)


def _read_target(payload: Payload) -> str | None:
    return str(target) if (target := payload.get("targetInstance")) else None


def _read_term(payload: Payload) -> int:
    term = payload.get("term")
    return term if isinstance(term, int) and term < 2**52 else _NO_TERM
