"""LiteLLM in front of LM Studio: the real proxy, a scripted one, and the routes that both serve."""

import json

import aiohttp
from aiohttp import web

from tests.support import kinds
from tests.support.proxies import LITELLM_OFFLINE
from tests.support.real_engines import Server

LITELLM_KEY = "sk-only-for-litellm-0123456789abcdef"
ROUTE_KEY = "what-litellm-sends-to-lm-studio"


def deployment(route, model, api_base, runtime="lm-studio", **params):
    """One entry of LiteLLM's `model_list`. /v1/model/info shows it in the same form."""
    return {
        "model_name": route,
        "litellm_params": {"model": model, "api_base": api_base, "api_key": ROUTE_KEY, **params},
        "model_info": {"runtime": runtime} if runtime else {},
    }


def deployments(port, other_port):
    """Routes to two LM Studios, with the first one's address spelled in several ways."""
    studio, other = (f"http://127.0.0.1:{number}/v1" for number in (port, other_port))
    return [
        deployment("theirs", "lm_studio/m", studio),
        deployment("chat", "lm_studio/org/n", f"http://LocalHost:{port}/v1/"),
        deployment("twin", "org/n", studio, custom_llm_provider="openai"),
        deployment("small", "openai/n", studio),
        deployment("broken", "lm_studio/broken", studio),
        deployment("absent", "lm_studio/absent", studio),
        deployment("any/*", "lm_studio/*", studio),
        deployment("elsewhere", "lm_studio/m", other),
        deployment("unmarked", "openai/m", other, runtime=None),
        deployment("spread", "lm_studio/m", other),
        deployment("spread", "openai/m", other, runtime=None),
    ]


class WatchedStudio(kinds.LMStudio):
    """An LM Studio that notes who asks it for what."""

    on_disk = ("m", "n", "org/n", "broken")

    def __init__(self, port=0):
        super().__init__()
        self.port = port
        self.calls = []
        """The path and the key of each request."""
        self.own_api_key = None
        """If set, the routes that list and load models need it. LiteLLM calls only the others."""
        self.redirect_to = None

    def routes(self):
        return [web.route(r.method, r.path, self._watched(r.handler)) for r in super().routes()]

    def _watched(self, handler):
        async def watched(request):
            key = request.headers.get("Authorization", "").removeprefix("Bearer ")
            self.calls.append((request.path, key))
            if self.redirect_to:
                raise web.HTTPTemporaryRedirect(self.redirect_to + request.path)
            if self.own_api_key not in (None, key) and request.path.startswith("/api/"):
                raise web.HTTPUnauthorized
            return await handler(request)

        return watched

    def keys_at(self, prefix):
        return {key for path, key in self.calls if path.startswith(prefix)}


class RealLiteLLM(Server):
    def serving(self, program, folder, model_list):
        config = folder / "litellm.yaml"
        config.write_text(json.dumps({"model_list": model_list}))
        command = [program, "--config", config, "--host", "127.0.0.1", "--port", self.port]
        environment = LITELLM_OFFLINE | {"LITELLM_MASTER_KEY": LITELLM_KEY}
        return self.running(command, "/health/liveliness", **environment)


class ScriptedLiteLLM(kinds.LiteLLM):
    """Passes chats on as the real one does. A test may change its routes while it runs."""

    def __init__(self, model_list):
        super().__init__()
        self.model_list = model_list
        self.api_key = LITELLM_KEY
        self.shows_info = True
        self.info_requests = 0

    def routes(self):
        return [
            web.get("/health/liveliness", self.page),
            web.get("/v1/models", self.list_models),
            web.get("/v1/model/info", self.info),
            web.post("/v1/chat/completions", self.chat),
        ]

    async def list_models(self, _):
        names = dict.fromkeys(entry["model_name"] for entry in self.model_list)
        return web.json_response({"data": [{"id": name} for name in names if "*" not in name]})

    async def info(self, _):
        self.info_requests += 1
        if not self.shows_info:
            return web.json_response({"error": {"message": "Route not allowed"}}, status=403)
        return web.json_response({"data": self.model_list})

    async def chat(self, request):
        body = await request.json()
        params = next(e for e in self.model_list if e["model_name"] == body["model"])
        params = params["litellm_params"]
        model = params["model"].removeprefix("lm_studio/").removeprefix("openai/")
        url = params["api_base"].rstrip("/") + "/chat/completions"
        headers = {"Authorization": f"Bearer {params['api_key']}"}
        async with aiohttp.request(
            "POST", url, json=body | {"model": model}, headers=headers
        ) as reply:
            response = web.StreamResponse(status=reply.status)
            response.content_type = reply.content_type
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
        return response
