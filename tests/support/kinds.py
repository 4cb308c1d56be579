"""Scripted servers for the engines that cannot run here, written from their documentation."""

import json

from aiohttp import web

from tests.support.engine import ScriptedEngine, text_of, tokens_of

CTX = 512
THINK = 1000
TOO_LONG = " ".join(["word"] * 1000)


class Documented(ScriptedEngine):
    """Has `m` in memory, and notes each model that a chat request made it load."""

    prefix = "/v1"
    entry = {}
    on_disk = ()
    pages = {}
    overflow = (400, {"error": {"message": "the prompt exceeds the context"}})
    options = ""
    ctx = 0
    """What a box can know of its context."""

    def __init__(self):
        super().__init__()
        self.scripts[TOO_LONG] = self.overflow
        self.loaded_for_chat = []
        self.headers = []

    @property
    def type(self):
        return "embedding" if self.embedding else "llm"

    def routes(self):
        return [
            web.get(f"{self.prefix}/models", self.list_models),
            web.post(f"{self.prefix}/chat/completions", self.chat),
            web.post(f"{self.prefix}/embeddings", self.embed),
            *(web.get(path, self.page) for path in self.pages),
        ]

    async def page(self, request):
        return web.json_response(self.pages[request.path](self))

    async def list_models(self, _):
        names = dict.fromkeys([*self.models, *self.on_disk])
        return web.json_response({"data": [{"id": name, **self.entry} for name in names]})

    async def chat(self, request):
        self.headers.append(request.headers)
        if (name := (await request.json())["model"]) not in self.models:
            self.loaded_for_chat.append(name)
        if self.embeds(name):
            return web.json_response({"error": {"message": "not a chat model"}}, status=400)
        return await super().chat(request)


class VLLM(Documented):
    entry = {"owned_by": "vllm", "max_model_len": CTX}
    ctx = CTX
    words = "This model's maximum context length is 512 tokens. However, your prompt contains 1030 "
    overflow = (400, {"error": {"message": words + "input tokens", "code": 400}})
    opens_thinking = False
    harmony = False

    def routes(self):
        return [
            *super().routes(),
            web.post("/tokenize", self.tokenize),
            web.post("/detokenize", self.detokenize),
        ]

    async def tokenize(self, request):
        body = await request.json()
        tokens = tokens_of(" ".join(turn["content"] for turn in body["messages"]))
        if self.opens_thinking and body.get("chat_template_kwargs", {}).get(
            "enable_thinking", True
        ):
            tokens.append(THINK)
        return web.json_response({"count": len(tokens), "tokens": tokens})

    async def detokenize(self, request):
        tokens = (await request.json())["tokens"]
        if self.harmony:
            return web.json_response({"prompt": "<|start|>user<|message|>Hi<|end|>"})
        return web.json_response(
            {"prompt": "".join("<think>\n" if t == THINK else "x" for t in tokens)}
        )


class SGLang(Documented):
    entry = {"owned_by": "sglang", "max_model_len": CTX}
    ctx = CTX
    words = "Input length (1030 tokens) exceeds the maximum allowed length (512 tokens)"
    overflow = (400, {"object": "error", "message": words, "code": 400})
    model_type = "llama"
    pages = {"/model_info": lambda self: {"model_type": self.model_type}}


class MLX(Documented):
    entry = {"object": "model", "created": 1}
    on_disk = ("org/other",)
    options = f"?model=org/m&ctx={CTX}"
    ctx = CTX

    def __init__(self):
        super().__init__()
        self.models = ["org/m"]


class Exo(Documented):
    entry = {"owned_by": "exo", "context_length": CTX}
    on_disk = ("m", "other")
    pages = {"/ollama/api/ps": lambda self: {"models": [{"name": name} for name in self.models]}}
    ctx = CTX


class Nexa(Documented):
    entry = {"owned_by": "NexaAI"}
    on_disk = ("other",)
    pages = {"/": lambda _: "Nexa SDK is running"}
    options = "?model=m"

    async def chat(self, request):
        body = await request.json()
        assert "max_tokens" not in body
        if text_of(body) == "Hi":
            return web.json_response({"choices": [{"message": {}, "finish_reason": "length"}]})
        return await super().chat(request)


class Lemonade(Documented):
    entry = {"owned_by": "lemonade"}
    on_disk = ("m", "other")
    pages = {
        "/api/ps": lambda _: {"models": []},  # it also imitates Ollama
        "/v1/health": lambda self: {
            "all_models_loaded": [
                {"model_name": name, "type": kind, "recipe_options": {"ctx_size": CTX}}
                for name, kind in [*((m, self.type) for m in self.models), ("whisper", "audio")]
            ]
        },
    }
    ctx = CTX
    words = "Prompt tokens (1030) cannot be greater than the model's max prompt length (512)"
    overflow = (500, {"error": {"message": words}})


class Uzu(Documented):
    prefix = ""
    entry = {"owned_by": "uzu"}


class AppleFM(Documented):
    entry = {"owned_by": "apple"}


class LiteLLM(Documented):
    entry = {"owned_by": "openai"}
    pages = {
        "/health/liveliness": lambda _: "I'm alive!",
        "/model/info": lambda _: {
            "data": [{"model_name": "m", "model_info": {"max_input_tokens": CTX}}]
        },
    }
    ctx = CTX
    overflow = (400, {"error": {"message": "litellm.ContextWindowExceededError: too long"}})

    async def chat(self, request):
        assert request.headers["x-litellm-num-retries"] == "0"
        return await super().chat(request)


class Hosted(Documented):
    prefix = "/v1beta/openai"
    on_disk = ("costly",)
    options = "/v1beta/openai/?kind=openai&model=m&key_env=HOSTED_KEY"
    overflow = (400, {"error": {"message": "Too long.", "code": "context_length_exceeded"}})

    def __init__(self):
        super().__init__()
        self.api_key = "hosted key"


class LMStudio(Documented):
    on_disk = ("m", "n", "broken")
    ctx = CTX
    overflow = (400, {"error": "Trying to keep the first 1030 tokens when context the overflows."})

    def __init__(self):
        super().__init__()
        self.contexts = {}
        self.changes = []

    def routes(self):
        return [
            *super().routes(),
            web.get("/api/v1/models", self.catalogue),
            web.post("/api/v1/models/load", self.load),
            web.post("/api/v1/models/unload", self.unload),
        ]

    async def chat(self, request):
        body = await request.json()
        if body.get("response_format", {}).get("type") == "json_object":
            return web.json_response({"error": "no such response_format.type"}, status=400)
        if isinstance(body.get("tool_choice"), dict):
            return web.json_response({"error": "tool_choice must be a string"}, status=400)
        return await super().chat(request)

    async def catalogue(self, _):
        def instances(key):
            config = {"context_length": self.contexts.get(key, CTX), "parallel": 4}
            return [{"id": key, "config": config}] if key in self.models else []

        models = [
            {"type": self.type, "key": key, "loaded_instances": instances(key)}
            for key in self.on_disk
        ]
        return web.json_response({"models": models})

    async def load(self, request):
        body = await request.json()
        self.changes.append(f"+{body['model']}")
        if body["model"] == "broken":
            return web.json_response({"error": {"message": "bad tensor"}}, status=500)
        self.models.append(body["model"])
        self.contexts[body["model"]] = min(body.get("context_length", CTX), 4096)
        return web.json_response({"instance_id": body["model"], "status": "loaded"})

    async def unload(self, request):
        body = await request.json()
        self.changes.append(f"-{body['instance_id']}")
        self.models.remove(body["instance_id"])
        return web.json_response(body)


class ScriptedOllama(ScriptedEngine):
    """Enough of Ollama to fail a chat with an error that is hard to provoke in the real one."""

    error = (500, "")
    """The status, and the message."""

    def routes(self):
        return [web.get("/api/ps", self.loaded), web.post("/api/chat", self.chat)]

    async def loaded(self, _):
        return web.json_response({"models": [{"name": "m", "context_length": CTX}]})

    async def chat(self, request):
        if text_of(body := await request.json()) == "Hi":
            return web.Response(text='{"done": true, "done_reason": "length"}\n')
        self.requests.append(body)
        status, message = self.error
        return web.Response(text=json.dumps({"error": message}) + "\n", status=status)


SCRIPTED = {
    "lmstudio": LMStudio,
    "vllm": VLLM,
    "sglang": SGLang,
    "mlx": MLX,
    "exo": Exo,
    "nexa": Nexa,
    "lemonade": Lemonade,
    "uzu": Uzu,
    "apple_fm": AppleFM,
    "litellm": LiteLLM,
    "openai": Hosted,
}
