import pytest

from tests.support.peers import user
from tests.support.rig import Rig
from tokenroom_bridge.events import Tick
from tokenroom_protocol.frames import Frame, Type
from tokenroom_protocol.interfaces import LinkDown, LinkUp


def rig_with(*addresses, slots=0, **limits):
    rig = Rig(**limits)
    for address in addresses:
        rig.box(address, slots=slots)
    return rig


def test_the_list_has_each_loaded_model_once_with_its_smallest_known_context():
    rig = Rig()
    rig.box("a", ["m", "n"], ctx=800, gpuName="RTX")
    rig.box("b", ["m"], ctx=400, state="restarting")
    rig.box("c", ["m"], ctx=0)
    rig.box("d", ["new"], state="loading")
    m, n = rig.models()
    assert (m["model"], m["ctx"], m["available"], len(m["cards"])) == ("m", 400, 2, 3)
    card = {"node": "a", "instanceId": "llm@a", "gpu": "1", "gpuName": "RTX", "state": "ready"}
    assert n == {"model": "n", "ctx": 800, "available": 1, "cards": [card]}


def test_the_overview_names_a_few_gone_boxes_until_they_return_or_an_hour_has_passed():
    def gone():
        asking = {"requestId": "o", "detail": True}
        rig.feed(Frame(Type.CLUSTER_MODELS_REQUEST, asking, sender="client"))
        return [box["node"] for box in rig.of(Type.CLUSTER_MODELS)[-1].payload["overview"]["gone"]]

    nodes = [f"b{n}" for n in range(40)]
    rig = rig_with(*nodes)
    for node in nodes:
        rig.kill(node)
    rig.box("b39")
    assert gone() == nodes[8:39]
    rig.wait(3601)
    assert gone() == []


def test_a_new_bridge_hears_the_boxes_before_it_answers():
    rig = Rig(settle=False)
    assert {frame.to for frame in rig.of(Type.MODELS_REQUEST)} == {"boxes", "legacy"}
    assert rig.ask("r") == []
    assert rig.feed(Frame(Type.CLUSTER_MODELS_REQUEST, {"requestId": "early"})) == []
    rig.box("a")
    rig.wait(1)
    assert rig.dispatches("r")[0].payload["model"] == "m"
    assert rig.of(Type.CLUSTER_MODELS)[-1].payload["models"][0]["model"] == "m"


def test_a_request_goes_to_the_card_with_the_fewest_in_flight():
    rig = rig_with("a", "b")
    for name in "1234":
        rig.ask(name)
    assert [frame.to for frame in rig.of(Type.REQUEST)] == ["a", "b", "a", "b"]
    rig.answer(rig.dispatches("2")[0])
    rig.answer(rig.dispatches("4")[0])
    assert [rig.ask(name)[0].payload["targetInstance"] for name in "56"] == ["llm@b", "llm@b"]


def test_a_job_holds_what_another_bridge_would_need():
    rig = rig_with("a", slots=1)
    (first,) = rig.ask("first")
    rig.ask("r")
    rig.wait(10)
    rig.answer(first)
    assert rig.dispatches("r")[0].payload["job"] == {
        "replyTo": "client",
        "requestId": "r",
        "requester": "",
        "attempt": 1,
        "firstSeq": 0,
        "deadlineMs": 590_000,
        "chunkDeadlineMs": 600_000,
    }
    rig.answer(rig.dispatches("r")[0], firstTokenMs=5)
    assert (rig.response("r")["queueMs"], rig.response("r")["firstTokenMs"]) == (10_000, 10_005)


def test_model_errors_say_what_is_loaded():
    rig = Rig()
    rig.ask("nothing loaded")
    rig.box("a", ["m", "n"])
    rig.ask("unknown", model="x")
    rig.ask("ambiguous")
    assert rig.response("nothing loaded")["errorCode"] == "model_unavailable"
    assert rig.response("nothing loaded")["available"] == []
    assert rig.response("unknown")["errorCode"] == "model_unavailable"
    assert rig.response("unknown")["available"] == ["m", "n"]
    assert rig.response("ambiguous")["errorCode"] == "bad_request"


@pytest.mark.parametrize("code", ["model_error", "context_exceeded", "bad_request"])
def test_an_error_of_the_request_is_passed_on_whole_and_not_retried(code):
    rig = rig_with("a", "b")
    rig.answer(rig.ask("r")[0], errorCode=code, error="why", promptTokens=9, ctx=4)
    expected = {"ok": False, "errorCode": code, "error": "why", "promptTokens": 9, "ctx": 4}
    assert rig.response("r") == expected | {"requestId": "r"}
    assert len(rig.dispatches("r")) == 1


def test_a_killed_box_fails_over_at_once_and_its_late_answer_is_ignored():
    rig = rig_with("a", "b")
    (first,) = rig.ask("r")
    rig.kill("a")
    second = rig.dispatches("r")[1]
    rig.answer(first, content="late")
    rig.answer(second, content="good")
    response = rig.response("r")
    assert (response["content"], response["node"], response["attempts"]) == ("good", "b", 2)


@pytest.mark.parametrize("silence_s", [2, 4])
def test_a_job_leaves_a_silent_box_at_the_latest_after_the_limit(silence_s):
    rig = rig_with("a", "b", box_silence_s=silence_s, box_suspect_s=60)
    rig.ask("r")
    rig.freeze("a")
    rig.wait(silence_s - 0.25)
    assert len(rig.dispatches("r")) == 1
    rig.wait(0.5)  # one more tick shows that the other box lives
    assert rig.dispatches("r")[1].to == "b"


def test_boxes_are_not_blamed_while_the_bridge_cannot_hear():
    rig = rig_with("a")
    rig.wait(60, hearing=False)
    rig.feed(LinkDown("gone"))
    rig.freeze("a")
    rig.wait(60)
    rig.feed(LinkUp(extensions=True))
    rig.now += 60  # the bridge itself was frozen
    rig.feed(Tick())
    assert rig.models()[0]["available"] == 1


def test_without_another_card_a_job_waits_the_grace_time_for_its_box():
    rig = rig_with("a", slots=1, box_grace_s=7)
    rig.ask("running")
    rig.ask("queued")
    rig.kill("a")
    rig.ask("late", model="m")
    rig.wait(6.75)
    assert rig.of(Type.CLUSTER_RESPONSE) == []
    rig.wait(0.25)
    codes = [rig.response(name)["errorCode"] for name in ("running", "queued", "late")]
    assert codes == ["box_offline", "box_offline", "model_unavailable"]


def test_a_box_that_returns_in_time_goes_on_from_the_next_chunk():
    rig = rig_with("a")
    (dispatch,) = rig.ask("r", stream=True)
    rig.chunk(dispatch, 0)
    rig.kill("a")
    rig.wait(5)
    (again,) = rig.box("a", agent={"connection": 2})
    assert (again.request_id, again.payload["resumeFrom"]) == (dispatch.request_id, 1)
    rig.answer(dispatch)
    assert rig.response("r")["attempts"] == 1


def test_a_restarted_box_takes_over_its_former_self():
    rig = rig_with("a")
    rig.ask("r")
    rig.kill("a")
    rig.answer(rig.box("a2", node="a")[-1])
    assert rig.response("r")["attempts"] == 2


def test_a_stream_that_has_begun_never_gets_a_second_answer():
    rig = rig_with("a", "b")
    rig.chunk(rig.ask("r", stream=True)[0], 0)
    rig.kill("a")
    rig.wait(10)
    assert rig.response("r")["errorCode"] == "box_offline"
    assert len(rig.dispatches("r")) == 1


@pytest.mark.parametrize("attempts", [1, 3])
def test_attempts_are_limited(attempts):
    rig = rig_with(*"abcd", attempts=attempts)
    rig.ask("r")
    for _ in range(attempts):
        rig.answer(rig.dispatches("r")[-1], errorCode="box_offline", error="Crashed.")
    assert f"attempts: {attempts}" in rig.response("r")["error"]
    assert len({frame.to for frame in rig.dispatches("r")}) == attempts


def test_a_refusal_costs_no_attempt_and_the_request_waits_for_the_restart():
    rig = rig_with("a")
    rig.answer(rig.ask("r")[0], errorCode="model_not_loaded")
    rig.box("a", state="restarting")
    rig.wait(60)
    rig.answer(rig.box("a")[0])
    assert rig.response("r")["attempts"] == 1


def test_a_failed_card_leaves_nothing_waiting():
    rig = Rig()
    rig.box("a", state="restarting")
    rig.ask("r")
    rig.box("a", state="failed")
    assert rig.response("r")["errorCode"] == "model_unavailable"


def test_the_deadline_includes_waiting_and_counts_from_the_last_chunk():
    rig = rig_with("a", slots=1, deadline_s=10)
    (dispatch,) = rig.ask("streaming", stream=True)
    rig.ask("waiting")
    rig.wait(9)
    rig.chunk(dispatch, 0)
    rig.wait(9)
    assert rig.response("waiting")["errorCode"] == "timeout"
    assert rig.responses("streaming") == []
    rig.wait(1)
    assert rig.response("streaming")["errorCode"] == "timeout"
    assert rig.cancels() == [dispatch.request_id]


def test_only_its_sender_can_cancel_a_request_and_that_frees_the_slot():
    rig = rig_with("a", slots=1)
    rig.ask("r")
    rig.ask("next")
    rig.cancel("r", sender="someone else")
    assert rig.responses("r") == []
    rig.cancel("r")
    assert rig.response("r")["errorCode"] == "cancelled"
    assert len(rig.cancels()) == len(rig.dispatches("next")) == 1


def test_a_dropped_requester_keeps_its_jobs_for_a_while():
    rig = rig_with("a", resume_s=20)
    for sender in ("gone", "back", None):
        rig.ask(str(sender), sender)
    rig.kill("gone")
    rig.kill("back")
    rig.wait(19.75)
    rig.ask("back", "back", resumeFrom=0)
    assert rig.of(Type.CLUSTER_RESPONSE) == []
    rig.wait(60)
    assert [frame.request_id for frame in rig.of(Type.CLUSTER_RESPONSE)] == ["gone"]
    assert rig.response("gone")["errorCode"] == "cancelled"


def test_resuming_replays_a_running_or_finished_job_and_a_reused_id_is_new():
    rig = rig_with("a")
    (dispatch,) = rig.ask("r", stream=True)
    chunks = [rig.chunk(dispatch, seq)[0] for seq in range(3)]
    assert rig.ask("r", resumeFrom=1) == chunks[1:]
    (response,) = rig.answer(dispatch)
    assert rig.ask("r", resumeFrom=2) == [chunks[2], response]
    assert rig.ask("r", "other", resumeFrom=2)[0].payload["errorCode"] == "box_offline"
    assert rig.ask("r")[0].request_id != dispatch.request_id


def test_a_gap_in_the_chunks_is_asked_for_once_and_never_passed_on():
    rig = rig_with("a")
    (dispatch,) = rig.ask("r", stream=True)
    assert rig.chunk(dispatch, 1)[0].payload["resumeFrom"] == 0
    assert rig.chunk(dispatch, 2) == []
    for seq in (0, 0, 1, 2):
        rig.chunk(dispatch, seq)
    assert [frame.payload["seq"] for frame in rig.of(Type.CLUSTER_CHUNK)] == [0, 1, 2]


@pytest.mark.parametrize("limit", [{"waiting_per_model": 1}, {"waiting_bytes": 2500}])
def test_a_full_queue_names_its_limit_in_a_code_that_the_sender_knows(limit):
    rig = rig_with("a", slots=1, **limit)
    for name in ("running", "waiting", "ours"):
        rig.ask(name)
    rig.ask("theirs", sender=None)
    assert rig.responses("waiting") == []
    assert rig.response("ours")["errorCode"] == "overloaded"
    assert rig.response("theirs")["errorCode"] == "timeout"
    assert next(iter(limit)) in rig.response("theirs")["error"]


def test_a_request_must_leave_room_for_its_envelopes():
    rig = rig_with("a", frame_bytes=10_000, envelope_bytes=2000, request_id_bytes=100)
    rig.ask("fits", messages=user("x" * 7800))
    rig.ask("large", messages=user("x" * 8000))
    rig.ask("i" * 101)
    assert len(rig.dispatches("fits")) == 1
    assert "envelope_bytes" in rig.response("large")["error"]
    assert "request_id_bytes" in rig.response("i" * 101)["error"]


def test_large_requests_never_fill_a_boxs_backlog_at_the_relay():
    rig = rig_with("a", frame_bytes=200_000, backlog_bytes=500_000)
    for name in "123":
        rig.ask(name, messages=user("x" * 100_000))
    assert len(rig.of(Type.REQUEST)) == 2
    rig.answer(rig.dispatches("1")[0])
    assert len(rig.dispatches("3")) == 1


def test_the_later_of_two_boxes_with_one_name_is_told_and_waits():
    rig = rig_with("a")
    (told,) = rig.box("twin", ["n"], node="a")
    assert told.to == "twin"
    assert "--node" in told.payload["refusal"]
    assert [entry["model"] for entry in rig.models()] == ["m"]
    rig.kill("a")
    rig.wait(1)
    assert [entry["model"] for entry in rig.models()] == ["n"]


def test_a_box_of_another_release_works_or_is_told_why_not():
    rig = Rig()
    assert rig.box("newer", agent={"version": 7, "oldestVersion": 1}, novelty=True) == []
    (told,) = rig.box("too new", agent={"version": 7, "oldestVersion": 5})
    assert "Upgrade tokenroom on the bridge" in told.payload["refusal"]
    assert rig.models()[0]["available"] == 1


def test_boxes_of_the_base_protocol_are_looked_for_and_then_polled():
    rig = Rig(legacy_poll_s=3)
    rig.sent.clear()
    rig.wait(6)
    assert len(rig.of(Type.MODELS_REQUEST)) == 2
    rig.feed(Frame(Type.MODELS, {"instanceId": "llm@old", "node": "old", "models": []}))
    rig.wait(3)
    assert len(rig.of(Type.MODELS_REQUEST)) == 5


def test_a_new_bridge_waits_for_boxes_that_are_still_redialling():
    rig = Rig(settle=False)
    rig.ask("named", model="m")
    rig.ask("unnamed")
    rig.wait(3.75)
    rig.box("a")
    assert len(rig.of(Type.REQUEST)) == 2


def test_absurd_numbers_from_a_box_are_an_error_and_not_a_lost_request():
    rig = rig_with("a")
    rig.answer(rig.ask("r")[0], usage={"prompt_tokens": "9" * 30})
    assert rig.response("r")["errorCode"] == "model_error"


def test_suspects_that_crashed_together_are_tried_apart_before_one_is_blamed():
    rig = rig_with("a")
    for name in ("poison", "innocent"):
        rig.ask(name, messages=user(name))
    for _ in range(2):
        for name in ("innocent", "poison"):
            rig.answer(rig.dispatches(name)[-1], errorCode="box_offline", suspect=True)
        rig.wait(3)
    assert len(rig.of(Type.REQUEST)) == 5
    rig.answer(rig.dispatches("poison")[-1], errorCode="box_offline", suspect=True)
    rig.wait(3)
    rig.answer(rig.dispatches("innocent")[-1])
    assert (rig.response("poison")["errorCode"], rig.response("innocent")["ok"]) == (
        "model_error",
        True,
    )


@pytest.mark.parametrize(
    ("boxes", "attempts", "hangs"),
    [
        ("abcd", 5, [False, False]),
        ("abcd", 5, [True, False]),
        ("abcd", 5, [False, True, True]),
        ("abcd", 3, [True, True, False]),
        ("abcd", 2, [True, True]),
        ("a", 5, [True, True]),
    ],
)
def test_a_request_is_blamed_for_a_second_engine_that_dies_or_a_third_that_hangs(
    boxes, attempts, hangs
):
    rig = rig_with(*boxes, attempts=attempts)
    rig.ask("r")
    for tries, hung in enumerate(hangs, 1):
        assert len(rig.dispatches("r")) == tries
        rig.answer(rig.dispatches("r")[-1], errorCode="box_offline", suspect=True, hung=hung)
        rig.wait(3)
    assert "quarantine_s" in rig.response("r")["error"]


def test_the_overview_tells_of_load_queue_and_tries_but_no_text():
    rig = rig_with("a", "b", slots=1)
    rig.ask("moved", messages=user("a secret"))
    rig.wait(1)
    rig.kill("a")
    rig.wait(2)
    rig.answer(rig.dispatches("moved")[1], content="a secret", usage={"completion_tokens": 9})
    for name, model in [("lost", "x"), ("running", "m"), ("waiting", "m")]:
        rig.ask(name, model=model)
    asking = Frame(Type.CLUSTER_MODELS_REQUEST, {"requestId": "o", "detail": True}, sender="c")
    overview = rig.feed(asking)[0].payload["overview"]
    assert "secret" not in str(overview)
    loads = [(box["node"], box["online"], box["cards"][0]["running"]) for box in overview["boxes"]]
    assert loads == [("a", False, 0), ("b", True, 1)]
    assert (overview["waiting"], overview["failovers"]) == ({"m": 1}, 1)
    assert overview["outcomes"] == {"ok": 1, "model_unavailable": 1}
    moved = overview["recent"][1]
    assert (moved["elapsedMs"], moved["completionTokens"]) == (3000, 9)
    tries = [(t["node"], t["outcome"], t["ms"]) for t in moved["tries"]]
    assert tries == [("a", "box_offline", 1000), ("b", "ok", 2000)]


def test_a_failed_attempt_is_no_queue_time_and_its_first_token_counts():
    rig = Rig()
    for box in "ab":
        rig.box(box, continues=["text"])
    (first,) = rig.ask("r", stream=True)
    rig.wait(1)
    rig.chunk(first, 0)
    rig.wait(2)
    rig.kill("a")
    rig.answer(rig.dispatches("r")[1], firstTokenMs=5)
    assert (rig.response("r")["queueMs"], rig.response("r")["firstTokenMs"]) == (0, 1000)
