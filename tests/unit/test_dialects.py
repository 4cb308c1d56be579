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
from tokenroom_gateway.left_out import LeftOut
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
CHAT_DIALECTS = ("chat", "responses", "messages", "ollama", "generate")
SWITCHES = {"chat_template_kwargs": {"enable_thinking": False, "preserve_thinking": True}}
PASSED = {"chat_template_kwargs": {"preserve_thinking": True}, "reasoning_effort": "none"}
TIFF_URL = "data:image/tiff;base64,SUkqAA=="
NOTE = {"file_data": "data:text/plain;base64,aGk="}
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


TRANSLATIONS += [(dialect, {**SWITCHES}, PASSED) for dialect in CHAT_DIALECTS]
TRANSLATIONS += [
    ("chat", {"extra_body": SWITCHES}, PASSED),
    ("ollama", {"options": SWITCHES}, PASSED),
]
TRANSLATIONS += [
    ("chat", {"messages": user([{"type": "file", "file": NOTE}])}, {}),
    ("responses", {"input": user([{"type": "input_file", **NOTE}])}, {}),
    ("responses", {"include": ["message.output_text.logprobs"]}, {"logprobs": True}),
    ("responses", {"top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
    ("ollama", {"messages": [turn("control", "hi")]}, {}),
    ("ollama", {"options": {"temperature": -1, "top_p": 40}}, {"temperature": 0, "top_p": 1}),
    (
        "ollama",
        {"messages": [turn("user", "", images=["SUkqAA=="])]},
        {"messages": user([{"type": "image_url", "image_url": {"url": TIFF_URL}}])},
    ),
    (
        "chat",
        {"messages": [turn("assistant", "", tool_calls=[called("1", "f" * 600)])]},
        {"messages": [turn("assistant", "", tool_calls=[called("1", "f" * 512)])]},
    ),
    (
        "chat",
        {
            "messages": [
                turn(
                    "assistant",
                    [{"type": "thinking", "thinking": "Hm."}, text("a", "output_text")],
                    tool_calls=[called("1", "", None), called("2", arguments=[1])],
                )
            ]
        },
        {
            "messages": [
                turn(
                    "assistant",
                    "a",
                    reasoning_content="Hm.",
                    tool_calls=[called("1", "unknown"), called("2", arguments="[1]")],
                )
            ]
        },
    ),
    (
        "responses",
        {
            "input": [
                {"type": "local_shell_call", "call_id": "1", "action": {"command": ["ls"]}},
                {"type": "local_shell_call_output", "id": "1", "output": "a"},
                {"type": "shell_call", "call_id": "2", "action": {}},
                {"type": "shell_call_output", "call_id": "2", "output": [{"stdout": "b"}]},
            ]
        },
        {
            "messages": [
                turn(
                    "assistant", "", tool_calls=[called("1", "local_shell", '{"command":["ls"]}')]
                ),
                turn("tool", "a", tool_call_id="1"),
                turn("assistant", "", tool_calls=[called("2", "shell")]),
                turn("tool", '[{"stdout":"b"}]', tool_call_id="2"),
            ]
        },
    ),
]


def after(*parts):
    """A history whose first turn has these parts."""
    return [*user(list(parts)), turn("assistant", "Yes."), *user("hi")]


NO_IMAGE = "[Image left out: this model cannot read it]"
NO_FILE = "[Attachment left out: this model cannot read it]"
MENDED = {"messages": [*user(f"{NO_IMAGE}\n{NO_FILE}"), *after()[1:]]}
REMOTE = "https://example.test/a.png"
# What the client sends, what remains of it, and what the header names.
OMISSIONS = [
    ("chat", {"web_search_options": {}, "tfs_z": 0.9}, {}, "web_search_options, tfs_z"),
    ("chat", {"tools": [{"type": "web_search"}, *TOOLS]}, {"tools": TOOLS}, "web_search"),
    ("ollama", {"tools": [{"type": "web_search"}, *TOOLS]}, {"tools": TOOLS}, "web_search"),
    ("ollama", {"options": {"tfs_z": 0.5, "num_gpu": 1}}, {}, "tfs_z"),
    ("generate", {"context": [1]}, {}, "context"),
    (
        "responses",
        {
            "tools": [FLAT_TOOL, {"type": "file_search"}, {"type": "a\r\nb: é,"}],
            "tool_choice": {"type": "allowed_tools", "tools": [FLAT_TOOL, {"type": "file_search"}]},
            "context_management": [{"type": "compaction"}],
        },
        {"tools": TOOLS, "tool_choice": "auto"},
        "context_management, file_search, a__b:___",
    ),
    (
        "messages",
        {
            "tools": [
                {"type": "tool_search_tool_regex_20251119", "name": "search"},
                ANTHROPIC_TOOL | {"defer_loading": True},
            ],
            "mcp_servers": [{}],
            "context_management": {"edits": [{"type": "compact_20260112"}]},
        },
        {"tools": TOOLS},
        "mcp_servers, tool_search_tool_regex_20251119, compact_20260112",
    ),
    (
        "chat",
        {"messages": after(IMAGE | {"image_url": {"url": REMOTE}}, {"type": "input_audio"})},
        MENDED,
        "images, input_audio",
    ),
    (
        "responses",
        {
            "input": [
                {"type": "web_search_call", "id": "ws_1"},
                {"type": "reasoning", "summary": [], "encrypted_content": "x"},
                *after({"type": "input_image", "file_id": "f"}, {"type": "input_file"}),
            ]
        },
        MENDED,
        "web_search_call, encrypted_content, images, input_file",
    ),
    (
        "responses",
        {"input": [{"type": "compaction", "encrypted_content": "x"}, *user("hi")]},
        {"messages": user("[Summary of earlier turns left out: this model cannot read it]\n\nhi")},
        "compaction",
    ),
    (
        "messages",
        {
            "messages": [
                turn(
                    "assistant", [{"type": "server_tool_use"}, {"type": "web_search_tool_result"}]
                ),
                *after(
                    {"type": "image", "source": {"type": "url", "url": REMOTE}},
                    {
                        "type": "document",
                        "source": {"type": "base64"},
                        "citations": {"enabled": True},
                    },
                ),
            ]
        },
        MENDED,
        "server_tool_use, web_search_tool_result, citations, images, document",
    ),
    (
        "messages",
        {
            "messages": user(
                [
                    {"type": "tool_result", "tool_use_id": "1", "content": "read"},
                    {"type": "document", "source": {"type": "base64"}},
                ]
            )
        },
        {"messages": [turn("tool", "read", tool_call_id="1"), *user(NO_FILE)]},
        "document",
    ),
    (
        "ollama",
        {"messages": [turn("user", "", images=["aGk="]), *after()[1:]]},
        {"messages": [*user(NO_IMAGE), *after()[1:]]},
        "images",
    ),
]
TRANSLATIONS += [omission[:3] for omission in OMISSIONS]


@pytest.mark.parametrize(("dialect", "theirs", "_", "names"), OMISSIONS)
def test_what_is_left_out_is_named(dialect, theirs, _, names):
    reader, base = READERS[dialect]
    reader(JsonField(base | theirs, left_out=LeftOut(headers := {})))
    assert headers == {"x-tokenroom-left-out": names}


def test_the_header_is_bounded():
    left_out = LeftOut(headers := {})
    for number in range(1000):
        left_out.add(f"{number}" + "x" * 1000)
    (value,) = headers.values()
    assert (len(value) < 1100, value.endswith(", ...")) == (True, True)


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
        ("responses", {"top_logprobs": 21}, "top_logprobs"),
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
        ("responses", {"tools": [FLAT_TOOL], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("messages", {"thread": {}}, "thread"),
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
            {
                "tools": [ANTHROPIC_TOOL, {"type": "web_search_20250305", "name": "s"}],
                "tool_choice": {"type": "tool", "name": "s"},
            },
            "tools[1]",
        ),
        ("ollama", {"options": {"mirostat": 3}}, "options.mirostat"),
        ("ollama", {"options": {"top_k": 1.5}}, "options.top_k"),
        ("ollama", {"format": "xml"}, "format"),
        ("ollama", {"messages": [turn("user", "", images=["aGk="])]}, "messages[0].images[0]"),
        ("generate", {"suffix": "end", "images": ["aGk="]}, "images"),
        ("generate", {"template": "{{ .System }}"}, "template"),
        ("embeddings", {"input": [1, 2]}, "input"),
        ("embeddings", {"input": ["a", None]}, "input[1]"),
        ("embeddings", {"encoding_format": "int8"}, "encoding_format"),
        ("embeddings", {"truncate": "START"}, "truncate"),
        ("embeddings", {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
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
