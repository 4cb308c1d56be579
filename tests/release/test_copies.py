"""Boxes of this checkout copy weights in a room whose other roles are those of the release."""

import pytest

from tests.support.cluster import TOKEN
from tests.support.ports import free_port
from tests.support.stores import holder, write_model

pytestmark = pytest.mark.slow


async def test_a_copy_passes_the_released_relay_and_disturbs_no_released_role(
    commands, cluster, old, start_engine
):
    cluster.port = free_port()
    cluster.limit(heartbeat_s=1, box_silence_s=4)
    commands.environment |= {"TOKENROOM_RELAY_PORT": cluster.port, "RVS_TOKEN": TOKEN}
    commands.environment["RVS_URL"] = cluster.url
    await old.start("relay").url("relay")
    roles = [old.start("bridge"), old.start("box", "--engine", (await start_engine()).url)]
    cluster.ask = await cluster.client()
    await cluster.serving(1)
    a, b = await holder(cluster, "a"), await holder(cluster, "b")
    data = write_model(a.models / "m.gguf", 3_000_000).read_bytes()

    assert await b.contents(*await a.share("m.gguf")) == [data]
    assert (await cluster.ask.chat("still here", model="m")).content == "still here"
    assert not [role.output for role in roles if "frame_failed" in role.output]
