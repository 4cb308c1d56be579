"""Relays joined through a real NATS server."""

import signal

import nats
import pytest

from tests.support.cluster import TOKEN
from tests.support.nats import nats_node
from tests.support.peers import Program
from tests.support.ports import free_port
from tests.support.waiting import until
from tokenroom_cli.roles.relay import RelayRole
from tokenroom_common.relay_check import unjoined_relays


@pytest.fixture
def nats_url():
    with nats_node() as (url, _):
        yield url


async def relays(cluster, *joins):
    cluster.limit(heartbeat_s=0.5, box_silence_s=4)
    settings = {"rvs_url": [], "relay_port": 0, "rvs_token": [TOKEN, "other room"]}
    roles = [RelayRole(cluster.settings(nats=join, **settings), "") for join in joins]
    for role in roles:
        cluster.run(role.run())
    return roles


async def test_rooms_span_relays_stay_apart_and_carry_16_mib(nats_url, cluster):
    roles = await relays(cluster, [nats_url], [nats_url])
    await until(lambda: all(len(role.rooms.relay_ids()) == 2 for role in roles))
    watcher, seen = await nats.connect(nats_url), []
    cluster.exits.push_async_callback(watcher.close)

    async def note(message):
        seen.append(message.subject)

    await watcher.subscribe(">", cb=note)
    places = [(0, TOKEN), (1, TOKEN), (1, "other%20room")]
    sender, listener, stranger = [
        await Program.connect(f"{roles[n].url}/?token={t}") for n, t in places
    ]
    for program in (sender, listener, stranger):
        cluster.exits.push_async_callback(program.close)

    async def heard():
        await sender.send("llm_models", {"requestId": "hello"})
        return listener.frames

    await until(heard)
    shell = '{"type":"llm_request","payload":{"x":"%s"}}'
    filling = "x" * ((16 << 20) - len(shell) + 2)
    await sender.socket.send(shell % filling)
    assert (await listener.expect("llm_request"))["x"] == filling
    assert sender.frames == stranger.frames == []
    assert seen
    assert not [subject for subject in seen if TOKEN in subject]


async def test_peers_report_relays_that_are_not_joined(nats_url, cluster, caplog):
    first, second, alone = await relays(cluster, [nats_url], [nats_url], [])
    await until(lambda: len(first.rooms.relay_ids()) == 2)
    assert (
        await unjoined_relays(cluster.settings(rvs_url=[first.url, second.url, first.url])) is None
    )
    await cluster.client([first.url, alone.url])
    (report,) = await until(lambda: [r for r in caplog.records if r.message == "relays_not_joined"])
    assert f"{first.url} and {alone.url} are separate" in report.reason


@pytest.mark.parametrize("unsent_mib", [0, 15])
async def test_relays_meet_on_the_spare_when_their_nats_node_freezes(cluster, unsent_mib):
    with nats_node() as (first, node):
        port = free_port()
        roles = await relays(cluster, *[[first, f"nats://127.0.0.1:{port}"]] * 2)
        await until(lambda: all(len(role.rooms.relay_ids()) == 2 for role in roles))
        peer = await Program.connect(f"{roles[0].url}/?token={TOKEN}&address=a")
        with nats_node(port):
            places = [f"{role.url}/?token={TOKEN}" for role in roles]
            sender, listener = [await Program.connect(place) for place in places]
            for program in (peer, sender, listener):
                cluster.exits.push_async_callback(program.close)
            node.send_signal(signal.SIGSTOP)
            for _ in range(unsent_mib):
                await sender.send("llm_response", {"to": "nobody", "text": "x" * 2**20})
            await until(lambda: peer.socket.close_code)
            assert peer.socket.close_code == 1012  # so that it sends again what was lost

            async def heard():
                await sender.send("llm_models", {"requestId": "hello"})
                return listener.got("llm_models")

            await until(heard)
