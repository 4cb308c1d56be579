"""The library as its operator uses it: commands, real boxes, real engines and real models."""

import asyncio
import json
import shutil

import pytest

from tests.conftest import CACHE
from tests.support import reranker
from tests.support.commands import is_alive
from tests.support.gguf import write_encoder
from tests.support.ports import free_port
from tests.support.waiting import until
from tokenroom import AsyncClient

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"


async def test_two_boxes_serve_three_models_by_name_and_a_copied_one_outlives_its_box(
    commands, with_engine, tmp_path
):
    folders = {node: tmp_path / node for node in ("cellar", "workshop")}
    folders["cellar"].mkdir()
    shutil.copy(with_engine.model, folders["cellar"] / "chat.gguf")
    shutil.copy(reranker.converted(CACHE), folders["cellar"] / "ranker.gguf")
    write_encoder(folders["cellar"] / "embed.gguf", 512)
    port = free_port()
    url, token = f"ws://127.0.0.1:{port}", "a token"
    commands.environment |= {"RVS_URL": url, "RVS_TOKEN": token}
    commands.environment["TOKENROOM_LIMIT_MODELS_PER_CARD"] = 1
    await commands.start("relay", "--port", port).url("relay")
    commands.start("bridge")
    # The pin keeps each box from looking for other engines on their usual ports.
    program = {"TOKENROOM_LLAMA_SERVER": with_engine.llama_server}
    flags = ("--port", 0, "--model", f"first={with_engine.model}", "--ctx", 512)
    boxes = {
        node: commands.start("box", "--node", node, *flags, TOKENROOM_MODEL_DIR=folder, **program)
        for node, folder in folders.items()
    }

    async def run(*arguments):
        done = await asyncio.to_thread(commands.run, *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    async def library():
        return {m["model"]: m for m in json.loads(await run("library", "list", "--json"))["models"]}

    for node, box in boxes.items():
        await box.says("card_ready")
        await run("unload", "first", "--node", node)
    for name in ("chat", "ranker", "embed"):
        assert "loads when it is asked for" in await run("library", "add", name, f"{name}.gguf")
    assert {name: m["onDisk"] for name, m in (await library()).items()} == {
        name: ["cellar"] for name in ("chat", "embed", "ranker")
    }

    async with AsyncClient(url, token) as client:
        assert len((await client.embed(["a word"], model="embed")).vectors[0]) == 32
        assert "Paris" in (await client.chat(QUESTION, model="chat", temperature=0)).content
        ranked = await client.rerank(QUESTION, ["Bees make honey.", "It is Paris."], model="ranker")
        assert ranked.scores[1] > ranked.scores[0]

        async def is_copied():
            return "workshop" in (await library())["chat"]["onDisk"]

        await until(is_copied, 90)
        assert "ranker on card cpu of cellar: It was asked for" in await run("status")
        engines = boxes["cellar"].engines()
        boxes["cellar"].popen.kill()
        answer = await client.chat(QUESTION, model="chat", temperature=0)
        assert ("Paris" in answer.content, answer.node) == (True, "workshop")
        await until(lambda: not any(map(is_alive, engines)))

    await run("library", "drop", "chat")
    await until(lambda: not boxes["workshop"].engines())
    assert list(await library()) == ["embed", "ranker"]
