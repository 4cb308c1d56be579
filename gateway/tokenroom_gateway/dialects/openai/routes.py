"""The routes of OpenAI's API for chats, completions, embeddings and speech."""

from functools import partial
from typing import Any, cast

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenroom_gateway import choices
from tokenroom_gateway.caller import caller_of, read_body
from tokenroom_gateway.dialects.openai import audio, completions, embeddings
from tokenroom_gateway.dialects.openai.request import read_request
from tokenroom_gateway.reply import answer, answer_choices, card_headers, json_response, run_work
from tokenroom_protocol.work.completion import CompletionRequest
from tokenroom_protocol.work.tokenize import TokenizeRequest


async def _chat_completions(request: Request) -> Response:
    body = await read_body(request)
    chat, writer = read_request(body)
    count = choices.read_count(body, 1, caller_of(request).app.limits)
    return await answer_choices(request, [chat], count, writer)


async def _completions(request: Request) -> Response:
    body = await read_body(request)
    prompts = completions.read_prompts(body)
    count = choices.read_count(body, len(prompts), caller_of(request).app.limits)
    works, echoes = completions.read_requests(body, prompts), list[str]()
    for work in works if body["echo"].flag() and not works[0].echo else ():
        echoes += [await _prompt_text(request, work)] * count
    return await answer_choices(request, works, count, completions.CompletionWriter(body, echoes))


async def _prompt_text(request: Request, work: CompletionRequest) -> str:
    if isinstance(work.prompt, str):
        return work.prompt
    return (await run_work(request, TokenizeRequest(model=work.model, tokenize=work.prompt))).text


async def _embeddings(request: Request) -> Response:
    work, in_base64 = embeddings.read_request(await read_body(request))
    result = await run_work(request, work)
    return json_response(embeddings.embedding_list(result, in_base64), 200, card_headers(result))


async def _audio(request: Request, *, translate: bool) -> Response:
    bodies = caller_of(request).app.bodies
    async with bodies.read_upload(request) as (form, data):
        work, writer = audio.read_request(form, translate=translate)
        work = work.model_copy(update={"audio": await bodies.pack_audio(data)})
    del data  # the request may wait for long, and has its own copy
    if work.stream:  # `answer` asks no more of its work than `stream` and `model`
        return await answer(request, cast(Any, work), cast(Any, writer))
    return writer.response(await run_work(request, work))


ROUTES = [
    Route("/v1/chat/completions", _chat_completions, methods=["POST"]),
    Route("/v1/completions", _completions, methods=["POST"]),
    Route("/v1/embeddings", _embeddings, methods=["POST"]),
    Route("/v1/audio/transcriptions", partial(_audio, translate=False), methods=["POST"]),
    Route("/v1/audio/translations", partial(_audio, translate=True), methods=["POST"]),
]
