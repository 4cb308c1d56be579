"""A client hands the bridge the text that it has, and the answer goes on from exactly there."""

import pytest

from tests.support.peers import user
from tests.support.rig import Rig
from tokenroom._pending_request import PendingRequest
from tokenroom_protocol.codec import to_frame, to_message
from tokenroom_protocol.frames import Frame, Type
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.payloads import RawOutcome
from tokenroom_protocol.work.chat import ChatRequest, ChatResult

CAN = {"continues": ["text"]}
LOGPROB = {"token": "It", "logprob": -1.0, "top_logprobs": []}


def rig_with(*boxes, **limits):
    rig = Rig(**limits)
    for box in boxes:
        rig.box(box, **CAN)
    return rig


def resume(rig, *words, **more):
    received = {"content": "".join(words), "chunks": len(words), **more}
    return rig.ask("r", stream=True, resumeFrom=len(words), received=received)


def last_job(rig):
    return rig.dispatches("r")[-1].payload["job"]


def reader(limits=None):
    chat = ChatRequest(messages=user("hi"), stream=True)
    return PendingRequest("r", chat, lambda _: None, limits or Limits())


def report_held(rig, box, attempt=1, **job):
    job |= {"replyTo": "client", "requestId": "r", "attempt": attempt}
    job |= {"deadlineMs": 60_000, "chunkDeadlineMs": 60_000}
    request = {"model": "m", "messages": user("hi"), "stream": True}
    held = {"requestId": "old", "held": {"request": request, "gpu": "0", "job": job}}
    return rig.feed(Frame(Type.RESPONSE, held, "bridge", box))


async def test_a_bridge_that_never_saw_the_first_card_continues_with_the_same_model():
    old, new, request = Rig(), Rig(), reader()
    old.box("a", identity={"layers": 2})
    (dispatch,) = old.feed(
        Frame(Type.CLUSTER_REQUEST, to_frame(request.message()).payload, None, "c")
    )
    chunk = {"requestId": dispatch.request_id, "seq": 0, "content": "It", "model": "m"}
    (sent,) = old.feed(Frame(Type.CHUNK, chunk | {"logprobs": [LOGPROB]}, "bridge", "a"))
    request.take_chunk(*to_message(sent).chunks)

    new.box("other name", models=["n"], **CAN)
    new.box("other weights", identity={"layers": 3}, **CAN)
    new.box("same", identity={"layers": 2}, **CAN)
    (dispatch,) = new.feed(
        Frame(Type.CLUSTER_REQUEST, to_frame(request.message()).payload, None, "c")
    )
    job = dispatch.payload["job"]
    assert (dispatch.to, job["firstSeq"], job["writtenBy"]) == ("same", 1, {"layers": 2})
    assert job["continues"] == {"content": "It", "reasoning": "", "logprobs": [LOGPROB]}
    assert "received" not in dispatch.payload
    new.answer(dispatch, content="It is")
    assert new.response("r")["attempts"] == 2
    assert new.bridge.jobs.held_bytes == 0


def test_text_that_the_bridge_has_is_only_a_resume():
    rig = rig_with("a")
    (dispatch,) = rig.ask("r", stream=True)
    for seq, word in enumerate(["It", " is"]):
        rig.chunk(dispatch, seq, word)
    assert [frame.payload["content"] for frame in resume(rig, "It")] == [" is"]


def test_a_stream_that_waits_for_its_next_card_is_not_taken_for_another_bridges():
    rig = Rig()
    rig.box("a", **CAN)
    rig.chunk(*rig.ask("r", stream=True), 0, "It")
    rig.box("b", slots=1, **CAN)
    rig.kill("a")
    rig.answer(rig.dispatches("r")[-1], errorCode="overloaded")
    rig.ask("r", stream=True, resumeFrom=1)
    rig.wait(1)
    assert (len(rig.dispatches("r")), rig.responses("r")) == (3, [])


@pytest.mark.parametrize("words", [["No"], ["It", " is", " so"]], ids=["other", "more"])
def test_a_run_that_the_client_cannot_follow_is_replaced_at_no_cost(words):
    rig = rig_with("a", attempts=2)
    (dispatch,) = rig.ask("r", stream=True)
    rig.chunk(dispatch, 0, "It")
    resume(rig, *words)
    assert rig.cancels() == [dispatch.request_id]
    assert rig.chunk(dispatch, 1, " late") == []
    rig.answer(rig.dispatches("r")[-1], errorCode="box_offline")
    rig.wait(1)
    assert (last_job(rig)["continues"]["content"], last_job(rig)["attempt"]) == ("".join(words), 3)


def test_a_finished_answer_is_repeated_only_if_it_begins_with_the_clients_text():
    rig = rig_with("a")
    rig.answer(*rig.ask("r", stream=True), content="It is")
    assert [frame.payload["content"] for frame in resume(rig, "It")] == ["It is"]
    (dispatch,) = resume(rig, "No")
    assert dispatch.payload["job"]["continues"]["content"] == "No"


def test_an_older_message_of_the_client_that_comes_late_changes_nothing():
    rig = rig_with("a")
    resume(rig, "It", " is")
    assert resume(rig, "It") == []


def test_an_attempt_that_turns_up_after_the_continuation_began_is_stopped():
    rig = rig_with("a", "b")
    resume(rig, "It")
    report_held(rig, "b")
    assert (rig.cancels(), len(rig.dispatches("r"))) == (["old"], 1)


def test_an_adopted_attempt_that_dies_before_it_catches_up_leaves_the_clients_text():
    rig = rig_with("a", "b")
    (adopted,) = report_held(rig, "a")
    assert resume(rig, "It", " is") == []
    rig.chunk(adopted, 0, "It")
    rig.kill("a")
    assert (last_job(rig)["continues"]["content"], last_job(rig)["firstSeq"]) == ("It is", 2)


def test_an_adopted_attempt_that_the_client_has_left_behind_is_replaced():
    rig = rig_with("a")
    report_held(rig, "a")
    resume(rig, "It", " is", attempt=2)
    assert (rig.cancels(), last_job(rig)["attempt"]) == (["old"], 3)


@pytest.mark.parametrize("limit", [{"attempts": 1}, {"waiting_bytes": 2000}])
def test_the_limits_hold_for_handed_text(limit):
    rig = rig_with("a", **limit)
    resume(rig, "x" * 1000)
    assert rig.response("r")["errorCode"] == "box_offline"


def test_malformed_text_is_refused_by_name():
    rig = rig_with("a")
    resume(rig, "It", attempt="first")
    assert rig.response("r")["param"] == "received.attempt"


async def test_a_client_answers_another_run_once_and_gives_up_on_a_bridge_that_insists():
    runs = []
    for words in (["It", " is"], ["No", " it"]):
        rig = rig_with("a")
        (dispatch,) = rig.ask("r", stream=True)
        runs.append(
            [to_message(*rig.chunk(dispatch, *pair)).chunks[0] for pair in enumerate(words)]
        )
    request = reader()
    request.take_chunk(runs[0][0])
    assert request.take_chunk(runs[1][1]).received.content == "It"
    assert request.take_chunk(runs[1][1]) is None
    answers = [request.take_response(RawOutcome.of(ChatResult(content="No it"))) for _ in range(5)]
    assert [again is not None for again in answers] == [True] * 4 + [False]
    assert request.outcome.result().code == "box_offline"


async def test_text_that_would_not_fit_the_frame_is_left_out():
    rig, request = rig_with("a"), reader(Limits(frame_bytes=100_000))
    (dispatch,) = rig.ask("r", stream=True)
    for seq, fits in enumerate([True, False]):
        request.take_chunk(*to_message(*rig.chunk(dispatch, seq, "x" * 20_000)).chunks)
        assert (request.message().received is not None) == fits
