"""The measurements. Each gets a new site, and returns its rows of the table."""

import asyncio
import itertools
import math
import statistics
import time
from typing import NamedTuple

import psutil

from benchmarks.forwarder.site import ENGINE
from benchmarks.lines.engine import MODEL, answer_to
from benchmarks.lines.texts import Texts, picture_question
from benchmarks.process_cluster import TOKENROOM, nats_server
from tests.support.waiting import until
from tokenroom import AsyncClient
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.members import MemberState

IDLE_MEMBERS = 1000
HOME_STREAMS = 4


class Row(NamedTuple):
    name: str
    value: float
    most: float = math.inf

    @property
    def is_met(self):
        return self.value <= self.most

    @property
    def cells(self):
        figure = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"
        if self.most == math.inf:
            return [self.name, figure, "", ""]
        return [self.name, figure, f"{self.most:g}", "met" if self.is_met else "**missed**"]


def _in_turn(subjects, round_number):
    return subjects[::-1] if round_number % 2 else subjects


async def _ask(client, message, tokens, on_token=lambda: None):
    """Stream an answer, check each word of it, and return when each token arrived."""
    arrivals = []
    async with client.stream([message], model=MODEL, max_tokens=tokens) as stream:
        async for delta in stream:
            if delta.content:
                arrivals.append(time.perf_counter())
                on_token()
        text = (await stream.result()).content
    assert text == "".join(answer_to([message], tokens)), f"a wrong answer: {text!r}"
    return arrivals


async def delay(site):
    """Time requests through the forwarder, and routed over the same two lines without it."""
    await site.start_room(over_lines=True, with_box=True)
    urls, texts = [site.far, site.near], Texts()
    # Two members, so that neither profits from what the hub has cached for the other.
    tokens = {url: await site.admit(f"member{n}") for n, url in enumerate(urls)}
    clients = {url: await site.client(url, tokens[url]) for url in urls}

    async def connect(url):
        async with AsyncClient(url, tokens[url]) as client:
            return await _ask(client, texts.question(200), 1)

    async def compare(name, rounds, prepare, most=1.1):
        samples = {url: [] for url in urls}
        for number in range(1 + rounds):  # the first only warms up
            for url in _in_turn(urls, number):
                request, started_at = prepare(url), time.perf_counter()
                samples[url].append(1000 * ((await request)[-1] - started_at))
                await asyncio.sleep(0.05)
        through, without = (statistics.median(samples[url][1:]) for url in urls)
        return [
            Row(f"{name}, through the forwarder, ms", through),
            Row("The same without it, ms", without),
            Row("Through / without", through / without, most),
        ]

    def asking(make_message, size, count):
        return lambda url: _ask(clients[url], make_message(size), count)

    return [
        *await compare("A short request", 40, asking(texts.question, 200, 1)),
        *await compare("A stream of 40 tokens", 4, asking(texts.question, 200, 40)),
        *await compare("A 1 MB picture", 6, asking(picture_question, 1_000_000, 1)),
        *await compare("Connecting and a short request", 6, connect, most=math.inf),
    ]


async def memory(site):
    """Watch the forwarder's first run, in which it also makes its certificate."""
    tokens = site.enrol(IDLE_MEMBERS)
    await site.start_room(over_lines=False, with_box=False)
    process = psutil.Process(site.forwarder.process.pid)
    alone = process.memory_info().rss
    for token in tokens:
        await (await site.client(site.far, token)).models()
    samples = []
    for _ in range(int(Limits().link_silence_s)):  # every member pings in this time
        await asyncio.sleep(1)
        samples.append(sum(p.memory_info().rss for p in (process, *process.children())))
    online = [m for m in (await site.members.listing()).members if m.state is MemberState.ONLINE]
    assert len(online) == IDLE_MEMBERS and len(process.net_connections()) > 2 * IDLE_MEMBERS
    return [
        Row("The forwarder's memory without members, MB", alone / 1e6),
        Row(f"With {IDLE_MEMBERS:,} idle members, MB", max(samples) / 1e6, 60),
    ]


async def pause(site):
    """Find the longest gap between tokens at home, with the forwarder killed and left alone."""
    await site.start_room(over_lines=False, with_box=False)
    urls, texts = [site.near, site.far], Texts()
    room = {"RVS_URL": ",".join(urls), "RVS_TOKEN": await site.admit("cellar")}
    box = [*TOKENROOM, "box", "--port", 0, "--engine", f"http://{ENGINE}"]
    await site.start("cellar", box, "(?s)(?=.*way='near').*card_ready", **room)
    client = await site.client(urls, await site.admit("laptop"))
    await until(client.models)

    async def longest_gap_ms(*, kill):
        tokens = asyncio.Semaphore(0)
        streams = asyncio.gather(
            *(_ask(client, texts.question(200), 80, tokens.release) for _ in range(HOME_STREAMS))
        )
        for _ in range(10 * HOME_STREAMS):
            await asyncio.wait_for(tokens.acquire(), 30)
        if kill:
            site.forwarder.process.kill()
        arrivals = await streams
        if kill:
            site.forwarder.stop()
            site.forwarder.start()
            await until(lambda: "hub_attached" in site.forwarder.output)
        return 1000 * max(b - a for times in arrivals for a, b in itertools.pairwise(times))

    gaps = {True: [], False: []}
    for number in range(3):
        for kill in _in_turn([True, False], number):
            gaps[kill].append(await longest_gap_ms(kill=kill))
    killed, left_alone = max(gaps[True]), max(gaps[False])
    return [
        Row("Longest gap between tokens at home, forwarder killed, ms", killed),
        Row("The same with it left alone, ms", left_alone),
        Row("Killed - left alone, ms", killed - left_alone, 100),
    ]


async def revoke(site):
    """Time from the start of `tokenroom revoke` until the member is cut at both joined relays."""
    await site.start("nats", [nats_server(), "-a", "127.0.0.1"], "Server is ready")
    relay, ports = [*TOKENROOM, "relay", "--nats", "nats://127.0.0.1:4222", "--port"], (8001, 8002)
    hub = await site.start("hub", [*relay, ports[0]], "nats_connected")
    key = OperatorKey.load(site.folder / "hub").public
    await site.start("second", [*relay, ports[1]], "nats_connected", TOKENROOM_OPERATOR_KEYS=key)
    urls = [f"ws://127.0.0.1:{port}" for port in ports]
    await site.operate(urls[0])
    await asyncio.sleep(2 * Limits().heartbeat_s)  # until the relays have met

    async def cut_s(name, order):
        token = await site.admit(name)
        connections = [await site.dial(url, token) for url in urls]
        for connection in connections:
            connection.listen(lambda _: None, on_too_large=connection.abort)
        started_at, ordering = time.perf_counter(), asyncio.create_task(order(name))
        await asyncio.wait([connection.closed for connection in connections], timeout=30)
        seconds = time.perf_counter() - started_at
        await ordering
        return seconds

    def command(name):
        return asyncio.to_thread(hub.run, [*TOKENROOM, "revoke", name], 30)

    typed = [await cut_s(f"typed{n}", command) for n in range(5)]
    sent = [await cut_s(f"sent{n}", site.members.revoke) for n in range(5)]
    return [
        Row("From starting `revoke` to the cut on two relays, s", max(typed), 1),
        Row("The same without Python's start-up, s", max(sent)),
    ]


PARTS = {part.__name__: part for part in (delay, memory, pause, revoke)}
