"""Any two faults, at any distance in time, cost no answer and no text while a card remains."""

import random

import pytest

from tests.support.faulty_room import MOVES_ON_S, Box, Bridge, FaultyRoom
from tests.support.simulated_room import ANSWER_TOKENS, STEP_S, token_after
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.limits import Limits

LIMITS = Limits()
LONG_S = 20


def busy_box(room):
    """Return a box of the oldest open stream if there is one, so that both faults can hit it."""

    def oldest(box):
        jobs = [a.message.dispatch.job for a in box.attempts.values() if a.outcome is None]
        return min((int(job.request_id[1:]) for job in jobs), default=1000)

    return min((box for box in room.of(Box) if not box.frozen), key=oldest)


def restart_box(room, seconds):
    room.kill(box := busy_box(room))
    room.after(seconds, room.start_box, box.node)


def restart_bridge(room, seconds):
    if bridge := room.active:
        room.kill(bridge)
        room.after(seconds, room.start_bridge)


def kill_bridge(room, seconds):
    restart_bridge(room, LONG_S if len(room.of(Bridge)) > 1 else seconds)


def on_bridge(fault, standby=False):
    def strike(room, seconds):
        if bridges := [b for b in room.of(Bridge) if (b is room.active) != standby]:
            fault(room, bridges[0], seconds)

    return strike


def some_relay(room):
    return room.random.randrange(2)


FAULTS = {
    "box killed": lambda room, _: room.kill(busy_box(room)),
    "box restarted": restart_box,
    "box frozen": lambda room, seconds: room.freeze(busy_box(room), seconds),
    "box cut off": lambda room, seconds: room.cut(busy_box(room), seconds),
    "box stalled": lambda room, seconds: room.stall(busy_box(room), seconds),
    "engine killed": lambda room, seconds: room.kill_engine(busy_box(room), seconds),
    "engine frozen": lambda room, seconds: room.freeze_engine(busy_box(room), seconds),
    "bridge killed": kill_bridge,
    "bridge restarted": restart_bridge,
    "bridge frozen": on_bridge(FaultyRoom.freeze),
    "bridge cut off": on_bridge(FaultyRoom.cut),
    "bridge stalled": on_bridge(FaultyRoom.stall),
    "standby frozen": on_bridge(FaultyRoom.freeze, standby=True),
    "standby stalled": on_bridge(FaultyRoom.stall, standby=True),
    "relay killed": lambda room, seconds: room.kill_relay(some_relay(room), seconds),
    "relay frozen": lambda room, seconds: room.freeze_relay(some_relay(room), seconds),
    "nats killed": lambda room, _: room.break_mesh(STEP_S),
    "nats frozen": lambda room, _: room.break_mesh(MOVES_ON_S),
    "client cut off": lambda room, seconds: room.cut(room.client, seconds),
    "client stalled": lambda room, seconds: room.stall(room.client, seconds),
}


def ask_for(room, seconds):
    for _ in range(round(seconds / STEP_S)):
        room.client.ask("hi", stream=room.random.random() < 0.8)
        room.wait(STEP_S)


def check_answers(room):
    give_up_at = room.now + 2 * LONG_S
    while room.client.open:
        assert room.now < give_up_at, f"never ended: {[*room.client.open]}"
        room.wait(STEP_S)
    for name, request in room.client.requests.items():
        result, text = request.outcome.result(), ""
        assert not isinstance(result, TokenroomError), (name, result)
        assert "".join(delta.content for delta in room.client.deltas[name]) in ("", result.content)
        writers = [token.partition(":")[2] for token in result.content.split()]
        for writer in writers:
            text += token_after(text, writer)
        assert (result.content, len(writers)) == (text, ANSWER_TOKENS)
        assert result.attempts >= len(set(writers))


def suffer(first, second, seed):
    room = FaultyRoom(LIMITS, seed, bridges=random.Random(seed).choice([1, 2, 2, 2]))
    choose = room.random.choice
    ask_for(room, 1)
    for fault, seconds in [(first, choose([0, 0, 0.25, 0.5, 1, 2])), (second, 0.5)]:
        room.deliver_some(choose([0, 3, 10, 30]))
        FAULTS[fault](room, choose([0.5, 1.5, 2, 3, 6, LONG_S]))
        ask_for(room, seconds)
    check_answers(room)


@pytest.mark.parametrize("first", FAULTS)
async def test_two_faults_lose_nothing(first):
    for second in random.Random(first).sample(list(FAULTS), 2):
        suffer(first, second, seed=0)


def longest_pause_s(fault, seed):
    room = FaultyRoom(LIMITS, seed)
    ask_for(room, 1 + seed % 4 * STEP_S)
    FAULTS[fault](room, LONG_S)
    progress, longest = {}, 0
    while room.client.open:
        for name in filter(room.client.deltas.get, room.client.open):
            count, since = progress.get(name, (-1, 0))
            longest = max(longest, room.now - since if count >= 0 else 0)
            if len(room.client.deltas[name]) > count:
                progress[name] = (len(room.client.deltas[name]), room.now)
        room.wait(STEP_S)
    return longest


@pytest.mark.parametrize("fault", [f for f in FAULTS if f.startswith(("bridge", "relay", "nats"))])
async def test_a_spare_takes_over_within_two_heartbeats(fault):
    assert 0 < longest_pause_s(fault, seed=1) <= 2 * LIMITS.heartbeat_s


def room_in_mid_answer(**options):
    room = FaultyRoom(LIMITS, boxes=3, **options)
    outcome = room.client.ask("hi", stream=True)
    room.wait(0.75)
    assert 0 < len(room.client.deltas["r0"]) < ANSWER_TOKENS
    return room, outcome


@pytest.mark.parametrize("bridges", [1, 2])
@pytest.mark.parametrize("box", ["box killed", "box frozen"])
@pytest.mark.parametrize("bridge", ["bridge killed", "bridge frozen"])
async def test_a_stream_outlives_its_box_and_its_bridge(bridges, box, bridge):
    room, outcome = room_in_mid_answer(bridges=bridges)
    FAULTS[bridge](room, 3)
    FAULTS[box](room, LONG_S)
    check_answers(room)
    assert outcome.result().attempts == 2


@pytest.mark.parametrize("continues", [["text"], []])
async def test_an_answer_that_its_client_has_missed_outlives_its_bridge(continues):
    room, outcome = room_in_mid_answer(continues=continues)
    room.cut(room.client, 4)
    room.wait(3)
    assert room.active.ended == {"r0": 1}
    assert not any(box.attempts for box in room.of(Box))
    room.kill(room.active)
    check_answers(room)
    assert outcome.result().attempts == 1 + len(continues)
