"""What `tokenroom status` says about the boxes."""

import asyncio
import json
import re
from importlib.metadata import version

import gguf
import pytest

from tests.support import llama_server
from tests.support.gguf import write_gguf
from tests.support.waiting import until
from tokenroom_boxagent.files.quant_names import FILE_TYPES, quant_of
from tokenroom_cli.actions import status
from tokenroom_protocol.commands import BoxStatus


@pytest.mark.slow
async def test_status_names_lost_boxes_and_what_the_others_run(cluster, tmp_path, capsys):
    await cluster.start()
    write_gguf(tmp_path / "models" / "small-Q5_K_M.gguf")
    await cluster.own_box(
        model_dir=tmp_path / "models", llama_server=llama_server.install(tmp_path)
    )
    await cluster.order("load", model="small", source="small-Q5_K_M.gguf")
    await cluster.boxes[0].kill()
    await cluster.serving(0)
    cluster.limit(heartbeat_s=0.3)  # how long `status` waits for the boxes

    async def printed(node=None, as_json=False):
        await asyncio.to_thread(status.show, cluster.settings(), node, as_json=as_json)
        return capsys.readouterr().out

    text = await printed()
    assert re.search(r"^b0 .* m +lost ", text, re.MULTILINE)
    assert re.search(r"^b0: Lost \d+ s ago", text, re.MULTILINE)
    rows = [re.split("  +", line) for line in text.splitlines()]
    release, source = version("tokenroom"), "small-Q5_K_M.gguf"
    assert ["b", release, "llama.cpp b11669 (own)", "cpu", "small", "Q5_K_M", source] in rows
    assert "small" not in await printed("b0") and "b0" not in await printed("b")

    report = json.loads(await printed(as_json=True))
    ((box,), (lost,)) = report["boxes"], report["missing"]
    assert (lost["node"], lost["state"], lost["cards"][0]["model"]) == ("b0", "lost", "m")
    assert (box["detail"]["release"], box["detail"]["build"]["tag"]) == (release, "b11669")
    assert box["models"][0]["identity"]["quant"] == "Q5_K_M"

    await cluster.box("b0")

    async def is_back():
        return json.loads(await printed(as_json=True))["missing"] == []

    await until(is_back)


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ({"roundTripMs": 80, "receiveBytesPerS": 190_000}, ["80 ms round trip, 1.52 Mbit/s"]),
        ({"roundTripMs": 0}, ["<1 ms round trip"]),
        ({}, []),
        (None, []),  # an earlier release
    ],
)
def test_status_shows_what_has_been_measured_of_a_line(line, shown):
    report = {"instanceId": "llm@b", "node": "b", "models": [], "agent": {"line": line}}
    text = str(status._Status([BoxStatus.from_payload(report)]))
    assert re.findall(r"^Line to b: (.*)", text, re.MULTILINE) == shown


def test_a_quant_is_read_from_the_name_and_else_from_the_header():
    header = {"general.file_type": 15}
    assert quant_of("Qwen3-8B-UD-Q4_K_XL-00001-of-00002.gguf", header) == "Q4_K_XL"
    assert quant_of("e5.bf16.gguf", {}) == "BF16"
    assert quant_of("qwen3:8b", header) == "Q4_K_M"
    assert quant_of("qwq32b.gguf", {"general.file_type": [1]}) is None
    for kind in gguf.LlamaFileType:
        name = kind.name.partition("_")[2]
        assert FILE_TYPES.get(kind.value, name) == name
