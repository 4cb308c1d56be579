"""The planner inside a real bridge core, among simulated boxes that check each step."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.simulated_library import FETCH_S, LOAD_S, LibraryBox, LibraryRoom, entry, signed
from tests.support.simulated_room import BridgePeer, token_after
from tokenroom import BoxOfflineError, ChatResult, ModelError, ModelUnavailableError
from tokenroom_bridge.library import manager
from tokenroom_bridge.library.planner import plan
from tokenroom_protocol import messages
from tokenroom_protocol.library import KeepLoaded


async def test_many_requests_cause_one_load_and_the_list_follows_it():
    room = LibraryRoom(entry("a"), entry("b"))
    room.box("one")
    assert {m.model: m.state for m in room.listing().values()} == {"a": "unloaded", "b": "unloaded"}
    asked = [room.ask("a") for _ in range(10)]
    room.wait(0.5)
    assert room.listing()["a"].state == "loading"
    assert {result.node for result in room.finish(*asked)} == {"one"}
    assert room.steps == [("load", "a", "one")]
    listed = room.listing()["a"]
    assert (listed.state, listed.available) == ("loaded", 1)
    assert listed.cards[0].reason.startswith("It was asked for. The card was empty")


async def test_the_least_recently_used_gives_way_but_no_small_model_in_vain():
    room = LibraryRoom(entry("a", 4), entry("b", 4), entry("c", 4), entry("small", 1))
    box = room.box("one")
    for model in ("small", "a", "b", "a", "c"):
        room.answer(model)
    assert box.loaded == {"small", "a", "c"}


async def test_two_models_on_one_card_are_served_in_groups_and_neither_starves():
    room = LibraryRoom(entry("a"), entry("b"))
    room.box("one")
    room.finish(*(room.ask("ab"[n % 2]) for n in range(12)))
    assert room.loads() == ["a", "b"]

    # Both are now asked for without a pause, for a minute.
    open_requests, longest_wait_s = {}, 0
    for _ in range(240):
        room.deliver_all()
        for model in "ab":
            outcome, since = open_requests.get(model, (None, room.now))
            longest_wait_s = max(longest_wait_s, room.now - since)
            if outcome is None or outcome.done():
                assert outcome is None or isinstance(outcome.result(), ChatResult)
                open_requests[model] = room.ask(model), room.now
                room.ask(model)
        room.wait(0.25)
    turn_s = room.limits.library_turn_s
    assert longest_wait_s < turn_s + 8
    assert 2 + 3 <= len(room.loads()) <= 2 + 60 / turn_s + 1


async def test_three_busy_models_take_turns():
    room = LibraryRoom(entry("a"), entry("b"), entry("c"))
    room.box("one")
    room.finish(*(room.ask(model) for model in "abc" for _ in range(30)), within_s=200)
    assert room.loads()[:6] == ["a", "b", "c", "a", "b", "c"]


async def test_a_request_does_not_wait_for_a_copy_but_the_empty_card_gets_one():
    room = LibraryRoom(entry("a"), entry("b"))
    room.box("one")
    room.box("two", on_disk=[])
    assert [room.answer(model).node for model in "ab"] == ["one", "one"]
    assert ("fetch", "b", "two") in room.steps
    assert [room.answer(model).node for model in "abab"] == ["one", "two", "one", "two"]


async def test_a_gpu_comes_before_the_cpu_and_a_pin_is_never_touched():
    room = LibraryRoom(entry("a"), entry("huge", 99))
    room.box("hub", {"cpu": 50})
    room.box("rig", {"0": "pinned", "1": 10})
    assert (room.answer("a").node, room.answer("pinned").gpu) == ("rig", "0")
    error = room.answer("huge")
    assert isinstance(error, ModelUnavailableError)
    assert "fits no card without a pin" in error.message
    assert room.listing()["huge"].state == "unavailable"


async def test_copies_are_spread_kept_and_restored():
    room = LibraryRoom(entry("a", copies=2), entry("b"))
    one = room.box("one", {"0": 10, "1": 10})
    assert len(one.ready_at) == 2
    assert "`--copies` keeps" in room.answer("b").message

    two = room.box("two", on_disk=[])
    room.wait(room.limits.extra_copy_calm_s)
    assert (len(one.ready_at), two.loaded) == (1, {"a"})
    assert room.answer("b").node == "one"

    room.remove(two)
    room.wait(room.limits.box_grace_s + 3)
    assert (len(one.ready_at), one.loaded) == (2, {"a"})


async def test_a_lasting_queue_gets_an_extra_copy_that_leaves_afterwards():
    room = LibraryRoom(entry("a"))
    one, two = room.box("one"), room.box("two")
    room.finish(room.ask("a"), room.ask("a"), room.ask("a"))
    assert room.loads() == ["a"]
    results = room.finish(*(room.ask("a") for _ in range(20)))
    assert {result.node for result in results} == {"one", "two"}
    room.wait(room.limits.extra_copy_calm_s + 1)
    assert len(one.loaded) + len(two.loaded) == 1


async def test_idle_and_keep_alive_unload_only_what_is_not_kept():
    room = LibraryRoom(entry("a", 2, idle_s=20), entry("b", 2), entry("kept", 2, copies=1))
    box = room.box("one")
    room.answer("a"), room.answer("b"), room.answer("kept", keep_alive_s=0)
    assert 10 < room.listing()["a"].unload_in_s < 20
    room.wait(20)
    assert box.loaded == {"b", "kept"}
    room.answer("a", keep_alive_s=-1), room.answer("b", keep_alive_s=0), room.answer("a")
    room.wait(60)
    assert box.loaded == {"a", "kept"}

    room.listing(KeepLoaded(model="a", seconds=0)), room.listing(KeepLoaded(model="b"))
    room.wait(10)
    assert box.loaded == {"b", "kept"}


async def test_a_failed_load_tries_another_card_and_then_reaches_the_caller():
    room = LibraryRoom(entry("a"), entry("b"))
    room.box("one", broken="ab"), room.box("two", broken="b")
    assert room.answer("a").node == "two"
    error = room.answer("b")
    assert isinstance(error, ModelError)
    assert "b broke" in error.message
    assert "b broke" in room.answer("b").message
    assert "b broke" in room.listing()["b"].reason
    assert room.loads() == ["a", "a", "b", "b"]


async def test_an_answer_continues_on_a_box_that_first_has_to_download_the_model():
    room = LibraryRoom(entry("a", source="hf:org/a"), entry("own"), box_grace_s=2)
    one = room.box("one", {"0": 10, "1": 10})
    room.box("two", on_disk=[])
    asked = [room.ask("a", stream=True), room.ask("own", stream=True)]
    while len(room.client.deltas["r1"]) < 2:
        room.wait(0.25)
    room.remove(one)
    result, error = room.finish(*asked)
    assert (result.node, result.attempts) == ("two", 2)
    assert "".join(delta.content for delta in room.client.deltas["r0"]) == result.content
    assert result.content.startswith(token_after("", "bridge-0-1-1"))
    assert isinstance(error, BoxOfflineError)
    assert "own broke" in error.message


async def test_a_deadline_says_what_the_request_waited_for():
    room = LibraryRoom(entry("a", source="hf:org/a"), deadline_s=2)
    room.box("one", on_disk=[])
    assert "'one' is fetching its files" in room.answer("a").message


async def test_what_a_model_cannot_do_loads_nothing():
    room = LibraryRoom(entry("embed", capabilities=["embedding"]))
    room.box("one")
    assert "cannot chat" in room.answer("embed").message
    assert isinstance(room.answer("unlisted"), ModelUnavailableError)
    assert room.steps == []


async def test_a_request_without_a_name_means_the_pin_and_else_the_only_entry():
    room = LibraryRoom(entry("a"), entry("embed", capabilities=["embedding"]))
    room.box("one")
    assert room.answer(None).model == "a"
    room.box("two", {"0": "pinned"})
    assert room.answer(None).model == "pinned"


async def test_it_plans_at_once_for_a_new_wait_or_a_freed_card_but_not_for_each_request(
    monkeypatch,
):
    room = LibraryRoom(entry("a"), entry("b"))
    room.box("one", {"0": 10, "1": "pinned"})
    room.answer("a")
    plans = []
    monkeypatch.setattr(manager, "plan", lambda *facts: plans.append(facts) or plan(*facts))
    running, waiting = room.ask("a"), room.ask("b")
    for model in ["pinned", "b"] * 10:
        room.ask(model)
    room.deliver_all()
    assert len(plans) == 1
    room.finish(running, waiting)
    assert room.loads() == ["a", "b"]


async def test_a_standby_takes_over_at_any_moment_of_a_load_without_loading_twice():
    for delivered in range(12):
        room = LibraryRoom(entry("a"), bridges=2)
        room.box("one"), room.box("two")
        asked = room.ask("a")
        for _ in range(delivered):
            if peer := next((p for p in room.peers.values() if p.inbox), None):
                peer.receive()
            else:
                room.wait(LOAD_S / 4)
        room.remove(room.bridges[0])
        assert isinstance(room.finish(asked)[0], ChatResult)
        assert room.loads() == ["a"]


async def test_the_newest_library_spreads_and_a_forged_one_convinces_nobody():
    room = LibraryRoom(entry("a"))
    old, fresh = room.box("old"), room.box("fresh", library=None)
    assert fresh.library == room.library
    forged = signed(entry("evil"), version=99, signature="forger")
    room.box("forger", library=forged, key="forger")
    newer = signed(entry("a"), entry("b"), version=2)
    room.box("back", library=newer)
    assert old.library == fresh.library == newer
    assert list(room.listing()) == ["a", "b"]

    room.remove(room.bridges[0])
    BridgePeer(room, "bridge-new")
    room.wait(2)
    assert list(room.listing()) == ["a", "b"]
    assert room.answer("b").node == "back"


async def test_a_library_that_no_box_takes_is_forgotten_but_not_one_whose_boxes_are_off():
    room = LibraryRoom(entry("a"), box_silence_s=1.5)
    room.remove(room.box("one"))
    room.wait(50)
    assert list(room.listing()) == ["a"]
    room.box("one", library=None, key="a new key")
    room.wait(50)
    assert room.listing() == {}


async def test_a_change_that_has_reached_only_some_boxes_refuses_and_repeats_no_load():
    entries = entry("a"), entry("kept", 2, copies=1)
    room = LibraryRoom(*entries)
    first, late = room.box("first"), room.box("late", {"0": 3}, key="slow")
    newer = signed(*entries, entry("new"), version=2)
    first.handle(messages.LibraryCopy(library=newer))
    asked = room.ask("a")
    room.wait(1)
    late.key = "operator"
    late.handle(messages.LibraryCopy(library=newer))
    assert room.finish(asked)[0].node == "first"
    assert room.loads() == ["kept", "a"]


async def test_a_step_that_has_no_effect_is_repeated_only_once_a_heartbeat():
    room = LibraryRoom(entry("a"))
    box = room.box("one")
    box.ignores_steps = True
    asked = room.ask("a")
    room.wait(4 * room.limits.heartbeat_s)
    assert 3 <= len(room.steps) <= 5
    box.ignores_steps = False
    assert room.finish(asked)[0].node == "one"


async def test_a_resident_that_cannot_serve_goes_with_the_next_load():
    room = LibraryRoom(entry("a"), entry("b"))
    box = room.box("one")
    room.answer("a")
    box.failed_cards.add("a")
    room.wait(2)
    assert (room.answer("b").node, box.loaded) == ("one", {"b"})


async def test_a_box_that_has_yet_to_find_its_files_is_asked_before_a_request_fails():
    room = LibraryRoom(entry("a"))
    room.box("empty", on_disk=[])
    slow = room.box("slow", on_disk=[])
    asked = room.ask("a")
    room.wait(FETCH_S + 1)
    slow.on_disk.add("a")
    assert room.finish(asked)[0].node == "slow"


MODELS = st.lists(
    st.tuples(st.integers(1, 12), st.sampled_from([0, 0, 0, 1, 2]), st.sampled_from([None, 3])),
    min_size=1,
    max_size=5,
)
CARDS = st.lists(st.integers(4, 12) | st.just("m0") | st.just("pin"), min_size=1, max_size=2)
BOXES = st.lists(
    st.tuples(CARDS, st.sets(st.integers(0, 4)), st.sets(st.integers(0, 9), max_size=1)),
    min_size=1,
    max_size=3,
)
EVENTS = st.lists(
    st.tuples(st.sampled_from(["ask"] * 6 + ["wait", "kill", "bridge"]), st.integers(0, 9)),
    max_size=20,
)


@pytest.mark.slow
@settings(max_examples=30, phases=[Phase.generate])
@given(MODELS, BOXES, EVENTS)
async def test_it_never_overfills_cuts_or_touches_a_pin_and_it_settles(models, boxes, events):
    entries = [entry(f"m{n}", mib, copies=c, idle_s=s) for n, (mib, c, s) in enumerate(models)]
    room = LibraryRoom(*entries, extra_copy_calm_s=5, load_retry_s=1000, box_grace_s=2)
    for n, (cards, files, broken) in enumerate(boxes):
        on_disk, broken = ({f"m{number}" for number in numbers} for numbers in (files, broken))
        cards = {str(gpu): card for gpu, card in enumerate(cards)}
        LibraryBox(room, f"b{n}", cards, room.library, on_disk, broken=broken)
    room.wait(2)
    asked = []
    for number, (event, size) in enumerate(events):
        if event == "ask":
            asked += [room.ask(f"m{size % len(models)}") for _ in range(1 + size // 2)]
        elif event == "kill" and len(alive := room.of(LibraryBox)) > 1:
            room.remove(alive[size % len(alive)])
        elif event == "bridge":
            room.remove(room.of(BridgePeer)[0])
            BridgePeer(room, f"bridge-{number + 1}")
        room.wait(size / 4 if event == "wait" else 0.25)
    for outcome in room.finish(*asked, within_s=150):
        assert isinstance(outcome, ChatResult) or "cannot be loaded" in outcome.message

    room.wait(25)
    steps = list(room.steps)
    room.wait(15)
    assert room.steps == steps
