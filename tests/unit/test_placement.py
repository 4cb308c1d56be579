"""Whose turn it is, which card gets a request, and when it has to wait."""

import pytest

from tests.support.peers import user
from tests.support.rig import Rig
from tokenroom_bridge.placement.prefix_cache import PrefixCache
from tokenroom_protocol.frames import Frame, Type

POLICIES = ["least-in-flight", "earliest-finish"]


def started(rig):
    return [frame.payload["job"]["requestId"] for frame in rig.of(Type.REQUEST)]


def finish(rig, request_id, **fields):
    rig.answer(rig.dispatches(request_id)[-1], **fields)


def place(rig, request_id, **fields):
    """The box that gets it at once, if any."""
    return next((frame.to for frame in rig.ask(request_id, **fields)), None)


def measured(policy, slots=2, **slowness):
    """Each card reads 1,000 and writes 100 tokens a second, divided by its slowness."""
    rig = Rig(policy=policy)
    for box in slowness:
        rig.box(box, slots=slots)
    for number in range(2 * len(slowness)):
        factor = slowness[place(rig, f"warm-up {number}", messages=user(f"{number}" * 4000))]
        usage = {"prompt_tokens": 1000, "completion_tokens": 100}
        times = {"firstTokenMs": round(1000 * factor), "elapsedMs": round(2000 * factor)}
        finish(rig, f"warm-up {number}", usage=usage, **times)
    return rig


def follow_up(messages):
    return [*messages, {"role": "assistant", "content": "Yes."}, *user("And then?")]


@pytest.mark.parametrize("chat", [{"sender": "other"}, {"requester": "another caller"}])
def test_a_batch_cannot_starve_a_chat(chat):
    rig = Rig()
    rig.box("a", slots=1)
    for number in range(20):
        rig.ask(f"batch {number}")
    rig.ask("chat 0", **chat)
    rig.ask("chat 1", **chat)
    for _ in range(4):
        finish(rig, started(rig)[-1])
    assert started(rig) == ["batch 0", "chat 0", "batch 1", "chat 1", "batch 2"]
    assert "requester" not in rig.dispatches("chat 0")[0].payload


def test_a_free_slot_goes_to_whoever_has_the_fewest():
    rig = Rig()
    rig.box("a", slots=4)
    for name in ["x0", "x1", "x2", "x3", "x4", "x5", "y0", "y1", "y2"]:
        rig.ask(name, sender=name[0])
    for name in ["x0", "x1", "x2"]:
        finish(rig, name)
    assert started(rig)[4:] == ["y0", "y1", "x4"]


def test_a_full_queue_refuses_whoever_filled_it():
    rig = Rig(waiting_per_model=3)
    rig.box("a", slots=1)
    for number in range(5):
        rig.ask(f"batch {number}")
    rig.ask("chat", sender="other")
    refused = {f.request_id: f.payload["errorCode"] for f in rig.of(Type.CLUSTER_RESPONSE)}
    assert refused == {"batch 4": "overloaded", "batch 3": "overloaded"}


@pytest.mark.parametrize("policy", POLICIES)
def test_direct_requests_count_as_load_and_fill_slots(policy):
    rig = Rig(policy=policy)
    rig.box("a", slots=2, direct=1)
    rig.box("b", slots=2)
    assert sorted(place(rig, name) or "wait" for name in "1234") == ["a", "b", "b", "wait"]
    assert rig.dispatches("1")[0].to == "b"
    assert [frame.to for frame in rig.box("a", slots=2)] == ["a"]


@pytest.mark.parametrize(("pool", "at_once"), [(8192, 1), (16384, 2), (None, 3)])
def test_a_shared_pool_admits_by_tokens(pool, at_once):
    rig = Rig()
    rig.box("a", slots=4, pool=pool)
    for name in "123":
        rig.ask(name, messages=user(name * 20_000), max_tokens=32_000)
    assert len(started(rig)) == at_once
    for name in "123":
        finish(rig, name)
    assert rig.response("3")["ok"]


def test_a_prompt_too_long_for_the_pool_still_gets_its_answer_from_the_box():
    rig = Rig()
    rig.box("a", slots=4, pool=100)
    assert place(rig, "huge", messages=user("x" * 9000)) == "a"


def test_dense_prompts_teach_the_estimate_and_a_full_pool_means_a_turn_alone():
    rig = Rig()
    rig.box("a", slots=4, pool=8192)
    dense = {"messages": user("7" * 5000), "max_tokens": 10}
    assert [place(rig, name, **dense) for name in "12"] == ["a", "a"]
    finish(rig, "2", errorCode="box_offline", poolFull=True)
    rig.wait(2)
    assert started(rig) == ["1", "2"]
    finish(rig, "1", usage={"prompt_tokens": 5000})
    assert place(rig, "small", max_tokens=1) is None
    for name in ["2", "small"]:
        finish(rig, name, usage={"prompt_tokens": 5000})
    assert [place(rig, name, **dense) for name in "34"] == ["a", None]


def test_prefixes_that_no_card_can_still_have_are_not_kept():
    rig, prefixes = Rig(), PrefixCache()
    rig.box("a")
    (box,) = rig.bridge.roster.boxes.values()
    (card,) = box.cards.values()
    for mark in range(1000):
        card.started += 1
        prefixes.note(card, [(mark, 1)])
    assert len(prefixes) == 256
    assert prefixes.shares([(744, 1)]) == {card: 1}


def test_ties_go_to_the_cached_prefix_then_to_speed_but_load_comes_first():
    rig = measured("least-in-flight", slow=3, fast=1)
    first, second = user("a" * 3000), user("b" * 3000)
    assert [place(rig, "1", messages=first), place(rig, "2", messages=second)] == ["fast", "slow"]
    finish(rig, "1", elapsedMs=1000)
    finish(rig, "2", elapsedMs=3000)
    assert place(rig, "3", messages=follow_up(second)) == "slow"
    assert place(rig, "4", messages=follow_up(second)) == "fast"


def test_a_shared_document_counts_as_a_prefix_until_the_engine_restarts():
    rig = measured("least-in-flight", slow=3, fast=1)
    document = "d" * 9000
    rig.ask("busy")
    assert place(rig, "1", messages=user(document + "Why?")) == "slow"
    for name in ["busy", "1"]:
        rig.cancel(name)
    assert place(rig, "2", messages=user(document + "How?")) == "slow"
    rig.cancel("2")
    rig.box("slow", state="restarting")
    rig.box("slow")
    assert place(rig, "3", messages=user(document + "Who?")) == "fast"


def test_earliest_finish_shares_and_awaits_a_fast_card_but_not_for_ever():
    rig = measured("earliest-finish", slow=5, fast=1)
    asked = [place(rig, str(n), messages=user(f"{n}x" * 2000)) for n in range(7)]
    assert asked[:3] == ["fast", "fast", None]
    assert "slow" in asked[3:]  # the line for the fast card has grown too long
    rig = measured("earliest-finish", slots=1, slow=5, fast=1)
    assert [place(rig, name, messages=user(name * 4000)) for name in "ab"] == ["fast", None]
    rig.wait(20)
    assert rig.dispatches("b")[0].to == "slow"


@pytest.mark.parametrize(("chars", "expected"), [(40_000, "slow"), (400, "fast")])
def test_earliest_finish_weighs_a_cached_prefix_against_speed(chars, expected):
    rig = measured("earliest-finish", slow=2, fast=1)
    rig.box("fast", state="cooling")
    rig.ask("1", messages=user("x" * chars))
    rig.cancel("1")
    rig.box("fast")
    assert place(rig, "2", messages=follow_up(user("x" * chars))) == expected


@pytest.mark.parametrize("policy", POLICIES)
def test_a_new_card_gets_tried_and_a_slow_one_now_and_then(policy):
    rig = measured(policy, slow=3, fast=1)
    rig.box("new", slots=2)
    boxes = []
    for number in range(200):
        rig.ask(f"count {number}", messages=None, count={"messages": user("hi")})
        finish(rig, f"count {number}")
        boxes.append(place(rig, f"r{number}", messages=user(f"{number}?")))
        finish(rig, f"r{number}", elapsedMs=10 if boxes[-1] == "fast" else 9000)
    assert boxes[0] == "new"
    assert 1 <= boxes.count("slow") <= 2


def test_a_request_goes_to_a_card_that_can_do_it_and_holds_up_no_other():
    rig = Rig()
    rig.box("plain", slots=1, capabilities=[])
    rig.box("able", slots=1, capabilities=["tools"])
    tools = [{"function": {"name": "f"}}]
    assert [place(rig, name, tools=tools) for name in "12"] == ["able", None]
    assert place(rig, "3") == "plain"
    assert rig.models()[0]["capabilities"] == ["tools"]


def test_token_counts_pass_the_queue_and_take_no_slot():
    rig = Rig()
    rig.box("a", slots=1)
    for name in "12":
        rig.ask(name)
    count = {"messages": None, "count": {"messages": user("hi")}}
    assert {place(rig, f"count {n}", **count) for n in range(40)} == {"a"}
    finish(rig, "1")
    assert started(rig)[-1] == "2"


def test_chunks_stay_in_one_frame_only_for_requesters_that_take_batches():
    rig = Rig()
    rig.box("a")
    asks = [("1", "ours"), ("2", "ours"), ("3", "program"), ("4", "program")]
    dispatches = [rig.ask(r, who, stream=True, batches=who == "ours")[0] for r, who in asks]
    batch = [{"requestId": d.request_id, "seq": 0, "content": "x"} for d in dispatches]
    sent = rig.feed(Frame(Type.CHUNK, {"batch": [*batch, 5, {}]}, "bridge", "a"))
    shapes = [(frame.to, frame.request_id, len(frame.payload.get("batch", ()))) for frame in sent]
    assert shapes == [("program", "3", 0), ("program", "4", 0), ("ours", "", 2)]


@pytest.mark.parametrize(("version", "rides"), [(1, False), (2, True)])
def test_a_receipt_rides_on_the_next_dispatch_or_follows_soon(version, rides):
    rig = Rig()
    rig.box("a", agent={"version": version})
    (first,) = rig.ask("1", batches=True)
    rig.answer(first)
    (second,) = rig.ask("2", batches=True)
    rig.answer(second)
    assert second.payload.get("done") == ([first.request_id] if rides else None)
    rig.wait(1)
    assert rig.cancels() == [first.request_id, second.request_id][rides:]


def test_a_large_response_is_not_overtaken_by_its_receipt():
    rig = Rig()
    rig.box("a")
    (dispatch,) = rig.ask("1", batches=True)
    rig.answer(dispatch, content="x" * 40_000)
    assert [frame.follows for frame in rig.of(Type.RESPONSE)] == ["1"]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("why", ["failed over", "needs tools"])
def test_small_requests_cannot_keep_a_large_one_out_of_a_pool(policy, why):
    rig = Rig(policy=policy)
    rig.box("a", slots=4, pool=8192, capabilities=["tools"])
    rig.ask("small 0")
    if why == "failed over":
        rig.ask("large")
        finish(rig, "large", errorCode="box_offline", poolFull=True)
        rig.wait(2)
    else:
        rig.box("plain", state="loading", capabilities=[])
        rig.ask("large", messages=user("x" * 30_000), tools=[{"function": {"name": "f"}}])
    assert place(rig, "small 1") is None
    finish(rig, "small 0")
    assert started(rig)[-1] == "large"


@pytest.mark.parametrize("policy", POLICIES)
def test_a_large_request_keeps_only_one_card_clear(policy):
    rig = Rig(policy=policy)
    for box in "ab":
        rig.box(box, slots=4, pool=8192)
    emptier, fuller = place(rig, "1"), place(rig, "2", messages=user("y" * 9000))
    assert place(rig, "large", messages=user("x" * 30_000)) is None
    assert place(rig, "small") == fuller
    finish(rig, "1")
    assert rig.dispatches("large")[0].to == emptier


def test_a_long_line_for_one_capability_leaves_no_other_card_idle():
    rig = Rig()
    rig.box("plain", slots=1, capabilities=[])
    rig.box("able", slots=1, capabilities=["tools"])
    for number in range(100):
        rig.ask(str(number), tools=[{"function": {"name": "f"}}])
    assert place(rig, "chat") == "plain"


def test_earliest_finish_leaves_no_card_idle_under_overload():
    rig = measured("earliest-finish", slots=16, slow=40, fast=1)
    boxes = [place(rig, str(number), messages=user(f"{number}?")) for number in range(100)]
    assert (boxes.count("fast"), boxes.count("slow")) == (16, 16)


@pytest.mark.parametrize("policy", POLICIES)
def test_direct_requests_cannot_starve_the_room(policy):
    rig = Rig(policy=policy)
    rig.box("a", slots=1, direct=9)
    rig.box("b", slots=1, direct=2)
    assert [place(rig, name) for name in "12"] == [None, None]
    rig.wait(6)
    assert (started(rig), rig.dispatches("1")[0].to) == (["1"], "b")
    finish(rig, "1")
    assert started(rig) == ["1", "2"]


def test_a_report_of_direct_load_costs_nothing_for_other_boxes():
    rig = Rig()
    rig.box("a", slots=2)
    listing = rig.bridge.roster.listing()
    rig.box("a", slots=2, direct=2)
    assert place(rig, "1") is None
    assert rig.bridge.roster.listing() is listing
    rig.box("a", slots=2, direct=2, ctx=7)
    assert rig.models()[0]["ctx"] == 7


def test_token_counts_cost_their_requester_no_turn_and_nobody_a_place():
    rig = Rig(waiting_per_model=4)
    rig.box("a", slots=1)
    for name in ["z0", "x0", "y0", "y1", "y2"]:
        rig.ask(name, sender=name[0])
    assert place(rig, "count", sender="x", messages=None, count={"messages": user("hi")}) == "a"
    assert not rig.of(Type.CLUSTER_RESPONSE)
    finish(rig, "z0")
    assert started(rig)[-1] == "x0"


@pytest.mark.parametrize("policy", POLICIES)
def test_other_models_requests_do_not_bring_a_slow_card_its_retry(policy):
    rig = measured(policy, slow=3, fast=1)
    rig.box("other", ["n"])
    for turn in range(3):
        for number in range(110):
            rig.ask(f"{turn} {number}", model="n")
        assert place(rig, f"r{turn}", model="m", messages=user(f"{turn}?")) == "fast"
        rig.cancel(f"r{turn}")


@pytest.mark.parametrize("system", ["", "s" * 4000])
def test_earliest_finish_retries_a_card_beside_a_busy_one_and_despite_a_shared_prompt(system):
    rig = measured("earliest-finish", slots=0, slow=50, fast=1)
    opening = [{"role": "system", "content": system}]
    assert place(rig, "endless", messages=opening + user("?")) == "fast"
    for number in range(450):
        if place(rig, str(number), messages=opening + user(f"{number}?")) == "slow":
            break
        rig.cancel(str(number))
    assert 50 < number < 449


def test_an_adopted_request_keeps_its_share_of_the_pool():
    rig = Rig()
    info = {"requestId": "1", "attempt": 1, "deadlineMs": 9000, "chunkDeadlineMs": 9000}
    request = {"model": "m", "messages": user("x" * 20_000)}
    rig.held["a"] = {"earlier-1-1": {"request": request, "gpu": "0", "job": info}}
    rig.box("a", slots=4, pool=8192)
    assert place(rig, "2", messages=user("y" * 20_000)) is None
    finish(rig, "1")
    assert started(rig) == ["1", "2"]


def test_a_hosted_card_with_a_local_models_name_is_the_last_resort():
    rig = Rig()
    rig.box("vendor", hosted="openai")
    rig.box("cellar", slots=1)
    for name in "ab":
        rig.ask(name, model="m")
    assert [[sent.to for sent in rig.dispatches(name)] for name in "ab"] == [["cellar"], []]
    rig.kill("cellar")
    assert [rig.dispatches(name)[-1].to for name in "ab"] == ["vendor", "vendor"]
