"""An agent is listed and asked like a model, and runs its tool loop in the gateway."""

import asyncio
import json

import pytest

from tests.support.agents import Lamps, ask, house, post, say, start
from tests.support.dialects import (
    DIALECTS,
    MESSAGES,
    TOOLS,
    call,
    events_of,
    ollama_sdk,
    openai_sdk,
)
from tests.support.engine import chunk, ending
from tests.support.peers import user
from tests.support.waiting import until
from tokenroom_gateway.keys import KeyStore

LIGHT = (say("One moment.", call(0, "lamp_on", room="den")), say("It is on."))
REACT = (
    say('Thought: dark.\nAction: lamp_on\nAction Input: {"room": "den"}'),
    say("Thought: good.\nFinal Answer: It is on."),
)
ANSWER = "One moment.\n\nIt is on."


@pytest.fixture
def lamps(tmp_path):
    return Lamps(tmp_path)


@pytest.mark.parametrize(
    ("kind", "plan", "answer"), [("orchestrator", LIGHT, ANSWER), ("react", REACT, "It is on.")]
)
async def test_every_dialect_gets_the_finished_answer(cluster, lamps, kind, plan, answer):
    http, _ = await start(cluster, plan, house({"lamps": lamps.config()}, kind=kind))
    for dialect in DIALECTS:
        async with post(http, dialect=dialect, limit=99) as response:
            body = await response.json()
        assert body["model"] == "house"
        assert json.dumps(answer) in json.dumps(body)
        assert "lamp_on" not in json.dumps(body)
        async with post(http, dialect=dialect, limit=99, stream=True) as response:
            assert response.headers["x-aria-node"] == "b0"
            events = [event async for event in events_of(response)]
        assert dialect.text_in(events) == answer
        assert '"model": "m"' not in json.dumps(events)
    assert lamps.noted("arguments") == [{"room": "den"}] * 2 * len(DIALECTS)
    assert len(lamps.noted("started")) == 1


async def test_the_model_gets_the_prompt_the_listed_tools_and_their_results(cluster, lamps):
    http, engine = await start(cluster, LIGHT, house({"lamps": lamps.config(["lamp_on"])}))
    messages = [{"role": "system", "content": "Be brief."}, *user("Light!")]
    async with post(http, messages=messages) as response:
        usage = (await response.json())["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (14, 2)
    system, _, called, result = engine.requests[-1]["messages"]
    assert system["content"] == "You run the house.\n\nBe brief."
    assert result["tool_call_id"] == called["tool_calls"][0]["id"]
    assert result["content"] == "The lamp in den is on."
    assert engine.offered() == ["lamp_on"]


async def test_an_agent_is_listed_and_has_aliases_and_ollamas_tag(cluster, lamps):
    agents = house({"lamps": lamps.config()}) | {"lost": {"model": "gone"}}
    settings = {"aliases": ["butler=house", "h*=m"], "default_model": "house"}
    http, _ = await start(cluster, LIGHT, agents, settings=settings)
    listed = (await (await http.get("/v1/models")).json())["data"]
    assert [(m["id"], m["context_length"]) for m in listed] == [
        (name, 4096) for name in ("m", "house", "butler")
    ]
    assert (await http.get("/v1/models/house")).status == 200
    for name in ("house", "butler", None):
        assert await ask(http, model=name) == ANSWER
    ollama = await ollama_sdk(cluster)
    assert (await ollama.chat("house:latest", user("Light!"))).message.content == ANSWER
    assert (await ollama.generate("house")).done_reason == "load"
    assert (await post(http, model="lost")).status == 404

    refused = await http.post("/v1/completions", json={"model": "house", "prompt": "a >"})
    assert refused.status == 400
    assert "answers only chats" in await refused.text()
    assert (await http.post("/v1/completions", json={"prompt": "a >"})).status == 200


async def test_a_simple_agent_fills_in_only_what_the_request_leaves_out(cluster):
    agents = house({}, kind="simple", temperature=0.1, max_tokens=50, top_k=3)
    http, engine = await start(cluster, [say("Yes.")], agents)
    assert await ask(http, top_k=9) == "Yes."
    (sent,) = engine.requests
    assert (sent["temperature"], sent["max_tokens"], sent["top_k"]) == (0.1, 50, 9)
    assert sent["messages"][0] == {"role": "system", "content": "You run the house."}
    body = await (await post(http, n=2)).json()
    assert (body["model"], len(body["choices"])) == ("house", 2)
    assert engine.requests[-1]["messages"] == sent["messages"]


async def test_counting_includes_the_agents_prompt_and_tools(cluster, lamps):
    http, _ = await start(cluster, LIGHT, house({"lamps": lamps.config()}, kind="react"))

    async def count(model):
        body = MESSAGES.body("Light!", model=model)
        response = await http.post("/v1/messages/count_tokens", json=body)
        return (await response.json())["input_tokens"]

    assert await count("house") > await count("m") + 50
    assert not lamps.calls


async def test_the_flag_sends_chats_without_tools_through_the_agent(cluster, lamps):
    agents = house({"lamps": lamps.config()}, model="elsewhere")
    http, engine = await start(cluster, LIGHT, agents, settings={"agent": "house"})
    body = await (await post(http, model="m")).json()
    assert (body["model"], body["choices"][0]["message"]["content"]) == ("m", ANSWER)
    await post(http, model="m", tools=TOOLS)
    assert engine.offered() == ["weather"]
    assert engine.requests[-1]["messages"] == user("Light!")
    assert lamps.calls == ["lamp_on"]


async def test_a_keys_scope_covers_agents(cluster, lamps):
    keys = KeyStore(cluster.home)
    voice, guest = keys.add("voice", ["house"], None), keys.add("guest", ["m*"], None)
    settings = {"agent": "house", "aliases": ["my=house"]}
    http, engine = await start(cluster, LIGHT, house({"lamps": lamps.config()}), 1, settings)

    async def listed(key):
        response = await http.get("/v1/models", headers={"x-api-key": key})
        return [model["id"] for model in (await response.json())["data"]]

    assert (await listed(voice), await listed(guest)) == (["house", "my"], ["m"])
    for key, model in ((voice, "m"), (guest, "house"), (guest, "my")):
        assert (await post(http, key=key, model=model)).status == 403
    assert (await post(http, key=guest, model="m")).status == 200
    assert (engine.offered(), lamps.calls) == ([], [])
    assert await ask(http, key=voice) == ANSWER
    raw = await http.post("/v1/completions", json={"prompt": "a >"}, headers={"x-api-key": voice})
    assert raw.status == 400


async def test_a_run_holds_one_of_its_keys_places_until_it_ends(cluster, lamps):
    key = KeyStore(cluster.home).add("one", [], 1)
    plan = [say("", call(0, "wait")), say("Done.")]
    http, _ = await start(cluster, plan, house({"lamps": lamps.config()}))
    running = asyncio.create_task(ask(http, key=key))
    await until(lambda: lamps.calls)
    for model in ("m", "house"):
        assert (await post(http, key=key, model=model)).status == 429
    lamps.notes.with_suffix(".go").touch()
    assert await running == await ask(http, key=key) == "Done."


async def test_only_listed_tools_run_whatever_the_model_or_the_request_says(cluster, lamps):
    plan = [say("", call(0, "unlock")), say("No.")]
    http, engine = await start(cluster, plan, house({"lamps": lamps.config(["lamp_on"])}))
    servers = {"lamps": lamps.config(["unlock"])}
    assert await ask(http, servers=servers, mcp_servers=servers, agents=house(servers)) == "No."
    assert engine.results() == ["Error: There is no tool 'unlock'. There are: lamp_on."]
    assert (lamps.calls, len(lamps.noted("started"))) == ([], 1)


async def test_two_servers_with_one_tool_name_both_stay_usable(cluster, tmp_path):
    up, down = Lamps(tmp_path, "up"), Lamps(tmp_path, "down")
    servers = {"up": up.config(["lamp_on", "lamp_off"]), "down": down.config(["lamp_on"])}
    plan = [say("", call(0, "down_lamp_on"), call(1, "lamp_off")), say("Done.")]
    http, engine = await start(cluster, plan, house(servers))
    assert await ask(http) == "Done."
    assert engine.offered() == ["up_lamp_on", "lamp_off", "down_lamp_on"]
    assert (up.calls, down.calls) == (["lamp_off"], ["lamp_on"])


@pytest.mark.parametrize("in_one_turn", [False, True])
@pytest.mark.parametrize("sdk", ["openai", "ollama"])
async def test_a_clients_tool_goes_back_and_the_agents_is_not_run_again(
    cluster, lamps, sdk, in_one_turn
):
    own, theirs = call(0, "lamp_on"), call(1, "weather", city="Rome")
    plan = [say("", own, theirs) if in_one_turn else say("", own), say("", theirs), say("Sunny.")]
    _, engine = await start(cluster, plan, house({"lamps": lamps.config(["lamp_on"])}))
    client = await (openai_sdk if sdk == "openai" else ollama_sdk)(cluster)

    async def chat(messages):
        if sdk == "ollama":
            return (await client.chat("house", messages, tools=TOOLS)).message
        answer = await client.chat.completions.create(model="house", messages=messages, tools=TOOLS)
        return answer.choices[0].message

    turn = await chat(user("Light!"))
    (wanted,) = turn.tool_calls
    assert wanted.function.name == "weather"
    result = {"role": "tool", "tool_call_id": getattr(wanted, "id", ""), "content": "sun"}
    assert (await chat([*user("Light!"), turn, result])).content == "Sunny."
    assert engine.results() == ["The lamp in hall is on.", "sun"]
    assert lamps.calls == ["lamp_on"]


async def test_a_clients_tool_wins_over_one_of_the_same_name(cluster, lamps):
    http, engine = await start(cluster, LIGHT, house({"lamps": lamps.config(["lamp_on"])}))
    tools = [{"type": "function", "function": {"name": "lamp_on"}}]
    (choice,) = (await (await post(http, tools=tools)).json())["choices"]
    assert choice["finish_reason"] == "tool_calls"
    assert (engine.offered(), lamps.calls) == (["lamp_on"], [])


async def test_a_request_can_rule_tools_out_but_cannot_ask_for_several_runs(cluster, lamps):
    http, engine = await start(cluster, [say("Hm.")], house({"lamps": lamps.config()}))
    assert await ask(http, tool_choice="none") == "Hm."
    assert engine.offered() == []
    response = await post(http, n=2)
    assert (response.status, (await response.json())["error"]["param"]) == (400, "n")


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_in_json_holds_nothing_of_the_earlier_turns(cluster, lamps, stream):
    def last(body):
        return say('{"on": true}' if body.get("response_format") else "It is on.")

    http, _ = await start(cluster, [LIGHT[0], last], house({"lamps": lamps.config()}))
    answer = await ask(http, stream=stream, response_format={"type": "json_object"})
    assert (json.loads(answer), lamps.calls) == ({"on": True}, ["lamp_on"])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_model_that_loops_ends_with_an_answer_that_says_so(cluster, lamps, stream):
    agents = house({"lamps": lamps.config()}, max_turns=3)
    http, engine = await start(cluster, [say("", call(0, "lamp_on"))], agents)
    assert "limit of 3 turns (max_turns)" in await ask(http, stream=stream)
    assert (len(engine.requests), len(lamps.calls)) == (3, 2)


async def test_a_turn_runs_only_so_many_calls(cluster, lamps):
    cluster.limit(tool_calls_per_turn=2)
    plan = [say("", *(call(n, "lamp_on", room=str(n)) for n in range(3))), say("Done.")]
    http, engine = await start(cluster, plan, house({"lamps": lamps.config()}))
    await ask(http)
    assert lamps.noted("arguments") == [{"room": "0"}, {"room": "1"}]
    assert "tool_calls_per_turn" in engine.results()[2]


async def test_a_call_that_is_cut_off_is_not_run(cluster, lamps):
    half = chunk(tool_calls=[{"index": 0, "function": {"name": "lamp_on", "arguments": '{"ro'}}])
    http, _ = await start(cluster, [half + ending("length")], house({"lamps": lamps.config()}))
    assert (await (await post(http)).json())["choices"][0]["finish_reason"] == "length"
    assert not lamps.calls


async def test_a_model_without_tool_support_is_told_of_react_and_works_with_it(cluster, lamps):
    servers = {"lamps": lamps.config(["lamp_on"])}
    agents = house(servers) | {"plain": {"model": "m", "kind": "react", "servers": servers}}
    props = {"chat_template_caps": {"supports_tools": False}}
    http, engine = await start(cluster, REACT, agents, props=props)
    assert 'kind = "react"' in (await (await post(http)).json())["error"]["message"]
    assert await ask(http, model="plain") == "It is on."
    system, _, action, observation = engine.requests[-1]["messages"]
    assert "- lamp_on: Does lamp_on." in system["content"]
    assert action["content"] == 'Action: lamp_on\nAction Input: {"room": "den"}'
    assert observation == {"role": "user", "content": "Observation: The lamp in den is on."}
    assert not engine.offered()


async def test_react_runs_no_tool_from_broken_arguments(cluster, lamps):
    plan = [say('Action: lamp_on\nAction Input: {"room": "d'), say("Action: lamp_on"), say("Sorry")]
    http, engine = await start(cluster, plan, house({"lamps": lamps.config()}, kind="react"))
    assert await ask(http, stream=True) == "Sorry"
    assert str(engine.requests[-1]["messages"]).count("must be a JSON object") == 2
    assert not lamps.calls


async def test_each_turn_may_fall_back(cluster, lamps):
    agents, settings = house({"lamps": lamps.config()}, model="big"), {"fallbacks": ["big=m"]}
    http, _ = await start(cluster, LIGHT, agents, settings=settings)
    async with post(http, stream=True) as response:
        assert response.headers["x-tokenroom-fallback"] == "m"
    assert await ask(http) == ANSWER


async def test_under_the_flag_a_model_without_tool_support_gets_react(cluster, lamps):
    props, agents = {"chat_template_caps": {"supports_tools": False}}, house({"s": lamps.config()})
    http, _ = await start(cluster, REACT, agents, settings={"agent": "house"}, props=props)
    assert (await ask(http, model="m"), lamps.calls) == ("It is on.", ["lamp_on"])


async def test_under_the_flag_chats_go_on_while_every_server_is_down(cluster):
    agents = house({"s": {"command": ["python lamps.py"], "tools": ["lamp_on"]}})
    http, _ = await start(cluster, [say("Hello.")], agents, settings={"agent": "house"})
    response = await post(http, model="m")
    assert (response.status, response.headers["x-tokenroom-left-out"]) == (200, "lamp_on")
    assert "its own quotes" in await (await post(http)).text()


async def test_an_agent_without_a_model_asks_for_one_if_there_is_a_choice(cluster):
    http, _ = await start(cluster, [say("Hello.")], {"house": {}})
    assert await ask(http) == "Hello."
    await cluster.box("other", models=["secret"])
    await cluster.serving(1, "secret")
    refusal = await (await post(http)).text()
    assert ("Give it a `model`" in refusal, "secret" in refusal) == (True, False)
