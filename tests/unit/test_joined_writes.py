"""A whole response leaves in one write, and nothing that was held is lost."""

from types import SimpleNamespace

import pytest

from tokenroom_gateway.joined_writes import JoinedResponse, JoiningTransport


async def respond(*, closes=False, fails=False):
    """Send a response as uvicorn does, write once more, and return what the socket got."""
    got = []
    transport = JoiningTransport(
        SimpleNamespace(
            write=got.append, close=lambda: got.append("close"), is_closing=lambda: "close" in got
        )
    )

    async def send(message):
        if "body" in message and fails:
            raise RuntimeError
        transport.write(message.get("body", b"head "))
        if "body" in message and closes:
            transport.close()

    scope = {"type": "http", "state": {"transport": transport}}
    if fails:
        with pytest.raises(RuntimeError):
            await JoinedResponse(b"body")(scope, None, send)
    else:
        await JoinedResponse(b"body")(scope, None, send)
    if not closes:
        transport.write(b"next")
    return got


async def test_head_and_body_leave_together_and_later_writes_at_once():
    assert await respond() == [b"head body", b"next"]


async def test_the_response_leaves_before_its_connection_closes():
    assert await respond(closes=True) == [b"head body", "close"]


async def test_a_failed_response_holds_nothing_back():
    assert await respond(fails=True) == [b"head ", b"next"]
