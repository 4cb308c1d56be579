"""`tokenroom up` under a hard limit on its open files."""

import asyncio
from collections import Counter

import pytest

from tests.support.commands import TOKENROOM
from tests.support.dialects import CHAT

FILES, STREAMS = 400, 600


@pytest.mark.slow
async def test_more_streams_than_files_get_503_and_harm_no_other(cluster, commands):
    engine = await cluster.engine()
    limited = ("sh", "-c", f'ulimit -n {FILES} && exec "$@"', "sh", *TOKENROOM)
    ports = ("--port", 0, "--relay-port", 0, "--box-port", 0)
    up = commands.start("up", *ports, "--engine", engine.url, program=limited)
    await up.says("tokenroom is ready")
    http, body = await cluster.http(await up.url("gateway")), CHAT.body("one PAUSE two", True)

    responses = await asyncio.gather(*(http.post(CHAT.path, json=body) for _ in range(STREAMS)))
    statuses = Counter(response.status for response in responses)
    assert statuses == {200: engine.paused, 503: STREAMS - engine.paused}
    assert statuses[200] > FILES / 5
    engine.go.set()
    for response in responses:
        assert response.status == 503 or "two" in await response.text()
    assert "too many open files" not in up.output
