"""A scripted OpenAI-compatible engine, for faults and timing."""

import asyncio
import json
import socket
import zlib

from aiohttp import web

PRIMES = (3, 5, 7, 11, 13, 17, 19)


def event(data):
    return f"data: {json.dumps(data)}\n\n".encode()


def chunk(finish_reason=None, **delta):
    return event({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def token_event(body, token, **choice):
    logprobs = {"logprobs": logprobs_of(choice.get("text", token))} if body.get("logprobs") else {}
    return event({"choices": [{"index": 0, **choice, **logprobs, "finish_reason": None}]})


def count_words(text):
    return sum(word != "PAUSE" for word in text.split())


def ending(finish_reason="stop", completion_tokens=1, prompt_tokens=7):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return chunk(finish_reason) + event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n"


def text_of(body):
    content = next(m for m in reversed(body["messages"]) if m["role"] != "assistant")["content"]
    return content if isinstance(content, str) else f"{len(json.dumps(content))} bytes of parts"


def tokens_of(text):
    """A word is a token."""
    return [zlib.crc32(word.encode()) % 1000 for word in text.split()]


def vector_of(text):
    """What a ScriptedEngine makes of a text or its tokens, before the box scales it to length 1."""
    tokens = tokens_of(text) if isinstance(text, str) else text
    return [float(len(tokens)), *(float(sum(tokens) % prime + 1) for prime in PRIMES)]


def score_of(query, document):
    """A logit that grows with the words that the two share."""
    return 2.0 * len({*query.split()} & {*document.split()}) - 3


def logprobs_of(token):
    entry = {"token": token, "logprob": -len(token) / 4}
    return {"content": [entry | {"top_logprobs": [entry, {"token": "other", "logprob": -9.0}]}]}


class ScriptedEngine:
    """Echoes the prompt word by word, and waits at the word PAUSE until `go` is set.

    A prompt that is a key of `scripts` gets that instead: stream bytes, an async iterator of them,
    (status, JSON), or a function of the request body that returns one of these.

    With `embedding` it makes vectors of 8 numbers instead, and also waits at the word PAUSE.
    A raw prompt `a b >` is completed with ` a b`. With `reranking`, it scores shared words.
    """

    def __init__(
        self,
        models=("m",),
        ctx=4096,
        slots=0,
        props=None,
        continues=(),
        embedding=False,
        reranking=False,
    ):
        self.models = list(models)
        self.props = {"default_generation_settings": {"n_ctx": ctx}, "total_slots": slots}
        self.props |= props or {}
        self.embedding = embedding
        self.embedded = []
        self.score_of = score_of if reranking else None
        """Replace it to make this another reranker."""
        self.vector_of = vector_of
        """Replace it to make this another embedding model."""
        self.scripts = {}
        self.go = asyncio.Event()
        self.requests = []
        self.warm_ups = 0
        self.running = 0
        self.paused = 0
        self.aborted = 0
        self.api_key = None
        self.continues = continues
        """The fields of a last turn by the assistant that its template leaves open."""
        self.alive = asyncio.Event()
        self.alive.set()
        self.port = 0
        self._runner = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def routes(self):
        return [
            web.get("/v1/models", self.list_models),
            web.get("/props", self.show_props),
            web.post("/v1/chat/completions", self.chat),
            web.post("/v1/completions", self.complete),
            web.post("/v1/rerank", self.rerank),
            web.post("/apply-template", self.render),
            web.post("/tokenize", self.tokenize),
            web.post("/v1/embeddings", self.embed),
        ]

    async def start(self):
        @web.middleware
        async def check_key(request, handler):
            await self.alive.wait()
            if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
                return web.json_response({"error": {"message": "bad key"}}, status=401)
            return await handler(request)

        app = web.Application(client_max_size=64 << 20, middlewares=[check_key])
        app.add_routes(self.routes())
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        listener = socket.create_server(("127.0.0.1", self.port), backlog=1024)
        self.port = listener.getsockname()[1]
        await web.SockSite(self._runner, listener, backlog=1024).start()
        return self

    async def stop(self):
        if self._runner is not None:
            runner, self._runner = self._runner, None
            await runner.cleanup()

    async def list_models(self, _):
        return web.json_response({"data": [{"id": name} for name in self.models]})

    async def show_props(self, _):
        return web.json_response(self.props)

    async def render(self, request):
        *turns, last = (await request.json())["messages"]
        field = "reasoning_content" if last.get("reasoning_content") else "content"
        prompt = " ".join([*(turn["content"] for turn in turns), last[field]])
        return web.json_response({"prompt": prompt + ("" if field in self.continues else "<end>")})

    async def tokenize(self, request):
        return web.json_response({"tokens": tokens_of((await request.json())["content"])})

    def embeds(self, model):
        return self.embedding

    async def embed(self, request):
        body = await request.json()
        if not self.embeds(body["model"]):
            return web.json_response({"error": {"message": "no embeddings here"}}, status=501)
        texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
        if texts != ["Hi"]:
            self.embedded.append(body)
        if isinstance(texts[0], str) and (script := self.scripts.get(texts[0])):
            status, answer = script(body) if callable(script) else script
            return web.json_response(answer, status=status)
        if any("PAUSE" in text for text in texts):
            await self.pause()
        vectors = list(map(self.vector_of, texts))
        sizes = [int(vector_of(text)[0]) for text in texts]
        if max(sizes) > (ctx := self.props["default_generation_settings"]["n_ctx"]):
            error = {"message": "too long", "n_prompt_tokens": max(sizes), "n_ctx": ctx}
            return web.json_response({"error": error}, status=400)
        data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        return web.json_response({"data": data[::-1], "usage": {"prompt_tokens": sum(sizes)}})

    async def chat(self, request):
        body = await request.json()
        if body.get("max_tokens") == 1 and text_of(body) == "Hi":
            self.warm_ups += 1
        else:
            self.requests.append(body)
        return await self.respond(request, body, text_of(body), self.echo)

    async def complete(self, request):
        body = await request.json()
        self.requests.append(body)
        return await self.respond(request, body, str(body["prompt"]), self.echo_prompt)

    async def rerank(self, request):
        if self.score_of is None:
            return web.json_response({"error": {"message": "no reranking here"}}, status=501)
        body = await request.json()
        if "PAUSE" in body["query"]:
            await self.pause()
        scores = [self.score_of(body["query"], document) for document in body["documents"]]
        results = [{"index": n, "relevance_score": score} for n, score in enumerate(scores)]
        return web.json_response({"results": results[::-1], "usage": {"prompt_tokens": 5}})

    async def respond(self, request, body, prompt, echo):
        script = self.scripts.get(prompt)
        script = script(body) if callable(script) else script
        if isinstance(script, tuple):
            return web.json_response(script[1], status=script[0])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self.running += 1
        try:
            await response.prepare(request)
            if script is None:
                await echo(body, response)
            elif isinstance(script, bytes):
                await response.write(script)
            else:
                async for piece in script:
                    await response.write(piece)
        except (asyncio.CancelledError, ConnectionError):
            self.aborted += 1
            raise
        finally:
            self.running -= 1
        return response

    async def echo(self, body, response):
        await response.write(chunk(role="assistant", content=None))
        last = body["messages"][-1]
        begun = len(last["content"].split()) if last["role"] == "assistant" else 0
        async for token in self.tokens(text_of(body), begun):
            await response.write(token_event(body, token, delta={"content": token}))
        await response.write(ending("stop", count_words(text_of(body)) - begun, 7 + begun))

    async def echo_prompt(self, body, response):
        wanted, _, written = body["prompt"].partition(">")
        begun = len(written.split())
        async for token in self.tokens(wanted, begun):
            await response.write(token_event(body, token, text=f" {token.strip()}"))
        await response.write(ending("stop", count_words(wanted) - begun, 7 + begun))

    async def tokens(self, text, begun):
        said = 0
        for word in text.split():
            if word == "PAUSE":
                await self.pause()
            elif (said := said + 1) > begun:
                yield f" {word}" if said > 1 else word

    async def pause(self):
        self.paused += 1
        try:
            await self.go.wait()
        finally:
            self.paused -= 1
