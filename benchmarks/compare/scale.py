"""Measures the CPU time that a crowded room costs the relay and the bridge.

The peers use tokenroom's own links. The boxes are scripted: they report each second and answer
after 50 ms.
"""

import asyncio
import contextlib
import random
import tempfile
import time
from pathlib import Path

from benchmarks.compare.client import WrongAnswerError
from benchmarks.compare.subjects import cpu_s, started
from benchmarks.process_cluster import TOKEN, TOKENROOM, ChildProcess
from tests.support.ports import free_ports
from tests.support.waiting import until
from tokenroom import AsyncClient, TokenroomError
from tokenroom._room_backend import RoomBackend
from tokenroom_common.link import WebSocketLink
from tokenroom_common.settings import RoomSettings
from tokenroom_protocol import messages
from tokenroom_protocol.cards import AgentInfo, BoxReport, CardReport
from tokenroom_protocol.frames import Role
from tokenroom_protocol.payloads import Raw, RawOutcome

ROOMS = {"10 boxes": (10, 0), "200 boxes, 1,000 gateways": (200, 1000)}
REQUESTS_PER_S = 200
_SETTLE_S = 6


async def scripted_box(settings, node):
    link, loop = WebSocketLink(settings, Role.BOXES), asyncio.get_running_loop()
    card = CardReport(model="m", ctx=32768, slots=4, capabilities=["tools"], continues=["text"])
    report = BoxReport(instance_id=f"llm@{node}", node=node, models=[card], agent=AgentInfo())

    def handle(event):
        if isinstance(event, messages.BoxRequest):
            answer = {"ok": True, "content": event.work.fields["messages"][0]["content"]}
            answer["usage"] = {"prompt_tokens": 8, "completion_tokens": 8, "total_tokens": 16}
            answer |= {"elapsedMs": 50, "firstTokenMs": 10}
            response = messages.BoxResponse(
                request_id=event.request_id, to=event.sender, outcome=RawOutcome(answer)
            )
            loop.call_later(0.05, link.send, response)
        elif isinstance(event, messages.ListJobs):
            link.send(messages.EndOfJobs(request_id=event.request_id, to=event.sender))

    async with asyncio.TaskGroup() as group:
        group.create_task(link.run(handle))
        while True:
            link.send(
                messages.CardsReply(
                    to=Role.BRIDGES, instance_id=report.instance_id, report=Raw.of(report)
                )
            )
            await asyncio.sleep(1)


async def ask_steadily(client, seconds):
    async def ask(prompt):
        if (await client.chat(prompt, model="m")).content != prompt:
            raise WrongAnswerError(prompt)

    began = time.monotonic()
    async with asyncio.TaskGroup() as group:
        for number in range(round(seconds * REQUESTS_PER_S)):
            await asyncio.sleep(max(began + number / REQUESTS_PER_S - time.monotonic(), 0))
            group.create_task(ask(f"Question {number} at {began}"))


async def join_later(start):
    await asyncio.sleep(random.uniform(0, _SETTLE_S - 1))  # real peers' clocks are not in step
    await start()


async def measure(boxes, gateways, seconds):
    """Return the share of one core that each process used, in percent."""
    (port,) = free_ports(1)
    url = f"ws://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        settings = RoomSettings(home=folder, rvs_url=[url], rvs_token=[TOKEN])
        relay = ChildProcess(
            folder, "relay", [*TOKENROOM, "relay", "--port", port], "relay_listening"
        )
        bridge = ChildProcess(
            folder, "bridge", [*TOKENROOM, "bridge"], "bridge_active", RVS_URL=url
        )
        idle = [
            RoomBackend(WebSocketLink(settings, Role.CLIENTS), settings.limits)
            for _ in range(gateways)
        ]
        peers = [lambda n=n: scripted_box(settings, f"box{n}") for n in range(boxes)]
        with started([relay, bridge]):
            await bridge.ready()
            crowd = asyncio.gather(*map(join_later, peers + [room.stay_connected for room in idle]))
            try:
                async with AsyncClient(url, TOKEN) as client:

                    async def all_there():
                        with contextlib.suppress(TokenroomError):
                            ready = sum(model.available for model in await client.models())
                            return ready == boxes and not any(room.down for room in idle)

                    await until(all_there)
                    await ask_steadily(client, _SETTLE_S)
                    before, began = [cpu_s(relay), cpu_s(bridge)], time.monotonic()
                    await ask_steadily(client, seconds)
                    lasted_s = time.monotonic() - began
                    shares = {
                        child.name: 100 * (cpu_s(child) - earlier) / lasted_s
                        for child, earlier in zip((relay, bridge), before, strict=True)
                    }
                    if not await all_there():
                        raise WrongAnswerError("a part of the crowd was dropped")
                    return shares
            finally:
                crowd.cancel()
                await asyncio.gather(crowd, return_exceptions=True)
