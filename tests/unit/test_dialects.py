"""Each dialect's request, as our one request."""

import copy

import pytest

from tests.support.dialects import CITY, PNG, PNG_URL, TOOLS, WEATHER
from tests.support.peers import user
from tokenroom_gateway.dialects.anthropic import request as anthropic
from tokenroom_gateway.dialects.ollama import request as ollama
from tokenroom_gateway.dialects.openai import embeddings
from tokenroom_gateway.dialects.openai import request as openai
from tokenroom_gateway.dialects.responses import request as responses
from tokenroom_gateway.json_fields import JsonField
from tokenroom_protocol.errors import BadRequestError

READERS = {
    "chat": (lambda body: openai.read_request(body)[0], {"messages": user("hi")}),
    "responses": (lambda body: responses.read_request(body)[0], {"input": "hi"}),
    "messages": (anthropic.read_request, {"messages": user("hi")}),
    "ollama": (ollama.read_chat, {"messages": user("hi"), "stream": False}),
    "generate": (ollama.read_generate, {"prompt": "hi", "stream": False}),
    "embeddings": (lambda body: embeddings.read_request(body)[0], {"input": "hi"}),
    "embed": (lambda body: ollama.read_embed(body, body["input"]), {"input": "hi"}),
}
PLAIN = {"messages": user("hi"), "stream": False, "max_tokens": -1}
IMAGE = {"type": "image_url", "image_url": {"url": PNG_URL}}
IMAGE_BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": PNG},
}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "answer", "schema": CITY}}
FLAT_TOOL = {"type": "function", **WEATHER}
ANTHROPIC_TOOL = {"name": "weather", "description": "The weather now", "input_schema": CITY}
FORCED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
OTHER = {"type": "function", "function": {"name": "other"}}


def read(dialect, **fields):
    reader, base = READERS[dialect]
    return reader(JsonField(base | fields)).to_payload()


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def called(call_id, name="weather", arguments="{}"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def effort(level):
    return {"reasoning_effort": level}


TRANSLATIONS = [
    ("chat", {"messages": [turn("user", [text("hi")], name=None)], "n": 1, "tools": None}, {}),
    ("chat", {"max_tokens": 1, "max_completion_tokens": 5.0}, {"max_tokens": 5}),
    ("chat", {"stop": "x", "repetition_penalty": 1.1}, {"stop": ["x"], "repeat_penalty": 1.1}),
    ("chat", {"reasoning_effort": "low", "think": True}, effort("low")),
    ("chat", {"reasoning": {"effort": "high"}}, effort("high")),
    ("chat", {"reasoning": {"enabled": False}}, effort("none")),
    ("chat", {"reasoning": {"max_tokens": 2000}}, effort("low")),
    ("chat", {"reasoning": {"summary": "auto"}}, {}),
    ("chat", {"thinking": {"type": "enabled"}}, effort("medium")),
    ("chat", {"chat_template_kwargs": {"enable_thinking": False}} | effort("low"), effort("none")),
    ("chat", {"response_format": SCHEMA}, {"response_format": SCHEMA}),
    *(
        ("chat", {"response_format": form}, {"response_format": SCHEMA})
        for form in (
            {"type": "json_object", "schema": CITY},
            {"type": "json_schema", "schema": CITY},
            {"type": "json_schema", "json_schema": CITY},
        )
    ),
    ("chat", {"reasoning_effort": "Off", "think": True}, effort("none")),
    ("chat", {"enable_thinking": 0}, effort("none")),
    ("chat", {"reasoning_effort": "default"}, {}),
    ("chat", {"n_predict": 5}, {"max_tokens": 5}),
    ("chat", {"verbosity": "", "best_of": 0, "typical_p": 0, "top_n_sigma": -1}, {}),
    (
        "chat",
        {"messages": [turn("assistant", "a", function_call={"name": ""}, audio={})]},
        {"messages": [turn("assistant", "a")]},
    ),
    ("chat", FORCED, FORCED),
    (
        "chat",
        {
            "tools": [*TOOLS, OTHER],
            "tool_choice": {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "required", "tools": TOOLS},
            },
        },
        {"tools": TOOLS, "tool_choice": "required"},
    ),
    (
        "chat",
        {"functions": [WEATHER], "function_call": {"name": "weather"}},
        FORCED | {"parallel_tool_calls": False},
    ),
    (
        "chat",
        {
            "messages": [
                turn("assistant", None, refusal="No.", reasoning="Hm."),
                turn("assistant", None, function_call={"name": "weather", "arguments": "{}"}),
                turn("function", None, name="weather"),
            ]
        },
        {
            "messages": [
                turn("assistant", "No.", reasoning_content="Hm."),
                turn("assistant", "", tool_calls=[called("c00000001")]),
                turn("tool", "", name="weather", tool_call_id="c00000001"),
            ]
        },
    ),
    (
        "chat",
        {"verbosity": "low"},
        {"messages": [turn("system", "Keep your answers short."), *user("hi")]},
    ),
    ("responses", {"input": [turn("user", [text("hi", "input_text")], type="message")]}, {}),
    ("responses", {"store": True, "previous_response_id": None, "text": {"format": None}}, {}),
    ("responses", {"reasoning": {"effort": "none"}}, effort("none")),
    (
        "responses",
        {"text": {"format": {"type": "json_schema", "name": "answer", "schema": CITY}}},
        {"response_format": SCHEMA},
    ),
    (
        "responses",
        {"tools": [FLAT_TOOL], "tool_choice": {"type": "function", "name": "weather"}},
        FORCED,
    ),
    (
        "responses",
        {
            "tools": [{"type": "function", "name": "other"}],
            "input": [{"type": "additional_tools", "tools": [FLAT_TOOL]}, *user("hi")],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [FLAT_TOOL]},
        },
        {"tools": TOOLS, "tool_choice": "auto"},
    ),
    (
        "responses",
        {
            "instructions": "A",
            "input": [
                turn("developer", "B"),
                *user("hi"),
                {"type": "reasoning", "summary": [text("Hm.", "summary_text")]},
                {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
                turn("developer", "Late."),
                {
                    "type": "function_call_output",
                    "call_id": "1",
                    "output": [{"type": "input_image", "image_url": PNG_URL}],
                },
            ],
        },
        {
            "messages": [
                turn("system", "A\n\nB"),
                *user("hi"),
                turn("assistant", "", reasoning_content="Hm.", tool_calls=[called("1")]),
                turn("tool", "", tool_call_id="1"),
                *user([text("Late."), IMAGE]),
            ]
        },
    ),
    ("messages", {"messages": user([text("hi") | {"cache_control": {}}]), "system": []}, {}),
    ("messages", {"stop_sequences": ["x"], "top_k": 4}, {"stop": ["x"], "top_k": 4}),
    ("messages", {"thinking": {"type": "enabled", "budget_tokens": 31999}}, effort("high")),
    (
        "messages",
        {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
        effort("low"),
    ),
    (
        "messages",
        {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}},
        effort("none"),
    ),
    (
        "messages",
        {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
        {"response_format": SCHEMA},
    ),
    (
        "messages",
        {"tools": [ANTHROPIC_TOOL], "tool_choice": {"type": "tool", "name": "weather"}},
        FORCED,
    ),
    (
        "messages",
        {
            "tools": [ANTHROPIC_TOOL, {"name": "later", "defer_loading": True}],
            "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        },
        {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    ),
    (
        "messages",
        {
            "tools": [ANTHROPIC_TOOL | {"defer_loading": True}, {"name": "gone"}],
            "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
            "messages": [
                *user(
                    [{"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}]
                ),
                turn("system", "For one turn.", clear_at="next_user_message"),
                turn("assistant", [{"type": "thinking", "thinking": "Old."}, text("Yes?")]),
                turn(
                    "system",
                    [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "gone"}}],
                    output_config={"effort": "max"},
                ),
                *user("hi"),
                turn(
                    "assistant",
                    [
                        {"type": "thinking", "thinking": "New.", "signature": "theirs"},
                        {"type": "redacted_thinking", "data": "x"},
                        {"type": "tool_use", "id": "1", "name": "look", "input": {"a": 1}},
                        {"type": "tool_use", "id": "2", "name": "look", "input": {}},
                    ],
                ),
                *user(
                    [
                        {
                            "type": "tool_result",
                            "tool_use_id": "1",
                            "is_error": True,
                            "content": [text("Blurred."), IMAGE_BLOCK],
                        },
                        {
                            "type": "tool_result",
                            "tool_use_id": "2",
                            "content": [{"type": "tool_reference", "tool_name": "weather"}],
                        },
                        text("Well?"),
                    ]
                ),
            ],
        },
        {
            "tools": TOOLS,
            "reasoning_effort": "max",
            "messages": [
                *user("T\nD"),
                turn("assistant", "Yes?"),
                *user("hi"),
                turn(
                    "assistant",
                    "",
                    reasoning_content="New.",
                    tool_calls=[called("1", "look", '{"a":1}'), called("2", "look")],
                ),
                turn("tool", "Error:\nBlurred.", tool_call_id="1"),
                turn("tool", "The tool weather is now available.", tool_call_id="2"),
                *user([IMAGE, text("Well?")]),
            ],
        },
    ),
    ("ollama", {"options": {"num_predict": -2, "seed": -1, "mirostat": 0}, "format": ""}, {}),
    ("ollama", {"stream": None, "think": False}, {"stream": True} | effort("none")),
    ("ollama", {"think": "high", "format": CITY}, effort("high") | {"response_format": SCHEMA}),
    (
        "ollama",
        {
            "tools": TOOLS,
            "messages": [
                turn("User", "hi", images=[PNG]),
                turn("assistant", None, tool_calls=[OTHER, {"function": {"name": "weather"}}]),
                turn("tool", "sun", tool_name="weather"),
                turn("tool", "done"),
            ],
        },
        {
            "tools": TOOLS,
            "messages": [
                *user([IMAGE, text("hi")]),
                turn(
                    "assistant", "", tool_calls=[called("c00000001", "other"), called("c00000002")]
                ),
                turn("tool", "sun", tool_call_id="c00000002"),
                turn("tool", "done", tool_call_id="c00000001"),
            ],
        },
    ),
    ("generate", {"raw": False, "context": [], "suffix": "", "images": None}, {}),
    (
        "generate",
        {"format": "json", "options": {"num_predict": 5.0, "seed": 1, "stop": "x"}},
        {"response_format": {"type": "json_object"}, "max_tokens": 5, "seed": 1, "stop": ["x"]},
    ),
]


@pytest.mark.parametrize(("dialect", "theirs", "ours"), TRANSLATIONS)
def test_each_form_becomes_the_plain_one(dialect, theirs, ours):
    assert read(dialect, **theirs) == PLAIN | ours


def test_late_system_text_and_the_billing_line_leave_the_cached_prefix_alone():
    def prompt(mark, *more):
        system = [text(f"x-anthropic-billing-header: cch={mark};"), text("Be brief.")]
        messages = [*user("one"), turn("system", "Late."), *user("two"), *more]
        return read("messages", system=system, messages=messages)["messages"]

    first = [turn("system", "Be brief."), *user("one\n\nLate.\n\ntwo")]
    assert prompt(1) == first
    assert prompt(2, turn("assistant", "Yes."), turn("system", "Later."), *user("three")) == [
        *first,
        turn("assistant", "Yes."),
        *user("Later.\n\nthree"),
    ]


@pytest.mark.parametrize(
    ("dialect", "fields", "path"),
    [
        ("chat", {"top_logprobs": 2}, "top_logprobs"),
        ("chat", {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ("chat", {"logit_bias": {"1": "much"}}, "logit_bias.1"),
        ("chat", {"stop_token_ids": [1]}, "stop_token_ids"),
        ("chat", {"best_of": 2}, "best_of"),
        ("chat", {"tools": TOOLS, "function_call": {"name": "weather"}}, "function_call"),
        ("chat", {"dry_multiplier": "on"}, "dry_multiplier"),
        ("chat", {"guided_regex": "a+"}, "guided_regex"),
        ("chat", {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        ("chat", {"max_completion_tokens": 0}, "max_completion_tokens"),
        ("chat", {"reasoning": {"effort": 3}}, "reasoning.effort"),
        ("chat", FORCED | {"tools": [OTHER]}, "tool_choice.function.name"),
        ("chat", {"functions": [{"name": "f", "parameters": 1}]}, "functions[0].parameters"),
        ("chat", {"messages": user([{"type": "input_audio"}])}, "messages[0].content"),
        ("responses", {"conversation": "c"}, "conversation"),
        ("responses", {"background": True}, "background"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "include[0]"),
        ("responses", {"input": []}, "input"),
        ("responses", {"input": [{"id": "msg_1"}]}, "input[0]"),
        ("responses", {"input": user([{"type": "input_file"}])}, "input[0].content[0]"),
        (
            "responses",
            {"input": user([{"type": "input_image", "image_url": "https://example.test/a.png"}])},
            "input[0].content[0].image_url",
        ),
        ("responses", {"max_output_tokens": "9"}, "max_output_tokens"),
        ("responses", {"tools": [{"type": "web_search"}]}, "tools[0]"),
        ("responses", {"tools": [FLAT_TOOL, {"type": "file_search"}]}, "tools[1]"),
        ("responses", {"tools": [FLAT_TOOL], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("messages", {"mcp_servers": [{}]}, "mcp_servers"),
        ("messages", {"stop_sequences": [1]}, "stop_sequences[0]"),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "tools[0]"),
        ("messages", {"tools": [{"name": "f", "input_schema": []}]}, "tools[0].input_schema"),
        ("messages", {"messages": [turn("tool", "x")]}, "messages[0].role"),
        (
            "messages",
            {"messages": user([{"type": "document", "source": {"type": "base64"}}])},
            "messages[0].content[0].source",
        ),
        (
            "messages",
            {"context_management": {"edits": [{"type": "compact_20260112"}]}},
            "context_management.edits[0]",
        ),
        ("ollama", {"options": {"mirostat": 3}}, "options.mirostat"),
        ("ollama", {"options": {"top_k": 1.5}}, "options.top_k"),
        ("ollama", {"format": "xml"}, "format"),
        ("ollama", {"messages": [turn("user", "", images=["aGk="])]}, "messages[0].images[0]"),
        ("generate", {"suffix": "end", "images": ["aGk="]}, "images"),
        ("generate", {"context": [1]}, "context"),
        ("embeddings", {"input": [1, 2]}, "input"),
        ("embeddings", {"input": ["a", None]}, "input[1]"),
        ("embeddings", {"encoding_format": "int8"}, "encoding_format"),
        ("embed", {"dimensions": -1}, "dimensions"),
    ],
)
def test_what_cannot_be_honoured_is_refused_under_the_clients_own_name(dialect, fields, path):
    with pytest.raises(BadRequestError) as refused:
        read(dialect, **fields)
    assert (refused.value.param, f"`{path}`" in refused.value.message) == (path, True)


def places_in(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


def test_any_value_in_any_place_is_read_or_refused_at_a_path_that_the_client_sent():
    refusals = 0
    for dialect, theirs, _ in TRANSLATIONS:
        body = copy.deepcopy(theirs)
        for parent, key in list(places_in(body)):
            original = parent[key]
            for parent[key] in (None, True, -1, 1e300, "", "x" * 600, [], [[]], {}, {"type": []}):
                try:
                    read(dialect, **body)
                except BadRequestError as error:
                    refusals += 1
                    assert error.param.startswith((*body, *READERS[dialect][1])), error
            parent[key] = original
    assert refusals > 1000
