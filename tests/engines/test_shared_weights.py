"""A real llama-server runs weights that were copied from another box, or that Ollama holds."""

import asyncio
import subprocess

import pytest

from tests.support.real_engines import Ollama
from tests.support.stores import holder, quiet
from tokenroom_boxagent.files import model_folders

pytestmark = pytest.mark.slow


async def answer_of(cluster, node, source):
    await cluster.order("load", node=node, model="m", source=source, ctx=256)
    await cluster.serving(1)
    question = "What is the capital of France?"
    return (await cluster.ask.chat(question, model="m", max_tokens=12, temperature=0)).content


async def test_a_split_model_runs_with_one_part_copied_and_one_under_another_name(cluster, real):
    cluster.limit(box_silence_s=10)
    await cluster.start(boxes=0)
    a, b = await holder(cluster, "a"), await holder(cluster, "b", llama_server=real.llama_server)
    split = real.llama_server.with_name("llama-gguf-split")
    if not split.exists():
        pytest.skip("this build has no llama-gguf-split")
    command = [split, "--split-max-tensors", "150", real.model, a.models / "s"]
    await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
    (weights,) = await a.share("s-00001-of-00002.gguf")
    (b.models / "renamed.gguf").hardlink_to(a.models / "s-00001-of-00002.gguf")

    assert "Paris" in await answer_of(cluster, "b", await b.store.obtain(weights, quiet))
    assert b.whole_files == ["renamed.gguf", "s-00002-of-00002.gguf"]


async def test_a_model_that_ollama_made_runs_in_place(
    cluster, real, ollama_program, tmp_path, monkeypatch
):
    def create_models():
        with Ollama().serving(ollama_program, real, tmp_path):
            pass

    await asyncio.to_thread(create_models)
    for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(model_folders, "OLLAMA_SERVICE_FOLDERS", [])
    cluster.limit(box_silence_s=10)
    await cluster.start(boxes=0)
    box = await holder(cluster, "b", llama_server=real.llama_server, find_models=True)

    assert "ollama:theirs:latest" in [model.source for model in await box.store.found()]
    assert "Paris" in await answer_of(cluster, "b", "ollama:theirs")
    assert not list(box.models.iterdir())
