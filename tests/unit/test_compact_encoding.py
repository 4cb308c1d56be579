"""What the compact encoding saves, and how it shares a line. Time is simulated."""

import base64
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.simulated_line import LIMITS, SimulatedLine, picture, request, text
from tokenroom_common.line.cache import BlockCache
from tokenroom_common.line.window import SendWindow
from tokenroom_protocol.frames import Frame, Role, Type
from tokenroom_protocol.limits import KIB, Limits
from tokenroom_relay.caches import LineCaches

DSL = {"bytes_per_s": 187_500, "round_trip_s": 0.08}
TURNS = [text(4000, start) for start in range(0, 400_000, 4000)]
NEW_TURN = text(2000, 500_000)


def dispatch(attempt, client, *contents, **job):
    payload = request(attempt, *contents).payload | {"job": {"replyTo": client, **job}}
    return Frame(Type.REQUEST, payload, "box", "bridge")


def chunk(request_id, seq, **fields):
    return Frame(Type.CHUNK, {"requestId": request_id, "seq": seq, **fields}, "bridge")


def cancel(request_id, sender=None):
    return Frame(Type.CLUSTER_CANCEL, {"requestId": request_id}, Role.BRIDGES, sender)


def test_a_conversation_is_compressed_and_its_follow_up_sends_little_but_the_new_turn():
    line = SimulatedLine(**DSL)
    assert line.cost_of(request("1", *TURNS)) < 120_000
    assert line.cost_of(request("2", *TURNS, NEW_TURN)) < 8000
    assert line.cost_of(request("3", "A new start.", *TURNS[10:], NEW_TURN)) < 12_000


@pytest.mark.parametrize("padding", [0, 1, 2])
def test_a_picture_and_a_recording_travel_as_bytes_and_once(padding):
    line, size = SimulatedLine(), 300_000 + padding
    assert size < line.cost_of(request("1", [picture(size)])) < size * 1.005
    assert line.cost_of(request("2", "Before it.", [picture(size)], "After it.")) < size / 200
    audio = base64.b64encode(random.Random(2).randbytes(size)).decode()
    recording = Frame(Type.CLUSTER_REQUEST, {"requestId": "3", "transcribe": audio})
    assert size < line.cost_of(recording) < size * 1.005


@given(st.lists(st.sampled_from(["A" * 1500, "AB" * 7000, "=", "/", "\n", "-", "é", ";base64,"])))
def test_text_that_only_looks_like_base64_arrives_unchanged(parts):
    frame = request("r", "data:image/png;base64," + "".join(parts))
    assert SimulatedLine().cost_of(frame) > 0


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (request("1", *TURNS, requester="ann"), request("2", *TURNS, requester="bob")),
        (dispatch("1", "g", *TURNS, requester="ann"), dispatch("2", "g", *TURNS, requester="bob")),
        (dispatch("1", "g", *TURNS, requester=""), dispatch("2", "h", *TURNS, requester="")),
        (dispatch("1", "g", *TURNS, requestId="a"), dispatch("2", "g", *TURNS, requestId="b")),
    ],
    ids=["callers", "callers of a job", "clients", "an older bridge's jobs"],
)
def test_a_request_costs_the_same_whether_or_not_another_requester_has_sent_its_content(
    first, second
):
    alone = SimulatedLine(**DSL).cost_of(second)
    line = SimulatedLine(**DSL)
    line.cost_of(first)
    assert line.cost_of(second) == pytest.approx(alone, abs=100)  # the timestamps differ


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (request("1", *TURNS), request("2", *TURNS)),
        (dispatch("1", None, *TURNS, requester=""), dispatch("2", None, *TURNS, requester="")),
        (dispatch("1", None, *TURNS, requestId="a"), dispatch("2", None, *TURNS, requestId="a")),
        (
            replace(request("1", *TURNS), sender="ann"),
            replace(request("2", *TURNS, copyFor="ann"), sender="bob"),
        ),
    ],
    ids=["no address", "jobs without one", "an older bridge's jobs", "a stray copyFor"],
)
def test_the_relay_shares_no_content_between_programs(first, second):
    line, costs = SimulatedLine(**DSL), []
    for frame in (first, second):
        before = line.relay.bytes_sent
        line.relay.send(frame)
        line.run()
        costs.append(line.relay.bytes_sent - before)
    assert costs[1] == pytest.approx(costs[0], rel=0.02)


def test_a_box_hands_a_job_back_to_a_new_bridge_without_uploading_it():
    line, sent = SimulatedLine(**DSL), dispatch("a", "g", *TURNS, requester="ann")
    line.relay.send(sent)
    line.run()
    held = {"request": {"messages": sent.payload["messages"]}, "job": sent.payload["job"]}
    assert line.cost_of(Frame(Type.RESPONSE, {"held": held, "requestId": "a"}, "new")) < 12_000


def test_requests_that_leave_together_send_their_common_content_once():
    line = SimulatedLine(**DSL)
    for number in range(8):
        line.peer.send(request(str(number), *TURNS, [picture(200_000)]))
    line.run()
    assert len(line.relay.arrived) == 8
    assert line.peer.bytes_sent < 1.3 * SimulatedLine().cost_of(
        request("r", *TURNS, [picture(200_000)])
    )


def test_a_miss_costs_one_round_trip_and_keeps_the_order():
    line = SimulatedLine(round_trip_s=1)
    line.cost_of(request("1", *TURNS[:8]))
    line.relay.cache.shrink_to(0)
    line.relay.arrived, start = [], line.now
    line.peer.send(again := request("2", *TURNS[:8]))
    line.peer.send(later := Frame(Type.CLUSTER_MODELS, {"requestId": "x"}, follows="2"))
    line.run()
    assert line.relay.payloads() == [again.payload, later.payload]
    assert line.relay.arrived_at[-2] - start == pytest.approx(1.5, abs=0.01)


def test_an_upload_resumes_after_each_reconnect():
    line, frame = SimulatedLine(**DSL), request("r", [picture(1_500_000)])
    for _ in range(3):
        line.peer.send(frame)
        line.run(2)
        line.reconnect()
    assert not line.relay.arrived
    line.cost_of(frame)
    assert line.peer.bytes_sent < 1_500_000 * 1.1


@pytest.mark.parametrize(
    ("bytes_per_s", "round_trip_s"), [(125_000, 0.08), (1_250_000, 0.02), (2_000_000, 0.08)]
)
def test_an_upload_fills_the_line_but_not_its_buffer(bytes_per_s, round_trip_s):
    line = SimulatedLine(bytes_per_s, round_trip_s)
    line.cost_of(request("r", [picture(3_000_000)]))
    assert line.relay.arrived_at[0] < 3_000_000 / bytes_per_s * 1.03 + 4 * round_trip_s
    assert line.longest_queue_s < round_trip_s + 0.2


def test_the_queue_stays_short_when_the_line_slows_down():
    line = SimulatedLine(2_000_000, 0.04)
    line.peer.send(request("r", [picture(5_000_000)]))
    line.run(1)
    line.bytes_per_s = 125_000
    line.run(6)
    line.longest_queue_s = 0
    line.run(15)
    assert not line.relay.arrived
    assert line.longest_queue_s < 0.3


def test_the_window_does_not_starve_beside_an_upload_that_fills_the_buffer():
    def bytes_in_a_round_trip(window, now, seconds):
        sent = 0
        while window.is_open(now):
            window.note_sent(8 * KIB, now)
            sent += 1
        for _ in range(sent):
            window.note_acknowledged(now + seconds)
        return sent * 8 * KIB

    window = SendWindow()
    bytes_in_a_round_trip(window, 0, 0.05)
    sizes = [bytes_in_a_round_trip(window, 1 + 2 * step, 2) for step in range(30)]
    assert min(sizes) < 32 * KIB < 10 * 32 * KIB < sizes[-1]


def test_a_small_request_shares_the_line_and_tokens_and_heartbeats_go_first():
    small = request("small", text(40_000, 600_000))
    alone = SimulatedLine(**DSL)
    alone.cost_of(small)
    line = SimulatedLine(**DSL)
    line.peer.send(request("picture", [picture(1_000_000)]))
    line.run(2)
    for frame in (small, chunk("token", 0, content="a"), Frame(Type.MODELS, {}, Role.BRIDGES)):
        line.peer.send(frame)
    line.run()
    assert [frame.request_id for frame in line.relay.arrived] == ["", "token", "small", "picture"]
    assert line.relay.time_of("small") - 2 < 3 * alone.relay.time_of("small")


def test_one_members_many_large_requests_do_not_hold_up_anothers():
    line = SimulatedLine(**DSL)
    for number in range(40):
        line.relay.send(dispatch(f"{number}", "flood", [picture(30_000, number)], requester="x"))
    line.relay.send(dispatch("other", "other", [picture(30_000, 99)], requester=""))
    line.run()
    assert (len(line.peer.arrived), line.peer.arrived[0].request_id) == (41, "other")


def test_a_cancel_ends_the_upload_of_its_request():
    line = SimulatedLine(**DSL)
    for _ in range(2):
        line.peer.send(request("r", [picture(1_000_000)]))
    line.run(1)
    line.peer.send(cancel("r"))
    line.run()
    assert [frame.type for frame in line.relay.arrived] == [Type.CLUSTER_CANCEL]
    assert line.peer.bytes_sent < 250_000
    assert (line.peer.sender.size, line.relay.receiver.is_mid_frame) == (0, False)


def test_a_cancel_spares_a_request_with_the_same_id_for_another_recipient():
    line = SimulatedLine(**DSL)
    for box in ("first", "second"):
        line.peer.send(replace(dispatch("a", "g", [picture(100_000)]), to=box, sender=None))
    line.peer.send(Frame(Type.RESPONSE, {"requestId": "a", "cancel": True}, "first"))
    line.run()
    arrived = [(frame.type, frame.to) for frame in line.relay.arrived]
    assert arrived == [(Type.REQUEST, "second"), (Type.RESPONSE, "first")]


def test_the_relay_delivers_a_cancelled_request_since_its_sender_awaits_a_response():
    line, asked = SimulatedLine(**DSL), request("r", [picture(100_000)])
    asked.sender = "program"
    line.relay.send(asked)
    line.relay.send(cancel("r", "program"))
    line.run()
    assert [frame.type for frame in line.peer.arrived] == [asked.type, Type.CLUSTER_CANCEL]


@pytest.mark.parametrize(
    "last",
    [
        Frame(Type.RESPONSE, {"held": None, "requestId": ""}, "bridge", "box"),
        Frame(Type.PEER_LEFT, {"address": "box"}, Role.BRIDGES),
    ],
    ids=["the end of its jobs", "its departure"],
)
def test_a_boxs_last_word_comes_after_its_large_frames(last):
    line = SimulatedLine(**DSL)
    for name in "ab":
        held = {"held": {"request": picture(100_000)}, "requestId": name}
        line.relay.send(Frame(Type.RESPONSE, held, "bridge", "box"))
    line.relay.send(last)
    line.run()
    assert line.peer.payloads()[2:] == [last.payload]


def test_blocks_of_weights_keep_their_order_and_stay_out_of_the_cache():
    line = SimulatedLine(**DSL)
    for number, size in enumerate([400_000, 3000, 10]):
        block = {"weights": "block", "data": picture(size), "requestId": str(number)}
        line.peer.send(Frame(Type.RESPONSE, block, "other"))
    line.run()
    assert [frame.request_id for frame in line.relay.arrived] == ["0", "1", "2"]
    assert line.peer.cache.size == line.relay.cache.size == 0


def test_a_token_and_an_unchanged_heartbeat_take_a_few_bytes():
    line = SimulatedLine()
    line.cost_of(chunk("bridges-0123456789abcdef-1-1", 0, content="Hi", model="m"))
    assert line.cost_of(chunk("bridges-0123456789abcdef-1-1", 1, content=" there")) == 17

    def heartbeat(direct):
        cards = [{"model": "m" * 100, "direct": count} for count in (0, direct)]
        return Frame(Type.MODELS, {"node": "cellar", "models": cards}, Role.BRIDGES)

    assert line.cost_of(heartbeat(0)) > 200
    assert line.cost_of(heartbeat(0)) == 4
    assert line.cost_of(heartbeat(1)) < 40


@pytest.mark.parametrize(("round_trip_s", "is_short"), [(0.0005, False), (0.02, True)])
@pytest.mark.parametrize("way", ["up", "down"])
def test_only_a_local_line_takes_many_tokens_as_they_are(round_trip_s, is_short, way):
    line = SimulatedLine()
    line.peer.sender.note_round_trip(round_trip_s)
    line.run()
    source, target = (line.peer, line.relay) if way == "up" else (line.relay, line.peer)
    sent, costs = [], []
    for seq, streams in enumerate([8, 8, 1, 1, 8]):
        chunks = [{"content": "a", "requestId": f"stream-{n}", "seq": seq} for n in range(streams)]
        sent.append({"batch": chunks} if streams > 1 else chunks[0])
        before = source.bytes_sent
        source.send(Frame(Type.CHUNK, sent[-1], "b"))
        line.run()
        costs.append((source.bytes_sent - before) / streams)
    assert target.payloads() == sent
    assert (costs[1] < 20, costs[3] < 20) == (is_short, True)


def test_the_relay_tells_a_peer_the_rate_of_its_line():
    line = SimulatedLine(**DSL)
    line.relay.send(dispatch("a", "g", [picture(300_000)]))
    line.run()
    assert line.peer.receiver.bytes_per_s == pytest.approx(DSL["bytes_per_s"], rel=0.25)


def test_a_cache_is_bounded_by_size_and_by_age():
    cache = BlockCache(Limits(line_cache_bytes=4000, line_cache_s=10))
    for now, name in enumerate([b"a", b"b", b"c", b"a", b"d"]):
        cache.put(name, bytes(1000), now)
    assert [cache.get(name, 5) is not None for name in (b"b", b"c")] == [False, True]
    cache.expire(14.5)
    assert [cache.get(name, 15) is not None for name in (b"a", b"c", b"d")] == [False, True, False]


def test_the_relays_caches_share_a_limit_at_the_cost_of_the_largest():
    caches = LineCaches(Limits(relay_cache_bytes=100_000))
    caches.get("token", "modest").put(b"kept", bytes(10_000), 0)
    for number in range(100):
        caches.get("token", "greedy").put(bytes([number]), bytes(10_000), 1)
    assert 50_000 < caches.size <= 100_000
    assert caches.get("token", "modest").get(b"kept", 2)
    assert caches.get("another token", "modest").size == 0
    caches.expire(2 + LIMITS.line_cache_s)
    assert caches.size == 0
