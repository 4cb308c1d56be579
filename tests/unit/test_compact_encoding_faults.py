"""The compact encoding under any traffic, and with pieces and references that are wrong."""

import contextlib
import tracemalloc

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Opcode

from tests.support.simulated_line import SimulatedLine, picture, request, text
from tokenroom_common.inbox import FrameTooLargeError
from tokenroom_common.line import wire
from tokenroom_common.line.blocks import digest_of
from tokenroom_common.line.wire import EncodingError, Flag, Kind, Record
from tokenroom_common.line.zstd import zstd
from tokenroom_protocol import frames
from tokenroom_protocol.frames import Frame, JunkFrameError, Role, Type
from tokenroom_protocol.limits import MIB, Limits

SCOPE = b"s" * 16
CONTENTS = ["Hi", text(3000), text(30_000, 5000), "x" * 50_000, [picture(40_000)]]
JUNK = [0, 1, -1, 10**9, None, "llm_models", {}, [], [0, "a"], [0, {}], [0, "llm_chunk", 1, 2]]
JUNK += [[[["a", 9], 1]], [[["a", 1, "b"], 3]], [[[], 1]], [[[["a"]], 1]], [5]]
WHOLE = Flag.FIRST | Flag.LAST

contents = st.lists(st.sampled_from(CONTENTS), min_size=1, max_size=3)
json_values = st.recursive(
    st.sampled_from([None, 0, 0.0, -0.0, False, 1, 1.0, True, 2**64 - 1]) | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=8,
)


def piece(*records, size=1000, number=0, place=0, flags=WHOLE):
    opening = wire.OPENING.pack(size, SCOPE) if flags & Flag.FIRST else b""
    body = b"".join(wire.RECORD.pack(kind, len(data)) + data for kind, data in records)
    return wire.PIECE.pack(Kind.PIECE, number, place, flags) + opening + body


def receive(*messages, limits=None):
    relay, results = SimulatedLine(limits=limits or Limits()).relay, []
    for message in messages:
        results.append(relay.receiver.add(Opcode.BINARY, message, True))
        relay.sender.pop()  # its request for missing blocks, if it has one
    return results


def forward(line, data):
    """Passes on a frame as another program wrote it, and checks that it arrives unchanged."""
    frame = frames.decode(data, line.relay.limits)
    assert line.relay.sender.put(frame, data)
    line.run()
    assert repr(line.peer.arrived.pop()) == repr(frame)  # `==` takes True for 1


def pieces_of(line, frame):
    """Takes a frame's pieces from the peer, and acknowledges each in the relay's name."""
    line.peer.send(frame)
    parts = []
    while line.peer.sender.size and (part := line.peer.sender.pop()):
        parts.append(part)
        line.peer.sender.take_acknowledgement(len(parts))
    return parts


@given(
    st.lists(
        st.tuples(st.just("send"), st.booleans(), st.sampled_from("abc"), contents)
        | st.tuples(st.just("forget"), st.booleans(), st.integers(0, 60_000))
        | st.tuples(st.just("wait"), st.sampled_from([0.01, 0.05, 0.3])),
        max_size=14,
    )
)
def test_every_frame_arrives_once_and_in_its_requests_order_whatever_the_caches_forget(steps):
    line = SimulatedLine(200_000, 0.05)
    sent = {line.peer: [], line.relay: []}
    for number, step in enumerate(steps):
        end = line.peer if step[1] is True else line.relay
        match step:
            case ("send", _, request_id, messages):
                frame = request(request_id, *messages, number=number)
                frame.sender = "me"  # so both directions share one scope
                sent[end].append(frame.payload)
                end.send(frame)
            case ("forget", _, size):
                end.cache.shrink_to(size)
            case ("wait", seconds):
                line.run(seconds)
    line.run()
    for end, other in ((line.peer, line.relay), (line.relay, line.peer)):
        arrived = sorted(other.payloads(), key=lambda payload: payload["requestId"])
        assert arrived == sorted(sent[end], key=lambda payload: payload["requestId"])
        assert (end.sender.size, other.receiver.is_mid_frame) == (0, False)


@given(contents, st.lists(st.sampled_from([0.02, 0.06, 0.2]), max_size=4))
def test_a_frame_arrives_whole_whichever_pieces_reconnects_have_lost(messages, lifetimes_s):
    line, frame = SimulatedLine(200_000, 0.05), request("r", *messages)
    for seconds in lifetimes_s:
        line.peer.send(frame)
        line.run(seconds)
        line.reconnect()
    assert all(payload == frame.payload for payload in line.relay.payloads())
    assert line.cost_of(frame) > 0


@given(st.data())
def test_pieces_that_are_lost_repeated_or_reordered_never_give_a_wrong_frame(data):
    line, frame = SimulatedLine(), request("r", text(90_000), [picture(30_000)])
    parts = pieces_of(line, frame)
    assert len(parts) > 3
    places = list(range(len(parts)))
    place, other = data.draw(st.lists(st.sampled_from(places), min_size=2, max_size=2, unique=True))
    match data.draw(st.sampled_from(["lost", "repeated", "reordered"])):
        case "lost":
            del places[place]
        case "repeated":
            places.insert(other, place)
        case "reordered":
            places[place], places[other] = other, place
    try:
        for place in places:
            line.relay.take(parts[place])
    except EncodingError:
        assert line.relay.payloads() in ([], [frame.payload])
    else:  # only a lost end, or a beginning that came again after it, looks like a slow line
        assert line.relay.receiver.is_mid_frame
        assert line.relay.payloads() in ([], [frame.payload])


@given(st.binary(min_size=1, max_size=50), st.binary(min_size=1, max_size=50))
def test_a_reference_is_filled_only_with_the_content_that_it_names(content, sent):
    reference = piece((Record.REFERENCE, digest_of(content, SCOPE)), size=len(content))
    reply = piece((Record.TEXT, sent), place=1, flags=Flag.LAST)
    if sent == content:
        assert receive(reference, reply) == [None, content]
    else:
        with pytest.raises(EncodingError, match="not the one that was asked for"):
            receive(reference, reply)


@given(st.binary(min_size=wire.DIGEST_BYTES, max_size=wire.DIGEST_BYTES))
def test_a_false_reference_is_asked_for_once_and_a_false_request_gets_nothing(digest):
    reference = (Record.REFERENCE, digest)
    for reply in ([], [reference]):
        with pytest.raises(EncodingError):
            receive(piece(reference), piece(*reply, place=1, flags=Flag.LAST))
    line = SimulatedLine(round_trip_s=1)
    line.cost_of(request("1", text(3000)))
    line.peer.send(request("2", text(30_000)))
    line.peer.send(request("3", text(30_000)))
    line.run(0.1)
    with pytest.raises(EncodingError, match="no piece referred to"):
        line.peer.take((Opcode.BINARY, wire.NUMBERED.pack(Kind.MISSING, 2) + digest, True))


@given(st.integers(1, 8 * wire.BLOCK_BYTES), st.integers(1, 8), st.sampled_from(Record))
def test_a_frame_cannot_unpack_past_its_announced_size(announced, blocks, kind):
    block, compressor = b"A" * wire.BLOCK_BYTES, zstd.ZstdCompressor(1)
    records = [(Record.TEXT, block)]
    for _ in range(blocks - 1):
        packed = {
            Record.TEXT: block,
            Record.COMPRESSED: compressor.compress(block, compressor.FLUSH_BLOCK),
            Record.BASE64: bytes(len(block) // 4 * 3),
            Record.REFERENCE: digest_of(block, SCOPE),
        }
        records.append((kind, packed[kind]))
    assert receive(piece(*records, size=blocks * len(block))) == [block * blocks]
    if announced != blocks * len(block):
        with pytest.raises(EncodingError, match="announced"):
            receive(piece(*records, size=announced))


def test_a_bomb_is_refused_before_it_is_unpacked():
    compressor = zstd.ZstdCompressor(1)
    bomb = b"".join(compressor.compress(bytes(MIB), compressor.FLUSH_BLOCK) for _ in range(200))
    message = piece((Record.COMPRESSED, bomb), size=16 * MIB)
    tracemalloc.start()
    try:
        with pytest.raises(EncodingError, match="unpacks past its limit"):
            receive(message)
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
    finally:
        tracemalloc.stop()


def test_a_frame_past_the_limit_is_refused_at_its_first_piece():
    with pytest.raises(FrameTooLargeError, match="frame_bytes: 100000"):
        receive(piece(size=100_001, flags=Flag.FIRST), limits=Limits(frame_bytes=100_000))


@pytest.mark.parametrize(("size", "most"), [(1, wire.OPEN_TRANSFERS), (16 * MIB, 5)])
def test_open_transfers_are_bounded(size, most):
    openings = [piece(size=size, number=number, flags=Flag.FIRST) for number in range(most + 1)]
    assert receive(*openings[:-1]) == [None] * most
    with pytest.raises(EncodingError, match="too many transfers"):
        receive(*openings)


@pytest.mark.parametrize(
    "ending",
    [wire.NUMBERED.pack(Kind.ABORT, 0), piece((Record.TEXT, b"a"), place=1, flags=Flag.LAST)],
    ids=["aborted", "completed"],
)
def test_requests_for_missing_blocks_cannot_pile_up_for_a_peer_that_does_not_read(ending):
    receiver = SimulatedLine().relay.receiver
    receiver.add(Opcode.BINARY, piece((Record.REFERENCE, digest_of(b"a", SCOPE)), size=1), True)
    with pytest.raises(EncodingError, match="before its missing blocks were asked for"):
        receiver.add(Opcode.BINARY, ending, True)


def test_a_sender_keeps_within_the_receivers_bound_on_open_transfers():
    line = SimulatedLine(round_trip_s=0.01)
    for number in range(wire.OPEN_TRANSFERS + 50):
        line.peer.send(request(str(number), [picture(20_000)], requester=str(number)))
    line.run()
    assert len(line.relay.arrived) == wire.OPEN_TRANSFERS + 50


@given(
    st.lists(
        st.builds(lambda kind, data: bytes([kind]) + data, st.integers(0, 9), st.binary())
        | st.builds(
            lambda kind, body: bytes([kind]) + orjson.dumps(body),
            st.sampled_from([Kind.CHUNKS, Kind.HEARTBEAT]),
            st.lists(st.sampled_from(JUNK), max_size=4),
        )
        | st.builds(lambda kind, data: piece((kind, data)), st.integers(0, 4), st.binary()),
        max_size=4,
    )
)
def test_junk_raises_only_the_encodings_errors(messages):
    line = SimulatedLine()
    line.cost_of(Frame(Type.MODELS, {"a": [1, {"b": 2}]}, Role.BRIDGES))
    line.cost_of(Frame(Type.CHUNK, {"requestId": "r", "seq": 0, "content": "a"}))
    with contextlib.suppress(EncodingError, FrameTooLargeError, JunkFrameError):
        for message in messages:
            line.relay.take((Opcode.BINARY, message, True))
    assert line.relay.cache.size < MIB


@given(
    st.lists(st.tuples(st.sampled_from("xyz"), st.dictionaries(st.sampled_from("ab"), json_values)))
)
def test_any_heartbeats_arrive_unchanged(heartbeats):
    line = SimulatedLine()
    for sender, payload in heartbeats:
        line.relay.send(Frame(Type.MODELS, payload, Role.BRIDGES, sender))
    line.run()
    assert repr([(frame.sender, frame.payload) for frame in line.peer.arrived]) == repr(heartbeats)


def test_a_heartbeats_value_may_change_to_an_equal_one_of_another_type():
    line = SimulatedLine()
    for value in (b"1", b"true", b"1.0", b"[0]", b"[false]", b'"\\ud83d"', b"9" * 30):
        forward(line, b'{"type":"llm_models","to":"bridges","payload":{"a":%s}}' % value)


def test_a_heartbeat_is_compared_with_what_was_sent_and_not_with_its_later_state():
    line, payload = SimulatedLine(), {"models": []}
    for model in "ab":
        payload["models"].append(model)
        line.cost_of(Frame(Type.MODELS, payload, Role.BRIDGES))


@pytest.mark.parametrize("kind", [b"llm_models", b"llm_chunk"])
@pytest.mark.parametrize(("count", "frame_bytes"), [(6000, MIB), (6000, 70_000), (1500, 20_000)])
def test_a_frame_that_grows_when_it_is_encoded_again_arrives(kind, count, frame_bytes):
    limits = Limits(frame_bytes=frame_bytes, envelope_bytes=2000, request_id_bytes=1000)
    payload = b'{"requestId":"r","seq":0,"numbers":[%s]}' % b",".join([b"1e15"] * count)
    data = b'{"type":"%s","to":"bridges","payload":%s}' % (kind, payload)
    forward(SimulatedLine(limits=limits), data)


chunks = st.fixed_dictionaries(
    {"requestId": st.sampled_from(["a", "b", "c" * 300]), "seq": st.integers(0, 2)},
    optional={
        "content": st.text(max_size=2) | st.none(),
        "reasoning": st.text(max_size=2),
        "attempt": st.integers(1, 2) | st.just("one"),
        "after": st.integers(0, 2**32) | st.none(),
    },
)
chunk_payloads = chunks | st.fixed_dictionaries({"batch": st.lists(chunks, max_size=4)})
frames_of_streams = st.builds(
    Frame, st.just(Type.CLUSTER_CHUNK), chunk_payloads, st.sampled_from([None, "g"]), st.just("b")
) | st.builds(Frame, st.just(Type.RESPONSE), st.just({"requestId": "a"}), st.none(), st.just("b"))


@given(st.lists(frames_of_streams))
def test_any_chunks_arrive_unchanged(sent):
    line = SimulatedLine()
    for frame in sent:
        line.relay.send(frame)
    line.run()
    assert line.peer.arrived == sent


def test_more_streams_than_slots_arrive_unchanged():
    line = SimulatedLine()
    sent = [
        Frame(Type.CHUNK, {"requestId": str(stream), "seq": seq, "content": f"{stream}.{seq}"})
        for seq in range(2)
        for stream in (*range(4100), 4099)
    ]
    for frame in sent:
        line.relay.send(frame)
    line.run()
    assert line.peer.arrived == sent
