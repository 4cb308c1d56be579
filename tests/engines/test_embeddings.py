import asyncio
import math

import pytest

from tests.support.cluster import run_on
from tests.support.engine import vector_of
from tests.support.gguf import WIDTH, write_encoder
from tests.support.kinds import CTX, SCRIPTED, TOO_LONG
from tests.support.peers import user
from tests.support.waiting import until
from tokenroom import BadRequestError, ContextExceededError, ModelError
from tokenroom_protocol.work.chat import ChatRequest
from tokenroom_protocol.work.embed import EmbedRequest


async def box_on(cluster, url, **settings):
    box = (await cluster.own_box(engines=[url], **settings)).box
    await until(lambda: box.cards and all(card.warm for card in box.cards))
    return box


def unit(vector):
    return pytest.approx([number / math.hypot(*vector) for number in vector], abs=1e-5)


def likeness(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


async def test_2048_texts_come_back_in_order_and_of_length_1(cluster):
    await cluster.relay()
    engine = await cluster.engine(embedding=True)
    box = await box_on(cluster, engine.url)
    texts = [f"text {number}" for number in range(2048)]
    result = await run_on(box, EmbedRequest(texts=texts))
    assert result.vectors == [unit(vector_of(text)) for text in texts]
    assert (result.model, result.node, result.usage.prompt_tokens) == ("m", "b", 4096)
    short = await run_on(box, EmbedRequest(texts=["a b"], dimensions=3))
    assert short.vectors == [unit(vector_of("a b")[:3])]
    with pytest.raises(BadRequestError, match="have 8 dimensions"):
        await run_on(box, EmbedRequest(texts=["a"], dimensions=9))
    with pytest.raises(BadRequestError, match="Text 1 is empty"):
        await run_on(box, EmbedRequest(texts=["a", ""]))
    for data in ([], [{"embedding": [1, None]}], [{"embedding": [[1.0]]}]):
        engine.scripts["odd"] = (200, {"data": data})
        with pytest.raises(ModelError, match="vector"):
            await run_on(box, EmbedRequest(texts=["odd"]))


async def test_a_chat_card_refuses_embeddings_and_one_of_unknown_kind_tries(cluster):
    await cluster.start(props={"chat_template_caps": {"supports_tools": True}})
    with pytest.raises(BadRequestError, match="load --embedding"):
        await cluster.boxes[0].role.service.backend.run(EmbedRequest(texts=["a"]))
    engine = await cluster.engine()
    box = await box_on(cluster, engine.url)
    engine.embedding = True
    assert len((await run_on(box, EmbedRequest(texts=["a"]))).vectors) == 1


@pytest.mark.parametrize("kind", ["vllm", "lmstudio", "lemonade", "openai"])
async def test_an_engines_embedding_model_is_recognised_and_texts_are_cut_only_if_asked(
    cluster, kind, monkeypatch
):
    monkeypatch.setenv("HOSTED_KEY", "hosted key")
    await cluster.relay()
    engine = await cluster.engine(SCRIPTED[kind])
    engine.embedding, engine.props["default_generation_settings"]["n_ctx"] = True, CTX
    del engine.scripts[TOO_LONG]
    box = await box_on(cluster, engine.url + engine.options)
    assert box.report().models[0].capabilities == ["embedding"]
    with pytest.raises(BadRequestError, match="cannot chat"):
        await run_on(box, ChatRequest(messages=user("x")))
    with pytest.raises(ContextExceededError):
        await run_on(box, EmbedRequest(texts=["a", TOO_LONG]))
    cut = await run_on(box, EmbedRequest(texts=["a", TOO_LONG], truncate=True))
    assert cut.vectors[0] == unit(vector_of("a"))
    assert 0.9 * CTX < cut.usage.prompt_tokens <= CTX + 1


async def test_embeddings_are_jobs_and_must_fit_a_frame(cluster):
    cluster.limit(frame_bytes=100_000)
    await cluster.start(embedding=True)
    program = await cluster.program()
    answer = await program.direct(None, messages=None, model="m", embed=["a", "b"])
    assert (answer["ok"], len(answer["embeddings"])) == (True, 2)
    answer = await program.direct(None, messages=None, model="m", embed=["a"] * 1000)
    assert (answer["errorCode"], "fewer texts" in answer["error"]) == ("bad_request", True)


async def test_texts_that_met_a_full_pool_run_again_alone_and_cancelling_stops_the_engine(cluster):
    await cluster.start(embedding=True)
    box, engine = cluster.boxes[0].box, cluster.boxes[0].engine
    full = (500, {"error": {"message": "Context size has been exceeded."}})
    engine.scripts["a"] = lambda _: engine.scripts.clear() or full
    assert len((await run_on(box, EmbedRequest(texts=["a", "b"]))).vectors) == 2
    assert [body["input"] for body in engine.embedded] == [["a", "b"], ["a"], ["b"]]
    waiting = asyncio.create_task(run_on(box, EmbedRequest(texts=["PAUSE"])))
    await until(lambda: engine.paused and box.cards[0].in_flight)
    waiting.cancel()
    await until(lambda: not engine.paused and not box.cards[0].in_flight)


async def test_the_real_llama_server_embeds(cluster, embedding_server):
    await cluster.relay()
    box = await box_on(cluster, embedding_server.url)
    assert box.report().models[0].capabilities == ["embedding"]
    texts = ["The cat sleeps.", "A kitten is asleep.", "SELECT id FROM orders;"]
    cat, kitten, query = (await run_on(box, EmbedRequest(texts=texts))).vectors
    assert (len(cat), likeness(cat, cat)) == (576, pytest.approx(1))
    assert likeness(cat, kitten) > likeness(cat, query)
    with pytest.raises(ContextExceededError) as overflow:
        await run_on(box, EmbedRequest(texts=[TOO_LONG]))
    assert (overflow.value.prompt_tokens, overflow.value.ctx) == (1000, CTX)


async def check_whole_context(box, ctx):
    """Two of the tokens are the encoder's own markers."""
    full = await run_on(box, EmbedRequest(model="e", texts=["word " * (ctx - 2)]))
    assert (full.usage.prompt_tokens, len(full.vectors[0])) == (ctx, WIDTH)
    texts = ["word " * 2 * ctx, "a"]
    with pytest.raises(ContextExceededError) as overflow:
        await run_on(box, EmbedRequest(model="e", texts=texts))
    assert overflow.value.prompt_tokens > overflow.value.ctx == ctx
    cut = await run_on(box, EmbedRequest(model="e", texts=texts, truncate=True))
    assert likeness(cut.vectors[0], full.vectors[0]) > 0.999 > likeness(*cut.vectors)


async def test_our_llama_server_is_started_so_that_an_encoder_takes_its_whole_context(
    cluster, real, tmp_path
):
    await cluster.relay()
    models = [f"e={write_encoder(tmp_path / 'e.gguf', 1024)}"]
    box = (await cluster.own_box(models=models, llama_server=real.llama_server, threads=1)).box
    await until(lambda: box.cards[0].warm)
    await check_whole_context(box, 1024)


async def test_the_real_ollama_keeps_an_encoder_as_it_was_loaded(cluster, ollama, tmp_path):
    await cluster.relay()
    ollama.create("e", write_encoder(tmp_path / "e.gguf", CTX).read_bytes())
    box = (await cluster.own_box(engines=[f"{ollama.url}?model=e"])).box
    await cluster.order("load", model="e", source="e", gpu="ollama")
    await check_whole_context(box, CTX)
    assert ollama.entries()["e"]["expires_at"] > "2100"
    assert "is unloaded" in await cluster.order("unload", model="e")

    ollama.call("/api/embed", {"model": "e", "input": "a", "keep_alive": "20000h"})
    theirs = ollama.entries()["e"]["expires_at"][:7]
    await until(lambda: [card.model for card in box.cards if card.warm] == ["e:latest"])
    await run_on(box, EmbedRequest(texts=["a"]))
    assert ollama.entries()["e"]["expires_at"][:7] == theirs  # a reload would have reset it
