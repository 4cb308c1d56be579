"""The routes of the Responses API."""

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenroom_gateway.caller import caller_of, read_body
from tokenroom_gateway.dialects.responses.history import History, not_found
from tokenroom_gateway.dialects.responses.listing import item_page
from tokenroom_gateway.dialects.responses.request import read_request
from tokenroom_gateway.dialects.responses.response_object import new_response
from tokenroom_gateway.dialects.responses.writer import ResponseWriter
from tokenroom_gateway.json_fields import JsonField
from tokenroom_gateway.reply import answer, json_response, run_work
from tokenroom_gateway.response_store import StoredResponse
from tokenroom_protocol.work.count import CountRequest


async def _create(request: Request) -> Response:
    body = await read_body(request)
    history = History(caller_of(request), body)
    chat, tools = read_request(body, history.items)
    writer = ResponseWriter(new_response(body, chat, tools), tools, history.save)
    return await answer(request, chat, writer)


async def _count_tokens(request: Request) -> Response:
    body = await read_body(request)
    chat, _ = read_request(body, History(caller_of(request), body).items)
    usage = (await run_work(request, CountRequest(count=chat))).usage
    return json_response({"object": "response.input_tokens", "input_tokens": usage.prompt_tokens})


async def _retrieve_or_delete(request: Request) -> Response:
    stored, caller, response_id = _stored(request), caller_of(request), request.path_params["id"]
    if request.method == "DELETE":
        caller.app.responses.remove(caller.owner, response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})
    if request.query_params.get("stream", "").lower() == "true":
        raise JsonField(True, "stream").unsupported("A stored response comes only whole.")
    output = [orjson.Fragment(item.json) for item in stored.items[stored.input_count :]]
    return json_response(orjson.loads(stored.json) | {"output": output})


async def _list_input_items(request: Request) -> Response:
    stored = _stored(request)
    return json_response(item_page(stored.items[: stored.input_count], request.query_params))


def _stored(request: Request) -> StoredResponse:
    caller, response_id = caller_of(request), request.path_params["id"]
    if (stored := caller.app.responses.response(caller.owner, response_id)) is None:
        raise not_found("Response", response_id)
    return stored


ROUTES = [
    Route("/v1/responses", _create, methods=["POST"]),
    Route("/v1/responses/input_tokens", _count_tokens, methods=["POST"]),
    Route("/v1/responses/{id}", _retrieve_or_delete, methods=["GET", "DELETE"]),
    Route("/v1/responses/{id}/input_items", _list_input_items),
]
