import pytest

from tests.support.peers import user
from tokenroom import BadRequestError, Limits
from tokenroom_boxagent.engines import ollama_chat
from tokenroom_boxagent.engines.base import GREETING
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_protocol.work.chat import ChatRequest


def body(**fields):
    return ollama_chat.body_for(ChatRequest.from_payload({"messages": user("hi"), **fields}), 512)


def test_options_keep_the_loaded_context_and_never_truncate():
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}
    sent = body(max_tokens=-1, top_k=3, response_format=schema, reasoning_effort="none")
    assert sent["options"] == {"num_predict": 512, "num_ctx": 512, "top_k": 3}
    assert (sent["truncate"], sent["format"], sent["think"]) == (False, {"type": "object"}, False)
    with pytest.raises(BadRequestError, match="cannot be made"):
        body(tool_choice="required")


def test_images_and_tool_turns_take_ollamas_form():
    image = {"type": "image_url", "image_url": "data:image/png;base64,QUJD"}
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a":1}'}}
    turns = [*user(["look", image]), {"role": "assistant", "tool_calls": [call]}]
    assert body(messages=[*turns, {"role": "tool", "tool_call_id": "1", "content": "2"}])[
        "messages"
    ] == [
        {"role": "user", "content": "look", "images": ["QUJD"]},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}],
        },
        {"role": "tool", "content": "2", "tool_name": "f"},
    ]


def test_whole_tool_calls_that_finish_with_stop_become_ours():
    answer = PartialAnswer(lambda _: None, Limits())
    for city in ("Paris", "Rome"):
        call = {"function": {"name": "f", "arguments": {"city": city}}}
        ollama_chat.add_chat_event(
            answer, GREETING, {"message": {"thinking": "hm", "tool_calls": [call]}}
        )
    ollama_chat.add_chat_event(
        answer, GREETING, {"done": True, "done_reason": "stop", "eval_count": 9}
    )
    result = answer.result()
    assert [c.function.arguments for c in result.tool_calls] == [
        '{"city":"Paris"}',
        '{"city":"Rome"}',
    ]
    assert (result.finish_reason, result.reasoning, result.usage.total_tokens) == (
        "tool_calls",
        "hmhm",
        9,
    )
