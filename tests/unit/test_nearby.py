"""An engine's HTTP answer, however the network cuts it."""

import asyncio
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenroom_boxagent.engines.nearby import Answer, BrokenAnswerError, Whole

OK = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n"
JSON = b"HTTP/1.1 200 OK\r\ncontent-type: Application/JSON; charset=utf-8\r\n\r\n{}"


def read(pieces, take=None, most_bytes=1000):
    async def run():
        taken = []
        answer = Answer(b"", take or (lambda data: bool(taken.append(data))), most_bytes)
        for piece in pieces:
            answer.data_received(piece)
        answer.connection_lost(None)
        return answer.outcome.exception() or answer.outcome.result(), b"".join(taken)

    outcome, taken = asyncio.run(run())
    return type(outcome) if isinstance(outcome, Exception) else outcome, taken


@given(
    st.sampled_from(
        [
            (CHUNKED + b"0\r\n\r\n", None, b"abc"),
            (b"HTTP/1.1 100 Continue\r\n\r\n" + CHUNKED + b"0\r\n\r\n", None, b"abc"),
            (OK + b"Content-Length: 3\r\n\r\nabc", None, b"abc"),
            (b"HTTP/1.0 200 OK\r\n\r\nabc", None, b"abc"),
            (JSON, Whole(200, b"{}"), b""),
            (b"HTTP/1.1 400 Bad\r\nContent-Length: 2\r\n\r\nno", Whole(400, b"no"), b""),
            (CHUNKED, BrokenAnswerError, b"abc"),
            (CHUNKED + b"proxy error", BrokenAnswerError, b"abc"),
            (OK + b"Content-Length: 9\r\n\r\nabc", BrokenAnswerError, b"abc"),
            (OK, BrokenAnswerError, b""),
            (b"SSH-2.0\r\n", BrokenAnswerError, b""),
            (b"", BrokenAnswerError, b""),
        ]
    ),
    st.sets(st.integers(1, 120)),
)
def test_an_answer_is_the_same_wherever_it_is_cut(case, cuts):
    data, *expected = case
    edges = [0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]
    pieces = [data[start:end] for start, end in itertools.pairwise(edges) if start < end]
    assert list(read(pieces)) == expected


def test_what_the_reader_raises_is_the_outcome():
    assert read([CHUNKED], lambda _: 1 / 0)[0] is ZeroDivisionError


@pytest.mark.parametrize(
    ("start", "expected"),
    [(OK + b"X: ", BrokenAnswerError), (JSON, Whole(200, b"{}" + b"x" * 1200))],
)
def test_an_endless_head_or_body_is_cut_off(start, expected):
    assert read([start, *[b"x" * 600] * 9, b"\r\n\r\n"])[0] == expected
