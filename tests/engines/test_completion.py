"""Completions, logprobs and grammars on the real engines."""

import asyncio
import json

import pytest

from tests.support.peers import user
from tests.support.real_engines import LlamaServer
from tests.support.waiting import until
from tokenroom import BadRequestError, ContextExceededError

FRANCE = "The capital of France is"
GREEDY = {"temperature": 0, "max_tokens": 4}
COUNTING = "one two three four five six seven eight nine ten. "
# No small model fills in the middle, so three of the starter's spare markers stand in.
MARKERS = {"pre": (3, "<repo_name>"), "suf": (4, "<reponame>"), "mid": (6, "<filename>")}


@pytest.fixture(params=["llama_server", "router", "ollama"])
def server(request):
    return request.getfixturevalue(request.param)


async def attach(cluster, server):
    cluster.limit(box_silence_s=10, bridge_silence_s=10)
    await cluster.start(boxes=0)
    await cluster.own_box(engines=[server.url])

    async def is_ready():
        return any(model.available for model in await cluster.ask.models())

    await until(is_ready)
    return await cluster.gateway()


@pytest.mark.slow
async def test_every_real_engine_completes_with_logprobs_and_finds_an_overflow(cluster, server):
    await attach(cluster, server)
    async with cluster.ask.stream_completion(FRANCE, logprobs=True, top_logprobs=2, **GREEDY) as s:
        deltas, result = [delta async for delta in s], await s.result()
    assert result.content.startswith(" Paris")
    assert (result.finish_reason, result.usage.total_tokens) == ("length", 9)
    assert [delta.content for delta in deltas] == [entry.token for entry in result.logprobs]
    for entry in result.logprobs:
        best, second = entry.top_logprobs
        assert second.logprob <= entry.logprob <= best.logprob < 0
    answer = await cluster.ask.chat("Hi", logprobs=True, **GREEDY)
    assert "".join(entry.token for entry in answer.logprobs) == answer.content
    with pytest.raises(ContextExceededError):
        await cluster.ask.complete("word " * 3000)
    (listed,) = await cluster.ask.models()
    assert (listed.can("completion"), listed.can("infill")) == (True, False)


@pytest.mark.slow
async def test_token_ids_biases_and_grammars(cluster, llama_server):
    http, ask = await attach(cluster, llama_server), cluster.ask
    tokens = await ask.tokenize(FRANCE)
    assert tokens == llama_server.call("/tokenize", {"content": FRANCE})["tokens"]
    assert await ask.detokenize(tokens) == FRANCE
    with pytest.raises(BadRequestError, match="not all token ids"):
        await ask.detokenize([10**6])
    body = {"prompt": tokens, "echo": True, **GREEDY}
    answer = await (await http.post("/v1/completions", json=body)).json()
    assert answer["choices"][0]["text"].startswith(f"{FRANCE} Paris")
    body = {"content": "hi 😀", "with_pieces": True}
    assert await (await http.post("/tokenize", json=body)).json() == llama_server.call(
        "/tokenize", body
    )

    (paris,) = await ask.tokenize(" Paris")
    assert "Paris" not in (await ask.complete(FRANCE, logit_bias={paris: -100}, **GREEDY)).content
    assert (await ask.complete(FRANCE, grammar='root ::= " Rome"', **GREEDY)).content == " Rome"
    assert (await ask.chat("Hi", grammar='root ::= "yes" | "no"', **GREEDY)).content in (
        "yes",
        "no",
    )
    for broken in (
        "root := x",
        'root ::= missing "a"',
        'start ::= "a"',
        'root ::= ("a"',
        'root ::= root "a"',
    ):
        with pytest.raises(BadRequestError, match="cannot parse `grammar`"):
            await ask.chat("Hi", grammar=broken, **GREEDY)
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["Lyon"]}}}
    assert json.loads((await ask.complete(FRANCE, response_format=schema)).content) == "Lyon"


async def test_an_echoed_prompt_has_the_logprobs_that_the_model_would_write_it_with(
    cluster, llama_server
):
    http = await attach(cluster, llama_server)
    written = await cluster.ask.complete(FRANCE, logprobs=True, temperature=0, max_tokens=2)
    prompt = f"{FRANCE}{written.content} 😀"
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}
    answer = await (await http.post("/v1/completions", json=body)).json()
    (choice,) = answer["choices"]
    assert (choice["text"], answer["usage"]["prompt_tokens"]) == (prompt, 9)
    first, *others = choice["logprobs"]["token_logprobs"]
    assert first is None
    assert others[4:6] == [pytest.approx(entry.logprob, abs=0.3) for entry in written.logprobs]
    assert all(-30 < logprob < 0 for logprob in others)  # also those of the emoji's two halves


class Coder(LlamaServer):
    """The starter with markers for filling in the middle, and with a box's speculation."""

    def serving(self, real):
        ids = ",".join(f"tokenizer.ggml.fim_{n}_token_id=int:{t}" for n, (t, _) in MARKERS.items())
        flags = ["-m", real.model, "-a", "m", "-c", 4096, "-t", 1, "-np", 1, "--port", self.port]
        flags += ["--override-kv", ids, "--spec-type", "ngram-simple"]
        flags += ["--spec-ngram-simple-size-n", 6, "--spec-ngram-simple-size-m", 8]
        return self.running([real.llama_server, *flags], "/props", LLAMA_SERVER_SLOTS_DEBUG="1")


@pytest.fixture(scope="module")
def coder(real):
    with Coder().serving(real) as server:
        yield server


async def test_each_dialect_has_the_engine_build_the_same_prompt_around_the_gap(cluster, coder):
    http = await attach(cluster, coder)
    pre, suf, mid = (text for _, text in MARKERS.values())
    for number, (path, before, after, limit) in enumerate(
        [
            ("/v1/completions", "prompt", "suffix", {"max_tokens": 1}),
            ("/infill", "input_prefix", "input_suffix", {"n_predict": 1}),
            ("/api/generate", "prompt", "suffix", {"options": {"num_predict": 1}}),
        ]
    ):
        body = {before: f"def f{number}(", after: "): pass", "model": "m", **limit}
        response = await http.post(path, json=body)
        assert response.status == 200, await response.text()
        await response.read()
        (slot,) = coder.call("/slots")
        assert slot["prompt"].endswith(f"{pre}def f{number}({suf}): pass{mid}")
    body = {"input_prefix": "a", "prompt": "b", "input_suffix": "", "n_predict": 0}
    body["input_extra"] = [{"filename": "other.py", "text": "import sys"}]
    assert (await (await http.post("/infill", json=body)).json())["content"] == ""
    prompt = coder.call("/slots")[0]["prompt"]
    assert "import sys" in prompt
    assert prompt.endswith(f"{pre}ab{suf}{mid}")
    shown = await (await http.post("/api/show", json={"model": "m"})).json()
    assert ("insert" in shown["capabilities"], ".Suffix" in shown["template"]) == (True, True)


@pytest.mark.slow
async def test_speculated_tokens_get_their_logprobs_too(cluster, coder):
    await attach(cluster, coder)
    begun, options = "one two three four five six seven", {"logprobs": True, **GREEDY}
    prompt = COUNTING * 3 + begun
    alone = coder.call("/completion", {"prompt": prompt, "n_predict": 4, "temperature": 0})
    assert alone["timings"]["draft_n_accepted"]
    chat = [*user(f"Repeat: {COUNTING}"), {"role": "assistant", "content": begun}]
    for result in (
        await cluster.ask.complete(prompt, **options),
        await cluster.ask.chat(chat, top_logprobs=1, **options),
    ):
        assert [entry.token for entry in result.logprobs[:3]] == [" eight", " nine", " ten"]
        assert all(-1 < entry.logprob < 0 for entry in result.logprobs[:3])
    assert [entry.top_logprobs[0].id for entry in result.logprobs[:3]] == [
        entry.id for entry in result.logprobs[:3]
    ]


async def test_a_cancelled_completion_frees_the_engines_slot(cluster, coder):
    cluster.limit(deadline_s=10)  # the first answer would hold the only slot for longer
    await attach(cluster, coder)
    endless = {"suffix": "", "max_tokens": 900, "engine_options": {"ignore_eos": True}}
    async with cluster.ask.stream_completion("x = [", **endless) as stream:
        await anext(stream)
    assert (await cluster.ask.complete(FRANCE, **GREEDY)).content.startswith(" Paris")
    assert not await asyncio.to_thread(coder.is_generating, "m")
