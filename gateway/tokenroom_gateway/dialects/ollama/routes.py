"""The routes of Ollama's API, under /api."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenroom_gateway.caller import caller_of, read_body
from tokenroom_gateway.dialects.ollama import keep_alive, models
from tokenroom_gateway.dialects.ollama.request import (
    model_name,
    read_chat,
    read_embed,
    read_generate,
)
from tokenroom_gateway.dialects.ollama.writer import NS_PER_MS, LineWriter
from tokenroom_gateway.json_fields import JsonField
from tokenroom_gateway.reply import answer, card_headers, json_response, run_work, while_connected
from tokenroom_protocol.errors import ForbiddenError
from tokenroom_protocol.work.embed import EmbedResult
from tokenroom_protocol.work.generation import Generation

# Clients compare it with the Ollama release that brought a feature, so it cannot be our own.
_API_VERSION = "0.24.0"
_EMPTY: tuple[object, ...] = (None, "", [])


async def _read_body(request: Request) -> JsonField:
    caller_of(request).latest_tag_optional = True
    return await read_body(request)


async def _chat(request: Request) -> Response:
    body = await _read_body(request)
    writer = LineWriter(model_name(body), is_chat=True)
    if body["messages"].value in _EMPTY:
        return await _without_prompt(request, body, writer)
    return await answer(request, keep_alive.applied_to(read_chat(body), body), writer)


async def _generate(request: Request) -> Response:
    body = await _read_body(request)
    writer = LineWriter(model_name(body), is_chat=False)
    if all(body[name].value in _EMPTY for name in ("prompt", "images", "suffix")):
        return await _without_prompt(request, body, writer)
    work: Generation[Any] = read_generate(body)
    return await answer(request, keep_alive.applied_to(work, body), writer)


async def _without_prompt(request: Request, body: JsonField, writer: LineWriter) -> Response:
    """Answer Ollama's request to load or unload."""
    await _load_or_unload(request, body)
    is_unload = keep_alive.seconds_in(body) == 0
    return json_response(writer.without_answer("unload" if is_unload else "load"))


async def _load_or_unload(request: Request, body: JsonField) -> str:
    name, seconds = model_name(body) or body["model"].name(), keep_alive.seconds_in(body)
    await while_connected(request, keep_alive.load_or_unload(caller_of(request), name, seconds))
    return name


async def _embed(request: Request) -> Response:
    body = await _read_body(request)
    result = await _embed_texts(request, body, body["input"])
    fields = {
        "model": model_name(body) or result.model,
        "embeddings": result.vectors,
        "total_duration": result.elapsed_ms * NS_PER_MS,
        "load_duration": 0,
        "prompt_eval_count": result.usage.prompt_tokens,
    }
    return json_response(fields, 200, card_headers(result))


async def _embeddings(request: Request) -> Response:
    body = await _read_body(request)
    result = await _embed_texts(request, body, JsonField(body["prompt"].text(""), "prompt"))
    return json_response({"embedding": next(iter(result.vectors), [])}, 200, card_headers(result))


async def _embed_texts(request: Request, body: JsonField, texts: JsonField) -> EmbedResult:
    if texts.value in _EMPTY:
        return EmbedResult(model=await _load_or_unload(request, body), embeddings=[])
    return await run_work(request, keep_alive.applied_to(read_embed(body, texts), body))


async def _tags(request: Request) -> Response:
    listed = await caller_of(request).models()
    return json_response({"models": [models.tags_entry(model) for model in listed]})


async def _ps(request: Request) -> Response:
    loaded = [model for model in await caller_of(request).models() if model.is_running]
    return json_response({"models": [models.ps_entry(model) for model in loaded]})


async def _show(request: Request) -> Response:
    body = await _read_body(request)
    model = await caller_of(request).describe(model_name(body) or body["model"].name())
    return json_response(models.show_body(model))


async def _version(_: Request) -> Response:
    return json_response({"version": _API_VERSION})


async def _refuse_management(_: Request) -> Response:
    raise ForbiddenError(
        "Programs cannot change which models this cluster has. Its operator does that with "
        "`tokenroom library add` or `tokenroom load`; /api/tags lists what there is."
    )


ROUTES = [
    Route("/api/chat", _chat, methods=["POST"]),
    Route("/api/generate", _generate, methods=["POST"]),
    Route("/api/embed", _embed, methods=["POST"]),
    Route("/api/embeddings", _embeddings, methods=["POST"]),
    Route("/api/show", _show, methods=["POST"]),
    Route("/api/tags", _tags),
    Route("/api/ps", _ps),
    Route("/api/version", _version),
    *(
        Route(f"/api/{path}", _refuse_management, methods=["POST", "DELETE", "HEAD"])
        for path in ("pull", "push", "create", "copy", "delete", "blobs/{digest}")
    ),
]
