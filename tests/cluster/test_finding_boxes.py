"""The operator's client finds a box that answers later than one heartbeat."""

import asyncio

import pytest

from tests.support.waiting import stop
from tokenroom._operator import connect_operator


@pytest.mark.parametrize(("boxes", "has_bridge"), [(2, True), (1, False)])
async def test_a_box_on_a_stalling_line_is_found(cluster, boxes, has_bridge):
    cluster.limit(box_silence_s=20, bridge_silence_s=20)
    await cluster.start(boxes=boxes)
    if not has_bridge:
        await stop(cluster.bridge_task)
    async with connect_operator(cluster.settings()) as operator:
        line = cluster.boxes[-1].line
        line.open.clear()
        asyncio.get_running_loop().call_later(5 * cluster.limits.heartbeat_s, line.open.set)
        found = await operator.boxes()
    assert [box.status.node for box in found] == [box.box.node for box in cluster.boxes]
    assert all(box.status.detail for box in found)
