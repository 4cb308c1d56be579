"""A box copies the library's weights from another box, through the relay."""

import asyncio
import itertools

import pytest

from tests.support.hub import ScriptedHub
from tests.support.stores import holder, quiet, stored_on, write_model
from tests.support.waiting import stop, until
from tokenroom_boxagent.weights import fetch, sender
from tokenroom_boxagent.weights.partial_file import partial_path
from tokenroom_common.link import WebSocketLink
from tokenroom_protocol import messages
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.interfaces import LinkUp

SIZE = 2_000_000
SLOW = 2_000_000


@pytest.fixture
async def room(cluster):
    """Only a relay: a copy needs no bridge."""
    cluster.limit(search_s=0.1, copy_stall_s=0.5, copy_trial_s=0.15, copy_wait_s=10)
    await cluster.relay()
    return cluster


async def with_model(room, node, size=SIZE, **settings):
    box = await holder(room, node, **settings)
    data = write_model(box.models / "m.gguf", size).read_bytes()
    (weights,) = await box.share("m.gguf")
    return box, weights, data


@pytest.fixture
def sent(monkeypatch):
    """Counts the bytes that each box sends. `sent.spoil(node, read)` chooses blocks to damage."""

    class Sent(dict):
        def spoil(self, node, read):
            return False

    counts, real = Sent(), sender._read_range

    def read_range(file, read):
        data, node = real(file, read), file.path.parts[file.path.parts.index("models") - 1]
        counts[node] = counts.get(node, 0) + (0 if read.hash_only else len(data or b""))
        return data[::-1] if counts.spoil(node, read) else data

    monkeypatch.setattr(sender, "_read_range", read_range)
    monkeypatch.setattr(fetch, "_REPAIRED_RANGE", 100_000)
    return counts


def covers(read, position):
    return read.offset <= position < read.offset + read.length


async def test_a_draining_box_sends_a_split_model_which_is_then_removable(room, sent):
    a, b = await holder(room, "a"), await holder(room, "b")
    names = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj-m.gguf"]
    contents = [write_model(a.models / name, seed=name).read_bytes() for name in names]
    own = write_model(b.models / "same-projector.gguf", seed=names[2])
    (weights,) = await a.share(names[0])
    await room.order("unload", node="a", drain=True)

    steps = []
    copies = b.contents(weights, lambda *step: steps.append(step)), b.contents(weights)
    assert await asyncio.gather(*copies) == [contents] * 2
    assert sent == {"a": 600_000}
    assert steps[-1] == (f"Copying {names[0]} from a", 900_000, 900_000)

    assert [stored.model for stored in await stored_on(room, "b")] == ["m"]
    assert "frees 1 MB" in await room.order("remove", model="m")
    assert b.whole_files == [own.name]


async def test_a_box_that_only_shares_an_engine_sends_too(room):
    engine = await room.engine()
    _, weights, data = await with_model(room, "a", engines=[engine.url])
    assert await (await holder(room, "b")).contents(weights) == [data]


async def test_a_file_that_has_left_the_library_is_not_sent(room):
    a, weights, _ = await with_model(room, "a")
    a.store.offer([])
    with pytest.raises(SetupError, match="No other box in the room has it"):
        await (await holder(room, "b")).store.obtain(weights, quiet)


@pytest.mark.parametrize("fault", ["sender's line", "receiver's line", "sender", "receiver"])
async def test_a_copy_resumes_after_losing(room, sent, fault):
    a, weights, data = await with_model(room, "a", bytes_per_s=SLOW)
    b = await holder(room, "b")
    copy = room.run(b.contents(weights))
    await until(lambda: b.partial_bytes > SIZE / 2)
    if fault.endswith("line"):
        (a if fault.startswith("sender") else b).running.line.cut()
    elif fault == "sender":
        await a.running.kill()
        (await holder(room, "a")).store.offer([weights])
    else:
        await stop(copy)
        await b.running.kill()
        assert b.whole_files == []
        copy = (await holder(room, "b")).contents(weights)
    assert await copy == [data]
    assert sent["a"] < 1.4 * SIZE


async def test_another_box_takes_over_from_a_dead_sender(room, sent):
    a, weights, data = await with_model(room, "a", bytes_per_s=SLOW)
    b = await holder(room, "b")
    copy = room.run(b.contents(weights))
    await until(lambda: b.partial_bytes > SIZE / 2)
    await a.running.kill()
    await with_model(room, "c")
    assert await copy == [data]
    assert 0 < sent["c"] < SIZE / 2


async def test_a_sender_that_stays_away_is_named(room):
    room.limit(copy_wait_s=0.7)
    a, weights, _ = await with_model(room, "a", bytes_per_s=SLOW)
    b = await holder(room, "b")
    copy = asyncio.create_task(b.contents(weights))
    await until(lambda: b.partial_bytes)
    await a.running.kill()
    with pytest.raises(SetupError, match=r"The box 'a' fell silent \(limit copy_stall_s"):
        await copy
    (stored,) = await stored_on(room, "b")
    assert stored.partial
    await room.order("remove", source=stored.source)
    assert b.partial_bytes == 0


async def test_one_wrong_block_costs_only_its_range(room, sent):
    _, weights, data = await with_model(room, "a")
    times = itertools.count()
    sent.spoil = lambda _, read: covers(read, 10_000) and next(times) == 0
    assert await (await holder(room, "b")).contents(weights) == [data]
    assert sent["a"] == SIZE + 100_000


@pytest.mark.slow
async def test_a_lying_box_yields_no_file_and_an_honest_one_repairs_its_part(room, sent):
    _, weights, data = await with_model(room, "a")
    b = await holder(room, "b")
    b.store.offer([weights])
    sent.spoil = lambda node, read: node == "a" and covers(read, 10_000)
    with pytest.raises(SetupError, match=r"What a sent of m\.gguf does not have the library's"):
        await b.store.obtain(weights, quiet)
    assert (b.whole_files, b.store.has(weights)) == ([], False)

    await with_model(room, "c")
    assert await b.contents(weights) == [data]
    assert sent["c"] == 100_000


@pytest.mark.parametrize("left", [b"", b"junk" * 1000, b"x" * (SIZE + 1)], ids=len)
async def test_whatever_a_crash_left_of_a_part_ends_as_the_right_file(room, left):
    _, weights, data = await with_model(room, "a")
    b = await holder(room, "b")
    folder = b.models / "_copies" / weights.digest
    folder.mkdir(parents=True)
    partial_path(weights.parts[0], folder).write_bytes(left)
    assert await b.contents(weights) == [data]
    assert b.partial_bytes == 0


@pytest.fixture
async def hub(room, monkeypatch, tmp_path):
    data = write_model(tmp_path / "m.gguf", SIZE).read_bytes()
    hub = await room.engine(ScriptedHub, files={"m.gguf": data})
    hub.stand_in(monkeypatch)
    return hub


async def test_a_faster_hub_takes_over_from_a_slow_box(room, hub, sent):
    _, weights, data = await with_model(room, "a", bytes_per_s=200_000)
    weights = weights.model_copy(update={"source": "hf:org/repo"})
    assert await (await holder(room, "b")).contents(weights) == [data]
    assert 0 < sent["a"] < SIZE / 4 < hub.sent


async def test_a_faster_box_takes_over_from_a_slow_hub(room, hub, sent):
    async def slowly(response, data):
        for at in range(0, len(data), 2000):
            hub.sent += 2000
            await response.write(data[at : at + 2000])
            await asyncio.sleep(0.02)

    hub.send = slowly
    _, weights, data = await with_model(room, "a", bytes_per_s=SLOW)
    weights = weights.model_copy(update={"source": "hf:org/repo"})
    assert await (await holder(room, "b")).contents(weights) == [data]
    assert 0 < hub.sent < SIZE / 4 < sent["a"]


async def test_the_hub_replaces_a_lying_box(room, hub, sent):
    _, weights, data = await with_model(room, "a")
    sent.spoil = lambda *_: True
    weights = weights.model_copy(update={"source": "hf:org/repo"})
    assert await (await holder(room, "b")).contents(weights) == [data]


@pytest.mark.slow
async def test_a_copy_builds_no_queue_on_a_slow_uplink_whose_box_goes_on_answering(room, sent):
    """The line's buffers alone would hold more than a second of the copy."""
    room.limit(copy_stall_s=10)
    await room.bridge()
    room.ask, engine = await room.client(), await room.engine()
    _, weights, data = await with_model(
        room, "a", 300_000, bytes_per_s=150_000, engines=[engine.url]
    )
    b = await holder(room, "b")
    await room.serving(1)
    copy = room.run(b.contents(weights))
    while sent.get("a", 0) < 300_000 and not copy.done():
        assert (await room.ask.chat("hi", model="m")).attempts == 1
        assert sent.get("a", 0) - b.partial_bytes < 75_000 or b.whole_files
    assert await copy == [data]


async def peer(room, role):
    link, events = WebSocketLink(room.settings(), role), []
    room.run(link.run(events.append))
    await until(lambda: any(isinstance(event, LinkUp) for event in events))
    return link, events


async def next_of(kind, events):
    (found, *_) = await until(lambda: [event for event in events if isinstance(event, kind)])
    events.clear()
    return found


async def test_only_a_peer_that_joined_as_a_box_gets_a_ticket_and_only_it_can_use_it(room):
    a, weights, data = await with_model(room, "a")
    private = await a.store.describe(write_model(a.models / "p.gguf", seed=1).name, quiet)
    sha256, to = weights.parts[0].sha256, a.store._link.address
    client, for_client = await peer(room, Role.CLIENTS)
    box, for_box = await peer(room, Role.BOXES)
    client.address = "boxes-0123456789abcdef"

    def read(link, ticket, **changes):
        fields = {"sha256": sha256, "offset": 5, "length": 10} | changes
        link.send(messages.ReadWeights(to=to, ticket=ticket, **fields))

    client.send(messages.FindWeights(to=to, files=[sha256]))
    await next_of(messages.WeightsOffer, for_box)
    box.send(messages.FindWeights(to=to, files=[sha256]))
    ticket = (await next_of(messages.WeightsOffer, for_box)).ticket
    assert [type(event) for event in for_client] == [LinkUp]
    for guess in (ticket, "é"):
        read(client, guess)
        assert "ticket" in (await next_of(messages.RefuseWeights, for_client)).reason

    read(box, ticket)
    assert (await next_of(messages.WeightsBlock, for_box)).data == data[5:15]
    for changes in ({"sha256": private.parts[0].sha256}, {"length": 2**40}):
        read(box, ticket, **changes)
        await next_of(messages.RefuseWeights, for_box)
    write_model(a.models / "m.gguf", SIZE, seed=3)
    read(box, ticket)
    await next_of(messages.RefuseWeights, for_box)


async def test_nothing_is_copied_through_a_plain_relay_which_everyone_hears(cluster, sent):
    await cluster.relay(plain=True)
    _, weights, _ = await with_model(cluster, "a")
    with pytest.raises(SetupError, match="only through tokenroom's own relay"):
        await (await holder(cluster, "b")).store.obtain(weights, quiet)
    assert not sent
