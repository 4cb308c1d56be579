"""What crosses the lines of a running room, and what one peer's traffic does to the others."""

import asyncio
import json

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from tests.support.cluster import TOKEN
from tests.support.peers import user
from tests.support.simulated_line import picture, text
from tests.support.waiting import stop, until
from tokenroom_common.connection import COMPACT_HEADER, PIECES_HEADER
from tokenroom_common.line import wire
from tokenroom_common.line.wire import Flag, Kind
from tokenroom_protocol.limits import Limits
from tokenroom_relay.throttle import Throttle

HISTORY = [
    {"role": ("user", "assistant")[turn % 2], "content": text(4000, turn * 4000)}
    for turn in range(100)
]


async def behind_lines(cluster, **line_options):
    """A room whose client and box are each behind a line. Returns the two lines."""
    await cluster.relay()
    await cluster.bridge()
    cluster.boxes = [await cluster.box("b", ctx=1_000_000)]
    line = await cluster.line(**line_options)
    cluster.ask = await cluster.client(line.url)
    await cluster.serving(1)
    return line, cluster.boxes[0].line


async def bytes_for(lines, asking):
    before = [line.carried for line in lines]
    await asking
    return [line.carried - start for line, start in zip(lines, before, strict=True)]


async def test_a_conversation_crosses_each_line_once_and_again_after_a_restart(cluster):
    lines = await behind_lines(cluster)

    async def turn(word):
        assert (await cluster.ask.chat([*HISTORY, *user(word)])).content == word
        assert cluster.boxes[0].engine.requests[-1]["messages"][:100] == HISTORY

    assert all(80_000 < size < 150_000 for size in await bytes_for(lines, turn("one")))
    assert all(size < 15_000 for size in await bytes_for(lines, turn("two")))
    await stop(cluster.relay_task)
    await cluster.relay()
    assert all(size > 80_000 for size in await bytes_for(lines, turn("three")))


async def test_a_caller_of_a_gateway_gains_nothing_from_anothers_conversation(cluster):
    line, box_line = await behind_lines(cluster)
    http = await cluster.gateway(rvs_url=[line.url])

    async def turn(key):
        body = {"model": "m", "messages": [*HISTORY, *user("hi")]}
        headers = {"Authorization": f"Bearer {key}"}
        async with http.post("/v1/chat/completions", json=body, headers=headers) as response:
            assert (await response.json())["choices"][0]["message"]["content"] == "hi"

    await turn("ann")
    assert all(size > 80_000 for size in await bytes_for([line, box_line], turn("bob")))
    assert all(size < 15_000 for size in await bytes_for([line, box_line], turn("ann")))


async def test_a_relay_that_has_forgotten_the_content_costs_no_error(cluster):
    cluster.limit(relay_cache_bytes=50_000)
    lines = await behind_lines(cluster)
    await cluster.ask.chat([*HISTORY, *user("one")])
    assert min(await bytes_for(lines, cluster.ask.chat([*HISTORY, *user("two")]))) > 80_000
    assert cluster.boxes[0].engine.requests[-1]["messages"][:100] == HISTORY


async def test_an_upload_goes_on_where_its_connection_broke(cluster):
    line, _ = await behind_lines(cluster, bytes_per_s=3_000_000)
    content = [picture(2_000_000)]
    asking = asyncio.create_task(cluster.ask.chat(user(content)))
    await until(lambda: line.carried > 1_200_000)
    line.cut()
    await asking
    assert cluster.boxes[0].engine.requests[-1]["messages"][0]["content"] == content
    assert line.carried < 2_600_000


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (bytes([99, 0, 0, 0, 0]), 1002),
        (wire.PIECE.pack(Kind.PIECE, 0, 0, Flag.FIRST) + wire.OPENING.pack(2**40, b""), 1009),
    ],
    ids=["malformed", "too large"],
)
async def test_a_peer_that_breaks_the_encoding_is_told_and_dropped_alone(cluster, message, code):
    await cluster.start()
    url, headers = f"{cluster.url}/?token={TOKEN}&address=x", {COMPACT_HEADER: "mine"}
    async with connect(url, additional_headers=headers, proxy=None) as socket:
        await socket.send(message)
        with pytest.raises(ConnectionClosed) as closed:
            await socket.recv()
    assert closed.value.rcvd.code == code
    assert (await cluster.ask.chat("fine")).content == "fine"


async def test_the_bridges_hear_of_a_box_whose_frame_is_still_arriving(cluster):
    await cluster.relay()
    bridge = await cluster.program("&address=bridge&role=bridges")
    box = await cluster.program("&address=box&role=boxes", additional_headers={PIECES_HEADER: "1"})
    await box.send("llm_peer_heard", {"address": "forged"}, to="bridges")

    async def is_heard():
        await box.socket.send(b"\x00" + b" " * 200)
        return bridge.got("llm_peer_heard")

    assert (await until(is_heard))[0] == {"address": "box"}


async def test_a_flood_waits_while_anothers_request_passes_and_loses_nothing(cluster):
    cluster.limit(peer_frames_per_s=200)
    await cluster.start()
    flooder = await cluster.program("&address=flooder")
    for number in range(3000):
        await flooder.send(
            "llm_cluster_models_request", {"requestId": f"{number}"}, from_="flooder"
        )
    assert (await cluster.ask.chat("passing")).content == "passing"
    await flooder.expect("llm_cluster_models", "100")
    answered = [payload["requestId"] for payload in flooder.got("llm_cluster_models")]
    assert answered == [f"{number}" for number in range(len(answered))]
    assert len(answered) < 2000
    flooder.socket.transport.abort()


async def test_a_burst_arrives_whole_though_its_sender_leaves_at_once(cluster):
    cluster.limit(peer_frames_per_s=1000)
    await cluster.relay()
    listener = await cluster.program()
    async with connect(f"{cluster.url}/?token={TOKEN}", proxy=None) as socket:
        for number in range(500):
            await socket.send(
                json.dumps({"type": "llm_models", "payload": {"requestId": f"{number}"}})
            )
    await listener.expect("llm_models", count=500)


def test_the_throttle_allows_a_short_burst_and_then_its_rate():
    throttle, now = Throttle(Limits(peer_frames_per_s=100)), 1000.0
    waits = []
    for _ in range(125):
        waits.append(throttle.wait_after(100, now))
        now += waits[-1]
    assert not any(waits[:25])
    assert now == pytest.approx(1001)
    assert throttle.wait_after(640 * 1024, now) == pytest.approx(0.11)
