"""A bridge finishes an answer while its client is cut off, and then another bridge takes over.

No card can continue the text, and the box keeps no finished streams, like an older one.
"""

import pytest

from tests.support.simulated_room import (
    ANSWER_TOKENS,
    BoxPeer,
    BridgePeer,
    ClientPeer,
    SimulatedRoom,
)
from tokenroom_protocol.limits import Limits

LIMITS = Limits()


@pytest.fixture
async def takeover():
    """Return the room just after the takeover. The client has only the start of its answer."""
    room = SimulatedRoom(LIMITS, "least-in-flight")
    client, old, new = ClientPeer(room, "client"), BridgePeer(room, "a"), BridgePeer(room, "b")
    box = BoxPeer(room, "box", "cellar", ctx=4000, slots=1)
    room.wait(LIMITS.box_silence_s + 1)
    outcome = client.ask("hi", stream=True)
    room.wait(0.75)
    client.frozen = new.frozen = True
    room.wait(2)
    assert 0 < len(client.deltas["r0"]) < ANSWER_TOKENS
    assert old.ended == {"r0": 1}
    assert not box.attempts

    new.frozen, old.frozen = False, True
    new.reconnect()
    room.wait(LIMITS.bridge_silence_s + 1)
    assert new.core.election.active
    client.frozen = False
    client.reconnect()
    return room, old, new, outcome


async def test_the_new_bridge_lets_the_old_one_repeat_the_answer(takeover):
    room, old, new, outcome = takeover
    room.wait(1)
    assert not outcome.done()
    old.frozen = False
    room.wait(2 * LIMITS.bridge_silence_s)
    assert len(outcome.result().content.split()) == ANSWER_TOKENS
    assert not new.core.jobs.all()
    assert not new.ended, "it counted an answered request as failed"


async def test_the_answer_fails_if_the_old_bridge_stays_away(takeover):
    room, _, new, outcome = takeover
    room.wait(LIMITS.bridge_silence_s + 1)
    assert outcome.result().code == "box_offline"
    assert not new.core.jobs.all()
