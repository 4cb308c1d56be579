"""When a request that has a fallback stops waiting for its own model."""

import pytest

from tokenroom import Limits
from tokenroom._fallback_watch import FallbackWatch
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.overview import BoxLoad, CardLoad, ModelListing, Overview

SMALL = ModelInfo(model="small", available=1)
READY, ASLEEP = ModelInfo(model="m", available=1), ModelInfo(model="m", asleep=True)
UNLOADED = ModelInfo(model="m", state="unloaded")
DRAINING = BoxLoad(node="b", online=True, cards=[CardLoad(model="m", state="draining", running=1)])


def listing(*models, **overview):
    return ModelListing(models=models, overview=Overview(bridge="", term=1, policy="", **overview))


class ScriptedRoom:
    def __init__(self, listings):
        self.listings = list(listings)

    async def listing(self):
        return self.listings.pop(0)


@pytest.mark.parametrize(
    ("listings", "streams", "leaves"),
    [
        pytest.param([listing(SMALL)] * 2, False, True, id="lost"),
        pytest.param([listing(SMALL), listing(READY, SMALL)] * 2, False, False, id="redials"),
        pytest.param([listing()] * 3, False, False, id="no fallback either"),
        pytest.param([listing(SMALL, boxes=[DRAINING])] * 3, False, False, id="finishing"),
        pytest.param([listing(UNLOADED, SMALL, waiting={"m": 1})] * 3, True, False, id="loads"),
        pytest.param(
            [listing(ASLEEP, SMALL, waiting={"m": 1}), *[listing(SMALL)] * 3],
            True,
            False,
            id="wakes",
        ),
        pytest.param([listing(READY, SMALL, waiting={"m": 1})], True, True, id="queued"),
        pytest.param([listing(READY, SMALL, waiting={"m": 1})] * 3, False, False, id="may run"),
        pytest.param(
            [listing(READY, SMALL, waiting={"m": 1, "small": 1})] * 3, True, False, id="both busy"
        ),
    ],
)
async def test_a_model_is_left_only_when_a_fallback_is_the_better_bet(listings, streams, leaves):
    room = ScriptedRoom([*listings, listing(READY)])  # the text begins with the last
    watch = FallbackWatch(room, Limits(heartbeat_s=0.002), queue_s=0.001)
    assert await watch.wait_to_leave("m", ["small"], lambda: not room.listings, streams) is leaves
