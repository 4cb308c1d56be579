import asyncio
import json
import socket

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.support.cluster import TOKEN
from tests.support.peers import BASE_TYPES
from tests.support.waiting import until
from tokenroom_protocol.frames import Role
from tokenroom_protocol.messages import BoxRequest
from tokenroom_relay.memory import MemoryLink

JUNK = [
    "",
    "not json",
    "[]",
    '"text"',
    '{"type":"llm_request"}',
    '{"type":"llm_request","payload":[]}',
    '{"type":"llm_request","payload":{"requestId":5}}',
    '{"type":"llm_request","payload":{"requestId":null}}',
    '{"type":"llm_request","payload":{"x":NaN}}',
    '{"type":"llm_request","payload":{}}{"type":"llm_request","payload":{}}',
    '{"type":["llm_request"],"payload":{}}',
    '{"type":"something_else","payload":{}}',
    '{"type":"llm_request","payload":{},"to":5}',
    '{"type":"llm_request","payload":{},"from":{}}',
    '{"type":"llm_request","payload":{},"from":"bridges"}',
    '{"type":"llm_peer_left","payload":{"address":"x"}}',
    "[" * 100_000,
    b'{"type":"llm_request","payload":{}}',
]


async def settle(sender, *listeners):
    """Frames keep their order, so once this one is through, all earlier ones are."""
    marker = f"marker-{len(listeners[0].frames)}"
    await sender.send("llm_models", {"requestId": marker})
    for listener in listeners:
        await listener.expect("llm_models", marker)
        listener.frames = [f for f in listener.frames if f["payload"].get("requestId") != marker]


async def test_a_frame_reaches_every_other_peer_of_its_room_unchanged(cluster):
    await cluster.relay(tokens=[TOKEN, "other"])
    sender, first, second = [await cluster.program() for _ in range(3)]
    stranger, neighbour = [await cluster.program(token="other") for _ in range(2)]
    frames = [{"type": t, "payload": {"requestId": "r"}, "extra": "é"} for t in sorted(BASE_TYPES)]
    for frame in frames:
        await sender.socket.send(json.dumps(frame))
    await settle(sender, first, second)
    await settle(neighbour, stranger)
    await settle(first, sender)
    assert first.frames == frames == second.frames[: len(frames)]
    assert sender.frames == stranger.frames == []


async def test_junk_is_dropped_and_its_sender_stays(cluster):
    await cluster.relay()
    sender, listener = await cluster.program(), await cluster.program()
    for junk in JUNK:
        await sender.socket.send(junk)
    await settle(sender, listener)
    assert listener.frames == sender.frames == []


async def test_an_addressed_frame_reaches_only_its_listeners(cluster):
    await cluster.relay()
    sender = await cluster.program()
    peers = {
        "one": await cluster.program("&address=one"),
        "boxes": await cluster.program("&address=two&role=boxes"),
        "legacy": await cluster.program(),
    }
    for to in [*peers, "nobody"]:
        await sender.send("llm_request", {"requestId": to}, to=to)
    await settle(sender, *peers.values())
    for to, peer in peers.items():
        assert peer.got("llm_request") == [{"requestId": to}]


async def test_a_program_that_only_says_from_gets_its_replies_and_its_leaving_is_told(cluster):
    await cluster.relay()
    bridge, program = await cluster.program("&address=b&role=bridges"), await cluster.program()
    await program.send("llm_cluster_request", {"requestId": "r"}, from_="me")
    await bridge.expect("llm_cluster_request")
    await bridge.send("llm_cluster_response", {"requestId": "r"}, to="me")
    await program.expect("llm_cluster_response")
    await program.close()
    assert await bridge.expect("llm_peer_left") == {"address": "me"}


async def test_the_newest_connection_wins_and_the_late_close_changes_nothing(cluster):
    await cluster.relay()
    bridge = await cluster.program("&address=b&role=bridges")
    old, new = [await cluster.program("&address=box") for _ in range(2)]
    await old.socket.wait_closed()
    assert "newer connection" in old.socket.close_reason
    await bridge.send("llm_request", {"requestId": "r"}, to="box")
    await new.expect("llm_request")
    await settle(new, bridge)
    assert bridge.frames == []


@pytest.mark.parametrize("query", ["", "?token=", "?token=wrong", "?token=%ff"])
async def test_a_wrong_token_is_refused(cluster, query):
    await cluster.relay()
    with pytest.raises(InvalidStatus, match="401"):
        await connect(f"{cluster.url}/{query}", proxy=None)


async def test_a_token_may_be_escaped_unescaped_or_a_bearer(cluster):
    await cluster.relay(tokens=["a+b/c="])
    bearer = await cluster.program(token="", additional_headers={"Authorization": "Bearer a+b/c="})
    raw, escaped = (
        await cluster.program(token="a+b/c="),
        await cluster.program(token="a%2Bb%2Fc%3D"),
    )
    await settle(bearer, raw, escaped)
    assert bearer.socket.response.headers["X-Tokenroom-Relay"] == "1"


@pytest.mark.parametrize(("limit", "token"), [("room_peers", "a"), ("relay_peers", "b")])
async def test_an_open_relay_takes_any_token_up_to_its_limits(cluster, limit, token):
    cluster.limit(**{limit: 2})
    await cluster.relay(tokens=None)
    first, second = await cluster.program(token="a"), await cluster.program(token="a")
    with pytest.raises(InvalidStatus, match="503") as caught:
        await cluster.program(token=token)
    assert limit in caught.value.response.body.decode()
    await settle(first, second)


async def test_16_mib_get_through_and_one_byte_more_closes_only_the_sender(cluster):
    await cluster.relay()
    sender, listener, other = [await cluster.program() for _ in range(3)]
    shell = '{"type":"llm_request","payload":{"x":"%s"}}'
    filling = "x" * ((16 << 20) - len(shell) + 2)
    await sender.socket.send(shell % filling)
    assert (await listener.expect("llm_request"))["x"] == filling
    await asyncio.gather(sender.socket.send(shell % (filling + "x")), return_exceptions=True)
    await sender.socket.wait_closed()
    assert sender.socket.close_code == 1009
    assert str(16 << 20) in sender.socket.close_reason
    await settle(other, listener)


@pytest.mark.parametrize(
    "limit", [{"backlog_bytes": 1 << 20, "write_stall_s": 600}, {"write_stall_s": 1}]
)
async def test_a_peer_that_stops_reading_is_dropped_and_delays_nobody(cluster, caplog, limit):
    cluster.limit(frame_bytes=200_000, **limit)
    await cluster.relay()
    small = socket.socket()
    small.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    small.connect(("127.0.0.1", cluster.port))
    frozen = await cluster.program("&address=frozen", sock=small)
    frozen.socket.transport.pause_reading()
    sender, bridge = await cluster.program(), await cluster.program("&address=b&role=bridges")
    for number in range(60):
        await sender.send("llm_request", {"requestId": str(number), "x": "x" * 100_000})
        await bridge.expect("llm_request", str(number))
    assert await bridge.expect("llm_peer_left") == {"address": "frozen"}
    await until(lambda: next(iter(limit)) in caplog.text)
    frozen.socket.transport.abort()


async def test_a_slow_reader_is_not_taken_for_a_stuck_one(cluster):
    cluster.limit(write_stall_s=1)
    await cluster.relay()
    sender, line = await cluster.program(), await cluster.line(bytes_per_s=1_000_000)
    async with connect(f"{line.url}/?token={TOKEN}", proxy=None, max_size=None) as slow:
        await sender.send("llm_request", {"x": "x" * 2_500_000})
        assert len(await slow.recv()) > 2_500_000


async def test_a_link_in_memory_survives_a_frame_that_its_role_trips_over(cluster, caplog):
    await cluster.relay()
    seen = []

    def handle(event):
        if isinstance(event, BoxRequest):
            seen.append(1 / event.work.fields["n"])

    cluster.run(MemoryLink(cluster.rooms, TOKEN, Role.BOXES).run(handle))
    program = await cluster.program()
    for n in (0, 1):
        await program.send("llm_request", {"n": n})
    await until(lambda: seen == [1])
    assert "frame_failed" in caplog.text
    caplog.clear()
