"""Each message class has one form on the wire, and comes back from it as the same class."""

import pytest

from tokenroom_protocol import messages as m
from tokenroom_protocol.codec import to_frame, to_message
from tokenroom_protocol.frames import Frame, JunkFrameError, Type

JOB = {"requestId": "r", "attempt": 1, "deadlineMs": 5, "chunkDeadlineMs": 9, "firstSeq": 0}
CHAT = {"messages": [{"role": "user", "content": "hi"}]}
CHUNK = {"requestId": "r", "seq": 0, "content": "x"}
STATUS = {"active": True, "term": 1, "done": [], "lacks": []}
STEP = {"id": "s", "term": 1, "digest": "d", "action": "fetch", "model": "m", "evict": []}
SHA256 = "0" * 64
RANGE = {"sha256": SHA256, "offset": 3, "length": 2, "hashOnly": True}
TEXT = {"content": "It is", "reasoning": "", "chunks": 2, "attempt": 1, "writtenBy": {"layers": 2}}
SLEEPER = {"id": "0" * 32, "node": "a", "cards": [], "loadable": [], "paused": []}
FORMS = [
    (m.ClusterRequest, Type.CLUSTER_REQUEST, "bridges", CHAT | {"resumeFrom": 2, "batches": True}),
    (m.ClusterRequest, Type.CLUSTER_REQUEST, "bridges", CHAT | {"resumeFrom": 2, "received": TEXT}),
    (m.RequestCopy, Type.CLUSTER_REQUEST, "b", CHAT | {"copyFor": "c", "requester": ""}),
    (m.ClusterChunks, Type.CLUSTER_CHUNK, "b", CHUNK | {"attempt": 1, "after": 0}),
    (m.ClusterProgress, Type.CLUSTER_CHUNK, "b", {"progress": True}),
    (m.ClusterResponse, Type.CLUSTER_RESPONSE, "b", {"ok": True, "content": ""}),
    (m.ClusterCancel, Type.CLUSTER_CANCEL, "bridges", {}),
    (m.ListModels, Type.CLUSTER_MODELS_REQUEST, "bridges", {"detail": True}),
    (m.ModelsReply, Type.CLUSTER_MODELS, "b", {"models": []}),
    (m.BridgeAnnouncement, Type.CLUSTER_MODELS, "clients", {"models": []}),
    (m.BridgeHeartbeat, Type.CLUSTER_MODELS, "bridges", {"models": [], "bridge": STATUS}),
    (m.BoxRequest, Type.REQUEST, "b", CHAT | {"targetInstance": "t", "job": JOB, "term": 3}),
    (m.BoxChunks, Type.CHUNK, "b", CHUNK),
    (m.BoxProgress, Type.CHUNK, "b", {"progress": True}),
    (m.BoxResponse, Type.RESPONSE, "b", {"ok": False, "errorCode": "timeout"}),
    (m.DropAttempt, Type.RESPONSE, "b", {"cancel": True, "term": 3}),
    (m.HeldJob, Type.RESPONSE, "b", {"held": {"request": CHAT, "gpu": "0", "job": JOB}}),
    (m.EndOfJobs, Type.RESPONSE, "b", {"held": None}),
    (m.ListCards, Type.MODELS_REQUEST, None, {"detail": True}),
    (m.ListJobs, Type.MODELS_REQUEST, "boxes", {"term": 3}),
    (m.RecallJob, Type.MODELS_REQUEST, "boxes", {"recallFor": "c"}),
    (m.AskLibrary, Type.MODELS_REQUEST, "b", {"library": None}),
    (m.LibraryCopy, Type.MODELS_REQUEST, "b", {"library": {"document": "{}", "signature": "s"}}),
    (m.LibraryStep, Type.MODELS_REQUEST, "b", {"step": STEP}),
    (m.RefuseBox, Type.MODELS_REQUEST, "b", {"refusal": "no"}),
    (m.CardsReply, Type.MODELS, "bridges", {"instanceId": "llm@a", "node": "a"}),
    (m.FindWeights, Type.RESPONSE, "boxes", {"weights": "find", "files": [SHA256]}),
    (m.WeightsOffer, Type.RESPONSE, "b", {"weights": "offer", "files": [], "node": "a"}),
    (m.ReadWeights, Type.RESPONSE, "b", {"weights": "read", "ticket": "t"} | RANGE),
    (m.WeightsBlock, Type.RESPONSE, "b", {"weights": "block", "offset": 3, "data": "aGk="}),
    (m.RefuseWeights, Type.RESPONSE, "b", {"weights": "refuse", "reason": "no"}),
    (m.AnnounceSleep, Type.RESPONSE, "boxes", {"sleep": "announce", "sleeper": SLEEPER}),
    (m.WakeOffer, Type.RESPONSE, "b", {"sleep": "offer", "keeps": ["a"], "isSameMachine": False}),
    (m.KeptSleepers, Type.RESPONSE, "bridges", {"sleep": "kept", "ids": {"a": SLEEPER["id"]}}),
    (m.SleeperOrder, Type.RESPONSE, "b", {"sleep": "wake"}),
    (m.ListModels, Type.CLUSTER_MODELS_REQUEST, "bridges", {"detail": True, "wake": "a"}),
    (m.AskMembers, Type.MEMBERS, None, {"change": {"change": "{}", "signature": "s"}}),
    (m.MembersReply, Type.MEMBERS, "b", {"ok": True, "members": []}),
    (m.OperatorCommand, Type.UNLOAD_MODEL, "b", {"command": "{}", "targetInstance": "t"}),
]


@pytest.mark.parametrize(("kind", "wire_type", "to", "fields"), FORMS)
def test_a_frame_becomes_its_message_and_the_same_frame_again(kind, wire_type, to, fields):
    frame = Frame(wire_type, {"requestId": "r"} | fields, to, "a")
    assert type(to_message(frame)) is kind
    assert to_frame(to_message(frame)) == frame


def test_every_message_class_has_a_form():
    classes = {c for c in vars(m).values() if isinstance(c, type) and issubclass(c, m.Message)}
    bases = {m.Message, m.Request, m.Chunks, m.Progress, m.Response}
    assert classes - bases == {form[0] for form in FORMS} | {m.PeerLeft, m.PeerHeard}


def test_a_program_without_an_address_may_use_our_field_names():
    fields = CHAT | {"requestId": "r", "job": "mine", "gpu": 7, "batches": True}
    request = to_message(Frame(Type.REQUEST, fields))
    assert (request.error, request.dispatch.job, request.takes_batches) == (None, None, False)
    assert to_message(Frame(Type.REQUEST, fields, sender="a")).error.param == "gpu"


@pytest.mark.parametrize(
    ("wire_type", "fields"),
    [
        (Type.RESPONSE, {"held": 5}),
        (Type.CLUSTER_MODELS, {"bridge": []}),
        (Type.RESPONSE, {"weights": "block", "offset": 0, "data": "a"}),
        (Type.RESPONSE, {"weights": "read", "ticket": "t"} | RANGE | {"offset": -1}),
        (Type.RESPONSE, {"weights": []}),
    ],
)
def test_a_malformed_message_between_our_roles_is_junk(wire_type, fields):
    with pytest.raises(JunkFrameError):
        to_message(Frame(wire_type, fields, "bridges", "a"))
