"""Reads and answers llama-server's /completion, /infill, /tokenize and /detokenize."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenroom_gateway.caller import read_body
from tokenroom_gateway.dialects import options
from tokenroom_gateway.dialects.llamacpp.writer import LlamaWriter
from tokenroom_gateway.dialects.openai import extensions
from tokenroom_gateway.json_fields import Json, JsonField, validate
from tokenroom_gateway.reply import answer, card_headers, json_response, run_work
from tokenroom_protocol.work.completion import CompletionRequest
from tokenroom_protocol.work.generation import REST_OF_CONTEXT
from tokenroom_protocol.work.tokenize import TokenizeRequest, TokenizeResult

_ONE_ANSWER = {"n": (1,), "n_cmpl": (1,)}


async def _completion(request: Request) -> Response:
    body = await read_body(request)
    prompt = body["prompt"]
    if isinstance(prompt.value, list) and [type(item) for item in prompt.value] == [str]:
        (prompt,) = prompt
    return await _complete(request, body, {"complete": prompt})


async def _infill(request: Request) -> Response:
    body = await read_body(request)
    fields = {
        "complete": body["input_prefix"].text() + body["prompt"].text(""),
        "suffix": body["input_suffix"].text(),
        "files": body["input_extra"],
    }
    return await _complete(request, body, fields)


async def _complete(request: Request, body: JsonField, fields: Json) -> Response:
    body.refuse(_ONE_ANSWER, "For several answers, use /v1/completions.")
    limit = body["n_predict"] or extensions.max_tokens(body)
    fields = fields | {"max_tokens": limit if limit.integer(-1) >= 0 else REST_OF_CONTEXT}
    if body["n_probs"].value:
        fields |= options.logprob_fields(body["n_probs"])
    work = validate(CompletionRequest, extensions.shared_fields(body) | fields)
    wanted = [name.text() for name in body["response_fields"]]
    return await answer(request, work, LlamaWriter(wanted))


async def _tokenize(request: Request) -> Response:
    body = await read_body(request)
    switches = body.pick("add_special", "parse_special", "with_pieces")
    # vLLM's clients use other names on the same route.
    switches["add_special"] = body["add_special"] or body["add_special_tokens"]
    content = (body["content"] or body["prompt"]).text("")
    result = await _run(request, body, switches | {"tokenize": content})
    tokens: list[int] | list[Json] = result.tokens
    if result.pieces is not None:
        pairs = zip(result.tokens, result.pieces, strict=False)
        tokens = [{"id": token, "piece": piece} for token, piece in pairs]
    return json_response({"tokens": tokens}, 200, card_headers(result))


async def _detokenize(request: Request) -> Response:
    body = await read_body(request)
    tokens = JsonField([token.value for token in body["tokens"]], "tokens")
    result = await _run(request, body, {"tokenize": tokens})
    return json_response({"content": result.text}, 200, card_headers(result))


async def _run(request: Request, body: JsonField, fields: Json) -> TokenizeResult:
    model = body["model"] if body["model"].value else None
    return await run_work(request, validate(TokenizeRequest, fields | {"model": model}))


ROUTES = [
    Route("/completion", _completion, methods=["POST"]),
    Route("/completions", _completion, methods=["POST"]),
    Route("/infill", _infill, methods=["POST"]),
    Route("/tokenize", _tokenize, methods=["POST"]),
    Route("/detokenize", _detokenize, methods=["POST"]),
]
