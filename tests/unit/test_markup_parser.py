"""What models write around their answers, as engines without a parser for it pass it on."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.peers import user
from tokenroom import Limits, ModelError
from tokenroom_boxagent.output import markers
from tokenroom_boxagent.output.expected_output import ExpectedOutput
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_protocol.work.base import Usage
from tokenroom_protocol.work.chat import ChatRequest

SCHEMA = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = {"tools": [{"function": {"name": "f", "parameters": SCHEMA}}]}
CALL = '<tool_call>\n{"name": "f", "arguments": {"city": "7", "days": 2}}\n</tool_call>'
BARE = '{"name": "f", "arguments": {"city": "7", "days": 2}}'
CALLED = [("f", {"city": "7", "days": 2})]
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"


def begin(opens=False, **fields):
    request = ChatRequest.from_payload({"messages": user("x"), **fields})
    deltas = []
    return PartialAnswer(
        deltas.append, Limits(), ExpectedOutput.of(request, opens_thinking=opens)
    ), deltas


def read(pieces, finish_reason="stop", **fields):
    answer, deltas = begin(**fields)
    for piece in pieces:
        answer.add_text(piece, "")
    answer.finish_reason = finish_reason
    result = answer.result()
    assert "".join(delta.content for delta in deltas) == result.content
    assert "".join(delta.reasoning for delta in deltas) == (result.reasoning or "")
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in result.tool_calls]
    return result.reasoning or "", result.content, calls


def after(content="", reasoning=None):
    turn = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    return {"messages": [*user("x"), turn]}


CASES = [
    ("<think>\nhm\n</think>\n\n42", {}, ("hm\n", "42", [])),
    ("\n<think>\n\n</think>\n\n42", {}, ("", "42", [])),
    ("<think>a < b, <b>so", {}, ("a < b, <b>so", "", [])),
    ("<seed:think>hm</think></seed:think>42", {}, ("hm</think>", "42", [])),
    ("<|channel>thought\nhm<channel|>42<turn|>", {}, ("hm", "42", [])),
    ("</think>\n\n42", {}, ("", "42", [])),
    ("hm</think>\n42", {"opens": True}, ("hm", "42", [])),
    ("<think>hm</think>42", {"opens": True}, ("hm", "42", [])),
    ("{}", {"opens": True, "response_format": {"type": "json_object"}}, ("", "{}", [])),
    (ANALYSIS + "<|channel|>final<|message|>42<|return|>", {}, ("hm", "42", [])),
    # What only looks like markup
    ("Use <think>x</think> tags", {}, ("", "Use <think>x</think> tags", [])),
    ("<think>hm</think><think> opens it", {}, ("hm", "<think> opens it", [])),
    ("<thinking>asked for</thinking>", {}, ("", "<thinking>asked for</thinking>", [])),
    ("  indented <|im_e", {}, ("", "  indented <|im_e", [])),
    ("<s>old</s>", {}, ("", "<s>old</s>", [])),
    (CALL, {}, ("", CALL, [])),
    (CALL, TOOLS | {"tool_choice": "none"}, ("", CALL, [])),
    (CALL.replace('"f"', '"g"'), TOOLS, ("", CALL.replace('"f"', '"g"'), [])),
    ("A <tool_call> tag", TOOLS, ("", "A <tool_call> tag", [])),
    *(
        (shown, TOOLS, ("", shown, []))
        for shown in (
            "ChatML ends a turn with `<|im_end|>`.",
            "```\n<|im_start|>user\nHi<|im_end|>\n```",
            f"````md\n```\n{CALL}\n```\n````",
            'Write `<tool_call>{"name": "f", ...}</tool_call>` for that.',
        )
    ),
    ('["<|user|>"]<|end|>', {"response_format": {"type": "json_object"}}, ("", '["<|user|>"]', [])),
    ("<|im_end|>\n```", after("```\nHi"), ("", "<|im_end|>\n```", [])),
    (f"`a` and\n```\nb\n```{CALL}", TOOLS, ("", "`a` and\n```\nb\n```", CALLED)),
    (f"It`s so.\n{CALL}", TOOLS, ("", "It`s so.\n", CALLED)),
    ("```\nnever closed<|im_end|>", {}, ("", "```\nnever closed", [])),
    # Special tokens
    ("42<|im_end|>", {}, ("", "42", [])),
    ("4<|eot_id|>2</s>\n", {}, ("", "42", [])),
    ("<|im_end|> ends<|im_end|>", {"messages": user("<|im_end|>?")}, ("", "<|im_end|> ends", [])),
    # Tool calls
    (f"So.{CALL}\n{CALL}<|im_end|>", TOOLS, ("", "So.", CALLED * 2)),
    (CALL * 2, TOOLS | {"parallel_tool_calls": False}, ("", "", CALLED)),
    (CALL.removesuffix("</tool_call>"), TOOLS, ("", "", CALLED)),
    (
        "<tool_call>\n<function=f>\n<parameter=city>\n7\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        TOOLS,
        ("", "", CALLED),
    ),
    (
        "<tool_call>f\n<arg_key>city</arg_key>\n<arg_value>7</arg_value>\n"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
        TOOLS,
        ("", "", CALLED),
    ),
    ('<function=f>{"city": "7", "days": 2}</function>', TOOLS, ("", "", CALLED)),
    ('<|python_tag|>{"name": "f", "parameters": {}}<|eot_id|>', TOOLS, ("", "", [("f", {})])),
    (
        ANALYSIS + "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>",
        TOOLS,
        ("hm", "", [("f", {})]),
    ),
    # Calls without a tag
    *(
        (written, TOOLS, ("", "", CALLED))
        for written in (
            BARE,
            f"\n{BARE}\n<|eot_id|>",
            BARE.replace("arguments", "parameters"),
            f"```json\n{BARE}\n```",
            f"```\n[{BARE}]\n```\n",
            f"[TOOL_CALLS] [{BARE}]",
            '{"arguments": {"city": "7", "days": 2}, "name": "f"}',
            f'{{"id": "a", "type": "function", "function": {BARE}}}',
            f'{{"tool_calls": [{BARE}]}}',
            json.dumps({"name": "f", "arguments": json.dumps(CALLED[0][1])}),
        )
    ),
    (f"[{BARE}, {BARE}]", TOOLS, ("", "", CALLED * 2)),
    (f"{BARE}; {BARE}\n{BARE}", TOOLS, ("", "", CALLED * 3)),
    (f"<think>hm</think>\n{BARE}", TOOLS, ("hm", "", CALLED)),
    (BARE.replace("7", '}\\"'), TOOLS, ("", "", [("f", {"city": '}"', "days": 2})])),
    *(
        (written, TOOLS, ("", written, []))
        for written in (
            BARE.replace('"f"', '"g"'),
            f"{BARE} is how to call it.",
            f"Like this: {BARE}",
            f"[{BARE}, 1]",
            BARE[:-1],
            '{"name": "f"}',
            '{"name": "f", "description": "Forecasts", "parameters": {}}',
            "{}",
            "[]",
        )
    ),
    (BARE, {}, ("", BARE, [])),
    (BARE, TOOLS | {"tool_choice": "none"}, ("", BARE, [])),
    (BARE, TOOLS | {"response_format": {"type": "json_object"}}, ("", BARE, [])),
    (BARE, TOOLS | after("Like this: "), ("", BARE, [])),
    (BARE, TOOLS | after(reasoning="hm"), ("", "", CALLED)),
    # Calls in the reasoning
    (f"<think>So.{CALL}\n</think>\n", TOOLS, ("So.", "", CALLED)),
    (f"<think>{CALL}{CALL}<|im_end|>", TOOLS, ("", "", CALLED * 2)),
    (f"<think>Not {CALL} but{CALL}</think>", TOOLS, (f"Not {CALL} but", "", CALLED)),
    (f"<think>{CALL} would do.</think>", TOOLS, (f"{CALL} would do.", "", [])),
    (f"<think>{CALL}</think>No.", TOOLS, (CALL, "No.", [])),
    (f"<think>{CALL}</think>{CALL}", TOOLS, (CALL, "", CALLED)),
    (f"<think>`{CALL}`</think>", TOOLS, (f"`{CALL}`", "", [])),
    (f"<think>{CALL}</think>", {}, (CALL, "", [])),
    # Answers that were begun elsewhere
    (" <think> tag", after("Use the"), ("", " <think> tag", [])),
    (" so</think>\n42", after(reasoning="hm") | {"opens": True}, (" so", "42", [])),
    (" more", after("42", "hm") | {"opens": True}, ("", " more", [])),
    ("\n\n42", after(reasoning="hm"), ("", "42", [])),
    (" so</think>42", after("<think>hm"), (" so", "42", [])),
]


@pytest.mark.parametrize(("text", "fields", "expected"), CASES)
def test_markup_is_sorted_out_wherever_the_text_is_cut(text, fields, expected):
    for pieces in [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert read(pieces, **fields) == expected


FRAGMENTS = [*markers.THINKING, *markers.THINKING.values(), *markers.CALLS, *markers.CALLS.values()]
FRAGMENTS += [*markers.HEADER_STARTS, markers.HEADER_END, *markers.SPECIAL[:6], markers.STRIKE]
FRAGMENTS += [CALL, ANALYSIS, "final", "to=f", "f>", "{}", "<", "<|", " ", "\n", "é", " " * 350]
FRAGMENTS += ["`", "```", BARE, "[", "]", ",", '"']


@settings(max_examples=400)
@given(
    text=st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join),
    fields=st.sampled_from([{}, TOOLS, {"opens": True}, {"messages": user("<|im_end|>")}]),
    finish_reason=st.sampled_from(["stop", "length"]),
    cuts=st.lists(st.integers(0, 150), max_size=6),
)
def test_no_cut_changes_what_any_markup_becomes(text, fields, finish_reason, cuts):
    def outcome(pieces):
        try:
            return read(pieces, finish_reason, **fields)
        except ModelError as error:
            return error.message

    pieces = [text[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]
    assert outcome(pieces) == outcome([text]) == outcome(text)


@given(
    words=st.lists(st.sampled_from(["a", " b", "\n", "<think>", "</think>", "<", "<s>"])),
    lost_at=st.integers(0, 40),
)
def test_an_answer_that_goes_on_elsewhere_adds_up_to_the_uninterrupted_one(words, lost_at):
    answer = "42" + "".join(words)
    first, deltas = begin()
    for letter in "<think>hm</think>\n" + answer[: lost_at + 1]:
        first.add_text(letter, "")
    told = "".join(delta.content for delta in deltas)
    reasoning, rest, _ = read(answer[len(told) :], **after(told, "hm"))
    assert (reasoning, told + rest) == ("", answer)


@given(st.lists(st.text("ab \n>[{", min_size=1, max_size=4)))
def test_ordinary_text_is_never_held_back(pieces):
    answer, deltas = begin(**TOOLS)
    for count, piece in enumerate(["So", *pieces, "a < b", "<div>"], 1):
        answer.add_text(piece, "")
        assert (len(deltas), deltas[-1].content) == (count, piece)


@pytest.mark.parametrize(
    "start",
    ["H", "[1", "[Tom", "`a", "```py", '{"c', '{"name": "g', '{"name": "f", "d', f"{BARE} i"],
)
def test_the_start_of_an_answer_is_sent_as_soon_as_it_can_be_no_call(start):
    answer, deltas = begin(**TOOLS)
    for letter in start:
        answer.add_text(letter)
    assert "".join(delta.content for delta in deltas) == start


@pytest.mark.parametrize(
    ("ending", "finish_reason", "is_call"),
    [
        (CALL, "stop", True),
        ('<function=f>{"city": "7", "days": 2}</function>\n', "stop", True),
        (f"<|python_tag|>{BARE}", "stop", True),
        ('<|channel|>commentary to=functions.f<|message|>{"city": "7", "days": 2}', "stop", True),
        (CALL, "length", False),
        (CALL.removesuffix("</tool_call>"), "stop", False),
        (CALL.replace("}}", ""), "stop", False),
        (CALL.replace('"f"', '"g"'), "stop", False),
    ],
)
def test_reasoning_that_the_engine_sends_apart_may_end_in_a_call(ending, finish_reason, is_call):
    answer, deltas = begin(**TOOLS)
    for letter in f"So. {ending}":
        answer.add_text("", letter)
    answer.finish_reason = finish_reason
    result = answer.result()
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in result.tool_calls]
    expected = ("So. ", CALLED, "tool_calls") if is_call else (f"So. {ending}", [], finish_reason)
    assert (result.reasoning, calls, result.finish_reason) == expected
    assert "".join(delta.reasoning for delta in deltas) == result.reasoning


def test_an_engine_that_sends_reasoning_apart_is_believed():
    answer, _ = begin(opens=True)
    answer.add_text("", "\nhm")
    answer.add_text("\n\n<think> is a tag", "")
    result = answer.result()
    assert (result.reasoning, result.content) == ("hm", "<think> is a tag")


def test_a_leaked_call_that_is_broken_is_an_error_unless_the_limit_cut_it_off():
    broken = '<tool_call>{"name": "f", "arguments": {"city'
    with pytest.raises(ModelError, match="not a JSON object"):
        read([broken + "</tool_call>"], **TOOLS)
    assert read([CALL + broken], "length", **TOOLS) == ("", "", CALLED)


@pytest.mark.parametrize(
    ("name", "arguments", "repaired"),
    [
        ("f", json.dumps(json.dumps({"a": 1})), {"a": 1}),
        ("f", '{"a": "two\nlines"}', {"a": "two\nlines"}),
        ("functions.f", "null", {}),
        ("f<|channel|>commentary", "", {}),
    ],
)
def test_a_call_with_only_one_meaning_is_repaired(name, arguments, repaired):
    answer, _ = begin(**TOOLS)
    answer.add_call(0, "", name, arguments)
    (call,) = answer.result().tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("f", repaired)


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (Usage(completion_tokens=40, reasoning_tokens=7), (40, 7)),
        (Usage(completion_tokens=40), (40, 30)),
        (None, (4, 3)),
    ],
)
def test_reasoning_tokens_are_estimated_only_if_the_engine_does_not_count_them(usage, expected):
    answer, _ = begin()
    for piece in ("<think>aa", "bb", "cc</think>", "dd"):
        answer.add_text(piece, "")
    answer.usage = usage
    counted = answer.result().usage
    assert (counted.completion_tokens, counted.reasoning_tokens) == expected
