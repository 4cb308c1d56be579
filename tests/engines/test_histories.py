"""Every history that a vendor accepts is answered, and the model sees all of it."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.asked import Asked, TemplateServer, refusal, request
from tests.support.dialects import PNG_URL
from tokenroom import ModelError
from tokenroom_boxagent.cards.quirks import Quirks
from tokenroom_boxagent.serving.earlier_turns import reworded
from tokenroom_boxagent.serving.prepare import prepare

TOOLS = [{"function": {"name": "f"}}]
STRICT = Quirks(leading_system_only=True, alternating=True, single_calls=True)


def turn(role, content=""):
    return {"role": role, "content": content}


def calls(*arguments, ids="abc"):
    made = zip(ids, arguments, strict=False)
    listed = [{"id": id_, "function": {"name": "f", "arguments": text}} for id_, text in made]
    return {"role": "assistant", "tool_calls": listed}


def result(content, call_id="a"):
    return turn("tool", content) | {"tool_call_id": call_id}


def sent(turns, quirks=None):
    turns = reworded(request(turns).messages, quirks or Quirks(), has_tools=True)
    return [turn.to_payload() for turn in turns]


# Each word W1, W2... must reach the model.
ASK, TWO = turn("user", "W1"), ('{"a": "W2"}', '{"a": "W3"}')
HISTORIES = {
    "cut arguments": [ASK, calls('{"text": "W2'), result("W3")],
    "other arguments": [ASK, calls("", '["W2"]', json.dumps('{"a": "W3"}')), result("W4")],
    "no result": [ASK, calls(TWO[0]), turn("user", "W3")],
    "call at the end": [ASK, calls(TWO[0])],
    "no call": [result("W2"), ASK, result("W3", "z")],
    "same ids": [ASK, calls(*TWO, ids="aa"), result("W4"), result("W5")],
    "out of order": [ASK, calls(*TWO), result("W4", "b"), turn("user", "W5"), result("W6")],
    "a turn for each call": [ASK, calls(TWO[0]), calls(TWO[1], ids="b"), result("W4", "b")],
    "empty turns": [turn("system"), ASK, turn("assistant"), turn("user"), turn("assistant")],
    "nothing": [turn("assistant")],
    "only reasoning": [ASK, turn("assistant") | {"reasoning_content": "hm"}, turn("user", "W2")],
    "one role twice": [ASK, turn("user", "W2"), turn("assistant", "W3"), turn("assistant", "W4")],
    "assistant first": [turn("system", "W2"), turn("assistant", "W3"), ASK],
    "only system": [turn("system", "W1")],
    "late system": [ASK, turn("assistant", "W2"), turn("system", "W3"), turn("user", "W4")],
    "system after a result": [ASK, calls(TWO[0]), result("W3"), turn("system", "W4")],
    "user after a result": [ASK, calls(TWO[0]), result("W3"), turn("user", "W4")],
}


def words_in(value):
    return set(re.findall(r"W\d", json.dumps(value)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "names"),
    [
        ("strict", ["cut arguments", "out of order", "assistant first"]),
        ("forgetful", ["same ids", "late system"]),
        *(pytest.param(t, HISTORIES, marks=pytest.mark.slow) for t in ("strict", "forgetful")),
    ],
)
async def test_the_real_llama_server_answers_each_history_whole(cluster, real, template, names):
    with TemplateServer().serving(real, template) as server:
        asked = await Asked.on(cluster, engine=server)
        (card,) = asked.box.cards
        for name in names:
            turns, card.quirks = HISTORIES[name], Quirks()
            read = (await asked.chat(turns, tools=TOOLS, max_tokens=1)).usage.prompt_tokens
            assert await asked.count(turns, tools=TOOLS) == (read, False), name
            prepared = prepare(request(turns, tools=TOOLS), card, card.quirks)
            prompt = await card.engine.render(card.engine_model, prepared)
            assert words_in(prompt) == words_in(turns), name


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('{"text": "bu', {"invalid_arguments": '{"text": "bu'}),
        ([1], {"invalid_arguments": "[1]"}),
        (deep := '{"a":' * 300 + "1" + "}" * 300, {"invalid_arguments": deep}),
        ("", {}),
        ("null", {}),
        (json.dumps('{"a": 1}'), {"a": 1}),
    ],
    ids=range(6),
)
def test_earlier_arguments_become_an_object(written, expected):
    _, call, _ = sent([ASK, calls(written), result("Error")])
    assert json.loads(call["tool_calls"][0]["function"]["arguments"]) == expected


def test_results_follow_in_the_order_of_their_calls():
    _, _, *rest = sent(HISTORIES["out of order"])
    assert [turn["content"] for turn in rest] == ["W6", "W4", "W5"]
    _, made, *results = sent(HISTORIES["same ids"])
    ids = [call["id"] for call in made["tool_calls"]]
    assert len(set(ids)) == 2
    assert [(r["tool_call_id"], r["content"]) for r in results] == [(ids[0], "W4"), (ids[1], "W5")]


def test_pictures_of_other_roles_follow_in_a_users_turn():
    picture = {"type": "image_url", "image_url": {"url": PNG_URL}}
    turns = [turn("system", [picture]), ASK, calls(*TWO), result([picture]), result("W4", "b")]
    roles = [(t["role"], picture in list(t["content"])) for t in sent(turns, STRICT)]
    assert [role for role, has_picture in roles if has_picture] == ["user", "user"]
    assert [t["role"] for t in sent(turns)][-4:] == ["assistant", "tool", "tool", "user"]


ANY_TURN = st.sampled_from([turn for turns in HISTORIES.values() for turn in turns])


@given(st.lists(ANY_TURN, min_size=1, max_size=8))
def test_any_history_can_be_made_to_alternate_without_a_loss(turns):
    reworded = sent(turns, STRICT)
    shape = "".join("c" if turn.get("tool_calls") else turn["role"][0] for turn in reworded)
    assert re.fullmatch(r"s?u(ct)*(au(ct)*)*a?", shape)
    assert words_in(reworded) == words_in(turns)


@given(st.lists(ANY_TURN, max_size=8), st.lists(ANY_TURN, max_size=4), st.booleans())
def test_a_longer_conversation_starts_with_the_same_turns(turns, more, is_strict):
    quirks = replace(STRICT, short_call_ids=True) if is_strict else Quirks()
    before = sent([*turns, ASK], quirks)
    after = sent([*turns, ASK, turn("assistant", "So."), *more], quirks)
    assert after[: len(before)] == before


async def test_a_last_resort_serves_only_the_request_that_needs_it(cluster):
    asked = await Asked.on(cluster, "vllm")
    turns = [turn("system", "W2"), turn("user", "x")]

    def without_system(body):
        return body["messages"][0]["role"] == "system" and refusal("System role not supported")

    asked.engine.scripts["x"] = without_system
    assert (await asked.sent(turns))["messages"] == [turn("user", "W2\n\nx")]
    del asked.engine.scripts["x"]
    assert (await asked.sent(turns))["messages"] == turns


async def test_a_refusal_that_no_rewording_mends_is_passed_on_and_teaches_nothing(cluster):
    asked = await Asked.on(cluster, "vllm")
    asked.engine.scripts["x"] = refusal("The template is broken")
    with pytest.raises(ModelError, match="template is broken"):
        await asked.chat([turn("assistant", "Hello"), turn("user", "x")])
    assert asked.box.cards[0].quirks == Quirks()
