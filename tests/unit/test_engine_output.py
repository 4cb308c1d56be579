import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.peers import user
from tokenroom import ContextExceededError, Limits, ModelError
from tokenroom_boxagent.engines import engine_errors
from tokenroom_boxagent.engines.sse import EventParser
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_protocol.work.chat import ChatRequest

lines = st.text(st.characters(exclude_characters="\r\n", exclude_categories=["Cs"]), max_size=8)


@given(
    events=st.lists(st.lists(lines | st.just("a\u2028b\x85c\x0b"), min_size=1, max_size=3)),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    start=st.sampled_from(["", "\ufeff"]),
    noise=st.sampled_from([[], [": comment"], ["event: x", "id: 1", "retry: 5"]]),
    cuts=st.lists(st.integers(0, 120)),
)
def test_an_event_stream_reads_the_same_wherever_it_is_cut(events, newline, start, noise, cuts):
    rows = [row for event in events for row in [*(f"data: {x}" for x in event), *noise, ""]]
    stream = (start + "".join(row + newline for row in rows)).encode()
    edges = [0, *sorted(cuts), len(stream) + 200]
    parser = EventParser(1000)
    read = [e for a, b in itertools.pairwise(edges) for e in parser.feed(stream[a:b])]
    assert [data.decode() for data in read] == ["\n".join(event) for event in events]


def test_a_byte_order_mark_counts_only_at_the_start():
    parser = EventParser(1000)
    assert parser.feed(b"data: a\n\ndata: b\n\n") == [b"a", b"b"]
    assert parser.feed("\ufeffdata: c\n\n".encode()) == []


@pytest.mark.parametrize("endless", [b"x" * 2000, b"data: x\n" * 1000, b"data: %2000b\n\n" % b"x"])
def test_an_endless_event_is_refused(endless):
    with pytest.raises(ModelError, match="frame_bytes"):
        EventParser(1000).feed(endless)


def result_of(pieces, finish_reason="stop"):
    answer = PartialAnswer(lambda _: None, Limits())
    for piece in pieces:
        answer.add_call(*piece)
    answer.finish_reason = finish_reason
    return answer.result()


@pytest.mark.parametrize(
    "pieces",
    [
        [(0, "x", "f", '{"a"'), (1, "y", "f", '{"a"'), (0, "", "", ":1}"), (1, "", "", ":2}")],
        [(0, "", "f", '{"a":1}'), (0, "", "f", '{"a":2}')],
        [(None, "", "f", '{"a"'), (None, "", "", ":1}"), (None, "", "f", '{"a":2}')],
        [(0, "x", "f", '{"a":1}'), (0, "x", "f", '{"a":2}')],
        [(0, "x", "f", '{"a"'), (0, "x", "f", ":1}"), (1, "y", "f", ""), (1, "y", "f", '{"a":2}')],
        [(0, "x", "f", ""), (0, "", "", '{"a":1}'), (0, "y", "f", ""), (0, "", "", '{"a":2}')],
    ],
)
def test_sloppy_tool_calls_become_distinct_calls_with_ids(pieces):
    result = result_of(pieces)
    assert [call.function.arguments for call in result.tool_calls] == ['{"a":1}', '{"a":2}']
    ids = {call.id for call in result.tool_calls}
    assert len(ids) == 2
    assert all(len(made) == 9 and made.isalnum() for made in ids - {"x", "y"})
    assert result.finish_reason == "tool_calls"


def test_broken_arguments_are_an_error_unless_the_limit_cut_them_off():
    pieces = [(0, "x", "f", "{}"), (1, "y", "f", '{"a')]
    with pytest.raises(ModelError, match="not a JSON object"):
        result_of(pieces)
    result = result_of(pieces, "length")
    assert ([call.id for call in result.tool_calls], result.finish_reason) == (["x"], "length")


def classify(status, body):
    request = ChatRequest.from_payload({"messages": user("word " * 100)})
    return engine_errors.classify(status, json.dumps(body).encode(), request, 256)


@pytest.mark.parametrize(
    ("body", "numbers"),
    [
        ({"error": {"message": "exceeds", "n_prompt_tokens": 431, "n_ctx": 256}}, (431, 256)),
        (
            {
                "error": {
                    "message": "This model's maximum context length is 4096 tokens. However, "
                    "your prompt contains at least 4097 input tokens"
                }
            },
            (4097, 4096),
        ),
        (
            {
                "object": "error",
                "message": "Input length (900 tokens) exceeds the maximum allowed length "
                "(512 tokens)",
            },
            (900, 512),
        ),
        (
            {
                "message": "The input (900 tokens) is longer than the model's "
                "context length (512 tokens)"
            },
            (900, 512),
        ),
        ({"error": "the input length exceeds the context length"}, (257, 256)),
        ({"error": "the prompt is longer than the context length"}, (257, 256)),
        ({"error": '{"error":{"n_prompt_tokens":431,"n_ctx":200}}'}, (431, 200)),
        ({"error": "Trying to keep the first 900 tokens when context overflows"}, (900, 256)),
        ({"error": "Cannot truncate prompt with n_keep (900) >= n_ctx (512)"}, (900, 512)),
    ],
)
def test_an_overflow_is_recognised_with_the_engines_numbers(body, numbers):
    error = classify(400, body)
    assert isinstance(error, ContextExceededError)
    assert (error.prompt_tokens, error.ctx) == numbers


@pytest.mark.parametrize(
    ("status", "body", "code"),
    [
        (503, {"error": {"message": "Loading model"}}, "box_offline"),
        (
            200,
            {"error": {"code": 500, "message": "Context size has been exceeded."}},
            "box_offline",
        ),
        (500, {"error": {"message": "template failed"}}, "model_error"),
        (400, ["odd"], "model_error"),
    ],
)
def test_only_the_engines_own_trouble_is_worth_another_card(status, body, code):
    assert classify(status, body).code == code
