"""Two faults at once, over real sockets and with real box agents."""

import asyncio

import pytest

from tests.support.peers import user
from tests.support.waiting import stop, until
from tokenroom import UnreachableError
from tokenroom._room_backend import RoomBackend
from tokenroom_common.link import WebSocketLink
from tokenroom_protocol import messages
from tokenroom_protocol.frames import Role
from tokenroom_protocol.interfaces import LinkUp
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.payloads import Raw
from tokenroom_protocol.work.chat import ChatRequest


@pytest.mark.parametrize("spare", ["a standby", "a restart"])
async def test_eight_streams_outlive_their_box_and_the_bridge(cluster, spare):
    await cluster.start(boxes=2, continues=["content"])
    active, seen = cluster.bridge_task, []

    async def has_standby():
        return (await room.overview()).standbys

    if spare == "a standby":
        room = RoomBackend(WebSocketLink(cluster.settings(), Role.CLIENTS), cluster.limits)
        cluster.run(room.stay_connected())
        await cluster.bridge()
        await until(has_standby)

    async def read(number):
        async with cluster.ask.stream(f"{number} a PAUSE b c", max_tokens=10) as stream:
            pieces = []
            async for delta in stream:
                pieces.append(delta.content)
                seen.append(delta)
            return pieces, await stream.result()

    reading = asyncio.gather(*map(read, range(8)))
    await until(lambda: len(seen) == 16)
    victim, survivor = cluster.boxes
    victim.line.open.clear()  # so that the bridge never learns of its end
    await stop(active)
    await victim.kill()
    victim.line.open.set()
    if spare == "a restart":
        await cluster.bridge()
    survivor.engine.go.set()
    answers = await reading
    assert [pieces for pieces, _ in answers] == [[str(n), " a", " b", " c"] for n in range(8)]
    assert {(r.usage.prompt_tokens, r.usage.completion_tokens) for _, r in answers} == {(7, 4)}
    assert sorted(result.attempts for _, result in answers) == [1] * 4 + [2] * 4


async def test_a_box_repeats_a_finished_stream_that_died_with_its_bridge(cluster):
    await cluster.start()
    box, line = cluster.boxes[0], await cluster.line()
    async with (await cluster.client(line.url)).stream("one PAUSE two") as stream:
        await anext(stream)
        line.accepting = False
        line.cut()
        box.engine.go.set()
        await until(lambda: not box.box.cards[0].in_flight)
        await cluster.ask.chat("first")
        await cluster.ask.chat("second")  # by now the box has been told that all has arrived
        await stop(cluster.bridge_task)
        await cluster.bridge()
        await cluster.serving(1)
        line.accepting = True
        assert [delta.content async for delta in stream] == [" two"]
    assert len(box.engine.requests) == 3


class UploadingLink:
    """Sends nothing, and has a backlog from the first request on until the test ends it."""

    hearing = True

    def __init__(self):
        self.unsent_bytes, self.requests, self.questions = 0, 0, 0

    def send(self, message):
        if isinstance(message, messages.ClusterRequest):
            self.requests += 1
            self.unsent_bytes += 100_000
        self.questions += isinstance(message, messages.ListModels)

    async def run(self, handle):
        self.handle = handle
        handle(LinkUp(extensions=True))
        await asyncio.Event().wait()


async def test_a_client_blames_a_silent_relay_and_not_the_bridge(cluster):
    link = UploadingLink()
    link.hearing = False
    backend = RoomBackend(link, Limits(list_timeout_s=0.01))
    cluster.run(backend.stay_connected())
    await backend.tried.wait()
    with pytest.raises(UnreachableError, match="The relay does not answer"):
        await backend.models()


async def test_a_client_neither_gives_up_nor_piles_up_copies_during_a_long_upload(cluster):
    link = UploadingLink()
    backend = RoomBackend(link, Limits(heartbeat_s=0.005, list_timeout_s=0.02))
    cluster.run(backend.stay_connected())
    asking = cluster.run(backend.run(ChatRequest(messages=user("x" * 100_000))))
    await until(lambda: link.questions > 20 or asking.done())
    for _ in range(3):
        link.handle(messages.BridgeAnnouncement(to="clients", listing=Raw({"models": []})))
    assert (link.requests, asking.done()) == (1, False)
    link.unsent_bytes = 0
    await until(lambda: link.requests == 2)
