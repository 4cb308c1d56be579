"""Times one planning step of the bridge, in a small room and in a large one."""

import asyncio
import random
import time
from statistics import median

from tests.support.simulated_library import LibraryBox, LibraryRoom, entry
from tokenroom_bridge.events import Tick

MODELS, WAITING_MODELS, STEPS = 100, 10, 30


async def step_seconds(*box_counts):
    """Return the median time of a tick for each room. The rooms take turns."""
    rooms = [_busy_room(count) for count in box_counts]
    times = [[] for _ in rooms]
    for _ in range(STEPS):
        for room, own in zip(rooms, times, strict=True):
            started_at = time.process_time()
            room.bridges[0].core.handle(Tick(), room.now)
            own.append(time.process_time() - started_at)
        await asyncio.sleep(0)
    for room in rooms:
        waits = [info for info in room.listing().values() if "waits for" in (info.reason or "")]
        assert len(waits) == WAITING_MODELS, "the planner did not weigh every waiting model"
    return list(map(median, times))


def _busy_room(boxes):
    """Return a room whose cards are all loading, while ten other models have requests."""
    chance = random.Random(0)
    room = LibraryRoom(*(entry(f"m{n}", chance.randint(4, 20)) for n in range(MODELS)))
    for number in range(boxes):
        on_disk = [f"m{n}" for n in range(MODELS) if n < WAITING_MODELS or chance.random() < 0.5]
        box = LibraryBox(room, f"b{number}", {"0": 24, "1": 24}, room.library, on_disk)
        for gpu in box.cards:
            box.ready_at[gpu, f"m{chance.randrange(WAITING_MODELS, MODELS)}"] = float("inf")
    room.wait(2)
    for number in range(WAITING_MODELS):
        room.ask(f"m{number}")
    room.wait(1)
    return room
