"""A link whose relay, or whose own line, falls silent."""

import asyncio
import contextlib
import os

import pytest

from tests.support.waiting import until
from tokenroom_common.link import WebSocketLink
from tokenroom_protocol.frames import Role
from tokenroom_protocol.interfaces import LinkDown, LinkUp
from tokenroom_protocol.messages import ClusterRequest, ListCards
from tokenroom_protocol.payloads import RawWork


async def link_over(cluster, urls, role=Role.BOXES):
    """Return a link that keeps sending, unless it is a client's, and its events."""
    link, events = WebSocketLink(cluster.settings(rvs_url=urls), role), []

    async def beat():
        while True:
            link.send(ListCards(to="nobody"))
            await asyncio.sleep(0.02)

    cluster.run(link.run(events.append))
    await until(lambda: events)
    link.send(ListCards(to="nobody"))
    if role is not Role.CLIENTS:
        cluster.run(beat())
    return link, events


async def test_a_waiting_client_moves_to_the_spare_without_leaving_the_room(cluster):
    cluster.limit(link_reply_s=1, link_silence_s=600, heartbeat_s=30, box_silence_s=60)
    await cluster.relay()
    bridge = await cluster.program("&address=b&role=bridges")
    frozen, spare = await cluster.line(), await cluster.line()
    link, events = await link_over(cluster, [frozen.url, spare.url], Role.CLIENTS)
    frozen.open.clear()
    await until(lambda: len(events) == 3)
    assert [type(event) for event in events] == [LinkUp, LinkDown, LinkUp]
    frozen.open.set()
    link.send(ListCards(request_id="moved", to="b"))
    await bridge.expect("llm_models_request", "moved")
    assert bridge.got("llm_peer_left") == []


async def test_small_frames_behind_a_stuck_upload_are_no_sign_of_the_relays_life(cluster):
    cluster.limit(link_reply_s=1, link_silence_s=600)
    await cluster.relay()
    frozen, spare = await cluster.line(), await cluster.line()
    link, events = await link_over(cluster, [frozen.url, spare.url], Role.CLIENTS)
    frozen.open.clear()
    noise = RawWork({"prompt": os.urandom(500_000).hex()})
    link.send(ClusterRequest(request_id="large", to="nobody", work=noise))

    async def has_moved():
        link.send(ListCards(to="nobody"))  # the socket's buffer takes hundreds of these
        await asyncio.sleep(0.12)
        return len(events) == 3

    await until(has_moved)
    assert [type(event) for event in events] == [LinkUp, LinkDown, LinkUp]


async def test_a_stall_of_the_only_line_costs_no_reconnect(cluster):
    cluster.limit(link_reply_s=1)
    await cluster.relay()
    line = await cluster.line()
    link, events = await link_over(cluster, [line.url], Role.BRIDGES)
    line.open.clear()
    await until(lambda: not link.hearing)
    await asyncio.sleep(cluster.limits.link_reply_s)  # nothing is to happen
    line.open.set()
    await until(lambda: link.hearing)
    assert events == [LinkUp(extensions=True)]


@pytest.mark.parametrize("refuses", [True, False], ids=["spare is down", "spare stalls too"])
async def test_a_link_stays_with_a_slow_relay_if_the_spare_is_no_better(cluster, refuses):
    ended_dials = []

    async def spare(reader, writer):
        with contextlib.closing(writer):
            await reader.read(1 if refuses else -1)
        ended_dials.append(writer)

    cluster.limit(link_reply_s=1, heartbeat_s=30, box_silence_s=60)  # no check of the relays dials
    await cluster.relay()
    slow, server = await cluster.line(), await asyncio.start_server(spare, "127.0.0.1", 0)
    cluster.exits.callback(server.close)
    urls = [slow.url, f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"]
    link, events = await link_over(cluster, urls)
    slow.open.clear()
    await until(lambda: len(ended_dials) >= (2 if refuses else 1))
    slow.open.set()
    await until(lambda: link.hearing)
    assert events == [LinkUp(extensions=True)]


async def test_a_dead_connection_to_the_only_relay_is_replaced_before_it_is_closed(cluster):
    cluster.limit(link_reply_s=0.2, link_silence_s=600)
    await cluster.relay()
    bridge = await cluster.program("&address=b&role=bridges")
    line = await cluster.line()
    link, events = await link_over(cluster, [line.url])
    link._connection._transport.pause_reading()  # as if a router had forgotten the connection
    await until(lambda: len(events) >= 3)
    assert "limit link_reply_s" in events[1].reason
    link.send(ListCards(request_id="back", to="b"))
    await bridge.expect("llm_models_request", "back")
    assert bridge.got("llm_peer_left") == []
