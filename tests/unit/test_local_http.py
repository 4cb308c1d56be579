"""An engine's HTTP response, however the network cuts it."""

import asyncio
import contextlib
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenroom_boxagent.engines.local_http import (
    BrokenResponseError,
    LocalClient,
    Response,
    ResponseReader,
)
from tokenroom_protocol.limits import Limits

OK = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n"
JSON = b"HTTP/1.1 200 OK\r\ncontent-type: Application/JSON; charset=utf-8\r\n\r\n{}"


def read(pieces, on_data=None, most_bytes=1000):
    async def run():
        taken = []
        reader = ResponseReader(on_data or (lambda data: bool(taken.append(data))), most_bytes)
        for piece in pieces:
            reader.feed(piece)
        reader.feed_eof(clean=True)
        return reader.outcome.exception() or reader.outcome.result(), b"".join(taken)

    outcome, taken = asyncio.run(run())
    return type(outcome) if isinstance(outcome, Exception) else outcome, taken


@given(
    st.sampled_from(
        [
            (CHUNKED + b"0\r\n\r\n", None, b"abc"),
            (b"HTTP/1.1 100 Continue\r\n\r\n" + CHUNKED + b"0\r\n\r\n", None, b"abc"),
            (OK + b"Content-Length: 3\r\n\r\nabc", None, b"abc"),
            (b"HTTP/1.0 200 OK\r\n\r\nabc", None, b"abc"),
            (JSON, Response(200, b"{}"), b""),
            (b"HTTP/1.1 400 Bad\r\nContent-Length: 2\r\n\r\nno", Response(400, b"no"), b""),
            (CHUNKED, BrokenResponseError, b"abc"),
            (CHUNKED + b"proxy error", BrokenResponseError, b"abc"),
            (OK + b"Content-Length: 9\r\n\r\nabc", BrokenResponseError, b"abc"),
            (OK, BrokenResponseError, b""),
            (b"SSH-2.0\r\n", BrokenResponseError, b""),
            (b"", BrokenResponseError, b""),
        ]
    ),
    st.sets(st.integers(1, 120)),
)
def test_a_response_is_the_same_wherever_it_is_cut(case, cuts):
    data, *expected = case
    edges = [0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]
    pieces = [data[start:end] for start, end in itertools.pairwise(edges) if start < end]
    assert list(read(pieces)) == expected


def test_what_the_reader_raises_is_the_outcome():
    assert read([CHUNKED], lambda _: 1 / 0)[0] is ZeroDivisionError


@pytest.mark.parametrize(
    ("start", "expected"),
    [(OK + b"X: ", BrokenResponseError), (JSON, Response(200, b"{}" + b"x" * 1200))],
)
def test_an_endless_head_or_body_is_cut_off(start, expected):
    assert read([start, *[b"x" * 600] * 9, b"\r\n\r\n"])[0] == expected


@pytest.mark.parametrize(
    ("reuse", "after_first", "connections", "second"),
    [
        (True, "serves", 1, None),
        (False, "serves", 2, None),
        (True, "hangs up", 2, None),
        (True, "dies", 1, BrokenResponseError),
    ],
)
async def test_a_connection_is_used_again_and_a_stale_one_costs_no_request(
    reuse, after_first, connections, second
):
    served = []

    async def attend(reader, writer):
        served.append(writer)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            for turn in itertools.count():
                if not await reader.read(100) or (turn and after_first != "serves"):
                    break
                writer.write(CHUNKED + b"0\r\n\r\n")
            if after_first == "dies":
                server.close()

    server = await asyncio.start_server(attend, "127.0.0.1", 0)
    client = LocalClient(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", Limits())
    with contextlib.closing(server), contextlib.closing(client):
        assert await client.post(b"?", lambda _: False, reuse=reuse) is None
        with pytest.raises(second) if second else contextlib.nullcontext():
            assert await client.post(b"?", lambda _: False, reuse=reuse) is None
    assert len(served) == connections
