"""A request with more tools or messages than any model could use is refused before it is read."""

import pytest

from tests.support.dialects import CHAT, MESSAGES, OLLAMA_CHAT, RESPONSES, Dialect, serve
from tests.support.peers import user
from tokenroom_gateway.dialects.anthropic import request as anthropic
from tokenroom_gateway.dialects.anthropic.tools import MessageTools
from tokenroom_gateway.json_fields import JsonField

MOST = 20
TEXT = {"type": "text", "text": "hi"}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def functions(count):
    return [{"name": f"f{n}", "input_schema": {}} for n in range(count)]


def tools(count):
    return [{"type": "function", "function": function} for function in functions(count)]


def result(count):
    return {"type": "tool_result", "tool_use_id": "c", "content": [TEXT] * count}


# Each makes the fields of a request with that many tools, or items.
TOOLS = [
    (CHAT, lambda n: {"tools": tools(n)}),
    (CHAT, lambda n: {"functions": functions(n)}),
    (MESSAGES, lambda n: {"tools": functions(n)}),
    (OLLAMA_CHAT, lambda n: {"tools": tools(n)}),
    (RESPONSES, lambda n: {"tools": tools(n)}),
    (RESPONSES, lambda n: {"tools": [{"type": "namespace", "name": "n", "tools": tools(n - 1)}]}),
]
ITEMS = [
    (CHAT, lambda n: {"messages": user("hi") * n}),
    (CHAT, lambda n: {"messages": user([TEXT] * (n - 1))}),
    (CHAT, lambda n: {"messages": [{"role": "assistant", "tool_calls": [CALL] * (n - 1)}]}),
    (CHAT, lambda n: {"stop": ["x"] * (n - 1)}),
    (MESSAGES, lambda n: {"system": [TEXT] * (n - 1)}),
    (MESSAGES, lambda n: {"messages": user([result(n - 2)])}),
    (OLLAMA_CHAT, lambda n: {"options": {"stop": ["x"] * (n - 1)}}),
    (Dialect("/v1/completions", "prompt", ()), lambda n: {"prompt": ["a >"] * n}),
    (RESPONSES, lambda n: {"input": user("hi") * n}),
]


@pytest.mark.parametrize(("limit", "shapes"), [("request_tools", TOOLS), ("request_items", ITEMS)])
async def test_every_dialect_takes_the_limit_and_refuses_one_more(cluster, limit, shapes):
    cluster.limit(**{limit: MOST})
    http, _ = await serve(cluster)
    for dialect, fields in shapes:
        served = await http.post(dialect.path, json=dialect.body("hi") | fields(MOST))
        assert served.status == 200, await served.text()
        # Its model is unknown, so only a check before the request is read gives 400.
        body = dialect.body("hi", model="unknown") | fields(MOST + 1)
        refused = await http.post(dialect.path, json=body)
        assert (refused.status, f"limit {limit}: {MOST}" in await refused.text()) == (400, True)


async def test_the_bridge_and_a_box_refuse_too_many_tools_from_a_program(cluster):
    cluster.limit(request_tools=MOST)
    await cluster.start()
    program = await cluster.program()
    for ask in (program.chat, program.direct):
        assert (await ask("hi", model="m", tools=tools(MOST)))["ok"]
        refusal = await ask("hi", model="m", tools=tools(MOST + 1))
        assert (refusal["errorCode"], refusal["param"]) == ("bad_request", "tools")


async def test_references_to_stored_items_count_with_what_they_hold(cluster):
    cluster.limit(request_items=MOST)
    http, _ = await serve(cluster)
    item = {"id": "msg_1", "role": "user", "content": [TEXT] * 10}
    assert (await http.post(RESPONSES.path, json={"input": [item], "store": True})).status == 200
    references = [{"type": "item_reference", "id": "msg_1"}] * 2
    refused = await http.post(RESPONSES.path, json={"input": references})
    assert "limit request_items" in await refused.text()


def test_a_tool_that_is_removed_and_added_again_is_read_once(monkeypatch):
    added, add = [], MessageTools.add
    monkeypatch.setattr(MessageTools, "add", lambda *a, **k: added.append(add(*a, **k)))
    reference = {"tool": {"type": "tool_reference", "name": "f0"}}
    changes = [reference | {"type": kind} for kind in ("tool_removal", "tool_addition")] * 5
    messages = [*user("hi"), {"role": "system", "content": changes}]
    request = anthropic.read_request(JsonField({"messages": messages, "tools": functions(1)}))
    assert ([tool.function.name for tool in request.tools], len(added)) == (["f0"], 1)
