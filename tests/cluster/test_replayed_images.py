"""Images in a conversation's history, for a model that cannot read them."""

import asyncio
import json

from tests.support.dialects import CHAT, MESSAGES, OLLAMA_CHAT, PNG, PNG_URL, RESPONSES, serve
from tests.support.peers import user
from tests.support.waiting import until
from tokenroom_boxagent.serving import chat

TEXT_ONLY = {"chat_template_caps": {"supports_tools": True}, "modalities": {"vision": False}}
SEEING = TEXT_ONLY | {"modalities": {"vision": True}}
HEADER = "X-Tokenroom-Left-Out"
LATER = [{"role": "assistant", "content": "A dot."}, *user("hi")]
COUNTS = {RESPONSES: "/v1/responses/input_tokens", MESSAGES: "/v1/messages/count_tokens"}

PART = [{"type": "image_url", "image_url": {"url": PNG_URL}}]
ITEM = [{"type": "input_image", "image_url": PNG_URL}]
BLOCK = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}]
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look"}}]}
# For each dialect: a user's turn with an image, and a call whose result has one.
HISTORIES = {
    CHAT: (user(PART), [CALL, {"role": "tool", "tool_call_id": "1", "content": PART}]),
    OLLAMA_CHAT: ([{"role": "user", "images": [PNG]}], [CALL, {"role": "tool", "images": [PNG]}]),
    RESPONSES: (
        user(ITEM),
        [
            {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": ITEM},
        ],
    ),
    MESSAGES: (
        user(BLOCK),
        [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look"}]},
            *user([{"type": "tool_result", "tool_use_id": "1", "content": BLOCK}]),
        ],
    ),
}


def body(dialect, turns, stream=False):
    return dialect.body("", stream) | {dialect.prompt_field: turns}


async def test_earlier_images_become_placeholders_and_the_last_turns_are_refused(
    cluster, monkeypatch
):
    http, engine = await serve(cluster, props=TEXT_ONLY)
    uploaded, prepare = [], chat.prepare
    monkeypatch.setattr(chat, "prepare", lambda r, *rest: uploaded.append(r) or prepare(r, *rest))
    for dialect, (shown, looked) in HISTORIES.items():
        for turns in (shown + LATER, shown + user("hi"), user("look") + looked):
            for stream in (False, True):
                answer = await http.post(dialect.path, json=body(dialect, turns, stream))
                assert (answer.status, answer.headers.get(HEADER)) == (200, "images")
                await answer.read()
                assert "[Image left out" in json.dumps(engine.requests[-1])
            if dialect in COUNTS:
                answer = await http.post(COUNTS[dialect], json=body(dialect, turns))
                assert (answer.status, answer.headers.get(HEADER)) == (200, "images")
    assert [any(turn.images for turn in request.messages) for request in uploaded] == [False] * 24
    metrics = await (await http.get("/metrics")).text()
    assert ('outcome="ok"} 24' in metrics, "bad_request" in metrics) == (True, False)
    state = await (await http.get("/console/state")).json()
    assert state["overview"]["outcomes"] == {"ok": 24}
    for dialect, (shown, looked) in HISTORIES.items():
        turns = user("look") + looked + LATER[:1] + shown
        refused = await http.post(dialect.path, json=body(dialect, turns))
        assert (refused.status, "cannot read images" in await refused.text()) == (400, True)


async def test_the_images_wait_for_a_vision_card_that_is_briefly_lost(cluster):
    cluster.limit(box_grace_s=30)
    http, text_engine = await serve(cluster, props=TEXT_ONLY)
    request = body(CHAT, user(PART) + LATER)
    assert (await http.post(CHAT.path, json=request)).headers[HEADER] == "images"
    seeing = await cluster.box("seeing", props=SEEING)
    await cluster.serving(2)
    seeing.line.accepting = False
    seeing.line.cut()
    await cluster.serving(1)

    async def is_waiting():
        return (await (await http.get("/console/state")).json())["overview"]["waiting"]

    asking = asyncio.create_task(http.post(CHAT.path, json=request))
    await until(is_waiting)
    seeing.line.accepting = True
    answer = await asking
    assert (answer.status, HEADER in answer.headers, len(text_engine.requests)) == (200, False, 1)
    assert seeing.engine.requests[-1]["messages"][0]["content"] == PART
