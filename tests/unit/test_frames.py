import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Opcode

from tokenroom_common.backoff import Backoff
from tokenroom_common.inbox import FrameTooLargeError, Inbox
from tokenroom_common.outbox import Outbox
from tokenroom_common.transcript import FinishedTranscripts, Transcript
from tokenroom_protocol import frames
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.frames import Frame, JunkFrameError, Role, TooDeepError, Type
from tokenroom_protocol.limits import PIECE_BYTES, Limits
from tokenroom_protocol.payloads import RawOutcome
from tokenroom_protocol.work.base import Delta

LIMITS = Limits()


def nested(depth):
    """A frame whose JSON is `depth` levels deep."""
    inner = "[" * (depth - 2) + "]" * (depth - 2)
    return f'{{"type":"llm_request","payload":{{"requestId":"r","x":{inner}}}}}'.encode()


def test_a_frame_has_a_timestamp_and_only_the_addresses_it_needs():
    bare = json.loads(frames.encode(Frame(Type.MODELS, {}), None, LIMITS))
    assert set(bare) == {"type", "payload", "timestamp"}
    assert bare["timestamp"] > 1.7e12
    data = frames.encode(Frame(Type.MODELS, {"a": 1}, to="b"), "me", LIMITS)
    assert frames.decode(data, LIMITS) == Frame(Type.MODELS, {"a": 1}, "b", "me")


def test_nesting_is_allowed_up_to_the_limit():
    assert frames.decode(nested(128), LIMITS).request_id == "r"
    with pytest.raises(TooDeepError, match="json_depth: 128"):
        frames.decode(nested(129), LIMITS)
    with pytest.raises(TooDeepError, match="json_depth: 128"):
        frames.decode(nested(129) + b" " * 100_000, LIMITS)
    with pytest.raises(TooDeepError, match="json_depth: 10"):
        frames.decode(nested(11), Limits(json_depth=10))
    with pytest.raises(JunkFrameError):
        frames.decode(nested(200_000), LIMITS)


def test_brackets_in_text_are_not_nesting():
    data = frames.encode(Frame(Type.REQUEST, {"text": "[{" * 1000}), None, LIMITS)
    assert frames.decode(data, LIMITS).payload["text"].count("[") == 1000


def test_half_an_emoji_becomes_a_replacement_character():
    data = b'{"type":"llm_request","payload":{"text":"a\\ud83d b\\ud83d\\ude00"}}'
    assert frames.decode(data, LIMITS).payload["text"] == "a\ufffd b\U0001f600"


def test_a_frame_past_the_limit_is_never_sent():
    small = Limits(frame_bytes=1000, envelope_bytes=200, request_id_bytes=100)
    with pytest.raises(BadRequestError, match="frame_bytes: 1000"):
        frames.encode(Frame(Type.REQUEST, {"text": "x" * 1000}), None, small)


@given(st.binary(max_size=200) | st.text(max_size=200).map(str.encode))
def test_junk_raises_only_the_junk_error(data):
    with pytest.raises(JunkFrameError):
        frames.decode(data, LIMITS)


def carry(outbox, inbox):
    while outbox.size:
        if (data := inbox.add(*outbox.pop())) is not None:
            yield data


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([1, PIECE_BYTES, 3 * PIECE_BYTES]))),
    st.booleans(),
)
def test_every_frame_arrives_and_each_request_keeps_its_order(plan, pieces):
    outbox, inbox = Outbox(1 << 30, pieces=pieces), Inbox(LIMITS, pieces=pieces)
    sent = [f"{name}{n:04}".encode() + b"." * size for n, (name, size) in enumerate(plan)]
    for data in sent:
        assert outbox.put(Frame(Type.CHUNK, {"requestId": chr(data[0])}), data)
    arrived = list(carry(outbox, inbox))
    assert sorted(arrived, key=lambda data: data[0]) == sorted(sent)
    assert outbox.size == 0


def test_heartbeats_and_other_requests_pass_a_large_frame_that_is_under_way():
    outbox, inbox = Outbox(1 << 30, pieces=True), Inbox(LIMITS, pieces=True)
    large = b"L" * (10 * PIECE_BYTES)
    outbox.put(Frame(Type.REQUEST, {"requestId": "large"}), large)
    assert inbox.add(*outbox.pop()) is None
    outbox.put(Frame(Type.RESPONSE, {"requestId": "job"}, follows="large"), b"cancel")
    outbox.put(Frame(Type.CHUNK, {"requestId": "other"}), b"chunk")
    outbox.put(Frame(Type.MODELS, {}, to=Role.BRIDGES), b"heartbeat")
    assert list(carry(outbox, inbox)) == [b"heartbeat", b"chunk", large, b"cancel"]


def test_pieces_cannot_add_up_past_the_frame_limit():
    inbox = Inbox(Limits(frame_bytes=100_000), pieces=True)
    inbox.add(Opcode.BINARY, b"\x00" + b"x" * 60_000, True)
    with pytest.raises(FrameTooLargeError):
        inbox.add(Opcode.BINARY, b"\x00" + b"x" * 60_000, True)


def test_finished_jobs_are_bounded_by_age_and_size():
    jobs = FinishedTranscripts(Limits(resume_s=30, resume_bytes=7000))
    transcript = Transcript("r")
    transcript.add(Delta("x" * 1000))
    transcript.finish(RawOutcome({"content": "x" * 1000}))
    for now, key in enumerate("abc"):
        jobs.keep(key, transcript, now)
    assert [key for key in "abc" if jobs.get(key)] == ["b", "c"]
    jobs.expire(31)
    assert [key for key in "abc" if jobs.get(key)] == ["c"]


def test_backoff_grows_with_jitter_and_resets_only_after_a_healthy_spell():
    backoff = Backoff(first_s=1, longest_s=8, healthy_s=60)
    pauses = [backoff.next_delay(59) for _ in range(6)]
    for pause, most in zip(pauses, [1, 2, 4, 8, 8, 8], strict=True):
        assert most / 2 <= pause <= most
    assert len(set(pauses)) == 6
    assert backoff.next_delay(60) <= 1
